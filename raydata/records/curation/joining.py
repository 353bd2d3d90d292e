"""Reads a table, and finds the row of it that each sample gets."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.io import secrets
from raydata.core.io.storage import File
from raydata.core.store.array_columns import in_one_piece, is_cells
from raydata.core.store.ingestion import Scan
from raydata.core.store.shards import Shards
from raydata.formats.columns import TEXT, ids_as_text, standardise
from raydata.formats.options import ReadOptions, find_column
from raydata.records.batch_columns import decoded
from raydata.records.curation.config import JoinRule
from raydata.records.curation.table import SampleTable
from raydata.records.joined_arrays import table_with_arrays
from raydata.records.listing import files_of
from raydata.records.table import RoleTable
from raydata.records.value_checks import listed

_PATH = "path"
#: Stands between the columns of a key.
_SEPARATOR = "\x1f"
_EXAMPLES = 3


class TableFile(NamedTuple):
    """The rows of a file, as they were read."""

    name: str
    rows: pa.Table
    files: Sequence[File]


class JoinedTable(NamedTuple):
    #: What errors call it.
    name: str
    #: By the names of the samples' columns.
    keys: dict[str, pa.Array]
    #: By their new names.
    columns: dict[str, pa.Array]


class _PathKeys(NamedTuple):
    """Equal where they mean one file. A sample that the table lacks has a null."""

    of_samples: pa.Array
    of_table: pa.Array


def read_table(pattern: str, rule: JoinRule, scan: Scan) -> TableFile:
    name = secrets.conceal(pattern)
    files = files_of(pattern, scan)
    keys = tuple(rule.key_columns.values())
    taken = tuple(rule.taken_columns.values())
    only = (*keys, *taken) if taken else ()
    options = ReadOptions(
        options=rule.text, only=only, ids=keys, hints=(*keys, *taken), keeps_tensors=True
    )
    blocks = [block.table for block in RoleTable(scan, files, options).blocks()]
    if not blocks:
        raise InputError(f"{name} has no rows to join. Check the path.")
    try:
        rows = pa.concat_tables(blocks, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"The files of {name} differ ({error}). Give a column one type."
        ) from error
    return TableFile(name, rows, files)


def taken_columns(names: Sequence[str], rule: JoinRule, table_name: str) -> dict[str, str]:
    """The table's column for each new name."""
    keys = [find_column(wanted, names, table_name, "on") for wanted in rule.key_columns.values()]
    taken = {
        name: find_column(wanted, names, table_name, "columns")
        for name, wanted in rule.taken_columns.items()
    }
    taken = taken or {name: name for name in names if name not in keys}
    if not taken and rule.on_missing != "drop":
        raise InputError(
            f"{table_name} has only its key, so it adds nothing. To keep just the samples that it "
            "lists, set `on_missing` to drop."
        )
    return taken


def prepare(frame: Any, name: str, rule: JoinRule, shards: Shards) -> JoinedTable:
    """Arrays go into shards, and the other columns get the types that a table's would have."""
    table = table_with_arrays(shards, frame)
    cells = [field.name for field in table.schema if is_cells(field.type)]
    plain = standardise(table.drop_columns(cells), name)
    columns = {column: in_one_piece(plain[column]) for column in plain.column_names}
    columns |= {column: in_one_piece(table[column]) for column in cells}
    names = list(columns)
    taken = taken_columns(names, rule, name)
    return JoinedTable(
        name=name,
        keys={
            key: columns[find_column(wanted, names, name, "on")]
            for key, wanted in rule.key_columns.items()
        },
        columns={new_name: columns[column] for new_name, column in taken.items()},
    )


def match_rows(samples: SampleTable, table: JoinedTable, rule: JoinRule, unit: str) -> pa.Array:
    """For each sample its row of the table, or null."""
    sample_parts = []
    table_parts = []
    for wanted, values in table.keys.items():
        name = samples.find(wanted, "on")
        table_part = _as_key(values, name, table.name)
        if name == _PATH:
            table_part = pc.replace_substring_regex(table_part, r"^(\.\.?/)+", "")
            sample_part, table_part = _path_keys(samples, table_part, table.name)
        else:
            sample_part = _as_key(samples.over_splits(name), name, f"The {unit}")
        sample_parts.append(sample_part)
        table_parts.append(table_part)
    sample_keys = _joined_key(sample_parts)
    table_keys = _joined_key(table_parts)
    if rule.on_repeated == "last":
        from_end = pc.index_in(sample_keys, table_keys[::-1], skip_nulls=True)
        rows = pc.subtract(len(table_keys) - 1, from_end)
    else:
        rows = pc.index_in(sample_keys, table_keys, skip_nulls=True)
    if rule.on_repeated == "refuse":
        _refuse_repeats(table_keys, rows, table.name)
    is_hopeless = rows.null_count == len(rows)
    if is_hopeless or (rows.null_count and rule.on_missing == "refuse"):
        raise _missing_keys(samples, table, rows, unit)
    return rows


def _as_key(values: pa.Array, name: str, owner: str) -> pa.Array:
    """7, 7.0 and "7" are one key."""
    if pa.types.is_nested(values.type):
        raise InputError(f"{owner}: {name!r} holds lists or arrays, so it is no key. Name another.")
    return ids_as_text(values) if values.null_count < len(values) else pa.nulls(len(values), TEXT)


def _joined_key(parts: list[pa.Array]) -> pa.Array:
    if len(parts) == 1:
        return parts[0]
    return pc.binary_join_element_wise(*parts, pa.scalar(_SEPARATOR, TEXT))


def _path_keys(samples: SampleTable, listed_paths: pa.Array, table_name: str) -> _PathKeys:
    """A file is known by the longest of the table's paths in which its own ends.

    A path that is the longest for no file is another spelling of those that end in it. Files that
    the view leaves out count too, or another would get the row that was meant for one.
    """
    parts = [
        decoded(in_one_piece(samples.facts(split)[_PATH])).cast(TEXT) for split in samples.splits
    ]
    paths = pc.unique(pa.concat_arrays(parts))
    candidates = pc.unique(listed_paths.drop_null())
    matches = [match.fill_null(-1).to_numpy() for match in _matches(paths, candidates)]
    longest = np.full(len(paths), -1)
    for match in reversed(matches):
        longest = np.where(match >= 0, match, longest)
    is_spare = np.ones(len(candidates) + 1, bool)
    is_spare[longest] = False
    is_spare[-1] = False  # for the files without a match
    claiming = [np.flatnonzero(longest >= 0)]
    claimed = [longest[claiming[0]]]
    for match in matches:
        claiming.append(np.flatnonzero(is_spare[match]))
        claimed.append(match[claiming[-1]])
    files = np.concatenate(claiming)
    spellings = np.concatenate(claimed)

    file_of_spelling = np.full(len(candidates), -1)
    file_of_spelling[spellings] = files
    file_of_sample = pc.index_in(samples.over_splits(_PATH).cast(TEXT), paths)
    is_shared = np.isin(spellings, spellings[file_of_spelling[spellings] != files])
    is_wanted = np.isin(files, file_of_sample.drop_null().to_numpy())
    for spelling in spellings[is_shared & is_wanted][:1]:
        rivals = paths.take(np.unique(files[spellings == spelling])[:_EXAMPLES]).to_pylist()
        raise InputError(
            f"{table_name}: the path {candidates[spelling].as_py()!r} may mean "
            f"{' or '.join(rivals)}. Give the paths more of their folders."
        )
    key_of_file = candidates.take(pa.array(longest, mask=longest < 0))
    key_of_spelling = key_of_file.take(pa.array(file_of_spelling, mask=file_of_spelling < 0))
    keys = pc.coalesce(key_of_spelling, candidates)
    return _PathKeys(
        of_samples=key_of_file.take(file_of_sample),
        of_table=keys.take(pc.index_in(listed_paths, candidates)),
    )


def _matches(paths: pa.Array, candidates: pa.Array) -> Iterator[pa.Array]:
    """For each path the place of a candidate in which it ends, or null. Long ends come first."""
    is_absolute = pc.match_substring_regex(candidates, r"^(/|\w+://)")
    relative = candidates.filter(pc.invert(is_absolute))
    depths = sorted(pc.unique(pc.count_substring(relative, "/")).to_pylist(), reverse=True)
    forms = [paths]
    if pc.match_substring(paths, "?").true_count:  # a URI's options
        forms.append(pc.replace_substring_regex(paths, r"^(\w+://[^?]*)\?.*", r"\1"))
    for form in forms:
        yield pc.index_in(form, candidates)
        for depth in depths:
            pattern = rf"/(?P<end>(?:[^/]*/){{{depth}}}[^/]*)$"
            yield pc.index_in(pc.struct_field(pc.extract_regex(form, pattern), "end"), candidates)


def _refuse_repeats(table_keys: pa.Array, rows: pa.Array, table_name: str) -> None:
    """Only keys that a sample has are looked at."""
    firsts = pc.index_in(table_keys, table_keys).to_numpy()
    counts = np.bincount(firsts)
    used = np.unique(rows.drop_null().to_numpy())
    repeated = used[counts[used] > 1]
    if not len(repeated):
        return

    def example(first: int) -> str:
        places = [str(row + 1) for row in np.flatnonzero(firsts == first).tolist()]
        key = table_keys[first].as_py().replace(_SEPARATOR, ", ")
        return f"{key!r} (rows {listed(places, _EXAMPLES)})"

    examples = "; ".join(map(example, repeated[:_EXAMPLES].tolist()))
    raise InputError(
        f"{table_name} repeats {len(repeated):,} of the keys, such as {examples}. Remove the "
        "repeats, add a column to `on`, or set `on_repeated` to first or last."
    )


def _missing_keys(
    samples: SampleTable, table: JoinedTable, rows: pa.Array, unit: str
) -> InputError:
    unmatched = pc.indices_nonzero(rows.is_null())[:_EXAMPLES]
    names = [samples.find(wanted, "on") for wanted in table.keys]
    sample_keys = [samples.over_splits(name).take(unmatched) for name in names]
    problem = (
        f"{table.name} has no row for {rows.null_count:,} of the {len(rows):,} {unit}, by "
        f"{', '.join(table.keys)}, such as {_examples(sample_keys)}."
    )
    if rows.null_count < len(rows):
        return InputError(f"{problem} Add them, or set `on_missing` to drop or keep.")
    table_keys = _examples([values[:_EXAMPLES] for values in table.keys.values()]) or "none"
    return InputError(f"{problem} Its keys are {table_keys}. Check `on`.")


def _examples(columns: list[pa.Array]) -> str:
    keys = zip(*(column.to_pylist() for column in columns), strict=True)
    return "; ".join(", ".join(map(repr, key)) for key in keys)
