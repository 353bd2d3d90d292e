"""Where each source of a mix is in its own passes, also after it has taken another version."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raydata.core.errors import ConfigError
from raydata.core.order.changes import ChangedPass, Inventory
from raydata.core.order.hashing import below, hash_text, mix, permute
from raydata.core.order.positions import Departure, EpochSpec, Stream
from raydata.core.source import SampleSource
from raydata.core.store.base import AnyStore
from raydata.core.store.lineage import Identity
from raydata.kinds.mixing.blend import MixPlace


class PassStart(NamedTuple):
    """Where a source, or a class, was when the mix last changed."""

    #: Its count in the blend then.
    ordinal: int
    #: The pass that it was in, its position there, and the length of that pass.
    number: int
    position: int
    length: int
    #: For each version that this pass has left: the position, and its place in `earlier`.
    changes: list[list[int]]
    #: Whether the whole pass is on the one version that `changes` names, as that of rows is.
    ends_on_earlier: bool = False

    @classmethod
    def of(cls, place: MixPlace, name: str, total: int) -> "PassStart":
        saved = place.get("passes", {}).get(name)
        return cls(*saved) if saved else cls(0, 0, 0, total, [])

    def locate(self, ordinal: int, total: int) -> tuple[int, int]:
        """A sample's pass, and its position there. The later passes have `total` samples."""
        position = ordinal - self.ordinal + self.position
        if position < self.length:
            return self.number, position
        later, position = divmod(position - self.length, total)
        return self.number + 1 + later, position

    def departures(self, store: AnyStore, earlier: Sequence[Identity]) -> tuple[Departure, ...]:
        return tuple(
            Departure(self.number, position, functools.partial(store.lineage.require, earlier[at]))
            for position, at in self.changes
        )


def sample_source(name: str, store: AnyStore, spec: EpochSpec) -> SampleSource:
    source = store.source(spec)
    if not isinstance(source, SampleSource):
        raise ConfigError(
            f"{name} is a {store.kind} store, whose batch is no stack of samples, so it cannot be "
            "mixed. Give it a loader of its own."
        )
    return source


def id_mask(name: str) -> int:
    """A mix's `sample_id` is the source's with these bits flipped, so that no two sources clash."""
    return hash_text(name) >> 1


def spec_of(name: str, spec: EpochSpec, departures: tuple[Departure, ...] = ()) -> EpochSpec:
    """Of a source's own passes."""
    return dataclasses.replace(
        spec,
        seed=int(mix(spec.seed, np.uint64(hash_text(name)))[0]) >> 1,
        drop_last=False,
        excluded=None if spec.excluded is None else np.sort(spec.excluded ^ id_mask(name)),
        departures=departures,
    )


class ClassMembers:
    """The samples of each class that occurs in a source."""

    def __init__(self, source: SampleSource) -> None:
        if source.draws:
            raise ConfigError("`by_class` and `weight_column` both choose the samples. Remove one.")
        labels, names = source.sample_classes()
        present = np.unique(labels[labels >= 0])
        if not len(present):
            raise ConfigError(f"No sample of {source.spec.split} has a class. Label them.")
        known = dict(enumerate(names))
        self._source = source
        self.names = [str(known.get(label, label)) for label in present.tolist()]
        #: Each sample's place among the names, or -1.
        self.classes = np.where(labels >= 0, np.searchsorted(present, labels), -1)
        self.sizes = np.bincount(self.classes[self.classes >= 0])
        self._starts = int((self.classes < 0).sum()) + np.cumsum(self.sizes) - self.sizes

    @functools.cached_property
    def _members(self) -> np.ndarray:
        return np.argsort(self.classes, kind="stable")

    @functools.cached_property
    def inventory(self) -> Inventory:
        inventory = self._source.inventory()
        assert inventory is not None
        return inventory

    def inventory_of(self, name: str) -> Inventory:
        number = self.names.index(name)
        return self.inventory.holding(self._members[self._starts[number] :][: self.sizes[number]])

    def shuffled(self, classes: np.ndarray, passes: np.ndarray, places: np.ndarray) -> np.ndarray:
        order = permute(places, self.sizes[classes], self.bits(classes, passes))
        return np.asarray(self._members[self._starts[classes] + order])

    def bits(self, classes: np.ndarray | int, passes: np.ndarray | int) -> np.ndarray:
        return mix(self._source.spec.seed, Stream.WINDOW, classes, passes)

    def stand_ins(self, indices: np.ndarray, bits: np.ndarray) -> np.ndarray:
        classes = self.classes[indices]
        return np.asarray(self._members[self._starts[classes] + below(bits, self.sizes[classes])])

    def changed_pass(
        self, name: str, start: PassStart, earlier: Callable[[int], "ClassMembers"]
    ) -> ChangedPass:
        """Of a class, which ends on this version. `earlier` gives those that `start` names."""
        first, *later = [*(earlier(at) for _, at in start.changes), self]
        positions = [position for position, _ in start.changes]
        changes = zip(positions, (members.inventory_of(name) for members in later), strict=True)
        bits = first.bits(first.names.index(name), start.number)
        return ChangedPass(first.inventory_of(name), bits, changes)


def earlier_members(
    store: AnyStore, spec: EpochSpec, earlier: Sequence[Identity]
) -> Callable[[int], ClassMembers]:
    """Opens each of a store's earlier versions once, when a class first needs it."""

    def members(at: int) -> ClassMembers:
        return ClassMembers(sample_source("", store.lineage.require(earlier[at]), spec))

    return functools.cache(members)
