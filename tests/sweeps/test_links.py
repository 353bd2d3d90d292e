"""Link prediction, from files to the best targets."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import cli, epoch, ingest
from sweep_cases import family, sweep
from torch_geometric.data import Data
from torch_geometric.transforms import RandomLinkSplit

import raydata
from raydata.kinds.graphs.view import GraphObjective
from raydata.models import GraphSAGE
from raydata.tasks.jobs import Job


@pytest.mark.slow
def test_the_ready_sweep_goes_from_movielens_files_to_recommendations(public, cluster, tmp_path):
    path = public / "interactions/ml-latest-small/ratings.csv"
    smaller = ["epochs=2", "model_search_space.sage.search_grid.hidden=32", "num_workers=0"]
    overrides = [f"data.edges.0.path={path}", "min_test_hits@10=0.5", *smaller]
    config = Path(__file__).parents[2] / "tune/links.yaml"
    report = raydata.sweep(config, tmp_path / "out", overrides=overrides, progress=False)
    test = report["metrics"]["test"]
    assert report["promoted"] and report["warnings"] == []
    assert 0.85 < test["auroc"] < 0.97 and test["mrr"] > 0.2  # by chance 0.5 and 0.05

    saved = raydata.load_model("links@staging", tmp_path / "out")
    rated = pd.read_csv(path)
    (tmp_path / "users.csv").write_text("userId\n7\n414\n")
    raydata.predict(saved, tmp_path / "users.csv", tmp_path / "p.csv", top_k=5, num_actors=0)
    best = pd.read_csv(tmp_path / "p.csv")
    assert best["source"].tolist() == [7] * 5 + [414] * 5
    unseen = np.setdiff1d(rated["movieId"], rated["movieId"][rated["userId"] == 7])
    # A pair's own subgraph gives what the shared one does.
    some = np.union1d(best["prediction"][:5], unseen[:200])
    pairs = saved.predict({"source": [7] * len(some), "target": some}).to_pandas()
    pairs = pairs.nlargest(5, "probability")
    assert pairs["target"].tolist() == best["prediction"][:5].tolist()
    assert pairs["probability"].tolist() == pytest.approx(best["probability"][:5].tolist(), 1e-4)
    assert rated.merge(best, left_on=["userId", "movieId"], right_on=["source", "prediction"]).empty

    turned = saved.predict({"movieId": some[:1], "userId": [7]})
    assert turned.select(["source", "target"]).to_pylist() == [{"source": 7, "target": some[0]}]
    for rows in ({"movieId": [4]}, {"userId": [7], "age": [20]}):
        with pytest.raises(raydata.InputError, match="named"):
            saved.predict(rows)
    assert "mrr" not in report["metrics"]["train"]

    command = ["predict", "links@staging", "users.csv", "--out", "e.parquet", "--registry", "out"]
    done = cli(*command, "--embeddings", "--node-type", "user", "--num-actors", "0", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    user = pd.read_parquet(tmp_path / "e.parquet").set_index("id")["embedding"][7]
    films = saved.predict(best["prediction"][:5], embeddings=True, node_type="movie")
    logits = torch.tensor(films["embedding"].to_pylist()) @ torch.tensor(user) + saved.model.bias
    assert logits.sigmoid().tolist() == pytest.approx(best["probability"][:5].tolist(), 1e-4)


@pytest.fixture
def blocks(tmp_path):
    """Edges join nodes of one colour, which the features show."""
    rng = np.random.default_rng(0)
    sources = rng.integers(200, size=1200)
    edges = np.stack([sources, (sources + 4 * rng.integers(1, 50, size=1200)) % 200])
    nodes = {"features": np.eye(4, dtype=np.float32)[np.arange(200) % 4]}
    config = {"kind": "graph", "edges": {"path": edges, "add_reverse": True}, "nodes": nodes}
    return config | {"num_negatives": 2, "num_eval_negatives": 20, "test_ratio": 0.2}


@pytest.mark.parametrize("fanouts", [[3, 3], [4, 2], [-1, -1]])
def test_metrics_do_not_depend_on_the_batches(blocks, fanouts, tmp_path):
    data = ingest(blocks | {"num_neighbors": fanouts}, tmp_path)
    objective = GraphObjective(data, ["hits@3"])
    model = GraphSAGE(data).eval()

    def measured(size, ranks):
        options = {"split": "test", "world_size": ranks}
        passes = (epoch(objective.for_evaluation, size, rank=r, **options) for r in range(ranks))
        with torch.no_grad():
            return objective.evaluate(
                objective.outcomes(model, b) for split_batches in passes for b in split_batches
            ).metrics

    assert set(measured(600, 1)) == set(objective.task.metrics)
    assert measured(48, 3) == pytest.approx(measured(600, 1), abs=2e-3)
    with pytest.raises(raydata.ConfigError, match="Raise `num_eval_negatives`"):
        _ = GraphObjective(data, ["hits@50"]).task.metrics


@pytest.mark.slow
def test_a_rival_is_ranked_among_todays_negatives(blocks, tmp_path):
    space = {"sage": family("raydata.models", "GraphSAGE", lr=0.02, dropout=0)}
    test = sweep(blocks, tmp_path / "out", space, epochs=2)["metrics"]["test"]
    assert test["auroc"] > 0.85
    saved = raydata.load_model("m@staging", tmp_path / "out")
    later = ingest(blocks | {"num_eval_negatives": 200}, tmp_path / "later")
    again = GraphObjective(later).score(saved, "test", Job(str(tmp_path / "tmp"), 64, 0)).metrics
    assert again["auroc"] == pytest.approx(test["auroc"], abs=0.02)
    assert again["mrr"] < test["mrr"] / 2


@pytest.mark.slow
def test_a_sweep_tells_pygs_labelled_pairs_apart_as_two_classes(blocks, tmp_path):
    edges = torch.from_numpy(blocks["edges"]["path"]).unique(dim=1)
    torch.manual_seed(0)
    parts = RandomLinkSplit()(Data(torch.from_numpy(blocks["nodes"]["features"]), edges))
    space = {"sage": family("raydata.models", "GraphSAGE", lr=0.02, dropout=0)}
    config = {"kind": "graph", "method": "random", "data": parts, "num_neighbors": [3]}
    report = sweep(config, tmp_path, space, epochs=3, global_batch_size=128)
    assert report["metrics"]["test"]["accuracy"] > 0.8


def test_a_rival_gets_features_less_its_own_centres(tmp_path):
    stores = []
    for start in (1_700_000_000, 1_700_001_024):
        path = tmp_path / f"{start}.csv"
        nodes = {"id": range(4), "at": start + np.arange(4), "y": [0, 1, 0, 1]}
        pd.DataFrame(nodes).to_csv(path, index=False)
        table = {"path": path, "feature_columns": "at", "label_column": "y"}
        config = {"kind": "graph", "method": "random", "edges": np.array([[0, 1, 2], [1, 2, 3]])}
        stores.append(ingest(config | {"nodes": table}, tmp_path / str(start)))
    earlier, later = stores
    rival = SimpleNamespace(data=earlier, transform=None)
    (batch,) = GraphObjective(later).batches_for(rival, "train", Job(str(tmp_path / "tmp"), 64, 0))
    assert batch.x[:4, 0].tolist() == [1022.5, 1023.5, 1024.5, 1025.5]  # less the middle
