"""A mix's versions are those of its sources, each of which goes on from where it was."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from raydata.core.order.positions import EpochSpec, Place
from raydata.core.store.base import AnyStore
from raydata.core.store.lineage import SAME_SETTINGS, Identity, Lineage, Takeover, VersionComparison
from raydata.kinds.mixing import blend
from raydata.kinds.mixing.embodiments import fitted_by_source
from raydata.kinds.mixing.passes import (
    ClassMembers,
    PassStart,
    earlier_members,
    sample_source,
    spec_of,
)
from raydata.kinds.mixing.source import MIX

if TYPE_CHECKING:
    from raydata.kinds.mixing.store import MixStore

#: The choices of sources and versions among which a bare fingerprint is looked for.
_MAX_CHOICES = 20_000
_OPTIONS = {"epoch_samples", "by_class", "drop_keys", "optional"}


class MixLineage(Lineage):
    _store: "MixStore"

    def identity(self) -> Identity:
        identity = super().identity()
        sources = self._store.sources
        identity["sources"] = {name: store.lineage.identity() for name, store in sources.items()}
        # A writer of JSON may sort the keys above.
        identity["order"] = list(sources)
        return identity

    def _options(self) -> dict[str, Any]:
        config = self._store.config
        return config.model_dump(mode="json", include=_OPTIONS, exclude_defaults=True)

    def find(self, identity: Identity) -> AnyStore | None:
        store = self._store
        if identity["store"] == store.fingerprint:
            return store
        for sources in self._candidates(identity):
            if store.fingerprint_of(sources) == identity["store"]:
                return store.of_sources(sources)
        return None

    def _candidates(self, identity: Identity) -> Iterator[dict[str, AnyStore]]:
        sources = self._store.separate_sources
        if "sources" in identity:
            saved = {name: identity["sources"][name] for name in identity["order"]}
            if saved.keys() <= sources.keys():
                earlier = {name: sources[name].lineage.find(saved[name]) for name in saved}
                yield {name: store for name, store in earlier.items() if store is not None}
            return
        kept = {name: list(store.lineage.kept()) for name, store in sources.items()}
        choices = (
            dict(zip(names, stores, strict=True))
            for count in range(len(sources), 0, -1)
            for names in itertools.combinations(sources, count)
            for stores in itertools.product(*(kept[name] for name in names))
        )
        yield from itertools.islice(choices, _MAX_CHOICES)

    def implied_statistics(self, identity: Identity) -> Any:
        """A state of 0.1.0 lists no sources, and its run had each of them scaled by itself."""
        if "sources" in identity:
            return None
        earlier: Any = self.find(identity)
        if earlier is None:
            return None
        separate = fitted_by_source(earlier.separate_sources)
        return None if separate == earlier.fitted() else separate

    def kept(self, first: int | None = None) -> Iterator[AnyStore]:
        yield self._store

    def why_gone(self, identity: Identity) -> str:
        for name, store in self._store.sources.items():
            saved = identity.get("sources", {}).get(name)
            if saved and store.lineage.find(saved) is None:
                return store.lineage.why_gone(saved)
        return f"It needs other sources than the mix has. {SAME_SETTINGS}"

    def compare(self, identity: Identity) -> VersionComparison:
        if "sources" not in identity:
            earlier = self.find(identity)
            if earlier is None:
                words = "it was saved on other sources, or under other options"
                return VersionComparison([words], SAME_SETTINGS)
            identity = earlier.lineage.identity()
        sources = self._store.sources
        differences = self._other_options(identity)
        obstacle = SAME_SETTINGS if differences else None
        for name, saved in identity["sources"].items():
            if name not in sources:
                differences.append(f"the source {name} is gone")
                obstacle = obstacle or "Keep it in the mix, with a weight of 0."
            elif saved["store"] != sources[name].fingerprint:
                comparison = sources[name].lineage.compare(saved)
                differences += [f"in {name}, {words}" for words in comparison.differences]
                obstacle = obstacle or comparison.obstacle
        gained = [name for name in sources if name not in identity["sources"]]
        differences += [f"the source {name} is new" for name in gained]
        return VersionComparison(differences or ["the sources are in another order"], obstacle)

    def keeps_sample_ids(self, identity: Identity, spec: EpochSpec) -> bool:
        return all(
            store.lineage.keeps_sample_ids(identity["sources"][name], spec)
            for name, store in self._store.sources_with(spec.split).items()
        )

    def take_over(
        self, identity: Identity, state: Mapping[str, Any], spec: EpochSpec, place: Place
    ) -> Takeover:
        """At once, unless the mix has no counts, has buckets, or draws the classes of rows."""
        store = self._store
        if store.bucket_shapes:
            return super().take_over(identity, state, spec, place)
        if not spec.shuffle or (store.config.by_class and not _has_inventory(store.lead, spec)):
            return super().take_over(identity, state, spec, place)
        before = self.require(identity)
        assert isinstance(before, type(store))
        before = before.resumed(state, spec)
        return Takeover(place=place, state={MIX: _Handover(before, store, spec, place).place()})


def _has_inventory(store: AnyStore, spec: EpochSpec) -> bool:
    return store.source(spec).inventory() is not None


class _Handover:
    """Turns the counts of one mix into the start of another's."""

    def __init__(
        self, before: "MixStore", after: "MixStore", spec: EpochSpec, place: Place
    ) -> None:
        self._before = before
        self._after = after
        self._spec = spec
        self._at = place
        self._left = before.source(spec).blend.place(*place)
        self._earlier: list[Identity] = []
        if after.config.by_class:
            ((name, only),) = after.sources.items()
            self._members = ClassMembers(sample_source(name, only, spec))
            self._earlier_members = earlier_members(only, spec, self._earlier)

    def place(self) -> blend.MixPlace:
        source = self._after.source(self._spec)
        epoch, step = self._at
        tick = source.blend.tick(epoch, min(step, source.steps))
        sizes = self._after.content["sizes"][self._spec.split]
        # Counts must add up to the samples before the tick. Only their growth has a meaning.
        counts = [source.blend.samples_before(tick), *[0] * (len(sizes) - 1)]
        lag = self._left["tick"] + self._left.get("lag", 0) - tick
        schedule = blend.delayed(self._after.schedule(self._spec.split), lag)
        passes = {
            name: list(self._start(name, total, count))
            for (name, total), count in zip(sizes.items(), counts, strict=True)
        }
        return blend.MixPlace(
            eras=[blend.Era(tick=tick, counts=counts, schedule=schedule)],
            tick=tick,
            counts=counts,
            lag=lag,
            passes=passes,
            earlier=self._earlier,
        )

    def _start(self, name: str, total: int, ordinal: int) -> PassStart:
        sizes = self._before.content["sizes"][self._spec.split]
        if name not in sizes:
            return PassStart(ordinal, 0, 0, total, [])
        was = PassStart.of(self._left, name, sizes[name])
        number, position = was.locate(self._left["counts"][list(sizes).index(name)], sizes[name])
        if position == 0:
            return PassStart(ordinal, number, 0, total, [])
        start = PassStart(ordinal, number, position, sizes[name], [])
        if number == was.number:
            start = start._replace(length=was.length, ends_on_earlier=was.ends_on_earlier)
            for left_at, at in was.changes:
                start.changes.append([left_at, self._number_of(self._left["earlier"][at])])
        key = next(iter(self._after.sources)) if self._after.config.by_class else name
        old = self._before.sources[key]
        new = self._after.sources[key]
        if old.fingerprint == new.fingerprint:
            return start
        if not _has_inventory(new, self._spec):
            if not start.changes:
                start.changes.append([start.length, self._number_of(old.lineage.identity())])
            return start._replace(ends_on_earlier=True)
        start.changes.append([position, self._number_of(old.lineage.identity())])
        return start._replace(length=self._length(name, new, start))

    def _length(self, name: str, store: AnyStore, start: PassStart) -> int:
        if self._after.config.by_class:
            return self._members.changed_pass(name, start, self._earlier_members).total
        spec = spec_of(name, self._spec, start.departures(store, self._earlier))
        return store.source(spec).total_in(start.number)

    def _number_of(self, identity: Identity) -> int:
        brief = Identity(store=identity["store"], version=identity["version"])
        entry = identity if "sources" in identity else brief
        if entry not in self._earlier:
            self._earlier.append(entry)
        return self._earlier.index(entry)


def require_unfinished_passes(store: "MixStore", split: str) -> None:
    """Raise now if a source is in a pass that needs a version which is gone."""
    place = store.place(split)
    if "passes" not in place:
        return
    sizes = store.content["sizes"][split]
    needed = set()
    for (name, total), count in zip(sizes.items(), place["counts"], strict=True):
        start = PassStart.of(place, name, total)
        if start.locate(count, total)[0] == start.number:
            key = next(iter(store.sources)) if store.config.by_class else name
            needed |= {(key, at) for _, at in start.changes}
    for name, at in sorted(needed):
        store.sources[name].lineage.require(place["earlier"][at])
