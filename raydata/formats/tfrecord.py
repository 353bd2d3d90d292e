"""TFRecord files of `Example` or `SequenceExample`, as Arrow tables of lists."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.formats import tfrecord_kernels as kernels
from raydata.formats.streams import read_blocks

MAX_RECORD_BYTES = 256 << 20
MAX_FEATURES = 10_000
_MAX_CELLS = 1 << 20  # rows times features in one table
_KIND_NAMES = {kernels.BYTES: "bytes", kernels.FLOATS: "floats", kernels.INTEGERS: "integers"}
_AGAIN = "Copy or write the file again."
_PROBLEMS = {
    kernels.BAD_LENGTH: f"bad checksum in a record's header, or not a TFRecord file. {_AGAIN}",
    kernels.BAD_DATA: f"bad checksum in a record. {_AGAIN}",
    kernels.TOO_LONG: f"a record of more than {MAX_RECORD_BYTES >> 20} MiB. Write smaller ones.",
    kernels.MALFORMED: "the record is not an Example or a SequenceExample. Convert it to one.",
}


class TFRecordReader:
    """The records that begin in bytes [start, stop) of a file's uncompressed content.

    A feature is a list; one that is absent or of no kind is null. A feature list is a list of
    lists. Values are int64, float32 or binary, or of null type where there are none.
    """

    def __init__(
        self,
        uri: str,
        compression: str | None,
        start: int = 0,
        stop: int | None = None,
        wanted: Callable[[str], bool] = lambda name: True,
    ) -> None:
        self._uri = uri
        self._compression = compression
        self._wanted = wanted
        self._start = start
        self._stop = 2**62 if stop is None else stop
        self._features: list[tuple[str, int]] = []
        self._base = start  # the offset of the data in hand
        #: Where the first record begins and the last one ends. Ranges of a file must join up.
        self.first: int | None = 0 if start == 0 else None
        self.end: int | None = None

    def __iter__(self) -> Iterator[pa.Table]:
        pending = bytearray()
        needed = 0
        for block in read_blocks(self._uri, self._compression, self._start):
            pending += block
            if len(pending) < needed:
                continue
            data = np.frombuffer(pending, np.uint8)
            at = 0
            if self.first is None:
                at = kernels.find_header(data, 0)
                self.first = self._base + at if at >= 0 else None
                at = at if at >= 0 else max(len(data) - kernels.HEADER_BYTES, 0)
            while self.first is not None:
                spans = np.empty((min(len(data) // 16 + 1, 1 << 16), 2), np.int64)
                stop = self._stop - self._base
                count, at, status = kernels.frame(data, at, stop, MAX_RECORD_BYTES, spans)
                yield from self._tables(data, spans[:count])
                if status != kernels.OK:
                    raise self._error(at, _PROBLEMS[status])
                if count < len(spans):
                    break
            pending = pending[at:]
            self._base = self._base + at
            if self.first is not None and self._base >= self._stop:
                self.end = self._base
                return
            whole_header = self.first is not None and len(pending) >= kernels.HEADER_BYTES
            needed = int.from_bytes(pending[:4], "little") if whole_header else 0
        if self.first is not None and pending:
            raise self._error(0, f"the file is truncated, in the middle of a record. {_AGAIN}")
        if self.first is not None or pending:  # else the range starts past the end of the file
            # If no record begins here, the range before must have reached the end of the file.
            self.end = self._base + len(pending)
            self.first = self.end if self.first is None else self.first

    def _error(self, at: int, problem: str) -> InputError:
        unpacked = " of its uncompressed content" if self._compression else ""
        return InputError(f"{self._uri}, offset {self._base + at}{unpacked}: {problem}")

    def _record_error(self, span: np.ndarray, problem: str) -> InputError:
        return self._error(int(span[0]) - kernels.HEADER_BYTES, problem)

    def _tables(self, data: np.ndarray, spans: np.ndarray) -> Iterator[pa.Table]:
        while len(spans):
            places = self._locate(data, spans)
            some = spans[: places.shape[1]]
            spans = spans[places.shape[1] :]
            columns = {
                name: (self._feature_list if is_list else self._feature)(name, data, entries, some)
                for (name, is_list), entries in zip(self._features, places, strict=True)
                if self._wanted(name)
            }
            # Sorted, since the order of a protobuf map means nothing.
            table = pa.table({"": pa.nulls(len(some)), **dict(sorted(columns.items()))})
            yield table if "" in columns else table.drop_columns("")

    def _locate(self, data: np.ndarray, spans: np.ndarray) -> np.ndarray:
        """`[feature, row, 2]` for as many of the first rows as fit in one table."""
        row = 0
        places = np.zeros((0, len(spans), 2), np.int64)
        while True:
            known = len(self._features)
            if known > len(places):
                rows = min(places.shape[1], max(_MAX_CELLS // known, row + 1))
                larger = np.zeros((2 * known if len(places) else known, rows, 2), np.int64)
                larger[: len(places)] = places[:, :rows]
                places = larger
            status, row, start, end, is_list = kernels.locate(
                data, spans[: places.shape[1]], row, self._name_table(), places
            )
            if status == kernels.OK:
                return places[:known]
            name = data[start:end].tobytes().decode(errors="replace")
            # Other messages with maps in them parse this far, and give names that are not text.
            if status != kernels.NEW_NAME or "\ufffd" in name or min(name, default=" ") < " ":
                raise self._record_error(spans[row], _PROBLEMS[kernels.MALFORMED])
            if (name, 1 - is_list) in self._features:
                problem = f"{name!r} is both a feature and a feature list. Rename one."
                raise self._record_error(spans[row], problem)
            if known == MAX_FEATURES:
                problem = f"more than {MAX_FEATURES:,} feature names. Keep data out of names."
                raise self._record_error(spans[row], problem)
            self._features.append((name, is_list))

    def _name_table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        names = [name.encode() for name, _ in self._features]
        return (
            np.frombuffer(bytearray().join(names), np.uint8),
            np.cumsum([0, *map(len, names)], dtype=np.int64),
            np.array([is_list for _, is_list in self._features], np.int64),
        )

    def _feature(
        self,
        name: str,
        data: np.ndarray,
        spans: np.ndarray,
        records: np.ndarray,
        in_entries: bool = True,
    ) -> pa.Array:
        # Only the pages that get written cost memory.
        room = int((spans[:, 1] - spans[:, 0]).sum()) + 1
        out: Any = tuple(np.empty(room, t) for t in (np.int64, np.uint32, np.uint8, np.int64))
        out[3][0] = 0
        offsets = np.zeros(len(spans) + 1, np.int64)
        present = np.zeros(len(spans), np.bool_)
        status, row, kind = kernels.read_features(data, spans, in_entries, out, offsets, present)
        if status != kernels.OK:
            record = records[np.searchsorted(records[:, 0], spans[row, 0], "right") - 1]
            raise self._record_error(
                record,
                _PROBLEMS.get(status)
                or f"{name!r} holds {_KIND_NAMES[kind]} in earlier records, and another kind here. "
                "Write it in one way, or leave it out.",
            )
        count = int(offsets[-1])
        if kind == kernels.BYTES:
            buffers = [None, pa.py_buffer(out[3][: count + 1]), pa.py_buffer(out[2])]
            values = pa.Array.from_buffers(pa.large_binary(), count, buffers)
        elif kind == kernels.NO_KIND:
            values = pa.nulls(0)
        else:
            numbers = out[0] if kind == kernels.INTEGERS else out[1].view(np.float32)
            values = pa.array(numbers[:count])
        return _lists(offsets, values, present)

    def _feature_list(
        self, name: str, data: np.ndarray, entries: np.ndarray, records: np.ndarray
    ) -> pa.Array:
        steps = np.empty((int((entries[:, 1] - entries[:, 0]).sum()) // 2 + 1, 2), np.int64)
        offsets = np.zeros(len(entries) + 1, np.int64)
        if (row := kernels.split_steps(data, entries, steps, offsets)) >= 0:
            raise self._record_error(records[row], _PROBLEMS[kernels.MALFORMED])
        values = self._feature(name, data, steps[: offsets[-1]], records, in_entries=False)
        return _lists(offsets, values, entries[:, 1] > 0)


def read_names(uri: str, compression: str | None) -> list[str]:
    """The features of the first records. None is parsed, so none can be at fault."""
    names: list[str] = []

    def never(name: str) -> bool:
        names.append(name)
        return False

    next(iter(TFRecordReader(uri, compression, wanted=never)), None)
    return sorted(names)


def _lists(offsets: np.ndarray, values: pa.Array, present: np.ndarray) -> pa.Array:
    mask = None if present.all() else pa.array(~present)
    return pa.LargeListArray.from_arrays(offsets, values, mask=mask)
