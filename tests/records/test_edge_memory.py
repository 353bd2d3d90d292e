"""Graphs and relations keep every number and split, through random histories of their inputs."""

import numpy as np
import pandas as pd
import pytest
from helpers import epoch, ingest

import raydata

pytestmark = pytest.mark.usefixtures("no_report_page")
SPLITS = ("train", "val", "test")


class History:
    """A plain model of the rules: what was first given to a sample or a name holds for good."""

    def __init__(self):
        self.first_splits = {}
        self.names = {}
        self.last = None

    def check_numbers(self, owner, names):
        before = self.names.get(owner, [])
        assert list(names[: len(before)]) == before
        self.names[owner] = list(names)

    def check_splits(self, data, splits, changed=0):
        for sample, split in splits.items():
            assert self.first_splits.setdefault(sample, split) == split
        if self.last is not None:
            counts = (len(splits.keys() - self.last), len(self.last - splits.keys()), changed, 0)
            assert changes_of(data) == counts
        self.last = set(splits)


def changes_of(data):
    changes = data.manifest["history"][-1]["changes"]
    return tuple(changes[key] for key in ("added", "removed", "changed", "moved"))


def assert_settled(config, data):
    again = ingest(config, data.uri)
    assert (again.version, again.manifest["content_id"]) == (
        data.version,
        data.manifest["content_id"],
    )


def relation_splits(data):
    return {
        (data.node_ids(row)[head].as_py(), relation, data.node_ids(column)[tail].as_py()): split
        for split in data.splits
        for (row, relation, column), ends in data.positives(split).items()
        for head, tail in ends.T.tolist()
    }


def seed_splits(data):
    graph = data.graph
    ids = data.node_ids().to_pylist()
    if graph.seeds_are_edges:
        ends = graph.rows(graph.seed_type, "ends").read().tolist()
        ids = [(ids[source], ids[target]) for source, target in ends]
    return {ids[seed]: split for split in data.splits for seed in graph.split(split)}


def some_pairs(rng, day):
    """Each day has another part of all pairs, and nodes that sort before the known ones."""
    names = [f"n{number:02}" for number in range(20 - 3 * day, 36) if rng.random() < 0.85]
    pairs = [(a, b) for a in names for b in names if a < b and rng.random() < 0.6]
    return pd.DataFrame(rng.permutation(pairs), columns=["source", "target"])


@pytest.mark.parametrize("seed", range(2))
def test_relations_keep_numbers_and_splits(seed, tmp_path):
    rng = np.random.default_rng(seed)
    history = History()
    for day in range(5):
        triples = some_pairs(rng, day).set_axis(["head", "tail"], axis=1)
        triples["relation"] = rng.choice(list("zyxwvu"[day // 2 : day + 2]), len(triples))
        triples[rng.permutation(triples.columns)].to_csv(tmp_path / f"{day}.csv", index=False)
        config = {
            "kind": "relations",
            "triples": tmp_path / f"{day}.csv",
            "ratios": [0.6, 0.2, 0.2],
        }
        data = ingest(config, tmp_path / "store", prune=bool(day % 2))
        splits = relation_splits(data)
        assert splits.keys() == set(triples[["head", "relation", "tail"]].itertuples(index=False))
        history.check_splits(data, splits)
        history.check_numbers("nodes", data.node_ids().to_pylist())
        history.check_numbers("relations", data.families[0].relation_types)
    assert_settled(config, data)
    reseeded = ingest(config | {"seed": 1}, data.uri)
    moved = sum(splits[edge] != split for edge, split in relation_splits(reseeded).items())
    assert moved and changes_of(reseeded) == (0, 0, 0, moved)


def test_families_keep_their_numbers_in_any_order_and_when_gone(tmp_path):
    def family(row_type, column_type, **options):
        edges = pd.DataFrame({"source": list("abc"), "target": list("xyz")})
        return {"path": edges, "row_type": row_type, "column_type": column_type} | options

    def with_families(*families, **options):
        return ingest({"kind": "relations", "families": families} | options, tmp_path)

    buys = family("user", "item", decoder="bilinear")
    sells = family("shop", "ad")
    with_families(buys, sells)
    data = with_families(family("tag", "item"), sells, buys)
    assert list(data.node_counts) == ["user", "item", "shop", "ad", "tag"]
    assert [(family.name, family.decoder) for family in data.families] == [
        ("user-item", "bilinear"),
        ("shop-ad", "distmult"),
        ("tag-item", "distmult"),
    ]
    data = with_families(sells)
    assert (data.families[1].name, data.splits, len(data.node_counts)) == (
        "shop-ad",
        {"train": 3},
        5,
    )
    assert sum(int(batch.targets.sum()) for batch in epoch(data, 4)) == 3
    with pytest.raises(raydata.ConfigError, match="--fresh"):
        with_families(sells, node_types=["ad", "shop"])


@pytest.mark.parametrize("keep_ids", [True, False])
def test_seed_edges_keep_their_splits(keep_ids, tmp_path):
    rng = np.random.default_rng(0)
    history = History()
    for day in range(5):
        edges = some_pairs(rng, day)
        config = {"kind": "graph", "edges": edges, "method": "random", "num_negatives": 1}
        config |= {"val_ratio": 0.2, "test_ratio": 0.2, "keep_ids": keep_ids}
        data = ingest(config, tmp_path, prune=bool(day % 2))
        splits = seed_splits(data)
        assert splits.keys() == set(edges.itertuples(index=False))
        history.check_splits(data, splits)
        if keep_ids:
            history.check_numbers("nodes", data.node_ids().to_pylist())
    assert_settled(config, data)


@pytest.mark.parametrize("seed", range(2))
def test_seed_nodes_keep_their_numbers_rows_classes_and_splits(seed, tmp_path):
    rng = np.random.default_rng(seed)
    history = History()
    labels = {}
    for day in range(5):
        edges = some_pairs(rng, day)
        names = rng.permutation(np.unique(edges)).tolist()
        before = labels
        classes = ["dog", "cat", "bee", "ant"][day // 3 : day + 2]
        labels = {name: str(rng.choice(classes)) for name in names}
        nodes = pd.DataFrame({"id": names, "x": [int(name[1:]) for name in names]})
        table = {
            "path": nodes.assign(y=labels.values()),
            "feature_columns": "x",
            "label_column": "y",
        }
        config = {"kind": "graph", "edges": edges, "nodes": table, "test_ratio": 0.4}
        config["assignment"] = nodes.x.to_numpy() % 2
        data = ingest(config, tmp_path, prune=bool(day % 2))
        splits = seed_splits(data)
        assert splits.keys() == set(names)
        changed = sum(before.get(name, label) != label for name, label in labels.items())
        history.check_splits(data, splits, changed)
        ids = data.node_ids().to_pylist()
        history.check_numbers("nodes", ids)
        history.check_numbers("classes", data.classes)
        (batch,) = epoch(data, data.splits["train"])
        seen = [ids[node] for node in batch.n_id]
        assert batch.x[:, 0].tolist() == [int(name[1:]) for name in seen]
        assert [data.classes[label] for label in batch.y] == [labels[name] for name in seen]
        parts = {int(data.node_parts()[ids.index(name)]) - int(name[1:]) % 2 for name in names}
        assert parts == {0}
    assert raydata.verify(data.uri) == []
    assert_settled(config, data)
    assert ingest(config, tmp_path, fresh=True).node_ids().to_pylist() == names


def test_the_cuts_of_edges_by_time_move_on_and_never_back(tmp_path):
    log = pd.DataFrame({"source": np.arange(200), "target": np.arange(200) + 1, "at": range(200)})

    def splits_of(rows):
        config = {"kind": "graph", "edges": {"path": rows, "time_column": "at"}, "method": "random"}
        data = ingest(config | {"num_negatives": 1, "val_ratio": 0.1, "test_ratio": 0.1}, tmp_path)
        return data, seed_splits(data)

    _, first = splits_of(log[:100])
    data, grown = splits_of(log)
    assert data.splits == {"train": 160, "val": 20, "test": 20}
    assert {grown[edge] for edge in first} == {"train"} and changes_of(data) == (100, 0, 0, 20)
    data, shrunk = splits_of(log[:185])
    assert shrunk.items() <= grown.items() and changes_of(data) == (0, 15, 0, 0)
    with pytest.raises(raydata.InputError, match=r"val split is empty.*--fresh"):
        splits_of(log[:100])


def test_a_new_class_may_begin_among_the_held_out_nodes(tmp_path):
    nodes = pd.DataFrame({"id": list("abcd"), "label": ["cat", "dog", "cat", "ant"]})
    nodes["split"] = ["train", "train", "test", "test"]
    edges = {"path": pd.DataFrame({"source": list("ab"), "target": list("bc")})}
    for count in (3, 4):
        table = {"path": nodes[:count], "label_column": "label"}
        data = ingest({"kind": "graph", "edges": edges, "nodes": table, "num_parts": 1}, tmp_path)
    assert data.classes == ["cat", "dog", "ant"]
    assert data.head(split="test")["y"].to_pylist() == ["cat", "ant"]
