"""The options of augmentation in the decoder, and the crop that they give for some random bits."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from raydata.core.config.base import MAX_SIDE, Config, Ratio
from raydata.core.order.hashing import mix, unit
from raydata.media.crops import BOX_DRAWS, Crop, random_box

_Share = Annotated[float, Field(gt=0, le=1)]
_Aspect = Annotated[float, Field(ge=1 / MAX_SIDE, le=MAX_SIDE)]


class Augment(Config):
    """One draw holds for all frames of a clip."""

    random_resized_crop: bool = False
    """Stretch a random part of the whole frame to the clip's size, as torchvision does."""
    scale: tuple[_Share, _Share] = (0.08, 1.0)
    """The least and the most of the frame's area that the part has."""
    ratio: tuple[_Aspect, _Aspect] = (3 / 4, 4 / 3)
    """The least and the most of its width over its height."""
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
            low, high = value = getattr(self, name)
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
