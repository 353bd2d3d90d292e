"""Paths made of the cells of a row."""

import re
import string
from collections.abc import Sequence

_PADDED = re.compile(r"(0\d{1,2})?d|0\d{1,2}")
_WHOLE = re.compile(r"(\d+)(\.0*)?", re.ASCII)


class PathTemplate:
    """Python's braces, around columns only: a field looks up no attribute and no item."""

    def __init__(self, text: str) -> None:
        self._parts = list(string.Formatter().parse(text))
        self.columns = [name for _, name, _, _ in self._parts if name is not None]
        if not self.columns or "" in self.columns:
            raise ValueError("should name columns in braces, as in '{video_id}.mp4'")
        for _, name, spec, conversion in self._parts:
            if conversion or (spec and not _PADDED.fullmatch(spec)):
                raise ValueError(f"can only pad a column with zeros, as in '{{{name}:06d}}'")

    def fill(self, cells: Sequence[str]) -> str:
        """There is a cell for each of `columns`. A ValueError says what is wrong with one."""
        values = iter(cells)
        path = ""
        for literal, name, spec, _ in self._parts:
            path += literal
            if name is None:
                continue
            cell = next(values)
            if not cell:
                raise ValueError(f"{name!r} is empty, and the path needs it")
            if spec:
                if (match := _WHOLE.fullmatch(cell)) is None:
                    raise ValueError(f"{cell!r} is no whole number, which {{{name}:{spec}}} needs")
                cell = format(int(match[1]), spec)
            path += cell
        return path
