"""A kind that can be swept, as another package would write it: from `raydata.ext` alone.

A file has a point on each line, as `x y side`.
"""

import functools
import io
from typing import Literal

import numpy as np
import pyarrow as pa
import torch

from raydata import ext

SIDES = ext.Kind(store="outside_kind:PointStore", objective="outside_kind:SideObjective")
HEIGHTS = ext.Kind(store="outside_kind:PointStore", objective="outside_kind:HeightObjective")


class PointConfig(ext.Config):
    kind: Literal["points"] = "points"
    path: ext.Location
    val_ratio: ext.Ratio = 0
    test_ratio: ext.Ratio = 0


def read_points(uri):
    return np.loadtxt(io.BytesIO(ext.read_bytes(uri)), np.float32, ndmin=2)


def keys_of(points):
    return np.array([int(ext.digest(point)[:15], 16) for point in points.tolist()], np.uint64)


class PointStore(ext.Store[PointConfig, dict]):
    config_type = PointConfig

    @classmethod
    def build(cls, config, run):
        files = ext.expand(config.path).files
        points = np.concatenate([read_points(file.uri) for file in files])
        places = keys_of(points) % 1000 / 1000
        masks = {"test": places < config.test_ratio, "val": places >= 1 - config.val_ratio}
        masks["train"] = ~(masks["test"] | masks["val"])
        parts = {split: points[mask] for split, mask in masks.items() if mask.any()}
        content = {split: run.shards.put_arrays(points=part) for split, part in parts.items()}
        return ext.Built(
            content=content,
            content_id=ext.digest(content),
            splits={split: len(part) for split, part in parts.items()},
            rows=len(points),
            sources=files,
        )

    def points(self, split):
        return self.shards.arrays(self.content[split])["points"]

    def source(self, spec):
        return PointSource(self.points(spec.split), spec)

    def _dataset(self, split):
        raise NotImplementedError


class PointSource(ext.BatchSource):
    def __init__(self, points, spec):
        super().__init__(spec, len(points))
        self.points = points
        self.shuffle = ext.Shuffle(self.total, spec)

    def batches(self, slices):
        for batch in slices:
            positions = ext.positions_of([batch], self.spec.global_batch_size)
            yield batch_of(self.points[self.shuffle.indices(batch.epoch, positions)])


def batch_of(points):
    return {"place": torch.tensor(points[:, :2]), "side": torch.tensor(points[:, -1]).long()}


class SideObjective(ext.Supervised):
    classes = ("left", "right")

    def targets(self, batch):
        return batch["side"]

    def sample_keys(self, split, earlier, job):
        return {"point": keys_of(self.data.points(split))}

    def batches_for(self, trained, split, job):
        points = self.data.points(split)
        yield batch_of(points if job.only is None else points[job.only])

    def plan_predictions(self, trained, path, job):
        uris = [file.uri for file in ext.expand(path).files]
        return functools.partial(self.predict_file, trained, self.describer(job)), uris

    def predict_file(self, trained, describe, uri):
        points = read_points(uri)
        return pa.table(describe(trained(batch_of(points)), len(points)))


class LargestError(ext.LearningTask):
    metrics = ("largest_error",)

    def is_minimised(self, metric):
        return True

    def loss(self, output, targets):
        return (output[:, 0] - targets).abs()

    def outcomes(self, output, targets):
        return {"error": self.loss(output, targets).numpy()}

    def summarise(self, outcomes):
        return {"largest_error": float(outcomes["error"].max())}


class HeightObjective(ext.Objective):
    task = LargestError()

    def targets(self, batch):
        return batch["place"][:, 1]

    def plan_predictions(self, trained, path, job):
        return functools.partial(self.predict_file, trained), [path]

    def predict_file(self, trained, uri):
        points = read_points(uri)
        is_whole = ~np.isnan(points).any(axis=1)
        output = trained(batch_of(points[is_whole]))[:, 0]
        rejected = [{"source": uri, "reason": "a point lacks a number"}] * int((~is_whole).sum())
        return ext.Predictions(pa.table(self.task.describe(output, len(output))), rejected)


class Line(torch.nn.Module):
    def __init__(self, data, outputs):
        super().__init__()
        self.linear = torch.nn.Linear(2, outputs)

    def forward(self, batch):
        return self.linear(batch["place"])
