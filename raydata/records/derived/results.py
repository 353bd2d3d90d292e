"""What earlier runs of `derive` have left for one column, function and set of options."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import RunError
from raydata.core.loader.array_reader import ArrayReader
from raydata.core.order.hashing import digest
from raydata.core.store.array_columns import (
    BLOCK_BYTES,
    ArrayWriter,
    blocks_of,
    in_one_piece,
    is_cells,
    summaries_of,
)
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, shards_in
from raydata.records.batch_columns import row_hashes
from raydata.records.derived.file_states import FileChecker
from raydata.records.derived.tasks import DerivedPiece, write_piece

#: Pieces below this size are merged once there are so many. A loader maps each of their files.
_SMALL_BYTES = BLOCK_BYTES // 8
_MAX_SMALL_PIECES = 32
#: A function reads its weights first. After them it may read a file for each of a million samples.
_FIRST_FILES = 256


class _AllResults(NamedTuple):
    #: In order. Of results with equal keys, the first counts.
    keys: np.ndarray
    #: Where each one's value is in `values`.
    places: np.ndarray
    values: pa.Array


class DerivedResults:
    def __init__(self, run: Ingestion, name: str, shaping: str) -> None:
        self._run = run
        self._name = name
        self.folder = f"derive/{digest(name, shaping)}"
        run.keep_receipts(self.folder, user=name)
        self._checker = FileChecker()
        self._changed_by_table: dict[str, list[str]] = {}
        #: The files whose change has put earlier results out of use.
        self.changed_files: set[str] = set()
        #: By a table of results, which rows still hold, unless all do.
        self._current_rows: dict[str, np.ndarray] = {}
        self._pieces: dict[str, DerivedPiece] = {}
        for receipt, piece in run.receipts(self.folder, version=1).items():
            if not any(map(self._has_changed, piece["files"])):
                self._check_rows(piece)
                self._pieces[receipt] = piece
                run.reuse(receipt)
        self._all: _AllResults | None = None
        #: The kind of values so far, in words.
        self._form: str | None = None
        for piece in self._pieces.values():
            self._form = self._form or _form_of(self._table(piece)["value"])

    def _table(self, piece: DerivedPiece) -> pa.Table:
        table = self._run.shards.table(piece["results"])
        rows = self._current_rows.get(piece["results"]["shard"])
        return table if rows is None else table.filter(rows)

    def _has_changed(self, files: Shard) -> bool:
        if files["shard"] not in self._changed_by_table:
            changed = self._checker.changed(self._run.shards.table(files)["file"].to_pylist())
            self._changed_by_table[files["shard"]] = changed
            self.changed_files.update(changed)
        return bool(self._changed_by_table[files["shard"]])

    def _check_rows(self, piece: DerivedPiece) -> None:
        files = self._table(piece)["files"]
        if not len(pc.list_flatten(files)):
            return
        changed = list(map(self._checker.changed, files.to_pylist()))
        if any(changed):
            self.changed_files.update(*changed)
            rows = np.array([not paths for paths in changed])
            self._current_rows[piece["results"]["shard"]] = rows

    def add(self, receipt: str, piece: DerivedPiece, function_name: str) -> None:
        self._current_rows.pop(piece["results"]["shard"], None)
        form = _form_of(self._table(piece)["value"])
        self._form = self._form or form
        if form not in (None, self._form):
            self._run.forget(receipt)
            raise RunError(
                f"{function_name} cannot make the column {self._name!r}: it returned {self._form} "
                f"for some samples, and {form} for others. Give all of them one type."
            )
        self._pieces[receipt] = piece
        self._all = None

    def _joined(self, pieces: Sequence[DerivedPiece]) -> pa.Table:
        tables = [self._table(piece) for piece in pieces]
        # A run that was killed may have left pieces that `add` would have refused.
        forms = {_form_of(table["value"]) for table in tables} - {None}
        if len(forms) > 1:
            raise RunError(
                f"The function of {self._name!r} returned {' and '.join(sorted(map(str, forms)))}. "
                "Give all of its values one type."
            )
        return pa.concat_tables(tables, promote_options="permissive")

    def _read_all(self) -> _AllResults:
        if self._all is None:
            table = self._joined(list(self._pieces.values()))
            keys = table["key"].to_numpy()
            values = in_one_piece(table["value"])
            # Copies of a video may have been computed side by side. Every run takes the same one.
            order = np.lexsort((row_hashes(values), keys))
            self._all = _AllResults(keys=keys[order], places=order, values=values)
        return self._all

    def find(self, keys_for: Callable[[Sequence[str]], np.ndarray], rows: int) -> np.ndarray:
        """The place of each row's result, or -1. `keys_for` takes the keys that were read."""
        places = np.full(rows, -1)
        if not self._pieces or not len(self._read_all().keys):
            return places
        results = self._read_all()
        for reads in sorted({tuple(piece["reads"]) for piece in self._pieces.values()}):
            keys = keys_for(reads)
            nearest = results.keys.searchsorted(keys).clip(max=len(results.keys) - 1)
            is_new = (results.keys[nearest] == keys) & (places < 0)
            places[is_new] = results.places[nearest[is_new]]
        return places

    def values(self, places: np.ndarray) -> pa.Array:
        """With a null for -1."""
        return self._read_all().values.take(pa.array(places, mask=places < 0))

    def keys_read(self) -> list[str]:
        return sorted({key for piece in self._pieces.values() for key in piece["reads"]})

    def first_files(self) -> dict[str, str]:
        """The checksum of each, by its path, of the files that count for all rows of a piece."""
        tables = {
            table["shard"]: table for piece in self._pieces.values() for table in piece["files"]
        }
        checksums: dict[str, str] = {}
        for table in tables.values():
            states = self._run.shards.table(table)["file"][: _FIRST_FILES - len(checksums)]
            checksums |= {state["path"]: state["checksum"] for state in states.to_pylist()}
            if len(checksums) == _FIRST_FILES:
                break
        return checksums

    def merge_small_pieces(self) -> None:
        """Their shards stay until `--prune`, since earlier views may read them."""
        sizes = {name: sum(shards_in(piece).values()) for name, piece in self._pieces.items()}
        small = sorted(name for name, size in sizes.items() if size < _SMALL_BYTES)
        if len(small) <= _MAX_SMALL_PIECES:
            return
        groups: dict[str, list[str]] = {}
        filled: dict[str, int] = {}
        for name in small:
            inputs = digest(self._pieces[name]["reads"])
            groups.setdefault(inputs, []).append(name)
            filled[inputs] = filled.get(inputs, 0) + sizes[name]
            if filled[inputs] >= BLOCK_BYTES - _SMALL_BYTES:
                del filled[inputs]
                self._merge(groups.pop(inputs))
        for names in groups.values():
            self._merge(names)

    def _merge(self, receipts: list[str]) -> None:
        shards = self._run.shards
        pieces = [self._pieces.pop(receipt) for receipt in receipts]
        table = self._joined(pieces)
        values = in_one_piece(table["value"])
        if is_cells(values.type):
            reader = ArrayReader(shards, values)
            writer = ArrayWriter(shards)
            for row in range(len(values)):
                writer.add(reader.of_row(row))
            values = writer.finish(summaries_of(values))
        table = pa.table({"key": table["key"], "value": values, "files": table["files"]})
        files = {shard["shard"]: shard for piece in pieces for shard in piece["files"]}
        reads = pieces[0]["reads"]
        merged, piece = write_piece(
            shards, self.folder, reads, list(files.values()), table.combine_chunks()
        )
        self._pieces[merged] = piece
        self._all = None
        for receipt in set(receipts) - {merged}:
            self._run.forget(receipt)


def _form_of(values: pa.ChunkedArray) -> str | None:
    """What all values of a column must share, in words. None if there is no value."""
    if values.null_count == len(values):
        return None
    if is_cells(values.type):
        dtypes = " and ".join(sorted({block.dtype for block in blocks_of(values)[0]}))
        return f"{'arrays' if summaries_of(values) is None else 'single values'} of {dtypes}"
    if pa.types.is_large_string(values.type):
        return "text"
    return "flags" if pa.types.is_boolean(values.type) else "numbers"
