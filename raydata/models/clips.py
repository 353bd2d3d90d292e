"""A model for video."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:
    from raydata.kinds.video.store import VideoStore


class ClipClassifier(nn.Module):
    """Classifies video clips with 3D convolutions, from their strongest response anywhere.

    Args:
        data: A store of `kind: video`.
        width: The channels of the first block. Each later block doubles them.
        blocks: The number of convolutions, each of which halves the picture.
    """

    def __init__(self, data: "VideoStore", width: int = 16, blocks: int = 2) -> None:
        super().__init__()
        meta = data.config.shape_meta
        self.view = meta.views[0] if meta else None
        self.layers = nn.Sequential()
        channels = 3
        for block in range(blocks):
            convolution = nn.Conv3d(channels, width << block, 3, stride=(1, 2, 2), padding=1)
            channels = convolution.out_channels
            self.layers.extend([convolution, nn.GroupNorm(1, channels), nn.ReLU()])
        self.head = nn.Linear(channels, data.num_classes or 1)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        clips = batch["obs"][self.view] if self.view else batch["video"]
        features = self.layers(clips.permute(0, 4, 1, 2, 3) / 127.5 - 1)
        scores: Tensor = self.head(features.amax(dim=(2, 3, 4)))
        return scores
