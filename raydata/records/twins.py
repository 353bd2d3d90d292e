"""Rows with equal features: copies of one sample, or samples that are alike by chance.

Copies must stay in one split. But a table of a few categories has only a few distinct rows, which
recur in new data too. Keeping those together would test a model on combinations that it never saw,
or leave a split empty. So there the commonest rows are divided one by one.
"""

from collections.abc import Collection, Mapping

import numpy as np

#: A row is common if it makes up more than this share of its table, and occurs this often.
_COMMON_SHARE = 0.01
_COMMON_COUNT = 5
#: Common rows stay together as long as all of them make up no more than this share.
_TOLERATED_SHARE = 0.1
#: One part of a table need not report a row that is rarer than this.
_COUNTED_SHARE = 1 / 4096
#: Numbers that take more distinct values than this are measurements, and no categories.
_MOST_LEVELS = 20


def frequent_hashes(hashes: np.ndarray) -> dict[int, int]:
    """How often each hash occurs, for those that may be common. Such counts add up across parts."""
    values, counts = np.unique(hashes, return_counts=True)
    frequent = counts >= _COUNTED_SHARE * len(hashes)
    return dict(zip(values[frequent].tolist(), counts[frequent].tolist(), strict=True))


def common_hashes(counts: Mapping[int, int], rows: int, *, too_few: bool) -> list[int]:
    """Those of the rows that cannot stay together. With `too_few` groups, that is all twins."""
    least = 2 if too_few else max(_COMMON_COUNT, int(_COMMON_SHARE * rows) + 1)
    common = sorted(value for value, count in counts.items() if count >= least)
    is_tolerable = sum(counts[value] for value in common) <= _TOLERATED_SHARE * rows
    return [] if is_tolerable and not too_few else common


def without_copies(common: Collection[int], hashes: np.ndarray, numbers: np.ndarray) -> list[int]:
    """`common`, less the rows that have measurements which no other row has: those are copies.

    `hashes` and the matrix `numbers` describe the same rows, which may be a sample of the table.
    """
    distinct, firsts = np.unique(hashes, return_index=True)
    levels = np.zeros(len(distinct), np.int64)
    for column in numbers[firsts].T:
        values, places, counts = np.unique(column, return_inverse=True, return_counts=True)
        if len(values) > 2:  # a flag measures nothing
            levels += np.where(counts[places] == 1, len(values), 0)
    copies = set(distinct[levels > _MOST_LEVELS].tolist())
    return [value for value in common if value not in copies]
