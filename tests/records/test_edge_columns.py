"""Columns and attributes of graphs that would be lost, or taken for something else."""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import ingest
from torch_geometric.data import Data

import raydata
from raydata.cli.first_config import write_config

pytestmark = pytest.mark.usefixtures("no_report_page")

NODES = 30
RING = pd.DataFrame({"a": range(NODES), "b": np.roll(range(NODES), -1)})
GRAPH = {"kind": "graph", "method": "random", "num_parts": 1}


@pytest.fixture
def save(tmp_path):
    def save(name, frame, **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        if name.endswith(".parquet"):
            frame.to_parquet(path)
        else:
            frame.to_csv(path, index=False, **options)
        return path

    return save


@pytest.fixture
def graph(tmp_path):
    return lambda **options: ingest(GRAPH | options, tmp_path / "store")


def from_init(path, folder):
    write_config(str(path), str(folder / "config.yaml"))
    return ingest(yaml.safe_load((folder / "config.yaml").read_text()) | GRAPH, folder / "store")


def by_number(data, key):
    whole = data.part(0)
    return whole[key][whole.n_id.argsort()].tolist()


def test_pygs_weights_and_types_reach_the_batches_and_steer_no_draw(graph):
    ends = torch.tensor(RING.to_numpy().T)
    weights = torch.arange(NODES) % 3 - 1.0
    pyg = Data(edge_index=ends, edge_weight=weights, edge_type=ends[0] % 4, num_nodes=NODES)
    data = graph(data=pyg, num_neighbors=[1])
    (batch,) = raydata.Loader(data, NODES, num_actors=0)
    assert sorted(batch.e_id.tolist()) == list(range(NODES))
    assert batch.edge_weight.tolist() == weights[batch.e_id].tolist()
    assert batch.edge_type.tolist() == pyg.edge_type[batch.e_id].tolist()
    assert not data.report["warnings"]


def test_a_mask_may_hold_numbers(graph):
    mask = (torch.arange(NODES) < 7).to(torch.uint8)
    ends = torch.tensor(RING.to_numpy().T)
    pyg = Data(edge_index=ends, num_nodes=NODES, train_mask=1 - mask, test_mask=mask.float())
    assert graph(data=pyg).splits == {"train": 23, "test": 7}


@pytest.mark.parametrize("name", ["nodes.csv", "nodes.parquet"])
@pytest.mark.parametrize(
    ("labels", "text", "classes"),
    [
        (np.arange(NODES) % 3, {}, 3),
        (np.arange(NODES), {}, NODES - 1),
        (np.arange(NODES) % 3, {"types": {"label": "float"}}, 0),
        (np.arange(NODES) * 100, {}, 0),
        (np.arange(NODES) % 3 / 2, {}, 0),
    ],
)
def test_classes_stay_classes_beside_a_gap(name, labels, text, classes, save, graph):
    frame = pd.DataFrame({"id": range(NODES), "label": [*labels[:-1], np.nan]})
    nodes = {"path": save(name, frame), "label_column": "label", "text": text}
    data = graph(edges=RING.to_numpy(), nodes=nodes)
    assert data.num_classes == classes
    np.testing.assert_equal(by_number(data, "y"), [*labels[:-1], -1 if classes else np.nan])


def test_a_negative_label_is_asked_about_however_it_is_written(save, graph):
    frame = pd.DataFrame({"id": range(NODES), "label": [np.nan, -1] + [1] * (NODES - 2)})
    nodes = {"path": save("nodes.csv", frame), "label_column": "label"}
    with pytest.raises(raydata.InputError, match=r"`na_values: \['-1', '-1.0'\]`"):
        graph(edges=RING.to_numpy(), nodes=nodes)
    data = graph(edges=RING.to_numpy(), nodes=nodes | {"text": {"na_values": ["-1", "-1.0"]}})
    assert by_number(data, "y")[:3] == [-1, -1, 1]


def test_neither_a_label_nor_an_id_becomes_a_feature(save, graph):
    path = save("nodes.csv", pd.DataFrame({"id": range(NODES), "size": 0.5, "label": 1}))
    nodes = {"path": path, "feature_columns": ["size", "label"], "label_column": "label"}
    with pytest.raises(raydata.InputError, match="'label' is the label"):
        graph(edges=RING.to_numpy(), nodes=nodes)
    with pytest.raises(raydata.InputError, match="'id' seems to hold ids"):
        graph(edges=RING.to_numpy(), nodes={"features": path})


def test_a_feature_is_no_end_of_an_edge(save, graph):
    path = save("edges.csv", RING.assign(size=7)[["size", "a", "b"]])
    assert len(graph(edges={"path": path, "feature_columns": "size"}).node_ids()) == NODES


@pytest.mark.parametrize("first", [{"edge_id": range(100, 130)}, {"date": "2024-01-31"}])
def test_a_rows_id_or_time_is_no_end_of_an_edge(first, save, graph):
    path = save("edges.csv", RING.assign(**first)[[*first, "a", "b"]])
    with pytest.raises(raydata.InputError, match="Set `source_column` and `target_column`"):
        graph(edges=path)
    data = graph(edges={"path": path, "source_column": "a", "target_column": "b"})
    assert len(data.node_ids()) == NODES


def test_triples_that_begin_with_the_relation_need_their_ends_named(save, tmp_path):
    frame = RING.assign(relation="binds", shown="Binds")[["relation", "shown", "a", "b"]]
    config = {"kind": "relations", "triples": save("kg.csv", frame)}
    with pytest.raises(raydata.InputError, match="Set `head_column` and `tail_column`"):
        ingest(config, tmp_path / "store")
    data = ingest(config | {"head_column": "a", "tail_column": "b"}, tmp_path / "store")
    assert data.node_counts == {"entity": NODES}


def test_a_dense_matrix_is_no_list_of_edges(graph, tmp_path):
    np.savetxt(tmp_path / "matrix.txt", np.roll(np.eye(8), 1, 0), fmt="%d")
    with pytest.raises(raydata.InputError, match="adjacency matrix"):
        graph(edges=tmp_path / "matrix.txt")


def test_false_links_are_not_taken_for_true(save, graph, tmp_path):
    pairs = RING.set_axis(["source", "target"], axis=1).assign(label=[1, 0] * 15)
    save("pairs/train.csv", pairs[:20])
    save("pairs/test.csv", pairs[20:])
    with pytest.raises(raydata.InputError, match="`filter: label == 1`"):
        graph(edges=tmp_path / "pairs", num_negatives=1)
    assert from_init(tmp_path / "pairs", tmp_path).splits == {"train": 10, "test": 5}


def test_false_triples_are_not_taken_for_true(save, tmp_path):
    frame = RING.assign(relation="next", truth=[1, -1] * 15)[["a", "relation", "b", "truth"]]
    config = {"kind": "relations", "triples": save("kg.tsv", frame, sep="\t", header=False)}
    with pytest.raises(raydata.InputError, match="`filter: column_3 == 1`"):
        ingest(config, tmp_path / "store")
    assert ingest(config | {"filter": "column_3 == 1"}, tmp_path / "store").splits == {"train": 15}


def test_flags_give_the_splits_once_they_are_named(save, graph):
    path = save("nodes.csv", pd.DataFrame({"id": range(NODES), "is_test": np.arange(NODES) < 4}))
    with pytest.raises(raydata.InputError, match="Set `split_column: is_test`"):
        graph(edges=RING.to_numpy(), nodes=path)
    data = graph(edges=RING.to_numpy(), nodes={"path": path, "split_column": "is_test"})
    assert data.splits == {"train": 26, "test": 4}


def test_init_joins_a_table_of_edges_and_one_of_nodes(save, tmp_path):
    sizes = np.arange(NODES) / 4
    save("web/edges.csv", RING)
    save("web/nodes.csv", pd.DataFrame({"id": range(NODES), "size": sizes, "label": [0, 1] * 15}))
    data = from_init(tmp_path / "web", tmp_path)
    assert by_number(data, "x") == sizes[:, None].tolist()
    assert by_number(data, "y") == [0, 1] * 15
    assert data.part(0).num_edges == 2 * NODES


def test_init_knows_a_weighted_edge_list_by_its_suffix(save, tmp_path):
    path = save("ring.edgelist", RING.assign(weight=0.5), sep=" ", header=False)
    assert len(from_init(path, tmp_path).node_ids()) == NODES


def test_init_takes_no_split_from_nodes_that_are_mostly_valid(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    (raw / "edges.csv").write_text("source,target\n0,1\n1,2\n2,3\n")

    def nodes_entry(flags):
        rows = "".join(f"{node},0.5,{flag}\n" for node, flag in enumerate(flags))
        (raw / "nodes.csv").write_text(f"id,size,is_valid\n{rows}")
        write_config(str(raw), str(tmp_path / f"{flags}.yaml"))
        return yaml.safe_load((tmp_path / f"{flags}.yaml").read_text())["nodes"]

    assert nodes_entry("0001")["split_column"] == "is_valid"
    assert "split_column" not in nodes_entry("1110")
    with pytest.raises(raydata.InputError, match="'is_valid' seems to mark a split"):
        ingest(tmp_path / "1110.yaml", tmp_path / "store")
