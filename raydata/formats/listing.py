"""The data files that a path means: their splits, and the columns that their folders hold."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.io.inputs import expand, glob_to_regex
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLIT_NAMES
from raydata.formats.options import TextOptions
from raydata.formats.split_files import SplitNaming, other_folders, split_files
from raydata.formats.values import convert

_NOT_DATA = re.compile(r"(?i)(^|/)(readme|licen[cs]e)[^/]*$|\.(md|crc|py|ya?ml|html|log)$")
_PARTITION = re.compile(r"([^=]+)=(.*)")
_EXPORT = "Export its current rows as Parquet, and name those files"


class PartitionedFile(File):
    """A file below `key=value` folders. It equals the plain `File`."""

    partitions: Mapping[str, Any]


def list_data(
    pattern: str,
    findings: Findings,
    file_format: str | None = None,
    limit: int | None = None,
    naming: SplitNaming | None = None,
) -> dict[str, list[File]]:
    """The files of each split. If no names give splits, all are `train`."""
    root, files = expand(pattern)
    if [file.uri for file in files] != [pattern]:
        files = _current_files(root, files, findings)
    kept = []
    for file in files:
        path = storage.relative(file.uri, root)
        if file_format and not _has_format(path, file_format):
            continue
        if not file_format and len(files) > 1 and _NOT_DATA.search(path):
            findings.warn(f"{file.uri} does not look like data, and was left out")
        elif file.size == 0:
            findings.reject(file.uri, "empty: it has 0 bytes")
        else:
            kept.append(file)
    if not kept:
        cause = f"no file that matches {file_format=}" if file_format else "only empty files"
        raise InputError(f"{pattern} has {cause}. Check the path.")
    splits = _with_partitions(split_files(kept, root, findings.warn, naming or SplitNaming()), root)
    return {split: files[:limit] for split, files in splits.items()}


def _has_format(path: str, file_format: str) -> bool:
    # "tfrecord.gz" is a suffix, and "*/*tfrecord.gz" a glob, which may start in a split's folder.
    glob = glob_to_regex(file_format if "*" in file_format else f"**/*{file_format}")
    folder, _, below = path.partition("/")
    in_split = re.sub("^split[-=]", "", folder.lower()) in SPLIT_NAMES
    return bool(glob.fullmatch(path) or (in_split and glob.fullmatch(below)))


def _with_partitions(splits: dict[str, list[File]], root: str) -> dict[str, list[File]]:
    texts: dict[File, dict[str, str]] = {}
    for split, files in splits.items():
        for file in files:
            path = storage.relative(file.uri, root)
            folders = other_folders(path, split) if len(splits) > 1 else path.split("/")[:-1]
            matches = filter(None, map(_PARTITION.fullmatch, folders))
            texts[file] = {unquote(match[1]): unquote(match[2]) for match in matches}
    keys = dict.fromkeys(key for own in texts.values() for key in own)
    if not keys:
        return splits
    values = {key: _typed({own.get(key, "") for own in texts.values()}) for key in keys}

    def partitioned(file: File) -> File:
        found = PartitionedFile(*file)
        found.partitions = {key: values[key][texts[file].get(key, "")] for key in keys}
        return found

    return {split: [partitioned(file) for file in files] for split, files in splits.items()}


def _typed(texts: set[str]) -> dict[str, Any]:
    """What each folder's text stands for: numbers if all of them are, and else text."""
    missing = dict.fromkeys(["", "__HIVE_DEFAULT_PARTITION__"])
    present = sorted(texts - missing.keys())
    for reading in ("integer", "decimal point"):
        numbers = convert(pa.array(present, pa.string()), reading, TextOptions())
        if not numbers.null_count:
            return missing | dict(zip(present, numbers.to_pylist(), strict=True))
    return missing | {text: text for text in present}


def _current_files(root: str, files: list[File], findings: Findings) -> list[File]:
    """A Delta, Iceberg or Hudi table keeps the files of rows that were deleted or replaced."""
    table = root
    while _PARTITION.fullmatch(storage.name(table)):
        table = storage.parent(table)
    if storage.is_folder(storage.join(table, ".hoodie")):
        raise InputError(f"{table} is a Hudi table, whose files hold old rows too. {_EXPORT}.")
    iceberg = storage.parent(table) if storage.name(table) == "data" else table
    if storage.is_folder(metadata := storage.join(iceberg, "metadata")) and any(
        name.endswith(".metadata.json") for name in storage.list_names(metadata)
    ):
        raise InputError(
            f"{iceberg} is an Iceberg table, whose files hold old rows too. {_EXPORT}."
        )
    if storage.is_folder(storage.join(table, "_delta_log")):
        current = _replay_delta_log(table)
        findings.show_guess(
            f"{table}: a Delta table, whose newest version has {len(current):,} files"
        )
        return [file for file in files if storage.relative(file.uri, table) in current]
    if inner := next((file.uri for file in files if "/_delta_log/" in file.uri), None):
        raise InputError(f"{storage.join(inner, '../..')} is a Delta table. Name it by itself.")
    return files


def _replay_delta_log(table: str) -> set[str]:
    log = storage.join(table, "_delta_log")
    commits = [name for name in storage.list_names(log) if re.fullmatch(r"\d{20}\.json", name)]
    current: set[str] = set()
    try:
        if not commits or int(commits[-1][:20]) != len(commits) - 1:
            raise ValueError("its log does not go back to the first version")
        for name in commits:
            lines = storage.read_bytes(storage.join(log, name)).splitlines()
            actions = [json.loads(line) for line in lines if line.strip()]
            if any(map(_changes_rows_in_place, actions)):
                raise ValueError("it uses deletion vectors or column mapping")
            current -= {unquote(one["remove"]["path"]) for one in actions if "remove" in one}
            current |= {unquote(one["add"]["path"]) for one in actions if "add" in one}
        present = {storage.relative(file.uri, table) for file in storage.list_files(table)}
        if absent := current - present:
            raise ValueError(f"{min(absent)} is not in its folder")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{table} is a Delta table that cannot be read as files: {error}. {_EXPORT}."
        ) from error
    return current


def _changes_rows_in_place(action: dict[str, Any]) -> bool:
    settings = action.get("metaData", {}).get("configuration") or {}
    mapped = settings.get("delta.columnMapping.mode", "none") != "none"
    return bool(mapped or action.get("add", {}).get("deletionVector"))
