"""A table's store keeps every row's split and every number, whatever happens to its files."""

import numpy as np
import pandas as pd
import pytest
from helpers import epoch, ingest

import raydata
from raydata.core.io import storage

pytestmark = pytest.mark.usefixtures("no_report_page")
SIZES = {"test_size": 0.25, "val_size": 0.15}


@pytest.fixture
def make(tmp_path):
    def make(rows, fresh=False, **options):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        config = {"kind": "table", "path": tmp_path / "rows.csv", "target": "y"} | options
        return ingest(config, tmp_path / "store", fresh=fresh)

    return make


def measured(count, seed=0):
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, count)).round(6)
    colours = rng.choice(["red", "teal"], count)
    return pd.DataFrame(
        {"a": a, "b": b, "c": c, "colour": colours, "y": rng.choice(["cat", "dog"], count)}
    )


def rows_of(data):
    parts = [data.head(10**6, split).to_pandas().assign(part=split) for split in data.splits]
    return pd.concat(parts, ignore_index=True)


def splits_by(data, column):
    rows = rows_of(data)
    assert rows.groupby(column).part.nunique().max() == 1
    return dict(zip(rows[column], rows.part, strict=True))


def changes_of(data):
    changes = data.manifest["history"][-1]["changes"]
    return tuple(changes[key] for key in ("added", "removed", "changed", "moved"))


class RandomTable:
    """Rows 0 to 399, of which some are in the file. Every measurement says which row it is of."""

    def __init__(self, rng):
        self.rng = rng
        self.rows = list(range(200))
        self.labels = rng.choice(["cat", "dog"], 400).astype(object)
        self.colours = rng.choice(["red", "teal"], 400).astype(object)
        self.colours[200:300] = "blue"
        self.labels[300:] = rng.choice(["ant", "cat"], 100)
        self.columns = {f"m{number}": self._measurement() for number in range(3)}
        self.colour = "colour"
        self.names = (f"new{number}" for number in range(99))

    def _measurement(self):
        return self.rng.permutation(4000)[:400] + 0.1

    def change(self):
        rng = self.rng
        name = str(rng.choice(list(self.columns)))
        match rng.integers(9):
            case 0:
                absent = np.setdiff1d(np.arange(400), self.rows)
                for row in rng.choice(absent, min(60, len(absent)), replace=False):
                    self.rows.insert(rng.integers(len(self.rows)), int(row))
            case 1:
                self.rows = [row for row in self.rows if rng.random() < 0.8]
            case 2:
                self.rows = rng.permutation(self.rows).tolist()
            case 3:
                self.columns[next(self.names)] = self._measurement()
            case 4 if name != "m0" and len(self.columns) > 2:
                del self.columns[name]
            case 5 if name != "m0":
                self.columns[next(self.names)] = self.columns.pop(name)
                self.colour = next(self.names)
            case 6:
                self.labels[rng.choice(self.rows, 5)] = "dog"
            case 7 if name != "m0":
                self.columns[name] = self.columns[name] * 1.5

    def write(self, path):
        frame = pd.DataFrame(self.columns | {self.colour: self.colours, "y": self.labels})
        frame = frame.iloc[self.rows][self.rng.permutation(frame.columns)]
        if path.suffix == ".csv":
            frame.to_csv(path, index=False)
        else:
            frame.astype({"m0": np.float32}).to_parquet(path, index=False)

    def splits_in(self, data):
        row_of = {int(value): row for row, value in enumerate(self.columns["m0"])}
        return {row_of[int(value)]: split for value, split in splits_by(data, "m0").items()}


@pytest.mark.parametrize("seed", range(6))
def test_a_random_history_moves_no_row_and_changes_no_number(seed, tmp_path):
    rng = np.random.default_rng(seed)
    table = RandomTable(rng)
    first_splits = {}
    last = set()
    version = 1
    classes = []
    colours = []
    for day in range(8):
        path = tmp_path / f"{day}.{rng.choice(['csv', 'parquet'])}"
        table.write(path)
        config = {"kind": "table", "path": path, "target": "y", "task_bytes": 4000} | SIZES
        data = ingest(config, tmp_path / "store", prune=bool(day % 2))
        splits = table.splits_in(data)
        assert splits.keys() == set(table.rows)
        assert all(first_splits.setdefault(row, split) == split for row, split in splits.items())
        if data.version > version:
            added, removed, _, moved = changes_of(data)
            assert (added, removed, moved) == (
                len(splits.keys() - last),
                len(last - splits.keys()),
                0,
            )
        version = data.version
        last = set(splits)
        vocabulary = data.preprocessing.vocabularies[table.colour]
        assert (data.classes[: len(classes)], vocabulary[: len(colours)]) == (classes, colours)
        classes = data.classes
        colours = vocabulary
        for _ in range(3):
            table.change()
    again = ingest(config, tmp_path / "store")
    assert (again.version, raydata.verify(again.uri)) == (version, [])


def test_a_new_column_moves_no_row_and_fresh_forgets(make):
    rows = measured(300)
    before = splits_by(make(rows.drop(columns="b"), **SIZES), "a")
    data = make(rows, **SIZES)
    assert (splits_by(data, "a"), changes_of(data)) == (before, (0, 0, 0, 0))
    assert data.feature_names[-1] == "b"
    again = make(rows, **SIZES)
    assert (again.version, again.manifest["content_id"]) == (2, data.manifest["content_id"])
    assert splits_by(make(rows, fresh=True, **SIZES), "a") != before


def test_a_new_class_category_and_id_get_the_next_numbers(make):
    rows = measured(60).assign(shop=["m", "n"] * 30)
    make(rows, id_columns=["shop"])
    later = rows.assign(
        y=["Dog", "ant", "Dog"] * 20, colour=["TEAL", "blue"] * 30, shop=["a", "n"] * 30
    )
    data = make(later, id_columns=["shop"])
    assert (data.classes, data.id_map("shop")) == (["cat", "dog", "ant"], [None, "m", "n", "a"])
    assert data.preprocessing.vocabularies == {"colour": ["red", "teal", "blue"]}
    (batch,) = epoch(data, 60, shuffle=False)
    assert batch["target"][:3].tolist() == [1, 2, 1] and batch["ids"][:2, 0].tolist() == [3, 2]
    assert batch["features"][:2, 3:].tolist() == [[0, 1, 0], [0, 0, 1]]


def test_a_new_copy_joins_its_row_also_in_another_file(tmp_path):
    (tmp_path / "raw").mkdir()
    config = {"kind": "table", "path": tmp_path / "raw", "target": "y", "task_bytes": 9000} | SIZES
    rows = measured(200)
    for frame in (rows.drop(columns="b"), rows):
        frame.to_csv(tmp_path / "raw/0.csv", index=False)
        before = splits_by(ingest(config, tmp_path / "store"), "a")
    rows[::-1].to_csv(tmp_path / "raw/1.csv", index=False)
    data = ingest(config, tmp_path / "store")
    assert (splits_by(data, "a"), changes_of(data)) == (before, (200, 0, 0, 0))


def test_a_file_that_grows_across_tasks_keeps_its_rows_and_their_copies_together(make):
    rows = measured(900)
    options = {"task_bytes": 4000} | SIZES
    before = splits_by(make(rows[:400].drop(columns="b"), **options), "a")
    make(rows[:400], **options)
    for last, stop in ((400, 430), (430, 900)):
        data = make(rows[:stop], **options)
        assert splits_by(data, "a").items() > before.items()
        assert changes_of(data) == (stop - last, 0, 0, 0)
        before = splits_by(data, "a")
    assert splits_by(make(pd.concat([rows, rows[:200]]), **options), "a") == before


def test_corrected_cells_and_rescaled_columns_move_nothing(make):
    rows = measured(300)
    before = splits_by(make(rows, **SIZES), "a")
    rows.loc[:39, "b"] += 1
    data = make(rows[::-1], **SIZES)
    assert (splits_by(data, "a"), changes_of(data)) == (before, (0, 0, 40, 0))
    data = make(rows.assign(b=rows.b * 2, c=rows.c * 2), **SIZES)
    assert splits_by(data, "a") == before
    data = make(rows.assign(a=rows.a * 2, b=rows.b * 3, c=rows.c * 3), **SIZES)
    assert splits_by(data, "a") == {2 * a: split for a, split in before.items()}


def test_all_columns_may_be_renamed_while_rows_come_go_and_change_places(make):
    rows = measured(400)
    before = splits_by(make(rows[:300], **SIZES), "a")
    later = rows[50:].sample(frac=1, random_state=0)[["colour", "c", "y", "b", "a"]]
    data = make(later.rename(columns=lambda name: f"the_{name}"), target="the_y", **SIZES)
    assert splits_by(data, "the_a").items() >= {(a, before[a]) for a in rows.a[50:300]}
    assert changes_of(data) == (100, 50, 0, 0)


def few_values(count):
    rng = np.random.default_rng(0)
    return pd.DataFrame(rng.integers(2, size=(count, 3)), columns=["p", "q", "y"])


def test_common_rows_keep_their_splits_when_rows_are_put_above_them(make):
    rows = few_values(600)
    before = rows_of(make(rows[100:], **SIZES)).value_counts()
    data = make(rows, **SIZES)
    assert (rows_of(data).value_counts()[before.index] >= before).all()
    assert changes_of(data) == (100, 0, 0, 0)


def test_rows_that_coincide_for_a_while_get_their_own_splits_back(make):
    rows = few_values(300).assign(a=measured(300).a)
    before = splits_by(make(rows, **SIZES), "a")
    assert changes_of(make(rows, drop_columns="a", **SIZES)) == (0, 0, 0, 0)
    with pytest.raises(raydata.InputError, match=r"differ only in a, .*order has changed.*--fresh"):
        make(rows[::-1], **SIZES)
    assert splits_by(make(rows, **SIZES), "a") == before


def test_dropping_what_parted_copies_is_refused_and_fresh_keeps_them_together(make):
    rows = pd.concat([measured(100)] * 3).assign(serial=range(300))
    make(rows, **SIZES)
    with pytest.raises(raydata.InputError, match=r"without serial, .* copies .*--fresh"):
        make(rows, drop_columns="serial", **SIZES)
    assert len(splits_by(make(rows, fresh=True, drop_columns="serial", **SIZES), "a")) == 100


def test_relatives_that_coincide_keep_their_splits_with_a_warning(make):
    rows = pd.concat([measured(100)] * 3).assign(age=range(300), y=measured(300, 1).y.to_numpy())
    make(rows, **SIZES)
    data = make(rows, drop_columns="age", **SIZES)
    assert changes_of(data) == (0, 0, 0, 0)
    assert "have the same features as a training row" in data.report["warnings"][0]


def test_a_table_with_none_of_the_columns_is_refused(make):
    make(measured(100), **SIZES)
    with pytest.raises(raydata.InputError, match=r"none of the store's columns.*--fresh"):
        make(few_values(100), **SIZES)


def test_another_size_moves_only_the_rows_that_it_must(make):
    rows = measured(300)
    make(rows.drop(columns="b"), test_size=0.2)
    before = splits_by(make(rows, test_size=0.2), "a")
    data = make(rows, test_size=0.3, val_size=0.1)
    after = splits_by(data, "a")
    moved = [a for a in before if before[a] != after[a]]
    assert {before[a] for a in moved} == {"train"} and changes_of(data) == (0, 0, 0, len(moved))
    assert list(data.splits.values()) == pytest.approx([180, 30, 90], abs=20)


def test_groups_keep_their_splits_under_new_names_and_with_new_rows(make):
    rows = measured(400).assign(patient=np.arange(400) % 50)

    def splits_of_patients(data):
        by_row = splits_by(data, "a")
        pairs = {
            (patient, by_row[a])
            for patient, a in zip(rows.patient, rows.a, strict=True)
            if a in by_row
        }
        assert len(pairs) == 50
        return pairs

    before = splits_of_patients(make(rows[:200], split_key="patient", **SIZES))
    hidden = rows.assign(person=[f"p-{7 * number}" for number in rows.patient]).drop(
        columns="patient"
    )
    for later in (hidden[:300], hidden[300:]):
        assert splits_of_patients(make(later, split_key="person", **SIZES)) == before


def test_the_cuts_by_time_move_on_and_never_back(make):
    rows = measured(200).assign(at=range(200))
    options = {"split": "time", "time_column": "at", "val_size": 0.1, "test_size": 0.1}
    make(rows[:100], **options)
    data = make(rows, **options)
    assert (data.splits["train"], changes_of(data)) == (160, (100, 0, 0, 20))
    grown = splits_by(data, "a")
    assert splits_by(make(rows[:185], **options), "a").items() <= grown.items()
    with pytest.raises(raydata.InputError, match=r"val split of .* is empty.*--fresh"):
        make(rows[:100], **options)
    rows.loc[0, "at"] = 199
    assert splits_by(make(rows, **options), "a")[rows.a[0]] == "train"


def test_a_key_that_was_trained_on_is_never_tested_on_once_its_early_rows_are_gone(make):
    rows = measured(100).assign(at=range(100), patient=[*range(99), 0])
    options = {"split": "time", "time_column": "at", "test_size": 0.2, "split_key": "patient"}
    make(rows, **options)
    assert rows.a[99] not in splits_by(make(rows[1:], **options), "a")


def test_lost_rows_are_restored_from_the_same_files_and_refused_otherwise(make, tmp_path):
    rows = measured(100)
    make(rows.drop(columns="b"), **SIZES)
    data = make(rows, **SIZES)
    storage.delete_folder(str(tmp_path / "store/shards"))
    with pytest.raises(raydata.StoreError, match=r"earlier files once more.*--fresh"):
        make(rows[1:], **SIZES)
    assert make(rows, **SIZES).manifest["content_id"] == data.manifest["content_id"]
    assert changes_of(make(rows[1:], **SIZES)) == (0, 1, 0, 0)


@pytest.mark.parametrize("names", [["cat", "dog", "ant"], [3, 5, 4]])
def test_a_new_class_may_begin_among_the_newest_rows(make, names):
    rows = measured(120).assign(day=range(120), y=names[:2] * 55 + names[2:] * 10)
    options = {"split": "time", "time_column": "day", **SIZES}
    assert make(rows[:110], **options).classes == names[:2]
    data = make(rows, **options)
    is_text = isinstance(names[0], str)
    assert data.classes == (names if is_text else sorted(names))
    targets = np.concatenate([batch["target"] for batch in epoch(data, 8, split="test")])
    assert (targets == (2 if is_text else 4)).sum() == 10
    assert any("train has no row of" in warning for warning in data.report["warnings"])
    assert make(rows, **options).version == data.version
    with pytest.raises(raydata.InputError, match="in test but not in train"):
        make(rows, fresh=True, **options)


def ids_by(data, column):
    ids = {}
    for split, count in data.splits.items():
        rows = raydata.Loader(data, count, split=split, num_actors=0).samples(0, 0).to_pydict()
        ids |= dict(zip(map(int, rows[column]), rows["sample_id"], strict=True))
    return ids


@pytest.mark.parametrize("seed", range(3))
def test_a_row_keeps_its_sample_id_through_any_history(seed, tmp_path):
    table = RandomTable(np.random.default_rng(seed))
    first_ids = {}
    for day in range(8):
        path = tmp_path / ("rows.csv", "rows.parquet")[day // 3 % 2]
        table.write(path)
        config = {"kind": "table", "path": path, "target": "y", "chunk_rows": 64} | SIZES
        data = ingest(config, tmp_path / "store", prune=day % 2 == 1)
        for row, sample_id in ids_by(data, "m0").items():
            assert first_ids.setdefault(row, sample_id) == sample_id
        table.change()
    assert len(set(first_ids.values())) == len(first_ids)


def test_an_exclusion_holds_over_new_columns_names_and_labels(make, tmp_path):
    rows = measured(60).assign(row=range(60))
    first = make(rows[:50])
    assert first.manifest["memory"]["sample_ids"] == {}
    loader = raydata.Loader(first, 10, num_actors=0)
    loader.exclude([ids_by(first, "row")[row] for row in (3, 4)])
    state = loader.state_dict()
    rows["d"] = rows.a * rows.b
    rows.loc[3, "y"] = {"cat": "dog", "dog": "cat"}[rows.y[3]]
    for today in (rows[:50], rows):
        data = make(today)
        loader = raydata.Loader(data, 10, num_actors=0, on_change="continue")
        loader.load_state_dict(state)
        named = [loader.samples(0, step)["row"].to_pylist() for step in range(len(loader))]
        assert set(np.ravel(named)) == set(today.row) - {3, 4}
    elsewhere = ingest(data.config, tmp_path / "elsewhere")
    assert elsewhere.manifest["content_id"] == data.manifest["content_id"]
    with pytest.raises(raydata.StateError, match="numbers them in another way"):
        raydata.Loader(elsewhere, 10).load_state_dict(loader.state_dict())
    renamed = make(rows.rename(columns={"a": "z"}))
    assert ids_by(renamed, "row") == ids_by(data, "row")
