"""A store of sequences as one split, in which each user's history goes to its very end."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raydata.core.store.chunks import ChunkReader, ChunkWriter, Written, decode_schema, join_splits
from raydata.formats.columns import hash_ids
from raydata.kinds.sequences.content import HELD_OUT, stored_ids
from raydata.kinds.sequences.counting import HistoryLayout, windows_by_chunk, write_counts
from raydata.kinds.sequences.store import SequenceStore
from raydata.tasks.objective import with_only_train


def with_whole_histories(data: SequenceStore) -> SequenceStore:
    train = _whole_histories(data)
    layout = HistoryLayout(data.item_field, data.item_width, left_out=0)
    stats = data.content["fields"][data.item_field]
    counted: dict[str, object] = {"item_counts": write_counts(layout, stats, data.shards, train)}
    if stride := data.config.window_stride:
        counted["windows"] = windows_by_chunk(layout, stride, data.shards, train)
    manifest = with_only_train(data, splits={"train": train}, **counted).manifest
    manifest["splits"] = {"train": sum(chunk["rows"] for chunk in train["chunks"])}
    unsplit = dict.fromkeys(("split", "val_start", "test_start"))
    config = data.config.model_copy(update=unsplit | {"val_ratio": 0, "test_ratio": 0})
    return SequenceStore(data.uri, manifest, config, data.shards)


def _whole_histories(data: SequenceStore) -> Written:
    splits = data.content["splits"]
    if data.config.split == "leave_one_out":  # each split has the same rows
        return splits["train"]
    if not any(HELD_OUT in decode_schema(split["schema"]).names for split in splits.values()):
        return join_splits({"train": split} for split in splits.values())["train"]
    writer = ChunkWriter(data.shards, data.config.chunk_rows)
    for rows in _latest_rows(data):
        writer.add(rows.drop_columns(HELD_OUT) if HELD_OUT in rows.column_names else rows)
    return writer.finish()


def _latest_rows(data: SequenceStore) -> Iterator[pa.Table]:
    """A history of a later split repeats the user's earlier events, and replaces their rows."""
    later_users = np.zeros(0, np.uint64)
    for split in ("test", "val", "train"):
        if split not in data.splits:
            continue
        users = [later_users]
        for rows in ChunkReader(data.shards, data.content["splits"][split]).tables():
            users.append(hash_ids(stored_ids(rows)))
            first = np.searchsorted(later_users, users[-1], "left")
            yield rows.filter(first == np.searchsorted(later_users, users[-1], "right"))
        later_users = np.sort(np.concatenate(users))
