"""`filter` on edge lists gives the store that a file without those rows would give."""

import numpy as np
import pandas as pd
import pytest
from helpers import ingest

import raydata

KINDS = ["graph", "relations"]
RATINGS = pd.DataFrame(
    {
        "source": ["a", "b", "c", "d", "a", "e"],
        "target": ["b", "c", "a", "a", "c", None],
        "rating": [5, 4, 4, 1, 2, 1],
        "day": pd.date_range("2024-01-01", periods=6),
    }
)


def save(rows, path):
    if path.suffix == ".csv":
        rows.to_csv(path, index=False)
    else:
        rows.to_parquet(path, index=False)
    return path


def config_of(kind, path, **entry):
    entry = {"path": path, "source_column": "source", "target_column": "target", **entry}
    if kind == "graph":
        return {"kind": kind, "method": "random", "edges": entry}
    return {"kind": kind, "families": entry | {"row_type": "page", "column_type": "page"}}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("kind", KINDS)
def test_filtered_rows_are_no_edges_and_name_no_nodes(kind, suffix, tmp_path):
    whole = save(RATINGS, tmp_path / f"whole.{suffix}")
    kept = save(RATINGS[["source", "target"]][:3], tmp_path / f"kept.{suffix}")
    conditions = ["rating >= 2", "day < '2024-01-04'"]
    data = ingest(config_of(kind, whole, filter=conditions), tmp_path / "filtered")
    expected = ingest(config_of(kind, kept), tmp_path / "expected")
    assert data.node_ids().to_pylist() == ["a", "b", "c"]
    assert data.manifest["content_id"] == expected.manifest["content_id"]
    assert data.report["counts"] == expected.report["counts"] | {"rows_filtered_out": 3}
    assert data.report["warnings"] == []


@pytest.mark.parametrize("kind", KINDS)
def test_receipts_are_reused_only_for_the_same_filter(kind, tmp_path):
    path = save(RATINGS[:5], tmp_path / "edges.csv")

    def report_of(**entry):
        return ingest(config_of(kind, path, **entry), tmp_path / "store").report

    first = report_of(filter="rating >= 4")
    assert first["counts"]["rows_filtered_out"] == 2
    again = report_of(filter="rating >= 4")
    assert again["tasks"]["done"] == 0
    assert again["counts"] == first["counts"]
    assert report_of(filter="rating >= 2")["counts"]["rows_filtered_out"] == 1
    unfiltered = report_of()
    assert "rows_filtered_out" not in unfiltered["counts"]
    assert unfiltered["counts"]["nodes"] == 4


def test_a_graphs_filter_is_for_the_lists_that_have_none(tmp_path):
    path = save(RATINGS[:5], tmp_path / "edges.csv")
    edges = [
        {"path": path, "type": ["page", "likes", "page"], "label_column": "rating"},
        {"path": path, "type": ["page", "dislikes", "page"], "filter": "rating < 2"},
    ]
    config = {"kind": "graph", "method": "random", "edges": edges, "filter": "rating >= 4"}
    graph = ingest(config, tmp_path / "store").graph
    assert [stored["count"] for stored in graph.edges] == [3, 1]
    assert graph.rows(graph.edges[0], "y").read().tolist() == [5, 4, 4]


def test_triples_are_filtered_in_every_given_split(tmp_path):
    (tmp_path / "kg").mkdir()
    (tmp_path / "kg/train.tsv").write_text("head\trelation\ttail\na\tr\tb\nb\tr\tc\nx\tsame\ta\n")
    (tmp_path / "kg/test.tsv").write_text("head\trelation\ttail\nc\tr\ta\ny\tsame\tb\n")
    config = {"kind": "relations", "triples": tmp_path / "kg", "filter": "relation != 'same'"}
    data = ingest(config, tmp_path / "store")
    assert data.families[0].relation_types == ("r",)
    assert data.node_ids().to_pylist() == ["a", "b", "c"]
    assert data.splits == {"train": 2, "test": 1}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("rating > 5", "`filter` leaves none of the 6 edges in .*edges.csv"),
        ("ratnig > 3", "ratnig.*rating"),
        ("rating >", "is no condition"),
    ],
)
def test_a_bad_filter_is_refused_before_anything_is_written(kind, condition, message, tmp_path):
    path = save(RATINGS, tmp_path / "edges.csv")
    with pytest.raises(raydata.RaydataError, match=message):
        ingest(config_of(kind, path, filter=condition), tmp_path / "store")
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "graph", "edges": np.zeros((2, 3), int)}, "is an array.*Remove `filter`"),
        ({"kind": "graph", "edges": {"path": "e.csv", "labels": [0, 1]}}, "line up.*`labels`"),
        ({"kind": "graph", "data": object()}, "tables in `edges`"),
        ({"kind": "relations", "data": object()}, "`data` is none"),
        (config_of("relations", "e.csv"), "set `filter` in each family"),
    ],
)
def test_a_filter_that_has_no_table_to_itself_is_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(RATINGS, tmp_path / "e.csv")
    with pytest.raises(raydata.ConfigError, match=message):
        ingest(options | {"filter": "rating > 3"}, tmp_path / "store")
