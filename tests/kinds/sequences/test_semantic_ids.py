"""Semantic ids: how they are built, named as a map, and ranked as whole items."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import epoch, ingest, write_jsonl
from scipy import stats
from sklearn.cluster import KMeans

import raydata
from raydata.kinds.sequences import semantic
from raydata.kinds.sequences.view import SequenceObjective
from raydata.models import SASRec, SemanticSASRec

MINILM = Path(__file__).parents[3] / ".models/all-MiniLM-L6-v2"


def catalogue(count=120):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(6, 8))[np.arange(1000) % 6] * 9 + rng.normal(size=(1000, 8))
    ids = 2**62 + 977 * np.arange(count)
    return pd.DataFrame({"id": ids, "v": list(vectors[:count].astype(np.float32))})


def items(frame, out, **options):
    semantic_ids = {"vectors": "v", "levels": 2, "codes": 6} | options.pop("semantic_ids", {})
    config = {"kind": "items", "data_folder": frame, "item_id_field": "id", "chunk_rows": 50}
    return ingest(config | {"semantic_ids": semantic_ids} | options, out)


def digits_of(store):
    rows = (row for split in store.splits for row in store.head(10**6, split).to_pylist())
    return {row["id"]: tuple(row["semantic_id"]) for row in rows}


def histories(ids, out, users=40, length=12, **options):
    rng = np.random.default_rng(1)
    rows = [{"user": n, "items": rng.choice(ids, length, False).tolist()} for n in range(users)]
    path = write_jsonl(out.parent / f"{out.name}.jsonl", rows)
    config = {
        "kind": "sequences",
        "data_folder": path,
        "user_id_field": "user",
        "labels": "next_item",
    }
    config |= {"min_sequence_length": 3, "split": "leave_one_out", "sequence_length": 12}
    return ingest(config | options, out), rows


def test_digits_are_residual_k_means_and_a_last_one_against_collisions(tmp_path, monkeypatch):
    monkeypatch.setattr(semantic, "_PIECE_ROWS", 16)
    monkeypatch.setattr(semantic, "_BIN_ROWS", 40)
    frame = catalogue()
    store = items(frame, tmp_path)
    digits = np.array([*map(digits_of(store).get, frame["id"])])
    left = np.stack(frame["v"])
    for level in range(2):
        theirs = KMeans(6, n_init=1, random_state=0).fit(left)
        assert digits[:, level].tolist() == theirs.labels_.tolist()
        left = left - theirs.cluster_centers_[theirs.labels_]
    assert digits[:, 2].tolist() == pd.DataFrame(digits).groupby([0, 1]).cumcount().tolist()
    assert store.report["counts"]["items_told_apart_by_the_last_digit"] == (digits[:, 2] > 0).sum()
    (batch,) = epoch(store, 120, shuffle=False)
    assert batch.transformed_features["semantic_id"].tolist() == digits.tolist()


def test_kept_semantic_ids_stay_and_others_are_refused(tmp_path):
    before = digits_of(items(catalogue(), tmp_path / "items"))
    maps = {"semantic_id_map": {"items": tmp_path / "items"}}
    first, _ = histories(list(before), tmp_path / "h", **maps)
    grown = catalogue(300)[::-1]
    kept = digits_of(items(grown, tmp_path / "items"))
    assert before.items() <= kept.items() and len(set(kept.values())) == 300
    later, _ = histories(list(kept), tmp_path / "h", **maps)
    assert later.report["warnings"] == [] and later.masking_token == first.masking_token
    with pytest.raises(raydata.ConfigError, match="`levels` or `codes` has changed"):
        items(grown, tmp_path / "items", semantic_ids={"codes": 7})
    items(grown, tmp_path / "items", keep_ids=False)
    with pytest.raises(raydata.ConfigError, match=r"of 300 items other digits.*--fresh"):
        histories(list(kept), tmp_path / "h", **maps)


@pytest.mark.slow
def test_text_is_embedded_in_actors_as_sentence_transformers_does(cluster, tmp_path):
    from sentence_transformers import SentenceTransformer

    titles = [f"{what} {n}" for what in ("red apple", "diesel truck") for n in range(6)]
    frame = pd.DataFrame({"id": [f"i{n}" for n in range(12)], "title": titles, "kind": "thing"})
    config = {"kind": "items", "data_folder": frame, "item_id_field": "id"}
    config["semantic_ids"] = {"encoder": MINILM, "levels": 1, "codes": 2}
    rows = raydata.ingest(config, tmp_path, progress=False).head(12).to_pydict()
    theirs = SentenceTransformer(str(MINILM)).encode([f"{title} thing" for title in titles])
    assert np.allclose(rows["embedding"], theirs, atol=1e-5)
    assert [
        len({first for first, _ in half}) for half in np.split(np.array(rows["semantic_id"]), 2)
    ] == [1, 1]


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (pd.concat([catalogue(), catalogue(1)]), {}, f"has the item {2**62} twice"),
        (catalogue(4), {}, "6 codes, and only 4 items"),
        (catalogue().assign(v=[[1.0, 2.0]] * 119 + [[1.0]]), {}, "from 1 to 2 values"),
        (catalogue().assign(v=[[1.0, np.inf]] * 120), {}, f"Item {2**62} has a missing or inf"),
        (catalogue(), {"vectors": None}, "needs an `encoder` for text, or a field of `vectors`"),
        (catalogue(), {"vectors": None, "encoder": "x"}, "no text for the `encoder`"),
    ],
    ids=range(6),
)
def test_vectors_that_cannot_be_quantised_are_refused(frame, options, message, tmp_path):
    with pytest.raises(raydata.RaydataError, match=message):
        items(frame, tmp_path, semantic_ids=options)


@pytest.mark.parametrize("form", ["store", "columns", "list", "cells"])
@pytest.mark.parametrize("text", [False, True])
def test_a_store_or_a_table_is_the_map_for_text_and_sparse_ids(form, text, tmp_path):
    frame = catalogue(30)
    store = items(frame.assign(id=[f"é{n}" for n in range(30)]) if text else frame, tmp_path / "i")
    digits = digits_of(store)
    source = store
    if form == "list":
        source = pd.DataFrame({"item": list(digits), "sid": map(list, digits.values())})
    elif form != "store":
        gap = "," if form == "columns" else " "
        source = tmp_path / "map.csv"
        lines = (
            f"{item},{gap.join(map(str, semantic_id))}\n" for item, semantic_id in digits.items()
        )
        source.write_text(("id,a,b,c\n" if form == "columns" else "id,digits\n") + "".join(lines))
    data, rows = histories(list(digits), tmp_path / "h", semantic_id_map={"items": source})
    ((inputs, targets),) = epoch(data, 40, split="test")
    wanted = np.array([[digits[item] for item in row["items"]] for row in rows]) + 2
    assert (
        inputs.transformed_sequences["items"].tolist() == wanted[:, -5:-1].reshape(40, -1).tolist()
    )
    assert targets.labels["items"].tolist() == wanted[:, -1].reshape(-1).tolist()
    assert data.head(40, "test").to_pylist() == rows


def test_an_item_that_the_map_lacks_is_an_error_or_is_counted(tmp_path):
    table = pd.DataFrame({"id": list("abcdefg"), "digit": range(7)})
    options = {"semantic_id_map": {"items": table}, "length": 8}
    with pytest.raises(raydata.InputError, match="item 'h', which `semantic_id_map` lacks"):
        histories(list("abcdefgh"), tmp_path / "h", **options)
    data, _ = histories(list("abcdefgh"), tmp_path / "h", unknown_items="drop", **options)
    assert data.report["counts"]["events_of_unknown_items"] == 40
    with pytest.raises(raydata.InputError, match="has the item 'a' twice"):
        histories(
            list("abcdefg"),
            tmp_path / "h",
            length=7,
            semantic_id_map={"items": pd.concat([table, table])},
        )


def test_holes_and_collisions_of_an_array_are_told(tmp_path):
    array = np.array([[-1, 1, 1, 2, 2, 3], [-1, 1, 2, 1, 1, 3]])
    options = {"semantic_id_map": {"items": array}, "length": 4}
    data, _ = histories([1, 2, 3, 4, 5], tmp_path / "h", **options)
    holes, collisions = data.report["warnings"]
    assert "negative digits for 1 of its 6 ids" in holes and "such as 3 and 4" in collisions
    assert data.catalog("items").ids.to_pylist() == [1, 2, 3, 4, 5]
    with pytest.raises(raydata.InputError, match="item 0, which `semantic_id_map` lacks"):
        histories([0, 1, 2, 3], tmp_path / "h", **options)


class Forced(torch.nn.Module):
    """Has no `next_digit`, so the search must put its prefixes into the labels."""

    def __init__(self, data):
        super().__init__()
        self.inner = SemanticSASRec(data)

    def forward(self, batch):
        return self.inner(batch)


def exhaustive_ranks(model, data, batch, rows, digits, exclude_seen):
    """Each item's digits take a turn as every row's labels."""
    scores = {}
    (inputs, targets) = batch
    for item, semantic_id in digits.items():
        labels = torch.tensor(semantic_id).repeat(len(rows)) + 2
        logs = model((inputs, type(targets)({"items": labels}, targets.label_location)))
        scores[item] = (
            logs.log_softmax(1).double().gather(1, labels[:, None]).view(len(rows), -1).sum(1)
        )
    ranks = []
    for at, row in enumerate(rows):
        rivals = [item for item in digits if not (exclude_seen and item in row["items"][:-1])]
        among = stats.rankdata([-scores[item][at] for item in rivals])
        ranks.append(among[rivals.index(row["items"][-1])])
    return np.array(ranks)


@pytest.mark.parametrize("exclude_seen", [True, False])
@pytest.mark.parametrize("labels", ["next_item", {"next_k": 3}, "random_mask"], ids=range(3))
@pytest.mark.parametrize("build", [SemanticSASRec, Forced, SASRec])
@pytest.mark.slow
def test_the_beam_search_equals_exhaustive_scoring(build, labels, exclude_seen, tmp_path):
    store = items(catalogue(30), tmp_path / "i")
    digits = digits_of(store)
    options = {"semantic_id_map": {"items": store}, "labels": labels}
    data, rows = histories(list(digits), tmp_path / "h", users=12, **options)
    objective = SequenceObjective(data, exclude_seen=exclude_seen)
    torch.manual_seed(0)
    model = build(data).eval()
    (batch,) = epoch(objective.for_evaluation, 12, split="test")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.3)
        wanted = exhaustive_ranks(model, data, batch, rows, digits, exclude_seen)
        assert objective.outcomes(model, batch)["rank"].tolist() == wanted.tolist()


def test_a_narrow_beam_is_the_plain_algorithm_and_spends_no_place_on_seen_items(tmp_path):
    store = items(catalogue(), tmp_path / "i")
    data, _ = histories(list(digits_of(store)), tmp_path / "h", semantic_id_map={"items": store})
    catalog = data.catalog("items")
    rng = np.random.default_rng(0)
    table = {}

    def logs(row, prefix):
        return table.setdefault((row, *prefix), np.log(rng.dirichlet(np.ones(data.vocab_size))))

    def next_digit(rows, prefixes):
        return np.stack(
            [logs(*pair) for pair in zip(rows.tolist(), prefixes.tolist(), strict=True)]
        )

    seen = rng.random((3, 120)) < 0.8
    barred = np.array([row << 32 | leaf for row, leaf in np.argwhere(seen).tolist()])
    best = catalog.search(next_digit, 3, 4, barred)
    for row in range(3):
        new = list(map(tuple, catalog.tokens[~seen[row]].tolist()))
        beam = {(): 0.0}
        for level in range(3):
            longer = {path[: level + 1] for path in new if path[:level] in beam}
            scores = {path: beam[path[:-1]] + logs(row, path[:-1])[path[-1]] for path in longer}
            beam = dict(sorted(scores.items(), key=lambda pair: -pair[1])[:4])
        assert list(map(tuple, catalog.tokens[best.leaves[best.rows == row]])) == list(beam)


def test_random_histories_give_chance_even_to_a_model_that_reads_its_labels(tmp_path):
    array = 1 + np.array(list(itertools.product(range(6), repeat=3))).T
    data, _ = histories(range(216), tmp_path / "h", users=400, semantic_id_map={"items": array})
    objective = SequenceObjective(data)

    def cheat(batch):
        labels = batch[1].labels["items"]
        return torch.randn(len(labels), data.vocab_size).scatter(1, labels[:, None], 9)

    torch.manual_seed(0)
    batches = epoch(objective.for_evaluation, 200, split="test")
    assert (
        objective.evaluate(objective.outcomes(cheat, b) for b in batches).metrics["recall@10"] < 0.1
    )
    with pytest.raises(raydata.ConfigError, match="`next_k` of 3"):
        _ = SequenceObjective(data.with_options(labels={"next_k": 2}), ["recall@10"]).task.metrics
