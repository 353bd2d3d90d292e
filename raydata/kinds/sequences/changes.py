"""How the rows of two versions differ: which users or items came, went, changed or moved.

Each row is boiled down to a few hashes, and those meet in a shuffle by the row's id.
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from raydata.core.arrays import order_by, starts_of_runs
from raydata.core.errors import ConfigError, StoreError
from raydata.core.order.hashing import below, mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.chunks import ChunkReader, Written
from raydata.core.store.ingestion import Ingestion, Runner, Task
from raydata.core.store.shards import Shards
from raydata.core.store.shuffle import (
    Spill,
    SpillSpan,
    SpillWriter,
    bin_count,
    gather_arrays,
    spans_by_bin,
)
from raydata.core.store.versions import Changes
from raydata.formats.columns import array_of, hash_ids, hash_values
from raydata.kinds.sequences.config import FieldsConfig
from raydata.kinds.sequences.content import HELD_OUT, stored_ids

T = TypeVar("T")

_CHUNKS_IN_A_TASK = 16
_BIN_ROWS = 1 << 21
#: The code of a history that is in all splits, as with `leave_one_out`.
_IN_ALL = len(SPLITS)


class VersionRows(NamedTuple):
    """The stored rows of a version."""

    splits: Mapping[str, Written]
    #: `leave_one_out`, or `events` if a user's later history repeats the earlier ones.
    shared: str | None = None


class _Chunks(NamedTuple):
    is_now: bool
    code: int
    written: Written


def run_jobs(
    run: Ingestion,
    stage: str,
    work: Callable[..., T],
    key: Sequence[object],
    jobs: Iterable[object],
) -> list[T]:
    """`work(*key, shards, job)` for each job. A few take less time than starting a worker."""
    tasks = [Task(key=[key, job], input=job) for job in jobs]
    runner: Runner = "tasks" if len(tasks) > 2 * len(SPLITS) else "here"
    return run.map(stage, functools.partial(work, *key), tasks, version=1, runner=runner)


def count_changes(
    unit: str, before: VersionRows, now: VersionRows, is_resplit: bool, run: Ingestion
) -> Changes | None:
    """`is_resplit` says that a split option was changed. None if `before` cannot be read."""
    if before == now:
        return Changes(unit=unit)
    repeats = "events" in (before.shared, now.shared)
    old = _coded_chunks(before, is_now=False)
    new = _coded_chunks(now, is_now=True)
    same = set() if repeats else _names(old) & _names(new)
    jobs = [job for chunks in [*old, *new] for job in _jobs(chunks, same)]
    rows = sum(chunk["rows"] for job in jobs for chunk in job.written["chunks"])
    try:
        spilled = run_jobs(run, "hash rows", _hash_rows, [bin_count(rows, _BIN_ROWS)], jobs)
    except StoreError as error:
        run.warn(f"the changes are not counted, as the last version cannot be read: {error}")
        return None
    spans = spans_by_bin([spill for spills in spilled for spill in spills])
    totals = Counter[str]()
    for counts in run_jobs(run, "compare rows", _compare, [repeats, is_resplit], spans):
        totals.update(counts)
    return Changes(unit=unit, **totals)


def _coded_chunks(rows: VersionRows, is_now: bool) -> list[_Chunks]:
    if rows.shared == "leave_one_out":
        return [_Chunks(is_now, _IN_ALL, rows.splits["train"])]
    return [_Chunks(is_now, SPLITS.index(name), written) for name, written in rows.splits.items()]


def _names(parts: list[_Chunks]) -> set[str]:
    return {json.dumps([part.code, chunk]) for part in parts for chunk in part.written["chunks"]}


def _jobs(part: _Chunks, same: set[str]) -> Iterable[_Chunks]:
    written = part.written
    chunks = [chunk for chunk in written["chunks"] if json.dumps([part.code, chunk]) not in same]
    for start in range(0, len(chunks), _CHUNKS_IN_A_TASK):
        some = Written(chunks=chunks[start : start + _CHUNKS_IN_A_TASK], schema=written["schema"])
        yield part._replace(written=some)


def _hash_rows(bins: int, shards: Shards, job: _Chunks) -> list[Spill]:
    writer = SpillWriter(shards, bins)
    for rows in ChunkReader(shards, job.written).tables():
        ids = hash_ids(stored_ids(rows))
        # A sum, so that the names and the order of the fields do not count.
        values = np.zeros(len(rows), np.uint64)
        for field in rows.schema:
            if pa.types.is_large_list(field.type) and field.name != HELD_OUT:
                values += hash_values(array_of(rows, field.name))
        columns = {
            "id": ids,
            "values": values,
            "code": np.full(len(rows), job.code, np.int8),
            "is_now": np.full(len(rows), job.is_now, np.int8),
        }
        writer.add(pa.table(columns), below(mix(ids), bins))
    return writer.finish()


def _compare(
    repeats: bool, is_resplit: bool, shards: Shards, spans: list[SpillSpan]
) -> dict[str, int]:
    rows = gather_arrays(shards, spans)
    order = order_by(rows["id"], rows["is_now"], rows["code"])
    rows = {name: column[order] for name, column in rows.items()}
    owners = np.cumsum(starts_of_runs(rows["id"])) - 1
    #: Each of these is `[id, version]`.
    cells = (owners, rows["is_now"])
    counts = np.zeros((owners[-1] + 1, 2), np.int64)
    splits = np.zeros_like(counts)
    values = np.zeros(counts.shape, np.uint64)
    np.add.at(counts, cells, 1)
    np.bitwise_or.at(splits, cells, 1 << rows["code"].astype(np.int64))
    np.add.at(values, cells, rows["values"])
    is_in_both = counts.all(axis=1)
    is_changed = values[:, 0] != values[:, 1]
    is_moved = splits[:, 0] != splits[:, 1]
    if repeats:  # a user's last row has all of the events, and the others show where they are cut
        counts = counts.clip(max=1)
        is_cut_otherwise = is_changed
        values[cells] = rows["values"]
        is_changed = values[:, 0] != values[:, 1]
        is_moved = (is_moved | (is_cut_otherwise & ~is_changed)) & is_resplit
    growth = counts[:, 1] - counts[:, 0]
    return {
        "added": int(growth.clip(min=0).sum()),
        "removed": int(-growth.clip(max=0).sum()),
        "changed": int((is_in_both & is_changed & (growth == 0)).sum()),
        "moved": int((is_in_both & is_moved & (growth == 0)).sum()),
    }


def require_same_splits(config: FieldsConfig, changes: Changes, may_be_folded: bool) -> None:
    """For a split by a hash of the ids, whose options have stayed the same."""
    if changes.moved:
        cause = (
            f"{changes.moved:,} {changes.unit} would move to another split, as their ids have "
            "another type than before, or a file or column no longer names their split"
        )
    elif may_be_folded and changes.added and changes.removed:
        cause = "`fold_case` has changed, and the splits go by how the ids are spelled"
    else:
        return
    raise ConfigError(
        f"{config.data_folder}: this store's splits cannot stay: {cause}. Undo that, or ingest "
        "with `--fresh` to split anew."
    )
