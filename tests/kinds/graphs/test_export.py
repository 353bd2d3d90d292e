"""The exported folders, against PyG's own partitioner and stores, and the lock on them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from graph_cases import plain_graph, pyg_partition, typed_graph
from helpers import cli, ingest, plain
from torch_geometric.distributed import LocalFeatureStore, LocalGraphStore

import raydata
from raydata.kinds.graphs import export, torch_file

GRAPHS = {
    "plain": plain_graph,
    "node times": lambda: plain_graph(time="node"),
    "edge times": lambda: plain_graph(time="edge"),
    "typed": typed_graph,
    "typed, node times": lambda: typed_graph(time="node"),
    "typed, edge times": lambda: typed_graph(time="edge"),
}


def load(path):
    return torch.load(path, weights_only=True)


def cut(graph, out, **options):
    return ingest({"kind": "graph", "data": graph, "name": "g", "num_parts": 3, **options}, out)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_same_assignment_gives_what_pyg_writes(name, tmp_path, monkeypatch):
    graph = GRAPHS[name]()
    assignment = np.random.default_rng(1).integers(0, 3, graph.num_nodes)
    cut(graph, tmp_path / "ours", assignment=assignment, chunk_edges=50)
    ours = tmp_path / "ours/g-partitions"
    theirs = tmp_path / "theirs"
    pyg_partition(graph, assignment, 3, theirs, monkeypatch)
    files = sorted(path.relative_to(theirs) for path in theirs.rglob("*.pt"))
    assert files == sorted(path.relative_to(ours) for path in ours.rglob("*.pt"))
    for file in files:
        assert plain(load(ours / file)) == plain(torch.load(theirs / file, weights_only=False)), (
            file
        )
    assert json.loads((ours / "META.json").read_text()) == json.loads(
        (theirs / "META.json").read_text()
    )


@pytest.mark.parametrize("name", GRAPHS)
def test_pygs_stores_load_every_part(name, tmp_path):
    graph = GRAPHS[name]()
    data = cut(graph, tmp_path)
    edges = nodes = 0
    for part in range(3):
        structure = LocalGraphStore.from_partition(str(tmp_path / "g-partitions"), part)
        features = LocalFeatureStore.from_partition(str(tmp_path / "g-partitions"), part)
        edges += sum(len(structure.get_edge_index(a)[0]) for a in structure.get_all_edge_attrs())
        for group in getattr(graph, "node_types", [None]):
            x = features.get_tensor(group_name=group, attr_name="x", index=None)
            in_part = torch.from_numpy(data.node_parts(group) == part)
            assert torch.equal(x, (graph[group] if group else graph).x[in_part])
            nodes += len(x)
    assert (nodes, edges) == (graph.num_nodes, graph.num_edges)
    assert raydata.verify(tmp_path) == []


def test_each_node_type_keeps_its_own_width(tmp_path):
    cut(typed_graph(widths=(2, 7)), tmp_path)
    features = load(tmp_path / "g-partitions/part_0/node_feats.pt")
    assert [entry["feats"]["x"].shape[1] for entry in features.values()] == [2, 7]


def test_no_split_item_is_dropped_however_few(tmp_path):
    graph = plain_graph()
    splits = {"train": [9, 3, 5, 7, 1, 0, 20], "val": [2, 4], "test": [8]}
    config = {"kind": "graph", "edges": {"path": graph.edge_index}, "num_parts": 3, "name": "g"}
    ingest(config | {"nodes": {"labels": graph.y, **splits}}, tmp_path)
    for split, nodes in splits.items():
        slices = [load(tmp_path / f"g-{split}-partitions/partition{i}.pt") for i in range(3)]
        assert torch.cat(slices).tolist() == nodes
        assert np.ptp([len(piece) for piece in slices]) <= 1
    assert torch.equal(load(tmp_path / "g-label/label.pt"), graph.y)


def _swap_features(content):
    content["feats"]["x"] = content["feats"]["x"].flip(0)


def _lose_an_edge(content):
    content.update({key: content[key][1:] for key in ("edge_id", "row", "col")})


def _move_a_node(content):
    content[0] = (content[0] + 1) % 3


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("g-partitions/part_1/node_feats.pt", _swap_features),
        ("g-partitions/part_2/graph.pt", _lose_an_edge),
        ("g-partitions/node_map.pt", _move_a_node),
        ("g-partitions/edge_map.pt", _move_a_node),
        ("g-train-partitions/partition0.pt", lambda content: content.add_(1)),
        ("g-label/label.pt", lambda content: content.add_(1)),
    ],
)
def test_verify_finds_damage_and_the_next_ingest_repairs_it(file, damage, tmp_path):
    cut(plain_graph(), tmp_path)
    damage(content := load(tmp_path / file))
    torch.save(content, tmp_path / file)
    (problem,) = raydata.verify(tmp_path)
    assert "is wrong" in problem
    assert cut(plain_graph(), tmp_path).report["tasks"]["done"] == 1
    assert raydata.verify(tmp_path) == []


def test_fewer_parts_leave_no_file_of_the_earlier_export(tmp_path):
    cut(plain_graph(), tmp_path, num_parts=5)
    cut(plain_graph(), tmp_path, num_parts=2)
    assert sorted(path.name for path in tmp_path.glob("g-partitions/part_*")) == [
        "part_0",
        "part_1",
    ]
    assert len(list(tmp_path.glob("g-train-partitions/*"))) == 2
    assert cli("verify", tmp_path).returncode == 0


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint8", "uint16", "bool"])
def test_written_tensors_are_what_torch_reads(dtype, tmp_path):
    array = (np.arange(24).reshape(2, 3, 4) % 5).astype(dtype)
    torch_file.save(str(tmp_path / "a.pt"), {("é", 1): array, "none": None, "empty": array[:0]})
    loaded = torch.load(tmp_path / "a.pt", weights_only=True, mmap=True)
    assert np.array_equal(loaded["é", 1], array)
    assert loaded["none"] is None
    assert loaded["empty"].shape == (0, 3, 4)


def cut_at_random(out, seed):
    config = {"kind": "graph", "data": plain_graph(), "method": "random", "num_parts": 3}
    return ingest(config | {"seed": seed}, out)


@pytest.mark.slow
def test_an_ingest_waits_for_the_export_of_another(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_RENEW_SECONDS", 0.05)
    write = export.write
    writers = []
    second_arrived = threading.Event()
    has_rivals = export.ExportLock._has_rivals
    first_writes = threading.Event()

    def watched_rivals(self):
        if rivals := has_rivals(self):
            second_arrived.set()
        return rivals

    def paused_write(root, files):
        """The first ingest stops halfway, until the second has met the lock or has written."""
        writers.append(threading.get_ident())
        if len(writers) == 2:
            first_writes.set()
            assert second_arrived.wait(60)
        elif len(set(writers)) == 2:
            second_arrived.set()
        return write(root, files)

    monkeypatch.setattr(export.ExportLock, "_has_rivals", watched_rivals)
    monkeypatch.setattr(export, "write", paused_write)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(cut_at_random, tmp_path, 1)
        assert first_writes.wait(60)
        second = pool.submit(cut_at_random, tmp_path, 2)
    assert writers == [writers[0]] * 4 + [writers[-1]] * 4
    assert raydata.open(tmp_path).fingerprint == second.result().fingerprint
    assert first.result().fingerprint != second.result().fingerprint
    assert raydata.verify(tmp_path) == []


def test_the_ticket_of_a_dead_ingest_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_DEAD_SECONDS", 0.1)
    cut_at_random(tmp_path, 1)
    (tmp_path / "export-lock/dead").touch()
    cut_at_random(tmp_path, 2)
    assert raydata.verify(tmp_path) == []
    assert not list((tmp_path / "export-lock").iterdir())


def test_an_ingest_that_lost_the_lock_publishes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_RENEW_SECONDS", 1000)
    write = export.write

    def write_after_takeover(root, files):
        for ticket in (tmp_path / "export-lock").iterdir():
            ticket.unlink()
        return write(root, files)

    monkeypatch.setattr(export, "write", write_after_takeover)
    with pytest.raises(raydata.RunError, match="took over"):
        cut_at_random(tmp_path, 1)
    assert not (tmp_path / "manifest.json").exists()
    assert not (tmp_path / "graph-partitions/META.json").exists()
