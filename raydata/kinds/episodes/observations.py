"""Checks a live observation's values, and gives them the dataset's own types and shapes."""

import base64
import io
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from raydata.core.errors import InputError
from raydata.core.loader.tensors import to_numpy
from raydata.kinds.episodes.chain import Form, Part

#: One step's values, by the dataset's own keys.
LiveStep = Mapping[str, Any]
#: The present step, or the latest steps with the present one last.
LiveSteps = LiveStep | Sequence[LiveStep]

_IMAGE_FORMATS = ("PNG", "JPEG", "TIFF")
_JPEG = b"\xff\xd8\xff"


def as_steps(observation: LiveSteps) -> list[LiveStep]:
    steps = list(observation) if isinstance(observation, Sequence) else [observation]
    if not steps or not all(isinstance(step, Mapping) for step in steps):
        raise InputError(
            "An observation is a dict of one step's values by the dataset's keys, and a history is "
            "a list of such dicts. Give one of the two."
        )
    return steps


def value_in(step: LiveStep, key: str) -> Any:
    """None if there is none. `observation/state` may also lie in nested dicts, as RLDS has it."""
    if key in step:
        return step[key]
    group, _, rest = key.partition("/")
    inner = step.get(group)
    return value_in(inner, rest) if isinstance(inner, Mapping) else None


class LiveHistory:
    """Each value is checked when it is read, so keys and steps that are not needed cost nothing."""

    def __init__(self, steps: Sequence[LiveStep], depth_keys: Collection[str]) -> None:
        self._steps = steps
        self._depth_keys = depth_keys

    def __len__(self) -> int:
        return len(self._steps)

    def has(self, key: str) -> bool:
        return value_in(self._steps[-1], key) is not None

    def column(self, name: str) -> Any:
        """The present value of a key that is none of the dataset's. Lists of floats are float32."""
        value = value_in(self._steps[-1], name)
        if isinstance(value, str):
            return value
        where = f"The observation: {name!r}"
        values = as_numbers(value, where)
        require_finite(values, where)
        is_listed = isinstance(value, list) and values.dtype.kind == "f"
        return values.astype(np.float32) if is_listed else values

    def read(self, part: Part, form: Form, offset: int) -> Any:
        """The whole key of `part`, at 0 for the present step or at a negative offset."""
        step = self._steps[offset - 1]
        whose = f"The observation at offset {offset}" if offset else "The observation"
        value = value_in(step, part.key)
        if value is None:
            present = ", ".join(repr(key) for key in list(step)[:20]) or "nothing"
            raise InputError(
                f"{whose} lacks {part.key!r}, and has {present}. Add it under the dataset's own "
                "key, or train without it by listing it in `drop_keys`."
            )
        where = f"{whose}: {part.key!r}"
        if form == "text":
            return _text(value, where)
        if form == "camera":
            return frames_of(value, part.shape, where)
        return _numbers(value, part, where, is_depth=part.key in self._depth_keys)


def _text(value: Any, where: str) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, str):
        raise InputError(f"{where} is {value!r:.60}, and the dataset has text there. Give text.")
    return value


def frames_of(value: Any, shape: tuple[int, ...], where: str) -> np.ndarray | bytes:
    """A camera's value as uint8 of `shape`. A sound JPEG file is left to the loader's decoder."""
    if isinstance(value, bytes | str):
        file = _file_in(value, where)
        value = _decoded(file, shape, where, is_colour=True)
        if file.startswith(_JPEG):
            return file
    pixels = _of_shape(as_numbers(value, where), shape, where)
    if pixels.dtype == np.uint8:
        return pixels
    require_finite(pixels, where)
    with np.errstate(invalid="ignore"):
        as_bytes = pixels.astype(np.uint8)
    if not np.array_equal(as_bytes, pixels):
        raise InputError(
            f"{where} has values from {pixels.min():g} to {pixels.max():g}, and a camera has whole "
            "numbers from 0 to 255. Give its RGB pixels unscaled, as uint8."
        )
    return as_bytes


def _numbers(value: Any, part: Part, where: str, is_depth: bool) -> np.ndarray:
    if is_depth and isinstance(value, bytes | str):
        value = _decoded(_file_in(value, where), part.shape, where, is_colour=False)
    values = _of_shape(as_numbers(value, where), part.shape, where)
    with np.errstate(all="ignore"):
        typed = values.astype(part.dtype)
    is_float = typed.dtype.kind == "f"
    if is_float and not is_depth:
        # A dimension that `rename` leaves out may hold anything.
        is_used = np.zeros(typed.size, bool)
        is_used[slice(None) if part.dims is None else list(part.dims)] = True
        require_finite(np.where(is_used.reshape(typed.shape), typed, 0), where)
    if is_float and is_depth and values.dtype.kind == "u":
        raise InputError(
            f"{where} is {values.dtype}, as millimetres are, and the dataset's depth is "
            f"{part.dtype}. Give floats in the dataset's unit."
        )
    if not is_float and not np.array_equal(typed, values):
        require_finite(values, where)
        raise InputError(
            f"{where} has {values[typed != values].flat[0]:g}, and the dataset has {part.dtype} "
            "there. Give it in the dataset's type and unit."
        )
    return typed


def as_numbers(value: Any, where: str) -> np.ndarray:
    """From an array, a tensor or lists. JSON has null for NaN."""
    try:
        values = to_numpy(value)
        values = values.astype(np.float64) if values.dtype.kind == "O" else values
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{where} is no array of numbers ({error!s:.200}). Fix it.") from error
    if values.dtype.kind not in "biuf":
        raise InputError(f"{where} is {value!r:.60}, which is no array of numbers. Fix it.")
    return values


def require_finite(values: np.ndarray, where: str) -> None:
    is_finite = np.isfinite(values)
    if not is_finite.all():
        place = np.argwhere(~is_finite)[0].tolist()
        value = "NaN" if np.isnan(values[tuple(place)]) else "an infinite value"
        raise InputError(f"{where} has {value} at {place}. Check where it comes from.")


def _of_shape(values: np.ndarray, shape: tuple[int, ...], where: str) -> np.ndarray:
    """Axes of length 1 make no difference."""
    if values.squeeze().shape == tuple(size for size in shape if size != 1):
        return values.reshape(shape)
    remedy = "Give one step's value as it was recorded"
    if len(shape) == 3 and values.shape == (shape[2], *shape[:2]):
        remedy = "Move its channels to the last axis"
    raise InputError(
        f"{where} has the shape {list(values.shape)}, and the dataset has {list(shape)}. {remedy}."
    )


def _file_in(value: bytes | str, where: str) -> bytes:
    try:
        return base64.b64decode(value) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"{where} is text, and no image file in Base64. Fix it.") from error


def _decoded(file: bytes, shape: tuple[int, ...], where: str, is_colour: bool) -> np.ndarray:
    """A picture of another size is refused before it is decoded."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(file), formats=_IMAGE_FORMATS) as image:
            if [image.height, image.width] != [size for size in shape if size != 1][:2]:
                raise InputError(
                    f"{where} is a picture of the shape [{image.height}, {image.width}], and the "
                    f"dataset has {list(shape)}. Give it as it was recorded."
                )
            return np.asarray(image.convert("RGB") if is_colour else image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{where} is no readable PNG, JPEG or TIFF file ({error!s:.200}). Give an array, or "
            "such a file's bytes, which may be in Base64."
        ) from error
