"""The options of frames and sound: augmentation, audio, and the shapes of a policy's data."""

import math
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from raydata.core.config.base import MAX_SIDE, Config, Ratio
from raydata.core.order.hashing import mix, unit
from raydata.media.crops import BOX_DRAWS, Crop, random_box

#: The convention by which a mix compares the rates of videos and episodes.
RATE = "the steps in a second of a sample"
_Share = Annotated[float, Field(gt=0, le=1)]
_Duration = Annotated[float, Field(gt=0, le=3600)]
_Aspect = Annotated[float, Field(ge=1 / MAX_SIDE, le=MAX_SIDE)]


class Augment(Config):
    """Random crops and flips. All frames of a clip get the same ones."""

    random_resized_crop: bool = False
    """Stretch a random part of the whole frame to the clip's size. The part is chosen as by
    torchvision's `RandomResizedCrop`, with its edges on even pixels."""
    scale: tuple[_Share, _Share] = (0.08, 1.0)
    """The smallest and the largest share of the frame's area that the part covers."""
    ratio: tuple[_Aspect, _Aspect] = (3 / 4, 4 / 3)
    """The smallest and the largest ratio of the part's width to its height."""
    flip: Ratio = 0
    """The chance that a clip is mirrored left to right. 0.5 is usual."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_certain_flip(cls, values: object) -> object:
        if isinstance(values, dict) and values.get("flip") is True:
            raise ValueError("`flip` is a chance, and true would mirror every clip; write 0.5")
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("scale", "ratio"):
            value = getattr(self, name)
            low, high = value
            if low > high:
                raise ValueError(f"`{name}` is [least, most]; write [{high}, {low}]")
            if value != Augment.model_fields[name].default and not self.random_resized_crop:
                raise ValueError(f"`{name}` needs `random_resized_crop: true`")
        return self

    def draw(self, shown_size: tuple[int, int], bits: int) -> Crop:
        draws = unit(mix(np.uint64(bits), np.arange(1 + BOX_DRAWS)))
        box = None
        if self.random_resized_crop:
            box = random_box(shown_size, self.scale, self.ratio, draws[1:])
        return Crop(box, flip=bool(draws[0] < self.flip))


class Audio(Config):
    """The sound of each clip, from the start of its first frame to the end of its last."""

    rate: Annotated[int, Field(ge=1000, le=384_000)] = 16_000
    """The samples in a second. Sound at another rate is resampled."""
    channels: Literal[1, 2] = 1
    """Stereo becomes mono by its mean, and mono becomes stereo by a copy. Surround sound is mixed
    down with FFmpeg's weights."""
    seconds: _Duration | tuple[_Duration, ...] | None = None
    """The length of `audio`, or a list with one for each bucket. The sound of a longer clip is cut
    at its end, and that of a shorter one is padded. By default it is the longest that a clip of the
    store can last."""
    track: NonNegativeInt | None = None
    """Which of a file's sound tracks to read, from 0; by default the one that FFmpeg finds best. A
    file with fewer tracks counts as one without sound."""


class Observation(Config):
    type: Literal["rgb", "low_dim"]
    """`rgb` for a camera, or `low_dim` for numbers."""
    shape: tuple[PositiveInt, ...]
    """The shape of one step, which for `rgb` is `[height, width, 3]`."""


class Action(Config):
    shape: tuple[NonNegativeInt, ...]
    """The shape of one step's action."""


class ShapeMeta(Config):
    obs: dict[str, Observation]
    """The type and the shape of each observation. All `rgb` keys need the same shape."""
    action: Action
    """The shape of the actions."""

    @model_validator(mode="after")
    def _check_views(self) -> Self:
        shapes = {self.obs[key].shape for key in self.views}
        if len(shapes) != 1:
            raise ValueError(f"needs `rgb` keys that all have one shape, not {sorted(shapes)}")
        shape = shapes.pop()
        if shape[2:] not in ((), (3,)) or len(shape) < 2:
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
