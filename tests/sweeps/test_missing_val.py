"""Data that comes with `train` and `test` gets its `val` from `train`."""

import numpy as np
import pandas as pd
import pytest
import torch
from graph_cases import plain_graph
from helpers import ingest
from sweep_cases import tree

import raydata
from raydata.core.config.base import read_config
from raydata.sweeps.planning import data_config

NODES = pd.DataFrame({"id": range(60), "part": ["train"] * 45 + ["test"] * 15})


def as_swept(data, out):
    raw = read_config({"name": "m", "data": data, "model_search_space": {"m": tree()}})
    return ingest(data_config(raw.build(raydata.SweepConfig), raw, [])[1], out)


@pytest.mark.parametrize("form", ["masks", "lists", "column", "files"])
def test_graphs(form, tmp_path):
    graph = plain_graph()
    config = {"kind": "graph", "edges": graph.edge_index}
    if form == "masks":
        graph.train_mask = torch.arange(60) < 45
        graph.test_mask = torch.arange(60) >= 45
        config = {"kind": "graph", "data": graph}
    elif form == "lists":
        config["nodes"] = {"train": np.arange(45), "test": np.arange(45, 60)}
    elif form == "column":
        NODES.to_csv(tmp_path / "nodes.csv", index=False)
        config["nodes"] = {"path": tmp_path / "nodes.csv", "split_column": "part"}
    else:
        (tmp_path / "nodes").mkdir()
        for split, rows in NODES.groupby("part"):
            rows[["id"]].to_csv(tmp_path / f"nodes/{split}.csv", index=False)
        config["nodes"] = tmp_path / "nodes"
    data = as_swept(config, tmp_path / "store")
    ids = {
        split: data.node_ids().take(data.graph.split(split)).to_pylist() for split in data.splits
    }
    assert sorted(ids["test"]) == list(range(45, 60))
    assert ids["val"] and sorted(ids["train"] + ids["val"]) == list(range(45))
    assert data.report["warnings"] == []


def test_relations(tmp_path):
    (tmp_path / "kg").mkdir()
    for split, numbers in {"train": range(80), "test": range(80, 100)}.items():
        (tmp_path / f"kg/{split}.txt").write_text("".join(f"a{n}\tr\tb{n}\n" for n in numbers))
    config = {"kind": "relations", "triples": tmp_path / "kg"}
    as_configured = ingest(config, tmp_path / "given")
    data = as_swept(config, tmp_path / "store")
    (test,), (train,) = (as_configured.positives(split).values() for split in ("test", "train"))
    assert torch.equal(*data.positives("test").values(), test)
    divided = torch.cat([*data.positives("train").values(), *data.positives("val").values()], 1)
    assert sorted(divided.T.tolist()) == sorted(train.T.tolist())
    with pytest.raises(raydata.ConfigError, match="only a missing `val`"):
        ingest(config | {"ratios": [0.8, 0.1, 0.1]}, tmp_path / "store")
