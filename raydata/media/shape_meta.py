"""The shapes of a policy's observations and actions, which videos and episodes both fill."""

import math
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from raydata.core.config.base import MAX_SIDE, Config

#: The convention by which a mix compares the rates of videos and episodes.
RATE = "the steps in a second of a sample"


class Observation(Config):
    type: Literal["rgb", "low_dim"]
    shape: tuple[PositiveInt, ...]
    """`[height, width, 3]` for `rgb`."""


class Action(Config):
    shape: tuple[NonNegativeInt, ...]


class ShapeMeta(Config):
    obs: dict[str, Observation]
    action: Action

    @model_validator(mode="after")
    def _check_views(self) -> Self:
        shapes = {self.obs[key].shape for key in self.views}
        if len(shapes) != 1:
            raise ValueError(f"needs `rgb` keys that all have one shape, not {sorted(shapes)}")
        if (shape := shapes.pop())[2:] not in ((), (3,)) or len(shape) < 2:
            raise ValueError(f"an `rgb` shape is [height, width, 3], not {list(shape)}")
        if max(shape) > MAX_SIDE:
            raise ValueError(f"a side of {list(shape)} is past the limit of {MAX_SIDE:,}; lower it")
        return self

    @property
    def step_bytes(self) -> int:
        """Of one step's pictures, and of its other values as float32."""
        total = 4 * math.prod(self.action.shape)
        for observation in self.obs.values():
            if observation.type == "rgb":
                total += 3 * math.prod(observation.shape[:2])
            else:
                total += 4 * math.prod(observation.shape)
        return total

    @property
    def views(self) -> list[str]:
        return [key for key, observation in self.obs.items() if observation.type == "rgb"]
