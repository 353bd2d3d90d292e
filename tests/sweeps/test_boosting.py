"""Estimators that are more than a class: pipelines, factories, and those that stop early."""

import numpy as np
import pytest
from helpers import epoch
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sweep_cases import family, sweep, write_rows
from sweep_models import scaled_logistic
from xgboost import XGBClassifier

import raydata

pytestmark = pytest.mark.slow


def arrays(data, split):
    (batch,) = epoch(data, 9999, split=split, shuffle=False, drop_last=False)
    return batch["features"].numpy(), batch["target"].numpy() - 1


def test_each_is_what_its_own_library_fits(tmp_path):
    rows = write_rows(tmp_path / "rows.csv", 600, labels=(1, 2))
    boosted = {"n_estimators": 300, "learning_rate": 0.3, "early_stopping_rounds": 3, "n_jobs": 1}
    pipeline = make_pipeline(StandardScaler(), XGBClassifier(**boosted))
    nested = {"logisticregression__C": 0.1, "logisticregression__class_weight": [{1: 5}]}
    space = {
        "factory": family("sweep_models", "scaled_logistic", degree=2, **nested),
        "xgboost": family("xgboost", "XGBClassifier", **boosted),
        "lightgbm": family("lightgbm", "LGBMClassifier", verbose=-1, **boosted),
        "pipeline": {"model_class": pipeline, "search_grid": {"xgbclassifier__max_depth": 1}},
    }
    space["typos"] = family("xgboost", "XGBClassifier", max_dept=1, class_weight=[{1: 5}])
    report = sweep(rows, tmp_path / "out", space, metric="loss")
    assert sorted(report["warnings"]) == [
        "typos: XGBClassifier has no parameter `class_weight`, and may ignore it",
        "typos: XGBClassifier has no parameter `max_dept`, and may ignore it; did you mean "
        "`max_depth`?",
    ]
    assert next(iter(raydata.list_versions("m", tmp_path / "out")[0]["test"])) == "loss"
    scores = {trial["family"]: trial["score"] for trial in report["trials"]}

    data = raydata.open(tmp_path / "out/store")
    train = arrays(data, "train")
    val = arrays(data, "val")
    scaler = StandardScaler().fit(train[0])
    scaled = [(scaler.transform(features), targets) for features, targets in (train, val)]
    logistic = LogisticRegression(C=0.1, class_weight={0: 5})
    fitted = {
        "factory": scaled_logistic(2).set_params(logisticregression=logistic).fit(*train),
        "xgboost": XGBClassifier(**boosted).fit(*train, eval_set=[val], verbose=False),
        "lightgbm": LGBMClassifier(verbose=-1, **boosted).fit(*train, eval_set=[val]),
    }
    wanted = {
        name: log_loss(val[1], estimator.predict_proba(val[0]))
        for name, estimator in fitted.items()
    }
    stump = clone(pipeline[-1]).set_params(max_depth=1)
    stump.fit(*scaled[0], eval_set=scaled[1:], verbose=False)
    wanted["pipeline"] = log_loss(val[1], stump.predict_proba(scaled[1][0]))
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)
    assert np.max([fitted["xgboost"].best_iteration, fitted["lightgbm"].best_iteration_]) < 100


def test_what_cannot_be_set_or_stopped_is_refused(tmp_path):
    rows = write_rows(tmp_path / "rows.csv")
    misspelt = {"p": family("sweep_models", "scaled_logistic", logisticregression__c=1)}
    with pytest.raises(raydata.ConfigError, match="did you mean 'logisticregression__C'"):
        sweep(rows, tmp_path / "out", misspelt)
    stopping = {"x": family("xgboost", "XGBClassifier", early_stopping_rounds=3)}
    with pytest.raises(raydata.ConfigError, match="stopping early needs a `val` split"):
        sweep(rows, tmp_path / "out", stopping, cv_folds=3)
