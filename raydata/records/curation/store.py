"""A store whose videos or episodes can be listed, filtered and given more columns."""

import functools
import os
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from typing_extensions import TypeVar

from raydata.core.config.base import RawConfig, is_frame, require_actors, to_list
from raydata.core.errors import ConfigError
from raydata.core.findings import Findings, Progress
from raydata.core.io import storage
from raydata.core.order.positions import EpochSpec
from raydata.core.order.weighted import WeightedDraws, WeightedRows
from raydata.core.store import versions
from raydata.core.store.base import Built, Store
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.core.store.lineage import with_manifest
from raydata.core.store.report import Figure
from raydata.core.store.versions import ViewOrigin
from raydata.records.batch_columns import decoded
from raydata.records.curation import joining, steps
from raydata.records.curation.building import ViewPlan
from raydata.records.curation.config import CurationOptions, JoinRule, OnMissing, OnRepeated
from raydata.records.curation.figures import view_figures
from raydata.records.curation.lineage import ViewLineage, record_view
from raydata.records.curation.steps import NewLabels, NumberedLabels
from raydata.records.curation.stored import column_tables
from raydata.records.curation.table import LazyColumns, SampleTable
from raydata.records.derived.config import Derive
from raydata.records.filters import RowFilter
from raydata.records.key_patterns import matching_keys

C = TypeVar("C", bound=CurationOptions)
Content = TypeVar("Content", bound=Mapping[str, Any])
_Columns = str | Sequence[str] | Mapping[str, str]


class CuratedStore(Store[C, Content]):
    """What stores of videos and of episodes share.

    `where`, `join` and `derive` each return a view: a store like any other, which reads the same
    files. They can be chained in any order, and change no other store.
    """

    #: What a row of `samples` is, in the plural.
    unit: ClassVar[str]
    #: The column by which users know a row, and others that only say which row it is.
    name_column: ClassVar[str] = "episode"
    uncharted: ClassVar[tuple[str, ...]] = ("path", "episode_index")
    #: Whether `build` applies the conditions of `filter` that its inputs have the columns for.
    filters_inputs: ClassVar[bool] = False
    #: Whether it has `number_labels`.
    has_labels: ClassVar[bool] = False

    def samples(self, split: str | None = None, *, columns: Sequence[str] = ()) -> pa.Table:
        """Return a table with a row for each video or episode. It decodes nothing, without Ray.

        It has `sample_id`, `split`, what the ingest found out, and the columns that were kept,
        joined or derived. An array is shown by its type and shape. `duplicate` is true for all but
        one of the samples that have the same `content_hash`.

        Args:
            split: The split to list, by default all.
            columns: The columns to give, by default all.
        """
        if split is not None:
            self.require_split(split)
        samples = SampleTable(self)
        names = [samples.find(name, "columns") for name in to_list(columns)] or samples.names
        return pa.concat_tables(
            pa.table({name: decoded(samples.column(of_split, name)) for name in names})
            for of_split in ([split] if split else samples.splits)
        )

    def where(self, condition: str | Sequence[str]) -> Self:
        """Return a view of the samples that meet a condition. Each keeps its id and its split.

        Classes keep their numbers. Statistics are fitted on the samples that are left.

        Args:
            condition: In the language of `filter`, over the columns of `samples`, as in
                `"motion > 0.01 and not duplicate"`. Of a list, all must hold.

        Raises:
            ConfigError: It is no condition, names an unknown column, or leaves no sample.
        """
        conditions = list(to_list(condition))
        if not all(isinstance(text, str) for text in conditions):
            raise ConfigError(f"`where` takes a condition as text, not {condition!r:.60}.")
        try:
            parts = steps.in_order(conditions)
        except ValueError as error:
            raise ConfigError(f"{error}.") from error
        samples = SampleTable(self)
        for name in RowFilter(parts).columns:
            samples.find(name, "where")
        view = functools.reduce(steps.filtered, parts, self)
        return self._recorded(view, f"where({' and '.join(parts)!r})", conditions)

    def join(
        self,
        table: Any,
        on: _Columns = "path",
        *,
        columns: _Columns = (),
        on_missing: OnMissing = "refuse",
        on_repeated: OnRepeated = "refuse",
        classes: Sequence[str] = (),
        text: Mapping[str, Any] | None = None,
    ) -> Self:
        """Return a view whose samples, and their batches, have the columns of a table too.

        Rows that match no sample are passed over. A column that is named `label` replaces the
        labels, and one with the name of a kept, joined or derived column replaces that.

        Args:
            table: A DataFrame, an Arrow table, a dict of columns, or the path of a file.
            on: The key: one or more columns that both have, or `{the samples' column: the
                table's}`. A relative `path` matches the end of a sample's path.
            columns: The columns to add: a list, or `{new name: column}`; by default all.
            on_missing: What to do with a sample that has no row: `refuse`, `drop`, or `keep` it
                with missing values, or with its old ones where a column is replaced.
            on_repeated: Whether to `refuse` a key that several rows have, or to take the `first`
                or the `last`.
            classes: For joined labels, the class names in the order of their numbers. By default
                the store's classes keep their numbers, and new ones follow.
            text: How a CSV file is read, as under the config's key `text`.

        Raises:
            InputError: A key is missing or repeated.
        """
        options = {"on": on, "columns": columns, "classes": classes, "text": text or {}}
        options |= {"on_missing": on_missing, "on_repeated": on_repeated}
        rule = RawConfig(options, "join").build(JoinRule)
        scan = Scan()
        name = "The table"
        if isinstance(table, str | os.PathLike):
            name, table, _ = joining.read_table(storage.absolute(table), rule, scan)
        elif not (is_frame(table) or isinstance(table, Mapping)):
            raise ConfigError(
                f"`join` takes a table, a dict of columns or a path, not {table!r:.60}."
            )
        prepared = joining.prepare(table, name, rule, self.shards)
        view = steps.joined(self, prepared, rule, scan)
        _warn(scan)
        return self._recorded(view, f"join({', '.join(prepared.columns)})")

    def derive(
        self,
        name: str,
        function: Any = None,
        *,
        num_gpus: float = 0,
        batch_size: int = 16,
        num_actors: int | None = None,
        reduce: Literal["mean", "min", "max"] = "mean",
        options: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> Self:
        """Return a view with one more column, which a function computes from evaluation batches.

        The results are kept in the store's folder. Only those are computed that are missing, or
        whose sample, function or options have changed.

        Args:
            name: The column's name, which is also its key in batches.
            function: Takes a batch, and returns a value or an array for each of its samples. A
                class is built once in each actor, and then called. Without one, `name` is that of
                a built-in measure: `motion` or `brightness`.
            num_gpus: The GPUs that each actor reserves.
            batch_size: The number of samples that the function gets at once.
            num_actors: The number of Ray actors. With 0 the work is done in this process.
            reduce: How the numbers of a video's clips, or of an episode's steps, become the one
                that `samples` and `where` see.
            options: Keys for `with_options` that hold for this pass only, such as a small `size`.
            progress: Show a progress bar on standard error.
        """
        require_actors(num_actors)
        arguments = {"function": function, "num_gpus": num_gpus, "batch_size": batch_size}
        arguments |= {"reduce": reduce, "options": options or {}}
        derive = RawConfig(arguments, "derive").build(Derive)
        run = Ingestion(self.uri, num_actors, Progress(progress))
        view = steps.derived(self, name, derive, run)
        keys = getattr(self.config, "keys", None)
        if keys and not matching_keys(keys, [name]):
            run.progress.say(f"{name}: not in batches until `with_options(keys=...)` names it")
        _warn(run)
        return self._recorded(view, f"derive({name!r})")

    def _recorded(self, view: Self, step: str, conditions: Sequence[str] | None = None) -> Self:
        """`view`, which a step made from this store. `conditions` are those of a `where`."""
        origin = self.manifest.get("view_of") or ViewOrigin(
            content_id=self.manifest["content_id"], splits=self.splits, steps=[], filters=[]
        )
        origin = origin | {"steps": [*origin["steps"], step]}
        if conditions is None or origin["filters"] is None:
            origin["filters"] = None
        else:
            origin["filters"] = [*origin["filters"], list(conditions)]
        manifest = view.manifest | {"view_of": origin}
        view = type(self)(self.uri, manifest, self.config, self.shards)
        if manifest["content_id"] != self.manifest["content_id"]:
            record_view(view)
        return view

    def at_version(self, version: int) -> Self:
        """Return another `version` of this store, with this one's options and `where` calls."""
        origin = self.manifest.get("view_of")
        if origin is None or version == self.version:
            return super().at_version(version)
        if origin["filters"] is None:
            raise ConfigError(
                f"This view has columns that belong to version {self.version}. Use "
                f"`raydata.open(path, version={version})`, and join or derive them there."
            )
        store = with_manifest(self, versions.read_manifest(self.uri, version))
        return functools.reduce(type(self).where, origin["filters"], store)

    def with_options(self, **options: Any) -> Self:
        if "filter" in options:
            raise ConfigError("`filter` is no option of batches. Call `data.where(condition)`.")
        changed = super().with_options(**options)
        if options.get("weight_column") not in (None, self.config.weight_column):
            changed.check_weights()
        return changed

    @property
    def lineage(self) -> ViewLineage:
        return ViewLineage(self)

    @classmethod
    def build_version(cls, config: C, run: Ingestion) -> Built[Content]:
        plan = ViewPlan(cls, config, run)
        return plan.apply(cls.build(plan.input_config, run), run)  # type: ignore[arg-type]

    @classmethod
    def for_inputs(cls, config: C) -> C:
        """The config without the conditions that need joined or derived columns."""
        return ViewPlan(cls, config, Scan()).input_config  # type: ignore[return-value]

    def figures(self) -> Iterator[Figure]:
        yield from view_figures(self)

    # What a kind's source asks for.

    @property
    def column_names(self) -> list[str]:
        """Those of `samples`."""
        return SampleTable(self).names

    def added_columns(self, split: str) -> pa.Table:
        """The joined and derived columns, with arrays as their cells."""
        if not column_tables(self.shards, self.content):
            return pa.table({})
        samples = SampleTable(self)
        return pa.table({name: samples.added(split, name) for name in samples.added_names})

    def sample_weights(self, split: str = "train") -> np.ndarray | None:
        """The `weight_column` of each video or episode, if that is set."""
        column = self.config.weight_column
        return SampleTable(self).weights(split, column) if column else None

    def check_weights(self) -> None:
        if "train" in self.splits:
            self.sample_weights()

    def weighted_draws(
        self,
        spec: EpochSpec,
        sizes: np.ndarray | int | Callable[[], np.ndarray],
        together: int = 1,
        *,
        rows: np.ndarray | None = None,
        total: int | None = None,
    ) -> WeightedDraws | None:
        """For `Source.draws`. The arguments are those of an `Inventory`, perhaps of some `rows`."""
        if not (self.config.weight_column and spec.is_training):
            return None

        def weighted_rows() -> WeightedRows:
            weights = self.sample_weights(spec.split)
            assert weights is not None
            return WeightedRows(
                weights=weights if rows is None else weights[rows],
                sizes=sizes() if callable(sizes) else sizes,
            )

        return WeightedDraws(spec, weighted_rows, together, total)

    def unfiltered(self) -> Self:
        """With all rows of its catalogs, for `sample_facts` and `sample_pictures` only."""
        view = self.content.get("view", {})
        if "members" not in view:
            return self
        content = {**self.content, "view": {key: view[key] for key in view if key != "members"}}
        return type(self)(self.uri, self.manifest | {"content": content}, self.config, self.shards)

    # What a kind supplies. Its content has `catalogs`, which it reads through `ViewRows`.

    @abstractmethod
    def sample_facts(self, split: str) -> pa.Table | LazyColumns:
        """What is known of each row of a catalog, with 16 hex digits as `content_hash`."""

    @abstractmethod
    def sample_pictures(self, split: str, rows: Sequence[int]) -> list[tuple[str, bytes]]:
        """Captions and JPEG files that show some rows of a catalog."""

    @abstractmethod
    def recounted(self) -> Self:
        """After its members have changed: with the sizes and the statistics that follow."""

    def fixed_names(self) -> set[str]:
        """The names that no added column may have."""
        return set(self.unfiltered().sample_facts(next(iter(self.splits))).column_names)

    def require_free_names(self) -> None:
        """After options that give batches other keys."""
        for name in column_tables(self.shards, self.content):
            steps.require_free(self, name)

    def content_of_key(self, split: str, key: str) -> pa.Array | None:
        """For a key of batches that `content_hash` does not cover, a value for each row."""
        return None

    def number_labels(
        self, labels: NewLabels, findings: Findings, known: Mapping[str, Any] | None = None
    ) -> NumberedLabels:
        """The classes of the content `known`, by default its own, keep their numbers."""
        raise NotImplementedError

    def known_labels(
        self, earlier: Mapping[str, Any], shared: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """The content of an earlier version, with the classes that its mix has gained."""
        return earlier


def _warn(findings: Findings) -> None:
    for warning in findings.warnings:
        warnings.warn(warning, stacklevel=3)
