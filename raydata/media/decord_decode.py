"""`decoder: decord`: the usual recipe, for those who need its exact pixels."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from torchvision.transforms.functional import crop as cut
from torchvision.transforms.functional import resize

import decord  # isort: skip  (loaded before torch, its libraries crash torch's)

from raydata.core.cluster.isolation import empty_result
from raydata.core.errors import BadSample
from raydata.core.io import storage
from raydata.media.crops import CENTRE, Crop, place
from raydata.media.ffmpeg import open_video
from raydata.media.index import FrameIndex


def decode_clip(
    uri: str,
    index: FrameIndex,
    frames: np.ndarray,
    size: tuple[int, int],
    crops: Sequence[Crop] = (CENTRE,),
) -> tuple[np.ndarray, float]:
    if index.image_names:
        raise BadSample("unsupported: decord reads no folder of images; use `decoder: pyav`")
    with open_video(uri, index.member_offset, index.member_size) as reader:
        by_name = storage.is_local(uri) and not index.member_size
        file = uri if by_name else io.BytesIO(reader.read())
        try:
            pixels = decord.VideoReader(file, num_threads=1).get_batch(frames).asnumpy()
        except (decord.DECORDError, RuntimeError, IndexError, UnicodeError) as error:
            while by_name and reader.read(1 << 22):
                pass  # decord read the file by itself, and reports a failing disk as a bad format
            cause = str(error).strip().rpartition("\n")[2][-120:]
            raise BadSample(
                f"unsupported: decord cannot read it ({cause}); try `decoder: pyav`"
            ) from error
    result = empty_result((len(frames), *size, 3))
    clips = zip(np.split(result, len(crops)), np.split(pixels, len(crops)), crops, strict=True)
    for clip, decoded, crop in clips:
        for out, scaled in zip(clip, _scale(decoded, crop, size), strict=True):
            place(out, scaled, crop)
    return result, reader.seconds


def _scale(pixels: np.ndarray, crop: Crop, size: tuple[int, int]) -> np.ndarray:
    clip = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    whole = pixels.shape[1:3]
    if crop.box is not None:
        clip = cut(clip, *crop.box.in_pixels(whole))
    clip = resize(clip, list(crop.scaled_size(whole, size)))
    return clip.permute(0, 2, 3, 1).numpy()
