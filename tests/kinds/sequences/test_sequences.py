import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import epoch, ingest, plain, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from tfrecord_files import framed, serialise, write_records

import raydata
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.kinds.sequences.batches import random_runs
from raydata.kinds.sequences.config import REPLACED

ROWS = [
    {"user": 1, "items": [5, 6, 7, 8, 9], "stars": [0.5, 1.0, 1.5, 2.0, 2.5]},
    {"user": 2, "items": [3, 4, 2], "stars": [3.0, 4.0, 5.0]},
]
BASE = {"kind": "sequences", "user_id_field": "user", "min_sequence_length": 1}


@pytest.fixture
def make(tmp_path):
    def make(rows=ROWS, **options):
        path = rows if isinstance(rows, Path) else write_jsonl(tmp_path / "rows.jsonl", rows)
        config = BASE | {"data_folder": path, "sequence_length": 4, "keep_user_id": True}
        return ingest(config | options, tmp_path / "store")

    return make


def first(data, split="train", **options):
    """Everything in a split, as lists."""
    ((inputs, targets),) = epoch(data, 1000, split=split, shuffle=False, **options)
    fields = {name: tensor.tolist() for name, tensor in inputs.transformed_sequences.items()}
    users = inputs.user_id_list
    return fields | {
        "users": users.tolist() if torch.is_tensor(users) else users,
        "mask": inputs.mask.tolist(),
        "labels": {name: tensor.tolist() for name, tensor in targets.labels.items()},
        "where": {name: tensor.tolist() for name, tensor in targets.label_location.items()},
    }


def test_every_format_gives_the_same_batches_with_the_newest_events(make, tmp_path):
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "p")
    steps = [{k: [[v] for v in row[k]] for k in ("items", "stars")} for row in ROWS]
    (tmp_path / "s").write_bytes(framed(serialise({"user": n + 1}, s) for n, s in enumerate(steps)))
    lines = (f'{row["user"]},"{row["items"]}","{row["stars"]}"\n' for row in ROWS)
    (tmp_path / "c").write_text("User,items,stars\n" + "".join(lines))
    expected = first(make())
    assert expected["items"] == [[6, 7, 8, 9], [3, 4, 2, 0]]
    assert expected["stars"] == [[1, 1.5, 2, 2.5], [3, 4, 5, 0]]
    assert (expected["users"], expected["mask"]) == ([1, 2], [[1, 1, 1, 1], [1, 1, 1, 0]])
    for path in (*(tmp_path / name for name in "psc"), write_records(tmp_path / "t.gz", ROWS)):
        assert first(make(path)) == expected
    del expected["stars"]
    for text in ("1 5 6 7 8 9\r\n\r\n# note\n2\t3  4 2 ", "1,5,6,7,8,9\n2,3,4,2,,\n"):
        (tmp_path / "h").write_text(text)
        assert first(make(tmp_path / "h")) == expected


@pytest.mark.parametrize(
    ("labels", "items", "stars", "answers", "where"),
    [
        (
            "identity",
            [[6, 7, 8, 9], [3, 4, 2, 0]],
            [[1, 1.5, 2, 2.5], [3, 4, 5, 0]],
            [6, 7, 8, 9, 3, 4, 2],
            [[0, 0], [0, 1], [0, 2], [0, 3], [1, 0], [1, 1], [1, 2]],
        ),
        (
            {"items": {"type": "next_k", "next_k": 2}},
            [[6, 7, 10, 0], [3, 10, 0, 0]],
            [[1, 1.5, 0, 0], [3, 0, 0, 0]],
            [8, 9, 4, 2],
            [[0, 2], [0, 2], [1, 1], [1, 1]],
        ),
        (
            "next_item",
            [[5, 6, 7, 8], [3, 4, 0, 0]],
            [[0.5, 1, 1.5, 2], [3, 4, 0, 0]],
            [6, 7, 8, 9, 4, 2],
            [[0, 0], [0, 1], [0, 2], [0, 3], [1, 0], [1, 1]],
        ),
    ],
)
def test_labels(make, labels, items, stars, answers, where):
    batch = first(make(labels=labels))
    assert (batch["items"], batch["stars"]) == (items, stars)
    assert (batch["labels"], batch["where"]) == ({"items": answers}, {"items": where})
    assert batch["mask"] == (np.array(items) != 0).astype(int).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"labels": "next_item", "num_negatives": 3, "keep_earlier_items": True},
        {"labels": {"items": "random_mask", "stars": "identity"}, "num_negatives": 1},
        {"labels": {"items": {"type": "next_k", "next_k": 2}}},
    ],
)
def test_a_batch_is_the_same_when_it_is_made_among_others(make, options):
    rng = np.random.default_rng(0)
    rows = [
        {"user": f"u{user}", "items": rng.integers(2, 99, length).tolist()}
        | ({"stars": rng.random(length).tolist()} if user % 3 else {})
        for user, length in enumerate(rng.integers(3, 9, 43))
    ]
    data = make(rows, **options)
    source = data.source(
        EpochSpec(split="train", seed=0, global_batch_size=8, shuffle=True, drop_last=False)
    )
    alone = [source.batches([BatchSlice(0, step, 0, source.count(0, step))]) for step in range(6)]
    assert plain(epoch(data, 8, drop_last=False)) == plain([next(batch) for batch in alone])


def test_random_masking_hides_its_share_and_at_least_one_item(make):
    rows = [{"user": n, "items": list(range(2, 22 if n % 2 else 3))} for n in range(600)]
    batch = first(make(rows, labels={"probability": 0.25}, masking_token=1, sequence_length=20))
    items = np.array(batch["items"])
    where = np.array(batch["where"]["items"])
    assert np.argwhere(items == 1).tolist() == where.tolist()
    assert batch["labels"]["items"] == (where[:, 1] + 2).tolist()
    assert (items == 1).any(1).all() and (items[1::2] == 1).mean() == pytest.approx(0.25, abs=0.02)


def test_a_users_label_function_runs_but_is_never_imported_from_a_store(make, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import raydata\n"
        "def label(sequence, padding_token, masking_token):\n"
        "    return raydata.LabelFunctionOutput(sequence, sequence[:, 0] + masking_token)\n"
    )
    labels = f"{tmp_path}/mine.py:label"
    data = make(labels=labels)
    assert first(data)["labels"] == {"items": [16, 13]}
    reopened = raydata.open(data.uri).with_options(labels=labels)
    assert (first(reopened), reopened.fingerprint) == (first(data), data.fingerprint)
    manifest = data.manifest | {"config": data.manifest["config"] | {"labels": labels}}
    for _ in range(2):
        with pytest.raises(raydata.ConfigError, match="holds no code"):
            first(raydata.open(data.uri))
        (tmp_path / "store/manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("token", [-1, 0])
def test_oov_events_leave_all_parallel_fields_and_short_rows_are_counted(make, token):
    rows = [
        {"user": "a", "items": [token, 5, token, 6], "time": [0, 1, 2, 3], "age": 30},
        {"user": "b", "items": [token, 7], "time": [0, 1], "age": 40},
        {"user": "007", "items": [8, 9, token]},
    ]
    data = make(rows, oov_token=token, min_sequence_length=2)
    batch = first(data)
    assert (batch["users"], str(batch["age"])) == (["a", "007"], "[30.0, nan]")
    assert batch["items"] == [[5, 6, 0, 0], [8, 9, 0, 0]]
    assert batch["time"] == [[1, 3, 0, 0], [0, 0, 0, 0]]
    counts = {"users": 2, "events": 4, "rows_read": 3, "oov_events_removed": 4, "rows_too_short": 1}
    assert data.report["counts"] == counts


def test_an_id_that_is_a_reserved_token_is_an_error_whose_remedy_works(make):
    rows = [{"user": 4, "items": [2, 3]}, {"user": 9, "items": [1, 0]}]
    with pytest.raises(raydata.InputError, match=r"user 9 has the id 0 .*`padding_token`"):
        make(rows)
    with pytest.raises(raydata.InputError, match=r"id 1 .*`masking_token`.*\{items: 2\}"):
        make(rows, padding_token=-5, masking_token=1)
    data = make(rows, masking_token=1, num_placeholder_tokens_map={"items": 2})
    assert (first(data)["items"], data.vocab_size) == ([[4, 5, 0, 0], [3, 2, 0, 0]], 6)


def test_fields_are_renamed_chosen_and_typed(make):
    rows = [row | {"junk": [1, 2]} for row in ROWS]
    options = {"feature_map": {"ITEMS": "ids"}, "features_to_consider": ["ids", "stars"]}
    data = make(rows, field_type_map={"ids": torch.int32, "stars": "float64"}, **options)
    inputs, _ = epoch(raydata.open(data.uri).with_options(keep_user_id=False), 2)[0]
    types = {name: tensor.dtype for name, tensor in inputs.transformed_sequences.items()}
    assert (types, inputs.user_id_list) == ({"ids": torch.int32, "stars": torch.float64}, None)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (
            [{"user": 1, "items": [1, 2, 3], "x": [1.0, 2.0]}],
            {},
            "3 values in 'items' and 2 in 'x'",
        ),
        ([{"user": 1, "item": 2}], {}, "set `events"),
        ([{"users": 1, "items": [2]}], {}, "did you mean 'users'"),
        ([{"user": None, "items": [2]}], {}, "a row has no id"),
        (ROWS, {"min_sequence_length": 6}, "rows too short: 2.*Lower `min_sequence_length`"),
        (ROWS, {"features_to_consider": ["items", "star"]}, "names 'star', which no file has"),
        (ROWS, {"labels": {"next_k": 3}}, "`min_sequence_length` to 4"),
        (ROWS, {"field_type_map": {"stars": "long"}}, "fractions"),
        (ROWS, {"semantic_id_map": {"items": np.ones((2, 9))}}, "the id 9.*covers 0 to 8"),
        (ROWS, {"preprocessing_functions": lambda batch: 1 / 0}, "(?s)rows.jsonl.*ZeroDivision"),
        (ROWS, {"val_ratio": 1e-9}, "The val split of .* is empty"),
    ],
)
def test_mistakes_get_a_remedy(make, rows, options, message):
    with pytest.raises(raydata.RaydataError, match=message):
        make(rows, **options)


def test_options_of_other_loaders_name_their_replacement_as_the_docs_do(make):
    docs = (Path(__file__).parents[3] / "docs/migrating.md").read_text()
    for key, replacement in REPLACED.items():
        with pytest.raises(raydata.ConfigError, match=re.escape(replacement)):
            make(**{key: 1})
        assert f"`{key}`" in docs


def test_semantic_ids_are_flattened_trimmed_by_item_and_stale_when_the_map_changes(make, tmp_path):
    digits = torch.tensor([list(range(10)), list(range(100, 110))])
    torch.save(digits, tmp_path / "map.pt")
    options = {"semantic_id_map": {"items": tmp_path / "map.pt"}, "sequence_length": 5}
    options["keep_ids"] = False
    batch = first(make(num_placeholder_tokens_map={"items": 1}, **options))
    assert batch["items"] == [[9, 109, 10, 110, 0], [5, 105, 3, 103, 0]]
    assert batch["stars"] == [[2, 2, 2.5, 2.5, 0], [4, 4, 5, 5, 0]]
    path = tmp_path / "rows.jsonl"
    assert [make(path, **options).report["files"]["read"] for _ in range(2)] == [1, 0]
    torch.save(digits + 1, tmp_path / "map.pt")
    assert first(make(path, **options)) == batch


@pytest.mark.parametrize("per_row", [True, False])
@pytest.mark.slow
def test_preprocessing_functions_run_at_ingest_and_editing_one_makes_shards_stale(
    tmp_path, cluster, per_row
):
    drop = (
        "row if row['user'] != 2 else None"
        if per_row
        else "{k: v[row['user'] != 2] for k, v in row.items()}"
    )
    code = (
        f"def drop(row, dataset_config):\n    return {drop}\n"
        "def offset():\n    return 10\n"
        "def add(row, more):\n    return row | {'items': row['items'] + offset() + more}\n"
    )
    functions = ["steps.py:drop", {"function": "steps:add", "more": 100}]
    config = BASE | {"data_folder": "rows", "sequence_length": 2, "iterate_per_row": per_row}
    (tmp_path / "c.yaml").write_text(json.dumps(config | {"preprocessing_functions": functions}))
    write_jsonl(tmp_path / "rows", ROWS)
    for edit, items, read in (("10", [118, 119], 1), ("10", [118, 119], 0), ("20", [128, 129], 1)):
        (tmp_path / "steps.py").write_text(code.replace("return 10", f"return {edit}"))
        data = ingest(tmp_path / "c.yaml", tmp_path / "store", num_actors=int(edit == "10"))
        assert (first(data)["items"], data.report["files"]["read"]) == ([items], read)
        assert data.report["counts"]["rows_dropped_by_functions"] == 1


def test_text_ids_that_appear_late_get_a_saved_map(make, tmp_path):
    (tmp_path / "h").write_text("".join(f"{n} 10 9\n" for n in range(50)) + "u7 B07 9 007\n")
    data = make(tmp_path / "h", task_bytes=100, masking_token=1)
    batch = first(raydata.open(data.uri))
    ids = data.id_map()
    assert [[ids[token] for token in batch["items"][row]] for row in (0, -1)] == [
        ["10", "9", None, None],
        ["B07", "9", "007", None],
    ]
    assert (batch["users"][0], batch["users"][-1], ids[:2]) == ("0", "u7", [None, None])


@pytest.mark.parametrize("names", ["train validation test", "training evaluation testing"])
def test_split_folders_file_format_and_limit_files(make, tmp_path, names):
    for split, name in enumerate(names.split()):
        for part in range(3):
            row = {"user": 10 * split + part, "items": [1, 2], "late": [4, 5] if part else None}
            write_records(tmp_path / "raw" / name / f"{part}.tfrecord.gz", [row])
        (tmp_path / "raw" / name / "0.notes").write_text("not data")
    data = make(tmp_path / "raw", file_format="tfrecord.gz", limit_files=2)
    assert [first(data, split)["users"] for split in data.splits] == [[0, 1], [10, 11], [20, 21]]
    assert first(data)["late"] == [[0, 0, 0, 0], [4, 5, 0, 0]]


def test_leave_one_out_evaluates_only_the_held_out_item(make):
    data = make(split="leave_one_out", labels="next_item")
    batches = [first(data, split) for split in ("train", "val", "test")]
    assert [batch["labels"]["items"] for batch in batches] == [[6, 7], [8, 4], [9, 2]]
    assert [batch["items"][0] for batch in batches] == [[5, 6, 0, 0], [5, 6, 7, 0], [5, 6, 7, 8]]
    assert first(data.with_options(labels="random_mask"), "val")["labels"]["items"] == [8, 4]


def test_subsequences_are_runs_of_whole_items_and_change_each_epoch(make):
    digits = np.array([np.arange(10) + 1, np.arange(10) + 101])
    data = make(ROWS[:1], semantic_id_map={"items": digits}, sequence_length=10)
    with raydata.Loader(data.with_options(subsequences_per_row=300), 300) as loader:
        first_epoch, second_epoch = (
            next(iter(loader))[0].transformed_sequences["items"] for _ in range(2)
        )
    tokens = digits.T[5:].ravel().tolist()
    runs = {tuple(tokens[2 * a : 2 * b]) for a in range(5) for b in range(a + 2, 6)}
    assert {tuple(row[row > 0].tolist()) for row in first_epoch} == runs
    assert not torch.equal(first_epoch, second_epoch)


@given(st.integers(0, 6), st.integers(1, 3))
def test_all_runs_are_equally_likely(items, at_least):
    start, stop = random_runs(np.full(6000, items), at_least, np.arange(6000))
    counts = Counter(zip(start.tolist(), stop.tolist(), strict=True))
    runs = {(a, b) for a in range(items) for b in range(a + at_least, items + 1)}
    assert counts.keys() == (runs or {(0, items)})
    assert max(counts.values()) < 1.5 * min(counts.values())


@pytest.mark.slow
def test_a_transform_sees_whole_histories_in_actors_and_collate_fn_sees_batches(make, cluster):
    def reverse(sample, rng):
        return sample | {name: sample[name][::-1] for name in ("items", "stars")}

    data = make(labels="next_item")
    batch = first(data, transform=reverse, num_actors=1)
    assert batch["items"] == [[9, 8, 7, 6], [2, 4, 0, 0]]
    assert plain(epoch(data, 2, transform=lambda sample, rng: sample)) == plain(epoch(data, 2))
    assert epoch(data, 2, collate_fn=lambda batch: len(batch[0].mask)) == [2]


@pytest.mark.slow
def test_beauty(public, make):
    path = public / "interactions/s3rec/Beauty.txt"
    data = make(path, min_sequence_length=5, split="leave_one_out", labels="next_item")
    counts = data.report["counts"]
    assert (data.report["rows"], counts["users"], counts["events"]) == (22_363, 22_363, 198_502)
    held_out = torch.cat([labels.labels["items"] for _, labels in epoch(data, 999, split="test")])
    assert held_out.tolist() == [int(line.split()[-1]) for line in path.read_text().splitlines()]
