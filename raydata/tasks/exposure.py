"""Which of today's test samples an earlier model has seen.

A kind knows a sample again by the keys that `Objective.sample_keys` gives, and scores only the
samples in `Job.only`. A saved model carries its samples' keys. If it has too many, or comes from a
release that saved none, they are read from its store.

Different samples may have equal keys. If a model trained on five equal rows, and today's `train`
still has five, a sixth in `test` is taken for one that it has not seen. Once the counts show that
samples were dealt anew, they settle nothing, and every row with the keys of a seen one is left out.
"""

from dataclasses import dataclass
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
    """The samples of all splits, `test` last, and which of them a model has seen."""

    keys: SampleKeys
    #: Those of `val` count, since the model was chosen by them.
    seen: np.ndarray

    @classmethod
    def of(cls, objective: Objective, earlier: AnyStore, job: Job) -> Self | None:
        """For a model that trains on the data of `objective`, with keys for the store `earlier`."""
        splits = [split for split in SPLITS if split in objective.data.splits]
        parts = [objective.sample_keys(split, earlier, job) for split in splits]
        if not all(parts):
            return None
        sizes = [len(next(iter(part.values()))) for part in parts]
        seen = np.repeat([split != "test" for split in splits], sizes)
        return cls(concatenate(parts), seen)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        arrays = dict(decode_arrays(pa.py_buffer(content)))
        seen = arrays.pop("seen").astype(bool)
        return cls(arrays, seen)

    def encode(self) -> bytes:
        return bytes(encode_arrays(seen=self.seen.astype(np.uint8), **self.keys))

    def also_seeing(self, test_samples: np.ndarray) -> Self:
        seen = self.seen.copy()
        seen[~self.seen] = test_samples
        return type(self)(self.keys, seen)


class Overlap(NamedTuple):
    """Each array has a flag for each sample of today's `test`."""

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


def overlap(objective: Objective, trained: TrainedModel, job: Job) -> Overlap | None:
    """None if the data is still the model's own, so that it has seen nothing of `test`."""
    same_data = trained.data.manifest["content_id"] == objective.data.manifest["content_id"]
    if same_data and not trained.facts.get("has_seen_test"):
        return None
    earlier = _exposure_of(trained, job)
    # A model of a mix may be the start of one for a single source.
    store = trained.data if trained.data.kind == objective.data.kind else trained.data.lead
    today = Exposure.of(objective, store, job)
    if earlier is None or today is None:
        raise UnknownExposure(
            f"the data has changed, and `kind: {objective.data.kind}` cannot tell which samples "
            "it trained on"
        )
    in_test = ~today.seen
    moved = np.zeros(in_test.sum(), bool)
    has_seen_twin = np.zeros_like(moved)
    recognised = np.zeros_like(moved)
    gone = earlier.seen.copy()
    for name, keys in today.keys.items():
        earlier_keys = earlier.keys[name]
        moved |= _moved_to_test(earlier_keys[earlier.seen], keys[today.seen], keys[in_test])
        has_seen_twin |= np.isin(keys[in_test], earlier_keys[earlier.seen])
        recognised |= np.isin(keys[in_test], earlier_keys)
        gone &= ~np.isin(earlier_keys, keys)
    if not objective.changes_move_samples(store):
        return Overlap(moved, doubtful=np.zeros_like(moved))
    may_be_changed = gone.sum() > _TOLERATED * len(today.seen)
    was_dealt_anew = may_be_changed or moved.mean() > _TOLERATED
    return Overlap(has_seen_twin if was_dealt_anew else moved, ~recognised & may_be_changed)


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


def _moved_to_test(seen_then: np.ndarray, seen_today: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Flags as many test samples of each key as today's training has lost of it."""
    then = _occurrences(test, seen_then)
    today = _occurrences(test, seen_today)
    order = np.argsort(test, kind="stable")
    place_among_equals = np.empty(len(test), np.int64)
    place_among_equals[order] = np.arange(len(test)) - np.searchsorted(test[order], test[order])
    only_the_earlier_model_knows = (then > 0) & (today == 0)
    return np.asarray(only_the_earlier_model_knows | (place_among_equals < then - today))
