"""Recognises a folder of numbered images, by the names in it."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from raydata.core.errors import BadSample
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.hashing import hash_text

_IMAGE = re.compile(r"(?i)[^.].*\.(jpe?g|png|webp|bmp|tiff?)")
_DIGITS = re.compile(r"\d{1,18}", re.ASCII)


class Series(NamedTuple):
    """The images `names % number`."""

    names: str
    numbers: range


def is_image(path: str) -> bool:
    return _IMAGE.fullmatch(storage.name(path)) is not None


def images_in(folder: str) -> list[File]:
    if not storage.is_folder(folder):
        return []
    return [file for file in storage.list_files(folder, recursive=False) if is_image(file.uri)]


def as_one_file(folder: str, images: Sequence[File]) -> File:
    """An identity for the folder that changes when any of its images does."""
    stamp = hash_text(repr([(storage.name(uri), size, time) for uri, size, time in images]))
    return File(folder, sum(file.size for file in images), stamp >> 1)


def series_of(images: Sequence[File]) -> Series:
    """They must be one series without a gap, since a lost frame would renumber the rest."""
    found = {}
    for name in (storage.name(file.uri) for file in images):
        if not (runs := list(_DIGITS.finditer(name))):
            raise BadSample(f"unsupported: {name} has no frame number; move it out of the folder")
        found[name] = runs
    # The frame's number is the last one in the names that is not the same in all.
    places = range(-1, -min(map(len, found.values())) - 1, -1)
    place = next((at for at in places if len({runs[at][0] for runs in found.values()}) > 1), -1)
    order = sorted(found, key=lambda name: int(found[name][place][0]))
    numbers = [int(found[name][place][0]) for name in order]
    first = found[order[0]][place]
    before, after = (
        part.replace("%", "%%") for part in (order[0][: first.start()], order[0][first.end() :])
    )
    pattern = f"{before}%0{len(first[0])}d{after}"
    for name, number in zip(order, numbers, strict=True):
        if name != pattern % number:
            raise BadSample(
                f"unsupported: {order[0]} and {name} are not of one numbered series; give each "
                "series a folder of its own"
            )
    step = min((b - a for a, b in itertools.pairwise(numbers)), default=1)
    for number, following in itertools.pairwise(numbers):
        if following - number != step:
            raise BadSample(f"missing: its frames lack {pattern % (number + step)}")
    return Series(pattern, range(numbers[0], numbers[-1] + 1, step))
