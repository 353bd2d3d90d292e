"""New items in the shapes and types that a model's training gave each field."""

import numpy as np
import pyarrow as pa

from raydata.core.store.chunks import ChunkReader
from raydata.formats.columns import array_of, lengths_of
from raydata.kinds.sequences.content import TOKENS, FieldStats, tensor_types
from raydata.kinds.sequences.item_store import ItemStore
from raydata.kinds.sequences.requests import problem_of_numbers


def unusable_fields(items: ItemStore, trained: ItemStore) -> dict[str, str]:
    """The fields that the model cannot be given as it was trained on them, and why."""
    fields = trained.content["fields"]
    types = tensor_types(trained.config, fields)
    problems: dict[str, str] = {}
    for rows in ChunkReader(items.shards, items.content["splits"]["train"]).tables():
        for name, stats in items.content["fields"].items():
            if name not in fields or name == TOKENS or fields[name]["text"]:
                continue
            if stats["text"]:
                problems[name] = "it has text, where training had numbers. Give numbers"
            elif problem := _problem(array_of(rows, name), fields[name], types[name]):
                problems.setdefault(name, problem)
    return problems


def _problem(lists: pa.Array, trained: FieldStats, dtype: np.dtype[np.generic]) -> str | None:
    width = trained["max_length"]
    lengths = lengths_of(lists)
    has_mask = width > 1 and trained["min_length"] < width
    misfits = lengths[(lengths < trained["min_length"]) | (lengths > max(width, 1))]
    if len(misfits) and not has_mask:
        return f"an item has {misfits[0]} values of it. Give {width}, as in training"
    return problem_of_numbers(lists.flatten(), dtype)


def as_trained(items: ItemStore, trained: ItemStore, unusable: dict[str, str]) -> ItemStore:
    """Its own statistics would give each item a shape and a type that depend on the others."""
    fields = dict(items.content["fields"])
    for name, stats in trained.content["fields"].items():
        if name in fields and name not in unusable:
            fields[name] = stats
    manifest = items.manifest | {"content": items.content | {"fields": fields}}
    return ItemStore(items.uri, manifest, items.config, items.shards)
