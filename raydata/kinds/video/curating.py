"""What views need of videos: their facts, their labels and their pictures."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.cluster.isolation import Sandbox
from raydata.core.config.base import to_list
from raydata.core.errors import BadSample, InputError, StorageError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.hashing import mix
from raydata.core.store.array_columns import in_one_piece
from raydata.core.store.report import jpeg_strip
from raydata.formats.columns import is_numeric, leaf_type
from raydata.formats.files import DataFile
from raydata.kinds.video import assignment
from raydata.kinds.video.catalog import Shortest, Video, VideoCatalog, VideoContent, catalog_schema
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry, Label
from raydata.kinds.video.index_table import IndexTable, cell_text
from raydata.kinds.video.labels import KnownClasses, continues, read_labels
from raydata.kinds.video.sound import audio_length
from raydata.records.curation.steps import NewLabels, NumberedLabels
from raydata.records.curation.store import CuratedStore
from raydata.records.curation.stored import LABEL
from raydata.records.curation.table import CONTENT_HASH, DUPLICATE, SPLIT, LazyColumns, SampleTable
from raydata.records.roster import SAMPLE_ID

_FACTS = ("path", "height", "width", "frames", "duration", "rate", "codec", CONTENT_HASH)
#: Other facts give way to a kept column of their name. One with these names gets a prefix.
_NEVER_KEPT = {SAMPLE_ID, SPLIT, CONTENT_HASH, DUPLICATE}
_PICTURE_FRAMES = 4
_PICTURE_HEIGHT = 72
_PICTURE_SECONDS = 5


class CuratedVideos(CuratedStore[VideoConfig, VideoContent]):
    unit = "videos"
    name_column = "path"
    uncharted = ("codec", "bucket", "first_frame", "last_frame")
    filters_inputs = True
    has_labels = True

    def sample_facts(self, split: str) -> LazyColumns:
        catalog = VideoCatalog(self, split)
        table = catalog.table

        def fact(name: str) -> pa.ChunkedArray:
            return table[name] if name in table.column_names else catalog.facts[name]

        makers: dict[str, Callable[[], Any]] = {
            name: functools.partial(fact, name) for name in _FACTS
        }
        if self.config.time_columns:
            makers["first_frame"] = lambda: table["first"]
            makers["last_frame"] = lambda: pc.subtract(pc.add(table["first"], table["frames"]), 1)
        if self.config.buckets:
            makers["bucket"] = lambda: assignment.assign(
                self.config, catalog.shown_sizes, *catalog.lengths
            )
        if self.content["labelled"]:
            makers[LABEL] = lambda: _as_named(in_one_piece(table[LABEL]), self.content["classes"])
        for key in _kept_keys(table):
            name = f"source_{key}" if key in _NEVER_KEPT else key
            makers[name] = functools.partial(pc.struct_field, table["kept"], [key])
        return LazyColumns(makers)

    def fixed_names(self) -> set[str]:
        table = VideoCatalog(self.unfiltered(), next(iter(self.splits))).table
        kept = set(_kept_keys(table)) - _NEVER_KEPT
        return super().fixed_names() - kept | {*self.config.reserved_keys, "video_index"}

    def content_of_key(self, split: str, key: str) -> pa.Array | None:
        if key not in ("audio", "audio_mask"):
            return None
        sounds = in_one_piece(VideoCatalog(self, split).rows.column("sound"))
        checksums = np.zeros(len(sounds), np.int64)
        if not pa.types.is_null(sounds.type):
            checksums = pc.struct_field(sounds, "checksum").fill_null(0).to_numpy()
        length = audio_length(self.content["sound"], self.config)
        return pa.array(mix(checksums, length).view(np.int64))

    def recounted(self) -> Self:
        if "shortest" not in self.content:
            return self
        frames = []
        seconds = []
        for split in self.splits:
            catalog = VideoCatalog(self.unfiltered(), split)
            flags = VideoCatalog(self, split).rows.flags
            is_member = True if flags is None else flags
            counts, durations = catalog.lengths
            frames.append(int(counts.min(where=is_member, initial=counts.max())))
            seconds.append(durations.min(where=is_member, initial=np.inf))
        shortest = Shortest(frames=min(frames), seconds=float(np.min(seconds)))
        if np.isnan(seconds).any():  # stills have no duration, and need none
            shortest["seconds"] = self.content["shortest"]["seconds"]
        return self._with_content(shortest=shortest)

    def _with_content(self, **changes: Any) -> Self:
        manifest = self.manifest | {"content": {**self.content, **changes}}
        return type(self)(self.uri, manifest, self.config, self.shards)

    def number_labels(
        self, labels: NewLabels, findings: Findings, known: Mapping[str, Any] | None = None
    ) -> NumberedLabels:
        """By the rules for an index, which are applied once to each distinct label."""
        config = self.config
        if config.label_type == "none":
            raise InputError(
                f"{labels.origin} gives a `label`, and the store has `label_type: none`. Give the "
                "column another name, or ingest with a `label_type`."
            )
        if labels.classes:
            config = config.model_copy(update={"classes": tuple(labels.classes)})
        cells = _read_cells(labels.values, labels.origin, config)
        if self.content["labelled"] and not labels.is_replaced.all():
            cells = self._among_old_labels(cells, labels, config)
        distinct = list(dict.fromkeys(cells))
        origin = labels.origin
        entries = [
            Entry(origin, origin, "train", cell, label_column=LABEL, place=origin)
            for cell in distinct
        ]
        known = known or self.content
        # As if from another column, so that names which are all new are numbered from 0.
        column = "" if known["classes"] else config.label_column
        earlier = KnownClasses(known["classes"], known["num_classes"], column)
        numbered = read_labels(entries, config, Findings() if labels.classes else findings, earlier)
        numbers = dict(zip(distinct, numbered.values, strict=True))
        kind = catalog_schema(config.label_type, {}).field(LABEL).type
        content = {
            **self.content,
            "labelled": numbered.labelled,
            "classes": numbered.classes,
            "num_classes": numbered.num_classes,
        }
        old_classes = self.content["classes"]
        has_old_numbers = numbered.classes[: len(old_classes) or None] == old_classes
        if not has_old_numbers or not self.content["labelled"]:
            content.pop("unreadable", None)  # it has labels in the old numbers
        return NumberedLabels(pa.array([numbers[cell] for cell in cells], kind), content)

    def _among_old_labels(
        self, cells: list[Label], labels: NewLabels, config: VideoConfig
    ) -> list[Label]:
        """The labels of all videos, of which `cells` replaces some."""
        classes = self.content["classes"]
        if classes and is_numeric(leaf_type(labels.values.type)):
            numbers = {number for cell in cells for number in to_list(cell)} - set(classes)
            if numbers:
                raise InputError(
                    f"{labels.origin} has the label {min(numbers)}, and the other videos keep "
                    f"names such as {classes[0]!r}. Give it names too, as in `data.classes`."
                )
        old_cells = _read_cells(SampleTable(self).over_splits(LABEL), self.uri, config)
        rows = zip(old_cells, cells, labels.is_replaced.tolist(), strict=True)
        return [new if is_replaced else old for old, new, is_replaced in rows]

    def known_labels(
        self, earlier: Mapping[str, Any], shared: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        classes = shared.get(LABEL)
        if earlier["classes"] and continues(classes, earlier["classes"]):
            return {"classes": classes, "num_classes": len(classes)}
        return earlier

    def sample_pictures(self, split: str, rows: Sequence[int]) -> list[tuple[str, bytes]]:
        catalog = VideoCatalog(self, split)
        seconds = min(self.config.decode_timeout_seconds, _PICTURE_SECONDS)
        items = []
        # The store is whole by now, so an outage costs only the rest of the pictures.
        with contextlib.closing(Sandbox()) as sandbox, contextlib.suppress(StorageError):
            for row in rows:
                video = catalog.video(row)
                config = self._config_of(catalog, row)
                height, width = config.frame_size
                half_width = np.clip(_PICTURE_HEIGHT * width // height // 2, 8, _PICTURE_HEIGHT * 2)
                size = _PICTURE_HEIGHT, 2 * int(half_width)
                frames = catalog.frames(video, 0, None, config)
                count = 1 if video.frames == 1 else _PICTURE_FRAMES
                frames = frames[np.linspace(0, len(frames) - 1, count).astype(int)]
                with contextlib.suppress(BadSample):  # a loader will say what is wrong with it
                    clip, _ = catalog.source(video).decode(sandbox, "pyav", seconds, frames, size)
                    items.append((_caption(video, self.content), jpeg_strip(clip)))
        return items

    def _config_of(self, catalog: VideoCatalog, row: int) -> VideoConfig:
        """That of a video's own bucket."""
        if not self.config.buckets:
            return self.config
        lengths = (column[[row]] for column in catalog.lengths)
        (bucket,) = assignment.assign(self.config, catalog.shown_sizes[[row]], *lengths)
        return self.config.in_bucket(int(bucket))


def _kept_keys(catalog: pa.Table) -> list[str]:
    has_some = "kept" in catalog.column_names and pa.types.is_struct(catalog["kept"].type)
    return [field.name for field in catalog["kept"].type] if has_some else []


def _as_named(labels: pa.Array, classes: list[str]) -> pa.Array:
    """With a null for a video that has no label."""
    if pa.types.is_floating(labels.type):
        return labels
    if pa.types.is_list(labels.type):
        if not classes:
            return labels
        names = pa.array(classes).take(labels.values)
        return pa.ListArray.from_arrays(labels.offsets, names, mask=labels.is_null())
    numbers = labels.to_numpy()
    present = pa.array(numbers, mask=numbers < 0) if numbers.min(initial=0) < 0 else labels
    return pa.DictionaryArray.from_arrays(present, classes, safe=False) if classes else present


def _read_cells(values: pa.Array, origin: str, config: VideoConfig) -> list[Label]:
    """As those of an index are read."""
    data = DataFile(File(origin, 0, 0), "arrow")
    table = IndexTable(data, pa.table({LABEL: values}), options=config.text)
    if config.label_type == "number":
        return [None if np.isnan(number) else number for number in table.quantities(LABEL)]
    if config.label_type == "multi":
        lists = zip(table.cells(LABEL), table.lists(LABEL, config.label_separator), strict=True)
        return [None if cell is None else names for cell, names in lists]
    texts = map(cell_text, table.texts(LABEL, "Set `label_type: multi`"))
    return [None if text.strip() in table.missing else text for text in texts]


def _caption(video: Video, content: VideoContent) -> str:
    name = storage.name(video.path)
    classes = dict(enumerate(content["classes"]))
    if not content["labelled"] or video.label is None or video.label == -1:
        return name
    labels = video.label if isinstance(video.label, list) else [video.label]
    return f"{name} ({', '.join(classes.get(label, f'{label:g}') for label in labels)})"
