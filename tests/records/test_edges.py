"""Edge lists, triples and node tables that are easy to misread: each is read rightly, or told."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from graph_cases import stored_edges
from helpers import ingest
from pyarrow import parquet
from scipy import io, sparse

import raydata

RING = [(1, 2), (2, 3), (3, 1)]
KINDS = ["graph", "relations"]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def graph(folder, edges, **options):
    config = {"kind": "graph", "method": "random", "edges": edges, **options}
    return ingest(config, folder / "g", fresh=True)


def triples(folder, path, **options):
    return ingest({"kind": "relations", "triples": path, **options}, folder / "t", fresh=True)


def either(kind, folder, path, entry=None, **options):
    """The same edge list as a graph, or as a family of one relation."""
    entry = {"path": path, **(entry or {})}
    if kind == "graph":
        return graph(folder, entry, **options)
    family = entry | {"row_type": "node", "column_type": "node"}
    return ingest({"kind": kind, "families": family, **options}, folder / "r")


def pairs(data):
    ends = stored_edges(data) if data.kind == "graph" else next(iter(data.positives().values()))
    ids = data.node_ids().to_pylist()
    return sorted((ids[source], ids[target]) for source, target in ends.T.tolist())


def facts(data):
    ids = data.node_ids().to_pylist()
    by_type = data.positives().items()
    return sorted((ids[a], key[1], ids[b]) for key, ends in by_type for a, b in ends.T.tolist())


def warning(data):
    (only,) = data.report["warnings"]
    return only


def test_large_ids_in_arrays_and_lists_stay_apart_or_are_refused(tmp_path):
    edges = np.array([[2**63, 2**63 + 1, 7], [2**63 + 1, 7, 2**63 + 2]], np.uint64)
    data = graph(tmp_path, {"path": edges}, nodes={"train": [7, 2**63 + 1]})
    assert data.node_ids().take(data.graph.split("train")).to_pylist() == ["7", str(2**63 + 1)]
    with pytest.raises(raydata.InputError, match="too large for a float64"):
        graph(tmp_path, {"path": edges.astype(float)})
    parquet.write_table(pa.table({"src": [2.0**60], "dst": [1.0]}), tmp_path / "e.parquet")
    with pytest.raises(raydata.InputError, match=r"column 'src'.*too large for a float64"):
        graph(tmp_path, tmp_path / "e.parquet")


def test_float_ids_find_their_nodes_and_relations_and_codes_stay_text(tmp_path):
    edges = write(tmp_path / "e.csv", "source,target\n1,2.0\n2,3.0\n3,1.0\n")
    assert pairs(graph(tmp_path, edges, nodes={"count": 4})) == RING
    table = write(tmp_path / "n.csv", "id\n3\n2\n1\n")
    assert pairs(graph(tmp_path, edges, nodes={"path": table})) == RING
    with pytest.raises(raydata.InputError, match="the id 2 twice"):
        graph(tmp_path, edges, nodes={"path": write(table, "id\n1\n2\n2.0\n3\n")})
    path = write(tmp_path / "k.csv", "head,relation,tail\na,7,b\nb,7.0,c\n")
    assert facts(triples(tmp_path, path)) == [("a", "7", "b"), ("b", "7", "c")]
    codes = write(tmp_path / "c.csv", "source,target\n250,250.0\n250.1,250.00\n")
    assert pairs(graph(tmp_path, codes)) == [("250", "250.0"), ("250.1", "250.00")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_number_is_no_end_of_an_edge(kind, tmp_path):
    pd.DataFrame(RING, columns=["a", "b"]).to_csv(tmp_path / "e.csv")
    data = either(kind, tmp_path, tmp_path / "e.csv")
    assert pairs(data) == RING
    assert any("row number" in guess for guess in data.report["guesses"])
    assert "e.csv: source = 'a', target = 'b'" in data.report["guesses"]
    settled = either(kind, tmp_path, tmp_path / "e.csv", {"drop_columns": [0]})
    assert (pairs(settled), settled.report["warnings"]) == (RING, [])
    pd.DataFrame(RING, columns=["a", "b"], index=range(7, 7 + len(RING))).to_csv(tmp_path / "e.csv")
    with pytest.raises(raydata.InputError, match="row numbers or ids"):
        either(kind, tmp_path, tmp_path / "e.csv")
    assert pairs(either(kind, tmp_path, tmp_path / "e.csv", {"drop_columns": [0]})) == RING


def test_a_row_number_is_no_feature_or_label_but_may_be_a_nodes_id(tmp_path):
    edges = {"path": np.array(RING) - 1}
    pd.DataFrame({"f": [5.5, 6.5, 7.5]}).to_csv(tmp_path / "x.csv")
    pd.DataFrame({"topic": [4, 4, 9]}).to_csv(tmp_path / "y.csv")
    arrays = {"features": tmp_path / "x.csv", "labels": tmp_path / "y.csv"}
    whole = graph(tmp_path, edges, nodes=arrays, num_parts=1).part(0)
    assert (whole.x.tolist(), whole.y.tolist()) == ([[5.5], [6.5], [7.5]], [4, 4, 9])
    pd.DataFrame({"f": [5.5, 6.5, 7.5]}, index=[2, 0, 1]).to_csv(tmp_path / "n.csv")
    data = graph(tmp_path, edges, nodes={"path": tmp_path / "n.csv", "feature_columns": "f"})
    assert data.node_ids().to_pylist() == [2, 0, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_unused_columns_are_named_also_when_receipts_are_reused(kind, tmp_path):
    path = write(tmp_path / "e.tsv", "% asym positive\n1\t2 1 101\n2\t3 1 102\n3\t1 1 103\n")
    ends = {"source_column": 0, "target_column": 1}
    first, second = (either(kind, tmp_path, path, ends) for _ in range(2))
    assert pairs(first) == RING
    assert "not used: column_2, column_3" in warning(first)
    assert second.report["tasks"]["done"] == 0
    for key in ("warnings", "guesses"):
        assert second.report[key] == first.report[key]
    assert either(kind, tmp_path, path, {"drop_columns": [2, 3]}).report["warnings"] == []


@pytest.mark.parametrize("kind", KINDS)
def test_matrix_market_gives_its_entries_and_not_its_size(kind, tmp_path):
    matrix = sparse.coo_array(([0.5, 1.5, 2.5], tuple(np.array(RING).T - 1)), (3, 3))
    io.mmwrite(tmp_path / "m.mtx", matrix)
    data = either(kind, tmp_path, tmp_path / "m.mtx", {"drop_columns": "value"})
    assert (pairs(data), data.report["warnings"]) == (RING, [])


def test_the_nodes_of_a_matrix_are_not_lost_or_shifted_in_silence(tmp_path):
    text = "%%MatrixMarket matrix coordinate pattern general\n5 5 3\n1 2\n2 3\n3 1\n"
    path = write(tmp_path / "m.mtx", text)
    for kind in KINDS:
        assert either(kind, tmp_path, path).node_ids().to_pylist() == [1, 2, 3, 4, 5]
    with pytest.raises(raydata.InputError, match="declares 900,000,000 nodes"):
        graph(tmp_path, write(tmp_path / "huge.mtx", text.replace("5 5", "900000000 900000000")))
    with pytest.raises(raydata.InputError, match="numbers its nodes from 1"):
        graph(tmp_path, path, nodes={"features": np.ones((5, 2))})
    listed = graph(tmp_path, path, nodes={"path": write(tmp_path / "n.csv", "id\n1\n2\n3\n4\n5\n")})
    assert (pairs(listed), listed.report["counts"]["nodes"]) == (RING, 5)


@pytest.mark.parametrize(
    "top",
    ["% bip unweighted\n% 4 2 3\n", "%%MatrixMarket matrix coordinate pattern general\n2 3 4\n"],
)
def test_the_sides_of_a_bipartite_file_are_never_merged(top, tmp_path):
    path = write(tmp_path / "out.txt", top + "1 1\n1 2\n2 2\n2 3\n")
    for kind in KINDS:
        with pytest.raises(raydata.InputError, match=r"bipartite.*different types"):
            either(kind, tmp_path, path)
    data = graph(tmp_path, {"path": path, "type": ["user", "rates", "item"]})
    assert data.report["counts"]["nodes"] == 5


@pytest.mark.parametrize("kind", KINDS)
def test_a_line_of_counts_above_the_edges_is_a_question(kind, tmp_path):
    path = write(tmp_path / "e.txt", "3 3\n1 2\n2 3\n3 1\n")
    with pytest.raises(raydata.InputError, match=r"`skip_rows: 1`.*`skip_rows: 0`"):
        either(kind, tmp_path, path)
    assert len(pairs(either(kind, tmp_path, path, {"text": {"skip_rows": 0}}))) == 4
    data = either(kind, tmp_path, path, {"text": {"skip_rows": 1}})
    assert (pairs(data), data.report["warnings"]) == (RING, [])


def test_tails_do_not_become_relations_in_silence(tmp_path):
    rows = "0 1 0\n1 2 0\n2 3 1\n3 4 1\n"
    path = write(tmp_path / "train2id.txt", "4\n" + rows)
    with pytest.raises(raydata.InputError, match="skip_rows"):
        triples(tmp_path, path)
    with pytest.raises(raydata.InputError, match="relation_column: 2"):
        triples(tmp_path, path, text={"skip_rows": 1})
    data = triples(tmp_path, path, text={"skip_rows": 1}, relation_column=2)
    assert facts(data) == [(0, "0", 1), (1, "0", 2), (2, "1", 3), (3, "1", 4)]
    with pytest.raises(raydata.InputError, match="relation_column: 2"):
        triples(tmp_path, write(path, rows))
    assert triples(tmp_path, path, relation_column=1).report["warnings"] == []


def test_a_header_with_types_names_its_columns(tmp_path):
    header = "head_id:token\ttail_id:token\trelation_id:token\n"
    data = triples(tmp_path, write(tmp_path / "toy.kg", header + "m.a\tm.b\tgenre\n"))
    assert facts(data) == [("m.a", "genre", "m.b")]


def test_triples_that_look_like_comments_are_read_or_told(tmp_path):
    text = "song\tisa\twork\n# 1 Hits\tisa\talbum\n% abv\tisa\tunit\nalbum\tisa\twork\n"
    path = write(tmp_path / "kg.tsv", text)
    with pytest.raises(raydata.InputError, match="a comment or a row"):
        triples(tmp_path, path)
    assert len(facts(triples(tmp_path, path, text={"comment": ""}))) == 4


@pytest.mark.parametrize("head", ["Third Record", "#1 Record"])
def test_a_relation_that_is_named_like_a_column_does_not_hide_the_rows_above(tmp_path, head):
    rows = [(head, "by", "Big Star"), ("Big Star", "from", "Memphis"), ("Elvis", "from", "Memphis")]
    path = write(tmp_path / "kg.tsv", "".join("\t".join(row) + "\n" for row in rows))
    for options in ({}, {"header": False}):
        assert facts(triples(tmp_path, path, text=options)) == sorted(rows)


def test_a_title_that_could_be_a_row_is_told(tmp_path):
    edges = write(tmp_path / "e.csv", "alice,\nbo,cy\ncy,bo\n")
    with pytest.raises(raydata.InputError, match="a title or a row"):
        graph(tmp_path, edges)
    assert graph(tmp_path, {"path": edges, "text": {"skip_rows": 1}}).report["warnings"] == []


def test_a_feature_beyond_float32_is_refused_even_if_rounding_is_allowed(tmp_path):
    path = write(tmp_path / "e.csv", "source,target,weight\n0,1,0.5\n1,2,-1e50\n")
    with pytest.raises(raydata.InputError, match=r"'weight' has the value -1e\+50"):
        graph(tmp_path, {"path": path, "feature_columns": "weight"}, allow_rounding=True)


def test_nodes_labels_and_relations_that_differ_in_case_are_told_and_can_be_merged(tmp_path):
    edges = write(tmp_path / "e.csv", "source,target\nAnn,bo\nbo,ann\n")
    table = write(tmp_path / "n.csv", "id,y\nAnn,Cat\nbo,cat\n")
    nodes = {"path": table, "label_column": "y", "train": ["BO"]}
    data = graph(tmp_path, edges, nodes=nodes, fold_case=True)
    assert (data.classes, data.graph.split("train").tolist()) == (["cat"], [1])
    assert "'Ann' and 'ann'" in warning(graph(tmp_path, edges))
    path = write(tmp_path / "k.csv", "head,relation,tail\na,IsA,b\nb,isa,c\n")
    assert "'IsA' and 'isa'" in warning(triples(tmp_path, path))
    assert facts(triples(tmp_path, path, fold_case=True)) == [("a", "isa", "b"), ("b", "isa", "c")]


def test_an_array_of_features_keeps_its_type(tmp_path):
    path = write(tmp_path / "e.csv", "source,target,at\n0,1,1700000001\n1,2,3\n")
    entry = {"path": path, "features": np.array([1700000001, 3]), "drop_columns": "at"}
    exact = graph(tmp_path, entry, num_parts=1)
    assert (exact.part(0).edge_attr.max(), exact.report["warnings"]) == (1700000001, [])


def test_partition_folders_are_columns(tmp_path):
    table = pa.table({"head": [1, 2, 3], "tail": [2, 3, 1], "relation": ["p", "p", "q"]})
    parquet.write_to_dataset(table, tmp_path / "kg", partition_cols=["relation"])
    assert facts(triples(tmp_path, tmp_path / "kg")) == [(1, "p", 2), (2, "p", 3), (3, "q", 1)]
    assert "not used: relation" in warning(graph(tmp_path, tmp_path / "kg"))
    assert graph(tmp_path, {"path": tmp_path / "kg", "label_column": "relation"}).graph.edges[0][
        "classes"
    ] == ["p", "q"]


@pytest.mark.parametrize("name", ["{}.csv", "kg_{}.csv", "{}/0.csv", "split={}/0.csv"])
def test_files_named_after_splits_are_splits(name, tmp_path):
    for split, edges in {"train": "1,r,2\n2,r,3\n", "test": "3,r,4\n"}.items():
        write(tmp_path / "kg" / name.format(split), "head,relation,tail\n" + edges)
    for split, ids in {"train": "1\n2\n4\n", "test": "3\n"}.items():
        write(tmp_path / "nodes" / name.format(split), "id\n" + ids)
    assert triples(tmp_path, tmp_path / "kg").splits == {"train": 2, "test": 1}
    assert triples(tmp_path, tmp_path / "kg", split_by_name=False).splits == {"train": 3}
    edges = {"path": tmp_path / "kg", "drop_columns": "relation"}
    assert graph(tmp_path, edges).splits == {"train": 2, "test": 1}
    if name.startswith("split="):  # a folder that gives no split is a column
        edges["drop_columns"] = ["relation", "split"]
    data = graph(tmp_path, edges | {"split_by_name": False}, nodes={"path": tmp_path / "nodes"})
    assert data.splits == {"train": 3, "test": 1}
    assert data.node_ids().take(data.graph.split("test")).to_pylist() == [3]
    assert data.report["warnings"] == []


def test_a_family_that_is_another_turned_round_is_split_with_it_or_told(tmp_path):
    forward = np.random.default_rng(0).integers(40, size=(200, 2))
    families = []
    for edges, (row, column) in ((forward, ("drug", "gene")), (forward[:, ::-1], ("gene", "drug"))):
        np.savetxt(tmp_path / f"{row}.txt", edges, "%d")
        families.append({"path": tmp_path / f"{row}.txt", "row_type": row, "column_type": column})

    def leaks(data):
        train = {(key[0], *e) for key, ends in data.positives().items() for e in ends.T.tolist()}
        test = data.positives("test").items()
        return sum((key[2], b, a) in train for key, ends in test for a, b in ends.T.tolist())

    config = {"kind": "relations", "families": families}
    data = ingest(config | {"ratios": [0.7, 0, 0.3]}, tmp_path / "store")
    assert (leaks(data), data.report["warnings"]) == (0, [])
    distinct = np.unique(forward, axis=0)
    families[0]["path"] = {split: tmp_path / f"{split}.txt" for split in ("train", "test")}
    for path, edges in zip(families[0]["path"].values(), np.split(distinct, [150]), strict=True):
        np.savetxt(path, edges, "%d")
    with pytest.raises(raydata.InputError, match="Leave out 'gene-drug'"):
        ingest(config, tmp_path / "store")
    families[1]["path"] = {"train": families[1]["path"]}
    data = ingest(config, tmp_path / "store")
    assert warning(data).startswith(f"{leaks(data)} held-out edges are in train too, turned round")
