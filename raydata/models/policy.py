"""A model for robot episodes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raydata.core.errors import ConfigError
from raydata.models.columns import added_shapes, named_in_keys
from raydata.records import optional_keys
from raydata.records.optional_keys import DIM_MASK, OBS, PRESENT, OptionalKey

if TYPE_CHECKING:
    from raydata.kinds.episodes.store import EpisodeStore


class _Input(NamedTuple):
    """A key of a batch that the model could read."""

    #: Of what it sees in one sample.
    shape: tuple[int, ...]
    is_camera: bool
    is_default: bool
    #: Of a member of `obs`, the steps that it sees.
    steps: list[int] | None = None
    centre: np.ndarray | None = None


class BehaviourCloning(nn.Module):
    """Predicts actions with a small convolutional network for each camera, and an MLP.

    In a mix it also reads the `optional` keys of the other sources. An input that a sample lacks
    adds nothing, and padded dimensions of the actions come out as 0.

    Args:
        data: A store of `kind: episodes`.
        width: The width of each input's encoding, and of the MLP.
        inputs: The keys of the batch that it reads. By default they are the cameras, the keys that
            are named as observations or states, and the derived columns that `keys` names. With
            `shape_meta` they are its `obs`, of which it sees no step after the sample's own.
    """

    #: The steps that it sees of each member of `obs`. If there is none, it sees the first.
    seen_steps: dict[str, list[int]] | None = None
    action_name = "action"

    def __init__(self, data: "EpisodeStore", width: int = 128, inputs: Sequence[str] = ()) -> None:
        super().__init__()
        known = _inputs_of(data, inputs)
        action = data.layout.action
        self.in_obs = data.config.shape_meta is not None
        self.inputs = list(inputs) or [name for name in known if known[name].is_default]
        if action is None or not self.inputs or not set(self.inputs) <= known.keys():
            raise ConfigError(f"It needs an `action_key`, and `inputs` among: {', '.join(known)}")
        self.shape = action.sample_shape
        self.action_name = str(data.layout.action_name)
        self.seen_steps = {name: steps for name in self.inputs if (steps := known[name].steps)}
        self.encoders = nn.ModuleList(_encoder(known[name], width) for name in self.inputs)
        self.head = nn.Sequential(
            nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, math.prod(self.shape))
        )

    def forward(self, batch: dict[str, Any]) -> Tensor:
        encodings = []
        for name, encode in zip(self.inputs, self.encoders, strict=True):
            encoding = encode(self._seen(batch, name))
            if name + PRESENT in batch:
                encoding = encoding * batch[name + PRESENT][:, None]
            encodings.append(encoding)
        actions: Tensor = self.head(sum(encodings)).reshape(-1, *self.shape)
        mask = batch.get(self.action_name + DIM_MASK)
        if mask is None:
            return actions
        return actions * mask.reshape(len(mask), *[1] * (len(self.shape) - 1), -1)

    def _seen(self, batch: dict[str, Any], name: str) -> Any:
        if not self.in_obs or name not in batch[OBS]:
            return batch[name]
        return batch[OBS][name][:, self.seen_steps[name] if self.seen_steps else [0]]


def _inputs_of(data: "EpisodeStore", wanted: Sequence[str]) -> dict[str, _Input]:
    in_obs = data.config.shape_meta is not None
    inputs = {}
    for name, field in data.layout.fields.items():
        feature = data.features[field.key]
        steps = None
        shape = field.sample_shape
        if in_obs and field.offsets is not None:
            steps = np.flatnonzero(field.offsets <= 0).tolist() or [0]
            shape = (len(steps), *field.shape)
        is_observed = in_obs or _is_observed(name, feature["dtype"], field.is_camera)
        inputs[name] = _Input(
            shape=shape,
            is_camera=field.is_camera,
            is_default=is_observed and not feature.get("is_depth"),
            steps=steps,
            centre=None if field.is_camera else data.centre_for_float32(field.key),
        )
    # Only the store's files have these, and a registered model may be built again without them.
    columns = added_shapes(data) if data.config.keys or set(wanted) - inputs.keys() else {}
    named = named_in_keys(data, columns)
    for name, shape in columns.items():
        inputs[name] = _Input(shape=shape, is_camera=False, is_default=name in named)
    for key in optional_keys.of_store(data):
        if key["name"] not in inputs and key["dtype"] not in ("text", "list"):
            inputs[key["name"]] = _input_of_another_source(key, data, inputs)
    return inputs


def _input_of_another_source(
    key: OptionalKey, data: "EpisodeStore", inputs: dict[str, _Input]
) -> _Input:
    """Of a member of `obs` it sees the steps that it sees of a like one, or else the first."""
    shape = tuple(key["shape"])
    is_camera = key["dtype"] == "uint8" and len(shape) >= 3 and shape[-1] == 3
    if not key["in_obs"]:
        is_observed = _is_observed(key["name"], key["dtype"], is_camera)
        return _Input(shape=shape, is_camera=is_camera, is_default=is_observed)
    alike = (
        inputs[name].steps
        for name, field in data.layout.fields.items()
        if field.is_camera == is_camera and field.sample_shape[0] == shape[0]
    )
    steps = next(alike, None) or [0]
    return _Input(shape=(len(steps), *shape[1:]), is_camera=is_camera, is_default=True, steps=steps)


def _encoder(form: _Input, width: int) -> nn.Module:
    if form.is_camera:
        return _Camera(3 * math.prod(form.shape[:-3]), width)
    vector = _Vector(math.prod(form.shape), width)
    if form.centre is not None:
        vector.register_buffer("centre", torch.from_numpy(form.centre))
    return vector


def _is_observed(key: str, dtype: str, is_camera: bool) -> bool:
    """`next_obs/`, and Isaac Lab's `states/`, are recorded after the action, and give it away."""
    if key.startswith(("next", "states/")):
        return False
    if is_camera:
        return True
    return dtype.startswith("float") and key.startswith(("obs", "state", "agent_pos", "robot"))


class _Vector(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if hasattr(self, "centre"):
            input = input.double() - self.get_buffer("centre")
        return super().forward(input.reshape(len(input), -1).float())


class _Camera(nn.Module):
    """Gives where in the picture each of its features lies, as a spatial softmax does."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(channels, 16, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, stride=2, padding=1),
        )
        self.out = nn.Linear(32, width)

    def forward(self, frames: Tensor) -> Tensor:
        pictures = frames.movedim(-1, -3).reshape(len(frames), -1, *frames.shape[-3:-1])
        maps = self.features(pictures / 127.5 - 1)
        weights = maps.flatten(2).softmax(dim=2).reshape(maps.shape)
        rows, columns = (torch.linspace(-1, 1, n, device=maps.device) for n in maps.shape[2:])
        places: Tensor = self.out(torch.cat([weights.sum(3) @ rows, weights.sum(2) @ columns], 1))
        return places
