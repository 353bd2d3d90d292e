"""One table of cases for reading, ids and splits, on every kind that reads a table.

A case says what all kinds make of some files. Where a kind differs, the case says how.
"""

import functools
import gzip
import io
import json
import math
import re
from dataclasses import dataclass, field

import pyarrow as pa
import pytest
from pyarrow import parquet
from reading_cases import as_feather, as_workbook
from table_kinds import KINDS

import raydata

pytestmark = pytest.mark.usefixtures("no_report_page")

HEADER = "source,target,score\n"
RING = [(1, 2), (2, 3), (3, 1)]
HUGE = [(2**63 + 11, 2**63 + 12), (2**63 + 12, 2**63 + 13), (2**64 - 1, 2**64 - 1), (7, 6)]
EDGE_KINDS = ("graph", "relations")


@dataclass(frozen=True)
class Gives:
    """The pairs of each split, and a pattern for each warning."""

    train: list
    test: list = field(default_factory=list)
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Refuses:
    message: str


@dataclass(frozen=True)
class Case:
    #: The content of each file by its name, or of the only one.
    files: dict | str | bytes
    usually: Gives | Refuses
    options: dict = field(default_factory=dict)
    #: For a kind, or a tuple of kinds, what it does instead.
    but: dict = field(default_factory=dict)

    def expected_of(self, kind):
        for kinds, expected in self.but.items():
            if kind == kinds or (isinstance(kinds, tuple) and kind in kinds):
                return expected
        return self.usually


def as_csv(pairs):
    """Each row's score is its number."""
    rows = (f"{source},{target},{score}\n" for score, (source, target) in enumerate(pairs))
    return HEADER + "".join(rows)


def as_records(pairs):
    return [
        {"source": source, "target": target, "score": score}
        for score, (source, target) in enumerate(pairs)
    ]


def as_lines(pairs):
    return "".join(f"{json.dumps(record)}\n" for record in as_records(pairs))


def as_parquet(pairs, id_type="int64"):
    schema = pa.schema({"source": id_type, "target": id_type, "score": "int64"})
    buffer = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(as_records(pairs), schema), buffer, row_group_size=1)
    return buffer.getvalue()


CSV = as_csv(RING)
CASES = {}

# Reading

FORMS = {
    "csv": CSV,
    "tabs": CSV.replace(",", "\t"),
    "from Excel": "\ufeffExported today\r\n\r\n" + CSV.replace(",", ";").replace("\n", "\r\n"),
    "utf-16": CSV.encode("utf-16"),
    "gzip": gzip.compress(CSV.encode()),
    "a repeated header": CSV.replace("2,3,1\n", f"{HEADER}2,3,1\n"),
    "names in another case": CSV.replace(HEADER, " Source ,TARGET,Score\n"),
    "json lines": as_lines(RING),
    "a json array": json.dumps(as_records(RING)),
    "parquet": as_parquet(RING),
    "feather": as_feather(pa.Table.from_pylist(as_records(RING))),
    "a workbook": as_workbook(
        {"Edges": [HEADER.strip().split(","), *(record.values() for record in as_records(RING))]}
    ),
    "a row of totals": CSV + "Total,,3\n",
    "a file called license": {"a.csv": as_csv(RING[:1]), "license.csv": as_csv(RING[1:])},
    "several files": {"a.csv": as_csv(RING[:1]), "b.csv": as_csv(RING[1:])},
}
for form, files in FORMS.items():
    CASES[f"reading {form}"] = Case(files, Gives(RING))

COMMENTED = CSV.replace("2,3,1\n", "# checked\n2,3,1\n")
WORDS = [("Müller", "Straße"), ("Straße", "Müller")]
PARTITIONS = {f"score={n}/0.csv": f"source,target\n{a},{b}\n" for n, (a, b) in enumerate(RING)}
NUMBERED = ",source,target,score\n0,1,2,0\n1,2,3,1\n2,3,1,2\n"
CASES |= {
    "no header, and names": Case(
        CSV.removeprefix(HEADER), Gives(RING), {"text": {"columns": ["source", "target", "score"]}}
    ),
    "a comment among the rows": Case(COMMENTED, Gives(RING)),
    "a comment with its mark": Case(COMMENTED, Gives(RING), {"text": {"comment": "#"}}),
    "a guessed encoding": Case(as_csv(WORDS).encode("cp1252"), Gives(WORDS)),
    "a given encoding": Case(
        as_csv(WORDS).encode("cp1252"), Gives(WORDS), {"text": {"encoding": "cp1252"}}
    ),
    "a row that is too long": Case(CSV + "4,5,3,9\n", Refuses("line 5: .* has 4 fields")),
    "a truncated file": Case(gzip.compress(CSV.encode())[:-6], Refuses("truncated")),
    "row numbers from pandas": Case(
        NUMBERED, Gives(RING), but={"table": Gives(RING, warnings=("row numbers",))}
    ),
    "an unused column": Case(
        "source,target,score,note\n1,2,0,5\n2,3,1,6\n3,1,2,7\n",
        Gives(RING, warnings=("not used: note",)),
        but={
            ("table", "sequences", "items"): Gives(RING),  # a feature, or not asked for
            "relations": Refuses("Set `relation_column`"),
        },
    ),
    "partition folders": Case(PARTITIONS, Gives(RING)),
}

QUOTED = [('"Weird', "a"), ("b", "c"), ("c", '12"'), ('"Al" Y', "b")]
CASES["stray quotes in tsv"] = Case(as_csv(QUOTED).replace(",", "\t"), Gives(QUOTED))
CASES["stray quotes in csv"] = Case(as_csv(QUOTED), Refuses("line 2: .*quoting: false"))
CASES["a row that could be a title"] = Case(f"7,8,9\n{CSV}", Refuses("line 1: .*skip_rows: 1"))

# Filters

for form in ("csv", "json lines", "parquet"):
    CASES[f"a filter on {form}"] = Case(FORMS[form], Gives(RING[1:]), {"filter": "score >= 1"})
CASES |= {
    "a filter on ids": Case(CSV, Gives(RING[:2]), {"filter": ["source != 3", "target in [2, 3]"]}),
    "a filter on a partition": Case(
        PARTITIONS,
        Gives(RING[1:]),
        {"filter": "score >= 1"},
        but={"video": Refuses("no column 'score'")},
    ),
    "a filter on a missing value": Case(
        "source,target,score,stars\n1,2,0,NA\n2,3,1,4\n3,1,2,5\n",
        Gives(RING[1:]),
        {"filter": "stars != 1"},
        but={"relations": Refuses("Set `relation_column`")},  # as for any third column
    ),
    "a filter on no column": Case(CSV, Refuses("'scores'"), {"filter": "scores > 1"}),
    "a filter on no field": Case(
        as_lines(RING),
        Refuses("'scores'"),
        {"filter": "scores > 1"},
        but={"items": Refuses("No item is left")},
    ),
    "a filter that is code": Case(CSV, Refuses("is no condition"), {"filter": "print(1) == 1"}),
    "a filter of another type": Case(CSV, Refuses("is a number"), {"filter": "score > 'good'"}),
    "a filter that leaves nothing": Case(CSV, Refuses("filter"), {"filter": "score > 9"}),
}

# Ids

MIXED = Refuses("large_string.* in some rows and .*int64.* in others")
for form, write_form in {
    "csv": as_csv,
    "json lines": as_lines,
    "parquet": functools.partial(as_parquet, id_type="uint64"),
}.items():
    for task_bytes in (None, 20):
        name = f"beyond int64 in {form}, with task_bytes={task_bytes}"
        ranges = {"task_bytes": task_bytes}
        if form == "csv" or (form == "json lines" and task_bytes is None):
            CASES[f"ids {name}"] = Case(write_form(HUGE), Gives(HUGE), ranges)
            continue
        # Small ids that are read by themselves are integers, and the others are text.
        CASES[f"ids {name}"] = Case(
            write_form(HUGE), Gives(HUGE), ranges, but={("table", "items"): MIXED}
        )
        sources = [(source, 1) for source, _ in HUGE]
        CASES[f"sources {name}"] = Case(
            write_form(sources), Gives(sources), ranges, but={"table": MIXED}
        )

FLOATS = [(source, float(target)) for source, target in RING]
for spelling in ("{}.0", "{:.18e}", "{}e+00"):
    spelled = [(source, spelling.format(target)) for source, target in RING]
    # To items it is a feature.
    CASES[f"whole numbers as {spelling}"] = Case(
        as_csv(spelled),
        Gives(RING),
        but={"items": Gives(FLOATS)},
    )

for stray in ("n/a", "#DIV/0!", "about 1"):
    pairs = [(1, 2), (2, 3), (3, 4), (4, stray), (5, 1)]
    is_no_id = Refuses(f"line 5, column 'target': {re.escape(repr(stray))}")
    among_numbers = {(*EDGE_KINDS, "sequences"): is_no_id}
    among_numbers["items"] = among_numbers["video"] = Refuses("is not a number")
    among_numbers["table"] = Gives([*pairs[:3], (4, None), (5, 1)])  # a missing id
    if stray == "about 1":
        among_numbers["table"] = Refuses("is not a number")
    if stray == "n/a":  # a missing value, where the column is not one of ids
        among_numbers["items"] = Gives([(1, 2.0), (2, 3.0), (3, 4.0), (4, math.nan), (5, 1.0)])
        among_numbers["video"] = Gives([*pairs[:3], (4, None), (5, 1)])
    CASES[f"{stray} among numbers"] = Case(as_csv(pairs), Gives(pairs), but=among_numbers)
    CASES[f"{stray} among text"] = Case(
        as_csv(pairs), Gives(pairs), {"text": {"types": {"target": "text"}}}
    )

CODES = [("100", "200"), ("200", "300"), ("300", "007"), ("007", "100")]
ROUNDED = [("1.23457E+15", 7), ("1.23457E+15", 8)]
CASED = [("Ann", "Tea"), ("ann ", "tea"), ("tea", "Ann")]
ACCENTS = [("zo\xeb", "bo"), ("zoe\u0308", "cy"), ("cy", "zoe\u0308")]
NO_FOLD_CASE = {"video": Refuses("fold_case: unknown key")}
CASES |= {
    "codes with leading zeros": Case(
        as_csv(CODES),
        Gives(CODES),
        but={"video": Gives([(name, int(label)) for name, label in CODES])},
    ),
    "ids that Excel has rounded": Case(
        as_csv(ROUNDED),
        Gives(ROUNDED),
        but={(*EDGE_KINDS, "table", "sequences", "items"): Refuses(r"such as '1\.23457E\+15'")},
    ),
    "ids that floats have rounded": Case(
        as_parquet([(2.0**60, 1.0)], "float64"),
        Refuses("column 'source'.*too large for a float64"),
        but={
            "table": Refuses("'source'.*too large for a float64"),
            "video": Gives([(2**60, 1)]),
        },
    ),
    "a missing id": Case(
        as_csv([(1, 2), ("", 3), (3, 1)]),
        Refuses("line 3, column 'source'"),
        but={"table": Gives([(1, 2), (None, 3), (3, 1)]), "video": Refuses("row 2: 'source'")},
    ),
    "ids in two cases": Case(
        as_lines(CASED),
        Gives(CASED),
        but={
            EDGE_KINDS: Gives(CASED, warnings=("'Ann' and 'ann '",)),
            "sequences": Gives(CASED, warnings=("'Ann' and 'ann '", "'Tea' and 'tea'")),
            "video": Gives([("Ann", "Tea"), ("ann ", "Tea"), ("tea", "Ann")]),  # these are classes
        },
    ),
    "ids in two cases, apart": Case(
        as_lines(CASED), Gives(CASED), {"fold_case": False}, but=NO_FOLD_CASE
    ),
    "ids in two cases, folded": Case(
        as_lines(CASED),
        Gives([("ann", "tea"), ("ann", "tea"), ("tea", "ann")]),
        {"fold_case": True},
        but={
            "table": Gives(CASED, warnings=("`fold_case` has no effect",)),
            "relations": Gives([("ann", "tea"), ("tea", "ann")]),  # a fact is kept once
            "items": Gives(CASED),  # it is for category maps
            **NO_FOLD_CASE,
        },
    ),
    "an accent in two forms": Case(
        as_csv(ACCENTS),
        Gives(ACCENTS, warnings=(re.escape(r"'zoe\u0308' and 'zo\xeb'"),)),
        but={("table", "items", "video"): Gives(ACCENTS)},
    ),
    "an accent in two forms, folded": Case(
        as_csv(ACCENTS),
        Gives([("zo\xeb", "bo"), ("zo\xeb", "cy"), ("cy", "zo\xeb")]),
        {"fold_case": True},
        but={
            "table": Gives(ACCENTS, warnings=("`fold_case` has no effect",)),
            "items": Gives(ACCENTS),
            **NO_FOLD_CASE,
        },
    ),
}

# Splits

TRAIN = [(1, 2), (2, 3)]
TEST = [(3, 4)]
for name in ("{}.csv", "data_{}.csv", "{}-0.csv", "{}/0.csv", "split={}/0.csv"):
    named = {name.format("train"): as_csv(TRAIN), name.format("test"): as_csv(TEST)}
    CASES[f"splits named {name}"] = Case(named, Gives(TRAIN, TEST))

NAMED = {"train.csv": as_csv(TRAIN), "test.csv": as_csv(TEST)}
DOUBTFUL = {"sales.csv": as_csv(TRAIN), "sales_test.csv": as_csv(TEST)}
UCI = {"adult.data": as_csv(TRAIN), "adult.test": as_csv(TEST)}
FLAGGED = "source,target,score,is_test\n1,2,0,0\n2,3,1,0\n3,4,2,1\n"
CASES |= {
    "flags of a split": Case(FLAGGED, Refuses("'is_test' seems to mark a split")),
    "flags of a split, named": Case(FLAGGED, Gives(TRAIN, TEST), {"split_column": "is_test"}),
    "names of splits, ignored": Case(NAMED, Gives(TEST + TRAIN), {"split_by_name": False}),
    "splits named by suffix": Case(UCI, Gives(TRAIN, TEST)),
    "a file beside the splits": Case(NAMED | {"more.csv": CSV}, Refuses(r"more\.csv: the name")),
    "a test file that is a copy": Case({"train.csv": CSV, "test.csv": CSV}, Refuses("and also in")),
    "a doubtful name": Case(DOUBTFUL, Refuses(r"sales_test\.csv may be held-out")),
    "a doubtful name, taken": Case(DOUBTFUL, Gives(TRAIN, TEST), {"split_by_name": True}),
    "a doubtful name, ignored": Case(DOUBTFUL, Gives(TRAIN + TEST), {"split_by_name": False}),
    "an empty split": Case(
        CSV,
        Refuses("The test split.* is empty"),
        {"test_ratio": 1e-9},
        but={"video": Gives(RING)},  # its ingest warns, once it knows which videos are usable
    ),
    "nothing left for train": Case(CSV, Refuses("for train"), {"test_ratio": 1}),
}


def write(folder, files):
    for name, content in (files if isinstance(files, dict) else {"rows.txt": files}).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_a_table_is_read_as_its_case_says(name, kind, tmp_path):
    case = CASES[name]
    expected = case.expected_of(kind)
    raw = write(tmp_path / "raw", case.files)

    def read():
        return KINDS[kind].read(raw, tmp_path / "store", case.options)

    if isinstance(expected, Refuses):
        with pytest.raises(raydata.RaydataError, match=expected.message):
            read()
        return
    outcome = read()
    arrange = list if KINDS[kind].keeps_order else sorted
    assert outcome.pairs.keys() <= {"train", "test"}
    for split, pairs in (("train", expected.train), ("test", expected.test)):
        texts = [(str(source), str(target)) for source, target in pairs]
        assert arrange(outcome.pairs.get(split, [])) == arrange(texts), split
    assert len(outcome.warnings) == len(expected.warnings), outcome.warnings
    for pattern in expected.warnings:
        assert any(re.search(pattern, warning) for warning in outcome.warnings), outcome.warnings
    if expected.warnings:  # they come again when every task is reused
        assert read() == outcome._replace(tasks_done=0)


@pytest.mark.parametrize("kind", KINDS)
def test_no_row_changes_its_split_when_the_table_grows(kind, tmp_path):
    def tested(pairs):
        folder = tmp_path / str(len(pairs))
        raw = write(folder / "raw", as_csv(pairs))
        return set(KINDS[kind].read(raw, folder / "store", {"test_ratio": 0.3}).pairs["test"])

    pairs = [(f"n{number}", f"n{number + 1}") for number in range(400)]
    later = tested(pairs[::-1])
    assert tested(pairs[:100]) == later & set(pairs[:100])
    assert len(later) == pytest.approx(120, abs=30)
