"""A store's samples as the rows of a `ray.data.Dataset`, or of a table."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydata.core.cluster.nodes import cluster_cpus
from raydata.core.loader import generators, tensors
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.core.source import LoadStats, SampleSource
from raydata.core.store.base import AnyStore

if TYPE_CHECKING:
    import ray.data


def samples_as_dataset(store: AnyStore, split: str) -> "ray.data.Dataset":
    """As an unshuffled loader gives them. The members of `obs` are `obs.NAME`."""
    import ray.data

    source = _in_order(store, split)
    blocks = min(source.total, max(cluster_cpus(), min(source.total // 32, 2048)))
    indices = ray.data.range(source.total, override_num_blocks=blocks)
    return indices.map_batches(functools.partial(_rows, source), batch_size=None)


def first_samples(store: AnyStore, split: str, count: int) -> pa.Table:
    """With a type and a shape in place of each array of several dimensions."""

    def cell(column: Any) -> Any:
        if isinstance(column, Mapping):
            return {key: cell(member) for key, member in column.items()}
        if not isinstance(column, np.ndarray):
            return column[0] if isinstance(column[0], str | bytes | list | None) else str(column[0])
        return (
            column[0].tolist() if column.ndim <= 2 else f"{column.dtype} {list(column.shape[1:])}"
        )

    source = _in_order(store, split)
    rows = _rows(source, {"id": np.arange(min(count, source.total))})
    return pa.Table.from_pylist([cell(row) for row in rows])


def _in_order(store: AnyStore, split: str) -> SampleSource:
    spec = EpochSpec(split=split, seed=0, global_batch_size=1, shuffle=False, drop_last=False)
    source = store.source(spec)
    assert isinstance(source, SampleSource)
    return source


def as_row(item: Any) -> dict[str, Any]:
    """The members of a tuple are `item_0`, `item_1` and so on, unless it names them."""
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, tuple):
        names = getattr(item, "_fields", [f"item_{number}" for number in range(len(item))])
        return dict(zip(names, item, strict=True))
    return {"item": item}


def _rows(source: SampleSource, block: dict[str, np.ndarray]) -> Iterator[Any]:
    for step in block["id"].tolist():
        source.release()
        stats = LoadStats()
        with generators.preserved():
            samples = [sample for _, sample in source.samples(BatchSlice(0, step, 0, 1), stats)]
        for sample in map(tensors.without_torch, samples):
            sample = as_row(sample)
            views = sample.pop("obs") if isinstance(sample.get("obs"), Mapping) else {}
            views = {f"obs.{key}": value for key, value in views.items()}
            yield tensors.stack([views | sample])
        for item in stats.skipped:
            warnings.warn("Left out {source}: {reason}".format(**item), stacklevel=1)
