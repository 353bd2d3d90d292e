"""Models on video clips."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.config.base import RawConfig
from raydata.core.errors import ConfigError
from raydata.core.loader import tensors
from raydata.core.order.positions import BatchSlice
from raydata.core.source import LoadStats
from raydata.core.store.ingestion import Ingestion
from raydata.objectives import multilabel
from raydata.objectives.base import Incomparable, Outcomes
from raydata.objectives.jobs import Job, Plan, TrainedModel, in_order, with_rejected
from raydata.objectives.supervised import Supervised
from raydata.video.config import VideoConfig
from raydata.video.inputs import gather
from raydata.video.source import ClipSource
from raydata.video.store import VideoStore

_VIDEOS_AT_ONCE = 8


class VideoObjective(Supervised):
    data: VideoStore
    split_keys = (
        "split_seed",
        "group_pattern",
        "test_ratio",
        "test_index_paths",
        "split_column",
        "split_by_name",
    )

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
        return multilabel.METRICS if self._is_multi and self.classes else super().metrics

    def loss(self, output: Any, batch: Any) -> Any:
        if self._is_multi:
            return multilabel.loss(output, batch["label"])
        return super().loss(output, batch)

    def judge(self, model: Any, batch: Any) -> Outcomes:
        if self._is_multi:
            return multilabel.judge(model(batch), batch["label"], len(self.classes))
        return super().judge(model, batch)

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        return multilabel.summarise(outcomes) if self._is_multi else super().summarise(outcomes)

    def describe(self, outputs: Any, rows: int, top: int | None = None) -> dict[str, Any]:
        if self._is_multi:
            return multilabel.describe(outputs, rows, self.classes, top)
        return super().describe(outputs, rows, top)

    def translate(self, trained: TrainedModel, split: str, job: Job) -> Iterator[Any]:
        theirs, label_type = trained.data.config, self.data.config.label_type
        if theirs.label_type != label_type:
            raise Incomparable(
                f"The model learned `label_type: {theirs.label_type}`, not `{label_type}`."
            )
        options = {key: getattr(theirs, key) for key in VideoStore.batch_options}
        # A video that is too short for its clips is still in this split.
        options["on_short"] = "loop" if theirs.on_short == "reject" else theirs.on_short
        options["cache"] = theirs.cache if self.data.can_serve(theirs) else "none"
        known = VideoObjective(trained.data).classes
        columns = tensors.to_torch(self.columns_in(known))
        for batch in job.batches(self.data.with_options(**options), split):
            label = batch["label"]
            if label_type == "class":
                label = columns[label]
            elif label_type == "multi":
                width = max(len(known), int(columns.max()) + 1)
                label = label[:, :1].clamp(max=0).repeat(1, width)
                label[:, columns[:-1]] = batch["label"]
            yield batch | {"label": label}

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
        options |= {"val_ratio": 0, "test_ratio": 0}
        if not config.path_template:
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
        done, scores, failed = [], [], []
        for video in videos:
            source.release()
            clips = BatchSlice(0, video, 0, source.spec.global_batch_size)
            stats = LoadStats()
            samples = [sample for _, sample in source.samples(clips, stats)]
            if samples:
                output = trained(source.finish(samples, len(samples), clips))
                done.append(video)
                scores.append(tensors.to_numpy(output).mean(axis=0))
            else:
                failed.append({key: stats.skipped[-1][key] for key in ("source", "reason")})
        found = describe(np.reshape(scores, (len(done), len(self.classes) or 1)), len(done))
        return with_rejected(pa.table(source.catalog.identify(done) | found), failed)
