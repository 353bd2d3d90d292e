"""The view that a config states, made from what the kind's ingest has found."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.core.store.versions import Manifest
from raydata.formats.options import match_column
from raydata.records.curation import joining, steps
from raydata.records.curation.config import CurationOptions, Join
from raydata.records.curation.figures import FILTERS, FilterReport, report_filter
from raydata.records.curation.stored import LABEL
from raydata.records.curation.table import SampleTable
from raydata.records.filters import RowFilter

if TYPE_CHECKING:
    from raydata.records.curation.store import CuratedStore

#: The key of `Built.details` for the conditions that the kind's ingest was given and has left.
CONDITIONS_LEFT = "conditions_left"


class _ReadJoin(NamedTuple):
    join: Join
    file: joining.TableFile
    #: Of the columns that it adds.
    names: list[str]


class ViewPlan:
    """Reads a config's tables, so that a wrong one stops the ingest before its long stages."""

    def __init__(
        self, kind: "type[CuratedStore[Any, Any]]", config: CurationOptions, scan: Scan
    ) -> None:
        self._kind = kind
        self._config = config
        self._joins = [self._read(join, scan) for join in config.join]
        #: The names of the columns that each step adds.
        self._coming = [read.names for read in self._joins] + [[name] for name in config.derive]
        conditions = steps.in_order(config.filter)
        early = [
            condition
            for condition in conditions
            if kind.filters_inputs and not self._must_wait(condition)
        ]
        self._pending = [condition for condition in conditions if condition not in early]
        #: What the kind's ingest gets.
        self.input_config = config.model_copy(update={"filter": tuple(early)})
        self._reports: list[FilterReport] = []

    @staticmethod
    def _read(join: Join, scan: Scan) -> _ReadJoin:
        file = joining.read_table(join.table, join, scan)
        names = joining.taken_columns(file.rows.column_names, join, file.name)
        return _ReadJoin(join, file, list(names))

    def _must_wait(self, condition: str) -> bool:
        """Whether it needs a column that is still to come."""
        coming = [name for names in self._coming for name in names]
        return any(match_column(name, coming) for name in RowFilter([condition]).columns)

    def apply(self, built: Built[Any], run: Ingestion) -> Built[Any]:
        config = self._config
        details = dict(built.details)
        self._pending = steps.in_order([*details.pop(CONDITIONS_LEFT, ()), *self._pending])
        if not (self._pending or self._coming or config.weight_column):
            return dataclasses.replace(built, details=details)
        ingested = self._unpublished(built, run)
        self._check_names(ingested)
        known = _known_labels(ingested, run)
        store = self._filtered(ingested)
        for read in self._joins:
            with run.progress.timed("join"):
                table = joining.prepare(read.file.rows, read.file.name, read.join, run.shards)
                store = steps.joined(store, table, read.join, run, known)
            del self._coming[0]
            store = self._filtered(store)
        for name, derive in config.derive.items():
            store = steps.derived(store, name, derive, run, known)
            del self._coming[0]
            store = self._filtered(store)
        store.check_weights()

        for split in ingested.splits.keys() - store.splits.keys():
            run.warn(f"`filter` or `join` leaves none of the {store.unit} of {split}")
        counts = dict(built.counts)
        if left_out := _count(ingested) - _count(store):
            counts[f"{store.unit}_filtered_out"] = left_out
        if self._reports:
            details[FILTERS] = self._reports
        if "classes" in details:
            details["classes"] = store.content["classes"]
        return dataclasses.replace(
            built,
            content=store.content,
            content_id=store.manifest["content_id"],
            splits=store.splits,
            rows=sum(store.splits.values()),
            sources=[*built.sources, *(file for read in self._joins for file in read.file.files)],
            counts=counts,
            details=details,
        )

    def _unpublished(self, built: Built[Any], run: Ingestion) -> "CuratedStore[Any, Any]":
        config = self._config
        manifest = {
            "format_version": self._kind.format_version,
            "kind": config.kind,  # type: ignore[attr-defined]
            "config": config.model_dump(mode="json", exclude_unset=True),
            "changed_defaults": list(config.earlier_defaults),
            "splits": {split: rows for split, rows in built.splits.items() if rows},
            "content_id": built.content_id,
            "content": built.content,
        }
        return self._kind(run.uri, cast(Manifest, manifest), config, run.shards)

    def _check_names(self, store: "CuratedStore[Any, Any]") -> None:
        """Before any function runs."""
        samples = SampleTable(store)
        coming = [name for names in self._coming for name in names]
        for name in RowFilter(self._pending).columns:
            samples.find(name, "filter", coming)
        if self._config.weight_column:
            samples.find(self._config.weight_column, "weight_column", coming)
        for name in self._config.derive:
            if name != LABEL:
                steps.require_free(store, name)

    def _filtered(self, store: "CuratedStore[Any, Any]") -> "CuratedStore[Any, Any]":
        """Applies the conditions whose columns are all there by now."""
        for condition in list(self._pending):
            may_lose_samples = len(self._coming) > len(self._config.derive)  # in a join
            is_last = not (may_lose_samples or any(map(self._must_wait, self._pending)))
            if self._must_wait(condition) or (steps.needs_the_rest(condition) and not is_last):
                continue
            samples = SampleTable(store)
            flags = samples.passes(condition)
            self._reports.append(report_filter(samples, condition, flags))
            store = steps.narrowed(store, samples, flags, condition)
            self._pending.remove(condition)
        return store


def _known_labels(store: "CuratedStore[Any, Any]", run: Ingestion) -> Mapping[str, Any] | None:
    """New labels go on from the classes of the last version, and not from today's inputs."""
    previous = run.previous(store.kind)
    if previous is None or "labels" not in previous["content"].get("view", {}):
        return None
    return store.known_labels(previous["content"], run.shared_numbering)


def _count(store: "CuratedStore[Any, Any]") -> int:
    return sum(map(len, SampleTable(store).rows.values()))
