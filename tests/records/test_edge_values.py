"""Ids, labels, times and features of edges and nodes, in the files that other tools write."""

from datetime import UTC

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import yaml
from graph_cases import stored_edges
from helpers import epoch, ingest

import raydata
from raydata.cli.first_config import write_config

pytestmark = pytest.mark.usefixtures("no_report_page")

RING = np.array([[0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 0]])


def write(path, text):
    path.write_text(text)
    return path


def graph(folder, edges, **options):
    config = {"kind": "graph", "method": "random", "num_parts": 1, "edges": edges, **options}
    return ingest(config, folder / "g", fresh=True)


def with_nodes(folder, columns, entry, suffix="csv", **options):
    path = folder / f"nodes.{suffix}"
    frame = pd.DataFrame({"id": range(6)} | columns)
    frame.to_csv(path, index=False) if suffix == "csv" else frame.to_parquet(path)
    return graph(folder, RING, nodes={"path": path, **entry}, **options)


def facts(data):
    ids = data.node_ids().to_pylist()
    by_type = data.positives().items()
    return {(ids[a], key[1], ids[b]) for key, ends in by_type for a, b in ends.T.tolist()}


def from_init(path, folder, **options):
    write_config(str(path), str(folder / "config.yaml"))
    config = yaml.safe_load((folder / "config.yaml").read_text())
    method = {"method": "random"} if config["kind"] == "graph" else {}
    return ingest(config | method | options, folder / "store")


@pytest.mark.parametrize("bad", ["NULL", "1.23457E+15"])
def test_a_table_of_nodes_has_no_null_or_rounded_id(bad, tmp_path):
    edges = write(tmp_path / "e.csv", "source,target\nann,bo\n")
    nodes = {"path": write(tmp_path / "n.csv", f"id\nann\nbo\n{bad}\n")}
    with pytest.raises(raydata.InputError, match=r"n.csv, line 4.*`types: \{id: text\}`"):
        graph(tmp_path, edges, nodes=nodes)
    data = graph(tmp_path, edges, nodes=nodes | {"text": {"types": {"id": "text"}}})
    assert data.node_ids().to_pylist() == ["ann", "bo", bad]


def test_2_and_2_point_0_are_one_node_beside_words_too(tmp_path):
    edges = write(tmp_path / "e.csv", "source,target\nann,2.0\n2,bo\nbo,ann\ncy,bo\n")
    assert graph(tmp_path, edges).node_ids().to_pylist() == ["2", "ann", "bo", "cy"]


def test_users_and_items_are_not_one_set_of_nodes(tmp_path):
    path = write(tmp_path / "e.csv", "user_id,item_id\n1,1\n2,3\n")
    with pytest.raises(raydata.InputError, match=r"one node.*type: \[user, rates, item\]"):
        graph(tmp_path, path)
    for types, nodes in ((["user", "rates", "item"], 4), (["node", "to", "node"], 3)):
        assert graph(tmp_path, {"path": path, "type": types}).report["counts"]["nodes"] == nodes
    write(path, "user_id,item_id\n1,4\n2,3\n")
    assert graph(tmp_path, path).report["warnings"] == []
    with pytest.raises(raydata.InputError, match="negatives would be drawn from both"):
        graph(tmp_path, path, num_negatives=1)
    write(path, "user_id,relation,item_id\n1,buys,1\n2,buys,3\n")
    with pytest.raises(raydata.InputError, match="row_type: user, column_type: item"):
        ingest({"kind": "relations", "triples": path}, tmp_path / "r")


def test_labels_that_differ_in_case_or_padding_are_one_class(tmp_path):
    labels = {"y": ["cat", "Cat", "cat ", "cat", "m", "M"]}
    data = with_nodes(tmp_path, labels, {"label_column": "y"}, "parquet")
    assert (data.classes, data.part(0).y.tolist()) == (["M", "cat", "m"], [1, 1, 1, 1, 2, 0])
    assert data.report["warnings"] == []
    apart = with_nodes(tmp_path, labels, {"label_column": "y"}, "parquet", fold_case=False)
    assert len(apart.classes) == 5


def test_a_class_keeps_its_number_when_another_spelling_becomes_the_commonest(tmp_path):
    nodes = {"path": tmp_path / "n.csv", "label_column": "y"}
    config = {"kind": "graph", "method": "random", "edges": RING, "nodes": nodes, "keep_ids": True}
    for cat in ("cat", "CAT"):
        pd.DataFrame({"id": range(6), "y": ["ant", "cat"] + [cat] * 4}).to_csv(
            nodes["path"], index=False
        )
        data = ingest(config, tmp_path / "store")
        assert (data.classes, data.head(6)["y"].to_pylist()[1:]) == (["ant", "cat"], ["cat"] * 5)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_numbers_with_some_text_never_become_classes(suffix, tmp_path):
    labels = {"y": ["1.5", "2.5", "3.5", "unknown", "5.5", "6.5"]}
    with pytest.raises(raydata.InputError, match="unknown"):
        with_nodes(tmp_path, labels, {"label_column": "y"}, suffix)
    entry = {"label_column": "y", "text": {"na_values": ["unknown"], "types": {"y": "float"}}}
    data = with_nodes(tmp_path, labels, entry, suffix)
    assert data.head(6)["y"].to_pylist() == [1.5, 2.5, 3.5, 5.5, 6.5]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_negative_label_of_a_node_is_a_question(suffix, tmp_path):
    labels = {"y": [1, -1, 1, -1, 0, 1]}

    def read(**text):
        return with_nodes(tmp_path, labels, {"label_column": "y", "text": text}, suffix)

    with pytest.raises(raydata.InputError, match="the label -1 may be a class"):
        read()
    assert read(types={"y": "text"}).classes == ["-1", "0", "1"]
    assert read(types={"y": "float"}).part(0).y.tolist() == labels["y"]
    assert read(na_values=["-1"]).head(6)["id"].to_pylist() == [0, 2, 4, 5]


def test_a_missing_rating_is_not_minus_one_and_no_seed(tmp_path):
    path = write(tmp_path / "e.csv", "source,target,stars\n0,1,-1\n1,2,\n2,0,4\n")
    data = graph(tmp_path, {"path": path, "label_column": "stars"}, seed_type="edges")
    assert data.head(3)["y"].to_pylist() == [-1, 4]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_times_reach_the_batch_exactly(suffix, tmp_path):
    times = pd.Timestamp("2024-03-01") + pd.to_timedelta([0, 1, 2, 250_000, 250_001, 10**6], "us")
    frame = pd.DataFrame({"source": RING[0], "target": RING[1], "at": times})
    path = tmp_path / f"e.{suffix}"
    if suffix == "jsonl":
        frame.astype({"at": str}).to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False) if suffix == "csv" else frame.to_parquet(path)
    data = graph(tmp_path, {"path": path, "time_column": "at"}, seed_type="edges")
    whole = data.part(0)
    seconds = whole.edge_time[whole.e_id.argsort()].tolist()
    assert seconds == [time.to_pydatetime().replace(tzinfo=UTC).timestamp() for time in times]
    seen = [batch.e_id.tolist() for batch in epoch(data, 1, shuffle=False)]
    assert [max(edges, default=-1) for edges in seen] == [-1, 0, 1, 2, 3, 4]


def test_a_feature_that_float32_would_blur_is_centred(tmp_path):
    columns = {
        "at": 1_700_000_000 + np.arange(6),
        "lat": 52.5 + np.arange(6) * 1e-6,
        "age": range(6),
    }
    entry = {"feature_columns": list(columns)}
    data = with_nodes(tmp_path, columns, entry)
    x = data.part(0).x.numpy()
    wanted = pd.DataFrame(columns).to_numpy()
    assert x.dtype == np.float32 and x[:, 2].tolist() == list(range(6))
    np.testing.assert_allclose(x + data.graph.nodes[0]["centres"], wanted, rtol=0, atol=1e-9)
    assert "'at' less 1700000002" in data.report["guesses"][-1]
    as_it_is = with_nodes(tmp_path, columns, entry, allow_rounding=True)
    assert np.array_equal(as_it_is.part(0).x, wanted.astype(np.float32))


def test_quotes_in_a_tsv_of_triples_are_letters(tmp_path):
    rows = [(f"song{n}", "by", f"band{n % 3}") for n in range(12)]
    rows[2:2] = [('"Heroes', "by", "band0"), ("a", "by", "band1"), ("b", "by", "band1")]
    rows.insert(5, ('Single 12"', "by", "band2"))
    path = write(tmp_path / "kg.tsv", "".join("\t".join(row) + "\n" for row in rows))
    assert facts(ingest({"kind": "relations", "triples": path}, tmp_path / "r")) == set(rows)
    data = graph(tmp_path, {"path": path, "target_column": 2, "drop_columns": 1})
    assert data.report["counts"]["edges"] == len(rows)


def karate_club():
    club = nx.karate_club_graph()
    for number, (_, _, attributes) in enumerate(club.edges(data=True)):
        attributes["kind"] = ["it's, {odd}", "plain"][number % 2]
        attributes["score"] = np.float64(number / 4)
    return club


@pytest.mark.parametrize(("name", "delimiter"), [("e.txt", " "), ("e.csv", ","), ("e.gz", "\t")])
def test_networkx_edge_lists_keep_their_attributes(name, delimiter, tmp_path):
    club = karate_club()
    nx.write_edgelist(club, tmp_path / name, delimiter=delimiter)
    entry = {"path": tmp_path / name, "weight_column": "weight", "label_column": "kind"}
    data = graph(tmp_path, entry | {"feature_columns": "score"}, seed_type="edges")
    assert data.report["warnings"] == []
    rows = [(r["source"], r["target"], r["y"], *r["x"]) for r in data.head(99).to_pylist()]
    assert rows == [(u, v, more["kind"], more["score"]) for u, v, more in club.edges(data=True)]
    whole = data.part(0)
    weights = [weight for _, _, weight in club.edges(data="weight")]
    assert whole.edge_weight[whole.e_id.argsort()].tolist() == weights
    family = {"path": tmp_path / name, "row_type": "a", "column_type": "a"}
    config = {"kind": "relations", "families": family | {"relation_column": "kind"}}
    assert facts(ingest(config, tmp_path / "r")) == {(u, kind, v) for u, v, kind, _ in rows}
    assert from_init(tmp_path / name, tmp_path).report["counts"]["edges"] == 2 * len(rows)


def test_networkx_edge_lists_without_plain_attributes_or_names(tmp_path):
    path = tmp_path / "e.txt"
    nx.write_edgelist(nx.cycle_graph(4, nx.DiGraph), path)
    assert stored_edges(graph(tmp_path, path)).tolist() == [[0, 1, 2, 3], [1, 2, 3, 0]]
    cities = nx.Graph([("Oslo", "Rome"), ("Rome", "New York")])
    nx.write_edgelist(cities, path)
    with pytest.raises(raydata.InputError, match=r"line 2.*delimiter='\\t'"):
        graph(tmp_path, path)
    nx.write_edgelist(cities, path, delimiter="\t")
    assert graph(tmp_path, path).node_ids().to_pylist() == ["New York", "Oslo", "Rome"]
    nx.write_edgelist(nx.Graph([(0, 1, {"weight": range(2)})]), path)
    with pytest.raises(raydata.InputError, match=r"line 1.*not plain numbers and text"):
        graph(tmp_path, path)


def test_n_triples_are_read_and_other_rdf_is_refused_by_its_name(tmp_path):
    text = r"""# people
<http://x/Zo\u00EB> <http://x/knows> <http://x/a,b> .
<http://x/Zoë>	<http://x/name> "Zoë \"Z\" . Lee"@en . # a remark

_:b1 <http://x/age> "7"^^<http://www.w3.org/2001/XMLSchema#int>.
<http://x/a,b> <http://x/knows> _:b1.
"""
    path = write(tmp_path / "kg.nt", text)
    assert facts(from_init(path, tmp_path, ratios=None)) == {
        ("http://x/Zoë", "http://x/knows", "http://x/a,b"),
        ("http://x/Zoë", "http://x/name", r'"Zoë \"Z\" . Lee"@en'),
        ("_:b1", "http://x/age", '"7"^^<http://www.w3.org/2001/XMLSchema#int>'),
        ("http://x/a,b", "http://x/knows", "_:b1"),
    }
    for content, message in {
        text + "<a> <b> .\n": "line 7.*not a triple",
        "<a> <b> <c> <graph> .\n": "N-Quads. Save it as N-Triples",
        "@prefix x: <http://x/> .\nx:a x:b x:c .\n": "Turtle. Save it as N-Triples",
    }.items():
        with pytest.raises(raydata.InputError, match=message):
            ingest({"kind": "relations", "triples": write(path, content)}, tmp_path / "r")


def test_a_small_world_with_many_relations_is_no_question(tmp_path):
    rows = [(f"land{n % 5}", f"tie{n % 17}", f"land{n % 4}") for n in range(60)]
    path = write(tmp_path / "kg.tsv", "".join("\t".join(row) + "\n" for row in rows))
    data = from_init(path, tmp_path, ratios=None)
    assert (facts(data), data.report["warnings"]) == (set(rows), [])


@pytest.mark.parametrize("form", ["files", "two sides", "a column", "triples", "relation last"])
def test_init_writes_a_config_that_keeps_the_splits(form, tmp_path):
    header, line = {
        "files": ("source,target\n", "{a},{b}\n"),
        "two sides": ("source,target\n", "u{a},v{b}\n"),
        "a column": ("source,target,phase\n", "{a},{b},{split}\n"),
        "triples": ("head,relation,tail,phase\n", "{a},r,{b},{split}\n"),
        "relation last": ("", "n{a}\tn{b}\tr{r}\n"),
    }[form]
    (tmp_path / "raw").mkdir()
    for a in range(40):
        split = "test" if a % 4 == 3 else "train"
        path = tmp_path / "raw" / ("edges.csv" if "phase" in header else f"{split}.csv")
        top = "" if path.exists() else header
        with path.open("a") as file:
            file.write(top + line.format(a=a, b=(a + 1) % 40, r=a % 2, split=split))
    data = from_init(tmp_path / "raw", tmp_path)
    assert (data.splits, data.report["warnings"]) == ({"train": 30, "test": 10}, [])
    assert epoch(data, 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "kind", "splits"),
    [
        ("UMLS", "relations", {"train": 5216, "val": 652, "test": 661}),
        ("decagon/bio-decagon-targets.csv", "graph", {"train": 284}),
    ],
)
def test_public_graphs_load_from_the_config_of_init(path, kind, splits, public, tmp_path):
    data = from_init(public / "graph" / path, tmp_path)
    assert (data.kind, data.splits) == (kind, splits)
