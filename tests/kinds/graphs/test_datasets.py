"""Named datasets, in their true raw layouts, against the loaders of PyG and OGB."""

import functools
import http.server
import os
import pickle
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from graph_cases import stored_edges
from helpers import epoch, ingest
from scipy import sparse
from torch_geometric import datasets, transforms
from torch_geometric.utils import coalesce

import raydata

MODEL = Path(__file__).parents[3] / ".models/all-MiniLM-L6-v2"
sys.modules["outdated"] = None  # or importing ogb asks PyPI for its latest version
RNG = np.random.default_rng(0)


def named(dataset, root, **options):
    config = {"kind": "graph", "dataset": dataset, "root_dir": root, "num_partitions": 2}
    return ingest(config | options, None)


def write_csv(path, rows, form="%d", header=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, form, ",", header=header, comments="")


def array(data, key, owner=None):
    return data.graph.rows(owner or data.graph.nodes[0], key).read()


def write_splits(folder, nodes):
    splits = dict(
        zip(("train", "valid", "test"), np.split(RNG.permutation(nodes), [15, 22]), strict=True)
    )
    for name, ids in splits.items():
        write_csv(folder / f"{name}.csv.gz", ids)
    return list(splits.values())


def write_ogb(folder, split):
    write_csv(folder / "raw/edge.csv.gz", RNG.integers(0, 28, (200, 2)))
    write_csv(folder / "raw/node-feat.csv.gz", RNG.normal(size=(30, 4)), "%.6f")
    write_csv(folder / "raw/node-label.csv.gz", RNG.integers(0, 5, 30))
    write_csv(folder / "raw/num-node-list.csv.gz", [30])
    write_csv(folder / "raw/num-edge-list.csv.gz", [200])
    return write_splits(folder / "split" / split, 30)


@pytest.mark.parametrize(("name", "split"), [("products", "sales_ranking"), ("arxiv", "time")])
def test_ogb_graphs_are_what_ogb_reads(name, split, tmp_path):
    from ogb.io.read_graph_raw import read_csv_graph_raw

    folder = tmp_path / f"dataset/ogbn-{name}/ogbn_{name}"
    splits = write_ogb(folder, split)
    data = named(f"ogbn-{name}", tmp_path)
    assert data.uri == str(tmp_path / f"partitions/ogbn-{name}/2-parts")
    (theirs,) = read_csv_graph_raw(str(folder / "raw"), add_inverse_edge=name == "products")
    edges = torch.from_numpy(theirs["edge_index"])
    assert np.array_equal(stored_edges(data), coalesce(edges) if name == "products" else edges)
    assert np.array_equal(array(data, "x"), theirs["node_feat"])
    labels = torch.load(f"{data.uri}/ogbn-{name}-label/label.pt", weights_only=True)
    assert labels.tolist() == np.loadtxt(folder / "raw/node-label.csv.gz").tolist()
    for ours, ids in zip(("train", "val", "test"), splits, strict=True):
        assert np.array_equal(data.graph.split(ours), ids)


def test_mag_is_what_pyg_reads(tmp_path):
    raw = tmp_path / "dataset/ogbn-mag/mag/raw"
    sizes = {"author": 20, "field_of_study": 6, "institution": 4, "paper": 30}
    write_csv(raw / "num-node-dict.csv.gz", [list(sizes.values())], header=",".join(sizes))
    write_csv(raw / "node-feat/paper/node-feat.csv.gz", RNG.normal(size=(30, 4)), "%.6f")
    write_csv(raw / "node-feat/paper/node_year.csv.gz", RNG.integers(2010, 2020, 30))
    write_csv(raw / "node-label/paper/node-label.csv.gz", RNG.integers(0, 5, 30))
    write_splits(raw / "split/time/paper", 30)
    for name in (
        "author___affiliated_with___institution",
        "author___writes___paper",
        "paper___cites___paper",
        "paper___has_topic___field_of_study",
    ):
        bounds = [sizes[end] for end in name.split("___")[::2]]
        write_csv(raw / f"relations/{name}/edge.csv.gz", RNG.integers(0, bounds, (50, 2)))
    order = ("author", "institution", "field_of_study", "paper")  # PyG takes its types' from this
    torch.save(
        {name: torch.randn(sizes[name], 3) for name in order}, raw / "mag_metapath2vec_emb.pt"
    )
    data = named("ogbn-mag", tmp_path)
    theirs = datasets.OGB_MAG(str(raw.parent.parent), "metapath2vec", transforms.ToUndirected())[0]
    assert [tuple(edges["name"]) for edges in data.graph.edges] == theirs.edge_types
    assert [nodes["name"] for nodes in data.graph.nodes] == theirs.node_types
    for edges in data.graph.edges:
        assert np.array_equal(array(data, "ends", edges).T, theirs[tuple(edges["name"])].edge_index)
    for nodes in data.graph.nodes:
        assert np.array_equal(array(data, "x", nodes), theirs[nodes["name"]].x)
    assert sorted(data.graph.split("val")) == np.flatnonzero(theirs["paper"].val_mask).tolist()
    assert raydata.verify(data.uri) == []
    as_ogb = tmp_path / "ogb/ogbn_mag"  # as OGB's own package lays it out
    shutil.copytree(raw, as_ogb / "raw")
    (as_ogb / "raw/split").rename(as_ogb / "split")
    assert named("ogbn-mag", as_ogb.parent).fingerprint == data.fingerprint


def assert_same_as_pyg(data, theirs):
    assert np.array_equal(stored_edges(data), theirs.edge_index)
    assert np.array_equal(array(data, "x"), theirs.x)
    assert np.array_equal(array(data, "y"), theirs.y)
    for split in ("train", "val", "test"):
        assert np.array_equal(data.graph.split(split), np.flatnonzero(theirs[f"{split}_mask"]))


def test_reddit_is_what_pyg_reads(tmp_path):
    (raw := tmp_path / "dataset/Reddit/raw").mkdir(parents=True)
    arrays = {"feature": RNG.normal(size=(30, 4)), "label": RNG.integers(0, 5, 30, np.int32)}
    np.savez(raw / "reddit_data.npz", node_types=RNG.integers(1, 4, 30), **arrays)
    edges = sparse.coo_matrix((np.ones(200), RNG.integers(0, 30, (2, 200))), (30, 30))
    sparse.save_npz(raw / "reddit_graph.npz", edges)
    assert_same_as_pyg(named("reddit", tmp_path), datasets.Reddit(str(raw.parent))[0])


def test_cora_is_what_pyg_reads(public, tmp_path):
    shutil.copytree(public / "graph/cora", tmp_path / "Cora/raw")
    assert_same_as_pyg(named("Cora", tmp_path), datasets.Planetoid(str(tmp_path), "Cora")[0])


def test_a_planetoid_file_cannot_run_code(tmp_path):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name in ("allx", "tx", "y", "ally", "ty", "graph", "test.index"):
        (tmp_path / f"ind.cora.{name}").write_bytes(pickle.dumps(Intruder()))
    with pytest.raises(raydata.InputError, match="mkdir, which is not allowed"):
        named("Cora", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_movielens_is_what_pyg_reads_and_is_split_by_time(public, tmp_path):
    source = public / "interactions/ml-latest-small"
    raw = tmp_path / "ml/raw/ml-latest-small"
    raw.mkdir(parents=True)
    movies = (source / "movies.csv").read_text().splitlines()[:400]
    known = {line.partition(",")[0] for line in movies}
    ratings = [
        r for r in (source / "ratings.csv").read_text().splitlines() if r.split(",")[1] in known
    ]
    (raw / "movies.csv").write_text("\n".join(movies))
    (raw / "ratings.csv").write_text("\n".join(ratings))
    data = named("MovieLens", tmp_path / "ml", title_model=str(MODEL))
    theirs = datasets.MovieLens(str(tmp_path / "ml"), model_name=str(MODEL))[0]
    assert np.allclose(array(data, "x"), theirs["movie"].x, atol=1e-5)
    rates = theirs["rates"]
    order = theirs["rates"].time.argsort(stable=True)
    bounds = [int(share * len(order)) for share in (0.8, 0.9)]
    for split, edges in zip(("train", "val", "test"), order.tensor_split(bounds), strict=True):
        folder = f"{data.uri}/MovieLens-{split}-partitions"
        slices = [torch.load(f"{folder}/partition{i}.pt", weights_only=True) for i in range(2)]
        exported = {key: torch.cat([piece[key] for piece in slices], -1) for key in slices[0]}
        assert torch.equal(exported["edge_label_index"], rates.edge_index[:, edges])
        assert torch.equal(exported["edge_label"], rates.edge_label[edges])
        assert torch.equal(exported["edge_label_time"], rates.time[edges] - 1)
    assert epoch(data, 512, split="test")[0]["rates"].edge_label_index.shape == (2, 512)
    assert raydata.verify(data.uri) == []


def test_missing_files_are_downloaded_once_and_a_failure_says_where_to_put_them(tmp_path):
    write_ogb(tmp_path / "arxiv", "time")
    shutil.make_archive(tmp_path / "site/arxiv", "zip", tmp_path, "arxiv")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        first = named("ogbn-arxiv", tmp_path / "root", download_from=url)
        with pytest.raises(raydata.InputError, match=r"edge.csv.gz is missing.*products.zip.*404"):
            named("ogbn-products", tmp_path / "root", download_from=url)
        server.shutdown()
    with pytest.raises(raydata.StorageError, match=r"products\.zip could not be fetched"):
        named("ogbn-products", tmp_path / "root", download_from=url)
    assert (
        named("ogbn-arxiv", tmp_path / "root", download_from=url).fingerprint == first.fingerprint
    )
