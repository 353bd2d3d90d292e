"""A mix of sources that have the same buckets. Each step is one bucket, on all ranks.

A *cell* is one source's samples in one bucket, and runs through its own shuffles. Its share is its
source's share, times its part of that source. So a cell comes as often as the rest of its source,
however small it is, and the sources' shares hold over many steps.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata.core.buckets import BucketedSource, Turn
from raydata.core.errors import ConfigError
from raydata.core.order.buckets import BucketShape
from raydata.core.order.positions import EpochSpec
from raydata.core.store.base import AnyStore
from raydata.kinds.mixing.blend import Blend, MixPlace, Schedule, Slots
from raydata.kinds.mixing.source import MIX, MixedSource

if TYPE_CHECKING:
    from raydata.kinds.mixing.store import MixStore


def require_same_buckets(stores: Mapping[str, AnyStore]) -> None:
    bucketed = [name for name, store in stores.items() if store.bucket_shapes]
    if not bucketed:
        return
    first = bucketed[0]
    shapes = stores[first].bucket_shapes
    for name, store in stores.items():
        if store.kind == "mix" and store.bucket_shapes:
            raise ConfigError(f"{name} is a mix with buckets. List its sources in this mix.")
        if store.bucket_shapes != shapes:
            raise ConfigError(
                f"A step is one bucket of all sources, but {first} has {_described(shapes)}, and "
                f"{name} has {_described(store.bucket_shapes)}. Give every source the same "
                "`buckets`, in the same order. A source need not have videos for each."
            )


def _described(shapes: tuple[BucketShape, ...]) -> str:
    words = [
        f"{shape} in batches of {shape.batch_size}" if shape.batch_size else str(shape)
        for shape in shapes
    ]
    return f"the buckets ({'; '.join(words)})" if words else "no buckets"


class CellBlend(Blend):
    """Its counts are of cells, bucket after bucket, and its curves run over steps.

    Args:
        sizes: The samples of each cell, as `[buckets, sources]`.
    """

    def __init__(
        self,
        place: MixPlace,
        spec: EpochSpec,
        steps: int,
        sizes: np.ndarray,
        batch_sizes: list[int],
    ) -> None:
        self._parts = sizes / sizes.sum(axis=0)
        self._batch_sizes = np.array(batch_sizes, np.int64)
        super().__init__(place, dataclasses.replace(spec, global_batch_size=1), steps)

    def _curves_of(self, schedule: Schedule) -> tuple[np.ndarray, np.ndarray]:
        rates = list(map(self._samples_in_a_step, schedule["shares"]))
        return super()._curves_of(schedule | {"shares": rates})

    def _samples_in_a_step(self, shares: list[float]) -> list[float]:
        """Of each cell, on average."""
        cells = self._parts * shares
        steps = math.fsum((cells / self._batch_sizes[:, None]).flat)
        return list((cells / steps).flat)

    def _deal(
        self,
        counts: np.ndarray,
        offsets: np.ndarray,
        curves: tuple[np.ndarray, np.ndarray],
        ticks: tuple[int, int],
    ) -> None:
        from raydata.kinds.mixing import kernels

        kernels.advance_cells(counts, offsets, *curves, ticks, self._batch_sizes)

    def bucket_at(self, epoch: int, step: int) -> int:
        tick = self.tick(epoch, step)
        before = self.counts(tick)
        cell = int(np.argmax(self.counts(tick + 1) - before))
        return cell // self._parts.shape[1]


@dataclasses.dataclass(frozen=True)
class _InBucket:
    """A `CellBlend`, as the part for one bucket follows it."""

    blend: CellBlend
    #: For each of the mix's sources, its place among the part's.
    places: np.ndarray

    @property
    def start(self) -> MixPlace:
        return self.blend.start

    def slots(self, epoch: int, step: int) -> Slots:
        cells = self.blend.slots(epoch, step)
        return Slots(sources=self.places[cells.sources % len(self.places)], ordinals=cells.ordinals)


class BucketedMix(BucketedSource):
    """Each part is the mix of one bucket. In a shuffled pass every step is full."""

    parts: dict[int, MixedSource]  # type: ignore[assignment]

    def __init__(self, store: "MixStore", spec: EpochSpec) -> None:
        super().__init__(store, spec)
        self.aligner = next(iter(self.parts.values())).aligner
        if not spec.shuffle:
            return
        if epoch_samples := store.config.epoch_samples:
            steps = sum(part.total / part.spec.global_batch_size for part in self.parts.values())
            self.steps = max(round(steps * epoch_samples / self.total), 1)
            self.total = epoch_samples
        names = list(store.content["sizes"][spec.split])
        sizes = np.zeros((len(store.bucket_shapes), len(names)), np.int64)
        for bucket, part in self.parts.items():
            sizes[bucket] = [part.sizes.get(name, 0) for name in names]
        self.blend = CellBlend(store.place(spec.split), spec, self.steps, sizes, self._batch_sizes)
        for part in self.parts.values():
            places = {name: place for place, name in enumerate(part.sizes)}
            part.follow(_InBucket(self.blend, np.array([places.get(name, -1) for name in names])))

    def require_steps_for_all(self) -> None:
        """A cell runs through as many shuffles as its batches take."""

    def turn_at(self, epoch: int, step: int) -> Turn:
        if not self.spec.shuffle:
            return super().turn_at(epoch, step)
        bucket = self.blend.bucket_at(epoch, step)
        size = self._batch_sizes[bucket]
        return Turn(bucket=bucket, part=self.parts[bucket], first=step * size, count=size)

    def state_at(self, epoch: int, step: int) -> dict[str, Any]:
        return {MIX: self.blend.place(epoch, step)} if self.spec.shuffle else {}
