"""A pretrained image model from timm, on each frame of a clip. `backbone.yaml` sweeps over it."""

from typing import Any

import numpy as np
import timm
from torch import Tensor, nn

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def normalise(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return sample | {"video": (sample["video"] / np.float32(255) - MEAN) / STD}


def jitter(sample: dict[str, Any], rng: np.random.Generator, strength: float = 0.2) -> Any:
    """One change of colour for the whole clip."""
    gains = rng.uniform(1 - strength, 1 + strength, 3).astype(np.float32)
    return normalise(sample | {"video": (sample["video"] * gains).clip(0, 255)}, rng)


class Frames(nn.Module):
    def __init__(self, data: Any, backbone: str, weights: str | None = None) -> None:
        """`weights` is a file, in place of a download from the Hugging Face hub."""
        super().__init__()
        self.backbone = timm.create_model(
            backbone,
            pretrained=True,
            pretrained_cfg_overlay={"file": weights} if weights else None,
            num_classes=data.num_classes,
        )

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        clips = batch["video"].permute(0, 1, 4, 2, 3)
        scores: Tensor = self.backbone(clips.flatten(0, 1))
        return scores.unflatten(0, clips.shape[:2]).mean(dim=1)
