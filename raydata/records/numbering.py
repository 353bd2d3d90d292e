"""The numbers of users' ids, from one ingest into a store to the next."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.records.ids import join_ids, number_ids


def extended(before: pa.Array, ids: pa.Array) -> pa.Array:
    """The earlier ids in their places, and then those of `ids` that are new."""
    new = ids.filter(number_ids(ids, before) < 0)
    return join_ids([before, new]) if len(new) else before


def warn_of_moves(warn: Callable[[str], None], what: str, before: pa.Array, now: pa.Array) -> None:
    """Each array has an id at each number, or a null where that is reserved."""
    numbers = np.flatnonzero(pc.is_valid(before).to_numpy(zero_copy_only=False))
    if moved := int((number_ids(before.drop_null(), now) != numbers).sum()):
        warn(
            f"{moved:,} of the {len(numbers):,} numbers of {what} no longer mean what they did in "
            "this store, so earlier checkpoints misread them; set `keep_ids: true` to only add "
            "numbers from now on"
        )
