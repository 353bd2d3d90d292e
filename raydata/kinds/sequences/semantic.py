"""Semantic ids for stored items: embed, fit, quantise, number the collisions, and join.

Each stage takes a chunk of items or a bin of a shuffle at a time, and the codebooks are fitted to a
sample. An item's *prefix* is its digits but the last, as one number.
"""

import functools
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged, offsets_of, order_by
from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.io import storage
from raydata.core.order.hashing import below, mix, unit
from raydata.core.store import id_copies
from raydata.core.store.chunks import ChunkReader, ChunkWriter, Written, join_splits
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import (
    SpillSpan,
    SpillWriter,
    bin_count,
    gather,
    gather_arrays,
    spans_by_bin,
)
from raydata.formats.columns import array_of, hash_ids, ids_as_text
from raydata.kinds.sequences import quantising
from raydata.kinds.sequences.config import ItemsConfig, SemanticIds
from raydata.kinds.sequences.content import FieldStats, ItemContent
from raydata.kinds.sequences.ids import stored_ids
from raydata.records.encoders import load_encoder
from raydata.records.vocabulary import first_repeat

SEMANTIC_ID = "semantic_id"
EMBEDDING = "embedding"
#: The text to embed. It is only in the chunks that come before the join.
JOINED_TEXT = "__text__"
_PIECE_ROWS = 2048
_BIN_ROWS = 1 << 21


class _Chunk(TypedDict):
    rows: Written
    #: Its embedded pieces, or the field that has its vectors.
    vectors: list[Shard] | str


def _table(shards: Shards, rows: Written) -> pa.Table:
    return next(iter(ChunkReader(shards, rows).tables()))


def _pieces(shards: Shards, chunk: _Chunk) -> Iterator[tuple[pa.Table, np.ndarray]]:
    table = _table(shards, chunk["rows"])
    source = chunk["vectors"]
    for number, start in enumerate(range(0, len(table), _PIECE_ROWS)):
        rows = table.slice(start, _PIECE_ROWS)
        if not isinstance(source, str):
            yield rows, shards.arrays(source[number])["vectors"]
            continue
        values = Ragged.from_arrow(rows[source]).values.astype(np.float32).reshape(len(rows), -1)
        if len(wrong := np.flatnonzero(~np.isfinite(values).all(1))):
            item = stored_ids(rows)[wrong[0]].as_py()
            raise InputError(
                f"Item {item!r} has a missing or infinite value in {source!r}. Fix it."
            )
        yield rows, values


def _embed(encoder: str, shards: Shards, job: tuple[Written, int]) -> Shard:
    texts = _table(shards, job[0])[JOINED_TEXT].slice(job[1], _PIECE_ROWS).to_pylist()
    vectors = load_encoder(encoder, "encoder").encode(texts, batch_size=64, show_progress_bar=False)
    return shards.put_arrays(vectors=vectors.astype(np.float32))


def _fit(config: SemanticIds, items: int, shards: Shards, chunks: list[_Chunk]) -> Shard:
    sample = [
        vectors[unit(mix(config.seed, hash_ids(stored_ids(rows)))) < config.fit_items / items]
        for chunk in chunks
        for rows, vectors in _pieces(shards, chunk)
    ]
    vectors = np.concatenate(sample)
    if len(vectors) < config.codes:
        raise ConfigError(
            f"`semantic_ids` has {config.codes} codes, and only {len(vectors):,} items to fit them "
            "to. Lower `codes`, or raise `fit_items`."
        )
    codebooks = quantising.fit(vectors, config.levels, config.codes, config.seed)
    return shards.put_arrays(codebooks=codebooks)


def _assign(
    codebooks: Shard, kept: Shard, bins: int, shards: Shards, job: tuple[int, _Chunk]
) -> dict[str, Any]:
    """Spills each item's prefix, and its last digit if it has one from before or else -1."""
    books = shards.arrays(codebooks)["codebooks"]
    before = shards.arrays(kept)
    writer = SpillWriter(shards, bins)
    ids = SpillWriter(shards, bins)
    start = 0
    squares = np.zeros(2)
    for rows, vectors in _pieces(shards, job[1]):
        if vectors.shape[1] != books.shape[2]:
            raise _cannot_keep("the vectors have another length")
        digits, rest = quantising.quantise(vectors, books)
        squares += np.square(rest).sum(), np.square(vectors - books[0].mean(0)).sum()
        prefixes = np.ravel_multi_index(tuple(digits.T), [books.shape[1]] * len(books))
        last = np.full(len(rows), -1)
        hashes = hash_ids(stored_ids(rows))
        low, high = (np.searchsorted(before["hashes"], hashes, side) for side in ("left", "right"))
        old = low < high
        prefixes[old] = before["prefixes"][low[old]]
        last[old] = before["last"][low[old]]
        places = {"chunk": np.full(len(rows), job[0]), "row": start + np.arange(len(rows))}
        writer.add(
            pa.table({"prefix": prefixes, "last": last, **places}), below(mix(prefixes), bins)
        )
        ids.add(pa.table({"id": ids_as_text(stored_ids(rows))}), below(hashes, bins))
        start += len(rows)
    return {"files": writer.finish(), "ids": ids.finish(), "squares": squares.tolist()}


def _repeats(shards: Shards, spans: list[SpillSpan]) -> list[object]:
    repeat = first_repeat(array_of(gather(shards, spans), "id"))
    return [] if repeat is None else [repeat]


def _number(kept: Shard, chunks: int, shards: Shards, spans: list[SpillSpan]) -> dict[str, Any]:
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
    return {"files": writer.finish(), "highest": int(last.max()), "shared": int((last > 0).sum())}


def _lists(rows: np.ndarray) -> pa.Array:
    return Ragged(rows.reshape(-1), offsets_of(np.full(len(rows), rows.shape[1]))).to_arrow()


def _join(
    shape: list[int], chunk_rows: int | None, shards: Shards, job: tuple[_Chunk, list[SpillSpan]]
) -> Written:
    items = gather_arrays(shards, job[1])
    writer = ChunkWriter(shards, chunk_rows)
    start = 0
    digits = np.stack([*np.unravel_index(items["prefix"], shape), items["last"]], axis=1)
    digits = digits[np.argsort(items["row"])]
    for rows, vectors in _pieces(shards, job[0]):
        if JOINED_TEXT in rows.column_names:
            rows = rows.drop_columns(JOINED_TEXT).append_column(EMBEDDING, _lists(vectors))
        writer.add(rows.append_column(SEMANTIC_ID, _lists(digits[start : start + len(rows)])))
        start += len(rows)
    return writer.finish()


def _cannot_keep(cause: str) -> ConfigError:
    return ConfigError(
        f"`keep_ids` cannot keep the semantic ids, as {cause}. Undo that, or ingest into another "
        "folder."
    )


def _require_same_vectors(before: SemanticIds, now: SemanticIds, run: Ingestion) -> None:
    encoders = (storage.name(own.encoder or "-") for own in (before, now))  # a folder may move
    if len(set(encoders)) > 1 or before.vectors != now.vectors:
        raise _cannot_keep("the `encoder` or the field of `vectors` has changed")
    for key in ("seed", "fit_items"):
        if getattr(before, key) != getattr(now, key):
            run.warn(
                f"another `{key}` has no effect, as `keep_ids` keeps the codebooks; remove one"
            )


def _earlier(config: ItemsConfig, shape: list[int], run: Ingestion) -> tuple[Shard | None, Shard]:
    """With `keep_ids`, the store's codebooks. And its digits, for `_assign` and `_number`."""
    assert config.semantic_ids is not None
    previous = run.previous(config.kind, needed=True) if config.keep_ids else None
    if previous is None or "codebooks" not in previous["content"]:
        return None, _put_digits({}, shape, run.shards)
    content: ItemContent = previous["content"]
    codebooks = content["codebooks"]
    digits = content.get("digits")
    chunks = [chunk["file"] for split in content["splits"].values() for chunk in split["chunks"]]
    id_copies.restore(run.shards, [codebooks, digits] if digits else [codebooks, *chunks])
    if _shape_of(codebooks, run.shards) != shape:
        raise _cannot_keep("`levels` or `codes` has changed")
    before = SemanticIds(**previous["config"]["semantic_ids"])
    _require_same_vectors(before, config.semantic_ids, run)
    return codebooks, digits or _put_digits(content["splits"], shape, run.shards)


def keep_semantic_ids(content: ItemContent, shards: Shards) -> None:
    """Set the digits apart from the items' rows, so that the next ingest needs none of those."""
    shape = _shape_of(content["codebooks"], shards)
    content["digits"] = _put_digits(content["splits"], shape, shards)
    id_copies.save(shards, [content["codebooks"], content["digits"]])


def _shape_of(codebooks: Shard, shards: Shards) -> list[int]:
    """The number of codes at each level."""
    levels, codes, _ = shards.arrays(codebooks)["codebooks"].shape
    return [codes] * levels


def _put_digits(splits: dict[str, Written], shape: list[int], shards: Shards) -> Shard:
    hashes = [np.zeros(0, np.uint64)]
    digits = [np.zeros((0, len(shape) + 1), np.int64)]
    for written in splits.values():
        for rows in ChunkReader(shards, written).tables():
            hashes.append(hash_ids(stored_ids(rows)))
            digits.append(array_of(rows, SEMANTIC_ID).flatten().to_numpy().reshape(len(rows), -1))
    order = np.argsort(keys := np.concatenate(hashes))
    *leading, last = np.concatenate(digits)[order].T
    prefixes = np.ravel_multi_index(leading, shape)
    used, places = np.unique(np.append(-1, prefixes), return_inverse=True)
    free = np.zeros(len(used), np.int64)
    np.maximum.at(free, places[1:], last + 1)
    arrays = {"hashes": keys[order], "prefixes": prefixes, "last": last, "used": used, "free": free}
    return shards.put_arrays(**arrays)


def _with_vectors(
    config: SemanticIds, rows: list[Written], content: ItemContent, field: str, run: Ingestion
) -> list[_Chunk]:
    if config.encoder is None:
        stats = content["fields"].get(field)
        if stats and stats["text"]:
            raise InputError(
                f"{field!r} holds text. Set an `encoder` to embed it, or save vectors as lists of "
                "numbers, in Parquet or JSON Lines."
            )
        if stats is None:
            numbers = [name for name, own in content["fields"].items() if not own["text"]]
            raise ConfigError(
                f"`semantic_ids` needs an `encoder` for text, or a field of `vectors`, and "
                f"{field!r} is none; {suggest(field, numbers)}"
            )
        if stats["min_length"] != stats["max_length"] or not stats["min_length"]:
            raise InputError(
                f"{field!r} has from {stats['min_length']} to {stats['max_length']} values. Give "
                "every item a vector of one length."
            )
        return [_Chunk(rows=own, vectors=field) for own in rows]
    files = storage.list_files(config.encoder) if storage.is_folder(config.encoder) else []
    starts = [range(0, own["chunks"][0]["rows"], _PIECE_ROWS) for own in rows]
    jobs = [(own, start) for own, some in zip(rows, starts, strict=True) for start in some]
    tasks = [Task([config.encoder, files, job], job) for job in jobs]
    work = functools.partial(_embed, config.encoder)
    pieces = iter(run.map("embed", work, tasks, version=1, unit="pieces"))
    return [
        _Chunk(rows=own, vectors=[next(pieces) for _ in some])
        for own, some in zip(rows, starts, strict=True)
    ]


def add_semantic_ids(
    config: ItemsConfig, content: ItemContent, field: str, run: Ingestion
) -> dict[str, int | float]:
    """Changes `content` in place, and returns counts. `field` has any given vectors."""
    options = config.semantic_ids
    assert options is not None
    added = [SEMANTIC_ID, EMBEDDING] if options.encoder else [SEMANTIC_ID]
    if taken := [name for name in added if name in content["fields"]]:
        raise InputError(
            f"The items have a field {taken[0]!r} already. Rename it with `feature_map`."
        )

    def stage(name: str, work: Any, key: Any, jobs: list[Any]) -> list[Any]:
        tasks = [Task([key, job], job) for job in jobs]
        return run.map(name, functools.partial(work, *key), tasks, version=1, runner="tasks")

    places = [(s, c, own["schema"]) for s, own in content["splits"].items() for c in own["chunks"]]
    items = sum(chunk["rows"] for _, chunk, _ in places)
    shape = [options.codes] * options.levels
    codebooks, kept = _earlier(config, shape, run)
    rows = [Written(chunks=[chunk], schema=schema) for _, chunk, schema in places]
    chunks = _with_vectors(options, rows, content, field, run)
    if codebooks is None:
        task = Task([options.model_dump(), chunks], chunks)
        work = functools.partial(_fit, options, items)
        (codebooks,) = run.map("fit codebooks", work, [task], version=1, runner="tasks")
    bins = bin_count(items, _BIN_ROWS)
    assigned = stage("quantise", _assign, [codebooks, kept, bins], list(enumerate(chunks)))
    spans = spans_by_bin([file for own in assigned for file in own["ids"]])
    if twice := [item for own in stage("check ids", _repeats, [], spans) for item in own]:
        raise InputError(f"{config.data_folder} has the item {twice[0]!r} twice. Keep one row.")
    spans = spans_by_bin([file for own in assigned for file in own["files"]])
    numbered = stage("number collisions", _number, [kept, len(chunks)], spans)
    spans = spans_by_bin([file for own in numbered for file in own["files"]])
    joined = stage("join", _join, [shape, config.chunk_rows], list(zip(chunks, spans, strict=True)))

    content["splits"] = join_splits(
        {split: own} for (split, _, _), own in zip(places, joined, strict=True)
    )
    content["codebooks"] = codebooks
    highest = max(own["highest"] for own in numbered)
    widths = {
        SEMANTIC_ID: options.levels + 1,
        EMBEDDING: run.shards.arrays(codebooks)["codebooks"].shape[2],
    }
    for name in added:
        sizes = FieldStats(min_length=widths[name], max_length=widths[name])
        content["fields"][name] = sizes | FieldStats(
            float=name == EMBEDDING, missing=False, text=False
        )
    content["fields"][SEMANTIC_ID].update(FieldStats(min=0, max=max(options.codes - 1, highest)))
    left, whole = np.sum([own["squares"] for own in assigned], axis=0)
    return {
        "items_told_apart_by_the_last_digit": sum(own["shared"] for own in numbered),
        "most_items_with_one_prefix": highest + 1,
        "variance_explained": round(float(1 - left / whole), 3) if whole else 1,
    }
