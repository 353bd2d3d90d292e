"""Held-out edges and nodes are never trained on, however their splits are given or made."""

import numpy as np
import pytest
import torch
from graph_cases import plain_graph, typed_graph
from helpers import epoch, ingest
from torch_geometric.transforms import RandomLinkSplit, ToUndirected

import raydata
from raydata.sweeps.config import SweepConfig
from raydata.sweeps.planning import _ratios

pytestmark = pytest.mark.usefixtures("no_report_page")

BUYS = ("user", "buys", "item")
EDGES = {
    "train": [(n, (n + step) % 20) for n in range(20) for step in (1, 2)],
    "val": [(n, n + 3) for n in range(8)],
    "test": [(n, n + 4) for n in range(9)],
}
KINDS = ["graph", "relations"]


def write(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def named(folder, splits=EDGES):
    for split, edges in splits.items():
        write(folder / f"{split}.csv", "source,target", edges)
    return folder


def graph(folder, **config):
    return ingest({"kind": "graph", "method": "random", **config}, folder / "graph")


def either(kind, folder, entry, **options):
    if kind == "graph":
        return graph(folder, edges=entry, num_neighbors=[-1, -1], **options)
    if "val_ratio" in options or "test_ratio" in options:
        shares = [options.pop("val_ratio", 0), options.pop("test_ratio", 0)]
        options["ratios"] = [1 - sum(shares), *shares]
    family = entry | {"row_type": "node", "column_type": "node"}
    return ingest({"kind": kind, "families": family, **options}, folder / kind)


def seeds(data, split):
    if data.kind == "graph":
        rows = data.head(1000, split).to_pylist()
        return sorted((row["source"], row["target"]) for row in rows)
    (ends,) = data.positives(split).values()
    return sorted(map(tuple, np.array(data.node_ids())[np.array(ends)].T.tolist()))


def messages(data, split, edge_type=None):
    """The pairs that pass messages anywhere in a pass, by the nodes' numbers."""
    pairs = set()
    for batch in epoch(data, 3, split=split, drop_last=False):
        nodes = [batch[name] for name in edge_type[::2]] if edge_type else [batch, batch]
        ends = (batch[edge_type] if edge_type else batch).edge_index
        pairs |= set(zip(*(nodes[side].n_id[ends[side]].tolist() for side in (0, 1)), strict=True))
    return pairs


def with_mirrors(edges):
    return {*edges, *(edge[::-1] for edge in edges)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["files", "a usual column", "a named column"])
def test_the_splits_of_edges_are_used(kind, form, tmp_path):
    rows = [(*edge, split) for split, edges in EDGES.items() for edge in edges]
    entry = {"path": named(tmp_path / "raw")}
    if form == "a usual column":
        entry = {"path": write(tmp_path / "e.csv", "source,target,split", rows)}
    elif form == "a named column":
        entry = {"path": write(tmp_path / "e.csv", "source,target,phase", rows)}
        with pytest.raises(raydata.InputError, match=r"`split_column: phase`.*`drop_columns`"):
            either(kind, tmp_path, entry)
        assert either(kind, tmp_path, entry | {"drop_columns": "phase"}).splits.keys() == {"train"}
        entry["split_column"] = "phase"
    data = either(kind, tmp_path, entry)
    assert {split: seeds(data, split) for split in data.splits} == {
        split: sorted(edges) for split, edges in EDGES.items()
    }
    assert data.report["warnings"] == []
    assert type(data).given_splits(data.config) == set(EDGES)
    for ratio in ("val_ratio", "test_ratio"):
        with pytest.raises(raydata.ConfigError, match=r"Remove `(ratios|val_ratio|test_ratio)`"):
            either(kind, tmp_path, entry, **{ratio: 0.2})


@pytest.mark.parametrize("add_reverse", [False, True])
def test_a_graphs_given_test_edges_pass_no_messages(add_reverse, tmp_path):
    data = either("graph", tmp_path, {"path": named(tmp_path / "raw"), "add_reverse": add_reverse})
    close = with_mirrors if add_reverse else set
    assert messages(data, "train") == close(EDGES["train"])
    assert messages(data, "val") <= close(EDGES["train"])
    assert messages(data, "test") - close(EDGES["train"]) == close(EDGES["val"])
    assert raydata.verify(data.uri) == []


@pytest.mark.parametrize("kind", KINDS)
def test_val_comes_from_train_and_a_sweep_never_pools_the_test_file(kind, tmp_path):
    entry = {"path": named(tmp_path / "raw", {"train": EDGES["train"], "test": EDGES["test"]})}
    data = either(kind, tmp_path, entry, val_ratio=0.3)
    assert seeds(data, "test") == EDGES["test"]
    assert sorted(seeds(data, "train") + seeds(data, "val")) == sorted(EDGES["train"])
    with pytest.raises(raydata.ConfigError, match="Remove `test_size`"):
        _ratios(SweepConfig.model_construct(test_size=0.2), type(data), data.config)


@pytest.mark.parametrize("kind", KINDS)
def test_an_edge_in_two_splits_is_only_in_the_later(kind, tmp_path):
    splits = {"train": [*EDGES["train"], (0, 4), (5, 1)], "test": EDGES["test"]}
    entry = {"path": named(tmp_path / "raw", splits)}
    data = either(kind, tmp_path, entry | ({} if kind == "graph" else {"symmetric": True}))
    assert (seeds(data, "train"), seeds(data, "test")) == (sorted(EDGES["train"]), EDGES["test"])
    assert data.report["warnings"][0].startswith("2 edges are in a later split too")


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_in_two_splits_or_in_none_is_refused(kind, tmp_path):
    folder = named(tmp_path / "raw")
    extra = write(folder / "more.csv", "source,target", [(1, 9)])
    with pytest.raises(raydata.InputError, match=r"more\.csv"):
        either(kind, tmp_path, {"path": folder})
    extra.replace(tmp_path / "more.csv")
    (folder / "test.csv").write_bytes((folder / "train.csv").read_bytes())
    paths = [folder, {"train": folder / "val.csv", "test": folder / "val.csv"}]
    for path in paths[: 1 if kind == "graph" else 2]:
        with pytest.raises(raydata.InputError, match=r"is in \w+ and also in"):
            either(kind, tmp_path, {"path": path})


def test_an_edge_without_a_split_only_passes_messages_or_is_refused(tmp_path):
    rows = [(0, 1, "train"), (1, 2, "test"), (3, 0, "")]
    entry = {"path": write(tmp_path / "e.csv", "source,target,split", rows)}
    data = either("graph", tmp_path, entry)
    assert (data.splits, messages(data, "train")) == ({"train": 1, "test": 1}, {(3, 0)})
    with pytest.raises(raydata.InputError, match="line 4, column 'split': the split is missing"):
        either("relations", tmp_path, entry)


def test_the_held_out_edges_of_another_relation_are_hidden_too(tmp_path):
    likes = {"path": named(tmp_path / "likes"), "type": ["item", "like", "item"]}
    buys = {"path": named(tmp_path / "buys"), "type": BUYS, "add_reverse": True}
    config = {"edges": [buys, likes], "num_neighbors": [-1, -1]}
    with pytest.raises(raydata.ConfigError, match=r"`seed_type: \[user, buys, item\]`"):
        graph(tmp_path, **config)
    data = graph(tmp_path, seed_type=BUYS, **config)
    assert messages(data, "train", ("item", "like", "item")) == set(EDGES["train"])


def test_splits_of_edges_beside_labels_of_nodes_are_a_question(tmp_path):
    edges = {"path": named(tmp_path / "raw")}
    nodes = {"labels": np.arange(20) % 2}
    with pytest.raises(raydata.ConfigError, match=r"`seed_type: edges`.*`split_by_name: false`"):
        graph(tmp_path, edges=edges, nodes=nodes)
    assert graph(tmp_path, edges=edges, nodes=nodes, seed_type="edges").splits["test"] == 9
    pooled = graph(tmp_path, edges=edges | {"split_by_name": False}, nodes=nodes)
    assert (pooled.splits, pooled.report["counts"]["edges"]) == ({"train": 20}, 57)


def test_the_splits_of_nodes_are_used_and_never_pooled_or_features(tmp_path):
    edges = np.array(EDGES["train"])
    rows = [(n, n / 2, "test" if n > 14 else "train") for n in range(20)]
    nodes = {"path": write(tmp_path / "n.csv", "id,f,split", rows), "feature_columns": "f"}
    assert graph(tmp_path, edges=edges, nodes=nodes).splits == {"train": 15, "test": 5}
    with pytest.raises(raydata.InputError, match="give it only as `split_column: split`"):
        graph(tmp_path, edges=edges, nodes=nodes | {"feature_columns": ["f", "split"]})
    write(nodes["path"], "id,f,test_mask", [(n, 0, n > 14) for n in range(20)])
    with pytest.raises(raydata.InputError, match="'test_mask' seems to mark a split"):
        graph(tmp_path, edges=edges, nodes=nodes)
    for split in ("train", "test"):
        write(tmp_path / f"n/{split}.csv", "id", [row[:1] for row in rows if row[2] == split])
    with pytest.raises(raydata.ConfigError, match="Remove `test_ratio`"):
        graph(tmp_path, edges=edges, nodes=tmp_path / "n", test_ratio=0.2)
    with pytest.raises(raydata.ConfigError, match="and so does `val`"):
        graph(tmp_path, edges=edges, nodes={"path": tmp_path / "n", "val": [3]})


def test_a_split_by_ratio_keeps_an_edge_with_its_mirror_in_any_relation(tmp_path):
    pairs = np.random.default_rng(0).integers(200, size=(600, 2)).tolist()
    rows = [(a, "parent", b) for a, b in pairs] + [(b, "child", a) for a, b in pairs[:200]]
    rows += [(a, "knows", b) for a, b in with_mirrors(list(map(tuple, pairs[100:400])))]
    path = write(tmp_path / "kg.csv", "head,relation,tail", rows)
    data = ingest({"kind": "relations", "triples": path, "ratios": [0.6, 0.2, 0.2]}, tmp_path / "s")
    by_split = [
        {frozenset(edge) for ends in data.positives(split).values() for edge in ends.T.tolist()}
        for split in EDGES
    ]
    assert sum(map(len, by_split)) == len(set().union(*by_split))
    assert data.splits["test"] == pytest.approx(0.2 * len(set(rows)), rel=0.25)
    assert (sum(data.splits.values()), data.report["warnings"]) == (len(set(rows)), [])


def test_a_cut_in_time_parts_no_edge_from_its_mirror(tmp_path):
    edges = EDGES["train"] + [edge[::-1] for edge in EDGES["train"]]
    path = write(tmp_path / "e.csv", "source,target,timestamp", [(*edge, 2024) for edge in edges])
    options = {"seed_type": "edges", "test_ratio": 0.2}
    with pytest.raises(raydata.InputError, match=r"`time_column: timestamp`.*`drop_columns`"):
        graph(tmp_path, edges=path, **options)
    for key in ("time_column", "drop_columns"):
        data = graph(tmp_path, edges={"path": path, key: "timestamp"}, **options)
        assert not with_mirrors(seeds(data, "test")) & set(seeds(data, "train"))


def labelled_pairs(data, split, edge_type=None):
    triples = []
    for batch in epoch(data, 16, split=split, shuffle=False, drop_last=False):
        nodes = [batch[name] for name in edge_type[::2]] if edge_type else [batch, batch]
        store = batch[edge_type] if edge_type else batch
        ends = [nodes[side].n_id[store.edge_label_index[side]] for side in (0, 1)]
        triples += torch.stack([*ends, store.edge_label.long()]).T.tolist()
    return triples


def as_triples(store, prefixes=("",)):
    index = torch.cat([store[f"{prefix}edge_label_index"] for prefix in prefixes], dim=1)
    labels = torch.cat([store[f"{prefix}edge_label"] for prefix in prefixes])
    return torch.cat([index, labels[None].long()]).T.tolist()


@pytest.mark.parametrize("part", [0, 2])
def test_labelled_pairs_of_pyg_are_the_seeds(part, tmp_path):
    whole = typed_graph()
    del whole["sold"]
    splitter = RandomLinkSplit(edge_types=BUYS, rev_edge_types=("item", "rev_buys", "user"))
    pyg = splitter(ToUndirected()(whole))[part]
    data = graph(tmp_path, data=pyg, locality="none")
    assert labelled_pairs(data, "train", BUYS) == as_triples(pyg[BUYS])
    assert (data.num_classes, data.report["warnings"]) == (2, [])
    assert messages(data, "train", BUYS) <= set(map(tuple, pyg[BUYS].edge_index.T.tolist()))
    assert raydata.verify(data.uri) == []
    with pytest.raises(raydata.ConfigError, match="Remove `num_negatives`"):
        graph(tmp_path, data=pyg, num_negatives=1)
    with pytest.raises(raydata.ConfigError, match="Use `kind: graph`"):
        ingest({"kind": "relations", "data": pyg}, tmp_path / "relations")
    held = graph(tmp_path, data=pyg, test_ratio=0.4, num_neighbors=[-1, -1])
    tested = {(user, item) for user, item, _ in labelled_pairs(held, "test", BUYS)}
    assert tested and not tested & messages(held, "train", BUYS)


@pytest.mark.parametrize("prefixes", [("",), ("pos_", "neg_")])
def test_the_three_objects_of_a_link_split_are_the_splits(prefixes, tmp_path):
    parts = RandomLinkSplit(split_labels=len(prefixes) > 1)(plain_graph())
    data = graph(tmp_path, data=parts)
    for split, part in zip(EDGES, parts, strict=True):
        assert labelled_pairs(data, split) == as_triples(part, prefixes)
    tested = [(source, target) for source, target, _ in as_triples(parts[2], prefixes)]
    assert not with_mirrors(tested) & messages(data, "train")


def test_negatives_for_pairs_are_neither_pairs_nor_edges(tmp_path):
    pyg = plain_graph(nodes=20, edges=120)
    known = with_mirrors(list(map(tuple, pyg.edge_index.T.tolist())))
    pyg.edge_label_index = pyg.edge_index[:, :30]
    pyg.edge_index = pyg.edge_index[:, 30:]
    del pyg.edge_attr
    triples = labelled_pairs(graph(tmp_path, data=pyg, num_negatives=9), "train")
    assert len(triples) == 300
    assert all(((source, target) in known) == label for source, target, label in triples)


def test_pairs_with_times_see_no_later_edge(tmp_path):
    pyg = plain_graph(time="edge")
    pyg.edge_label_index = pyg.edge_index[:, :20]
    pyg.edge_label_time = pyg.edge_time[:20]
    for batch in epoch(graph(tmp_path, data=pyg, num_neighbors=[-1]), 1):
        (seed,) = batch.input_id.tolist()
        assert batch.edge_label_time == pyg.edge_label_time[seed]
        assert (batch.edge_time < batch.edge_label_time).all()


@pytest.mark.parametrize("kind", KINDS)
def test_masks_on_pygs_edges_are_splits_and_other_forms_are_refused(kind, tmp_path):
    pyg = typed_graph()
    del pyg["sold"], pyg["like"]
    pyg[BUYS].test_mask = torch.arange(120) < 30
    pyg[BUYS].train_mask = ~pyg[BUYS].test_mask
    config = {"kind": kind, "data": pyg} | ({"method": "random"} if kind == "graph" else {})
    assert ingest(config, tmp_path).splits == {"train": 90, "test": 30}
    pyg[BUYS].val_idx = torch.arange(5)
    with pytest.raises(raydata.InputError, match="val_idx` seems to hold a split"):
        ingest(config, tmp_path)


def test_seeds_that_no_edge_points_at_are_refused(tmp_path):
    writes = write(tmp_path / "e.csv", "source,target", [("a0", "p0"), ("a1", "p0")])
    authors = write(tmp_path / "n.csv", "id,field", [("a0", 0), ("a1", 1)])
    typed = (
        {"path": writes, "type": ["author", "writes", "paper"]},
        {"path": authors, "type": "author", "label_column": "field"},
    )
    for edges, nodes in (typed, ({"path": writes}, {"train": ["a0", "a1"]})):
        with pytest.raises(raydata.InputError, match=r"No edge points at.*`add_reverse: true`"):
            graph(tmp_path, edges=edges, nodes=nodes)
        (batch,) = epoch(graph(tmp_path, edges=edges | {"add_reverse": True}, nodes=nodes), 2)
        assert batch.num_edges == 4
    assert graph(tmp_path, edges=typed[0]).seed_node_type == "paper"
