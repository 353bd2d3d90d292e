"""How far a torch trial has come, and its loss and learning rate along the way."""

from dataclasses import dataclass, field
from typing import Self

from raydata.core.io import storage
from raydata.core.store.shards import read_json, write_json
from raydata.core.versions import Format
from raydata.sweeps.train.trials import Trial

CURVE_FORMAT = Format("training curve", 1)
_FILE = "curve.json"
_MAX_POINTS = 500


@dataclass
class Curve:
    """Steps count batches, over all epochs."""

    steps_in_epoch: int
    step: int = 0
    #: A step, the mean loss since the point before, and the learning rate.
    points: list[tuple[int, float, float]] = field(default_factory=list)
    #: The losses since the last point: their sum, and their number.
    losses: tuple[float, float] = (0, 0)

    def add(self, step: int, epochs: int, losses: tuple[float, float], rate: float) -> None:
        total = self.losses[0] + losses[0]
        count = self.losses[1] + losses[1]
        every = 1 + (epochs * self.steps_in_epoch - 1) // _MAX_POINTS
        if count and step // every > self.step // every:
            self.points.append((step, total / count, rate))
            total = count = 0
        self.step = step
        self.losses = (total, count)

    @property
    def latest_loss(self) -> float | None:
        if self.losses[1]:
            return self.losses[0] / self.losses[1]
        return self.points[-1][1] if self.points else None

    def write(self, trial: Trial) -> None:
        write_json(trial.path(_FILE), {**CURVE_FORMAT.header, "curve": vars(self)})

    @classmethod
    def read(cls, trial: Trial) -> Self | None:
        uri = trial.path(_FILE)
        if not trial.recipe.is_torch or storage.stat(uri) is None:
            return None
        saved = read_json(uri)
        CURVE_FORMAT.check(uri, saved)
        return cls(**saved["curve"])
