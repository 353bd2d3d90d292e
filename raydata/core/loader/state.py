"""A loader's place: the state that saves it, and how a trainer's epochs map to it."""

import copy
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from raydata.core.config.base import MAX_EPOCH
from raydata.core.errors import ConfigError, StateError
from raydata.core.order.positions import EpochSpec, Place
from raydata.core.store.lineage import Identity
from raydata.core.store.shards import Format

#: Version 2 has a history. A state without one is written as version 1.
STATE_FORMAT = Format("loader state", 2, StateError)
#: The key of the changes and exclusions, in a state that has any.
HISTORY = "history"
NO_STATE = "This is not a loader state. Pass what `state_dict()` returned."
_SETTINGS = ("split", "seed", "global_batch_size", "shuffle", "drop_last")

OnChange = Literal["refuse", "continue"]


def make_state(
    identity: Identity, spec: EpochSpec, place: Place, history: Mapping[str, Any]
) -> dict[str, Any]:
    state = {
        "format_version": STATE_FORMAT.version if history else 1,
        "store": identity["store"],
        **{key: getattr(spec, key) for key in _SETTINGS},
        **place._asdict(),
        "data": {key: value for key, value in identity.items() if key != "store"},
    }
    return copy.deepcopy(state | {HISTORY: history} if history else state)


def other_settings(state: object, spec: EpochSpec) -> list[str]:
    """In words, how the loader that saved a state differed from this one, apart from its store."""
    if not isinstance(state, Mapping) or "format_version" not in state:
        raise StateError(NO_STATE)
    version = STATE_FORMAT.check("The state", state)
    required = {"store", *_SETTINGS, *Place._fields, *([HISTORY] if version > 1 else [])}
    if not required <= state.keys() or not isinstance(state.get("data", {}), Mapping):
        raise StateError(NO_STATE)
    return [
        f"{key} was {state[key]!r} and is now {getattr(spec, key)!r}"
        for key in _SETTINGS
        if state[key] != getattr(spec, key)
    ]


def identity_in(state: Mapping[str, Any]) -> Identity:
    identity: Identity = {"store": state["store"], **state.get("data", {})}
    return identity


def place_in(state: Mapping[str, Any]) -> Place:
    place = Place(state["epoch"], state["step"])
    if not all(isinstance(number, int) and number >= 0 for number in place):
        raise StateError(
            f"The state is at epoch {place.epoch!r}, step {place.step!r}. Pass what "
            "`state_dict()` returned."
        )
    return place


def as_count(name: str, value: Any) -> int:
    """An epoch or a step, as a user or a state gave it."""
    if not hasattr(value, "__index__") or value < 0:
        raise ConfigError(f"{name}={value!r} is not a whole number of 0 or more.")
    if value > MAX_EPOCH:
        raise ConfigError(f"{name}={value!r} is past the limit of {MAX_EPOCH:,}; lower it.")
    return operator.index(value)


@dataclass
class TrainerEpochs:
    """Where a loader goes when a trainer announces an epoch through `sampler.set_epoch`.

    Usually that is the epoch's first step, so that a pass which was cut short starts again. But a
    restored place is kept, and later epochs count on from it: Lightning counts an epoch that
    `max_steps` cut short as finished, and may announce one in which it then takes no batch.

    A trainer that reports its steps is followed more closely, through `held` and `trained`.
    """

    #: The loader's epoch minus the trainer's.
    offset: int = 0
    #: Whether no batch has been trained on since the place was last restored.
    restored: bool = False
    #: The latest epoch announced since then.
    announced: int | None = None
    #: The passes finished within the trainer's epoch, by a loader that is shorter than another.
    laps: int = 0
    #: Where the trainer takes its next batch, whatever else reads from the loader meanwhile.
    held: Place | None = None
    #: The place after the last batch whose step has finished, which is what a state must hold.
    trained: Place | None = None

    def restore(self, laps: int = 0) -> None:
        self.restored = True
        self.announced = None
        self.laps = laps

    def begin(self, announced: int, place: Place) -> Place:
        """The new place of a loader that is at `place`."""
        if not self.restored:
            self.laps = 0
            return Place(max(announced + self.offset, 0), 0)
        place = self.trained or place
        under_way = place.step or self.laps
        if under_way and self.announced not in (None, announced):  # the trainer wants no more of it
            place = Place(place.epoch - self.laps + 1, 0)
            self.laps = 0
        self.announced = announced
        self.offset = place.epoch - self.laps - announced
        return place

    def moved(self, place: Place) -> None:
        """The loader was sent to `place`, and so the trainer goes on from there."""
        if self.trained is not None:
            self.trained = place
        if self.held is not None:
            self.held = place

    def handed_out(self) -> None:
        if self.trained is None:
            self.restored = False
            self.laps = 0

    def finish_step(self, place: Place, *, ends_epoch: bool) -> None:
        """The trainer is done with the batches before `place`, and perhaps with its epoch."""
        assert self.trained is not None
        began = self.trained.epoch - self.laps
        self.trained = Place(began + 1, 0) if ends_epoch else place
        self.laps = 0 if ends_epoch else place.epoch - began
        self.restored = False
