"""A loader's place: the state that saves it, and how a trainer's epochs map to it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from raydata.core.errors import StateError
from raydata.core.order.positions import EpochSpec
from raydata.core.store.shards import Format

STATE_FORMAT = Format("loader state", 1, StateError)
_NO_STATE = "This is not a loader state. Pass what `state_dict()` returned."


def make_state(fingerprint: str, spec: EpochSpec, epoch: int, step: int) -> dict[str, Any]:
    identity = {"store": fingerprint, **dataclasses.asdict(spec)}
    return {**STATE_FORMAT.header, **identity, "epoch": epoch, "step": step}


def read_state(state: object, fingerprint: str, spec: EpochSpec, steps: int) -> tuple[int, int]:
    """The epoch and step of a state that fits this loader."""
    expected = make_state(fingerprint, spec, 0, 0)
    if not isinstance(state, Mapping) or "format_version" not in state:
        raise StateError(_NO_STATE)
    STATE_FORMAT.check("The state", state)
    if not expected.keys() <= state.keys():
        raise StateError(_NO_STATE)
    differences = [
        f"{key} was {state[key]!r} and is now {value!r}"
        for key, value in expected.items()
        if key not in ("format_version", "epoch", "step") and state[key] != value
    ]
    if differences:
        raise StateError(
            f"The state cannot be replayed: {'; '.join(differences)}. Use the same data and "
            "settings, or start afresh without the state."
        )
    epoch = state["epoch"]
    step = state["step"]
    if not (isinstance(epoch, int) and isinstance(step, int) and epoch >= 0 and 0 <= step < steps):
        raise StateError(
            f"The state is at epoch {epoch!r}, step {step!r}, and an epoch has {steps} steps. "
            "Pass what `state_dict()` returned."
        )
    return epoch, step


class Place(NamedTuple):
    epoch: int
    step: int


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
