"""The rules of splits, negatives and batches, checked with Python sets."""

import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from graph_cases import typed_graph
from helpers import epoch, ingest, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch_geometric.transforms import ToUndirected

import raydata


def store(folder, triples, **options):
    folder.mkdir(exist_ok=True)
    lines = "".join(f"n{head}\t{relation}\tn{tail}\n" for head, relation, tail in triples)
    (folder / "kg.tsv").write_text("head\trelation\ttail\n" + lines)
    return ingest({"kind": "relations", "triples": folder / "kg.tsv", **options}, folder / "store")


def triples_of(data, indices):
    names = [int(name[1:]) for name in data.node_ids().to_pylist()]
    return [
        (names[a], key[1], names[b]) for key, ends in indices.items() for a, b in ends.T.tolist()
    ]


def samples(data, batches):
    """Each sample as a forward triple, with its direction and target."""
    names = [int(name[1:]) for name in data.node_ids().to_pylist()]
    for batch in batches:
        relation = data.families[0].relation_types[batch.relation_type_index]
        for ends, target in zip(batch.edges.tolist(), batch.targets.tolist(), strict=True):
            head, tail = ends[::-1] if batch.back else ends
            yield (names[head], relation, names[tail]), batch.back, target


def mirrors(triples, symmetric):
    return {(tail, relation, head) for head, relation, tail in triples if relation in symmetric}


def random_triples(seed, count, nodes=40):
    rng = np.random.default_rng(seed)
    return [
        (rng.integers(nodes), "pqqrrrrr"[rng.integers(8)], rng.integers(nodes))
        for _ in range(count)
    ]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.sampled_from("pq"), st.integers(0, 5)), max_size=90),
    st.integers(0, 3),
    st.sampled_from(["uniform", "degree"]),
    st.sampled_from(["proportional", "even"]),
    st.integers(1, 9),
)
def test_split_and_negative_rules_hold_on_dense_graphs(
    tmp_path_factory, triples, negatives, sampling, interleave, size
):
    triples = [*triples, (0, "p", 1), *((n % 6, "fill", n // 6) for n in range(36))]
    options = {"num_negatives": negatives, "negative_sampling": sampling, "interleave": interleave}
    options |= {"ratios": [0.6, 0.2, 0.2], "symmetric": ["p"], "reverse": True, "chunk_edges": 30}
    data = store(tmp_path_factory.mktemp("kg"), triples, **options)
    splits = {split: triples_of(data, data.positives(split)) for split in data.splits}
    closed = {
        split: set(positives) | mirrors(positives, "p") for split, positives in splits.items()
    }
    everything = set(triples) | mirrors(triples, "p")
    assert set().union(*closed.values()) == everything
    assert sum(map(len, closed.values())) == len(everything)
    assert sorted(triples_of(data, data.adjacency())) == sorted(closed["train"])
    alone = Counter()
    for split, positives in splits.items():
        forbidden = closed["train"] if split == "train" else everything
        loaded = list(samples(data, epoch(data, size, split=split)))
        assert not {triple for triple, _, target in loaded if not target} & forbidden
        for back in (False, True):
            assert sorted(t for t, b, target in loaded if target and b == back) == sorted(positives)
            expected = Counter()
            for head, relation, tail in positives:
                options = {(n, relation, tail) if back else (head, relation, n) for n in range(6)}
                expected[tail if back else head, relation] += negatives * bool(options - forbidden)
                alone[back] += not options - forbidden
            drawn = [(t[2 * back], t[1]) for t, b, target in loaded if not target and b == back]
            assert Counter(drawn) == expected
    assert data.report["counts"]["positives_without_negatives"] == alone[False]
    assert data.report["counts"]["backward_positives_without_negatives"] == alone[True]


def test_no_edge_changes_its_split_when_the_data_grows(tmp_path):
    triples = random_triples(0, 900, 400)
    options = {"ratios": [0.8, 0.1, 0.1], "symmetric": True}
    small = store(tmp_path / "a", triples[:300], **options)
    large = store(tmp_path / "b", triples[::-1], **options)
    for split, share in zip(("train", "val", "test"), options["ratios"], strict=True):
        later = triples_of(large, large.positives(split))
        assert set(triples_of(small, small.positives(split))) <= set(later) | mirrors(later, "pqr")
        assert len(later) == pytest.approx(900 * share, rel=0.25)


def test_training_negatives_are_fresh_and_held_out_ones_are_fixed(tmp_path):
    data = store(tmp_path, random_triples(1, 400), ratios=[0.5, 0.25, 0.25])

    def negatives(batches):
        return Counter(triple for triple, _, target in samples(data, batches) if not target)

    loader = raydata.Loader(data, 16)
    first = negatives(loader)
    second = negatives(loader)
    assert (first & second).total() < first.total() / 4
    other = epoch(data, 7, split="val", seed=5, shuffle=True)
    assert negatives(other) == negatives(epoch(data, 16, split="val"))


@pytest.mark.parametrize("sampling", ["uniform", "degree"])
@pytest.mark.parametrize("taken", [1, 57])
def test_negatives_follow_their_distribution_also_when_few_are_legal(sampling, taken, tmp_path):
    triples = [(0, "r", tail) for tail in range(taken)]
    triples += [(head, "r", tail) for tail in range(60) for head in range(1, 2 + tail % 5 * 3)]
    data = store(tmp_path, triples, negative_sampling=sampling, num_negatives=6000 // taken)
    batches = (b for b in epoch(data, 4096) if (b.edges[:, 0] == 0).any())
    drawn = Counter(t[2] for t, _, target in samples(data, batches) if t[0] == 0 and not target)
    degrees = Counter(tail for _, _, tail in triples)
    weights = np.array([degrees[n] for n in range(taken, 60)]) ** (0.75 * (sampling == "degree"))
    counts = [drawn[node] for node in range(taken, 60)]
    assert stats.chisquare(counts, weights / weights.sum() * drawn.total()).pvalue > 0.001


def test_without_a_legal_weighted_candidate_the_draw_is_uniform(tmp_path):
    triples = [(0, "rare", 1), *((n, "other", n) for n in range(5))]
    data = store(tmp_path, triples, negative_sampling="degree", num_negatives=200)
    drawn = {
        t[2] for t, _, target in samples(data, epoch(data, 64)) if t[1] == "rare" and not target
    }
    assert drawn == {0, 2, 3, 4}


def test_relations_are_spread_over_the_epoch_or_take_turns(tmp_path):
    data = store(tmp_path, random_triples(2, 4000, 300))
    spread = [batch.relation_type_index for batch in epoch(data, 16)]
    assert spread[: len(spread) // 2].count(0) == pytest.approx(spread.count(0) / 2, rel=0.3)
    turns = [b.relation_type_index for b in epoch(data.with_options(interleave="even"), 16)]
    assert Counter(turns) == Counter(spread)
    assert all(set(turns[at : at + 3]) == {0, 1, 2} for at in range(0, 3 * turns.count(0), 3))


def test_positives_are_well_shuffled(tmp_path):
    data = store(tmp_path, [(n, "r", n) for n in range(3000)], num_negatives=0)
    (order,) = (batch.edges[:, 0].numpy() for batch in epoch(data, 3000))
    assert abs(stats.spearmanr(order, np.arange(3000))[0]) < 0.06
    assert abs(stats.spearmanr(order[1:], order[:-1])[0]) < 0.06


def test_decagon_files_make_families_with_their_own_node_types(tmp_path):
    header = "STITCH 1,STITCH 2,Polypharmacy Side Effect,Side Effect Name\n"
    (tmp_path / "combo.csv").write_text(header + "C1,C2,E1,ache\nC2,C1,E1,ache\nC2,C3,E2,itch\n")
    (tmp_path / "targets.csv").write_text("STITCH,Gene\nC1,10\nC4,7\n")
    families = [
        {"path": tmp_path / "combo.csv", "row_type": "drug", "column_type": "drug"},
        {"path": tmp_path / "targets.csv", "row_type": "drug", "column_type": "gene"},
    ]
    families[0]["symmetric"] = True
    data = ingest({"kind": "relations", "families": families, "reverse": True}, tmp_path / "s")
    assert data.node_counts == {"drug": 4, "gene": 2}
    assert [family.relation_types for family in data.families] == [("E1", "E2"), ("drug-gene",)]
    forward, back = epoch(data, 8, shuffle=False)[-2:]
    assert plain([forward.node_type_row, forward.node_type_column, forward.back]) == [0, 1, False]
    assert plain([back.node_type_row, back.node_type_column, back.back]) == [1, 0, True]
    assert forward.edges.tolist() == [[0, 1], [0, 0], [3, 0], [3, 1]]
    assert back.edges[::2].tolist() == [[0, 3], [1, 0]]
    assert back.targets.tolist() == [1, 0, 1, 0]


def test_hetero_data_loads_without_its_mirror_relations(tmp_path):
    graph = typed_graph()
    del graph["like"]
    data = ingest({"kind": "relations", "data": ToUndirected()(graph.clone())}, tmp_path)
    assert data.adjacency().keys() == set(graph.edge_types)
    for name, ends in data.adjacency().items():
        assert torch.equal(ends, graph[name].edge_index.unique(dim=1))
    assert "rev_buys" in data.report["warnings"][0]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a\tr\tb\nb\t\tc\n", {"text": {"header": False}}, "line 2.*missing"),
        ("1 2\n3 4\n", {}, "none is left"),
        ("head,relation,tail\n", {}, "no edges"),
        ("head,relation,tail\na,likes,b\n", {"symmetric": ["like"]}, "did you mean 'likes'"),
        ("head,relation,tail\na,r,b\n", {"ratios": [0.8, 0.1, 0.2]}, "add up to 1"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(text, options, message, tmp_path):
    (tmp_path / "kg.txt").write_text(text)
    with pytest.raises(raydata.RaydataError, match=message):
        ingest({"kind": "relations", "triples": tmp_path / "kg.txt", **options}, tmp_path / "s")
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("name", "nodes", "mirrored"), [("UMLS", 135, 97), ("WN18RR", 40943, 1086)]
)
def test_public_graphs_load_with_their_given_splits(name, nodes, mirrored, public, tmp_path):
    folder = public / "graph" / name
    data = ingest({"kind": "relations", "triples": folder, "negative_sampling": "degree"}, tmp_path)
    ids = data.node_ids().to_pylist()
    for split, file in {"train": "train", "val": "valid", "test": "test"}.items():
        by_type = data.positives(split).items()
        lines = [
            f"{ids[a]}\t{key[1]}\t{ids[b]}" for key, ends in by_type for a, b in ends.T.tolist()
        ]
        assert sorted(lines) == sorted((folder / f"{file}.txt").read_text().splitlines())
    assert len(ids) == nodes
    assert data.report["counts"]["test_mirrors_in_train"] == mirrored
    assert sum(int(batch.targets.sum()) for batch in epoch(data, 512)) == data.splits["train"]


def test_the_decagon_targets_load_as_they_are(public, tmp_path):
    family = {"path": public / "graph/decagon/bio-decagon-targets.csv", "row_type": "drug"}
    data = ingest({"kind": "relations", "families": family | {"column_type": "gene"}}, tmp_path)
    assert data.splits == {"train": 18_690}


DENSE = {
    "inner_product": lambda family, r: torch.eye(5),
    "distmult": lambda family, r: family.diagonals[r].diag(),
    "bilinear": lambda family, r: family.matrices[r],
    "dedicom": lambda f, r: f.diagonals[r].diag() @ f.matrices[0] @ f.diagonals[r].diag(),
}


@pytest.mark.parametrize("kind", DENSE)
def test_each_decoder_gives_its_dense_formula(kind, tmp_path):
    graph = typed_graph()
    graph["user", "views", "item"].edge_index = graph["buys"].edge_index[:, :9]
    data = ingest({"kind": "relations", "data": graph, "reverse": True}, tmp_path)
    nodes = {name: torch.randn(count, 5) for name, count in data.node_counts.items()}
    decoder = raydata.EdgeDecoder(data, 5, kind)
    tables = list(nodes.values())
    for batch in epoch(data, 64):
        family = data.families[batch.relation_family_index]
        matrix = DENSE[kind](
            decoder.families[batch.relation_family_index], batch.relation_type_index
        )
        dense = tables[family.node_type_row] @ matrix @ tables[family.node_type_column].T
        dense = dense.T if batch.back else dense
        assert torch.allclose(decoder(nodes, batch), dense[tuple(batch.edges.T)], atol=1e-5)
        assert torch.allclose(decoder.score_all(tables, batch), dense[batch.edges[:, 0]], atol=1e-5)


def test_metrics_match_their_definitions(tmp_path):
    data = store(tmp_path, random_triples(3, 500, 15), ratios=[0.6, 0.2, 0.2])
    table = torch.randint(0, 6, (3, 15, 15)).float()
    true = defaultdict(set)
    for split in data.splits:
        for relation, ends in enumerate(data.positives(split).values()):
            true[split] |= {(relation, *pair) for pair in ends.T.tolist()}
    ranks = []
    everything = set().union(*true.values())
    for edge, end in itertools.product(true["test"], (1, 2)):
        rivals = {(*edge[:end], node, *edge[end + 1 :]) for node in range(15)} - everything
        ranks.append(stats.rankdata([-table[ranked] for ranked in (edge, *rivals)])[0])

    def score_all(batch):
        scores = table[batch.relation_type_index]
        return (scores.T if batch.back else scores)[batch.edges[:, 0]]

    assert raydata.filtered_mrr(data, score_all) == pytest.approx(np.mean(1 / np.array(ranks)))
    assert raydata.auroc([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1]) == 0.75
    assert raydata.average_precision([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1]) == pytest.approx(5 / 6)
