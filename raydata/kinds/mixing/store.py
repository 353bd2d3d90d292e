"""A mix of stores."""

import contextlib
import functools
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NotRequired, Self, TypedDict, cast

import pyarrow as pa

from raydata.core.config.base import RawConfig
from raydata.core.errors import ConfigError, RaydataError, StateError, suggest
from raydata.core.io import storage
from raydata.core.loader.rows import samples_as_dataset
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS, EpochSpec
from raydata.core.store.base import AnyStore, Built, Store
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.report import Bars, Figure
from raydata.core.store.versions import (
    Manifest,
    changes_between,
    read_manifest,
    version_of,
    version_path,
)
from raydata.kinds.mixing import blend, ingest
from raydata.kinds.mixing.config import MixConfig
from raydata.kinds.mixing.lineage import MixLineage, require_unfinished_passes
from raydata.kinds.mixing.passes import ClassMembers, sample_source
from raydata.kinds.mixing.schema import check_conventions, require_same_numbering, with_room_for_all
from raydata.kinds.mixing.source import MIX, BalancedSource, MixSource
from raydata.kinds.registry import stored_kind
from raydata.records.key_patterns import matching_keys

if TYPE_CHECKING:
    import ray.data


class StoredSource(TypedDict):
    #: Relative if it lies inside the mix's folder.
    uri: str
    #: As JSON text, since its shards are not the mix's.
    manifest: str


class MixContent(TypedDict):
    sources: dict[str, StoredSource]
    #: For each split, the samples of each source in a shuffled pass, or of each class.
    sizes: dict[str, dict[str, int]]
    #: These two are held in memory only: the sources of `raydata.mix`, and a resumed place.
    stores: NotRequired[dict[str, AnyStore]]
    places: NotRequired[dict[str, blend.MixPlace]]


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
        options: `schedule`, `ramp`, `by_class`, `drop_keys` and `check_names`, as in a config of
            `kind: mix`.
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
    require_same_numbering(with_room_for_all(stores, config.drop_keys), config.drop_keys)
    check_conventions(stores, config, warn)
    data = _unchecked(config, stores, warn)
    keys = set()
    for split in data.splits:
        data.schedule(split)
        keys |= set(map(str, data.source(_spec(split, shuffle=False)).aligner.keys))
    if unknown := [key for key in config.drop_keys if not matching_keys([key], keys)]:
        raise ConfigError(f"`drop_keys` has {unknown[0]!r}, which no source gives. Remove it.")
    return data


def _unchecked(
    config: MixConfig, stores: dict[str, AnyStore], warn: Callable[[str], None]
) -> "MixStore":
    sizes = {split: _sizes(config, stores, split, warn) for split in SPLITS}
    sizes = {split: counts for split, counts in sizes.items() if counts}
    manifest = {
        "format_version": MixStore.format_version,
        "kind": config.kind,
        "config": config.model_dump(mode="json", exclude_unset=True),
        "splits": {split: sum(counts.values()) for split, counts in sizes.items()},
        "content_id": _content_id(stores),
        "content": MixContent(sources={}, sizes=sizes, stores=stores),
    }
    return MixStore(f"mix:{'+'.join(stores)}", cast(Manifest, manifest), config)


def _content_id(stores: Mapping[str, AnyStore]) -> str:
    return digest([(name, store.fingerprint) for name, store in stores.items()])


def _spec(split: str, shuffle: bool = True) -> EpochSpec:
    return EpochSpec(split=split, seed=0, global_batch_size=1, shuffle=shuffle, drop_last=False)


def _sizes(
    config: MixConfig, stores: dict[str, AnyStore], split: str, warn: Callable[[str], None]
) -> dict[str, int]:
    sources = {
        name: sample_source(name, store, _spec(split))
        for name, store in stores.items()
        if split in store.splits
    }
    if not (config.by_class and sources):
        lacking = [name for name in stores if name not in sources]
        if split == "train" and sources and lacking:
            raise ConfigError(f"{lacking[0]} has no train split. Give it one, or leave it out.")
        return {name: source.total for name, source in sources.items()}
    source = next(iter(sources.values()))
    if split != "train":
        return {"": source.total}
    members = ClassMembers(source)
    if unlabelled := int((members.classes < 0).sum()):
        warn(f"{unlabelled:,} training samples have no class, and `by_class` never draws them")
    return dict(zip(members.names, members.sizes.tolist(), strict=True))


def _pin_sources(uri: str, content_id: str, stores: Mapping[str, AnyStore]) -> None:
    """For as long as the version of the mix that was just published is kept."""
    try:
        manifest = read_manifest(uri)
    except RaydataError:
        return
    if manifest["content_id"] != content_id:  # the ingest failed
        return
    version = version_of(manifest)
    for name, store in stores.items():
        user = f"version {version} of the mix {uri}"
        try:
            store.pin(user, user, lasts_while=version_path(uri, version))
        except (RaydataError, OSError) as error:
            warnings.warn(
                f"The mix cannot mark version {store.version} of {name} as used, so a `--prune` "
                f"of that store would delete it: {error}",
                stacklevel=1,
            )


def _with_current_files(uri: str, manifest: Manifest) -> Manifest:
    """A version keeps its number when its files move, and its store then knows where they are."""
    with contextlib.suppress(RaydataError):
        current = read_manifest(uri, version_of(manifest))
        if current["content_id"] == manifest["content_id"]:
            return manifest | {"content": current["content"], "sources": current["sources"]}
    return manifest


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
        for name, store in stores.items():
            inside = store.uri == storage.join(root, ingest.FOLDER, name)
            options = store.config.model_dump(mode="json", exclude_unset=True)
            sources[name] = {
                "uri": f"{ingest.FOLDER}/{name}" if inside else store.uri,
                "manifest": json.dumps(store.manifest | {"config": options}),
            }
        content_id = data.manifest["content_id"]
        run.until_published.callback(_pin_sources, root, content_id, stores)
        return Built(
            content={"sources": sources, "sizes": data.content["sizes"]},
            content_id=content_id,
            splits=data.splits,
            rows=sum(data.splits.values()),
            sources=[],
        )

    @functools.cached_property
    def sources(self) -> dict[str, AnyStore]:
        """The stores that are mixed, by name."""
        return with_room_for_all(self._opened_sources(), self.config.drop_keys)

    def _opened_sources(self) -> dict[str, AnyStore]:
        if "stores" in self.content:
            return self.content["stores"]
        stores = {}
        for name, stored in self.content["sources"].items():
            uri = storage.absolute(stored["uri"], self.uri)
            manifest = _with_current_files(uri, json.loads(stored["manifest"]))
            stores[name] = stored_kind(uri, manifest)(uri, manifest)
        return stores

    def outdated(self) -> Iterator[str]:
        for name, stored in self.content["sources"].items():
            made_from = json.loads(stored["manifest"])
            version = version_of(made_from)
            with contextlib.suppress(RaydataError):  # `problems` says what is wrong with it
                latest = read_manifest(storage.absolute(stored["uri"], self.uri))
                if latest["content_id"] != made_from["content_id"]:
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
        return blend.under(resumed, schedule) if resumed else blend.start_of(schedule)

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
        by_source = {name: store.fitted() for name, store in self.sources.items()}
        return {name: fitted for name, fitted in by_source.items() if fitted is not None} or None

    def with_fitted(self, fitted: dict[str, Any] | None) -> Self:
        if fitted is None or fitted == self.fitted():
            return self
        return self.with_sources(
            {name: store.with_fitted(fitted.get(name)) for name, store in self.sources.items()}
        )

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
        return self._fingerprint(_content_id(stores))

    def _fingerprint(self, content_id: str) -> str:
        config = self.config
        return digest(content_id, (config.epoch_samples, config.by_class, sorted(config.drop_keys)))

    def source(self, spec: EpochSpec) -> MixSource | BalancedSource:
        if not self.config.by_class:
            return MixSource(self, spec)
        if spec.shuffle and spec.split != "train":
            raise ConfigError("`by_class` balances only train. Read other splits unshuffled.")
        return BalancedSource(self, spec)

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
        self.source(_spec(split, shuffle=False)).aligner.require_same_keys()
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
