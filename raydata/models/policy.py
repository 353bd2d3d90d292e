"""A model for robot episodes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from raydata.core.errors import ConfigError

if TYPE_CHECKING:
    from raydata.kinds.episodes.store import EpisodeStore


class BehaviourCloning(nn.Module):
    """Predicts actions with a small convolutional network for each camera, and an MLP.

    Args:
        data: A store of `kind: episodes`.
        width: The width of each input's encoding, and of the MLP.
        inputs: The keys of the batch that it reads. By default they are the cameras and the keys
            that are named as observations or states. With `shape_meta` they are its `obs`, of which
            it sees the first step.
    """

    def __init__(self, data: "EpisodeStore", width: int = 128, inputs: Sequence[str] = ()) -> None:
        super().__init__()
        fields = data.layout.fields
        action = data.layout.action
        self.in_obs = data.config.shape_meta is not None
        self.inputs = list(inputs) or [
            name
            for name, field in fields.items()
            if self.in_obs or _is_observed(name, data.features[name]["dtype"], field.is_camera)
        ]
        if action is None or not self.inputs or not set(self.inputs) <= fields.keys():
            raise ConfigError(f"It needs an `action_key`, and `inputs` among: {', '.join(fields)}")
        self.shape = action.sample_shape
        self.encoders = nn.ModuleList()
        for field in (fields[name] for name in self.inputs):
            steps = 1 if self.in_obs or field.offsets is None else len(field.offsets)
            if field.is_camera:
                self.encoders.append(_Camera(3 * steps, width))
            else:
                vector = _Vector(steps * math.prod(field.shape), width)
                if (centre := data.centre_for_float32(field.key)) is not None:
                    vector.register_buffer("centre", torch.from_numpy(centre))
                self.encoders.append(vector)
        self.head = nn.Sequential(
            nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, math.prod(self.shape))
        )

    def forward(self, batch: dict[str, Any]) -> Tensor:
        values = (batch["obs"][name][:, 0] if self.in_obs else batch[name] for name in self.inputs)
        joined = sum(encode(value) for encode, value in zip(self.encoders, values, strict=True))
        actions: Tensor = self.head(joined).reshape(-1, *self.shape)
        return actions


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
