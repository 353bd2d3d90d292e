"""What a run has been through: the versions that it left, and the samples that it excluded.

A *leg* is the stretch of a run on one version. The last leg is on the loader's own store.
"""

import base64
import bisect
import dataclasses
import functools
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, StateError
from raydata.core.loader.state import (
    HISTORY,
    NO_STATE,
    OnChange,
    as_count,
    identity_in,
    make_state,
    other_settings,
    place_in,
)
from raydata.core.order.positions import Departure, EpochSpec, Place
from raydata.core.source import BatchSource, Source
from raydata.core.store.base import AnyStore
from raydata.core.store.lineage import SAME_SETTINGS, Identity

#: A state has all changes of the epoch of its latest change, and up to so many earlier ones.
_EARLIER_CHANGES = 8


class LegEnd(TypedDict):
    """The place at which a run left a version."""

    epoch: int
    step: int
    #: None for all the legs that the state no longer records.
    data: Identity | None
    #: What that version's `Source.state_at` gave.
    state: NotRequired[dict[str, Any]]
    #: Whether the rest of the epoch has the samples that were not yet given.
    reorders: NotRequired[bool]


class Exclusion(NamedTuple):
    #: The first place at which it has held.
    since: Place
    #: Distinct and in order.
    ids: np.ndarray


class RunHistory:
    """Which store and which source give the batch at each place."""

    def __init__(
        self,
        data: AnyStore,
        spec: EpochSpec,
        ends: Sequence[LegEnd] = (),
        exclusions: Sequence[Exclusion] = (),
        statistics: Any = None,
    ) -> None:
        self.data = data
        self._spec = spec
        self.ends = list(ends)
        self._end_places = [Place(end["epoch"], end["step"]) for end in ends]
        self.exclusions = list(exclusions)
        #: Those that the run began with, if the store's own are others.
        self.statistics = statistics
        self._sources: dict[int, Source] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data, self._spec, self.ends, self.exclusions, self.statistics)

    @property
    def is_plain(self) -> bool:
        return not (self.ends or self.exclusions)

    def excluding(self, exclusions: Sequence[Exclusion]) -> "RunHistory":
        """With these exclusions in place of its own."""
        return RunHistory(self.data, self._spec, self.ends, exclusions, self.statistics)

    def rewound(self, place: Place) -> "RunHistory":
        """An exclusion holds for all that is given after it, also after a step back."""
        if all(exclusion.since <= place for exclusion in self.exclusions):
            return self
        earlier = [exclusion for exclusion in self.exclusions if exclusion.since < place]
        later = [exclusion for exclusion in self.exclusions if exclusion.since >= place]
        return self.excluding([*earlier, Exclusion(place, _ids_of(later))])

    def with_excluded(self, ids: np.ndarray, place: Place) -> "RunHistory":
        new = np.setdiff1d(ids, _ids_of(self.exclusions))
        if not len(new):
            return self
        earlier = [exclusion for exclusion in self.exclusions if exclusion.since != place]
        here = [exclusion for exclusion in self.exclusions if exclusion.since == place]
        return self.excluding([*earlier, Exclusion(place, np.union1d(_ids_of(here), new))])

    def leg_at(self, epoch: int, step: int) -> int:
        return bisect.bisect_right(self._end_places, (epoch, step))

    def source_at(self, epoch: int, step: int) -> Source:
        """Answers questions on sizes. Each feed reads from a source of its own."""
        return self._source_of(self.leg_at(epoch, step))

    def _source_of(self, leg: int) -> Source:
        if leg not in self._sources:
            self._sources[leg] = self.new_source(leg)
        return self._sources[leg]

    def new_source(self, leg: int) -> Source:
        excluded = _ids_of(self.exclusions) if self.exclusions else None
        spec = dataclasses.replace(self._spec, excluded=excluded, departures=self._departures(leg))
        source = self._store_of(leg).source(spec)
        if spec.leaves_out and isinstance(source, BatchSource):
            source.group_samples = 1  # what is left out is counted for a group as a whole
        return source

    def _store_of(self, leg: int) -> AnyStore:
        if leg == len(self.ends):
            return self.data
        end = self.ends[leg]
        if end["data"] is None:
            raise StateError(
                f"The state no longer records the versions before step {end['step']} of epoch "
                f"{end['epoch']}. For such a step, load a state from that time."
            )
        return self.data.lineage.require(end["data"]).resumed(end.get("state", {}), self._spec)

    def _departures(self, leg: int) -> tuple[Departure, ...]:
        """The changes that shaped the rest of the epoch in which a leg begins."""
        return tuple(
            Departure(
                epoch=end["epoch"],
                position=end["step"] * self._spec.global_batch_size,
                open=functools.partial(self.data.lineage.require_outline, end["data"]),
            )
            for end in self.ends[:leg]
            if end.get("reorders") and end["data"] and end["epoch"] == self.ends[leg - 1]["epoch"]
        )

    def steps_in(self, epoch: int) -> int:
        leg = self.leg_at(epoch, sys.maxsize)
        steps = self._source_of(leg).steps_in(epoch)
        if leg and self._end_places[leg - 1].epoch == epoch:  # a change may leave it no more steps
            return max(steps, self._end_places[leg - 1].step)
        return steps

    def checked(self, epoch: int, step: int) -> Place:
        """A place that a user named."""
        place = Place(as_count("epoch", epoch), as_count("step", step))
        steps = self.steps_in(place.epoch)
        if place.step >= steps:
            raise ConfigError(
                f"step={step} is past the {steps} steps of an epoch. For a count of steps "
                "over all epochs, use seek(*divmod(steps, len(loader)))."
            )
        return place

    def samples(self, place: Place) -> pa.Table:
        """Without the exclusions that came after that step was given."""
        held = [exclusion for exclusion in self.exclusions if exclusion.since <= place]
        history = self if len(held) == len(self.exclusions) else self.excluding(held)
        source = history.source_at(*place)
        first = place.step * source.stride
        positions = np.arange(first, first + source.count(*place))
        return source.name_samples(place.epoch, positions)

    def state(self, place: Place) -> dict[str, Any]:
        history: dict[str, Any] = {}
        if self.ends:
            ends = history["changes"] = list(self.ends)
            leg = self.leg_at(*place)
            if leg < len(ends) and "state" in ends[leg]:
                ends[leg] = ends[leg] | {"state": self._source_of(leg).state_at(*place)}
        if self.exclusions:
            history["excluded"] = self._packed_exclusions
        if self.statistics is not None:
            history["statistics"] = self.statistics
        in_last_leg = max([place, *self._end_places[-1:]])
        of_source = self._source_of(len(self.ends)).state_at(*in_last_leg)
        return make_state(self._identity, self._spec, place, history) | of_source

    @functools.cached_property
    def _identity(self) -> Identity:
        return self.data.lineage.identity()

    @functools.cached_property
    def _packed_exclusions(self) -> list[list[Any]]:
        return [[*exclusion.since, _pack(exclusion.ids)] for exclusion in self.exclusions]


def load_history(
    state: Mapping[str, Any], data: AnyStore, spec: EpochSpec, on_change: OnChange
) -> tuple[RunHistory, Place]:
    """The history and the place that go on from a state, on this store."""
    settings = other_settings(state, spec)
    identity = identity_in(state)
    has_changed = identity["store"] != data.fingerprint
    comparison = data.lineage.compare(identity) if has_changed else None
    differences = "; ".join([*(comparison.differences if comparison else ()), *settings])
    refusal = f"The state cannot be replayed: {differences}."
    obstacle = SAME_SETTINGS if settings else comparison and comparison.obstacle
    if obstacle:
        raise StateError(f"{refusal} {obstacle}")
    place = place_in(state)
    saved = _read_history(state, data, spec)
    if not has_changed:
        if saved.exclusions and not data.lineage.keeps_sample_ids(identity, spec):
            raise StateError(
                "The state excludes samples by their `sample_id`, and this store numbers them in "
                "another way. Use the store and the version that it was saved on."
            )
        resumed = saved.data.resumed(state, spec)
        history = RunHistory(resumed, spec, saved.ends, saved.exclusions, saved.statistics)
        _require_step(history, place)
        return history, place
    try:
        history, place = _continued(state, saved, data, spec, place)
    except StateError as error:
        reason = str(error).removeprefix("The state cannot be replayed. ")
        raise StateError(f"{refusal} {reason}") from error
    if on_change != "continue":
        raise StateError(
            f'{refusal} To go on over the new data, pass on_change="continue" to the Loader or to '
            "`load_state_dict`. To replay it as it was, open the version that it was saved on."
        )
    return history, place


def _read_history(state: Mapping[str, Any], data: AnyStore, spec: EpochSpec) -> RunHistory:
    try:
        saved = state.get(HISTORY, {})
        exclusions = [
            Exclusion(Place(epoch, step), _unpack(ids))
            for epoch, step, ids in saved.get("excluded", ())
        ]
        statistics = saved.get("statistics") or data.lineage.implied_statistics(identity_in(state))
        return RunHistory(
            data.with_fitted(statistics), spec, saved.get("changes", ()), exclusions, statistics
        )
    except (AttributeError, KeyError, TypeError, ValueError, zlib.error) as error:
        if isinstance(error, StateError):
            raise
        raise StateError(NO_STATE) from error


def _require_step(history: RunHistory, place: Place) -> None:
    steps = history.steps_in(place.epoch)
    if place.step >= steps:
        raise StateError(
            f"The state is at epoch {place.epoch}, step {place.step}, and that epoch has {steps} "
            "steps. Pass what `state_dict()` returned."
        )
    history.source_at(*place).count(*place)  # which opens the versions that the place needs


def _continued(
    state: Mapping[str, Any], saved: RunHistory, data: AnyStore, spec: EpochSpec, place: Place
) -> tuple[RunHistory, Place]:
    leg = saved.leg_at(*place)
    identity = identity_in(state)
    if leg < len(saved.ends):  # the run has not reached the later legs, and now never will
        identity = saved.ends[leg]["data"] or identity
        state = saved.ends[leg].get("state", {})
    left = data.lineage.find_outline(identity)
    statistics = saved.statistics
    if statistics is None and data.fitted() is not None:
        left = left or data.lineage.require(identity)
        statistics = left.fitted()
    store = data.with_fitted(statistics)
    statistics = store.fitted() if store.fitted() != data.fitted() else None

    if left is not None:
        identity = left.lineage.identity()
        before = RunHistory(left.resumed(state, spec), spec, saved.ends[:leg])
        _require_step(before, place)
        state = before.source_at(*place).state_at(*place)
    takeover = store.lineage.take_over(identity, state, spec, place)
    end = LegEnd(epoch=takeover.place.epoch, step=takeover.place.step, data=identity)
    if left is not None and state:
        end["state"] = dict(state)
    if takeover.reorders:
        end["reorders"] = True
    if takeover.state:
        store = store.resumed(takeover.state, spec)
    ends = _recent([*saved.ends[:leg], end], place.epoch)
    history = RunHistory(store, spec, ends, saved.exclusions, statistics)
    if place.step >= history.steps_in(place.epoch):
        place = Place(place.epoch + 1, 0)
    return history, place


def _recent(ends: list[LegEnd], epoch: int) -> list[LegEnd]:
    """Those of one epoch are forgotten together, since each leg there depends on the earlier."""
    earlier = [end for end in ends if end["epoch"] < epoch and end["data"]]
    if len(earlier) <= _EARLIER_CHANGES:
        return ends
    first_epoch = earlier[-_EARLIER_CHANGES - 1]["epoch"] + 1
    later = [end for end in ends if end["epoch"] >= first_epoch]
    return [LegEnd(epoch=first_epoch, step=0, data=None), *later]


def as_sample_ids(values: Any) -> np.ndarray:
    """What a user gave to `Loader.exclude`."""
    if isinstance(values, pa.Table) and "sample_id" in values.column_names:
        values = values["sample_id"]
    if not (hasattr(values, "__array__") or isinstance(values, int | str | pa.Scalar)):
        values = [value.as_py() if isinstance(value, pa.Scalar) else value for value in values]
    ids = np.asarray(values.as_py() if isinstance(values, pa.Scalar) else values).reshape(-1)
    if len(ids) and (ids.dtype.kind not in "iu" or ids.astype(np.int64).min() < 0):
        raise ConfigError(
            f"`exclude` takes whole numbers of 0 or more, not {values!r:.60}. Give values from "
            "the column `sample_id` of `loader.samples(epoch, step)`."
        )
    return np.unique(ids.astype(np.int64))


def _ids_of(exclusions: Sequence[Exclusion]) -> np.ndarray:
    arrays = [exclusion.ids for exclusion in exclusions]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *arrays]))


def _pack(ids: np.ndarray) -> str:
    """As differences, so that a run of ids, such as an episode's, takes next to nothing."""
    return base64.b64encode(zlib.compress(np.diff(ids, prepend=0).astype("<i8").tobytes())).decode()


def _unpack(text: str) -> np.ndarray:
    return np.cumsum(np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8"))
