"""Models on video clips. They are scored by clip and by video, and predict for whole videos."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.buckets import BucketedSource
from raydata.core.config.base import RawConfig
from raydata.core.errors import ConfigError, InputError
from raydata.core.io import roots, storage
from raydata.core.loader.tensors import to_numpy, to_torch
from raydata.core.order.hashing import checksum, hash_text, mix
from raydata.core.order.positions import BatchSlice
from raydata.formats.options import is_position
from raydata.formats.parquet import parquet_columns
from raydata.kinds.video import sound
from raydata.kinds.video.catalog import VideoCatalog
from raydata.kinds.video.config import TIME_OPTIONS, Bucket, VideoConfig
from raydata.kinds.video.index_table import USUAL_TIME_NAMES
from raydata.kinds.video.inputs import gather
from raydata.kinds.video.source import ClipSource
from raydata.kinds.video.store import VideoStore
from raydata.media import stills
from raydata.media.index import FrameIndex
from raydata.records.curation.trained import (
    bundled_functions,
    require_computable,
    require_same_files,
    with_columns_of,
)
from raydata.records.templates import PathTemplate
from raydata.tasks.base import Column, LearningTask, Outcomes, PredictedColumns
from raydata.tasks.classification import MISSED, Classes, Classification, MultiLabel
from raydata.tasks.jobs import (
    Job,
    Plan,
    Predictions,
    Skipped,
    TrainedModel,
    load_batch,
    plan_batches,
)
from raydata.tasks.objective import UNREADABLE, Incomparable, Objective, SampleKeys, with_only_train
from raydata.tasks.regression import Regression
from raydata.tasks.requests import PATH, Predict, allowed_paths, chosen_column
from raydata.tasks.supervised import Describe, Supervised

if TYPE_CHECKING:
    from torch import Tensor

#: The column of a request that has a video's bytes.
_VIDEO = "video"
#: Begins the name of a metric or an outcome that is of whole videos.
_BY_VIDEO = "video_"
_VIDEOS_AT_ONCE = 8


@dataclass(frozen=True)
class ByVideo(LearningTask):
    """A task on clips, with each of its metrics for whole videos too.

    A video's scores are the mean of its clips', which may lie in many batches and on any rank.
    """

    by_clip: LearningTask

    @property
    def metrics(self) -> tuple[str, ...]:
        names = self.by_clip.metrics
        return (*names, *(_BY_VIDEO + name for name in names))

    def is_minimised(self, metric: str) -> bool:
        return self.by_clip.is_minimised(metric.removeprefix(_BY_VIDEO))

    def counts_misses(self, metric: str) -> bool:
        return self.by_clip.counts_misses(metric.removeprefix(_BY_VIDEO))

    def averages_classes(self, metric: str) -> bool:
        return self.by_clip.averages_classes(metric.removeprefix(_BY_VIDEO))

    @property
    def classifier(self) -> Classification | None:
        return self.by_clip.classifier

    def loss(self, output: "Tensor", targets: "Tensor") -> "Tensor":
        return self.by_clip.loss(output, targets)

    def outcomes(self, output: "Tensor", targets: "Tensor") -> Outcomes:
        return self.by_clip.outcomes(output, targets)

    def _of_videos(self, outcomes: Outcomes) -> Outcomes | None:
        """The outcomes of whole videos, if the batches said which video each clip is from."""
        if "videos" not in outcomes:
            return None
        whole = _summed_by_video(outcomes)
        means = (whole["sums"].T / whole["clips"]).T
        missed = outcomes.get(_BY_VIDEO + MISSED, np.zeros(0, np.int64))
        return self.by_clip.outcomes(means, whole["labels"]) | {MISSED: missed}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        videos = self._of_videos(outcomes)
        if videos is None:
            return self.by_clip.summarise(outcomes)
        task = self.by_clip
        fitted = {}
        if self.classifier and self.classifier.decision.is_rule:
            # A threshold is fitted on whole videos, which is what `predict` applies it to.
            task = self.classifier.with_fitted_threshold(videos)
            assert task.decision.threshold is not None
            fitted["threshold"] = task.decision.threshold
        by_video = {_BY_VIDEO + name: value for name, value in task.summarise(videos).items()}
        return task.summarise(outcomes) | by_video | fitted

    def count_samples(self, outcomes: Outcomes) -> int:
        """Clips of one video are too much alike to count for several."""
        return self.by_clip.count_samples(self._of_videos(outcomes) or outcomes)

    def classes_in(self, outcomes: Outcomes) -> frozenset[str]:
        return self.by_clip.classes_in(outcomes)

    def describe(self, output: object, rows: int, top_k: int | None = None) -> PredictedColumns:
        return self.by_clip.describe(output, rows, top_k)

    def answer_columns(self) -> list[Column]:
        return self.by_clip.answer_columns()


def _summed_by_video(parts: Outcomes) -> Outcomes:
    """From rows that each have the `sums` of some `clips` of a video, to one for each video."""
    videos, first, places = np.unique(parts["videos"], return_index=True, return_inverse=True)
    sums = np.zeros((len(videos), *parts["sums"].shape[1:]))
    np.add.at(sums, places, parts["sums"])
    clips = np.bincount(places, parts["clips"])
    return {"videos": videos, "sums": sums, "clips": clips, "labels": parts["labels"][first]}


class VideoObjective(Supervised):
    data: VideoStore
    applies_transform = True

    @property
    def classes(self) -> Classes:
        if not self.data.content["labelled"]:
            raise ConfigError("The videos have no labels. Use class folders, or label the index.")
        keys = self.data.config.keys
        if keys is not None and "label" not in keys:
            raise ConfigError("`keys` leaves out `label`, which a model is trained on. Add it.")
        names = self.data.classes
        return names if len(names) == self.data.num_classes else list(range(self.data.num_classes))

    @functools.cached_property
    def task(self) -> ByVideo:
        if not self.classes:
            return ByVideo(Regression())
        if self.data.config.label_type == "multi":
            return ByVideo(MultiLabel(self.classes))
        return ByVideo(Classification(self.classes, self.decision, has_misses=True))

    def targets(self, batch: Mapping[str, Any]) -> "Tensor":
        return batch["label"]

    @property
    def for_evaluation(self) -> VideoStore:
        return self.data.with_options(keep_video_index=True)

    def evaluate_batch(self, model: Any, batch: Mapping[str, Any]) -> Outcomes:
        output = model(batch)
        outcomes = self.task.outcomes(output, batch["label"])
        if "video_index" not in batch:  # a transform may have left it out
            return outcomes
        # The store's id keeps apart the videos of a mix's sources.
        store_key = int(checksum(self.data.manifest["content_id"].encode())[:15], 16)
        videos = mix(store_key, to_numpy(batch["video_index"]))
        clips = {
            "videos": videos,
            "sums": to_numpy(output),
            "clips": np.ones(len(videos)),
            "labels": to_numpy(batch["label"]),
        }
        return outcomes | _summed_by_video(clips)

    def misses(self, split: str, skipped: Skipped, scored: Objective) -> Outcomes:
        clips = _clips_in_video(scored.data.config)
        videos = _unreadable_videos(self.data, split, skipped, clips)
        counts = [video.failed_clips for video in videos]
        sources = np.array([video.source for video in videos], object).repeat(counts)
        classifier = scored.task.classifier
        if classifier is None:
            return {UNREADABLE: sources}
        labels = np.array([video.label for video in videos], np.int64)
        targets = self.columns_in(classifier.classes)[labels]
        return {
            UNREADABLE: sources,
            MISSED: targets.repeat(counts),
            _BY_VIDEO + MISSED: targets[np.equal(counts, clips)],
        }

    def bundled_config(self) -> dict[str, Any]:
        return bundled_functions(self.data.config)

    def batches_for(self, trained: TrainedModel, split: str, job: Job) -> Iterator[dict[str, Any]]:
        theirs: VideoConfig = trained.data.config
        label_type = self.data.config.label_type
        if theirs.label_type != label_type:
            raise Incomparable(
                f"The model learned `label_type: {theirs.label_type}`, not `{label_type}`."
            )
        options = {key: getattr(theirs, key) for key in self.data.batch_options - {"weight_column"}}
        # A video that is too short for its clips is still in this split.
        options["on_short"] = "loop" if theirs.on_short == "reject" else theirs.on_short
        options["cache"] = theirs.cache if self.data.can_serve(theirs) else "none"
        options["keep_video_index"] = True
        options |= sound.same_length(trained.data.content, theirs)
        their_classes = VideoObjective(trained.data).classes
        columns = to_torch(self.columns_in(their_classes))
        data = with_columns_of(self.data, trained.data, options, job.ingestion_into(self.data))
        if job.only is not None:
            data = _with_only(data, split, job.only)
        for batch in job.batches(data, split, trained.transform):
            label = batch["label"]
            if label_type == "class":
                label = columns[label]
            elif label_type == "multi":
                width = max(len(their_classes), int(columns.max()) + 1)
                label = label[:, :1].clamp(max=0).repeat(1, width)
                label[:, columns[:-1]] = batch["label"]
            yield batch | {"label": label}

    def sample_keys(self, split: str, earlier: VideoStore, job: Job) -> SampleKeys:
        """A video is known again if it was renamed or encoded anew. Its segments share its keys."""
        catalog = VideoCatalog(self.data, split)
        table = catalog.table
        names = [hash_text("/".join(path.split("/")[-2:])) for path in table["path"].to_pylist()]
        places = list(zip(table["shard"].to_pylist(), table["row"].to_pylist(), strict=True))
        contents = {place: _content_key(catalog.index(*place)) for place in set(places)}
        return {
            "name": np.array(names, np.uint64),
            "content": np.array([contents[place] for place in places], np.uint64),
        }

    def all_in_train(self) -> VideoStore:
        data = self.data
        catalogs = [VideoCatalog(data, split).table for split in data.splits]
        joined = pa.concat_tables(catalogs, promote_options="permissive").combine_chunks()
        content: dict[str, object] = {"catalogs": {"train": data.shards.put_table(joined)}}
        if "unreadable" in data.content:
            videos = data.shards.json(data.content["unreadable"])
            content["unreadable"] = data.shards.put_json(
                [["train", *video[1:]] for video in videos]
            )
        return with_only_train(data, **content)

    def labelled(self, trained: TrainedModel, path: str, job: Job) -> VideoStore:
        config = self.data.config
        labels = {key: getattr(config, key) for key in ("label_type", "label_column", "classes")}
        columns = {"path_column": config.path_column}
        store = job.ingest(self.data, **self._options_for(path) | labels | columns)
        job.findings.rejected.clear()  # they are counted as unreadable
        if bool(store.classes) != bool(self.data.classes):
            raise InputError(
                f"The labels of {path} are {'names' if store.classes else 'numbers or missing'}, "
                "unlike those of training. Write them as they were there."
            )
        return VideoObjective(store).all_in_train()

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        options = self._options_for(path)
        if keys := self.data.config.keys:
            options["keys"] = [key for key in keys if key != "label"]
        if buckets := self.data.config.buckets:  # a batch is to be the clips of one video
            options["buckets"] = [
                Bucket(size=bucket.size, clip_len=bucket.clip_len) for bucket in buckets
            ]
        store = job.ingest(self.data, **options)
        require_same_files(store, self.data)
        predict = functools.partial(self._predict, trained, self.describer(job))
        return plan_batches(store, _clips_in_video(store.config), predict, _VIDEOS_AT_ONCE)

    def _options_for(self, path: str) -> dict[str, Any]:
        """An index is read as in training, but needs no labels, splits or kept columns."""
        require_computable(self.data)
        config = self.data.config
        options: dict[str, Any] = {"index_paths": path, "max_bad_fraction": 1, "cache": "none"}
        options |= dict.fromkeys(("val_index_paths", "test_index_paths", "classes"), ())
        options |= config.for_new_samples()
        options |= sound.same_length(self.data.content, config)
        options |= dict.fromkeys(("path_column", "label_column", "split_column", "group_pattern"))
        options |= {"val_ratio": 0, "test_ratio": 0, "keep_video_index": True}
        options |= {"label_type": "none", "split_by_name": False}
        is_parquet = path.endswith(".parquet") and storage.stat(path)
        columns = parquet_columns(path) if is_parquet else []
        if columns == [PATH]:  # whole videos
            options |= dict.fromkeys(("path_template", *TIME_OPTIONS))
        if not options.get("path_template", config.path_template):
            options["video_root"] = None
        if "changed_defaults" not in self.data.manifest:  # it passed over the times in an index
            options["drop_columns"] = (*config.drop_columns, *USUAL_TIME_NAMES)
        if config.kept:
            entries = gather(RawConfig(config.given() | options).build(VideoConfig)).entries
            present = {key for entry in entries for key in entry.kept}
            options["keep_columns"] = {
                key: name for key, name in config.kept.items() if key in present
            }
        return options

    def _predict(
        self,
        trained: TrainedModel,
        describe: Describe,
        source: ClipSource | BucketedSource,
        videos: list[BatchSlice],
    ) -> Predictions:
        """Each batch has the clips of one video, whose scores are the mean of theirs."""
        numbers = []
        scores = []
        rejected = []
        for clips in videos:
            part, in_part = _part_with(source, clips)
            batch, failures = load_batch(part, in_part, trained.transform)
            if batch is None:
                rejected.append(failures[-1])
            else:
                numbers.append(clips.step)
                scores.append(to_numpy(trained(batch)).mean(axis=0))
        output = np.reshape(scores, (len(numbers), len(self.classes) or 1))
        table = pa.table(part.catalog.identify(numbers) | describe(output, len(numbers)))
        return Predictions(table, rejected)

    def request_columns(self, job: Job) -> list[Column]:
        config = self.data.config
        in_paths = PathTemplate(config.path_template).columns if config.path_template else []
        named = dict.fromkeys([*in_paths, *config.time_columns.values(), *config.kept.values()])
        others = [name for name in named if name not in (PATH, _VIDEO) and not is_position(name)]
        return [Column(PATH, pa.string()), Column(_VIDEO, pa.binary()), *map(Column, others)]

    def predict_request(self, rows: pa.Table, predict: Predict) -> pa.Table:
        """In the answer, `path` is as it was given. A video that was sent has its row's number."""
        template = self.data.config.path_template
        if template and not {PATH, _VIDEO} & set(rows.column_names):
            return predict(rows)
        column = chosen_column(rows, _VIDEO)
        if template and rows.num_columns > 1:
            raise InputError(f"Give `{column}` alone, or the columns of {template}.")
        with roots.scratch_folder() as folder:
            if column == PATH:
                uris = allowed_paths(rows)
                names = rows[PATH].to_pylist()
            else:
                names = [str(row) for row in range(rows.num_rows)]
                uris = []
                for name, content in zip(names, rows[_VIDEO].to_pylist(), strict=True):
                    # These will do for any image and any container.
                    suffix = "jpg" if stills.begins_as_still(content) else "mp4"
                    uris.append(storage.join(folder, f"{name}.{suffix}"))
                    storage.write_bytes(uris[-1], content)
            table = predict(rows.drop_columns(column).append_column(PATH, pa.array(uris)))
        return table.set_column(table.column_names.index(PATH), PATH, pa.array(names, pa.string()))

    @property
    def renamed_columns(self) -> dict[str, str]:
        return self.data.config.kept

    @property
    def extras(self) -> list[str]:
        return ["decord"] if self.data.config.decoder == "decord" else []


def _clips_in_video(config: VideoConfig) -> int:
    return config.clips_per_video * config.crops_per_clip


def _part_with(
    source: ClipSource | BucketedSource, clips: BatchSlice
) -> tuple[ClipSource, BatchSlice]:
    """Where the video is whose row is `clips.step`. So predictions keep the order of the input."""
    if isinstance(source, ClipSource):
        return source, clips
    for part in source.parts.values():
        assert isinstance(part, ClipSource)
        place = int(np.searchsorted(part.rows, clips.step))
        if clips.step in part.rows[place : place + 1]:
            return part, clips._replace(step=place)
    raise IndexError(f"No bucket has the video of row {clips.step}.")


def _content_key(index: FrameIndex) -> int:
    if stills.is_still(index):  # its one CRC-32 would collide among millions
        return int(stills.content_key(index)[:16], 16)
    return hash_text(checksum(index.packet_checksums.tobytes()))


def _with_only(data: VideoStore, split: str, flags: np.ndarray) -> VideoStore:
    """The store, with just the flagged videos in this split."""
    catalog = data.shards.put_table(VideoCatalog(data, split).table.filter(flags))
    catalogs = data.content["catalogs"] | {split: catalog}
    return data.with_split(split, int(flags.sum()), catalogs=catalogs)


class _Unreadable(NamedTuple):
    source: str
    label: Any
    failed_clips: int


def _unreadable_videos(
    data: VideoStore, split: str, skipped: Skipped, clips: int
) -> list[_Unreadable]:
    """The labelled ones that failed at ingest or in a pass, of which each has so many `clips`."""
    videos = []
    if "unreadable" in data.content:
        for video_split, path, label in data.shards.json(data.content["unreadable"]):
            if video_split == split:
                videos.append(_Unreadable(path, label, clips))
    failures = Counter(failure["source"] for failure in skipped)
    catalog = VideoCatalog(data, split)
    for number in range(data.splits[split] if failures else 0):
        video = catalog.video(number)
        source = catalog.describe(video)
        failed_clips = min(failures[source], clips)
        failures[source] -= failed_clips
        if failed_clips:
            videos.append(_Unreadable(source, video.label, failed_clips))
    return [video for video in videos if _is_labelled(video, data.config.label_type)]


def _is_labelled(video: _Unreadable, label_type: str) -> bool:
    if video.label is None:
        return False
    if label_type == "number":
        return not math.isnan(video.label)
    return label_type == "multi" or video.label >= 0
