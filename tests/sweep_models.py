"""Models that misbehave on request, or write down what they are asked."""

import os
import signal
import time
from pathlib import Path

import ray
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import nn


class Probe(nn.Module):
    """With dropout and batch norm, so that a replay needs the randomness and the buffers too."""

    def __init__(self, data, fault=None, marker=None, blind=False, pause=0):
        super().__init__()
        if fault == "build":
            raise ValueError("cannot be built")
        self.fault, self.marker, self.blind, self.pause, self.steps = fault, marker, blind, pause, 0
        width = len(data.feature_names)
        self.layers = nn.Sequential(
            nn.Linear(width, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, len(data.classes))
        )

    def forward(self, batch):
        scores = self.layers(batch["features"] * (not self.blind))
        if not self.training:
            return scores
        self.steps += 1
        time.sleep(self.pause)
        last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        if self.marker and last:
            with open(self.marker, "a") as file:
                file.write(".")
            if self.steps == 1:
                Path(f"{self.marker}.node").write_text(ray.get_runtime_context().get_node_id())
            if self.fault == "kill" and Path(self.marker).stat().st_size == 14:
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "stop" and Path(self.marker).stat().st_size == 14:
                (next(Path(self.marker).parent.glob("out-stop/trials/*")) / "stop").touch()
                time.sleep(1)
        if self.fault == "raise" and last and self.steps == 3:
            raise KeyError("only on one rank")
        return scores * float("nan") if self.fault == "nan" and self.steps > 2 else scores


class Diarist(DecisionTreeClassifier):
    def __init__(self, diary=None, max_depth=None, pause=0):
        super().__init__(max_depth=max_depth, random_state=0)
        self.diary, self.pause = diary, pause

    def _note(self, what, rows):
        with open(f"{self.diary}/diary", "a") as file:
            file.write(f"{what} {self.max_depth} {len(rows)}\n")

    def fit(self, rows, targets):
        time.sleep(self.pause)
        self._note("fit", rows)
        return super().fit(rows, targets)

    def predict_proba(self, rows):
        self._note("predict", rows)
        return super().predict_proba(rows)


class Autoencoder(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.down, self.up = nn.Linear(2, 1), nn.Linear(1, 2)

    def forward(self, batch):
        return self.down(batch.transformed_features["v"] / 45)

    def loss(self, batch):
        return (self.up(self(batch)) - batch.transformed_features["v"] / 45).square().sum(1)
