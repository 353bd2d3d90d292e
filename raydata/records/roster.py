"""The videos or episodes that a store has seen: the number and the split that each keeps."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from raydata.core.order.positions import SPLITS

#: The column of a catalog that has the lasting numbers.
SAMPLE_ID = "sample_id"


def lasting_numbers(catalog: pa.Table, split: str, sizes: Mapping[str, int]) -> np.ndarray:
    """Of a split's catalog. A release stored none, and there they follow the stored order."""
    if SAMPLE_ID in catalog.column_names:
        numbers: np.ndarray = catalog[SAMPLE_ID].to_numpy()
        return numbers
    first = sum(sizes.get(earlier, 0) for earlier in SPLITS[: SPLITS.index(split)])
    return np.arange(first, first + len(catalog), dtype=np.int64)
