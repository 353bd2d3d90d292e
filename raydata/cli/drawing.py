"""A batch as one picture: a row of frames for each sample, under its other values."""

import functools
import io
import itertools
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from raydata.core.errors import ConfigError
from raydata.core.findings import printable
from raydata.core.io import storage
from raydata.core.loader.tensors import is_tensor, to_numpy

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_FORMATS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG"}
_MOST_FRAMES = 8
_GAP = 2
_CAPTION_HEIGHT = 20
_LEAST_WIDTH = 900
_LEAST_SIDE = 8
_FONT_SIZE = 13


def format_of(out: str) -> str:
    suffix = storage.name(out).rpartition(".")[2].lower()
    if suffix not in _FORMATS:
        raise ConfigError(f"{out} should end in .png or .jpg. Rename it.")
    return _FORMATS[suffix]


def draw(batch: object, classes: Sequence[object], out: str, picture_format: str) -> list[str]:
    """Writes the picture, and returns a line on each key of the batch."""
    members = dict(_leaves(batch, ""))
    clips = {}
    notes = []
    for key, value in members.items():
        if not isinstance(value, np.ndarray):
            notes.append(f"{key}: {type(value).__name__}")
            continue
        notes.append(f"{key}: {value.dtype} {list(value.shape)}")
        frames = _channels_last(value)
        if frames is not None:
            shown = np.unique(np.linspace(0, frames.shape[1] - 1, _MOST_FRAMES).astype(int))
            clips[key] = _as_bytes(frames[:, shown])
            if len(shown) < frames.shape[1]:
                notes[-1] += f"; {len(shown)} of its {frames.shape[1]} frames are drawn"
            if value.dtype != np.uint8:
                notes[-1] += (
                    f"; drawn from black at {value.min():.3g} to white at {value.max():.3g}"
                )
    if not clips:
        raise ConfigError(f"The batch has no frames to draw, only {'; '.join(notes)}.")
    others = {key: value for key, value in members.items() if key not in clips}
    rows = [
        (_caption(others, sample, classes, key if len(clips) > 1 else None), drawn[sample])
        for sample in range(len(next(iter(clips.values()))))
        for key, drawn in clips.items()
    ]
    if not all(_font_for(character) for caption, _ in rows for character in caption):
        notes.append(
            "Characters that no installed font has are drawn as \\u codes. Install fontconfig "
            "and the Noto fonts to see them."
        )
    buffer = io.BytesIO()
    _compose(rows).save(buffer, picture_format)
    storage.write_bytes(storage.absolute(out), buffer.getvalue())
    return notes


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, member in value.items():
            name = printable(str(key), lines=False)
            yield from _leaves(member, f"{path}.{name}" if path else name)
    else:
        yield path or "batch", to_numpy(value) if is_tensor(value) else value


def _channels_last(value: np.ndarray) -> np.ndarray | None:
    """`[B, T, H, W, 3]` from any usual order of a clip's axes, or of one picture's."""
    if value.ndim == 4:
        value = value[:, None]
    if value.ndim != 5:
        return None
    for channels in (3, 1):
        for axis in (4, 2, 1):
            frames = np.moveaxis(value, axis, 4)
            if frames.shape[4] == channels and min(frames.shape[2:4]) >= _LEAST_SIDE:
                return np.broadcast_to(frames, (*frames.shape[:4], 3))
    return None


def _as_bytes(frames: np.ndarray) -> np.ndarray:
    if frames.dtype == np.uint8:
        return frames
    values = np.nan_to_num(frames.astype(np.float32))
    return np.round(255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)


def _caption(
    members: dict[str, Any], sample: int, classes: Sequence[object], view: str | None
) -> str:
    parts = [view] if view else []
    for key, values in members.items():
        value = values[sample]
        if key == "path":
            value = "/".join(value.split("/")[-2:])
        elif key == "label":
            value = _label(value, classes)
        elif isinstance(value, np.ndarray):
            if value.ndim != 1 or value.dtype.kind != "i" or not len(value):
                continue
            value = f"{value[0]} to {value[-1]}" if (np.diff(value) >= 0).all() else value.tolist()
        parts.append(f"{key}: {value!s:.80}")
    return printable("    ".join(parts), lines=False)


def _label(value: Any, classes: Sequence[object]) -> object:
    names = dict(enumerate(classes))
    if np.ndim(value) == 1:
        return ", ".join(str(names.get(at, at)) for at in np.flatnonzero(value > 0).tolist())
    return names.get(int(value), value) if isinstance(value, np.integer) else value


def _compose(rows: list[tuple[str, np.ndarray]]) -> Image.Image:
    width = max(len(frames) * (frames.shape[2] + _GAP) for _, frames in rows)
    height = sum(_CAPTION_HEIGHT + frames.shape[1] for _, frames in rows)
    picture = Image.new("RGB", (max(width, _LEAST_WIDTH), height), "white")
    pen = ImageDraw.Draw(picture)
    top = 0
    for caption, frames in rows:
        _write(pen, caption, baseline=top + _GAP + _FONT_SIZE)
        top += _CAPTION_HEIGHT
        for number, frame in enumerate(frames):
            picture.paste(Image.fromarray(frame), (number * (frames.shape[2] + _GAP), top))
        top += frames.shape[1]
    return picture


def _write(pen: ImageDraw.ImageDraw, caption: str, baseline: int) -> None:
    left: float = _GAP
    for font, characters in itertools.groupby(caption, _font_for):
        text = "".join(characters)
        if font is None:
            text = text.encode("ascii", "backslashreplace").decode()
            font = _load_font(None)
        pen.text((left, baseline), text, "black", font, anchor="ls")
        left += pen.textlength(text, font)


@functools.cache
def _font_for(character: str) -> Font | None:
    """Pillow's own font has little more than ASCII, so fontconfig finds one for the rest."""
    if character.isascii():
        return _load_font(None)
    if not shutil.which("fc-list"):
        return None
    pattern = f":charset={ord(character):x}:outline=true:color=false:slant=roman:weight=regular"
    listed = subprocess.run(
        ["fc-list", "--format=%{file}\\n", pattern], capture_output=True, text=True
    )
    paths = listed.stdout.splitlines()
    if not paths:
        return None
    plainest = min(paths, key=lambda path: ("Sans" not in path, len(path)))
    return _load_font(plainest)


@functools.cache
def _load_font(path: str | None) -> Font:
    return ImageFont.truetype(path, _FONT_SIZE) if path else ImageFont.load_default(_FONT_SIZE)
