"""Variants of a table's store: with all rows in `train`, with other columns, or with new rows."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.config.base import RawConfig
from raydata.core.errors import InputError
from raydata.core.store.chunks import ChunkWriter, join_splits
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shards
from raydata.formats.columns import TEXT, array_of, ids_as_text
from raydata.kinds.tables import ingest
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.encoding import IdEncoding, Target, fit_ids
from raydata.kinds.tables.memory import EarlierTable
from raydata.kinds.tables.records import TableRecords
from raydata.kinds.tables.store import TableStore
from raydata.records.vocabulary import Vocabulary
from raydata.tasks.objective import with_only_train


def with_all_rows(data: TableStore) -> TableStore:
    joined = {
        key: join_splits({"train": split} for split in data.manifest["content"][key].values())
        for key in ("splits", "encoded")
        if key in data.content
    }
    return with_only_train(data, **joined)


def with_all_ids(data: TableStore, run: Ingestion) -> TableStore:
    """For a store of `with_all_rows`: the ids that only the held-out rows have get numbers too."""
    if "ids" not in data.content:
        return data
    config = data.config
    splits = data.content["splits"]
    known = {
        step["column"]: step["vocabulary"] for step in data.content["ids"] if step["vocabulary"]
    }
    steps = fit_ids(config, splits["train"], known, run)
    encoding = dataclasses.replace(data.encoding, ids=IdEncoding(data.shards, steps))
    encoded, _ = TableRecords(encoding).store(splits, config.chunk_rows, run)
    return with_only_train(data, ids=steps, encoded=encoded)


def with_other_columns(data: TableStore, run: Ingestion, **changes: object) -> TableStore:
    """The files read again with `changes` to the config, and each row in the split that it has."""
    config = RawConfig(data.config.given() | changes).build(TableConfig)
    memory = data.manifest.get("memory")
    today = EarlierTable(config=data.config, content=data.content, memory=memory)
    built = ingest.build(config, today, run)
    manifest = data.manifest | {"content": built.content, "splits": built.splits}
    return TableStore(data.uri, manifest, config, data.shards)


def with_labelled_rows(
    data: TableStore, tables: Iterable[pa.Table], shards: Shards, path: str
) -> TableStore:
    """A store in `shards`. Each table has the columns that `data` takes, and its target."""
    name = data.config.target
    writer = ChunkWriter(shards)
    classes = dict.fromkeys(map(str, data.classes), 0)
    for rows in tables:
        rows = rows.filter(pc.is_valid(rows[name]))
        if data.classes and rows.num_rows:
            labels = _class_names(array_of(rows, name), data)
            for label in pc.value_counts(labels).to_pylist():
                classes[label["values"]] = classes.get(label["values"], 0) + label["counts"]
            rows = rows.set_column(rows.column_names.index(name), name, labels)
        elif rows.num_rows and rows.schema.field(name).type == TEXT:
            raise InputError(f"{path}: the target {name!r} holds text, and must hold numbers.")
        if rows.num_rows:
            writer.add(rows)
    written = writer.finish()
    if not written["chunks"]:
        raise InputError(f"{path} has no row with a value for {name!r}. Add the labels.")
    _require_known_classes(classes, data, path)
    manifest = with_only_train(data, splits={"train": written}).manifest
    manifest["splits"] = {"train": sum(chunk["rows"] for chunk in written["chunks"])}
    manifest["content"]["target"] = Target(task=data.task, classes=list(classes))
    manifest["content"].pop("encoded", None)  # those are the records of `data`
    return TableStore(shards.root, manifest, data.config, shards)


def _class_names(labels: pa.Array, data: TableStore) -> pa.Array:
    """As the model spells them, or as they are if it has no such class."""
    spellings = {str(name): str(name) for name in data.classes}
    spellings |= data.content["target"].get("spellings", {})
    spellings |= {old: spellings.get(new, new) for old, new in data.config.target_map.items()}
    folds_words = data.config.fold_case is not False
    known = Vocabulary(list(spellings), match="word" if folds_words else "category")
    places = known.numbers(labels).astype(np.int64)
    names = pa.array(spellings.values(), TEXT).take(pa.array(places, mask=places < 0))
    return pc.coalesce(names, ids_as_text(labels))


def _require_known_classes(counts: dict[str, int], data: TableStore, path: str) -> None:
    """A new class is a miss. Many of them, in the place of known ones, are other spellings."""
    names = list(counts)
    absent = [name for name in names[: len(data.classes)] if not counts[name]]
    new = names[len(data.classes) :]
    if absent and new and 2 * len(new) >= len(names) - len(absent):
        raise InputError(
            f"{path} has the class {new[0]!r}, which the model lacks, and no {absent[0]!r}. Spell "
            "the labels as in training."
        )
