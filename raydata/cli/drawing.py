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

from raydata.cli import pictures
from raydata.core.errors import ConfigError
from raydata.core.findings import printable
from raydata.core.io import storage
from raydata.core.loader.tensors import is_tensor, to_numpy

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_FORMATS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG"}
#: A bucket of stills may have a batch of thousands.
_MOST_SAMPLES = 256
_GAP = 2
_CAPTION_HEIGHT = 20
_LEAST_WIDTH = 900
_FONT_SIZE = 13


def format_of(out: str) -> str:
    suffix = storage.name(out).rpartition(".")[2].lower()
    if suffix not in _FORMATS:
        raise ConfigError(f"{out} should end in .png or .jpg. Rename it.")
    return _FORMATS[suffix]


def draw(batch: object, classes: Sequence[object], out: str, picture_format: str) -> list[str]:
    """Writes the picture, and returns a line on each key of the batch."""
    leaves = dict(_leaves(batch, ""))
    members = {key: to_numpy(leaf) if is_tensor(leaf) else leaf for key, leaf in leaves.items()}
    clips = {}
    notes = []
    for key, value in members.items():
        if not isinstance(value, np.ndarray):
            notes.append(f"{key}: {type(value).__name__}")
            continue
        dtype = str(leaves[key].dtype).removeprefix("torch.")  # NumPy has no bfloat16
        notes.append(f"{key}: {dtype} {list(value.shape)}")
        mask = members.get(f"{key}_mask")
        mask = mask[:_MOST_SAMPLES] if isinstance(mask, np.ndarray) else None
        if picture := pictures.drawn(key, np.atleast_1d(value)[:_MOST_SAMPLES], mask):
            clips[key] = picture.frames
            cut = [f"its first {_MOST_SAMPLES} are drawn"] if len(value) > _MOST_SAMPLES else []
            notes[-1] = "; ".join([notes[-1], *cut, *picture.notes])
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
        yield path or "batch", value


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
        elif key == "timestamps" and np.ndim(value) == 1:
            value = f"{value[0]:.3f} to {value[-1]:.3f} s"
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
