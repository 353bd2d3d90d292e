"""With `leave_one_out`: no event that an earlier version trained on is held out later.

That would happen to a history that loses its newest events, or whose order changes. Such a
history stays in `train` alone until it has two newer ones.

An event is known by its user, its item and its time, and by how many equal ones come before it.
Only a user's newest trained events matter, since anything older cannot be a fair target either.
Without times, all are the newest.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged, order_by, ranges, starts_of_runs
from raydata.core.errors import InputError, StoreError
from raydata.core.order.hashing import below, mix
from raydata.core.store.chunks import Chunk, ChunkReader, Written
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import (
    Spill,
    SpillSpan,
    SpillWriter,
    bin_count,
    gather_arrays,
    spans_by_bin,
)
from raydata.formats.columns import array_of, hash_ids
from raydata.kinds.sequences.changes import run_jobs
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import LEFT_OUT, IdMap, SequenceContent, stored_ids
from raydata.kinds.sequences.memory import EarlierHistories, time_field_of

_CHUNKS_IN_A_TASK = 16
_BIN_BYTES = 16 << 20
_TARGETS = LEFT_OUT["train"]


class _Role(enum.IntEnum):
    TRAINED_BEFORE = 0
    TARGET_BEFORE = 1
    TRAINED_NOW = 2
    TARGET_NOW = 3


class Guarded(NamedTuple):
    """The members of `SequenceMemory` of the same names."""

    retired: Shard | None = None
    train_only: Shard | None = None


class _EventLayout(TypedDict):
    """Where a version has its events."""

    is_now: bool
    item_field: str
    time_field: str | None
    width: int
    id_map: IdMap | None
    schema: str
    train_only: Shard | None


class _Job(NamedTuple):
    layout: _EventLayout
    #: With their places in `train`.
    chunks: list[tuple[int, Chunk]]


class _Verdict(TypedDict):
    retired: Shard
    train_only: Shard


def guard_targets(
    config: SequencesConfig,
    content: SequenceContent,
    earlier: EarlierHistories | None,
    only_grew: bool,
    run: Ingestion,
) -> Guarded:
    """Take out of `val` and `test`, in `content`, the histories whose targets were trained on.

    `only_grew` says that the histories have all of their earlier events, in the same order.
    """
    if earlier is None or not config.split == earlier.config.split == "leave_one_out":
        return Guarded()
    now = _layout(config, content, is_now=True, train_only=None)
    guarded = Guarded(earlier.memory["retired"], earlier.memory["train_only"])
    before = _layout(earlier.config, earlier.content, is_now=False, train_only=guarded.train_only)
    if (now["time_field"] is None) != (before["time_field"] is None):  # the user's choice of order
        return Guarded()
    if only_grew and guarded == Guarded():
        return guarded
    train = content["splits"]["train"]
    earlier_chunks = earlier.content["splits"]["train"]["chunks"]
    if train["chunks"] != earlier_chunks:
        jobs = list(_jobs(before, earlier_chunks, now, train["chunks"], run.shards))
        guarded = _judge_all(jobs, guarded.retired, run)
    if guarded.train_only:
        scored = _without(train, guarded.train_only, run)
        if not scored["chunks"]:
            raise InputError(
                f"In every history of {config.data_folder}, the last two events include one that "
                "an earlier version of this store trained on, or an older one. Restore the newer "
                "events, or ingest with `--fresh`."
            )
        content["splits"] |= {"val": scored, "test": scored}
    return guarded


def _layout(
    config: SequencesConfig, content: SequenceContent, is_now: bool, train_only: Shard | None
) -> _EventLayout:
    return _EventLayout(
        is_now=is_now,
        item_field=content["item_field"],
        time_field=time_field_of(config, content),
        width=content["width"],
        id_map=content["id_maps"].get(content["item_field"]),
        schema=content["splits"]["train"]["schema"],
        train_only=train_only,
    )


def _jobs(
    before: _EventLayout,
    earlier_chunks: list[Chunk],
    now: _EventLayout,
    chunks: list[Chunk],
    shards: Shards,
) -> Iterator[_Job]:
    """A chunk that both versions have, and all of whose targets were fair, needs no look."""
    train_only = before["train_only"]
    doubtful = set(shards.arrays(train_only)["chunk"].tolist()) if train_only else set()
    fair = {repr(chunk) for number, chunk in enumerate(earlier_chunks) if number not in doubtful}
    same = fair & set(map(repr, chunks))
    for layout, in_version in ((before, earlier_chunks), (now, chunks)):
        todo = [pair for pair in enumerate(in_version) if repr(pair[1]) not in same]
        for start in range(0, len(todo), _CHUNKS_IN_A_TASK):
            yield _Job(layout, todo[start : start + _CHUNKS_IN_A_TASK])


def _judge_all(jobs: list[_Job], retired: Shard | None, run: Ingestion) -> Guarded:
    size = sum(chunk["file"]["bytes"] for job in jobs for _, chunk in job.chunks)
    bins = bin_count(size, _BIN_BYTES)
    try:
        spilled = run_jobs(run, "hash events", _spill_events, [bins], jobs)
    except StoreError as error:
        raise StoreError(
            "The last version cannot be read, so it is not known which events were trained on. "
            f"Ingest that version's data once more to restore it, or use `--fresh`. ({error})"
        ) from error
    if retired:
        spilled += run_jobs(run, "hash retired events", _spill_retired, [bins], [retired])
    spans = spans_by_bin([spill for spills in spilled for spill in spills])
    verdicts = run_jobs(run, "check targets", _judge, [], spans)
    return Guarded(
        retired=_joined(run.shards, [verdict["retired"] for verdict in verdicts]),
        train_only=_joined(run.shards, [verdict["train_only"] for verdict in verdicts]),
    )


def _joined(shards: Shards, files: list[Shard]) -> Shard | None:
    parts = [shards.arrays(file) for file in files]
    if not any(len(array) for part in parts for array in part.values()):
        return None
    return shards.put_arrays(
        **{name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    )


def _spill_events(bins: int, shards: Shards, job: _Job) -> list[Spill]:
    layout = job.layout
    item_hashes = None
    if id_map := layout["id_map"]:
        entries = array_of(shards.table(id_map["file"]), "value")
        item_hashes = np.append(np.zeros(id_map["first_id"], np.uint64), hash_ids(entries))
    unfair = shards.arrays(layout["train_only"]) if layout["train_only"] else None
    writer = SpillWriter(shards, bins)
    for number, chunk in job.chunks:
        (rows,) = ChunkReader(shards, Written(chunks=[chunk], schema=layout["schema"])).tables()
        events = _events_of(rows, layout, item_hashes)
        events["chunk"] = np.full(len(events["row"]), number, np.int32)
        table = pa.table(events)
        if unfair:
            is_unfair = np.isin(events["row"], unfair["row"][unfair["chunk"] == number])
            table = table.filter(~(is_unfair & (events["role"] == _Role.TARGET_BEFORE)))
        writer.add(table, below(mix(table["user"].to_numpy()), bins))
    return writer.finish()


def _events_of(
    rows: pa.Table, layout: _EventLayout, item_hashes: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Each history's targets, and the newest of its other events."""
    width = layout["width"]
    items = Ragged.from_arrow(rows[layout["item_field"]])
    lengths = items.lengths // width
    stops = items.offsets[1:] // width
    owners = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    times = np.zeros(len(owners))
    if layout["time_field"]:
        times = Ragged.from_arrow(rows[layout["time_field"]]).values[::width].astype(np.float64)
    places = np.flatnonzero(times >= times[stops - _TARGETS - 1].repeat(lengths))
    owners = owners[places]
    times = times[places]
    tokens = items.values.reshape(-1, width)[places]
    if item_hashes is not None:
        tokens = item_hashes[tokens]
    users = hash_ids(stored_ids(rows))[owners]
    keys = mix(users, times.view(np.uint64), *tokens.T)
    is_target = places >= stops[owners] - _TARGETS
    first_role = _Role.TRAINED_NOW if layout["is_now"] else _Role.TRAINED_BEFORE
    return {
        "user": users,
        "time": times,
        "key": mix(keys, _equal_ones_before(mix(keys, owners))),
        "role": is_target.astype(np.int8) + np.int8(first_role),
        "row": owners,
    }


def _equal_ones_before(keys: np.ndarray) -> np.ndarray:
    order = order_by(keys)
    lengths = np.diff(np.flatnonzero(starts_of_runs(keys[order])), append=len(keys))
    counts = np.empty(len(keys), np.int64)
    counts[order] = ranges(np.zeros_like(lengths), lengths)
    return counts


def _spill_retired(bins: int, shards: Shards, retired: Shard) -> list[Spill]:
    events = shards.arrays(retired)
    count = len(events["user"])
    events["role"] = np.full(count, _Role.TRAINED_BEFORE, np.int8)
    events["row"] = events["chunk"] = np.zeros(count, np.int32)
    writer = SpillWriter(shards, bins)
    writer.add(pa.table(events), below(mix(events["user"]), bins))
    return writer.finish()


def _judge(shards: Shards, spans: list[SpillSpan]) -> _Verdict:
    events = gather_arrays(shards, spans)
    times = events["time"]
    _, users = np.unique(events["user"], return_inverse=True)
    _, keys = np.unique(events["key"], return_inverse=True)

    def newest(role: _Role) -> np.ndarray:
        """For each event, the time of its user's newest event of this role."""
        latest = np.full(users.max() + 1, -np.inf)
        has_role = events["role"] == role
        np.maximum.at(latest, users[has_role], times[has_role])
        return np.asarray(latest[users])

    def also_is(role: _Role) -> np.ndarray:
        marks = np.zeros(keys.max() + 1, bool)
        marks[keys[events["role"] == role]] = True
        return np.asarray(marks[keys])

    trained_until = newest(_Role.TRAINED_BEFORE)
    is_spent = (times < trained_until) | also_is(_Role.TRAINED_BEFORE)
    # A user with several histories may have had the same item as a target and in training.
    is_unfair = is_spent & (events["role"] == _Role.TARGET_NOW) & ~also_is(_Role.TARGET_BEFORE)
    is_retired = (events["role"] == _Role.TRAINED_BEFORE) & ~also_is(_Role.TRAINED_NOW)
    is_retired &= times >= np.maximum(trained_until, newest(_Role.TRAINED_NOW))
    retired = {name: events[name][is_retired] for name in ("user", "time", "key")}
    unfair = {name: events[name][is_unfair] for name in ("chunk", "row")}
    return _Verdict(retired=shards.put_arrays(**retired), train_only=shards.put_arrays(**unfair))


def _without(train: Written, train_only: Shard, run: Ingestion) -> Written:
    places = run.shards.arrays(train_only)
    numbers = np.unique(places["chunk"]).tolist()
    jobs = [
        (
            Written(chunks=[train["chunks"][number]], schema=train["schema"]),
            np.unique(places["row"][places["chunk"] == number]).tolist(),
        )
        for number in numbers
    ]
    smaller = dict(zip(numbers, run_jobs(run, "hold back", _drop_rows, [], jobs), strict=True))
    chunks = [smaller.get(number, chunk) for number, chunk in enumerate(train["chunks"])]
    return Written(chunks=[chunk for chunk in chunks if chunk["rows"]], schema=train["schema"])


def _drop_rows(shards: Shards, job: tuple[Written, list[int]]) -> Chunk:
    written, dropped = job
    (rows,) = ChunkReader(shards, written).tables()
    rest = rows.take(np.delete(np.arange(len(rows)), dropped))
    return Chunk(file=shards.put_table(rest), rows=len(rest))
