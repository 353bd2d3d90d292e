"""A mix learns the task of its first source."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError
from raydata.core.loader.blocks import Transform
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.mixing import ingest
from raydata.kinds.mixing.config import MixConfig
from raydata.kinds.mixing.schema import SOURCE
from raydata.kinds.mixing.source import MIX
from raydata.kinds.mixing.store import MixStore
from raydata.kinds.registry import objective_type
from raydata.tasks.base import Incomparable, Objective, Outcomes, SampleKeys
from raydata.tasks.decisions import Decision
from raydata.tasks.jobs import Column, Job, Plan, TrainedModel
from raydata.tasks.supervised import Supervised


class MixObjective(Objective):
    """Each source of the first's kind is judged by its own objective, and so in its own units."""

    data: MixStore

    def __init__(self, data: Any, wanted: Collection[str] = (), exclude_seen: bool = True) -> None:
        super().__init__(data, wanted, exclude_seen)
        kind = data.lead.kind
        self._judged = {
            name: objective_type(kind)(store, wanted, exclude_seen)
            for name, store in data.sources.items()
            if store.kind == kind
        }
        if not self._judged:
            raise ConfigError("A mix of mixes cannot be swept. List their sources in one mix.")
        self._lead = next(iter(self._judged.values()))
        self.applies_transform = self._lead.applies_transform
        self.takes_rows = self._lead.takes_rows

    @classmethod
    def given_splits(cls, config: MixConfig, run: Ingestion) -> set[str]:
        return ingest.splits_of(ingest.resolve(*next(iter(config.sources.items()))))

    @property
    def metrics(self) -> tuple[str, ...]:
        return self._lead.metrics

    @property
    def required_methods(self) -> tuple[str, ...]:
        return self._lead.required_methods

    @property
    def classifier(self) -> Supervised | None:
        return self._lead.classifier

    def is_minimised(self, metric: str) -> bool:
        return self._lead.is_minimised(metric)

    def counts_misses(self, metric: str) -> bool:
        return self._lead.counts_misses(metric)

    def averages_classes(self, metric: str) -> bool:
        return self._lead.averages_classes(metric)

    def with_decision(self, decision: Decision) -> Self:
        changed = super().with_decision(decision)
        changed._judged = {
            name: part.with_decision(decision) for name, part in self._judged.items()
        }
        changed._lead = next(iter(changed._judged.values()))
        return changed

    def decision_for(self, trained: Objective) -> Decision:
        return self._lead.decision_for(trained)

    @property
    def for_evaluation(self) -> MixStore:
        judged = {name: own.for_evaluation for name, own in self._judged.items()}
        return self.data.with_sources(self.data.sources | judged)

    def code(self) -> Any:
        """The weights are no part of the fingerprint, and yet they make another trial."""
        return self.data.schedule("train"), [own.code() for own in self._judged.values()]

    def size(self, batch: Any) -> int:
        if not isinstance(batch, Mapping):
            raise ConfigError(f"A mix of {self.data.lead.kind} cannot be swept. Use a Loader.")
        return self._lead.size(batch)

    def loss(self, output: Any, batch: Any) -> Any:
        return self._lead.loss(output, batch)

    def judge(self, model: Any, batch: Any) -> Outcomes:
        if self.data.config.by_class:
            return self._lead.judge(model, batch)
        parts = []
        for name, objective in self._judged.items():
            if rows := [row for row, own in enumerate(batch[SOURCE]) if own == name]:
                parts.append(objective.judge(model, _take(batch, rows)))
        return _joined(parts)

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        return self._lead.summarise(outcomes)

    def count_samples(self, outcomes: Outcomes) -> int:
        return self._lead.count_samples(outcomes)

    def classes_in(self, outcomes: Outcomes) -> frozenset[str]:
        return self._lead.classes_in(outcomes)

    def _with_split(self, split: str) -> dict[str, Objective]:
        return {name: part for name, part in self._judged.items() if split in part.data.splits}

    def misses(self, split: str, skipped: list[dict[str, Any]], judge: Objective) -> Outcomes:
        assert isinstance(judge, MixObjective)
        parts = []
        for name, objective in self._with_split(split).items():
            failures = [failure for failure in skipped if failure.get(MIX, name) == name]
            parts.append(objective.misses(split, failures, judge._judged[name]))
        return _joined(parts)

    def sample_keys(self, split: str, earlier: Any, job: Job) -> SampleKeys:
        return _joined(
            [
                objective.sample_keys(split, _source_of(earlier, name), job)
                for name, objective in self._with_split(split).items()
            ]
        )

    def changes_move_samples(self, earlier: Any) -> bool:
        return any(
            objective.changes_move_samples(_source_of(earlier, name))
            for name, objective in self._judged.items()
        )

    def translate(self, trained: TrainedModel, split: str, job: Job) -> Iterator[Any]:
        if lacking := [name for name in self._judged if name not in trained.data.sources]:
            raise Incomparable(f"The model was trained without the source {lacking[0]}.")
        start = 0
        for name, objective in self._with_split(split).items():
            stop = start + objective.data.splits[split]
            only = None if job.only is None else job.only[start:stop]
            start = stop
            if only is not None and not only.any():
                continue
            part = dataclasses.replace(job, only=only, skipped=[])
            for batch in objective.translate(_OnSource(trained, name), split, part):
                yield {**batch, SOURCE: [name] * objective.size(batch)}
            job.skipped += [failure | {MIX: name} for failure in part.skipped]

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        return self._lead.plan_predictions(_OnSource(trained, next(iter(self._judged))), path, job)

    @property
    def extras(self) -> list[str]:
        return self._lead.extras

    def request_columns(self, job: Job) -> list[Column]:
        return self._lead.request_columns(job)

    def predict_request(self, rows: pa.Table, predict: Callable[[Any], pa.Table]) -> pa.Table:
        return self._lead.predict_request(rows, predict)

    @property
    def renamed_columns(self) -> dict[str, str]:
        return self._lead.renamed_columns

    def answer_columns(self) -> list[Column]:
        return self._lead.answer_columns()


def _joined(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {key: np.concatenate([part[key] for part in parts]) for key in (parts or [{}])[0]}


def _source_of(earlier: Any, name: str) -> Any:
    """What stood for a source in an earlier store, which need not have been a mix."""
    return earlier.sources.get(name, earlier.lead) if isinstance(earlier, MixStore) else earlier


def _with_source(transform: Transform, name: str, sample: Any, rng: np.random.Generator) -> Any:
    return transform(sample | {SOURCE: name}, rng)


def _take(batch: Any, rows: list[int]) -> Any:
    if isinstance(batch, Mapping):
        return {key: _take(member, rows) for key, member in batch.items()}
    return [batch[row] for row in rows] if isinstance(batch, list) else batch[rows]


@dataclasses.dataclass
class _OnSource:
    """A model of a mix, as if it had been trained on one source alone."""

    trained: TrainedModel
    name: str

    def __post_init__(self) -> None:
        self.is_torch = self.trained.is_torch
        self.facts = self.trained.facts
        self.files = self.trained.files

    @property
    def data(self) -> Any:
        return self.trained.data.sources[self.name]

    @property
    def transform(self) -> Transform | None:
        transform = self.trained.transform
        return transform and functools.partial(_with_source, transform, self.name)

    def objective(self, wanted: Collection[str] = (), exclude_seen: bool | None = None) -> Any:
        return objective_type(self.data.kind)(self.data, wanted, exclude_seen is not False)

    def run(self, function: Any, batch: Any) -> Any:
        return self.trained.run(function, batch)

    def __call__(self, batch: Any) -> Any:
        return self.trained(batch)
