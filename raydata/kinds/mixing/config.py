"""The options of the `mix` kind."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    NonNegativeFloat,
    field_serializer,
    field_validator,
    model_validator,
)

from raydata.core.config.base import BATCHES, Config, Names, Ratio, Total, to_location
from raydata.core.store.base import Store
from raydata.records.splits import SplitKeys, Splits

Weights = dict[str, NonNegativeFloat]


class CarriedFunctions(Config):
    """Stands for a source in the config that a trained model takes along. No file can make one."""

    #: The source's `derive`, with its functions loaded.
    derive: dict[str, Any] = {}


class MixConfig(Config):
    """Samples of several stores in one batch."""

    kind: Literal["mix"] = "mix"
    sources: dict[str, Any]
    """For each name, a store's folder, a config's file, or a config. A config is ingested inside
    the mix's folder."""
    weights: Annotated[Weights, BATCHES] = {}
    """Each source's share of the samples, in any scale. By default the shares follow the sources'
    sizes."""
    schedule: Annotated[dict[Total, Weights], BATCHES] = {}
    """Other weights from given steps on, counted over all epochs: `{1000: {robot: 1, web: 0}}`."""
    ramp: Annotated[bool, BATCHES] = False
    """Move linearly from each set of weights to the next, instead of switching at once."""
    epoch_samples: Annotated[Total | None, BATCHES] = None
    """The samples in a shuffled epoch; by default as many as the sources have together."""
    by_class: bool = False
    """Make each class of the only source a source of its own, with a weight of 1 unless `weights`
    names it. The batch's `source` then has the classes."""
    drop_keys: Names = ()
    """Keys, groups or globs to leave out, such as a `label` that only some sources have."""
    optional: Names = ()
    """Keys, members of `obs` or globs that a source may lack. It then gives zeros, and decodes
    nothing for them. Batches get `KEY_present`, which is false for those samples."""
    check_names: bool = True
    """Refuse sources that give one number to two classes, or have one dimension's name at two
    places. Turn it off if a `transform` lines them up."""
    val_ratio: Ratio = 0
    """The share that goes to `val`, in sources that are configs and have no `val` of their own."""
    test_ratio: Ratio = 0
    """The share that goes to `test`, in the same way."""

    @property
    def splits(self) -> Splits:
        return Splits(val=self.val_ratio, test=self.test_ratio, keys=SplitKeys(seed=None))

    @field_validator("sources")
    @classmethod
    def _check_sources(cls, sources: dict[str, Any]) -> dict[str, Any]:
        if not sources:
            raise ValueError("is empty; name at least one")
        for name, source in sources.items():
            if not re.fullmatch(r"\w[\w .-]*", name):
                raise ValueError(f"{name!r} cannot name a folder; use letters, digits, - and _")
            if not isinstance(source, str | os.PathLike | Mapping | Config | Store):
                raise ValueError(
                    f"{name!r} should be a store or a config, not {source!r:.60}; a dataset goes "
                    "through raydata.from_dataset"
                )
        return {name: to_location(source) for name, source in sources.items()}

    @field_serializer("sources")
    def _name_sources(self, sources: dict[str, Any]) -> dict[str, str]:
        """A config may hold secrets and code. Its own store has what can be kept of it."""
        return {
            name: source if isinstance(source, str) else name for name, source in sources.items()
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.by_class and len(self.sources) > 1:
            raise ValueError("`by_class` takes one source; remove the others")
        if both := sorted({*self.optional} & {*self.drop_keys}):
            raise ValueError(f"{both[0]!r} is in both `optional` and `drop_keys`; keep one")
        if self.ramp and not self.schedule:
            raise ValueError("`ramp` needs a `schedule`")
        return self
