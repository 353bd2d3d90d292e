"""Text with one history on each line: `user item item ...`."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.formats.delimited import COMMENTS, Oddities
from raydata.formats.options import ReadOptions, fold
from raydata.formats.text import TextFile

_SEPARATORS = bytes.maketrans(b"\t,;|", b"    ")


def read_histories(
    file: TextFile, request: ReadOptions, start: int, stop: int | None, oddities: Oddities
) -> Iterator[pa.Table]:
    """Users and lists of items, as text. Blank lines, comments and a header are passed over."""
    assert request.history_fields is not None
    user_field, item_field = request.history_fields
    mark = "#" if request.options.comment is None else request.options.comment
    for block in file.blocks(start, stop):
        text = pa.array([block.translate(_SEPARATORS, delete=b'"')], pa.large_binary())
        lines = pc.split_pattern(text.view(pa.large_string()), "\n").flatten()
        lines = pc.utf8_trim_whitespace(lines)
        lines = lines.filter(pc.not_equal(lines, ""))
        if mark and (comments := pc.starts_with(lines, mark)).true_count:
            oddities.add(COMMENTS, lines.filter(comments)[0].as_py(), comments.true_count)
            lines = lines.filter(pc.invert(comments))
        words = pc.utf8_split_whitespace(lines)
        if len(words) and fold(words[0][0].as_py()) in (fold(user_field), "user", "user_id"):
            words = words[1:]
        offsets = words.offsets.to_numpy().astype(np.int64)
        offsets = offsets - offsets[0]
        flat = words.flatten()
        is_item = np.ones(len(flat), bool)
        is_item[offsets[:-1]] = False
        items = pa.LargeListArray.from_arrays(
            offsets - np.arange(len(offsets)), flat.filter(is_item)
        )
        yield pa.table({user_field: flat.take(offsets[:-1]), item_field: items})
