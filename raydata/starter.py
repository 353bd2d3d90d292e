"""`raydata init`: a first config, from a look at the data."""

import json
import os
import re
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.core.io.listing import expand
from raydata.core.io.storage import File
from raydata.core.order.splits import SPLIT_NAMES
from raydata.core.progress import Progress
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import TEXT, array_of, is_list, leaf_type, lengths_of
from raydata.formats.files import DataFile, ReadOptions, detect
from raydata.formats.named_columns import USUAL_NAMES, plan_reading, read_work
from raydata.formats.options import SPACES, TextOptions, match_column
from raydata.formats.reading import list_data
from raydata.formats.text import TextFile
from raydata.graphs.config import DATASETS
from raydata.video.index_files import is_video

_TARGETS = ("label", "target", "class", "y", "outcome", "survived", "income", "diagnosis", "price")
_HINTS = (*_TARGETS, *(name for usual in USUAL_NAMES.values() for name in usual))
_USER, _ITEM = (
    re.compile(r"(?i)user|customer|session|uid"),
    re.compile(r"(?i)item|movie|product|asin|song"),
)
_TIME, _ID = re.compile(r"(?i)time|date|^ts$"), re.compile(r"(?i:(^|[\W_])id$)|[a-z]Id$")


class Line(NamedTuple):
    key: str
    value: Any
    note: str = ""
    #: Written as a comment, for the user to switch on.
    optional: bool = False


def write_config(path: str, out: str) -> str:
    """Returns what to tell the user."""
    source, target = storage.absolute(path), storage.absolute(out)
    if storage.stat(target):
        raise ConfigError(f"{out} exists already. Delete it, or choose another --out.")
    near = storage.is_local(source) and not os.path.isabs(path) and storage.is_local(target)
    lines = guess(source, storage.relative(source, storage.parent(target)) if near else source)
    text = "# Written by `raydata init`. Check each guess; docs/options.md has every key.\n"
    for line in lines:
        entry = f"{'# ' * line.optional}{line.key}: {_yaml(line.value)}"
        text += f"{entry:<38}  # {line.note}\n" if line.note else f"{entry}\n"
    storage.write_bytes(target, text.encode())
    return f"{text}\nWrote {out}. Next: raydata ingest {out}"


def _yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, str) and re.fullmatch(r"(?i)(?!(null|true|false)$)[a-z_/][\w./-]*", value):
        return value
    return json.dumps(value, ensure_ascii=False)


def guess(source: str, written: str) -> list[Line]:
    files = expand(source).files
    if any(is_video(file.uri) for file in files):
        return _video(written)
    names = {storage.name(file.uri) for file in files}
    if dataset := next((name for name in DATASETS if f"ind.{name.lower()}.graph" in names), None):
        return [Line("kind", "graph"), Line("dataset", dataset), Line("root_dir", written), *_GRAPH]
    run = Ingestion("", 0, Progress(False))
    found = [file for own in list_data(source, run).values() for file in own]
    file = max(found, key=lambda one: one.size)
    if others := [one for one in found[:50] if _form(one) != _form(file)]:
        note = f"the largest file; {storage.name(others[0].uri)} has other columns"
        path = (
            storage.join(written, storage.relative(file.uri, source))
            if storage.is_folder(source)
            else file.uri
        )
        return [
            line._replace(note=note) if line.value == path else line
            for line in guess(file.uri, path)
        ]
    if _is_text(file) and (words := _first_lines(file)):
        if sum(any(is_video(w.strip('"')) for w in line) for line in words) > len(words) / 2:
            return _video(written)
        whole = all(word.isdecimal() for line in words for word in line)
        if whole and len({len(line) for line in words}) > 2:
            return [
                Line("kind", "sequences"),
                Line("data_folder", written),
                Line("user_id_field", "user", "the first number on a line"),
                *_HISTORIES,
            ]
    data, table, text = _sample(file, run)
    given = len({SPLIT_NAMES.get(name.partition(".")[0].lower()) for name in names} - {None}) > 1
    lines = (
        _links(written, data, table, text, given)
        or _records(written, table)
        or _table(written, table)
    )
    return lines + [Line("text", text, "is the first row data?")] * bool(
        text and lines[0].value != "graph"
    )


def _form(file: File) -> Any:
    """Equal for files that can be read together. Records may lack fields, and text may not."""
    try:
        data = detect(file, ReadOptions(options=TextOptions(), hints=_HINTS))
    except InputError:
        return None
    if data.dialect is None:
        return "records"
    return None if data.dialect.header is None else set(data.dialect.columns)


def _is_text(file: File) -> bool:
    try:
        return detect(file, ReadOptions(options=TextOptions(header=False))).format == "delimited"
    except InputError:  # such as lines of different lengths
        return True


def _first_lines(file: File) -> list[list[str]]:
    lines = (line.strip() for _, line in TextFile.open(file.uri, None).lines())
    kept = (line for line in lines if line and not line.startswith("#"))
    return [re.split(r"[\s,;|]+", line) for _, line in zip(range(200), kept, strict=False)]


def _sample(file: File, run: Ingestion) -> tuple[DataFile, pa.Table, dict[str, Any]]:
    text: dict[str, Any] = {}
    try:
        detect(file, wants := ReadOptions(options=TextOptions(), hints=_HINTS))
    except InputError as error:
        if "column names or data" not in str(error):
            raise
        text, wants = {"header": False}, ReadOptions(options=TextOptions(header=False))
    blocks = (b for work in plan_reading(run, [file], wants).plan() for b in read_work(wants, work))
    if (block := next(blocks, None)) is None:
        raise InputError(f"{file.uri} has no rows. Check the path.")
    return block.data, block.table, text


def _distinct(table: pa.Table, name: str) -> int:
    return len(table) if is_list(table[name].type) else len(pc.unique(table[name]))


def _video(path: str) -> list[Line]:
    return [
        Line("kind", "video"),
        Line("index_paths", [path]),
        Line("size", [180, 320], "height and width; frames are resized, then cropped"),
        Line("clip_len", 16),
        Line("frame_skip", 2),
        Line("on_short", "loop", "or reject videos that are shorter than a clip"),
        Line("val_ratio", 0.1, optional=True),
        Line("cache", "compact", "lossy, and many times faster for each epoch", optional=True),
    ]


_TOKENIZER = {"tokenizer": "sentence-transformers/all-MiniLM-L6-v2", "max_length": 64}
_GRAPH = (Line("num_parts", 2), Line("num_neighbors", [10, 10], "drawn at each hop"))
_HISTORIES = (
    Line("min_sequence_length", 3, "shorter histories are left out"),
    Line("sequence_length", 50, "the newest items are kept"),
    Line("labels", "next_item", "or random_mask, next_k, identity"),
    Line("split", "leave_one_out", optional=True),
)


def _links(path: str, data: DataFile, table: pa.Table, text: Any, given_splits: bool) -> list[Line]:
    names = table.column_names
    if any(is_list(field.type) for field in table.schema):
        return []
    usual = {
        role: next(filter(None, (match_column(name, names) for name in own)), None)
        for role, own in USUAL_NAMES.items()
    }
    bare = data.dialect is not None and data.dialect.header is None
    if len(names) == 3 and (usual["relation"] or (bare and table.schema[1].type == TEXT)):
        shares = [] if given_splits else [Line("ratios", [0.8, 0.1, 0.1], "train, val and test")]
        negatives = Line("num_negatives", 1, "for each positive")
        return [
            Line("kind", "relations"),
            Line("triples", path, "head, relation, tail"),
            *shares,
            negatives,
        ]
    spaced = bare and data.dialect is not None and data.dialect.delimiter == SPACES
    pairs = len(names) == 2 and (spaced or min(_distinct(table, name) for name in names) > 20)
    ends = names if pairs else [usual["source"], usual["target"]]
    if all(ends) and _are_nodes(*(table[name] for name in ends)):
        edges = {"path": path, "text": text} if text else path
        nodes = {"path": "nodes.csv", "feature_columns": ["a", "b"], "label_column": "label"}
        return [
            Line("kind", "graph"),
            Line("edges", edges),
            Line("nodes", nodes, optional=True),
            *_GRAPH,
        ]
    return []


def _are_nodes(sources: pa.ChunkedArray, targets: pa.ChunkedArray) -> bool:
    """Whether two columns hold ids of one kind, so that some occur in both."""
    if sources.type != targets.type or pa.types.is_floating(sources.type):
        return False
    return bool(pc.any(pc.is_in(sources, pc.unique(targets))).as_py())


def _records(path: str, table: pa.Table) -> list[Line]:
    lists = [
        name
        for name in table.column_names
        if is_list(table[name].type) and lengths_of(array_of(table, name)).max() > 1
    ]
    single = [name for name in table.column_names if name not in lists]

    def named(pattern: re.Pattern[str]) -> str | None:
        return next((name for name in single if pattern.search(name)), None)

    user, item, time = named(_USER), named(_ITEM), named(_TIME)
    head = [Line("kind", "sequences"), Line("data_folder", path)]
    if (
        user
        and item
        and time
        and len({user, item, time}) == 3
        and _distinct(table, user) < len(table)
    ):
        events = Line("events", {"item_field": item, "time_field": time}, "each row is one event")
        return [*head, Line("user_id_field", user), events, *_HISTORIES]
    ids = [name for name in lists if not pa.types.is_floating(leaf_type(table[name].type))]
    if ids and (user := user or (named(_ID) if any(map(_ITEM.search, ids)) else None)):
        name = next((name for name in ids if _ITEM.search(name)), ids[0])
        lines = [
            *head,
            Line("user_id_field", user),
            Line("features_to_consider", [name], "add any that run parallel"),
        ]
        if (
            leaf_type(table[name].type) != TEXT
            and pc.min(array_of(table, name).flatten()).as_py() == 0
        ):
            lines.append(Line("num_placeholder_tokens_map", {name: 1}, "frees 0 for padding"))
        return [*lines, *_HISTORIES]
    key = item or named(_ID)
    if key and not _target_of(table) and all(table[n].type == TEXT or n == key for n in single):
        lines = [Line("kind", "items"), Line("data_folder", path), Line("item_id_field", key)]
        return [*lines, Line("tokenizer_config", _TOKENIZER, optional=True)]
    return []


def _target_of(table: pa.Table) -> str | None:
    found = (match_column(name, table.column_names) for name in _TARGETS)
    by_ending = (
        name for name in table.column_names if re.search("(?i)(label|class|target)$", name)
    )
    return next(filter(None, (*found, *by_ending)), None)


def _table(path: str, table: pa.Table) -> list[Line]:
    names, known = table.column_names, _target_of(table)
    single = [
        n for n in names if not is_list(table[n].type) or lengths_of(array_of(table, n)).max() <= 1
    ]
    target = known or (single or names)[-1]
    unique = [
        name
        for name in names
        if name != target and (_ID.search(name) or table[name].type == TEXT)
        if _distinct(table, name) > max(20, 0.7 * len(table))
    ]
    if len(unique) == len(names) - 1:  # free text and a label: nothing that a table could encode
        tokenizer = Line("tokenizer_config", _TOKENIZER, optional=True)
        head = [Line("kind", "items"), Line("data_folder", path)]
        return [*head, Line("item_id_field", names[0], "an id column is better"), tokenizer]
    return [
        Line("kind", "table"),
        Line("path", path),
        Line(
            "target",
            target,
            "guessed from its name" if known else "the last column; is that right?",
        ),
        *[Line("drop_columns", unique, "these hardly repeat, like ids")] * bool(unique),
        Line("normalize", "standard", "or minmax, or false"),
        Line("test_size", 0.2, optional=True),
    ]
