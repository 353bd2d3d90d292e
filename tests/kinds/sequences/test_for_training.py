"""Windows, negatives, joined features, and items that did not fit."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import epoch, ingest, plain, write_jsonl
from scipy import stats

import raydata
from raydata.kinds.sequences.view import SequenceObjective
from raydata.models import SASRec

ROWS = [{"user": n, "items": list(range(100 * n + 1, 100 * n + 4 + 3 * n))} for n in range(20)]


@pytest.fixture
def make(tmp_path):
    def make(rows=ROWS, **options):
        config = {"kind": "sequences", "data_folder": write_jsonl(tmp_path / "h.jsonl", rows)}
        config |= {"user_id_field": "user", "min_sequence_length": 3, "sequence_length": 8}
        config |= {"labels": "next_item", "split": "leave_one_out", "keep_user_id": True}
        return ingest(config | options, tmp_path / "store")

    return make


@pytest.mark.parametrize("chunk_rows", [1, 50])
@pytest.mark.parametrize("stride", [1, 3, 8])
def test_windows_label_each_training_item_once_and_no_held_out_one(make, stride, chunk_rows):
    data = make(window_stride=stride, chunk_rows=chunk_rows)
    labels = []
    for inputs, targets in epoch(data, 7, drop_last=False):
        rows, columns = targets.label_location["items"].T
        asked = targets.labels["items"]
        assert torch.equal(inputs.transformed_sequences["items"][rows, columns] + 1, asked)
        labels += asked.tolist()
        last = inputs.transformed_sequences["items"].max(1).values
        assert torch.equal(inputs.mask.sum(1), (last % 100).clamp(max=8))
    assert sorted(labels) == [item for row in ROWS for item in row["items"][1:-2]]
    assert raydata.Loader(data, 7).num_samples == data.report["counts"]["training_windows"]
    assert plain(epoch(data, 7, split="val")) == plain(epoch(make(), 7, split="val"))


def test_a_stride_that_would_skip_items_is_refused(make):
    with pytest.raises(raydata.ConfigError, match="would pass over items"):
        make(window_stride=9)


def negatives(data, ranks=1, **options):
    by_label = {}
    for rank in range(ranks):
        for inputs, targets in epoch(
            data, 6, rank=rank, world_size=ranks, drop_last=False, **options
        ):
            users = inputs.user_id_list[targets.label_location["items"][:, 0]].tolist()
            keys = zip(users, targets.labels["items"].tolist(), strict=True)
            by_label |= dict(zip(keys, targets.negatives.tolist(), strict=True))
    return by_label


def test_negatives_avoid_the_whole_history_and_replay(make):
    rng = np.random.default_rng(0)
    rows = [{"user": n, "items": (1 + rng.permutation(40)[:30]).tolist()} for n in range(9)]
    data = make(rows, num_negatives=50, window_stride=4)
    train = negatives(data)
    for user, row in enumerate(rows):
        lists = [items for (owner, _), items in train.items() if owner == user]
        drawn = Counter(item for items in lists for item in items)
        # Held-out items are among them, or training could tell those by their absence.
        assert drawn.keys() == set(range(1, 41)) - set(row["items"][:-2])
        assert stats.chisquare(list(drawn.values())).pvalue > 1e-4
    for (user, _), items in negatives(data, split="test").items():
        assert not set(items) & set(rows[user]["items"])
    assert negatives(data, ranks=3) == train != negatives(data, seed=1)
    batch = epoch(data, 6)[0]
    assert SASRec(data).loss(batch).shape == batch[1].labels["items"].shape


@pytest.mark.parametrize("form", ["own ids", "text", "semantic"])
def test_features_come_beside_their_items_and_are_hidden_with_them(make, form, tmp_path):
    name = "i{}".format if form == "text" else int
    numbers = np.arange(1, 2000)
    frame = pd.DataFrame({"id": map(name, numbers), "v": [[n, n / 2] for n in numbers]})
    config = {
        "kind": "items",
        "data_folder": frame.assign(year=numbers, title="a"),
        "item_id_field": "id",
    }
    if form == "semantic":
        config["semantic_ids"] = {"vectors": "v", "levels": 1, "codes": 40}
    store = ingest(config, tmp_path / "items")
    rows = [row | {"items": [*map(name, row["items"])]} for row in ROWS]
    maps = {"semantic_id_map": {"items": store}} if form == "semantic" else {}
    data = make(rows, item_features=store, labels="random_mask", **maps)
    ((inputs, _),) = epoch(data, 20, split="test")
    room = 8 // data.item_width
    for at, row in enumerate(ROWS):
        seen = row["items"][-room:-1]
        wanted = seen + [0] * (room - len(seen))
        assert inputs.transformed_sequences["year"][at].tolist() == wanted
        assert inputs.transformed_sequences["v"][at].tolist() == [[n, n / 2] for n in wanted]
    assert any(
        "item features: v, year; not used: title" in guess for guess in data.report["guesses"]
    )
    with pytest.raises(raydata.InputError, match="which `item_features` lacks"):
        make([{"user": 1, "items": [*map(name, (1, 2, 5000))]}], item_features=store)


def test_an_item_that_was_seen_before_the_window_is_not_ranked(make):
    rows = [{"user": 0, "items": list(range(1, 31))}, {"user": 1, "items": [40, 41, 42]}]
    data = make([*rows, {"user": 2, "items": list(range(1, 45))}], window_stride=8)

    def lowest_first(batch):
        return -torch.arange(data.vocab_size).float().expand(2, -1)

    for exclude_seen, ranks in ((True, [1, 40]), (False, [30, 42])):
        objective = SequenceObjective(data, exclude_seen=exclude_seen)
        batch, _ = epoch(objective.for_evaluation, 2, split="test")
        assert objective.outcomes(lowest_first, batch)["rank"].tolist() == ranks
