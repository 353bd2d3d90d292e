"""Folders that are one table, and keep a list of which of their files hold its current rows."""

import contextlib
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self
from urllib.parse import unquote

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.io import roots, storage
from raydata.core.io.storage import File
from raydata.core.threads import map_in_threads
from raydata.formats.columns import standardise
from raydata.formats.json_files import parse_json

if TYPE_CHECKING:
    from deltalake import DeltaTable

PARTITION = re.compile(r"([^=]+)=(.*)")
_DELTA_LOG = "_delta_log"
#: With these, a Delta table's rows are still just those of its files, unless a feature is in use.
_READER_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("deletionVectors", "columnMapping"),
}
_HUGGING_FACE_NOTES = ("dataset_dict.json", "dataset_infos.json")
_THROUGH_RAY = "Pass its rows as a `ray.data.Dataset`, or export them as Parquet"


class PartitionedFile(File):
    """A file with columns that have one value in all of its rows. It equals the plain `File`."""

    partitions: Mapping[str, object]

    @classmethod
    def of(cls, file: File, partitions: Mapping[str, object]) -> Self:
        copy = cls(*file)
        copy.partitions = partitions
        return copy


def current_files(root: str, files: Sequence[File], findings: Findings) -> list[File]:
    """Those of the files below `root` that hold rows, and none that were deleted or replaced."""
    files = [file for file in files if storage.name(file.uri) not in _HUGGING_FACE_NOTES]
    for folder in {storage.parent(file.uri) for file in files if file.uri.endswith(".arrow")}:
        if (saved := _saved_by_hugging_face(folder)) is not None:
            files = [file for file in files if file.uri in saved or not _is_below(file, folder)]
    folders = _possible_tables(root, files)
    if storage.is_local(root):
        are_delta = list(map(_is_delta_table, folders))
    else:
        are_delta = list(map_in_threads(_is_delta_table, folders, 16, "tables"))
    for table in (folder for folder, is_delta in zip(folders, are_delta, strict=True) if is_delta):
        current = _delta_files(table, findings)
        if absent := _absent(current, files):
            raise InputError(f"{absent}, a file of a Delta table, does not exist. Restore it.")
        files = [
            PartitionedFile.of(file, current[file.uri]) if file.uri in current else file
            for file in files
            if file.uri in current or not _is_below(file, table)
        ]
    return files


def _is_below(file: File, folder: str) -> bool:
    return not storage.relative(file.uri, folder).startswith("../")


def _absent(uris: Collection[str], listed: Sequence[File]) -> str | None:
    """A glob may have left some out, so those are looked for."""
    unlisted = set(uris) - {file.uri for file in listed}
    return next((uri for uri, file in storage.stat_all(sorted(unlisted)).items() if not file), None)


def _saved_by_hugging_face(folder: str) -> set[str] | None:
    """The files that `save_to_disk` wrote. Beside them lie notes, and caches of `map`."""
    state = storage.join(folder, "state.json")
    if not storage.stat(state):
        return None
    try:
        entries = parse_json(storage.read_bytes(state))["_data_files"]
        uris = {storage.join(folder, entry["filename"]) for entry in entries}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{state} lists no `_data_files`. Save the dataset again.") from error
    if absent := _absent(uris, []):
        raise InputError(f"{absent}, which {state} lists, does not exist. Copy the dataset again.")
    return uris


def _possible_tables(root: str, files: Sequence[File]) -> list[str]:
    """The folders between `root` and the files, and the one of which `root` may be a part."""
    top = root
    while PARTITION.fullmatch(storage.name(top)):
        top = storage.parent(top)
    folders = {top, storage.parent(top) if storage.name(top) == "data" else top}
    for path in {os.path.dirname(storage.relative(file.uri, root)) for file in files}:
        while path:
            folders.add(storage.join(root, path))
            path = os.path.dirname(path)
    return sorted(folder for folder in folders if not PARTITION.fullmatch(storage.name(folder)))


def _is_delta_table(folder: str) -> bool:
    """Iceberg and Hudi tables are refused."""
    if storage.is_folder(storage.join(folder, _DELTA_LOG)):
        return True
    if storage.is_folder(storage.join(folder, ".hoodie")):
        raise InputError(
            f"{folder} is a Hudi table, whose files hold old rows too. {_THROUGH_RAY}."
        )
    metadata = storage.join(folder, "metadata")
    names = storage.list_names(metadata) if storage.is_folder(metadata) else []
    if any(name.endswith(".metadata.json") for name in names):
        raise InputError(
            f"{folder} is an Iceberg table, whose files hold old rows too. {_THROUGH_RAY}."
        )
    return False


def _delta_files(table: str, findings: Findings) -> dict[str, dict[str, object]]:
    """The files of the newest version, each with its values of the partition columns."""
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError as error:
        raise InputError(
            f"{table} is a Delta table. To read it, run `pip install 'raydata[delta]'`."
        ) from error
    with _local_log(table) as folder:
        try:
            delta = DeltaTable(folder)
            actions = pa.table(delta.get_add_actions())
            obstacle = _obstacle(delta, actions)
        except (DeltaError, OSError) as error:
            obstacle = str(error).partition("\n")[0].replace(folder, table)
    if obstacle:
        raise InputError(
            f"{table} is a Delta table that cannot be read as files: {obstacle}. {_THROUGH_RAY}."
        )
    findings.show_guess(f"{table}: version {delta.version()} of a Delta table")
    uris = [storage.join(table, unquote(path)) for path in actions["path"].to_pylist()]
    partitions: list[dict[str, object]] = [{}] * len(uris)
    if uris and delta.metadata().partition_columns:
        values = pa.Table.from_struct_array(actions["partition"])
        partitions = standardise(values, table).to_pylist()
    return dict(zip(uris, partitions, strict=True))


def _obstacle(delta: "DeltaTable", actions: pa.Table) -> str | None:
    """Why the table's rows are not those of its files, if they are not."""
    protocol = delta.protocol()
    if protocol.min_reader_version > 3:
        return f"it needs a reader of version {protocol.min_reader_version}"
    if unknown := set(protocol.reader_features or ()) - _READER_FEATURES:
        return f"it needs the reader feature {min(unknown)}"
    if delta.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        return "it uses column mapping"
    if "deletion_vector" in actions.column_names and len(actions["deletion_vector"].drop_null()):
        return "some of its rows are marked by deletion vectors"
    paths = actions["path"].to_pylist()
    if any(re.match(r"/|\w+:/|\.\./", path) for path in paths):
        return "it has files outside its folder, as a shallow clone does"
    return None


@contextlib.contextmanager
def _local_log(table: str) -> Iterator[str]:
    """A local folder with the table's log, so that storage is reached in only one way."""
    log = storage.join(table, _DELTA_LOG)
    if storage.is_local(table):
        roots.require_links_inside(log, recursive=True)
        yield table
        return
    files = {storage.relative(file.uri, log): file.uri for file in storage.list_files(log)}
    # What precedes the last whole checkpoint is history. Names begin with the version.
    start = ""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        version = parse_json(storage.read_bytes(files["_last_checkpoint"]))["version"]
        start = f"{version:020d}"
    with tempfile.TemporaryDirectory(prefix="raydata-") as folder:

        def copy(name: str) -> None:
            content = storage.read_bytes(files[name])
            storage.write_bytes(storage.join(folder, _DELTA_LOG, name), content)

        needed = [name for name in files if name >= start and not name.startswith("../")]
        list(map_in_threads(copy, needed, 16, "delta-log"))
        yield folder
