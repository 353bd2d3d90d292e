import numpy as np
import pyarrow as pa
import pytest
import torch
from graph_cases import stored_edges
from helpers import epoch, ingest
from pyarrow import parquet

import raydata

EDGES = np.array([[0, 1, 2, 3, 3], [1, 2, 3, 0, 1]])


def graph(out, **options):
    return ingest({"kind": "graph", "method": "random", **options}, out / "store")


def named_edges(data):
    ids = data.node_ids().to_pylist()
    return [(ids[source], ids[target]) for source, target in stored_edges(data).T]


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 2\n2 3\n3 0\n3 1\n",
        "# Directed graph\n# FromNodeId\tToNodeId\n0\t1\n1\t2\n2\t3\n3\t0\n3\t1\n",
        "\ufeffTarget;Source\r\n1;0\r\n2;1\r\n3;2\r\n\r\n0;3\r\n1;3",
        "id_1,id_2,weight\n0,1,.5\n1,2,1\n2,3,1\n3,0,1\n3,1,2\n",
    ],
)
def test_edge_lists_as_people_save_them_read_alike(text, tmp_path):
    (tmp_path / "edges.txt").write_text(text)
    assert np.array_equal(stored_edges(graph(tmp_path, edges=tmp_path / "edges.txt")), EDGES)


def test_parquet_and_both_shapes_of_npy_read_alike(tmp_path):
    parquet.write_table(pa.table({"dst": EDGES[1], "src": EDGES[0]}), tmp_path / "e.parquet")
    np.save(tmp_path / "wide.npy", EDGES)
    np.save(tmp_path / "tall.npy", EDGES.T.astype(np.uint8))
    for name in ("e.parquet", "wide.npy", "tall.npy"):
        assert np.array_equal(stored_edges(graph(tmp_path, edges=tmp_path / name)), EDGES)


@pytest.mark.parametrize(
    "pairs",
    [
        [("007", "7"), ("7", "x y"), ("x y", "z"), ("z", "007")],
        [(10**12, 5), (5, -3), (-3, 10**12)],
    ],
)
def test_string_and_sparse_ids_are_mapped_and_saved(pairs, tmp_path):
    (tmp_path / "e.csv").write_text("from,to\n" + "".join(f"{a},{b}\n" for a, b in pairs))
    data = graph(tmp_path, edges=tmp_path / "e.csv")
    assert named_edges(data) == pairs
    saved = parquet.read_table(tmp_path / "store/graph-ids/node.parquet")
    assert saved["id"].to_pylist() == data.node_ids().to_pylist()


def test_a_table_of_nodes_gives_features_labels_splits_and_times(tmp_path):
    (tmp_path / "e.csv").write_text("src,dst\nb,a\nc,b\n")
    rows = ["c,1,2,cat,train,2024-01-03", "a,3,4,dog,Valid,2024-01-01", "b,5,6,,,2024-01-02"]
    (tmp_path / "n.csv").write_text("id,f,g,kind,part,when\n" + "\n".join(rows))
    nodes = {"path": tmp_path / "n.csv", "feature_columns": ["f", "g"], "label_column": "kind"}
    nodes |= {"split_column": "part", "time_column": "when"}
    data = graph(tmp_path, edges=tmp_path / "e.csv", nodes=nodes, temporal_strategy="ignore")
    assert (data.splits, data.classes) == ({"train": 1, "val": 1}, ["cat", "dog"])
    (batch,) = epoch(data, 1, split="val")
    assert data.node_ids().take(batch.n_id.numpy()).to_pylist() == ["a", "b", "c"]
    assert batch.x.tolist() == [[3, 4], [5, 6], [1, 2]]
    assert batch.y.tolist() == [1, -1, 0]
    assert batch.time.diff().tolist() == [86400, 86400]


def test_several_types_from_files_with_mirrors(tmp_path):
    (tmp_path / "buys.csv").write_text("user,item,when\nann,1,5\nbo,1,6\nbo,9,7\n")
    entry = {"path": tmp_path / "buys.csv", "type": ["user", "buys", "item"], "add_reverse": True}
    data = graph(tmp_path, edges=[entry | {"time_column": "when"}], num_parts=1)
    whole = data.part(0)
    forward = whole["user", "buys", "item"]
    back = whole["item", "rev_buys", "user"]
    assert forward.edge_index.tolist() == back.edge_index.flip(0).tolist() == [[0, 1, 1], [0, 0, 1]]
    assert back.edge_time.tolist() == [5, 6, 7]
    assert data.node_ids("item").to_pylist() == [1, 9]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("0 1\n1 7\n", {"nodes": {"count": 3}}, r"e.txt, line 2.*id 7 is out of range.*0 to 2"),
        ("0 1\n-1 2\n", {"nodes": {"count": 3}}, r"line 2.*id -1 is out of range"),
        ("0 1\n1 3\n", {"nodes": {"features": np.ones((3, 2))}}, "id 3 is out of range"),
        ("0 1\n", {"nodes": {"count": 2, "features": np.ones((3, 2))}}, "3 rows.*gives 2"),
        ("0 1\n", {"nodes": {"train": [0], "test": [0]}}, "in the splits twice"),
        ("0 1\n", {"nodes": {"train": [5]}}, "id 5 is out of range"),
        ("0 1\n", {"num_parts": 0}, "num_parts.*greater than 0"),
        ("0 1\n1 2\n", {"num_parts": 4}, "more than the graph's 3 nodes"),
        ("0 1\n", {"method": "auto", "assignment": [0, 2]}, "node 1 in part 2"),
        ("0 1\n", {"method": "auto", "assignment": [0]}, "assigns 1 nodes"),
        ("a,b\n0,1\n2,\n", {}, "line 3.*an id is missing"),
        ("source,target\n", {}, "no edges"),
        ("", {}, "empty"),
        ("0\n1\n", {}, "none is left for the target"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(text, options, message, tmp_path):
    (tmp_path / "e.txt").write_text(text)
    with pytest.raises(raydata.RaydataError, match=message) as caught:
        graph(tmp_path, edges=tmp_path / "e.txt", **options)
    assert caught.value.exit_status == 2
    assert not (tmp_path / "store").exists()


def test_a_saved_pyg_object_is_never_unpickled(tmp_path):
    torch.save({"edge_index": EDGES}, tmp_path / "data.pt")
    with pytest.raises(raydata.ConfigError, match="pickle"):
        graph(tmp_path, data=tmp_path / "data.pt")


def test_the_email_graph_keeps_its_loops_and_its_repeat(public, tmp_path):
    path = public / "graph/snap/email-Eu-core.txt"
    data = graph(tmp_path, edges=path, method="auto", num_parts=4)
    assert named_edges(data) == list(map(tuple, np.loadtxt(path, int).tolist()))


@pytest.mark.parametrize(("kind", "key"), [("graph", "edges"), ("relations", "triples")])
def test_a_file_with_other_column_names_is_not_passed_over(kind, key, tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/a.csv").write_text("head,relation,tail\n1,r,2\n2,r,3\n")
    (tmp_path / "raw/b.csv").write_text("subject,predicate,object\n3,r,4\n4,r,5\n")
    with pytest.raises(
        raydata.InputError, match=r"b\.csv has the columns subject, .* none of head"
    ):
        ingest({"kind": kind, key: tmp_path / "raw"}, tmp_path / "store")
