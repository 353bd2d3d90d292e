"""A loader's checkpoint: a few integers, and what they are only valid for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from raydata.core.errors import StateError
from raydata.core.order.positions import EpochSpec

STATE_VERSION = 1


def make_state(fingerprint: str, spec: EpochSpec, epoch: int, step: int) -> dict[str, Any]:
    identity = {"store": fingerprint, **dataclasses.asdict(spec)}
    return {"format_version": STATE_VERSION, **identity, "epoch": epoch, "step": step}


def read_state(state: Any, fingerprint: str, spec: EpochSpec, steps: int) -> tuple[int, int]:
    """The epoch and step of a state that fits this loader."""
    own = make_state(fingerprint, spec, 0, 0)
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > STATE_VERSION:
        raise StateError(
            f"The state has format version {version}, and this raydata reads up to "
            f"{STATE_VERSION}. Upgrade raydata."
        )
    if version is None or not own.keys() <= state.keys():
        raise StateError("This is not a loader state. Pass what `state_dict()` returned.")
    differences = [
        f"{key} was {state[key]!r} and is now {value!r}"
        for key, value in own.items()
        if key not in ("epoch", "step") and state[key] != value
    ]
    if differences:
        raise StateError(
            f"The state cannot be replayed: {'; '.join(differences)}. Use the same data and "
            "settings, or start afresh without the state."
        )
    epoch, step = state["epoch"], state["step"]
    if not (isinstance(epoch, int) and isinstance(step, int) and epoch >= 0 and 0 <= step < steps):
        raise StateError(
            f"The state is at epoch {epoch!r}, step {step!r}, and an epoch has {steps} steps. "
            "Pass what `state_dict()` returned."
        )
    return epoch, step
