"""The arrays of a batch as pictures: frames, depth maps, latents and sound."""

import re
from typing import NamedTuple

import numpy as np

_MOST_FRAMES = 8
_LEAST_SIDE = 8
#: Latents are enlarged until their long side has about so many pixels.
_LATENT_SIDE = 96
_DEPTH = re.compile(r"(?i)depth")
_NO_READING = (128, 0, 0)
_WAVE_SIZE = (48, 896)
_WAVE_COLOUR = (30, 70, 160)
_NO_SOUND = 200


class Drawn(NamedTuple):
    #: uint8 `[samples, frames, height, width, 3]`.
    frames: np.ndarray
    #: How they differ from the values.
    notes: list[str]


def drawn(key: str, values: np.ndarray, mask: np.ndarray | None) -> Drawn | None:
    """None for what is no picture. `mask` is the batch's `KEY_mask`, if it has one."""
    if values.dtype.kind not in "uif" or not values.size:
        return None
    if key.rpartition(".")[2] == "audio" and values.ndim == 3:
        return _waves(values, mask)
    if _DEPTH.search(key) or values.dtype == np.uint16:
        maps = _depth_maps(values)
        if maps is not None:
            return _depth(maps)
    frames = _channels_last(values)
    if frames is not None:
        return _frames(frames)
    return _latents(values) if values.ndim in (4, 5) and values.dtype.kind == "f" else None


def _some_frames(frames: np.ndarray) -> Drawn:
    count = frames.shape[1]
    shown = np.unique(np.linspace(0, count - 1, _MOST_FRAMES).astype(int))
    notes = [f"{len(shown)} of its {count} frames are drawn"] if len(shown) < count else []
    return Drawn(frames[:, shown], notes)


def _channels_last(values: np.ndarray) -> np.ndarray | None:
    """`[B, T, H, W, 3]` from any usual order of a clip's axes, or of one picture's."""
    if values.ndim == 4:
        values = values[:, None]
    if values.ndim != 5:
        return None
    for channels in (3, 1):
        for axis in (4, 2, 1):
            frames = np.moveaxis(values, axis, 4)
            if frames.shape[4] == channels and min(frames.shape[2:4]) >= _LEAST_SIDE:
                return np.broadcast_to(frames, (*frames.shape[:4], 3))
    return None


def _stretched(values: np.ndarray) -> Drawn:
    """From black at the least finite value to white at the greatest."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)
    within = np.nan_to_num(values.astype(np.float64), nan=low).clip(low, high)
    shares = (within - low) / (high - low or 1)
    note = f"drawn from black at {low:.5g} to white at {high:.5g}"
    return Drawn(np.round(255 * shares).astype(np.uint8), [note])


def _frames(frames: np.ndarray) -> Drawn:
    some = _some_frames(frames)
    if frames.dtype == np.uint8:
        return some
    pixels, notes = _stretched(some.frames)
    return Drawn(pixels, some.notes + notes)


def _depth_maps(values: np.ndarray) -> np.ndarray | None:
    """`[B, T, H, W]`, whether or not they have an axis for time or for their one channel."""
    if values.dtype == np.uint8 and values.shape[-1] == 3:  # a camera that shows depth in colours
        return None
    sides = [side for side in values.shape[1:] if side > 1]
    if len(sides) not in (2, 3) or min(sides[-2:]) < _LEAST_SIDE:
        return None
    return values.reshape(len(values), -1, *sides[-2:])


def _depth(maps: np.ndarray) -> Drawn:
    some = _some_frames(maps)
    has_reading = np.isfinite(some.frames) & (some.frames != 0)
    greys, notes = _stretched(np.where(has_reading, some.frames, np.nan))
    pixels = np.where(has_reading[..., None], greys[..., None], np.array(_NO_READING, np.uint8))
    if not has_reading.all():
        notes.append("red where there is no reading")
    return Drawn(pixels, some.notes + notes)


def _latents(values: np.ndarray) -> Drawn:
    """`[B, C, H, W]` or `[B, C, T, H, W]`, as autoencoders give them."""
    if values.ndim == 4:
        values = values[:, :, None]
    channels = np.arange(3) % values.shape[1]
    some = _some_frames(np.moveaxis(values[:, channels], 1, 4))
    pixels, notes = _stretched(some.frames)
    zoom = max(_LATENT_SIDE // max(pixels.shape[2:4]), 1)
    enlarged = pixels.repeat(zoom, axis=2).repeat(zoom, axis=3)
    return Drawn(enlarged, ["its first channels are red, green and blue", *some.notes, *notes])


def _waves(audio: np.ndarray, mask: np.ndarray | None) -> Drawn:
    """`[B, C, S]`. Each column spans the least and the greatest value of its share of the time."""
    height, width = _WAVE_SIZE
    count = audio.shape[2]
    starts = np.arange(width) * count // width
    audio = np.nan_to_num(audio)
    peak = float(np.abs(audio).max())
    depths = np.round((1 - audio / (peak or 1)) * (height - 1) / 2)
    tops = np.minimum.reduceat(depths.min(axis=1), starts, axis=1)
    bottoms = np.maximum.reduceat(depths.max(axis=1), starts, axis=1)
    rows = np.arange(height)[:, None]
    pixels = np.full((len(audio), height, width, 3), 245, np.uint8)
    pixels[(tops[:, None] <= rows) & (rows <= bottoms[:, None])] = _WAVE_COLOUR
    notes = [f"drawn as a wave, whose peak is {peak:.3g}"]
    if mask is not None and mask.shape == (len(audio), count) and not mask.all():
        pixels.swapaxes(1, 2)[~mask[:, starts].astype(bool)] = _NO_SOUND
        notes.append("grey where there is no sound")
    return Drawn(pixels[:, None], notes)
