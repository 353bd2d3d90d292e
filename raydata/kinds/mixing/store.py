"""A mix of stores."""

import contextlib
import functools
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import pyarrow as pa

from raydata.core.config.base import RawConfig
from raydata.core.errors import ConfigError, RaydataError, StateError, suggest
from raydata.core.io import storage
from raydata.core.loader.rows import samples_as_dataset
from raydata.core.order.buckets import BucketShape
from raydata.core.order.hashing import digest
from raydata.core.order.positions import EpochSpec
from raydata.core.store.base import AnyStore, Built, Store
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.report import Bars, Figure
from raydata.core.store.versions import (
    Manifest,
    changes_between,
    published_id,
    read_manifest,
    version_of,
)
from raydata.kinds.mixing import blend, ingest
from raydata.kinds.mixing.action_free import following_robots
from raydata.kinds.mixing.buckets import BucketedMix
from raydata.kinds.mixing.config import CarriedFunctions, MixConfig
from raydata.kinds.mixing.content import (
    MixContent,
    StoredSource,
    content_id_of,
    content_of,
    plain_spec,
    require_mixable,
)
from raydata.kinds.mixing.embodiments import fitted_by_source, with_newcomers
from raydata.kinds.mixing.lineage import MixLineage, require_unfinished_passes
from raydata.kinds.mixing.optional import with_optional
from raydata.kinds.mixing.schema import with_room_for_all
from raydata.kinds.mixing.source import MIX, BalancedSource, MixSource
from raydata.kinds.mixing.tables import scaled_alike
from raydata.kinds.registry import stored_kind
from raydata.records.key_patterns import matching_keys
from raydata.records.optional_keys import OptionalKey

if TYPE_CHECKING:
    import ray.data

    from raydata.kinds.episodes.processor import Processor


def mix(
    sources: Mapping[str, AnyStore],
    weights: Mapping[str, float] | None = None,
    epoch_samples: int | None = None,
    **options: Any,
) -> "MixStore":
    """Return several stores as one, for a `Loader`. Nothing is written.

    Args:
        sources: Stores from `ingest`, `open` or `from_dataset`, by name.
        weights: Each source's share of the samples, in any scale. The default is its size.
        epoch_samples: The number of samples in a shuffled epoch, by default as many as the sources
            have together.
        options: `schedule`, `ramp`, `by_class`, `drop_keys`, `optional` and `check_names`, as in a
            config of `kind: mix`.
    """
    arguments = {"sources": sources, "weights": weights or {}, "epoch_samples": epoch_samples}
    config = RawConfig(arguments | options, "raydata.mix").build(MixConfig)
    if config.val_ratio or config.test_ratio:
        raise ConfigError(
            "raydata.mix takes its sources' own splits. Set the ratios at their ingest."
        )
    for name, source in config.sources.items():
        if not isinstance(source, Store):
            raise ConfigError(
                f"raydata.mix takes stores; give {name} to raydata.ingest or open first."
            )
    return _in_memory(config, config.sources, lambda message: warnings.warn(message, stacklevel=3))


def _in_memory(
    config: MixConfig, stores: dict[str, AnyStore], warn: Callable[[str], None]
) -> "MixStore":
    stores = following_robots(stores, config.optional)
    require_mixable(config, stores, warn)
    data = _unchecked(config, stores, warn)
    keys = set()
    for split in data.splits:
        data.schedule(split)
        keys |= set(map(str, data.source(plain_spec(split, shuffle=False)).aligner.keys))
    if unknown := [key for key in config.drop_keys if not matching_keys([key], keys)]:
        raise ConfigError(f"`drop_keys` has {unknown[0]!r}, which no source gives. Remove it.")
    return data


def _unchecked(
    config: MixConfig, stores: dict[str, AnyStore], warn: Callable[[str], None]
) -> "MixStore":
    content = content_of(config, stores, warn)
    manifest = {
        "format_version": MixStore.format_version,
        "kind": config.kind,
        "config": config.model_dump(mode="json", exclude_unset=True),
        "splits": {split: sum(counts.values()) for split, counts in content["sizes"].items()},
        "content_id": content_id_of(stores),
        "content": content,
    }
    return MixStore(f"mix:{'+'.join(stores)}", cast(Manifest, manifest), config)


class MixStore(Store[MixConfig, MixContent]):
    """Several stores that share each batch."""

    config_type = MixConfig

    def __repr__(self) -> str:
        return f"<raydata mix of {', '.join(self.sources)}: {self.splits}>"

    @classmethod
    def given_splits(cls, config: MixConfig) -> set[str]:
        name, source = next(iter(config.sources.items()))
        return ingest.splits_of(ingest.resolve(name, source))

    @classmethod
    def build(cls, config: MixConfig, run: Ingestion) -> Built[MixContent]:
        earlier = {}
        with contextlib.suppress(RaydataError):  # the sources remember their own numbers
            if previous := run.previous(config.kind):
                earlier = cls(run.uri, previous).sources
        stores = ingest.ingest_sources(config, earlier, run)
        data = _in_memory(config, stores, run.warn)
        root = run.shards.root
        for split in list(data.splits)[:1]:
            shown = (f"{name} {share:.1%}" for name, share in list(data.shares(split).items())[:12])
            run.show_guess(f"shares of {split}: {', '.join(shown)}")
        sources: dict[str, StoredSource] = {}
        content = data.content.copy()
        stores = content.pop("stores")
        for name, store in stores.items():
            inside = store.uri == storage.join(root, ingest.FOLDER, name)
            options = store.config.model_dump(mode="json", exclude_unset=True)
            sources[name] = {
                "uri": f"{ingest.FOLDER}/{name}" if inside else store.uri,
                "manifest": json.dumps(store.manifest | {"config": options}),
            }
        content_id = data.manifest["content_id"]
        run.until_published.callback(ingest.pin_sources, root, content_id, stores)
        return Built(
            content=content | {"sources": sources},
            content_id=content_id,
            splits=data.splits,
            rows=sum(data.splits.values()),
            sources=[],
        )

    @functools.cached_property
    def sources(self) -> dict[str, AnyStore]:
        """The stores that are mixed, by name, each with the statistics that the mix gives it."""
        fitted = self.content.get("fitted", {})
        return {
            name: with_optional(store.with_fitted(fitted.get(name)), self.optional_keys)
            for name, store in self.separate_sources.items()
        }

    @functools.cached_property
    def separate_sources(self) -> dict[str, AnyStore]:
        """The same, each with its own statistics."""
        return with_room_for_all(self._opened_sources(), self.config.drop_keys)

    @property
    def optional_keys(self) -> list[OptionalKey]:
        return self.content.get("optional", [])

    def _opened_sources(self) -> dict[str, AnyStore]:
        if "stores" in self.content:
            return self.content["stores"]
        stores = {}
        for name, stored in self.content["sources"].items():
            uri = storage.absolute(stored["uri"], self.uri)
            manifest = ingest.with_current_files(uri, json.loads(stored["manifest"]))
            store = stored_kind(uri, manifest)(uri, manifest)
            carried = self.config.sources.get(name)
            if isinstance(carried, CarriedFunctions) and carried.derive:
                values = store.config.given() | {"derive": carried.derive}
                store = type(store)(uri, manifest, RawConfig(values).build(store.config_type))
            stores[name] = store
        return stores

    def outdated(self) -> Iterator[str]:
        for name, stored in self.content["sources"].items():
            made_from = json.loads(stored["manifest"])
            version = version_of(made_from)
            with contextlib.suppress(RaydataError):  # `problems` says what is wrong with it
                latest = read_manifest(storage.absolute(stored["uri"], self.uri))
                if latest["content_id"] != published_id(made_from):
                    changes = changes_between(latest, version, version_of(latest))
                    details = f" ({'; '.join(changes)})" if changes else ""
                    yield (
                        f"The source {name} has moved on to version {version_of(latest)}{details}, "
                        f"and the mix still reads version {version}. Ingest the mix again."
                    )

    def sources_with(self, split: str) -> dict[str, AnyStore]:
        return {name: store for name, store in self.sources.items() if split in store.splits}

    @property
    def lead(self) -> AnyStore:
        return next(iter(self.sources.values())).lead

    def numbering(self) -> dict[str, Any]:
        return self.lead.numbering()

    def processor(self, source: str | None = None) -> "Processor":
        """Return what prepares one robot's live observations as this mix's batches have them.

        Args:
            source: The name of a source of `kind: episodes`. It is needed if there are several.
        """
        robots = [name for name, store in self.sources.items() if store.kind == "episodes"]
        if not robots:
            raise ConfigError("A processor is for robots, and no source is of `kind: episodes`.")
        if source is None and len(robots) > 1:
            raise ConfigError(
                f"Each robot has its own processor. Name one of {', '.join(robots)}, as in "
                f"`processor({robots[0]!r})`."
            )
        name = robots[0] if source is None else source
        if name not in robots:
            raise ConfigError(f"No source of episodes is called {name!r}; {suggest(name, robots)}")
        robot: Any = self.sources[name]
        return cast("Processor", robot.processor().in_mix(name, self.config.drop_keys))

    @property
    def bucket_shapes(self) -> tuple[BucketShape, ...]:
        return next(iter(self.sources.values())).bucket_shapes

    @property
    def pads_clips(self) -> bool:
        """Whether every source lets its videos come in a bucket that is longer than they are."""
        stores: list[Any] = list(self.sources.values())
        return all(store.pads_clips for store in stores)

    def bucket_samples(self, spec: EpochSpec) -> np.ndarray:
        """Of all sources together, whatever their weights."""
        stores: list[Any] = list(self.sources_with(spec.split).values())
        return np.asarray(sum(store.bucket_samples(spec) for store in stores))

    def shares(self, split: str = "train") -> dict[str, float]:
        """Return each source's share of the samples of `split`, at the first step."""
        return dict(
            zip(self.content["sizes"][split], self.schedule(split)["shares"][0], strict=True)
        )

    def schedule(self, split: str) -> blend.Schedule:
        knots = {0: self.config.weights} | dict(sorted(self.config.schedule.items()))
        shares = [self._shares(weights, split, tick) for tick, weights in knots.items()]
        return {"ticks": list(knots), "shares": shares, "ramp": self.config.ramp}

    def _shares(self, weights: Mapping[str, float], split: str, tick: int) -> list[float]:
        sizes = self.content["sizes"][split]
        option = f"`schedule` at {tick}" if tick else "`weights`"
        by_class = self.config.by_class
        known = list(self.content["sizes"].get("train", ()) if by_class else self.sources)
        if unknown := [name for name in weights if name not in known]:
            raise ConfigError(f"{option} has {unknown[0]!r}; {suggest(unknown[0], known)}")
        if by_class:
            chosen = [weights.get(name, 1) for name in sizes]
        elif not weights:
            chosen = list(sizes.values())
        elif lacking := [name for name in known if name not in weights]:
            raise ConfigError(f"{option} lacks {lacking[0]!r}. Give it a weight, which may be 0.")
        else:
            chosen = [weights[name] for name in sizes]
        if not any(chosen) and split == "train":
            raise ConfigError(f"{option} gives every source 0. Raise one.")
        return blend.shares(chosen if any(chosen) else list(sizes.values()))

    def place(self, split: str) -> blend.MixPlace:
        """A place that is known, from which any other can be reached."""
        schedule = self.schedule(split)
        resumed = self.content.get("places", {}).get(split)
        if resumed:
            return blend.under(resumed, schedule)
        return blend.start_of(schedule, buckets=len(self.bucket_shapes) or 1)

    def resumed(self, state: Mapping[str, Any], spec: EpochSpec) -> Self:
        if not spec.shuffle:
            return self
        place = state.get(MIX)
        if not isinstance(place, Mapping) or not blend.MixPlace.__required_keys__ <= {*place}:
            raise StateError(
                "The state lacks the place of the mix. Pass what `state_dict()` returned."
            )
        resumed = self._with_content(places={spec.split: dict(place)})
        require_unfinished_passes(resumed, spec.split)
        return resumed

    @property
    def lineage(self) -> MixLineage:
        return MixLineage(self)

    def fitted(self) -> dict[str, Any] | None:
        return fitted_by_source(self.sources)

    def with_fitted(self, fitted: dict[str, Any] | None) -> Self:
        if fitted is None or fitted == self.fitted():
            return self
        in_force = self.content.get("fitted", {}) | with_newcomers(fitted, self.sources)
        in_force |= scaled_alike(self.separate_sources, in_run=fitted)
        changed = self._with_content(fitted=in_force)
        changed.fitted()  # which refuses statistics that do not fit
        return changed

    def of_sources(self, stores: dict[str, AnyStore]) -> "MixStore":
        """The mix of other versions of its sources, or of fewer, with the weights that apply."""
        config = self.config.model_copy(update={"sources": stores})
        data = _unchecked(config, stores, warn=lambda _: None)
        known = data.content["sizes"].get("train", {}) if config.by_class else stores

        def kept(weights: Mapping[str, float]) -> dict[str, float]:
            weights = {name: weight for name, weight in weights.items() if name in known}
            return weights if any(weights.values()) or len(weights) < len(known) else {}

        schedule = {tick: kept(weights) for tick, weights in config.schedule.items()}
        config = config.model_copy(update={"weights": kept(config.weights), "schedule": schedule})
        return MixStore(data.uri, data.manifest, config)

    def with_sources(self, stores: dict[str, AnyStore]) -> Self:
        """With the same samples of its sources, under other options."""
        return self._with_content(stores=stores)

    def _with_content(self, **changes: Any) -> Self:
        content = {**self.content, **changes}
        return type(self)(self.uri, self.manifest | {"content": content}, self.config, self.shards)

    def with_options(self, **options: Any) -> Self:
        """`weights.NAME` changes one weight, as a sweep's `data.weights.NAME` does."""
        if single := [key for key in options if key.startswith("weights.")]:
            whole = options.get("weights") or self.config.weights
            changes = {key.removeprefix("weights."): options.pop(key) for key in single}
            options["weights"] = {**whole, **changes}
        for key in options.keys() - self.batch_options:
            if any(key in store.batch_options for store in self.sources.values()):
                raise ConfigError(f"`{key}` is a source's option. Set it there, and mix again.")
        changed = super().with_options(**options)
        for split in self.splits:
            changed.schedule(split)
        return changed

    @functools.cached_property
    def fingerprint(self) -> str:
        """Without the weights, which may change on resuming."""
        return self._fingerprint(self.manifest["content_id"])

    def fingerprint_of(self, stores: Mapping[str, AnyStore]) -> str:
        """That of `of_sources(stores)`."""
        return self._fingerprint(content_id_of(stores))

    def _fingerprint(self, content_id: str) -> str:
        config = self.config
        options = (config.epoch_samples, config.by_class, sorted(config.drop_keys))
        return digest(
            content_id, (*options, sorted(config.optional)) if config.optional else options
        )

    def source(self, spec: EpochSpec) -> MixSource | BalancedSource | BucketedMix:
        if self.config.by_class and spec.shuffle and spec.split != "train":
            raise ConfigError("`by_class` balances only train. Read other splits unshuffled.")
        if self.bucket_shapes and not spec.buckets:
            return BucketedMix(self, spec)
        return BalancedSource(self, spec) if self.config.by_class else MixSource(self, spec)

    def _head(self, split: str, count: int) -> pa.Table:
        """The sources' first rows in turn."""
        heads = {
            name: store.head(count, split).to_pylist()
            for name, store in self.sources.items()
            if split in store.splits
        }
        turns = (
            {"source": name, **head[at]}
            for at in range(count)
            for name, head in heads.items()
            if at < len(head)
        )
        rows = list(turns)[:count]
        columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
        for name, values in columns.items():
            if len({type(value) for value in values if value is not None}) > 1:
                columns[name] = [None if value is None else str(value) for value in values]
        return pa.table(columns)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        """Each source's samples once, one source after another."""
        self.source(plain_spec(split, shuffle=False)).aligner.require_same_keys()
        return samples_as_dataset(self, split)

    @property
    def report(self) -> dict[str, Any]:
        if "stores" in self.content:
            raise ConfigError("This mix is not ingested, so it has no report; see `data.sources`.")
        return super().report

    def figures(self) -> Iterator[Figure]:
        split = next(iter(self.splits))
        sizes = self.content["sizes"][split]
        shares = self.shares(split)
        samples = self.config.epoch_samples or sum(sizes.values())
        yield Bars("Shares", shares, "Of the samples, at the first step.")
        passes = {name: share * samples / sizes[name] for name, share in shares.items()}
        yield Bars("Passes", passes, "How often an epoch goes through each source.")

    def problems(self) -> Iterator[str]:
        if "stores" not in self.content:
            yield from super().problems()
            yield from self.outdated()
        for name, store in self.sources.items():
            yield from (f"{name}: {problem}" for problem in store.problems())
