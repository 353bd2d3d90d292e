"""Sweeps over scikit-learn: the search, gates, promotion, notices and predictions."""

import http.server
import json
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pandas as pd
import pytest
from helpers import COMMAND, alive, cli, descendants, wait_for
from sklearn import datasets, metrics
from sweep_cases import cpus_held, family, sweep, tree, write_rows

import raydata
from raydata.sweeps.search import tuning

pytestmark = pytest.mark.slow
TUNE = Path(__file__).parents[2] / "tune"
GOOD = {"tree": tree(max_depth=[1, 2])}
POOR = {"guess": family("sklearn.dummy", "DummyClassifier")}


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.csv")


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """Gives an output folder that has the trials of `GOOD` and `POOR` on `rows`, and no model."""
    folder = tmp_path_factory.mktemp("searched")
    for space in (GOOD, POOR):
        sweep(write_rows(folder / "rows.csv"), folder / "out", space)
    left_out = shutil.ignore_patterns("mlflow.db*", "artifacts", "store", "report.*")
    return lambda out: shutil.copytree(folder / "out", out, ignore=left_out)


@pytest.mark.parametrize("name", ["cancer", "titanic"])
def test_forest_and_tree_promote_and_a_worse_candidate_is_declined(name, request, tmp_path):
    if name == "cancer":
        datasets.load_breast_cancer(as_frame=True).frame.to_csv(tmp_path / "a.csv", index=False)
        overrides = [f"data.path={tmp_path / 'a.csv'}", "data.target=target"]
    else:
        overrides = [f"data.path={request.getfixturevalue('public') / 'tabular/titanic_train.csv'}"]
        overrides += ["data.target=Survived", "drop_columns=[PassengerId, Name, Ticket]"]
    overrides.append("num_workers=0")

    def run(*more):
        return raydata.sweep(TUNE / "sklearn.yaml", tmp_path / "out", overrides=[*overrides, *more])

    first = run("num_trials=6")
    assert first["promoted"]
    assert first["metrics"]["test"]["accuracy"] > (0.9 if name == "cancer" else 0.75)
    assert {trial["family"] for trial in first["trials"]} == {"random_forest", "decision_tree"}
    assert first["metrics"]["val"]["accuracy"] == max(trial["score"] for trial in first["trials"])
    second = run(
        f"model_search_space={json.dumps(POOR)}", "min_test_accuracy=0", "min_train_accuracy=0"
    )
    assert (second["promoted"], second["version"]) == (False, 2)
    assert second["decision"]["holder_test"] == first["metrics"]["test"]
    assert raydata.load_model("trees@staging", tmp_path / "out").version == 1


def test_metrics_are_scikit_learns_and_predictions_keep_ids_and_labels(rows, cluster, tmp_path):
    report = sweep(rows, tmp_path / "out", GOOD, normalize=True)
    test = raydata.open(report["store"]).to_dataset("test").to_pandas()
    predicted = raydata.load_model("m@staging", tmp_path / "out").predict(test).to_pandas()
    true = test["label"].tolist()
    said = predicted["prediction"].tolist()
    yes = predicted["probability_yes"]
    assert predicted["probability"].equals(
        predicted[["probability_no", "probability_yes"]].max(axis=1)
    )
    assert report["metrics"]["test"] == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(true, said),
            "balanced_accuracy": metrics.balanced_accuracy_score(true, said),
            "f1": metrics.f1_score(true, said, average="macro"),
            "loss": metrics.log_loss(true, yes),
            "auroc": metrics.roc_auc_score(true, yes),
            "average_precision": metrics.average_precision_score(true, yes, pos_label="yes"),
            "precision": metrics.precision_score(true, said, pos_label="yes"),
            "recall": metrics.recall_score(true, said, pos_label="yes"),
        }
    )
    (tmp_path / "new.csv").write_text("Colour;key;B;A\nred;007;1,5;80,5\ngreen;008;?;20,5\n")
    shutil.move(tmp_path / "out", tmp_path / "moved")
    shutil.rmtree(tmp_path / "moved/store")
    raydata.predict(
        "m@staging", tmp_path / "new.csv", tmp_path / "p.csv", registry_uri=tmp_path / "moved"
    )
    with pytest.raises(raydata.ConfigError, match="among the inputs"):
        raydata.predict(
            "m@staging", tmp_path / "*.csv", tmp_path / "new.csv", registry_uri=tmp_path / "moved"
        )
    written = pd.read_csv(tmp_path / "p.csv", dtype=str)
    assert written[["key", "prediction"]].values.tolist() == [["007", "yes"], ["008", "no"]]


def test_a_parameter_names_the_users_class_and_predictions_join_the_input(tmp_path):
    rows = write_rows(tmp_path / "rows.csv", labels=(1, 2))
    space = {"t": tree(max_depth=1, min_impurity_decrease=1.0, class_weight=[{1: 50}])}
    sweep(rows, tmp_path / "out", space)
    new = pd.DataFrame({"key": [7, 8], "zip": ["01", "22"], "price": [1.5, None], "a": 99, "b": 0})
    new.assign(colour="red").to_csv(tmp_path / "new.csv", index=False)
    saved = raydata.load_model("m@staging", tmp_path / "out")
    raydata.predict(saved, tmp_path / "new.csv", tmp_path / "p.parquet", top_k=2, num_actors=0)
    predicted = pd.read_parquet(tmp_path / "p.parquet")
    assert predicted["prediction"].tolist() == [1, 1]
    assert predicted["probability_1"].tolist() == pytest.approx([50 / 51] * 2, abs=0.01)
    assert predicted["top_classes"].map(list).tolist() == [[1, 2]] * 2
    for result in (predicted, saved.predict(tmp_path / "new.csv").to_pandas()):
        assert len(new.merge(result, on=["key", "zip", "price"])) == 2

    write_rows(tmp_path / "test.csv", 50, labels=(1, 2), seed=1)
    again = sweep(rows | {"test_path": str(tmp_path / "test.csv")}, tmp_path / "out", space)
    assert (again["decision"]["samples"], again["decision"]["left_out"]) == (50, 0)


def test_regression_takes_the_lowest_error(rows, tmp_path):
    space = {"ridge": family("sklearn.linear_model", "Ridge", alpha={"loguniform": [0.01, 1e5]})}
    report = sweep(
        rows | {"target": "a"},
        tmp_path / "out",
        space,
        search="optuna",
        num_trials=8,
        max_test_rmse=8,
    )
    assert (report["metric"], report["mode"], report["promoted"]) == ("rmse", "min", True)
    assert report["metrics"]["val"]["rmse"] == min(trial["score"] for trial in report["trials"])
    test = raydata.open(report["store"]).to_dataset("test").to_pandas()
    with pytest.warns(UserWarning, match="`top_k` is not used"):
        said = raydata.load_model("m@1", tmp_path / "out").predict(test, top_k=3)["prediction"]
    assert report["metrics"]["test"]["r2"] == pytest.approx(metrics.r2_score(test["a"], said), 1e-5)


def test_test_rows_come_after_the_search_and_a_failed_trial_never_wins(rows, tmp_path):
    space = {"d": family("sweep_models", "Diarist", diary=str(tmp_path), max_depth=[-1, 1, 2])}
    report = sweep(rows, tmp_path / "out", space, search="grid")
    assert [trial["status"] for trial in report["trials"]] == ["done", "done", "failed"]
    assert "max_depth" in report["trials"][-1]["error"]
    diary = [line.split() for line in (tmp_path / "diary").read_text().splitlines()]
    tested = [at for at, line in enumerate(diary) if int(line[2]) == report["splits"]["test"]]
    assert tested == [len(diary) - 1]
    assert int(diary[-1][1]) == report["best"]["params"]["max_depth"]


def test_a_missed_gate_blocks_promotion_and_the_flag_fails_the_run(rows, searched, tmp_path):
    out = searched(tmp_path / "out")
    report = sweep(rows, out, POOR, min_test_accuracy=0.9, max_train_loss=5)
    assert {g["metric"]: g["passed"] for g in report["gates"]} == {"accuracy": False, "loss": True}
    assert (report["status"], report["promoted"]) == ("done", False)
    with pytest.raises(
        raydata.RunError, match=r"test accuracy is 0\.\d+, and must be at least 0.9"
    ):
        sweep(rows, out, POOR, min_test_accuracy=0.9, fail_on_accuracy_quality_gates=True)
    assert json.loads((out / "report.json").read_text())["status"] == "failed"
    with pytest.raises(raydata.StoreError, match="no alias or version 'staging'"):
        raydata.load_model("m@staging", out)
    assert "missed a gate" in cli("models", "m@staging", "--registry", out, "--promote", 1).stderr


def test_the_holder_is_scored_through_its_own_preprocessing(rows, tmp_path):
    """It needs a column that is now dropped, another scale, and other numbers for the classes."""
    space = {"l": family("sklearn.linear_model", "LogisticRegression")}
    rows = rows | {"split_on": "key"}
    first = sweep(rows, tmp_path / "out", space, normalize="standard")
    with open(rows["path"], "a") as file:
        file.writelines(f"x{n},50,{900 + n},red,maybe\n" for n in range(20))
    second = sweep(rows, tmp_path / "out", GOOD, drop_columns=["key", "a"])
    old = first["splits"]["test"]
    new = second["splits"]["test"]
    assert new > old
    expected = first["metrics"]["test"]["accuracy"] * old / new
    assert second["decision"]["holder_test"]["accuracy"] == pytest.approx(expected)
    assert not second["promoted"]
    pd.read_csv(rows["path"], dtype=str).drop(columns="a").to_csv(rows["path"], index=False)
    third = sweep(rows, tmp_path / "out", GOOD)
    assert not third["promoted"]
    assert (
        "cannot be scored on this data: The rows lack the column 'a'" in third["decision"]["reason"]
    )


def test_models_lists_versions_and_rolls_back(rows, searched, tmp_path, monkeypatch):
    out = searched(tmp_path / "out")
    monkeypatch.delattr(
        tuning, "_search_in_process"
    )  # a search that has ended is not started again
    assert [sweep(rows, out, space)["version"] for space in (POOR, GOOD, GOOD)] == [1, 2, 2]
    listed = cli("models", "m@staging", "--registry", out, "--rollback").stdout.splitlines()
    assert [line.split()[:2][-1] == "staging" for line in listed[1:]] == [True, False]
    facts = raydata.load_model("m@staging", out).facts
    assert (facts["family"], facts["seed"]) == ("guess", 0)
    assert facts["fingerprint"] == raydata.open(out / "store").fingerprint
    assert facts["config"]["data"]["target"] == "label"
    assert cli("models", "m@staging", "--registry", out, "--rollback").returncode == 2


def test_a_sweep_that_is_overtaken_compares_again(rows, searched, tmp_path, monkeypatch):
    """The better sweep takes the alias just after the worse one has found it free."""
    from raydata.sweeps.registry.client import Registry

    promote = Registry.promote
    options = {"registry_uri": str(tmp_path / "shared.db")}

    def late(*args, **keywords):
        monkeypatch.setattr(Registry, "promote", promote)
        assert sweep(rows, searched(tmp_path / "better"), GOOD, **options)["promoted"]
        return promote(*args, **keywords)

    monkeypatch.setattr(Registry, "promote", late)
    assert not sweep(rows, searched(tmp_path / "worse"), POOR, **options)["promoted"]
    assert raydata.load_model("m@staging", tmp_path / "shared.db").facts["family"] == "tree"


def test_an_interrupted_sweep_leaves_no_process_and_goes_on_without_repeating(
    rows, cluster, tmp_path
):
    diary = tmp_path / "diary"
    space = {
        "d": family(
            "sweep_models", "Diarist", diary=str(tmp_path), pause=0.5, max_depth={"range": [1, 30]}
        )
    }
    config = {"name": "m", "data": rows, "model_search_space": space, "search": "optuna"}
    (tmp_path / "s.yaml").write_text(json.dumps(config | {"num_trials": 10}))
    before = set(descendants(""))
    with subprocess.Popen(
        [*COMMAND, "sweep", "s.yaml"], cwd=tmp_path, stderr=subprocess.PIPE
    ) as process:
        wait_for(lambda: diary.exists() and diary.read_text().count("predict") >= 4)
        started = set(descendants("")) - before
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    wait_for(lambda: not alive(started))
    done = sum('"done"' in path.read_text() for path in tmp_path.glob("runs/m/trials/*/*.json"))
    diary.unlink()
    report = raydata.sweep(tmp_path / "s.yaml", tmp_path / "runs/m")
    assert len({trial["id"] for trial in report["trials"]}) == 10
    assert 3 <= done < 10
    assert diary.read_text().count("fit") == 10 - done + 1  # the winner is fitted once more


def test_a_time_budget_ends_the_search(rows, cluster, tmp_path):
    """The second run is on Tune, and has what the first left of a larger budget."""
    grid = {"diary": str(tmp_path), "pause": 0.3, "max_depth": {"range": [1, 200]}}
    space = {"d": family("sweep_models", "Diarist", **grid)}
    for workers, seconds in ((0, 2), (1, 6)):
        options = {"search": "grid", "time_budget_seconds": seconds, "num_workers": workers}
        report = sweep(rows, tmp_path / "out", space, **options)
        assert report["promoted"]
        assert len(report["trials"]) < 40


def test_a_search_that_gets_no_cpu_ends_and_goes_on_once_there_is_one(
    rows, cluster, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, cpus_held(1.5):
        patch.setenv("RAYDATA_WAIT_SECONDS", "1")
        patch.setattr(tuning, "_LATE_SECONDS", 1)
        with pytest.raises(raydata.RunError, match="needs 1 CPUs, and the cluster had no room"):
            sweep(rows, tmp_path / "out", GOOD, num_workers=1)
    report = sweep(rows, tmp_path / "out", GOOD, num_workers=1)
    assert [trial["status"] for trial in report["trials"]] == ["done", "done"]
    assert not report["warnings"]


@pytest.fixture
def hooks():
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if "broken" in self.path else 200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"json://127.0.0.1:{server.server_port}", received
        server.shutdown()


def test_notices_go_out_either_way_and_leak_no_secret(rows, hooks, tmp_path, monkeypatch, caplog):
    url, received = hooks
    out = tmp_path / "out"
    monkeypatch.setenv("HOOK", "hunter2")
    caplog.set_level("INFO")
    notify = [f"{url}/${{HOOK}}", f"{url}/broken/hunter2"]
    report = sweep(rows, out, GOOD, notify=notify)
    assert [notice["sent"] for notice in report["notices"]] == [True, False]
    assert (received[0]["type"], report["status"]) == ("success", "done")
    assert "promoted to m@staging" in received[0]["message"]
    with pytest.raises(raydata.RaydataError):
        sweep(rows | {"target": "labl"}, out, GOOD, notify=notify)
    assert received[-1]["type"] == "failure"
    assert "did you mean 'label'" in received[-1]["message"]
    assert "Sweep m failed" in caplog.text
    files = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in [*files, caplog.text.encode()])


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({"t": tree(max_dept=[1])}, {}, "did you mean 'max_depth'"),
        ({"t": family("sklearn.tree", "Oak")}, {}, "sklearn.tree:Oak cannot be loaded"),
        ({"t": tree(class_weight=[None, {"yse": 2}])}, {}, "'yse', which is no class"),
        (GOOD, {"metric": "acuracy"}, "did you mean 'accuracy'"),
        (GOOD, {"min_test_rmse": 1}, "no metric 'rmse'"),
        (GOOD, {"cpus_per_worker": 3, "num_workers": 1}, "1 x 3 = 3 CPUs"),
        (GOOD, {"notify": "nowhere://x"}, "not an Apprise URL"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_trial(space, options, message, rows, cluster, tmp_path):
    with pytest.raises(raydata.ConfigError, match=message):
        sweep(rows, tmp_path / "out", space, **options)
    assert not (tmp_path / "out/trials").exists()


def test_held_out_rows_of_a_new_class_count_as_misses(tmp_path):
    log = pd.DataFrame(
        {"day": range(100), "a": [0, 1] * 50, "y": ["no", "yes"] * 45 + ["new"] * 10}
    )
    data = {"kind": "table", "path": str(tmp_path / "log.csv"), "target": "y", "split": "time"}
    data |= {"time_column": "day", "val_start": 60, "test_start": 80}
    log[:90].to_csv(tmp_path / "log.csv", index=False)
    assert sweep(data, tmp_path / "out", GOOD)["metrics"]["test"]["accuracy"] == 1
    log.to_csv(tmp_path / "log.csv", index=False)
    assert sweep(data, tmp_path / "out", GOOD)["metrics"]["test"]["accuracy"] == 0.5
