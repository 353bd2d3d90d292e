"""Models that misbehave on request, or write down what they are asked."""

import os
import signal
import threading
import time
from pathlib import Path

import ray
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import nn


class Probe(nn.Module):
    """With dropout and batch norm, so that a replay needs the randomness and the buffers too.

    It notes each step in `marker`. After `free_steps`, its steps are slow until `gate` exists.
    Both are names in `folder`, since a file's path would put its size into the trial's name.
    """

    def __init__(
        self, data, fault=None, blind=False, folder=None, marker=None, gate=None, free_steps=0
    ):
        super().__init__()
        if fault == "build":
            raise ValueError("cannot be built")
        self.fault = fault
        self.marker = marker and f"{folder}/{marker}"
        self.blind = blind
        self.gate = gate and f"{folder}/{gate}"
        self.free_steps = free_steps
        self.steps = 0
        width = len(data.feature_names)
        self.layers = nn.Sequential(
            nn.Linear(width, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, len(data.classes))
        )

    def forward(self, batch):
        scores = self.layers(batch["features"] * (not self.blind))
        if not self.training:
            return scores
        self.steps += 1
        last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        if self.marker and last:
            with open(self.marker, "a") as file:
                file.write(".")
            if self.steps == 1:
                Path(f"{self.marker}.node").write_text(ray.get_runtime_context().get_node_id())
            if self.fault == "kill" and Path(self.marker).stat().st_size == 14:
                os.kill(os.getpid(), signal.SIGKILL)
        if self.gate and self.steps > self.free_steps and not os.path.exists(self.gate):
            time.sleep(0.6)
        if self.fault == "raise" and last and self.steps == 3:
            raise KeyError("only on one rank")
        return scores * float("nan") if self.fault == "nan" and self.steps > 2 else scores


class Diarist(DecisionTreeClassifier):
    def __init__(self, diary=None, max_depth=None, pause=0):
        super().__init__(max_depth=max_depth, random_state=0)
        self.diary = diary
        self.pause = pause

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
        self.down = nn.Linear(2, 1)
        self.up = nn.Linear(1, 2)

    def forward(self, batch):
        return self.down(batch.transformed_features["v"] / 45)

    def loss(self, batch):
        return (self.up(self(batch)) - batch.transformed_features["v"] / 45).square().sum(1)


class Plain(nn.Module):
    """Without randomness, and on SGD, which shows any error in the size of a gradient."""

    def __init__(self, data, pids=None, gate=None):
        super().__init__()
        self.linear = nn.Linear(len(data.feature_names), len(data.classes))
        self.gate = gate
        self.steps = 0
        if pids:
            with open(pids, "a") as file:
                file.write(f"{os.getpid()}\n")

    def forward(self, batch):
        self.steps += self.training
        if self.gate and self.steps > 25 and not os.path.exists(self.gate):
            time.sleep(0.3)
        return self.linear(batch["features"])

    def configure_optimizer(self, lr, weight_decay):
        return torch.optim.SGD(self.parameters(), lr, momentum=0.5)


class Complex(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(len(data.feature_names), 2, dtype=torch.cfloat))
        self.register_buffer("turn", torch.tensor(1j))

    def forward(self, batch):
        return (batch["features"].cfloat() @ self.weight * self.turn).real


class BadOptimizer(Plain):
    def configure_optimizer(self, lr, weight_decay):
        optimizer = super().configure_optimizer(lr, weight_decay)
        optimizer.register_step_pre_hook(lambda *_: 1 / 0)
        return optimizer


class Pretrained(nn.Module):
    """Reads a file when it is built. A lock keeps it from being pickled."""

    def __init__(self, data, file, lock=False):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.head = nn.Linear(4, 2)
        self.body.load_state_dict(torch.load(file))
        self.again = self.body
        self.lock = threading.Lock() if lock else None

    def forward(self, batch):
        return self.head(self.again(self.body(batch["features"])))


def noisy(sample, rng):
    return sample | {"features": sample["features"] + rng.normal(0, 0.1, 4).astype("float32")}


def doubled(sample, rng):
    return sample | {"features": 2 * sample["features"]}


def broken(sample, rng):
    raise KeyError("in a transform")


def scaled_logistic(degree=1):
    return make_pipeline(PolynomialFeatures(degree), StandardScaler(), LogisticRegression())
