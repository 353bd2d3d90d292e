"""`decoder: decord`: the usual recipe, for those who need its exact pixels."""

import io

import numpy as np
import torch
from torchvision.transforms.functional import center_crop, resize

import decord  # isort: skip  (loaded before torch, its libraries crash torch's)

from raydata.core.errors import BadSample
from raydata.core.io import storage
from raydata.media.containers import open_video
from raydata.media.geometry import cover_size
from raydata.media.index import FrameIndex


def decode_clip(
    uri: str, index: FrameIndex, frames: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, float]:
    with open_video(uri) as reader:
        file = uri if storage.is_local(uri) else io.BytesIO(reader.read())
        try:
            pixels = decord.VideoReader(file, num_threads=1).get_batch(frames).asnumpy()
        except (decord.DECORDError, RuntimeError, IndexError, UnicodeError) as error:
            cause = str(error).strip().rpartition("\n")[2][-120:]
            raise BadSample(
                f"unsupported: decord cannot read it ({cause}); try `decoder: pyav`"
            ) from error
    clip = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    clip = center_crop(resize(clip, list(cover_size(pixels.shape[1:3], size))), list(size))
    return clip.permute(0, 2, 3, 1).contiguous().numpy(), reader.seconds
