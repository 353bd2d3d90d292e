import numpy as np
import pytest
from graph_cases import communities, metis_cut, stored_edges
from helpers import ingest
from hypothesis import given, settings
from hypothesis import strategies as st

import raydata
from raydata.kinds.graphs.partition import native

METHODS = ["kaminpar", "metis", "recursive", "streaming", "random"]
# The partitioners run in a child process.
pytestmark = pytest.mark.slow


def cut(edges, out, nodes=None, **options):
    nodes = {"count": int(edges.max()) + 1} | (nodes or {})
    return ingest({"kind": "graph", "edges": {"path": edges}, "nodes": nodes, **options}, out)


def assert_balanced(sizes):
    assert np.abs(np.array(sizes) - np.mean(sizes)).max() <= max(0.03 * np.mean(sizes), 0.999)


@pytest.mark.parametrize("method", METHODS)
def test_parts_are_balanced_and_hold_exactly_the_inputs_edges(method, tmp_path):
    edges = communities(0)
    edges = np.hstack([edges, edges[:, :50], np.tile(np.arange(30), (2, 1))])  # repeats and loops
    data = cut(edges, tmp_path, {"count": 4100}, num_parts=5, method=method, chunk_edges=9000)
    assert raydata.verify(tmp_path) == []
    assert np.array_equal(stored_edges(data), edges)
    owner = data.node_parts()
    facts = data.report["partition"]
    assert_balanced(np.bincount(owner))
    crossing = owner[edges[0]] != owner[edges[1]]
    assert facts["cut_edges"] == crossing.sum()
    assert facts["halo_nodes"] == len(
        set(zip(edges[0, crossing], owner[edges[1, crossing]], strict=True))
    )
    assert method == "random" or facts["cut_edges"] < 1.5 * metis_cut(edges, 4100, 5)


@pytest.mark.parametrize("method", METHODS)
def test_training_nodes_are_balanced_on_request(method, tmp_path):
    edges = communities(1)
    first = cut(edges, tmp_path / "first", num_parts=4).node_parts()
    train = np.flatnonzero(first == 0)[:400]  # all in one part, if left alone
    data = cut(
        edges, tmp_path / "b", {"train": train}, num_parts=4, method=method, balance_train=True
    )
    assert_balanced(np.bincount(data.node_parts()))
    assert_balanced(np.bincount(data.node_parts()[train], minlength=4))


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_repeats_with_ray_tasks_and_without(method, cluster, tmp_path):
    config = {"kind": "graph", "edges": {"path": communities(2, edges=150_000)}, "num_parts": 4}
    config |= {"method": method, "seed": 3}
    alone = ingest(config, tmp_path / "a")
    assert ingest(config, tmp_path / "b", num_actors=2).fingerprint == alone.fingerprint


@settings(max_examples=12)
@given(st.data())
def test_any_small_graph_is_cut_evenly(tmp_path_factory, draw):
    nodes = draw.draw(st.integers(2, 30))
    node = st.integers(0, nodes - 1)
    edges = np.array(draw.draw(st.lists(st.tuples(node, node), min_size=3, max_size=40))).T
    options = {"num_parts": draw.draw(st.integers(1, nodes))}
    options["method"] = draw.draw(st.sampled_from(METHODS))
    data = cut(edges, tmp_path_factory.mktemp("g"), {"count": nodes}, **options)
    assert_balanced(np.bincount(data.node_parts(), minlength=options["num_parts"]))
    assert raydata.verify(data.uri) == []


def test_auto_streams_a_graph_that_does_not_fit(tmp_path):
    roomy = cut(communities(0), tmp_path).report["partition"]
    limit = roomy["estimate"]["needs_bytes"] - 1
    tight = cut(communities(0), tmp_path, memory_limit_bytes=limit).report["partition"]
    assert (roomy["method"], tight["method"]) == ("kaminpar", "streaming")


def test_hubs_do_not_get_the_search_that_is_quadratic_in_their_degree(tmp_path, monkeypatch):
    presets = []
    call = native.call

    def watched(function, *args):
        presets.append(args[4])
        return call(function, *args)

    monkeypatch.setattr(native, "call", watched)
    cut(communities(0), tmp_path / "even")
    star = cut(np.stack([np.zeros(50_000, int), np.arange(1, 50_001)]), tmp_path / "star")
    assert presets == ["eco", "default"]
    assert star.report["counts"]["cut_edges"] <= 25_000


@pytest.mark.parametrize(("present", "absent"), [("kaminpar", "metis"), ("metis", "kaminpar")])
def test_either_partitioner_serves_alone(present, absent, tmp_path, monkeypatch):
    monkeypatch.setitem(native.PACKAGES, absent, "a_package_without_a_wheel")
    functions = []
    call = native.call
    monkeypatch.setattr(native, "call", lambda *args: functions.append(args[0]) or call(*args))
    edges = communities(3, edges=150_000)
    with pytest.raises(raydata.ConfigError, match=f"`method: {absent}` needs the package"):
        cut(edges, tmp_path / "refused", method=absent)
    assert not (tmp_path / "refused").exists()
    chosen = cut(edges, tmp_path / "auto", num_parts=4).report
    streamed = cut(edges, tmp_path / "streaming", num_parts=4, method="streaming").report
    assert any(guess.startswith(f"method: {present}") for guess in chosen["guesses"])
    assert [present in function for function in functions] == [True, True]
    for report in (chosen, streamed):
        assert_balanced(report["partition"]["per_part"]["nodes"])
        assert report["counts"]["cut_edges"] < 1.5 * metis_cut(edges, 4000, 4)


def test_a_crash_in_native_code_is_a_clear_error():
    far_outside = np.array([2**40, 2**41, 2**42, 2**43])
    with pytest.raises(raydata.RunError, match=r"partitioner crashed.*SIG.*streaming"):
        native.call("metis", np.arange(5), far_outside, 2, 0)


REAL = {
    "Cora": lambda public: {"dataset": "Cora", "root_dir": public / "graph/cora"},
    "Facebook": lambda public: {"edges": public / "graph/snap/facebook_edges.csv"},
    "WN18RR": lambda public: {
        "edges": {"path": public / "graph/WN18RR/*.txt", "source_column": 0, "target_column": 2}
    },
}


@pytest.mark.parametrize("parts", [2, 4, 8])
@pytest.mark.parametrize("name", REAL)
def test_the_default_cut_is_within_five_percent_of_metis(name, parts, public, tmp_path):
    data = ingest({"kind": "graph", "num_parts": parts, **REAL[name](public)}, tmp_path)
    counts = data.report["counts"]
    ratio = counts["cut_edges"] / metis_cut(stored_edges(data), counts["nodes"], parts)
    print(f"{name}, {parts} parts: {ratio:.3f} of METIS's cut")
    assert ratio <= 1.05
    assert_balanced(data.report["partition"]["per_part"]["nodes"])
