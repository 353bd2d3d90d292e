"""A loader's checkpoint: a few integers, and what they are only valid for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from raydata.core.errors import StateError
from raydata.core.order.positions import EpochSpec
from raydata.core.versions import Format

STATE_FORMAT = Format("loader state", 1, StateError)
_NO_STATE = "This is not a loader state. Pass what `state_dict()` returned."


def make_state(fingerprint: str, spec: EpochSpec, epoch: int, step: int) -> dict[str, Any]:
    identity = {"store": fingerprint, **dataclasses.asdict(spec)}
    return {**STATE_FORMAT.header, **identity, "epoch": epoch, "step": step}


def read_state(state: Any, fingerprint: str, spec: EpochSpec, steps: int) -> tuple[int, int]:
    """The epoch and step of a state that fits this loader."""
    own = make_state(fingerprint, spec, 0, 0)
    if not isinstance(state, Mapping) or "format_version" not in state:
        raise StateError(_NO_STATE)
    STATE_FORMAT.check("The state", state)
    if not own.keys() <= state.keys():
        raise StateError(_NO_STATE)
    differences = [
        f"{key} was {state[key]!r} and is now {value!r}"
        for key, value in own.items()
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
