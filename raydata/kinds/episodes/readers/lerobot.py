"""LeRobot 2.x, with files for each episode, and 3.0, in which episodes share files."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLIT_NAMES
from raydata.core.threads import map_in_threads
from raydata.kinds.episodes.keys import TASK_INDEX
from raydata.kinds.episodes.readers import arrays, checks, modality
from raydata.kinds.episodes.readers.base import (
    TASK,
    Episode,
    EpisodeListing,
    EpisodeReader,
    ListedEpisode,
    VideoSpan,
)
from raydata.kinds.episodes.readers.depth_videos import DepthCodes, DepthDecoder, DepthVideo
from raydata.kinds.episodes.readers.lerobot_columns import (
    as_declared,
    dtype_of,
    numbers_in,
    read_schema,
    read_table,
    would_change,
)
from raydata.records.templates import PathTemplate
from raydata.records.value_checks import listed

#: They are checked against the metadata. A sample gets the last two from the catalog.
_PLACES = ("task_index", "episode_index", "frame_index")
#: The first that a file has tells whether its rows are in order.
_ORDERS = ("frame_index", "index", "timestamp")
_FILES_AT_ONCE = 8


class _WithDepth(NamedTuple):
    """An episode's `details`. Without videos of depth, they are only its steps."""

    steps: int
    videos: dict[str, DepthVideo]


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
            self._take_aliases(info["features"], listing)
            cameras = self._choose_features(info["features"], listing)
        if version[:2] not in ("v2", "v3"):
            raise InputError(f"{uri} is of LeRobot {version}. Convert it to 2.1 or 3.0.")
        with checks.understanding(storage.join(self.root, "meta")):
            list_all = self._list_shared if version[:2] == "v3" else self._list_separate
            listing.episodes = list_all(cameras, listing.sources)
        listing.findings.show_guess(f"{self.root}: LeRobot {version}")
        wanted = set(self.config.episodes or ())
        episodes = [entry for entry in listing.episodes if not wanted or entry.number in wanted]
        if version[:2] == "v3":
            episodes = self._relocate(episodes, listing)
        uris = (episode.uri for episode in episodes)
        listing.files = {uri: file for uri, file in storage.stat_all(uris).items() if file}
        listing.sources += listing.files.values()
        if listing.files:
            with contextlib.suppress(BadSample), checks.as_damage("its columns"):
                self._follow_files(listing)  # a damaged file costs its episodes, when they are read
        if TASK_INDEX in self._columns:
            listing.tasks = self._tasks
        if self._depth_videos:
            self._move_depth_videos(listing)
        return listing

    def _take_aliases(self, features: dict[str, Any], listing: EpisodeListing) -> None:
        """A name that is a key of the dataset goes on meaning that key."""
        uri = storage.join(self.root, "meta/modality.json")
        if storage.stat(uri) is None:
            return
        try:
            aliases = modality.read_aliases(uri, listing.sources)
        except InputError as error:
            listing.findings.warn(f"`rename` cannot use the names of a damaged file: {error}")
            return
        listing.aliases = {name: meant for name, meant in aliases.items() if name not in features}
        self.config = modality.resolved(self.config, listing.aliases)
        if listing.aliases:
            names = listed(list(listing.aliases), 30)
            listing.findings.show_guess(f"names for `rename`, from modality.json: {names}")

    def _move_depth_videos(self, listing: EpisodeListing) -> None:
        """They are decoded at ingest, so they go from an episode's cameras to its `details`."""
        present = [entry for entry in listing.episodes if entry.uri in listing.files]
        uris = (entry.videos[key].uri for entry in present for key in self._depth_videos)
        files = storage.stat_all(uris)
        listing.sources += filter(None, files.values())
        for key in self._depth_videos:
            if present and not any(files[entry.videos[key].uri] for entry in present):
                listing.unreadable[key] = "has no videos here"
        for place, entry in enumerate(listing.episodes):
            cameras = dict(entry.videos)
            depth = {}
            for key, codes in self._depth_videos.items():
                span = cameras.pop(key)
                depth[key] = DepthVideo(span, files.get(span.uri), codes)
            details = _WithDepth(entry.details, depth)
            listing.episodes[place] = entry._replace(videos=cameras, details=details)

    def _choose_features(self, features: dict[str, Any], listing: EpisodeListing) -> list[str]:
        """Notes the wanted columns, and returns the wanted videos."""
        listing.keys = list(features)
        self._columns: dict[str, dict[str, Any]] = {}
        self._depth_videos: dict[str, DepthCodes | None] = {}
        listing.depth_keys = []
        cameras = []
        for key in self.config.chosen(features):
            if key in _PLACES[1:]:
                continue
            feature = features[key]
            facts = (feature.get("video_info") or {}) | (feature.get("info") or {})
            dtype = feature["dtype"]
            is_picture = dtype in ("video", "image")
            is_marked = facts.get("video.is_depth_map") or facts.get("is_depth_map")
            is_depth = is_picture and (is_marked or 3 not in feature["shape"])
            if is_marked:
                listing.depth_keys.append(key)
            if is_depth and dtype == "video":
                if str(facts.get("video.pix_fmt")).startswith("gray"):
                    self._depth_videos[key] = DepthCodes.declared_in(facts) if is_marked else None
                    cameras.append(key)
                else:
                    listing.unreadable[key] = (
                        "is a video of depth or of one channel, in a format for colours"
                    )
            elif dtype == "video":
                cameras.append(key)
            elif is_picture or dtype == "string":
                self._columns[key] = {"dtype": "depth" if is_depth else dtype}
            elif checks.is_number_type(dtype):
                shape = checks.step_shape(feature["shape"], f"{key}.shape")
                self._columns[key] = {"dtype": dtype, "shape": shape}
                if feature.get("names"):
                    listing.names[key] = feature["names"]
            else:
                listing.unreadable[key] = f"holds {dtype}"
        return cameras

    def _follow_files(self, listing: EpisodeListing) -> None:
        """Where the first and the last file have other columns or types than `info.json` says."""
        uris = list(listing.files)
        first, last = (read_schema(uri) for uri in (uris[0], uris[-1]))
        declared = self._info["features"]
        extras = {
            column.name: {"dtype": dtype_of(column.type), "shape": [3]}
            for column in first
            if column.name in last.names and column.name not in (*declared, *_PLACES)
            if not column.name.startswith("__index_level_")
        }
        self._choose_features(declared | extras, listing)
        stored_types = {column.name: dtype_of(column.type) for column in first}
        for key, feature in list(self._columns.items()):
            if key not in (*first.names, *last.names):
                listing.unreadable[key] = "is in `meta/info.json` and not in the Parquet files"
                del self._columns[key]
            elif "shape" in feature and key in extras:
                value = read_table(uris[0], [key])[key][0].as_py()
                feature["shape"] = list(np.shape(value)) or [1]
            elif "shape" in feature and stored_types.get(key, feature["dtype"]) != feature["dtype"]:
                column = read_table(uris[0], [key])[key].combine_chunks()
                values = numbers_in(column, key, feature["shape"])
                if would_change(values, feature["dtype"]):
                    feature["dtype"] = values.dtype.name

    def _relocate(
        self, episodes: list[ListedEpisode], listing: EpisodeListing
    ) -> list[ListedEpisode]:
        """LeRobot's converter and its merge have left a stale `data/file_index` in datasets.

        Its own loader reads all files and never notices. So the rows say where an episode is.
        """
        named = storage.stat_all(episode.uri for episode in episodes)
        held = _episodes_in([uri for uri, file in named.items() if file])
        lost = {entry.number for entry in episodes if entry.number not in held.get(entry.uri, ())}
        if not lost:
            return episodes
        folder = storage.join(self.root, "data")
        files = storage.list_files(folder) if storage.is_folder(folder) else []
        uris = (file.uri for file in files if storage.name(file.uri).endswith(".parquet"))
        held |= _episodes_in([uri for uri in uris if uri not in held])
        holders = defaultdict(list)
        for uri, numbers in held.items():
            for number in numbers & lost:
                holders[number].append(uri)
        moved = {number: uris[0] for number, uris in holders.items() if len(uris) == 1}
        if moved:
            listing.findings.show_guess(
                f"{len(moved):,} episodes have a stale `data/file_index` and were found by their "
                f"rows, such as episode {min(moved)}"
            )
        listing.episodes = [
            entry._replace(uri=moved.get(entry.number, entry.uri)) for entry in listing.episodes
        ]
        return [entry._replace(uri=moved.get(entry.number, entry.uri)) for entry in episodes]

    def _path(self, which: str, **fields: Any) -> str:
        template = PathTemplate(self._info[which])
        path = template.fill([str(fields[column]) for column in template.columns])
        return storage.join(self.root, checks.file_name(path, which))

    def _listed(self, row: dict[str, Any], uri: str, videos: dict[str, VideoSpan]) -> ListedEpisode:
        number = row["episode_index"]
        splits = self._info.get("splits") or {}
        holding = [
            SPLIT_NAMES.get(name, "")
            for name, span in splits.items()
            if number in range(*map(int, span.split(":")))
        ]
        known = list(dict.fromkeys(filter(None, holding)))
        is_outside = "train" in splits or (holding and len(splits) > 1)
        return ListedEpisode(
            number=number,
            name=f"episode {number}",
            split=known[0] if known else ("" if is_outside else "train"),
            second_split=known[1] if known[1:] else "",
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
        tasks = read_table(sources[-1].uri).to_pydict()
        texts = tasks["task"] if "task" in tasks else tasks["__index_level_0__"]
        self._tasks = _by_index(zip(tasks["task_index"], texts, strict=True))
        files = storage.list_files(storage.join(self.root, "meta/episodes"))
        files = [file for file in files if storage.name(file.uri).endswith(".parquet")]
        sources += files
        names = ["episode_index", "length", "data/chunk_index", "data/file_index"]
        fields = ("chunk_index", "file_index", "from_timestamp")
        names += [f"videos/{key}/{field}" for key in cameras for field in fields]
        ends = [f"videos/{key}/to_timestamp" for key in cameras]
        rows = [row for file in files for row in read_table(file.uri, names, ends).to_pylist()]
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
                end = rows[at].get(f"videos/{key}/to_timestamp")
                spans[at] = VideoSpan(
                    uri,
                    first=first,
                    total=firsts[-1],
                    start_seconds=seconds,
                    next_seconds=after,
                    end_seconds=None if end is None else checks.finite_number(end, "to_timestamp"),
                )
        return spans

    def read(self, episodes: Sequence[ListedEpisode]) -> Iterator[Episode | BadSample]:
        name = storage.name(episodes[0].uri)
        table = read_table(episodes[0].uri, [*self._columns, *_PLACES[:2]], _ORDERS)
        with checks.as_damage(f"`episode_index` in {name}"):
            numbers = table["episode_index"].to_numpy()
            order = np.argsort(numbers, kind="stable")
            numbers = numbers[order]
        decoder = DepthDecoder(self.config)
        for entry in episodes:
            steps, depth = entry.details if self._depth_videos else _WithDepth(entry.details, {})
            try:
                with checks.as_damage(name):
                    start, stop = np.searchsorted(numbers, [entry.number, entry.number + 1])
                    rows = table.take(order[start:stop]).combine_chunks()
                    episode = self._episode(rows, steps)
                for key, video in depth.items():
                    episode.columns[key] = decoder.read(key, video, steps)
            except BadSample as error:
                yield error
            else:
                yield episode

    def _episode(self, rows: pa.Table, length: int) -> Episode:
        if len(rows) != length:
            raise BadSample(f"disagrees: it has {len(rows)} rows, and the metadata says {length}")
        _check_order(rows)
        tasks = rows["task_index"].to_pylist()
        if unknown := set(tasks) - self._tasks.keys():
            raise BadSample(f"disagrees: its task {unknown.pop()} is not among the dataset's tasks")
        episode = Episode({TASK: [self._tasks[task] for task in tasks]})
        for key, feature in self._columns.items():
            column = rows[key].combine_chunks()
            if feature["dtype"] == "string":
                texts = column.fill_null("").to_pylist()
                episode.columns[key] = [checks.text(text, key) for text in texts]
            elif "shape" in feature:
                episode.columns[key] = as_declared(column, key, feature["dtype"], feature["shape"])
            elif not pa.types.is_struct(column.type) or pc.struct_field(column, "bytes").null_count:
                raise BadSample(f"missing: the images of {key!r} are not in its Parquet file")
            elif feature["dtype"] == "depth":
                files = pc.struct_field(column, "bytes").to_pylist()
                episode.columns[key] = arrays.decode_exactly(key, files)
            else:
                episode.images[key] = pc.struct_field(column, "bytes").to_pylist()
        return episode


def _check_order(rows: pa.Table) -> None:
    """GR00T writes no `frame_index`."""
    name = next((name for name in _ORDERS if name in rows.column_names), None)
    if name == "frame_index":
        if rows[name].to_pylist() != list(range(len(rows))):
            raise BadSample("disagrees: its `frame_index` does not count from 0 without a gap")
    elif name and (np.diff(np.ravel(rows[name].to_pylist())) < 0).any():
        raise BadSample(f"disagrees: its rows are not in the order of their `{name}`")


def _episodes_in(uris: list[str]) -> dict[str, set[int]]:
    def numbers(uri: str) -> set[int]:
        with contextlib.suppress(BadSample), checks.as_damage(uri):
            return set(read_table(uri, ["episode_index"])["episode_index"].unique().to_pylist())
        return set()

    held = map_in_threads(numbers, uris, _FILES_AT_ONCE, "raydata-episodes")
    return dict(zip(uris, held, strict=True))


def _check_episode(row: dict[str, Any]) -> None:
    checks.whole_number(row["episode_index"], "episode_index")
    checks.whole_number(row["length"], "length", highest=checks.MAX_STEPS)


def _by_index(tasks: Iterable[tuple[Any, Any]]) -> dict[int, str]:
    return {
        checks.whole_number(index, "task_index"): checks.text(task, "task") for index, task in tasks
    }


def _file(row: dict[str, Any], prefix: str) -> dict[str, int]:
    return {field: row[f"{prefix}/{field}"] for field in ("chunk_index", "file_index")}
