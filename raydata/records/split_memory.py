"""The splits that a store remembers for samples that are known by a hash, and what has changed."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from raydata.core.arrays import starts_of_runs
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.versions import Changes
from raydata.records.splits import NO_SPLIT


@dataclass(frozen=True)
class KnownSplits:
    """The code of each of some keys, which are sorted and distinct."""

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    codes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int8))

    @classmethod
    def of(cls, keys: np.ndarray, codes: np.ndarray) -> Self:
        """A key that occurs in several splits gets the earliest, as it may have been trained on."""
        order = np.argsort(keys)
        starts = np.flatnonzero(starts_of_runs(keys[order]))
        return cls(keys[order[starts]], np.minimum.reduceat(codes[order], starts).astype(np.int8))

    @classmethod
    def read(cls, shards: Shards, file: Shard | None) -> Self:
        return cls(**shards.arrays(file)) if file else cls()

    def put(self, shards: Shards) -> Shard | None:
        return shards.put_arrays(keys=self.keys, codes=self.codes) if len(self.keys) else None

    def get(self, keys: np.ndarray, otherwise: np.ndarray | int = NO_SPLIT) -> np.ndarray:
        places = places_in(self.keys, keys)
        return np.where(places < 0, otherwise, np.append(self.codes, np.int8(NO_SPLIT))[places])

    def without(self, keys: np.ndarray) -> Self:
        stays = places_in(np.sort(keys), self.keys) < 0
        return type(self)(self.keys[stays], self.codes[stays])

    def updated(self, later: "KnownSplits") -> Self:
        rest = self.without(later.keys)
        return self.of(np.append(rest.keys, later.keys), np.append(rest.codes, later.codes))


def places_in(ordered: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each key first stands in a sorted array, or -1."""
    places = np.full(len(keys), -1)
    if len(ordered):
        order = np.argsort(keys)  # a search in order stays within the cache
        nearest = np.minimum(np.searchsorted(ordered, keys[order]), len(ordered) - 1)
        places[order] = np.where(ordered[nearest] == keys[order], nearest, -1)
    return places


class Pairing:
    """Which earlier sample each of today's is. Each call of `match` pairs more of the rest."""

    def __init__(self, before: int, now: int) -> None:
        #: For each of today's samples the place of the earlier one, or -1.
        self.origins = np.full(now, -1)
        #: Which of today's may still be paired.
        self.is_offered = np.ones(now, bool)
        self._is_taken = np.zeros(before, bool)

    @property
    def lost(self) -> np.ndarray:
        """The places of the earlier samples that have no partner."""
        return np.flatnonzero(~self._is_taken)

    @property
    def new(self) -> np.ndarray:
        """The same, of today's."""
        return np.flatnonzero((self.origins < 0) & self.is_offered)

    def join(self, before: np.ndarray, now: np.ndarray) -> None:
        self.origins[now] = before
        self._is_taken[before] = True

    def match(self, before: np.ndarray, now: np.ndarray) -> None:
        """Takes a key for every sample. Samples with equal keys are paired in their order."""
        lost = self.lost
        new = self.new
        if not (len(lost) and len(new)):
            return
        lost = lost[np.argsort(before[lost], kind="stable")]
        new = new[np.argsort(now[new], kind="stable")]
        earlier = before[lost]
        keys = now[new]
        repeats = np.arange(len(keys)) - np.searchsorted(keys, keys)
        places = np.searchsorted(earlier, keys) + repeats
        is_paired = places < np.searchsorted(earlier, keys, "right")
        self.join(lost[places[is_paired]], new[is_paired])


class KeyedSamples(NamedTuple):
    """For each sample a hash of what it is, its split's code, and a hash of its label."""

    keys: np.ndarray
    codes: np.ndarray
    labels: np.ndarray

    @classmethod
    def none(cls) -> "KeyedSamples":
        return cls(np.zeros(0, np.uint64), np.zeros(0, np.int8), np.zeros(0, np.uint64))

    @property
    def splits(self) -> KnownSplits:
        return KnownSplits.of(self.keys, self.codes)

    def changes_since(self, before: "KeyedSamples", unit: str) -> Changes:
        pairing = Pairing(len(before.keys), len(self.keys))
        earlier = before.keys + before.labels
        now = self.keys + self.labels
        pairing.match(earlier + before.codes.astype(np.uint64), now + self.codes.astype(np.uint64))
        pairing.match(earlier, now)
        pairing.match(before.keys, self.keys)
        stayed = pairing.origins >= 0
        origins = pairing.origins[stayed]
        return Changes(
            unit=unit,
            added=len(pairing.new),
            removed=len(pairing.lost),
            changed=int((before.labels[origins] != self.labels[stayed]).sum()),
            moved=int((before.codes[origins] != self.codes[stayed]).sum()),
        )
