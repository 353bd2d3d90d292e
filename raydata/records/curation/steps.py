"""The steps that make one view from another: fewer samples, more columns and other labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.order.hashing import checksum, digest
from raydata.core.store.array_columns import blocks_of, in_one_piece, is_cells
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import standardise
from raydata.records.batch_columns import row_hashes
from raydata.records.curation.config import JoinRule
from raydata.records.curation.joining import JoinedTable, match_rows
from raydata.records.curation.stored import (
    LABEL,
    StoredColumns,
    StoredView,
    pack_members,
    put_table,
)
from raydata.records.curation.table import DUPLICATE, SPLIT, SampleTable
from raydata.records.derived.config import Derive
from raydata.records.derived.derivation import Derivation
from raydata.records.filters import RowFilter
from raydata.records.roster import SAMPLE_ID

if TYPE_CHECKING:
    from raydata.records.curation.store import CuratedStore

S = TypeVar("S", bound="CuratedStore[Any, Any]")
#: The content whose classes new labels go on from, if that is not the store's own.
_Known = Mapping[str, Any] | None


class NewLabels(NamedTuple):
    """Labels as a table or a function gave them, for each sample of a view."""

    values: pa.Array
    #: The other samples keep the labels that they have.
    is_replaced: np.ndarray
    #: What errors call the table or the function.
    origin: str
    #: The classes that the user listed, if any.
    classes: Sequence[str] = ()


class NumberedLabels(NamedTuple):
    #: As a catalog holds them.
    values: pa.Array
    #: The store's content, with its new classes.
    content: dict[str, Any]


def in_order(conditions: Iterable[str]) -> list[str]:
    """The parts that `and` joins. Duplicates are looked for among what the others leave."""
    return sorted(RowFilter(conditions).parts(), key=needs_the_rest)


def needs_the_rest(condition: str) -> bool:
    return DUPLICATE in map(str.casefold, RowFilter([condition]).columns)


def _view_of(store: "CuratedStore[Any, Any]", samples: SampleTable) -> StoredView:
    """A copy that can be changed."""
    if "view" in store.content:
        view: StoredView = store.content["view"].copy()
        return view
    sizes = {split: len(rows) for split, rows in samples.rows.items()}
    return StoredView(ingested_id=store.manifest["content_id"], sizes=sizes, columns=[])


def _with_view(store: S, view: StoredView, content: Mapping[str, Any], splits: dict[str, int]) -> S:
    """Views that give the same batches have the same `content_id`, however they were stated."""
    columns = [stored["checksums"] for stored in view["columns"]]
    labels = view["labels"]["checksums"] if "labels" in view else None
    manifest = store.manifest.copy()
    manifest["content"] = {**content, "view": view}
    manifest["splits"] = splits
    manifest["content_id"] = digest(
        view["ingested_id"], view.get("members_checksum"), columns, labels
    )
    return type(store)(store.uri, manifest, store.config, store.shards)


def narrowed(store: S, samples: SampleTable, flags: Mapping[str, np.ndarray], cause: str) -> S:
    """With only the flagged rows of each split."""
    if all(of_split.all() for of_split in flags.values()):
        return store
    sizes = {split: int(of_split.sum()) for split, of_split in flags.items() if of_split.any()}
    if not sizes:
        count = sum(map(len, flags.values()))
        raise ConfigError(
            f"None of the {count:,} {store.unit} passes `{cause:.200}`. Loosen it, or compare it "
            "with the values in `samples()`."
        )
    members = []
    checksums = {}
    for split in sizes:
        rows = samples.rows[split]
        members.append(rows.sample_ids[flags[split]])
        in_catalog = flags[split]
        if rows.flags is not None:
            in_catalog = rows.flags.copy()
            in_catalog[rows.flags] = flags[split]
        checksums[split] = checksum(np.packbits(in_catalog))
    view = _view_of(store, samples)
    view["members"] = pack_members(members)
    view["members_checksum"] = digest(checksums)
    members.clear()
    catalogs = {split: store.content["catalogs"][split] for split in sizes}
    return _with_view(store, view, store.content | {"catalogs": catalogs}, sizes).recounted()


def filtered(store: S, condition: str) -> S:
    samples = SampleTable(store)
    return narrowed(store, samples, samples.passes(condition), condition)


def joined(
    store: S, table: JoinedTable, rule: JoinRule, findings: Findings, known: _Known = None
) -> S:
    samples = SampleTable(store)
    rows = match_rows(samples, table, rule, store.unit)
    if rows.null_count:
        fate = "were left out" if rule.on_missing == "drop" else "were kept"
        findings.show_guess(f"{table.name}: {rows.null_count:,} {store.unit} without a row {fate}")
    if rule.on_missing == "drop":
        has_row = rows.is_valid().to_numpy(zero_copy_only=False)
        store = narrowed(store, samples, samples.by_split(has_row), table.name)
        samples = SampleTable(store)
        rows = rows.drop_null()
    columns = {name: values.take(rows) for name, values in table.columns.items()}
    for name in [name for name in columns if name in samples.names]:
        is_replaced = _replaced_by(columns[name], rule)
        has_other_numbers = name == LABEL and (rule.classes or known)
        is_plain = not (is_cells(columns[name].type) or has_other_numbers)
        if is_plain and _is_unchanged(samples, name, columns[name], is_replaced):
            del columns[name]  # as in a table that was made from `samples()`
        elif not (is_replaced.all() or (name == LABEL and store.has_labels)):
            require_free(store, name)
            columns[name] = _over_old_values(samples, name, columns[name], is_replaced, table.name)
    if LABEL in columns and store.has_labels:
        values = columns.pop(LABEL)
        labels = NewLabels(values, _replaced_by(values, rule), table.name, rule.classes)
        store = _with_labels(store, labels, findings, known)
    elif rule.classes:
        findings.warn(f"`classes` has no effect, since {table.name} replaces no `label`")
    return _with_columns(store, columns)


def _replaced_by(values: pa.Array, rule: JoinRule) -> np.ndarray:
    """In a table of corrections, an empty cell corrects nothing."""
    if rule.on_missing != "keep":
        return np.ones(len(values), bool)
    return ~np.asarray(values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))


def _standard(values: pa.Array, name: str) -> pa.Array:
    return in_one_piece(standardise(pa.table({name: values}), name).column(0))


def _is_unchanged(
    samples: SampleTable, name: str, values: pa.Array, is_replaced: np.ndarray
) -> bool:
    old = _standard(samples.over_splits(name).filter(is_replaced), name)
    new = values.filter(is_replaced)
    if pa.types.is_floating(old.type) and pa.types.is_floating(new.type):
        old_numbers = old.to_numpy(zero_copy_only=False)
        return np.array_equal(old_numbers, new.to_numpy(zero_copy_only=False), equal_nan=True)
    return bool(old.equals(new)) or old.null_count == new.null_count == len(old)


def _over_old_values(
    samples: SampleTable, name: str, values: pa.Array, is_replaced: np.ndarray, table_name: str
) -> pa.Array:
    if name in samples.added_names:
        old = pa.concat_arrays([samples.added(split, name) for split in samples.splits])
    else:
        old = _standard(samples.over_splits(name), name)
    try:
        both = [pa.table({name: column}) for column in (old, values)]
        joint = pa.concat_tables(both, promote_options="permissive")[name]
    except pa.ArrowException as error:
        raise InputError(
            f"{table_name} replaces some values of {name!r} with those of another type. Give them "
            "the same type, or the column another name."
        ) from error
    return in_one_piece(joint).take(np.arange(len(old)) + is_replaced * len(old))


def derived(
    store: S, name: str, derive: Derive, run: Ingestion, known: _Known = None, fitted: Any = None
) -> S:
    from raydata.records.derived.column import derive_column  # only deriving needs Ray

    replaces_labels = name == LABEL and store.has_labels
    if not replaces_labels:
        require_free(store, name)
    by_split, derivation = derive_column(run, store, name, derive, fitted)
    values = pa.concat_arrays([by_split[split] for split in SampleTable(store).splits])
    if replaces_labels:
        labels = NewLabels(values, np.ones(len(values), bool), f"The function for {name!r}")
        return _with_labels(store, labels, run, known)
    return _with_columns(store, {name: values}, derivation)


def require_free(store: "CuratedStore[Any, Any]", name: str) -> None:
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{name!r:.60} is no name for a column. Give some text.")
    if name in {SAMPLE_ID, SPLIT, DUPLICATE, *store.fixed_names()}:
        raise ConfigError(
            f"The {store.unit} or their batches have `{name}` already, and it cannot be replaced. "
            f"Give the column another name; in a join, as in `columns: {{my_{name}: {name}}}`."
        )


def _stored(store: "CuratedStore[Any, Any]", columns: dict[str, pa.Array]) -> StoredColumns:
    """The columns have a row for each of the view's, so their checksums hold only with those."""
    table = pa.table({SAMPLE_ID: SampleTable(store).over_splits(SAMPLE_ID), **columns})
    members = store.content.get("view", {}).get("members_checksum")
    cells = [values for values in columns.values() if is_cells(values.type)]
    return StoredColumns(
        checksums={
            name: digest(members, str(values.type), checksum(row_hashes(values)))
            for name, values in columns.items()
        },
        values=put_table(store.shards, table),
        blocks=[block.file for values in cells for block in blocks_of(values)[0]],
    )


def _with_columns(
    store: S, columns: dict[str, pa.Array], derivation: Derivation | None = None
) -> S:
    if not columns:
        return store
    for name in columns:
        require_free(store, name)
    view = _view_of(store, SampleTable(store))
    earlier = view["columns"]
    view["columns"] = []
    for stored in earlier:
        checksums = stored["checksums"]
        if left := {name: checksums[name] for name in checksums if name not in columns}:
            view["columns"].append(stored | {"checksums": left})
    added = _stored(store, columns)
    if derivation:
        added["derivation"] = derivation
    view["columns"].append(added)
    return _with_view(store, view, store.content, store.splits)


def _with_labels(store: S, labels: NewLabels, findings: Findings, known: _Known) -> S:
    if is_cells(labels.values.type):
        raise InputError(
            f"{labels.origin} gives arrays for `label`, or a value for each of several clips. "
            "Give the column another name."
        )
    labels = labels._replace(values=_standard(labels.values, LABEL))
    numbered = store.number_labels(labels, findings, known)
    view = _view_of(store, SampleTable(store))
    view["labels"] = _stored(store, {LABEL: numbered.values})
    view["labels"]["checksums"]["classes"] = digest(numbered.content["classes"])
    return _with_view(store, view, numbered.content, store.splits)
