"""A store's samples as the rows of a `ray.data.Dataset`."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata.core.cluster.nodes import cluster_cpus
from raydata.core.loader import generators, tensors
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.core.source import LoadStats, SampleSource
from raydata.core.store.base import Store

if TYPE_CHECKING:
    import ray.data


def samples_as_dataset(store: Store[Any, Any], split: str) -> "ray.data.Dataset":
    """As an unshuffled loader gives them. The members of `obs` are `obs.NAME`."""
    import ray.data

    spec = EpochSpec(split=split, seed=0, global_batch_size=1, shuffle=False, drop_last=False)
    source = store.source(spec)
    assert isinstance(source, SampleSource)
    blocks = min(source.total, max(cluster_cpus(), min(source.total // 32, 2048)))
    indices = ray.data.range(source.total, override_num_blocks=blocks)
    return indices.map_batches(functools.partial(_rows, source), batch_size=None)


def _rows(source: SampleSource, block: dict[str, np.ndarray]) -> Iterator[Any]:
    for step in block["id"].tolist():
        source.release()
        stats = LoadStats()
        with generators.preserved():
            samples = [sample for _, sample in source.samples(BatchSlice(0, step, 0, 1), stats)]
        for sample in map(tensors.without_torch, samples):
            if not isinstance(sample, Mapping):
                sample = {f"item_{number}": member for number, member in enumerate(sample)}
            views = {f"obs.{key}": value for key, value in sample.pop("obs", {}).items()}
            yield tensors.stack([views | sample])
        for item in stats.skipped:
            warnings.warn("Left out {source}: {reason}".format(**item), stacklevel=1)
