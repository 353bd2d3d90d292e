"""Models on video clips."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError
from raydata.core.loader import tensors
from raydata.core.order.positions import BatchSlice
from raydata.core.source import LoadStats
from raydata.core.store.ingestion import Ingestion
from raydata.objectives.jobs import Job, Plan, TrainedModel, in_order, with_rejected
from raydata.objectives.supervised import Supervised
from raydata.video.config import VideoConfig
from raydata.video.inputs import gather
from raydata.video.source import ClipSource
from raydata.video.store import VideoStore

_VIDEOS_AT_ONCE = 8


class VideoObjective(Supervised):
    data: VideoStore
    split_keys = ("split_seed", "group_pattern", "test_ratio")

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

    def translate(self, trained: TrainedModel, split: str, job: Job) -> Iterator[Any]:
        theirs = trained.data.config
        options = {key: getattr(theirs, key) for key in VideoStore.batch_options}
        # A video that is too short for its clips is still in this split.
        options["on_short"] = "loop" if theirs.on_short == "reject" else theirs.on_short
        options["cache"] = theirs.cache if self.data.can_serve(theirs) else "none"
        columns = tensors.to_torch(self.columns_in(VideoObjective(trained.data).classes))
        for batch in job.batches(self.data.with_options(**options), split):
            yield batch | {"label": columns[batch["label"]]}

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        cleared: dict[str, Any] = {"val_index_paths": (), "test_index_paths": (), "classes": ()}
        cleared |= dict.fromkeys(("video_root", "path_column", "label_column", "group_pattern"))
        store = job.ingest(
            self.data,
            index_paths=path,
            val_ratio=0,
            test_ratio=0,
            max_bad_fraction=1,
            cache="none",
            **cleared,
        )
        clips = store.config.clips_per_video
        sources = {split: store.source(in_order(split, clips)) for split in store.splits}
        tickets = [
            (split, range(count)[start : start + _VIDEOS_AT_ONCE])
            for split, count in store.splits.items()
            for start in range(0, count, _VIDEOS_AT_ONCE)
        ]
        return functools.partial(self._predict, trained, sources), tickets

    def _predict(
        self, trained: TrainedModel, sources: dict[str, ClipSource], ticket: tuple[str, range]
    ) -> pa.Table:
        """A video's scores are the mean of its clips'."""
        split, videos = ticket
        source = sources[split]
        paths, scores, failed = [], [], []
        for video in videos:
            source.release()
            clips = BatchSlice(0, video, 0, source.spec.global_batch_size)
            stats = LoadStats()
            samples = [sample for _, sample in source.samples(clips, stats)]
            if samples:
                output = trained(source.finish(samples, len(samples), clips))
                paths.append(samples[0]["path"])
                scores.append(tensors.to_numpy(output).mean(axis=0))
            else:
                failed.append({key: stats.skipped[-1][key] for key in ("source", "reason")})
        found = self.describe(np.reshape(scores, (len(paths), len(self.classes))), len(paths))
        table = pa.table({"path": pa.array(paths, pa.string()), **found})
        return with_rejected(table, failed)
