"""Models on video clips."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import pyarrow as pa

from raydata.core.config.base import RawConfig
from raydata.core.errors import ConfigError
from raydata.core.io import storage
from raydata.core.loader import tensors
from raydata.core.order.positions import BatchSlice
from raydata.core.store.ingestion import Ingestion
from raydata.formats.parquet import parquet_columns
from raydata.kinds.video import by_video, requests, scoring
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.inputs import gather
from raydata.kinds.video.source import ClipSource
from raydata.kinds.video.store import VideoStore
from raydata.tasks import multilabel
from raydata.tasks.base import UNREADABLE, Incomparable, Objective, Outcomes, SampleKeys
from raydata.tasks.jobs import (
    PATH,
    Column,
    Job,
    Plan,
    TrainedModel,
    in_order,
    load_batch,
    with_rejected,
)
from raydata.tasks.supervised import MISSED, WITH_MISSES, Supervised

_VIDEOS_AT_ONCE = 8


def _parquet_columns(path: str) -> list[str]:
    return parquet_columns(path) if path.endswith(".parquet") and storage.stat(path) else []


class VideoObjective(Supervised):
    data: VideoStore
    applies_transform = True

    @classmethod
    def given_splits(cls, config: VideoConfig, run: Ingestion) -> set[str]:
        unsplit = config.model_copy(update={"val_ratio": 0, "test_ratio": 0})
        return {entry.split for entry in gather(unsplit).entries}

    @property
    def classes(self) -> list[Any]:
        if not self.data.content["labelled"]:
            raise ConfigError("The videos have no labels. Use class folders, or label the index.")
        names = self.data.classes
        return names if len(names) == self.data.num_classes else list(range(self.data.num_classes))

    def targets(self, batch: Any) -> Any:
        return batch["label"]

    @property
    def _is_multi(self) -> bool:
        return self.data.config.label_type == "multi"

    @property
    def metrics(self) -> tuple[str, ...]:
        by_clip = multilabel.METRICS if self._is_multi and self.classes else super().metrics
        return *by_clip, *(by_video.PREFIX + name for name in by_clip)

    def is_minimised(self, metric: str) -> bool:
        return super().is_minimised(metric.removeprefix(by_video.PREFIX))

    def counts_misses(self, metric: str) -> bool:
        return not self._is_multi and metric.removeprefix(by_video.PREFIX) in WITH_MISSES

    def averages_classes(self, metric: str) -> bool:
        metric = metric.removeprefix(by_video.PREFIX)
        return metric == "map" or super().averages_classes(metric)

    @property
    def classifier(self) -> Self | None:
        return None if self._is_multi or not self.classes else self

    @property
    def for_evaluation(self) -> VideoStore:
        return self.data.with_options(keep_video_index=True)

    def loss(self, output: Any, batch: Any) -> Any:
        if self._is_multi:
            return multilabel.loss(output, batch["label"])
        return super().loss(output, batch)

    def judge(self, model: Any, batch: Any) -> Outcomes:
        output = model(batch)
        outcomes = self.judge_output(output, batch["label"])
        if "video_index" in batch:  # a transform may have left it out
            outcomes |= by_video.sums(self.data.manifest["content_id"], batch, output)
        return outcomes

    def judge_output(self, output: Any, targets: Any) -> Outcomes:
        if self._is_multi:
            return multilabel.judge(output, targets, len(self.classes))
        return super().judge_output(output, targets)

    def misses(self, split: str, skipped: list[dict[str, Any]], judge: Objective) -> Outcomes:
        config = judge.data.config
        clips = config.clips_per_video * config.crops_per_clip
        videos = scoring.unreadable_videos(self.data, split, skipped, clips)
        counts = [video.failed_clips for video in videos]
        sources = np.array([video.source for video in videos], object)
        if not isinstance(judge, VideoObjective) or judge.classifier is None:
            return {UNREADABLE: sources.repeat(counts)}
        labels = np.array([video.label for video in videos], np.int64)
        targets = self.columns_in(judge.classes)[labels]
        return {
            UNREADABLE: sources.repeat(counts),
            MISSED: targets.repeat(counts),
            by_video.PREFIX + MISSED: targets[np.equal(counts, clips)],
        }

    def _by_video(self, outcomes: Outcomes) -> Outcomes | None:
        means = by_video.means(outcomes)
        if means is None:
            return None
        missed = outcomes.get(by_video.PREFIX + MISSED, np.zeros(0, np.int64))
        return self.judge_output(*means) | {MISSED: missed}

    def count_samples(self, outcomes: Outcomes) -> int:
        """Clips of one video are too much alike to count for several."""
        return super().count_samples(self._by_video(outcomes) or outcomes)

    def classes_in(self, outcomes: Outcomes) -> frozenset[str]:
        if not self._is_multi:
            return super().classes_in(outcomes)
        columns = np.flatnonzero(outcomes["applies"][:, : len(self.classes)].any(axis=0))
        return frozenset(str(self.classes[column]) for column in columns.tolist())

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        videos = self._by_video(outcomes)
        if videos is None:
            return self._summarise(outcomes)
        # A threshold is fitted on whole videos, which is what `predict` applies it to.
        fitted = self.with_decision(self.fit_decision(videos))
        metrics = fitted._summarise(outcomes)
        for name, value in fitted._summarise(videos).items():
            if not name.startswith(by_video.PREFIX):
                metrics[by_video.PREFIX + name] = value
        if self.decision.is_rule and fitted.decision.threshold is not None:
            metrics["threshold"] = fitted.decision.threshold
        return metrics

    def _summarise(self, outcomes: Outcomes) -> dict[str, float]:
        return multilabel.summarise(outcomes) if self._is_multi else super().summarise(outcomes)

    def describe(self, outputs: Any, rows: int, top: int | None = None) -> dict[str, Any]:
        if self._is_multi:
            return multilabel.describe(outputs, rows, self.classes, top)
        return super().describe(outputs, rows, top)

    def sample_keys(self, split: str, earlier: Any, job: Job) -> SampleKeys:
        return scoring.video_keys(self.data, split)

    def translate(self, trained: TrainedModel, split: str, job: Job) -> Iterator[Any]:
        theirs = trained.data.config
        label_type = self.data.config.label_type
        if theirs.label_type != label_type:
            raise Incomparable(
                f"The model learned `label_type: {theirs.label_type}`, not `{label_type}`."
            )
        options = {key: getattr(theirs, key) for key in VideoStore.batch_options}
        # A video that is too short for its clips is still in this split.
        options["on_short"] = "loop" if theirs.on_short == "reject" else theirs.on_short
        options["cache"] = theirs.cache if self.data.can_serve(theirs) else "none"
        options["keep_video_index"] = True
        known = VideoObjective(trained.data).classes
        columns = tensors.to_torch(self.columns_in(known))
        data = scoring.only(self.data.with_options(**options), split, job.only)
        for batch in job.batches(data, split, trained.transform):
            label = batch["label"]
            if label_type == "class":
                label = columns[label]
            elif label_type == "multi":
                width = max(len(known), int(columns.max()) + 1)
                label = label[:, :1].clamp(max=0).repeat(1, width)
                label[:, columns[:-1]] = batch["label"]
            yield batch | {"label": label}

    @property
    def extras(self) -> list[str]:
        return ["decord"] if self.data.config.decoder == "decord" else []

    def request_columns(self, job: Job) -> list[Column]:
        return requests.columns(self.data.config)

    def predict_request(self, rows: pa.Table, predict: Callable[[Any], pa.Table]) -> pa.Table:
        return requests.answer(self.data.config, rows, predict)

    @property
    def renamed_columns(self) -> dict[str, str]:
        return self.data.config.kept

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        store = job.ingest(self.data, **self._options_for(path))
        clips = store.config.clips_per_video * store.config.crops_per_clip
        sources = {split: store.source(in_order(split, clips)) for split in store.splits}
        tickets = [
            (split, range(count)[start : start + _VIDEOS_AT_ONCE])
            for split, count in store.splits.items()
            for start in range(0, count, _VIDEOS_AT_ONCE)
        ]
        return functools.partial(self._predict, trained, self.describer(job), sources), tickets

    def _options_for(self, path: str) -> dict[str, Any]:
        """An index is read as in training, but needs no labels, splits or kept columns."""
        config = self.data.config
        options: dict[str, Any] = {"index_paths": path, "max_bad_fraction": 1, "cache": "none"}
        options |= dict.fromkeys(("val_index_paths", "test_index_paths", "classes"), ())
        options |= dict.fromkeys(("path_column", "label_column", "split_column", "group_pattern"))
        options |= {"val_ratio": 0, "test_ratio": 0, "keep_video_index": True}
        if columns := _parquet_columns(path):
            options["split_by_name"] = False
        if columns == [PATH]:  # whole videos
            options |= dict.fromkeys(("path_template", "start_column", "end_column"))
            options["duration_column"] = None
        if not options.get("path_template", config.path_template):
            options["video_root"] = None
        if config.label_type == "number":
            options["label_type"] = "class"
        if config.kept:
            entries = gather(RawConfig(config.given() | options).build(VideoConfig)).entries
            found = {key for entry in entries for key in entry.kept}
            options["keep_columns"] = {k: name for k, name in config.kept.items() if k in found}
        return options

    def _predict(
        self,
        trained: TrainedModel,
        describe: Any,
        sources: dict[str, ClipSource],
        ticket: tuple[str, range],
    ) -> pa.Table:
        """A video's scores are the mean of its clips'."""
        split, videos = ticket
        source = sources[split]
        done = []
        scores = []
        failed = []
        for video in videos:
            clips = BatchSlice(0, video, 0, source.spec.global_batch_size)
            batch, skipped = load_batch(source, clips, trained.transform)
            if batch is None:
                failed.append(skipped[-1])
            else:
                done.append(video)
                scores.append(tensors.to_numpy(trained(batch)).mean(axis=0))
        found = describe(np.reshape(scores, (len(done), len(self.classes) or 1)), len(done))
        return with_rejected(pa.table(source.catalog.identify(done) | found), failed)
