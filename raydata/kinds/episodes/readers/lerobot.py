"""LeRobot 2.x, with files for each episode, and 3.0, in which episodes share files."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLIT_NAMES
from raydata.kinds.episodes.readers import checks
from raydata.kinds.episodes.readers.base import (
    TASK,
    Episode,
    EpisodeListing,
    EpisodeReader,
    ListedEpisode,
    VideoSpan,
)
from raydata.records.templates import PathTemplate

#: They are checked against the metadata. A sample gets the last two from the catalog.
_PLACES = ("task_index", "episode_index", "frame_index")


class LeRobotReader(EpisodeReader):
    name = "LeRobot"
    reads_whole_files = True

    @property
    def schema(self) -> object:
        return self._columns, self._tasks

    def listing(self) -> EpisodeListing:
        listing = EpisodeListing(episodes=[], files={}, sources=[])
        uri = storage.join(self.root, "meta/info.json")
        info = checks.read_json(uri, listing.sources)
        self._info = info
        with checks.understanding(uri):
            version = checks.text(info["codebase_version"], "codebase_version")
            listing.fps = checks.rate(info["fps"], "fps")
            listing.keys = [*info["features"]]
            cameras = self._choose_features(listing)
        if version[:2] not in ("v2", "v3"):
            raise InputError(f"{uri} is of LeRobot {version}. Convert it to 2.1 or 3.0.")
        with checks.understanding(storage.join(self.root, "meta")):
            list_all = self._list_shared if version[:2] == "v3" else self._list_separate
            listing.episodes = list_all(cameras, listing.sources)
        listing.findings.show_guess(f"{self.root}: LeRobot {version}")
        wanted = set(self.config.episodes or ())
        uris = (
            episode.uri for episode in listing.episodes if not wanted or episode.number in wanted
        )
        listing.files = {uri: file for uri, file in storage.stat_all(uris).items() if file}
        listing.sources += listing.files.values()
        return listing

    def _choose_features(self, listing: EpisodeListing) -> list[str]:
        """Notes the wanted columns, and returns the wanted videos."""
        self._columns = {}
        cameras = []
        for key, feature in self._info["features"].items():
            if key in _PLACES[1:] or not self.config.wants(key):
                continue
            facts = feature.get("info") or feature.get("video_info") or {}
            dtype = feature["dtype"]
            is_picture = dtype in ("video", "image")
            is_depth = is_picture and (
                facts.get("video.is_depth_map")
                or facts.get("is_depth_map")
                or 3 not in feature["shape"]
            )
            if is_depth or not (is_picture or dtype == "string" or checks.is_number_type(dtype)):
                what = "depth" if is_depth else dtype
                listing.findings.warn(
                    f"{key!r} was left out, as it holds {what}; list it in `drop_keys`"
                )
            elif dtype == "video":
                cameras.append(key)
            else:
                shape = feature["shape"]
                if dtype not in ("image", "string"):
                    checks.step_shape(shape, f"{key}.shape")
                self._columns[key] = {"dtype": dtype, "shape": shape}
                if feature.get("names") and not is_picture:
                    listing.names[key] = feature["names"]
        return cameras

    def _path(self, which: str, **fields: Any) -> str:
        template = PathTemplate(self._info[which])
        path = template.fill([str(fields[column]) for column in template.columns])
        return storage.join(self.root, checks.file_name(path, which))

    def _listed(self, row: dict[str, Any], uri: str, videos: dict[str, VideoSpan]) -> ListedEpisode:
        number = row["episode_index"]
        splits = self._info.get("splits") or {}
        split = "" if "train" in splits else "train"
        for name, span in splits.items():
            if number in range(*map(int, span.split(":"))):
                split = SPLIT_NAMES.get(name, "")
        return ListedEpisode(
            number=number,
            name=f"episode {number}",
            split=split,
            uri=uri,
            details=row["length"],
            videos=videos,
        )

    def _list_separate(self, cameras: list[str], sources: list[File]) -> list[ListedEpisode]:
        tasks = checks.read_json_lines(storage.join(self.root, "meta/tasks.jsonl"), sources)
        self._tasks = _by_index((row["task_index"], row["task"]) for row in tasks)
        chunk_size = checks.whole_number(self._info["chunks_size"], "chunks_size", lowest=1)
        episodes = []
        for row in checks.read_json_lines(storage.join(self.root, "meta/episodes.jsonl"), sources):
            _check_episode(row)
            number = row["episode_index"]
            fields = {"episode_index": number, "episode_chunk": number // chunk_size}
            videos = {
                key: VideoSpan(self._path("video_path", video_key=key, **fields)) for key in cameras
            }
            episodes.append(self._listed(row, self._path("data_path", **fields), videos))
        return episodes

    def _list_shared(self, cameras: list[str], sources: list[File]) -> list[ListedEpisode]:
        sources.append(storage.require(storage.join(self.root, "meta/tasks.parquet")))
        tasks = _read_table(sources[-1].uri).to_pydict()
        texts = tasks["task"] if "task" in tasks else tasks["__index_level_0__"]
        self._tasks = _by_index(zip(tasks["task_index"], texts, strict=True))
        files = storage.list_files(storage.join(self.root, "meta/episodes"))
        files = [file for file in files if storage.name(file.uri).endswith(".parquet")]
        sources += files
        names = ["episode_index", "length", "data/chunk_index", "data/file_index"]
        fields = ("chunk_index", "file_index", "from_timestamp")
        names += [f"videos/{key}/{field}" for key in cameras for field in fields]
        rows = [row for file in files for row in _read_table(file.uri, names).to_pylist()]
        for row in rows:
            _check_episode(row)
        rows.sort(key=lambda row: row["episode_index"])
        spans = {key: self._spans(rows, key) for key in cameras}
        episodes = []
        for at, row in enumerate(rows):
            videos = {key: by_row[at] for key, by_row in spans.items()}
            episodes.append(
                self._listed(row, self._path("data_path", **_file(row, "data")), videos)
            )
        return episodes

    def _spans(self, rows: list[dict[str, Any]], key: str) -> dict[int, VideoSpan]:
        by_file = defaultdict(list)
        for at, row in enumerate(rows):
            uri = self._path("video_path", video_key=key, **_file(row, f"videos/{key}"))
            seconds = checks.finite_number(row[f"videos/{key}/from_timestamp"], "from_timestamp")
            by_file[uri].append((seconds, at))
        spans = {}
        for uri, starts in by_file.items():
            starts.sort()
            firsts = [0, *itertools.accumulate(rows[at]["length"] for _, at in starts)]
            following = [seconds for seconds, _ in starts[1:]] + [None]
            for (seconds, at), first, after in zip(starts, firsts, following, strict=False):
                spans[at] = VideoSpan(
                    uri, first=first, total=firsts[-1], start_seconds=seconds, next_seconds=after
                )
        return spans

    def read(self, episodes: Sequence[ListedEpisode]) -> Iterator[Episode | BadSample]:
        name = storage.name(episodes[0].uri)
        table = _read_table(episodes[0].uri, list(dict.fromkeys([*self._columns, *_PLACES])))
        with checks.as_damage(f"`episode_index` in {name}"):
            numbers = table["episode_index"].to_numpy()
            order = np.argsort(numbers, kind="stable")
            numbers = numbers[order]
        for listed in episodes:
            try:
                with checks.as_damage(name):
                    start, stop = np.searchsorted(numbers, [listed.number, listed.number + 1])
                    rows = table.take(order[start:stop]).combine_chunks()
                    episode = self._episode(rows, listed.details)
            except BadSample as error:
                yield error
            else:
                yield episode

    def _episode(self, rows: pa.Table, length: int) -> Episode:
        if len(rows) != length:
            raise BadSample(f"disagrees: it has {len(rows)} rows, and the metadata says {length}")
        if rows["frame_index"].to_pylist() != list(range(length)):
            raise BadSample("disagrees: its `frame_index` does not count from 0 without a gap")
        tasks = rows["task_index"].to_pylist()
        if unknown := set(tasks) - self._tasks.keys():
            raise BadSample(f"disagrees: its task {unknown.pop()} is not among the dataset's tasks")
        episode = Episode({TASK: [self._tasks[task] for task in tasks]})
        for key, feature in self._columns.items():
            column = rows[key].combine_chunks()
            if feature["dtype"] == "string":
                texts = column.fill_null("").to_pylist()
                episode.columns[key] = [checks.text(text, key) for text in texts]
            elif feature["dtype"] != "image":
                episode.columns[key] = _numbers(column, key, feature["dtype"], feature["shape"])
            elif (
                pa.types.is_struct(column.type) and not pc.struct_field(column, "bytes").null_count
            ):
                episode.images[key] = pc.struct_field(column, "bytes").to_pylist()
            else:
                raise BadSample(f"missing: the images of {key!r} are not in its Parquet file")
        return episode


def _check_episode(row: dict[str, Any]) -> None:
    checks.whole_number(row["episode_index"], "episode_index")
    checks.whole_number(row["length"], "length", highest=checks.MAX_STEPS)


def _by_index(tasks: Iterable[tuple[Any, Any]]) -> dict[int, str]:
    return {
        checks.whole_number(index, "task_index"): checks.text(task, "task") for index, task in tasks
    }


def _file(row: dict[str, Any], prefix: str) -> dict[str, int]:
    return {field: row[f"{prefix}/{field}"] for field in ("chunk_index", "file_index")}


def _read_table(uri: str, columns: list[str] | None = None) -> pa.Table:
    file_name = storage.name(uri)
    with checks.open_listed(uri) as reader, checks.as_damage(file_name):
        file = parquet.ParquetFile(reader)
        if absent := [name for name in columns or () if name not in file.schema_arrow.names]:
            raise BadSample(f"disagrees: {file_name} lacks the column {absent[0]!r}")
        _check_size(file.metadata, file_name, reader.size)
        # A name with dots would also choose the fields of a column that it starts with.
        table = file.read(columns, use_threads=False)
        table.validate(full=True)
        return table.select(columns) if columns else table


def _check_size(metadata: parquet.FileMetaData, file_name: str, stored_bytes: int) -> None:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    declared = sum(max(group.total_byte_size, 8 * group.num_rows) for group in groups)
    checks.check_expansion(f"the rows of {file_name}", declared, stored_bytes)


def _numbers(column: pa.Array, key: str, dtype: str, shape: list[int]) -> np.ndarray:
    """A feature of the shape [1] is one number for each step, as LeRobot gives it."""
    steps = len(column)
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.storage
    while hasattr(column.type, "value_type") and not column.null_count:
        if len(pc.unique(pc.list_value_length(column))) > 1:
            raise BadSample(f"disagrees: the values of {key!r} differ in length")
        column = column.flatten()
    if column.null_count:
        raise BadSample(f"disagrees: {key!r} lacks some values")
    if len(column) != steps * np.prod(shape):
        raise BadSample(
            f"disagrees: {key!r} has {len(column) // max(steps, 1)} values for a step, and the "
            f"metadata says {shape}"
        )
    values: np.ndarray = column.to_numpy(zero_copy_only=False).astype(dtype)
    return values if shape == [1] else values.reshape(steps, *shape)
