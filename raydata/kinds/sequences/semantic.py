"""Semantic ids for stored items: embed, fit, quantise, number the collisions, and join.

Digits come from residual k-means: each level's codebook is fitted to what the levels before it
left over. Each stage takes a chunk of items or a bin of a shuffle at a time, and the codebooks are
fitted to a sample. An item's *prefix* is its digits but the last, as one number.
"""

import functools
import warnings
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged, order_by
from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.order.hashing import below, mix, unit
from raydata.core.store.chunks import ChunkReader, ChunkWriter, Written, count_rows, join_splits
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.receipts import restore_id_copies
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import (
    Spill,
    SpillSpan,
    SpillWriter,
    bin_count,
    gather,
    gather_arrays,
    spans_by_bin,
)
from raydata.core.store.versions import Manifest
from raydata.formats.columns import array_of, hash_ids, ids_as_text
from raydata.kinds.sequences.changes import run_jobs
from raydata.kinds.sequences.config import ItemsConfig, SemanticIds
from raydata.kinds.sequences.content import (
    EMBEDDING,
    SEMANTIC_ID,
    FieldStats,
    ItemContent,
    rows_as_lists,
    stored_ids,
)
from raydata.records.encoders import load_encoder
from raydata.records.vocabulary import first_repeat

#: The text to embed. It is only in the chunks that come before the join.
JOINED_TEXT = "__text__"
_PIECE_ROWS = 2048
_BIN_ROWS = 1 << 21
_ITERATIONS = 25


class _ItemChunk(TypedDict):
    rows: Written
    #: Its embedded pieces, or the field that has its vectors.
    vectors: list[Shard] | str


class _Quantised(TypedDict):
    #: The items' prefixes and places, by the hash of the prefix.
    files: list[Spill]
    #: The items' ids, by their hash.
    ids: list[Spill]
    #: The sums of squares of what the digits leave over, and of the vectors about their centre.
    squares: list[float]


class _Numbered(TypedDict):
    #: The items' digits, by their chunk.
    files: list[Spill]
    #: The highest last digit, and how many items have one above 0.
    highest: int
    shared: int


class KeptDigits(TypedDict):
    """The memory of a store of items. The next ingest needs none of the items' rows."""

    #: The `semantic_ids` that the codebooks were fitted with.
    options: dict[str, Any]
    codebooks: Shard
    #: The digits of every item that the store has had.
    digits: Shard


def add_semantic_ids(
    config: ItemsConfig, content: ItemContent, field: str, before: KeptDigits | None, run: Ingestion
) -> tuple[dict[str, int | float], KeptDigits]:
    """Changes `content` in place, and returns counts. `field` has any given vectors."""
    options = config.semantic_ids
    assert options is not None
    added = [SEMANTIC_ID, EMBEDDING] if options.encoder else [SEMANTIC_ID]
    if taken := [name for name in added if name in content["fields"]]:
        raise InputError(
            f"The items have a field {taken[0]!r} already. Rename it with `feature_map`."
        )
    splits = []
    rows = []
    for split, written in content["splits"].items():
        for chunk in written["chunks"]:
            splits.append(split)
            rows.append(Written(chunks=[chunk], schema=written["schema"]))
    items = sum(count_rows(content["splits"]).values())
    shape = [options.codes] * options.levels
    codebooks = None
    if before:
        _require_same_vectors(SemanticIds(**before["options"]), options, run)
        codebooks = before["codebooks"]
    kept = before["digits"] if before else _put_digits({}, shape, None, run.shards)
    if options.encoder is None:
        _require_vectors(content, field)
        chunks = [_ItemChunk(rows=written, vectors=field) for written in rows]
    else:
        chunks = _embedded(options.encoder, rows, run)
    if codebooks is None:
        sizes = count_rows(content["splits"])
        fitted = "train" if "train" in sizes else splits[0]
        sample = [chunk for split, chunk in zip(splits, chunks, strict=True) if split == fitted]
        task = Task(key=[options.model_dump(), sample], input=sample)
        work = functools.partial(_fit, options, sizes[fitted])
        (codebooks,) = run.map("fit codebooks", work, [task], version=1, runner="tasks")

    bins = bin_count(items, _BIN_ROWS)
    quantised = run_jobs(run, "quantise", _assign, [codebooks, kept, bins], enumerate(chunks))
    spans = spans_by_bin([file for result in quantised for file in result["ids"]])
    for repeats in run_jobs(run, "check ids", _repeats, [], spans):
        if repeats:
            raise InputError(
                f"{config.data_folder} has the item {repeats[0]!r} twice. Keep one row."
            )
    spans = spans_by_bin([file for result in quantised for file in result["files"]])
    numbered = run_jobs(run, "number collisions", _number, [kept, len(chunks)], spans)
    spans = spans_by_bin([file for result in numbered for file in result["files"]])
    jobs = zip(chunks, spans, strict=True)
    joined = run_jobs(run, "join", _join, [shape, config.chunk_rows], jobs)

    content["splits"] = join_splits(
        {split: written} for split, written in zip(splits, joined, strict=True)
    )
    content["codebooks"] = codebooks
    highest = max(result["highest"] for result in numbered)
    digit_stats = _stats_of_rows(options.levels + 1, is_float=False)
    digit_range = FieldStats(min=0, max=max(options.codes - 1, highest))
    content["fields"][SEMANTIC_ID] = digit_stats | digit_range
    if options.encoder:
        width = run.shards.arrays(codebooks)["codebooks"].shape[2]
        content["fields"][EMBEDDING] = _stats_of_rows(width, is_float=True)
    left, whole = np.sum([result["squares"] for result in quantised], axis=0)
    memory = KeptDigits(
        options=before["options"] if before else options.model_dump(mode="json"),
        codebooks=codebooks,
        digits=_put_digits(content["splits"], shape, kept, run.shards),
    )
    counts: dict[str, int | float] = {
        "items_told_apart_by_the_last_digit": sum(result["shared"] for result in numbered),
        "most_items_with_one_prefix": highest + 1,
        "variance_explained": round(float(1 - left / whole), 3) if whole else 1,
    }
    return counts, memory


def _stats_of_rows(width: int, is_float: bool) -> FieldStats:
    return FieldStats(min_length=width, max_length=width, float=is_float, missing=False, text=False)


def _require_vectors(content: ItemContent, field: str) -> None:
    fields = content["fields"]
    if field not in fields:
        numbers = [name for name, stats in fields.items() if not stats["text"]]
        raise ConfigError(
            f"`semantic_ids` needs an `encoder` for text, or a field of `vectors`, and "
            f"{field!r} is none; {suggest(field, numbers)}"
        )
    stats = fields[field]
    if stats["text"]:
        raise InputError(
            f"{field!r} holds text. Set an `encoder` to embed it, or save vectors as lists of "
            "numbers, in Parquet or JSON Lines."
        )
    if stats["min_length"] != stats["max_length"] or not stats["min_length"]:
        raise InputError(
            f"{field!r} has from {stats['min_length']} to {stats['max_length']} values. Give "
            "every item a vector of one length."
        )


def _embedded(encoder: str, rows: list[Written], run: Ingestion) -> list[_ItemChunk]:
    def starts(written: Written) -> range:
        return range(0, written["chunks"][0]["rows"], _PIECE_ROWS)

    files = storage.list_files(encoder) if storage.is_folder(encoder) else []
    jobs = [(written, start) for written in rows for start in starts(written)]
    tasks = [Task(key=[encoder, files, job], input=job) for job in jobs]
    work = functools.partial(_embed, encoder)
    pieces = iter(run.map("embed", work, tasks, version=1, unit="pieces"))
    return [
        _ItemChunk(rows=written, vectors=[next(pieces) for _ in starts(written)])
        for written in rows
    ]


def _embed(encoder: str, shards: Shards, job: tuple[Written, int]) -> Shard:
    rows, start = job
    texts = _table(shards, rows)[JOINED_TEXT].slice(start, _PIECE_ROWS).to_pylist()
    vectors = load_encoder(encoder, "encoder").encode(texts, batch_size=64, show_progress_bar=False)
    return shards.put_arrays(vectors=vectors.astype(np.float32))


def _table(shards: Shards, rows: Written) -> pa.Table:
    return next(iter(ChunkReader(shards, rows).tables()))


def _pieces(shards: Shards, chunk: _ItemChunk) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """A chunk's rows and their vectors, a few at a time."""
    table = _table(shards, chunk["rows"])
    source = chunk["vectors"]
    for number, start in enumerate(range(0, len(table), _PIECE_ROWS)):
        rows = table.slice(start, _PIECE_ROWS)
        if not isinstance(source, str):
            yield rows, shards.arrays(source[number])["vectors"]
            continue
        values = Ragged.from_arrow(rows[source]).values.astype(np.float32).reshape(len(rows), -1)
        wrong = np.flatnonzero(~np.isfinite(values).all(axis=1))
        if len(wrong):
            item = stored_ids(rows)[wrong[0]].as_py()
            raise InputError(
                f"Item {item!r} has a missing or infinite value in {source!r}. Fix it."
            )
        yield rows, values


def _fit(config: SemanticIds, items: int, shards: Shards, chunks: list[_ItemChunk]) -> Shard:
    sample = []
    for chunk in chunks:
        for rows, vectors in _pieces(shards, chunk):
            draws = unit(mix(config.seed, hash_ids(stored_ids(rows))))
            sample.append(vectors[draws < config.fit_items / items])
    vectors = np.concatenate(sample)
    if len(vectors) < config.codes:
        raise ConfigError(
            f"`semantic_ids` has {config.codes} codes, and only {len(vectors):,} items to fit them "
            "to. Lower `codes`, or raise `fit_items`."
        )
    codebooks = _fit_codebooks(vectors, config.levels, config.codes, config.seed)
    return shards.put_arrays(codebooks=codebooks)


def _fit_codebooks(vectors: np.ndarray, levels: int, codes: int, seed: int) -> np.ndarray:
    """`[levels, codes, width]`."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    codebooks = []
    # Several threads would add in any order. Fewer distinct vectors than codes are no fault.
    with (
        threadpool_limits(1),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        for _ in range(levels):
            means = KMeans(codes, n_init=1, max_iter=_ITERATIONS, random_state=seed % 2**32)
            codebooks.append(means.fit(vectors).cluster_centers_)
            vectors = vectors - codebooks[-1][_nearest(vectors, codebooks[-1])]
    return np.stack(codebooks)


def _nearest(vectors: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    return np.asarray((np.square(codebook).sum(1) - 2 * vectors @ codebook.T).argmin(1))


def _quantise(vectors: np.ndarray, codebooks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The digits `[rows, levels]`, and what is left of each vector."""
    digits = np.empty((len(vectors), len(codebooks)), np.int64)
    for level, codebook in enumerate(codebooks):
        digits[:, level] = _nearest(vectors, codebook)
        vectors = vectors - codebook[digits[:, level]]
    return digits, vectors


def _assign(
    codebooks: Shard, kept: Shard, bins: int, shards: Shards, job: tuple[int, _ItemChunk]
) -> _Quantised:
    """Spills each item's prefix, and its last digit if it has one from before or else -1."""
    chunk_number, chunk = job
    books = shards.arrays(codebooks)["codebooks"]
    levels, codes, width = books.shape
    before = shards.arrays(kept)
    by_prefix = SpillWriter(shards, bins)
    by_id = SpillWriter(shards, bins)
    start = 0
    squares = np.zeros(2)
    for rows, vectors in _pieces(shards, chunk):
        if vectors.shape[1] != width:
            raise _cannot_keep("the vectors have another length")
        digits, rest = _quantise(vectors, books)
        squares += [np.square(rest).sum(), np.square(vectors - books[0].mean(0)).sum()]
        prefixes = np.ravel_multi_index(tuple(digits.T), [codes] * levels)
        last = np.full(len(rows), -1)
        ids = stored_ids(rows)
        hashes = hash_ids(ids)
        places = np.searchsorted(before["hashes"], hashes, "left")
        is_known = places < np.searchsorted(before["hashes"], hashes, "right")
        prefixes[is_known] = before["prefixes"][places[is_known]]
        last[is_known] = before["last"][places[is_known]]
        columns = {
            "prefix": prefixes,
            "last": last,
            "chunk": np.full(len(rows), chunk_number),
            "row": start + np.arange(len(rows)),
        }
        by_prefix.add(pa.table(columns), below(mix(prefixes), bins))
        by_id.add(pa.table({"id": ids_as_text(ids)}), below(hashes, bins))
        start += len(rows)
    return _Quantised(files=by_prefix.finish(), ids=by_id.finish(), squares=squares.tolist())


def _repeats(shards: Shards, spans: list[SpillSpan]) -> list[object]:
    repeat = first_repeat(array_of(gather(shards, spans), "id"))
    return [] if repeat is None else [repeat]


def _number(kept: Shard, chunks: int, shards: Shards, spans: list[SpillSpan]) -> _Numbered:
    """New items that share a prefix get the next last digits, in the order of the files."""
    items = gather_arrays(shards, spans)
    before = shards.arrays(kept)
    new = np.flatnonzero(items["last"] < 0)
    new = new[order_by(items["prefix"][new])]
    prefixes = items["prefix"][new]
    places = np.searchsorted(before["used"], prefixes, "right") - 1
    first = np.where(before["used"][places] == prefixes, before["free"][places], 0)
    items["last"][new] = first + np.arange(len(new)) - np.searchsorted(prefixes, prefixes)
    writer = SpillWriter(shards, chunks)
    writer.add(pa.table(items), items["chunk"])
    last = items["last"]
    return _Numbered(files=writer.finish(), highest=int(last.max()), shared=int((last > 0).sum()))


def _join(
    shape: list[int],
    chunk_rows: int | None,
    shards: Shards,
    job: tuple[_ItemChunk, list[SpillSpan]],
) -> Written:
    """Write a chunk again, with its items' digits and any vectors that were made for them."""
    chunk, spans = job
    items = gather_arrays(shards, spans)
    writer = ChunkWriter(shards, chunk_rows)
    start = 0
    digits = np.stack([*np.unravel_index(items["prefix"], shape), items["last"]], axis=1)
    digits = digits[np.argsort(items["row"])]
    for rows, vectors in _pieces(shards, chunk):
        if JOINED_TEXT in rows.column_names:
            rows = rows.drop_columns(JOINED_TEXT).append_column(EMBEDDING, rows_as_lists(vectors))
        semantic_ids = rows_as_lists(digits[start : start + len(rows)])
        writer.add(rows.append_column(SEMANTIC_ID, semantic_ids))
        start += len(rows)
    return writer.finish()


def kept_digits(previous: Manifest | None, shards: Shards) -> KeptDigits | None:
    if previous is None or "memory" in previous or "codebooks" not in previous["content"]:
        return previous.get("memory") if previous else None
    content: ItemContent = previous["content"]  # of an earlier release
    codebooks = content["codebooks"]
    digits = content.get("digits")
    chunks = [chunk["file"] for split in content["splits"].values() for chunk in split["chunks"]]
    restore_id_copies(shards, [codebooks, digits] if digits else [codebooks, *chunks])
    return KeptDigits(
        options=previous["config"]["semantic_ids"],
        codebooks=codebooks,
        digits=digits or _put_digits(content["splits"], _shape_of(codebooks, shards), None, shards),
    )


def _require_same_vectors(before: SemanticIds, now: SemanticIds, findings: Findings) -> None:
    if (before.levels, before.codes) != (now.levels, now.codes):
        raise _cannot_keep("`levels` or `codes` has changed")
    # An encoder's folder may move, so only its name counts.
    same_encoder = storage.name(before.encoder or "-") == storage.name(now.encoder or "-")
    if not same_encoder or before.vectors != now.vectors:
        raise _cannot_keep("the `encoder` or the field of `vectors` has changed")
    for key in ("seed", "fit_items"):
        if getattr(before, key) != getattr(now, key):
            findings.warn(
                f"another `{key}` has no effect, as the store keeps its codebooks; use `--fresh`"
            )


def _cannot_keep(cause: str) -> ConfigError:
    return ConfigError(
        f"The store cannot keep its semantic ids, as {cause}. Undo that, or ingest with `--fresh` "
        "to choose them anew, which earlier checkpoints then misread."
    )


def _shape_of(codebooks: Shard, shards: Shards) -> list[int]:
    """The number of codes at each level."""
    levels, codes, _ = shards.arrays(codebooks)["codebooks"].shape
    return [codes] * levels


def _put_digits(
    splits: dict[str, Written], shape: list[int], kept: Shard | None, shards: Shards
) -> Shard:
    """Each item's digits by the hash of its id, and the first `free` last digit of each prefix.

    Those in `kept` stay, so that an item that is gone can come back, and none takes its digits.
    """
    hashes = [np.zeros(0, np.uint64)]
    digits = [np.zeros((0, len(shape) + 1), np.int64)]
    for written in splits.values():
        for rows in ChunkReader(shards, written).tables():
            hashes.append(hash_ids(stored_ids(rows)))
            digits.append(array_of(rows, SEMANTIC_ID).flatten().to_numpy().reshape(len(rows), -1))
    if kept:
        before = shards.arrays(kept)
        hashes.append(before["hashes"])
        digits.append(np.stack([*np.unravel_index(before["prefixes"], shape), before["last"]], 1))
    keys, order = np.unique(np.concatenate(hashes), return_index=True)
    *leading, last = np.concatenate(digits)[order].T
    prefixes = np.ravel_multi_index(leading, shape)
    used, places = np.unique(np.append(-1, prefixes), return_inverse=True)
    free = np.zeros(len(used), np.int64)
    np.maximum.at(free, places[1:], last + 1)
    return shards.put_arrays(hashes=keys, prefixes=prefixes, last=last, used=used, free=free)
