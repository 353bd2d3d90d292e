"""What an ingest into an existing store of sequences or items keeps, and what it says changed."""

import copy
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import epoch, ingest, plain, write_jsonl

import raydata
from raydata.core.presence import read_gone
from raydata.core.store import chunks
from raydata.core.store.ingestion import Ingestion

EVENTS = {"item_field": "item", "time_field": "time"}


@pytest.fixture
def make(tmp_path):
    def make(frame, fresh=False, store="store", **options):
        frame.to_parquet(tmp_path / "log.parquet")
        config = {"kind": "sequences", "data_folder": tmp_path / "log.parquet", "events": EVENTS}
        return ingest(config | {"user_id_field": "user"} | options, tmp_path / store, fresh=fresh)

    return make


def random_log(rng, count, first=0, users=12, days=40):
    """Each event has an item of its own, so that a test can tell which it is."""
    columns = {"user": rng.integers(users, size=count), "item": first + np.arange(count)}
    return pd.DataFrame(columns | {"time": rng.integers(days, size=count)})


def histories(data, split="train"):
    rows = data.head(10**6, split=split).to_pydict()
    return dict(zip(rows[data.content["user_field"]], rows[data.item_field], strict=True))


def changes(data):
    return data.changes_since(data.version - 1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("events", [EVENTS, {"item_field": "item", "tie_break": "input"}])
def test_leave_one_out_holds_out_no_event_that_was_ever_trained_on(make, seed, events):
    rng = np.random.default_rng(seed)
    log = random_log(rng, 90, days=6)
    gone = log[:0]
    trained = set()
    held_back = []
    for day in range(1, 6):
        data = make(log, events=events, split="leave_one_out")
        ordered = log.sort_values("time", kind="stable") if "time_field" in events else log
        whole = ordered.groupby("user").item.apply(list).to_dict()
        assert histories(data) == {user: row[:-2] for user, row in whole.items() if len(row) > 2}
        scored = histories(data, "test")
        assert scored.keys() == histories(data, "val").keys()
        assert not trained & {item for row in scored.values() for item in row[-2:]}
        if "time_field" not in events:
            fair = {user for user in histories(data) if not trained & set(whole[user][-2:])}
            assert scored.keys() == fair
        held_back.append(data.report["counts"].get("histories_in_train_only", 0))
        assert held_back[-1] == data.splits["train"] - data.splits["test"]
        is_warned = any("have held-out events" in warning for warning in data.report["warnings"])
        assert is_warned == (held_back[-1] > data.splits["test"])
        assert make(log, events=events, split="leave_one_out").version == data.version
        trained |= {item for row in histories(data).values() for item in row}
        leaves = rng.random(len(log)) < 0.25
        back = gone.sample(frac=0.5, random_state=seed)
        gone = pd.concat([gone.drop(back.index), log[leaves]], ignore_index=True)
        log = pd.concat([log[~leaves], back, random_log(rng, 15, 100 * day, days=6 + day)])
    assert held_back[0] == 0 and any(held_back)


def test_a_history_is_scored_again_once_it_has_two_newer_events(make):
    def scored(times):
        rows = [(1, 5, time) for time in times] + [(2, 5, time) for time in range(4)]
        frame = pd.DataFrame(rows, columns=["user", "item", "time"])
        return set(histories(make(frame, split="leave_one_out"), "test"))

    assert (
        scored([1, 2, 3, 4, 5]) == scored([2, 3, 4, 5, 6]) == scored([0, 2, 3, 4, 5, 6]) == {1, 2}
    )
    assert scored([2, 3, 4, 5]) == scored([]) == scored([1, 2, 3, 4, 9]) == {2}
    assert scored([1, 2, 3, 4, 9, 9]) == {1, 2}


def test_a_log_with_no_fair_target_left_is_refused_until_it_is_ingested_afresh(make):
    log = pd.DataFrame({"user": 1, "item": range(6), "time": range(6)})
    make(log, split="leave_one_out")
    with pytest.raises(raydata.InputError, match="--fresh"):
        make(log[:4], split="leave_one_out")
    assert make(log[:4], split="leave_one_out", fresh=True).splits["test"] == 1


@pytest.mark.parametrize("released", [False, True])
def test_the_times_that_ratios_chose_never_move_back(make, released, monkeypatch):
    rng = np.random.default_rng(0)
    log = random_log(rng, 400)
    options = {"split": "time", "val_ratio": 0.1, "test_ratio": 0.1}
    starts = make(log, **options).content["time_split"]["starts"]
    if released:  # it stored no times
        previous = Ingestion.previous

        def without_times(run, kind):
            manifest = copy.deepcopy(previous(run, kind))
            manifest["content"].pop("time_split")
            return manifest

        monkeypatch.setattr(Ingestion, "previous", without_times)
    backfilled = pd.concat([log, random_log(rng, 400, 1000, days=10)])
    assert make(backfilled, **options).content["time_split"]["starts"] == starts
    with pytest.raises(raydata.InputError, match=r"test split .* is empty from .*--fresh"):
        make(log[log.time < starts["test"]], **options)
    log = pd.concat([log, random_log(rng, 200, 2000).assign(time=lambda rows: rows.time + 40)])
    data = make(log, **options)
    assert data.content["time_split"]["starts"]["val"] > starts["test"]
    assert not any("moved" in words for words in changes(data))
    data = make(log, **options | {"test_ratio": 0.5})
    assert data.content["time_split"]["starts"]["test"] < starts["test"]
    assert changes(data) == ["12 histories were moved to another split"]


def test_renamed_and_returning_columns_keep_their_numbers_and_users_their_splits(make):
    log = random_log(np.random.default_rng(0), 300, first=500, users=60)
    log["action"] = np.where(log.item % 2, "view", "buy")
    first = make(log, test_ratio=0.3)
    later = pd.concat([log, pd.DataFrame([{"user": 99, "item": 1, "time": 0, "action": "ask"}])])
    names = {"user": "who", "item": "film", "action": "did"}
    options = {"user_id_field": "who", "events": EVENTS | {"item_field": "film"}, "test_ratio": 0.3}
    renamed = make(later.rename(columns=names), **options)
    assert changes(renamed) == ["1 history was added"]
    assert renamed.id_map()[: len(first.id_map())] == first.id_map()
    assert renamed.id_map("did") == [None, "buy", "view", "ask"]
    assert histories(renamed, "test").keys() - {99} == histories(first, "test").keys()
    make(later.drop(columns="action"), test_ratio=0.3)
    assert make(later, test_ratio=0.3).id_map("action") == renamed.id_map("did")


def test_the_changes_count_histories_and_a_changed_ratio_is_obeyed(make):
    log = random_log(np.random.default_rng(0), 400, users=50)
    make(log[log.user > 2], test_ratio=0.2)
    log = log[log.user != 9].assign(time=lambda rows: rows.time + rows.user.isin([4, 5]))
    before = make(log, test_ratio=0.2)
    assert changes(before) == [
        "3 histories were added",
        "1 history was removed",
        "2 histories were changed",
    ]
    data = make(log, test_ratio=0.5)
    moved = data.splits["test"] - before.splits["test"]
    assert data.splits == make(log, store="other", test_ratio=0.5).splits
    assert changes(data) == [f"{moved} histories were moved to another split"]


@pytest.mark.parametrize(
    ("users", "later", "options"),
    [
        (10**18 + 7 * np.arange(40), lambda users: users.astype(str), {}),
        (np.array([f"User{number}" for number in range(40)]), np.copy, {"fold_case": True}),
    ],
)
def test_users_who_would_hash_otherwise_are_refused(make, users, later, options):
    frame = pd.DataFrame({"user": users, "items": [[1, 2]] * 40})
    make(frame, events=None, test_ratio=0.5)
    with pytest.raises(raydata.ConfigError, match=r"splits cannot stay.*--fresh"):
        make(frame.assign(user=later(users)), events=None, test_ratio=0.5, **options)


def test_own_ids_may_not_take_a_masking_token_that_a_model_has_learnt(make):
    def with_items(*items, **options):
        frame = pd.DataFrame({"user": [1], "items": [list(items)]})
        return make(frame, events=None, labels="random_mask", **options)

    with_items(1, 2, 9)
    with pytest.raises(raydata.ConfigError, match=r"masking token, 10, .*--fresh"):
        with_items(1, 2, 12)
    with pytest.raises(raydata.ConfigError, match=r"shifted by 3.*--fresh"):
        with_items(1, 2, num_placeholder_tokens_map={"items": 3})
    assert with_items(1, 2, 12, masking_token=99).masking_token == 99


def test_an_item_that_comes_back_has_its_semantic_id_and_no_other_took_it(tmp_path):
    def digits(ids, **options):
        rows = [{"id": name, "embedding": [float(name % 2), 1.0]} for name in ids]
        config = {"kind": "items", "data_folder": write_jsonl(tmp_path / "items.jsonl", rows)}
        config |= {"item_id_field": "id", "semantic_ids": {"levels": 1, "codes": 2}}
        data = ingest(config | options, tmp_path / "store")
        return {row["id"]: tuple(row["semantic_id"]) for row in data.head(99).to_pylist()}

    first = digits(range(10, 16))
    second = digits([1, 2, 10, 11])
    assert changes(raydata.open(tmp_path / "store")) == [
        "2 items were added",
        "4 items were removed",
    ]
    third = digits([1, 2, *range(10, 16)])
    assert third == first | second and len(set(third.values())) == 8


class Days:
    """A folder that gains a file a day, with late events, new users and new items in each."""

    def __init__(self, tmp_path, as_text=False, **options):
        self.folder = tmp_path / "log"
        self.folder.mkdir()
        self.store = tmp_path / "store"
        self.config = {"kind": "sequences", "data_folder": self.folder, "user_id_field": "user"}
        self.config |= {"events": EVENTS, "keep_user_id": True} | options
        self._as_text = as_text
        self._days = 0

    def add(self, count):
        day = self._days
        rng = np.random.default_rng(day)
        users = ((400 + 50 * day) * rng.random(count) ** 2).astype(int)
        items = rng.integers(-1, 80 + 20 * day, count)
        frame = pd.DataFrame({"user": users, "item": items})
        frame["time"] = rng.integers(0, 20 + 5 * day, count)
        frame["price"] = np.where(items % 7, items / 2, np.nan)
        frame["action"] = rng.choice(["view", "buy", f"other{day}"], count)
        if self._as_text:
            frame["user"] = "u" + frame.user.astype(str)
        frame.to_parquet(self.folder / f"day{day}.parquet")
        self._days += 1
        return ingest(self.config, self.store, prune=True)


@pytest.fixture
def four_buckets(monkeypatch):
    """However large the files come out, since a log whose buckets double is written whole."""
    monkeypatch.setattr("raydata.kinds.sequences.events.bin_count", lambda *_: 4)


def stored_chunks(data):
    return [chunk for split in data.content["splits"].values() for chunk in split["chunks"]]


@pytest.mark.parametrize(
    "options",
    [
        {"split": "leave_one_out", "labels": "next_item", "window_stride": 3},
        {"test_ratio": 0.3, "min_sequence_length": 3, "as_text": True},
        {"events": {"item_field": "item", "tie_break": "input"}},
    ],
)
@pytest.mark.usefixtures("four_buckets")
def test_a_new_day_rewrites_no_chunk_and_gives_what_a_whole_ingest_does(
    tmp_path, monkeypatch, options
):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 8000)
    days = Days(tmp_path, **options)
    first = days.add(2500)
    before = days.add(200)
    shutil.copytree(days.store, tmp_path / "whole")
    data = days.add(200)
    assert [chunk["file"] for chunk in stored_chunks(data)] == [
        chunk["file"] for chunk in stored_chunks(first)
    ]
    monkeypatch.setattr("raydata.kinds.sequences.passes._MOST_LAYERS", 1)
    whole = ingest(days.config, tmp_path / "whole")
    assert not any("additions" in chunk for chunk in stored_chunks(whole))
    assert changes(data) == changes(whole) != [] and data.version == before.version + 1
    for key in ("fields", "id_maps", "item_counts"):
        assert data.content.get(key) == whole.content.get(key)
    for key in ("splits", "counts", "length_histogram"):
        assert data.report[key] == whole.report[key]
    for split in whole.splits:
        batches = [epoch(store, 200, split=split, shuffle=False) for store in (data, whole, data)]
        assert plain(batches[0]) == plain(batches[1]) == plain(batches[2])


@pytest.mark.usefixtures("four_buckets")
def test_a_grown_log_keeps_its_content_id_when_it_is_moved_or_mended(tmp_path):
    days = Days(tmp_path, split="leave_one_out")
    days.add(2500)
    days.add(100)
    data = days.add(100)
    assert ingest(days.config, days.store).report["tasks"]["done"] == 0
    moved = days.config | {"data_folder": days.folder.rename(tmp_path / "moved")}
    (tmp_path / "moved/day1.parquet").rename(tmp_path / "moved/day01.pq")
    again = ingest(moved, days.store, prune=True)
    assert (again.fingerprint, again.report["tasks"]["done"]) == (data.fingerprint, 0)
    shutil.rmtree(days.store / "shards")
    mended = ingest(moved, days.store)
    assert (mended.fingerprint, mended.version) == (data.fingerprint, data.version)
    assert raydata.verify(days.store) == []


@pytest.mark.usefixtures("four_buckets")
def test_a_log_that_has_grown_much_is_written_whole_again(tmp_path):
    days = Days(tmp_path)
    days.add(2500)
    assert any("additions" in chunk for chunk in stored_chunks(days.add(400)))
    assert not any("additions" in chunk for chunk in stored_chunks(days.add(400)))


@pytest.mark.parametrize("ending", ["\n", ""])
@pytest.mark.usefixtures("four_buckets")
def test_of_a_file_that_grew_only_the_end_is_read_and_an_edit_is_not_missed(tmp_path, ending):
    log = random_log(np.random.default_rng(0), 3000, users=200)
    path = tmp_path / "log.csv"
    config = {"kind": "sequences", "data_folder": path, "user_id_field": "user"}

    def with_rows(rows):
        path.write_text(rows.to_csv(index=False).rstrip() + ending)
        data = ingest(config | {"events": EVENTS, "task_bytes": 4000}, tmp_path / "store")
        ordered = rows.sort_values("time", kind="stable")
        assert histories(data) == ordered.groupby("user").item.apply(list).to_dict()
        return any("additions" in chunk for chunk in stored_chunks(data))

    with_rows(log[:2700])
    assert with_rows(log[:2800]) == with_rows(log[:2900]) == bool(ending)
    log.loc[5, "item"] = 6
    assert not with_rows(log)


@pytest.mark.usefixtures("four_buckets")
def test_users_of_any_sign_are_found_again_once_a_later_file_has_text_among_them(tmp_path):
    config = {"kind": "sequences", "data_folder": tmp_path / "*.csv", "user_id_field": "user"}
    log = random_log(np.random.default_rng(0), 1200, users=60)
    log["user"] = (log.user - 30).astype(str)
    log.loc[1050:1060, "user"] = [f"a{number}" for number in range(11)]
    for start, stop in ((0, 1000), (1000, 1100), (1100, 1200)):
        log[start:stop].to_csv(tmp_path / f"{start}.csv", index=False)
        data = ingest(config | {"events": EVENTS}, tmp_path / "store")
    assert all(len(chunk["additions"]) == 2 for chunk in stored_chunks(data))
    ordered = log.sort_values("time", kind="stable").groupby("user").item.apply(list)
    assert data.splits["train"] == len(ordered) and histories(data) == ordered.to_dict()


@pytest.mark.usefixtures("four_buckets")
def test_an_item_is_gone_until_a_new_day_has_it_again(tmp_path):
    def gone_after(day, items):
        log = pd.DataFrame({"user": np.arange(len(items)) % 20, "item": items, "time": day})
        log.to_parquet(tmp_path / f"log/{day}.parquet")
        config = {"kind": "sequences", "data_folder": tmp_path / "log", "user_id_field": "user"}
        data = ingest(config | {"events": EVENTS | {"tie_break": "input"}}, tmp_path / "store")
        tokens = read_gone(data.shards, data.content.get("gone_items"))
        return [data.id_map()[token] for token in tokens], len(
            data.manifest["memory"]["log"]["layers"]
        )

    (tmp_path / "log").mkdir()
    assert gone_after(0, [1, 2, 3, 4] * 50) == ([], 1)
    assert gone_after(0, [1, 4] * 100) == (["2", "3"], 1)
    assert gone_after(1, [3, 5]) == gone_after(1, [3, 5]) == (["2"], 2)
