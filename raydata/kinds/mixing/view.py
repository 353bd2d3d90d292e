"""A mix learns the task of its first source, and predicts as that source would."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata.core.errors import ConfigError
from raydata.core.io import storage
from raydata.core.loader import tensors
from raydata.core.loader.blocks import Transform
from raydata.core.store.base import AnyStore, Store
from raydata.kinds.mixing.config import CarriedFunctions, MixConfig
from raydata.kinds.mixing.embodiments import embodiment_of
from raydata.kinds.mixing.ingest import FOLDER, resolve, splits_of
from raydata.kinds.mixing.schema import SOURCE
from raydata.kinds.mixing.source import MIX
from raydata.kinds.mixing.store import MixStore, mix
from raydata.kinds.registry import find_kind, objective_type
from raydata.records import optional_keys
from raydata.records.curation.config import CurationOptions
from raydata.records.curation.trained import bundled_functions
from raydata.records.optional_keys import OBS, PRESENT, OptionalKey
from raydata.tasks.base import LearningTask, Outcomes
from raydata.tasks.jobs import Job, Plan, Skipped, TrainedModel
from raydata.tasks.objective import Incomparable, Objective, SampleKeys, concatenate
from raydata.tasks.regression import ActionRegression, ActionsBySource

if TYPE_CHECKING:
    from raydata.kinds.episodes.processor import Processor

_LABEL = "label"


class MixObjective(Objective):
    """Each source of the first's kind is scored by its own objective, and so in its own units."""

    data: MixStore

    @classmethod
    def check_random_split(cls, config: MixConfig) -> None:
        for name, entry in config.sources.items():
            source = resolve(name, entry)
            if isinstance(source, Store) or "test" in splits_of(source):
                continue
            kind = source.kind  # type: ignore[attr-defined]
            if find_kind(kind).objective:
                objective_type(kind).check_random_split(source)

    @functools.cached_property
    def _scored(self) -> dict[str, Objective]:
        kind = self.data.lead.kind
        unlabelled = self._without_targets()
        objectives = {
            name: objective_type(kind)(store, self.wanted, self.exclude_seen, self.decision)
            for name, store in self.data.sources.items()
            if store.kind == kind and name not in unlabelled
        }
        if not objectives:
            raise ConfigError("A mix of mixes cannot be swept. List their sources in one mix.")
        return objectives

    def _without_targets(self) -> list[str]:
        """The sources that lack the key which is learnt, as `optional` allows them to."""
        lead: Any = self.data.lead
        target = lead.chain.action_name if lead.kind == "episodes" else _LABEL
        names = next(
            (key["absent_in"] for key in self.data.optional_keys if key["name"] == target), []
        )
        if (first := next(iter(self.data.sources))) in names:
            raise ConfigError(
                f"The first source sets the task, and {first} has no {target!r}. Put one first "
                "that has it."
            )
        return names

    def _scored_in(self, split: str) -> dict[str, Objective]:
        return {name: part for name, part in self._scored.items() if split in part.data.splits}

    @property
    def lead(self) -> Objective:
        return next(iter(self._scored.values()))

    @functools.cached_property
    def task(self) -> LearningTask:
        task = self.lead.task
        if not isinstance(task, ActionRegression) or len(self._scored) == 1:
            return task
        robots = {
            (embodiment_of(part.data), part.data.chain.action.joined_shape)
            for part in self._scored.values()
        }
        return ActionsBySource(task.scale, tuple(self._scored), share_units=len(robots) == 1)

    def targets(self, batch: Mapping[str, Any]) -> Any:
        return self.lead.targets(self._labelled(batch, batch))

    def _labelled(self, values: Any, batch: Mapping[str, Any]) -> Any:
        """Without the rows whose `label` is only the zero of an optional key."""
        if self._lacks_labels and _LABEL + PRESENT in batch:
            return _take(values, batch[_LABEL + PRESENT].nonzero()[:, 0].tolist())
        return values

    @functools.cached_property
    def _lacks_labels(self) -> bool:
        return self.data.lead.kind != "episodes" and bool(self._without_targets())

    def size(self, batch: object) -> int:
        if not isinstance(batch, Mapping):
            raise ConfigError(f"A mix of {self.data.lead.kind} cannot be swept. Use a Loader.")
        return self.lead.size(batch)

    def loss(self, output: Any, batch: Mapping[str, Any]) -> Any:
        return self.lead.loss(self._labelled(output, batch), self._labelled(batch, batch))

    @property
    def for_evaluation(self) -> MixStore:
        scored = {name: part.for_evaluation for name, part in self._scored.items()}
        return self.data.with_sources(self.data.sources | scored)

    def evaluate_batch(self, model: Any, batch: Mapping[str, Any]) -> Outcomes:
        if self.data.config.by_class:
            return self.lead.evaluate_batch(model, batch)
        outcomes = []
        for number, (name, part) in enumerate(self._scored.items()):
            rows = [row for row, source in enumerate(batch[SOURCE]) if source == name]
            if not rows:
                continue
            of_source = part.evaluate_batch(model, _take(batch, rows))
            if isinstance(self.task, ActionsBySource):
                of_source["source"] = np.full(len(of_source["loss"]), number)
            outcomes.append(of_source)
        return concatenate(outcomes)

    def misses(self, split: str, skipped: Skipped, scored: Objective) -> Outcomes:
        assert isinstance(scored, MixObjective)
        outcomes = []
        for name, part in self._scored_in(split).items():
            failures = [failure for failure in skipped if failure.get(MIX, name) == name]
            outcomes.append(part.misses(split, failures, scored._scored[name]))
        return concatenate(outcomes)

    def code(self) -> object:
        """The weights are no part of the fingerprint, and yet they make another trial."""
        return self.data.schedule("train"), [part.code() for part in self._scored.values()]

    def bundled_config(self) -> dict[str, Any]:
        entries = self.data.config.sources.items()
        carried = {name: self._functions_of(name, entry) for name, entry in entries}
        return {"sources": carried} if any(source.derive for source in carried.values()) else {}

    def _functions_of(self, name: str, entry: Any) -> CarriedFunctions:
        """A source that is a finished store holds no code."""
        if isinstance(entry, CarriedFunctions):
            return entry
        is_derived = getattr(self.data.sources[name].config, "derive", None)
        is_ingested_here = self.data.sources[name].uri == storage.join(self.data.uri, FOLDER, name)
        if is_derived and is_ingested_here:
            source = resolve(name, entry)
            if isinstance(source, CurationOptions):
                return CarriedFunctions(**bundled_functions(source))
        return CarriedFunctions()

    def batches_for(self, trained: TrainedModel, split: str, job: Job) -> Iterator[dict[str, Any]]:
        for name in self._scored:
            if name not in trained.data.sources:
                raise Incomparable(f"The model was trained without the source {name}.")
        start = 0
        for name, part in self._scored_in(split).items():
            stop = start + part.data.splits[split]
            only = None if job.only is None else job.only[start:stop]
            start = stop
            if only is not None and not only.any():
                continue
            source_job = dataclasses.replace(job, only=only, skipped=[])
            on_source = _OnSource(trained, name)
            for batch in part.batches_for(on_source, split, source_job):
                yield {**on_source.filled(batch), SOURCE: [name] * part.size(batch)}
            job.skipped += [failure | {MIX: name} for failure in source_job.skipped]

    def sample_keys(self, split: str, earlier: AnyStore, job: Job) -> SampleKeys:
        return concatenate(
            part.sample_keys(split, _source_of(earlier, name), job)
            for name, part in self._scored_in(split).items()
        )

    def changes_move_samples(self, earlier: AnyStore) -> bool:
        return any(
            part.changes_move_samples(_source_of(earlier, name))
            for name, part in self._scored.items()
        )

    def all_in_train(self) -> MixStore:
        """A source of another kind is not scored, and keeps its splits."""
        sources = self.data.sources | {
            name: part.all_in_train() for name, part in self._scored.items()
        }
        options = self.data.config.given()
        for key in ("kind", "sources", "val_ratio", "test_ratio"):
            options.pop(key, None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ingest has given the same
            return mix(sources, **options).with_fitted(self.data.fitted())

    def as_model_of_lead(self, trained: TrainedModel) -> TrainedModel:
        return _OnSource(trained, next(iter(self._scored)))

    def processors(self) -> dict[str, "Processor"]:
        robots = (name for name, part in self._scored.items() if part.processors())
        return {name: self.data.processor(name) for name in robots}

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        return self.lead.plan_predictions(self.as_model_of_lead(trained), path, job)


def _source_of(earlier: AnyStore, name: str) -> AnyStore:
    """What stood for a source in an earlier store, which need not have been a mix."""
    return earlier.sources.get(name, earlier.lead) if isinstance(earlier, MixStore) else earlier


def _take(batch: Any, rows: list[int]) -> Any:
    if isinstance(batch, Mapping):
        return {key: _take(member, rows) for key, member in batch.items()}
    return [batch[row] for row in rows] if isinstance(batch, list) else batch[rows]


def _as_in_mix(
    transform: Transform, name: str, keys: list[OptionalKey], sample: Any, rng: np.random.Generator
) -> Any:
    return transform(optional_keys.fill(sample, keys) | {SOURCE: name}, rng)


def _rows_in(batch: Any) -> int:
    return _rows_in(next(iter(batch.values()))) if isinstance(batch, Mapping) else len(batch)


class _OnSource:
    """A model of a mix, as if it had been trained on one source alone."""

    def __init__(self, trained: TrainedModel, name: str) -> None:
        self._trained = trained
        self._name = name
        self.is_torch = trained.is_torch
        self.other_store = None
        self.facts = trained.facts
        self.files = trained.files

    @property
    def data(self) -> AnyStore:
        return self._trained.data.sources[self._name]

    @property
    def transform(self) -> Transform | None:
        transform = self._trained.transform
        keys = self._trained.data.optional_keys
        return transform and functools.partial(_as_in_mix, transform, self._name, keys)

    def filled(self, batch: Any) -> Any:
        """A batch of the source alone, with the optional keys, unless a transform has had them."""
        keys = self._trained.data.optional_keys
        if not keys or self._trained.transform:
            return batch
        names: dict[str, Any] = dict.fromkeys(batch)
        if OBS in batch:
            names[OBS] = dict.fromkeys(batch[OBS])
        sample = optional_keys.fill(names, keys)
        added = tensors.to_torch(tensors.stack([sample] * _rows_in(batch)))
        filled = added | dict(batch)
        if OBS in batch:
            filled[OBS] = added[OBS] | batch[OBS]
        return filled

    def objective(
        self, wanted: Collection[str] = (), exclude_seen: bool | None = None
    ) -> Objective:
        decision = self._trained.objective().decision
        return objective_type(self.data.kind)(
            self.data, wanted, exclude_seen is not False, decision
        )

    def run(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        return self._trained.run(function, batch and self.filled(batch))

    def __call__(self, batch: Any) -> Any:
        return self._trained(self.filled(batch))
