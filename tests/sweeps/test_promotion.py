"""Two models are compared only on samples that neither has seen."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from footage import write_video
from helpers import cli, epoch, ingest
from sklearn import metrics
from sweep_cases import family, sweep, tree

import raydata
from raydata.cli.demo.data import write_episodes
from raydata.kinds.registry import objective_type
from raydata.sweeps.registry import packing
from raydata.tasks import exposure
from raydata.tasks.jobs import Job

pytestmark = pytest.mark.slow
FOREST = {"forest": family("sklearn.ensemble", "RandomForestClassifier", n_estimators=10)}
LOGISTIC = {"logistic": family("sklearn.linear_model", "LogisticRegression")}


@pytest.fixture
def table(tmp_path):
    """Saves noisy rows, which a forest learns by heart. `b` is left out at first."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2000, 3)).round(6), columns=["a", "noise", "b"])
    frame["label"] = (frame["a"] + frame["b"] / 2 + rng.normal(0, 1.2, 2000) > 0).astype(int)

    def save(change=lambda frame: frame.drop(columns="b"), **options):
        change(frame).to_csv(tmp_path / "rows.csv", index=False)
        return {"kind": "table", "path": str(tmp_path / "rows.csv"), "target": "label", **options}

    return save


def rows_of_test(report):
    return raydata.open(report["store"]).head(9999, "test").to_pandas()


@pytest.mark.parametrize("change", ["column", "seed", "large"])
def test_a_model_is_not_credited_for_rows_that_it_learned(change, table, tmp_path, monkeypatch):
    out = tmp_path / "out"
    if change == "large":  # its samples' keys are then read from its store
        monkeypatch.setattr(packing, "_MAX_SAVED_SAMPLES", 100)
    first = sweep(table(), out, FOREST, metric="auroc")
    held_out_then = rows_of_test(first)["a"]
    if change == "seed":
        shutil.rmtree(out / "store")
    data = table(split_seed=1) if change == "seed" else table(lambda frame: frame)
    if change != "seed":  # or else the store would keep every row in its split
        ingest(data | {"val_size": 0.1, "test_size": 0.2}, out / "store", fresh=True)
    second = sweep(data, out, LOGISTIC, metric="auroc")

    test = rows_of_test(second)
    fresh = test[test["a"].isin(held_out_then)]
    decision = second["decision"]
    assert (decision["samples"], decision["left_out"]) == (len(fresh), len(test) - len(fresh))
    for version, key in ((1, "holder_test"), (2, "test")):
        chances = raydata.load_model(f"m@{version}", out).predict(fresh)["probability_1"]
        assert decision[key]["auroc"] == pytest.approx(
            metrics.roc_auc_score(fresh["label"], chances)
        )
    by_heart = raydata.load_model("m@1", out).predict(test)["probability_1"]
    assert metrics.roc_auc_score(test["label"], by_heart) > second["metrics"]["test"]["auroc"]
    assert second["promoted"]


def test_a_model_that_takes_a_dropped_column_is_scored_on_the_rows_that_the_store_kept(
    table, tmp_path
):
    out = tmp_path / "out"
    first = sweep(table(lambda frame: frame), out, LOGISTIC)
    second = sweep(table(lambda frame: frame, drop_columns="b"), out, LOGISTIC)
    assert second["decision"]["holder_test"] == first["metrics"]["test"]
    assert second["decision"]["left_out"] == 0


def test_models_shows_the_two_scores_that_decided(table, tmp_path):
    sweep(table(), tmp_path / "out", FOREST)
    second = sweep(table(split_seed=1), tmp_path / "out", LOGISTIC)
    decision = second["decision"]
    ours, theirs = (decision[key]["accuracy"] for key in ("test", "holder_test"))
    lines = cli("models", "m", "--registry", tmp_path / "out").stdout.splitlines()
    assert lines[1].endswith("none")
    assert lines[2].endswith(
        f"accuracy {ours:.4f} against {theirs:.4f} for version 1, on {decision['samples']} samples"
    )


def test_no_alias_moves_on_too_few_samples_or_on_unknown_ones(table, tmp_path, monkeypatch):
    out = tmp_path / "out"
    monkeypatch.setattr(packing, "_MAX_SAVED_SAMPLES", 0)
    sweep(table(), out, FOREST)

    def reason(data, **options):
        report = sweep(data, out, LOGISTIC, **options)
        assert not report["promoted"]
        assert report["decision"]["reason"].endswith(f"--promote {report['version']}`")
        return report["decision"]["reason"]

    few = reason(table(split_seed=1), min_gate_samples=200)
    assert "samples that neither trained on, and `min_gate_samples` is 200" in few
    # Every row has changed a little, and so has found another split.
    rounded = reason(table(lambda frame: frame.drop(columns="b").round({"noise": 3})))
    assert "a changed row cannot be told from a new one" in rounded
    shutil.rmtree(out / "store")
    assert "only its store says which samples" in reason(table(split_seed=2))


def test_new_rows_and_equal_rows_are_all_compared(table, tmp_path):
    """Each row has many twins in `train`, under another id."""

    def coarse(frame):
        return frame[["a", "label"]].round().assign(id=frame.index)

    sweep(table(lambda frame: coarse(frame[:1500]), drop_columns="id"), tmp_path / "out", FOREST)
    second = sweep(table(coarse, drop_columns="id"), tmp_path / "out", LOGISTIC)
    assert second["decision"]["samples"] == second["splits"]["test"]


def test_changed_rows_stay_in_their_split_by_a_key(table, tmp_path):
    def keyed(digits):
        return table(lambda frame: frame.round(digits).assign(id=frame.index), split_key="id")

    sweep(keyed(6), tmp_path / "out", FOREST)
    second = sweep(keyed(4), tmp_path / "out", LOGISTIC)
    assert second["promoted"] and second["decision"]["left_out"] == 0


@pytest.mark.parametrize(
    ("then", "today", "is_compared"),
    [
        ({}, {"split": "time", "time_column": "id"}, False),
        ({"split_key": "id"}, {"split_key": "id", "split_seed": 1}, False),
        ({"split": "time", "time_column": "id"}, {"test_size": 0.4}, False),
        ({"split": "time", "time_column": "id"}, {}, True),
    ],
)
def test_changed_rows_are_new_only_under_a_rule_that_kept_them_in_place(
    then, today, is_compared, table, tmp_path
):
    def day(digits, **options):
        return table(lambda frame: frame.round(digits).assign(id=frame.index), **options)

    sweep(day(6, drop_columns="id", **then), tmp_path / "out", FOREST)
    second = sweep(day(4, drop_columns="id", **then | today), tmp_path / "out", LOGISTIC)
    assert second["promoted"] == ("holder_test" in second["decision"]) == is_compared


def test_after_a_new_deal_no_twin_of_a_seen_row_is_compared(table, tmp_path):
    def day(**options):
        return table(lambda frame: frame.round(1).assign(noise=0, id=frame.index), **options)

    first = sweep(day(split_key="id"), tmp_path / "out", FOREST)
    data = raydata.open(first["store"])
    seen = pd.concat(data.head(9999, split).to_pandas() for split in ("train", "val"))
    second = sweep(
        day(split_key="id", split_seed=1), tmp_path / "out", LOGISTIC, min_gate_samples=5
    )
    test = rows_of_test(second).merge(seen[["a", "b"]].drop_duplicates(), "left", indicator=True)
    assert second["decision"]["samples"] == (test["_merge"] == "left_only").sum()


def test_respelled_classes_are_no_win_and_the_remedy_works(table, tmp_path):
    sweep(table(), tmp_path / "out", FOREST)
    words = table(lambda f: f.drop(columns="b").replace({"label": {0: "no", 1: "yes"}}))
    reason = sweep(words, tmp_path / "out", LOGISTIC)["decision"]["reason"]
    assert "its class '0' is gone, and 'no' is new" in reason
    assert cli(*shlex.split(reason.split("`")[-2])[1:]).returncode == 0
    assert raydata.load_model("m@staging", tmp_path / "out").version == 2


def test_a_warm_start_that_may_have_seen_changed_rows_passes_no_gate_on_them(table, tmp_path):
    out = tmp_path / "out"
    space = {"mlp": family("raydata.models", "MLP")}
    sweep(table(), out, space, epochs=1)
    changed = table(lambda frame: frame.drop(columns="b").round(4))
    options = {"warm_start": "m@1", "name": "tuned", "min_test_accuracy": 0.1}
    (gate,) = sweep(changed, out, space, epochs=1, **options)["gates"]
    assert "m@1, which may have trained on all of `test`" in gate["reason"]


def test_a_warm_start_inherits_what_was_seen(table, tmp_path):
    out = tmp_path / "out"
    space = {"mlp": family("raydata.models", "MLP")}
    first = sweep(table(), out, space, epochs=1)
    held_out_then = rows_of_test(first)["a"]
    second = sweep(table(split_seed=1), out, space, epochs=1, warm_start="m@1")
    fresh = int(rows_of_test(second)["a"].isin(held_out_then).sum())
    assert second["scored"]["test"] == fresh
    assert second["seen_by_warm_start"] == second["splits"]["test"] - fresh
    raydata.promote("m@staging", 2, out)
    third = sweep(table(split_seed=1), out, {"tree": tree(max_depth=1)})
    assert third["decision"]["samples"] == fresh


class Constant(torch.nn.Module):
    def __init__(self, data):
        super().__init__()
        self.scores = torch.nn.Parameter(torch.zeros(2))

    def forward(self, batch):
        return self.scores.expand(len(batch["label"]), 2)


def videos(folder):
    for number in range(24):
        write_video(folder / f"videos/{'ab'[number % 2]}/{number}.mp4", 4, seed=number)
    config = {"kind": "video", "index_paths": folder / "videos", "size": [8, 8], "clip_len": 1}
    config |= {"min_file_bytes": 0, "cache": "raw", "val_ratio": 0.2, "test_ratio": 0.5}

    def renamed():
        for path in folder.glob("videos/*/*.mp4"):
            path.rename(path.with_stem(f"0{path.stem}"))
        return config

    def samples(data):
        paths = data.head(99, "test")["path"].to_pylist()
        return [int(path.rpartition("/")[2].removesuffix(".mp4")) for path in paths]

    return config, {"model_class": Constant}, renamed, samples


def episodes(folder):
    config = {"kind": "episodes", "path": write_episodes(str(folder / "robot"), 16)}
    config |= {"size": [8, 8], "cache": "raw", "val_ratio": 0.2, "test_ratio": 0.5}

    def samples(data):
        return epoch(data, 999, split="test")[0]["episode_index"].tolist()

    model = family("raydata.models", "BehaviourCloning")
    return config, model, lambda: config | {"split_seed": 1}, samples


def mixed_tables(folder):
    rng = np.random.default_rng(0)
    sources = {}
    for name in ("north", "south"):
        frame = pd.DataFrame({"x": rng.normal(size=150), "label": rng.integers(2, size=150)})
        frame.to_csv(folder / f"{name}.csv", index=False)
        sources[name] = {"kind": "table", "path": folder / f"{name}.csv", "target": "label"}
        sources[name] |= {"val_size": 0.2, "test_size": 0.5}

    def changed():
        return {"kind": "mix", "sources": sources | {"south": sources["south"] | {"split_seed": 1}}}

    def samples(data):
        return epoch(data, 999, split="test")[0]["features"][:, 0].tolist()

    return {"kind": "mix", "sources": sources}, family("raydata.models", "MLP"), changed, samples


def save_edges(folder):
    rng = np.random.default_rng(0)
    pairs = np.unique(np.sort(rng.integers(60, size=(300, 2))), axis=0)
    frame = pd.DataFrame(pairs[pairs[:, 0] != pairs[:, 1]], columns=["source", "target"])
    frame.map("n{}".format).to_csv(folder / "edges.csv", index=False)
    return folder / "edges.csv"


def rows_as_tuples(data):
    return [tuple(row.values()) for row in data.head(9999, "test").to_pylist()]


def nodes(folder):
    frame = pd.DataFrame({"id": [f"n{n}" for n in range(60)], "x": range(60), "y": [0, 1] * 30})
    frame.to_csv(folder / "nodes.csv", index=False)
    table = {"path": folder / "nodes.csv", "feature_columns": "x", "label_column": "y"}
    config = {"kind": "graph", "edges": save_edges(folder), "nodes": table}
    config |= {"val_ratio": 0.2, "test_ratio": 0.5}

    def renumbered():
        frame[::-1].to_csv(folder / "nodes.csv", index=False)
        return config | {"seed": 1}

    def samples(data):
        return data.node_ids().take(data.graph.split("test")).to_pylist()

    return config, family("raydata.models", "GraphSAGE"), renumbered, samples


def links(folder):
    config = {"kind": "graph", "edges": save_edges(folder), "num_negatives": 1}
    config |= {"num_eval_negatives": 10, "val_ratio": 0.2, "test_ratio": 0.5}

    def samples(data):
        graph = data.graph
        ends = graph.rows(graph.seed_type, "ends").read()[graph.split("test")]
        return [tuple(data.node_ids().take(pair).to_pylist()) for pair in ends]

    return config, family("raydata.models", "GraphSAGE"), lambda: config | {"seed": 1}, samples


def relations(folder):
    frame = pd.read_csv(save_edges(folder)).set_axis(["head", "tail"], axis=1)
    frame.assign(relation=np.where(frame.index % 3, "likes", "knows")).to_csv(
        folder / "kg.csv", index=False
    )
    config = {"kind": "relations", "triples": folder / "kg.csv", "ratios": [0.3, 0.2, 0.5]}
    model = family("raydata.models", "RelationalModel", dim=4)
    return config, model, lambda: config | {"seed": 1}, rows_as_tuples


@pytest.mark.parametrize("case", [videos, episodes, mixed_tables, nodes, links, relations])
def test_each_kind_knows_its_samples_again_and_scores_only_the_others(case, tmp_path):
    config, model, changed, samples = case(tmp_path)
    sweep(config, tmp_path / "out", {"m": model}, epochs=1, global_batch_size=4 * 8)
    saved = raydata.load_model("m@staging", tmp_path / "out")
    held_out_then = set(samples(raydata.open(tmp_path / "out/store")))
    today = ingest(changed(), tmp_path / "today")
    unseen = np.array([sample in held_out_then for sample in samples(today)])
    assert 0 < unseen.sum() < len(unseen)

    objective = objective_type(today.kind)(today, ["mrr"])
    job = Job(str(tmp_path / "tmp"), 16, 0)
    overlap = exposure.overlap(objective, saved, job)
    assert (~overlap.seen).tolist() == unseen.tolist() and not overlap.doubtful.any()
    whole = objective.score(saved, "test", job)
    parts = [
        objective.score(saved, "test", Job(job.scratch, 16, 0, only=flags))
        for flags in (unseen, ~unseen)
    ]
    assert [part.samples for part in parts] == [unseen.sum(), (~unseen).sum()]
    for name in {"loss", "mrr"} & whole.metrics.keys():
        together = sum(part.metrics[name] * part.samples for part in parts) / whole.samples
        assert together == pytest.approx(whole.metrics[name], rel=1e-4)
