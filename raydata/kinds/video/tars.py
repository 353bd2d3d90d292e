"""WebDataset's tars: a video or a still, and the members that are named after it, are a sample."""

import functools
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.io.storage import File, Reader
from raydata.core.store.ingestion import Ingestion, Scan, Task
from raydata.core.store.shards import Shard, Shards
from raydata.formats.files import DataFile
from raydata.formats.json_files import parse_json
from raydata.formats.options import match_column
from raydata.kinds.video.captions import CAPTION, MAX_TEXT_BYTES
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import IndexEntries, entries_of
from raydata.kinds.video.index_table import (
    SET_IMAGES,
    IndexTable,
    VideoQuestion,
    is_video,
    is_video_or_still,
    table_from,
)
from raydata.media.recordings import Member, list_members, plain_tar
from raydata.media.stills import has_still_suffix
from raydata.records.splits import holds_split_names
from raydata.records.value_checks import listed

_VERSION = 4
_PATH = "path"
_CLASS = "cls"
_JSON = "json"


class TarSurvey(TypedDict):
    """A tar's receipt."""

    #: The offset and the size of each member, in the tar's order.
    members: list[tuple[str, int, int]]
    #: What is wrong with the rest of the tar.
    fault: str | None
    #: Each sample's key, with its members' names by their suffixes.
    samples: list[tuple[str, dict[str, str]]]
    #: For each sample's key, the wanted columns that it has; or why they cannot be read.
    cells: dict[str, dict[str, Any]]
    problems: dict[str, str]
    #: The top fields of the JSON members that were read, such as `json.label`.
    fields: list[str]
    #: The tar without its compression, if it has any.
    copy: Shard | None
    has_split_field: bool


def survey_tars(files: Sequence[File], config: VideoConfig, run: Scan) -> dict[File, TarSurvey]:
    named = {CAPTION, _CLASS, *config.named_columns} - set(config.drop_columns)
    wanted = sorted({*named, *config.compared_columns})
    grouping = _Grouping(_has_views(config), config.images)
    work = functools.partial(_survey, wanted, config.text.encoding or "utf-8-sig", grouping)
    if not isinstance(run, Ingestion):  # there is no store to keep receipts in
        return {file: work(None, file) for file in files}
    run.will_read(files)
    options = [wanted, config.text.encoding, _has_views(config)]
    if config.images:
        options.append("images")
    tasks = [Task(key=[file, *options], input=file) for file in files]
    surveys = run.map("tars", work, tasks, version=_VERSION, unit="tars")
    return dict(zip(files, surveys, strict=True))


def _has_views(config: VideoConfig) -> bool:
    """Whether the config chooses among the videos of a sample, as with `left.mp4`."""
    is_sample = is_video_or_still if config.images else is_video
    return bool(config.path_column and is_sample(f".{config.path_column}"))


class _Grouping(NamedTuple):
    has_views: bool
    images: bool


def _media(members: dict[str, str], images: bool) -> list[str]:
    """The suffixes of a sample's videos, or else of its stills: beside a video is its thumbnail."""
    videos = [suffix for suffix, name in members.items() if is_video(name)]
    if videos or not images:
        return videos
    return [suffix for suffix, name in members.items() if has_still_suffix(name)]


def _group(names: Iterable[str], grouping: _Grouping) -> dict[str, dict[str, str]]:
    """For each sample's key, its members' names by their suffixes.

    A key ends at the first dot of a name, unless the members show that the dot is part of it.
    """
    by_key = defaultdict[str, dict[str, str]](dict)
    for name in names:
        folder, base = posixpath.split(name)
        stem, _, suffix = base.partition(".")
        if stem:
            by_key[posixpath.join(folder, stem)][suffix.lower()] = name
    if grouping.has_views:
        return by_key
    are_alike = len({frozenset(members) for members in by_key.values()}) == 1
    samples: dict[str, dict[str, str]] = {}
    for key, members in by_key.items():
        samples |= _by_whole_names(key, members, are_alike, grouping.images) or {key: members}
    return samples


def _by_whole_names(
    key: str, members: dict[str, str], are_alike: bool, images: bool
) -> dict[str, dict[str, str]] | None:
    """The samples if each video's key is all of its name, as with `take 2.0.mp4`.

    None if they look like views of one sample: they share a member, or every key has the same.
    """
    stems = [posixpath.splitext(members[suffix])[0] for suffix in _media(members, images)]
    if stems in ([], [key]):
        return None
    samples: dict[str, dict[str, str]] = {stem: {} for stem in stems}
    for suffix, name in members.items():
        stem = name
        while stem not in samples and len(stem) > len(key):
            stem = stem.rpartition(".")[0]
        if stem in samples:
            samples[stem][name[len(stem) + 1 :].lower()] = name
        elif len(stems) == 1:
            samples[stems[0]].setdefault(suffix, name)
        else:
            return None
    described = [len(sample) > 1 for sample in samples.values()]
    if len(stems) == 1 or all(described) or not (any(described) or are_alike):
        return samples
    return None


def _survey(
    wanted: list[str], encoding: str, grouping: _Grouping, shards: Shards | None, file: File
) -> TarSurvey:
    cells = defaultdict[str, dict[str, Any]](dict)
    problems = {}
    fields = set[str]()
    with plain_tar(file.uri) as plain, Reader(plain) as reader:
        members, fault = list_members(file.uri, plain)
        samples = _group(members, grouping)
        first_json = next((names[_JSON] for names in samples.values() if _JSON in names), None)
        split_fields = _split_fields(reader, members[first_json], encoding) if first_json else []
        wanted = sorted({*wanted, *split_fields})
        for key, names in samples.items():
            for suffix, name in names.items():
                columns = [column for column in wanted if _lies_in(column, suffix)]
                if not columns or is_video_or_still(name):
                    continue
                try:
                    text = _text(reader, members[name], encoding)
                    cells[key] |= _cells(text, suffix, columns, fields)
                except (ValueError, RecursionError) as error:
                    problems[key] = f"damaged: {name} cannot be read ({error})"
        copy = shards.put_file(plain, "tar") if shards and plain != file.uri else None
    return {
        "members": [(name, *member) for name, member in members.items()],
        "fault": fault,
        "samples": list(samples.items()),
        "cells": cells,
        "problems": problems,
        "fields": sorted(fields),
        "copy": copy,
        "has_split_field": bool(split_fields),
    }


def _split_fields(reader: Reader, member: Member, encoding: str) -> list[str]:
    """Fields such as `json.split` are read unasked, so that held-out samples stay held out."""
    try:
        document = json.loads(_text(reader, member, encoding))
    except (ValueError, RecursionError):
        return []
    fields = document.items() if isinstance(document, dict) else ()
    return [
        f"{_JSON}.{name}"
        for name, value in fields
        if isinstance(value, str) and holds_split_names(name, [value])
    ]


def _lies_in(column: str, parent: str) -> bool:
    """Whether it is that member or field, or a field within it."""
    return column == parent or column.startswith(f"{parent}.")


def _text(reader: Reader, member: Member, encoding: str) -> str:
    if member.size > MAX_TEXT_BYTES:
        raise ValueError(f"{member.size:,} bytes are too many for text")
    return reader.read_at(*member).decode(encoding).strip()


def _cells(text: str, suffix: str, columns: list[str], seen: set[str]) -> dict[str, Any]:
    """`txt` is a member's text, and `json.a.b` a field of one. `seen` gets its top fields."""
    cells: dict[str, Any] = {suffix: text} if suffix in columns else {}
    if fields := [column for column in columns if column != suffix and suffix.endswith("json")]:
        document = json.loads(text)
        if isinstance(document, dict) and not seen:
            seen.update(f"{suffix}.{field}" for field in document)
        for column in fields:
            value = document
            for part in column.removeprefix(f"{suffix}.").split("."):
                if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
                    value = value[int(part)]
                else:
                    value = value.get(part) if isinstance(value, dict) else None
            if value is not None:
                cells[column] = json.dumps(value) if isinstance(value, dict) else value
                parse_json(json.dumps(cells[column]))  # a field that is not read may hold anything
    return cells


def tar_entries(
    surveys: dict[File, TarSurvey], root: str, split: str, config: VideoConfig, findings: Findings
) -> IndexEntries:
    """The samples of some tars, which are read as the rows of one index."""
    rows: list[dict[str, Any]] = []
    places = []
    problems = {}
    unread = set[str]()
    for file, survey in surveys.items():
        unread.update(survey["fields"])
        for number, (key, names) in enumerate(survey["samples"], 1):
            video = _video_of(file, names, config)
            path = storage.join(file.uri, names[video] if video else key)
            cells = survey["cells"].get(key, {})
            rows.append({_PATH: path} | cells)
            places.append(f"{file.uri}, sample {number}")
            unread |= names.keys() - {video}
            if video is None:
                problems[path] = f"missing: it has no video, only {listed(list(names.values()))}"
                if not config.images and _media(names, images=True):
                    problems[path] += f"; {SET_IMAGES}"
            elif key in survey["problems"]:
                problems[path] = survey["problems"][key]
    if not rows:
        return IndexEntries([])
    where = next(iter(surveys)).uri
    if len(surveys) > 1:
        where += f" and {len(surveys) - 1:,} more"
    data = DataFile(File(where, 0, 0), "jsonl")
    table = IndexTable(data, table_from(rows), options=config.text, places=places)
    conventional = _with_conventions(config, table.names)
    _warn_of_unread(where, unread, conventional, findings)
    index = entries_of(table, root, split, conventional, findings)
    for entry in index.entries:
        entry.problem = problems.get(entry.uri)
    return index


def count_lost(surveys: Sequence[TarSurvey]) -> int:
    """A broken tar is taken to have been as full as a whole one, or else twice what is left."""
    whole = [len(survey["samples"]) for survey in surveys if not survey["fault"]]
    broken = [len(survey["samples"]) for survey in surveys if survey["fault"]]
    full = max(whole, default=0)
    return sum(max(full - count if whole else count, 1) for count in broken)


def _video_of(file: File, names: dict[str, str], config: VideoConfig) -> str | None:
    videos = _media(names, config.images)
    if config.path_column:
        stills = [suffix for suffix in names if config.images and has_still_suffix(names[suffix])]
        return match_column(config.path_column, list(dict.fromkeys(videos + stills)))
    if len(videos) > 1:
        raise VideoQuestion(
            f"{file.uri} holds {names[videos[0]]} and {names[videos[1]]}, which are one sample as "
            f"their names agree up to the first dot. Choose with `path_column: {videos[0]}`, or "
            f"list the videos in an index, as {storage.name(file.uri)}/{names[videos[0]]}.",
            {"path_column": videos[0]},
        )
    return videos[0] if videos else None


def _with_conventions(config: VideoConfig, columns: list[str]) -> VideoConfig:
    changes: dict[str, Any] = {"path_column": _PATH, "path_template": None}
    if _CLASS in columns and not config.label_column and config.label_type != "none":
        changes["label_column"] = _CLASS
    if CAPTION in columns and CAPTION not in config.named_columns:
        changes["keep_columns"] = {CAPTION: CAPTION} | config.kept
    unasked = [name for name in columns if name.startswith(f"{_JSON}.")]
    unasked = [name for name in unasked if holds_split_names(name.partition(".")[2], ["train"])]
    is_declined = config.split_by_name is False or {_JSON, *unasked} & set(config.drop_columns)
    if unasked and not (config.split_column or is_declined):
        changes["split_column"] = unasked[0]
    # A field that was read only for the filter must not pass for the label.
    only_compared = set(config.compared_columns) - {*config.named_columns, CAPTION, _CLASS}
    changes["drop_columns"] = (*config.drop_columns, *(only_compared & set(columns)), *unasked)
    return config.model_copy(update=changes)


def _warn_of_unread(
    where: str, suffixes: set[str], config: VideoConfig, findings: Findings
) -> None:
    settled = {CAPTION, *config.named_columns, *config.drop_columns, *config.compared_columns}
    if not config.label_column:
        settled.add(_CLASS)
    unread = [
        name
        for name in sorted(suffixes)
        if not any(_lies_in(column, name) or _lies_in(name, column) for column in settled)
    ]
    if unread:
        findings.warn(
            f"{where} has members or fields that were not used: {listed(unread)}; name them, or "
            "a field such as `json.caption`, in `label_column`, `keep_columns` or `drop_columns`"
        )
