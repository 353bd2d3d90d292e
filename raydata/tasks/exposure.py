"""Which of today's held-out samples an earlier model has seen.

A kind knows a sample again by the keys that `Objective.sample_keys` gives, and scores only the
samples in `Job.only`. A saved model carries its samples' keys. If it has too many, or comes from a
release that saved none, they are read from its store.

Different samples may have equal keys. If a model trained on five equal rows, and today's `train`
still has five, a sixth in `test` is taken for one that it has not seen. Once the counts show that
samples were dealt anew, they settle nothing, and every row with the keys of a seen one is left out.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from raydata.core.errors import StoreError
from raydata.core.order.positions import SPLITS
from raydata.core.store.base import AnyStore
from raydata.core.store.shards import decode_arrays, encode_arrays
from raydata.tasks.jobs import Job, TrainedModel
from raydata.tasks.objective import Incomparable, Objective, SampleKeys, concatenate

#: The file of a saved model that holds its `Exposure`.
EXPOSURE = "exposure.arrow"
#: So large a share of the samples may have changed, or moved, before that casts doubt on the rest.
_TOLERATED = 0.01


class UnknownExposure(Incomparable):
    """Nothing says which samples a model has seen."""


@dataclass(frozen=True)
class Exposure:
    """The samples of all splits, and which of them a model has seen.

    After those of `test` come the samples that only the models which it started from had.
    """

    keys: SampleKeys
    #: Those of `val` count, since the model was chosen by them.
    seen: np.ndarray
    #: Those that have shaped its weights.
    learned: np.ndarray

    @classmethod
    def of(cls, objective: Objective, earlier: AnyStore, job: Job) -> Self | None:
        """For a model that trains on the data of `objective`, with keys for the store `earlier`."""
        splits = [split for split in SPLITS if split in objective.data.splits]
        parts = [objective.sample_keys(split, earlier, job) for split in splits]
        if not all(parts):
            return None
        sizes = [len(next(iter(part.values()))) for part in parts]
        seen = np.repeat([split != "test" for split in splits], sizes)
        learned = np.repeat([split == "train" for split in splits], sizes)
        return cls(concatenate(parts), seen, learned)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        arrays = dict(decode_arrays(pa.py_buffer(content)))
        seen = arrays.pop("seen").astype(bool)
        learned = arrays.pop("learned", seen).astype(bool)  # a release did not tell them apart
        return cls(arrays, seen, learned)

    def encode(self) -> bytes:
        flags = {"seen": self.seen.astype(np.uint8), "learned": self.learned.astype(np.uint8)}
        return bytes(encode_arrays(**flags, **self.keys))

    def also_seeing(self, test_samples: np.ndarray) -> Self:
        seen = self.seen.copy()
        seen[~self.seen] = test_samples
        return replace(self, seen=seen, learned=self.learned | (seen & ~self.seen))

    def also_learning(self, val_samples: SampleKeys) -> Self:
        name, keys = next(iter(val_samples.items()))
        return replace(self, learned=self.learned | (self.seen & np.isin(self.keys[name], keys)))

    def including(self, other: "Exposure") -> Self:
        return type(self)(
            keys=concatenate([self.keys, other.keys]),
            seen=np.append(self.seen, other.seen),
            learned=np.append(self.learned, other.learned),
        )


class Overlap(NamedTuple):
    """Each array has a flag for each scored sample of one of today's splits."""

    seen: np.ndarray
    #: Those that may be samples which the model saw, and which have changed since.
    doubtful: np.ndarray

    @property
    def unseen(self) -> np.ndarray:
        return np.asarray(~(self.seen | self.doubtful))

    @property
    def advice(self) -> str:
        """The end of a message that says that too few samples are left."""
        if not self.doubtful.any():
            return ""
        return (
            ". Rows that it trained on are gone or changed, and a changed row cannot be told from "
            "a new one. Versions that share a `split_key` or `split: time` are free of that doubt"
        )


def overlap(
    objective: Objective,
    trained: TrainedModel,
    job: Job,
    split: str = "test",
    *,
    was_refitted: bool = False,
) -> Overlap | None:
    """None if the data is still the model's own, so that it has seen nothing that is held out.

    In `val` only the samples count that it has learned. With `was_refitted`, the question is about
    the model that was then trained on all of its samples.
    """
    same_data = trained.data.manifest["content_id"] == objective.data.manifest["content_id"]
    has_seen_more = was_refitted or trained.facts.get("has_seen_test")
    if same_data and split != "train" and not has_seen_more:
        return None
    earlier = _exposure_of(trained, job)
    store = _store_of(trained, objective)
    asked = objective.scored_keys(split, store, job)
    if earlier is None or not asked:
        raise UnknownExposure(
            f"the data has changed, and `kind: {objective.data.kind}` cannot tell which samples "
            "it trained on"
        )
    splits_before = [
        name for name in SPLITS[: SPLITS.index(split)] if name in objective.data.splits
    ]
    before = concatenate(objective.sample_keys(name, store, job) for name in splits_before)
    seen_then = (earlier.learned if split == "val" else earlier.seen) | was_refitted
    moved = np.zeros(len(next(iter(asked.values()))), bool)
    has_seen_twin = np.zeros_like(moved)
    recognised = np.zeros_like(moved)
    for name, keys in asked.items():
        seen_keys = earlier.keys[name][seen_then]
        moved |= _moved_out(seen_keys, before.get(name, keys[:0]), keys)
        has_seen_twin |= np.isin(keys, seen_keys)
        recognised |= np.isin(keys, earlier.keys[name])
    if not objective.changes_move_samples(store):
        return Overlap(moved, doubtful=np.zeros_like(moved))
    splits_after = [name for name in objective.data.splits if name not in (*splits_before, split)]
    after = (objective.sample_keys(name, store, job) for name in splits_after)
    today = concatenate([before, asked, *after])
    gone = seen_then.copy()
    for name, keys in today.items():
        gone &= ~np.isin(earlier.keys[name], keys)
    may_be_changed = gone.sum() > _TOLERATED * len(keys)
    was_dealt_anew = may_be_changed or moved.mean() > _TOLERATED
    return Overlap(has_seen_twin if was_dealt_anew else moved, ~recognised & may_be_changed)


def gone_since(objective: Objective, trained: TrainedModel, job: Job) -> Exposure | None:
    """The samples that a model has seen and the data no longer has. They may come back."""
    earlier = _exposure_of(trained, job)
    today = Exposure.of(objective, _store_of(trained, objective), job)
    if earlier is None or today is None:
        return None
    name, keys = next(iter(today.keys.items()))
    is_gone = earlier.seen & ~np.isin(earlier.keys[name], keys)
    gone = {name: keys[is_gone] for name, keys in earlier.keys.items()}
    return Exposure(gone, earlier.seen[is_gone], earlier.learned[is_gone])


def _store_of(trained: TrainedModel, objective: Objective) -> AnyStore:
    """A model of a mix may be the start of one for a single source."""
    store: AnyStore = trained.data
    return store if store.kind == objective.data.kind else store.lead


def _exposure_of(trained: TrainedModel, job: Job) -> Exposure | None:
    if EXPOSURE in trained.files:
        return Exposure.decode(trained.files[EXPOSURE])
    objective = trained.objective()
    try:
        return Exposure.of(objective, objective.data, job)
    except StoreError as error:
        raise UnknownExposure(
            "only its store says which samples it trained on, and that is gone or pruned"
        ) from error


def _occurrences(keys: np.ndarray, among: np.ndarray) -> np.ndarray:
    ordered = np.sort(among)
    return np.searchsorted(ordered, keys, "right") - np.searchsorted(ordered, keys, "left")


def _moved_out(seen_then: np.ndarray, seen_today: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Flags as many held-out samples of each key as today's training has lost of it."""
    then = _occurrences(held_out, seen_then)
    today = _occurrences(held_out, seen_today)
    order = np.argsort(held_out, kind="stable")
    ordered = held_out[order]
    place_among_equals = np.empty(len(held_out), np.int64)
    place_among_equals[order] = np.arange(len(held_out)) - np.searchsorted(ordered, ordered)
    only_the_earlier_model_knows = (then > 0) & (today == 0)
    return np.asarray(only_the_earlier_model_knows | (place_among_equals < then - today))
