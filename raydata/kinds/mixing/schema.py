"""Makes the samples of several sources alike, or says which keys keep them apart."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from raydata.core.errors import ConfigError, RunError
from raydata.core.loader import generators, tensors
from raydata.core.order.positions import BatchSlice
from raydata.core.source import SampleSource
from raydata.core.store.base import CLASSES, AnyStore
from raydata.kinds.mixing.action_free import adapters_for
from raydata.kinds.mixing.config import MixConfig
from raydata.kinds.mixing.embodiments import embodiment_of
from raydata.kinds.mixing.optional import find_optional
from raydata.kinds.mixing.tables import require_same_features
from raydata.records.key_patterns import matching_keys
from raydata.records.optional_keys import DIM_MASK, IS_PAD, OptionalKey, fill
from raydata.records.value_checks import listed

SOURCE = "source"
_FEATURES = "features"
#: Rates and times this near are the same, as 29.97 and 30 frames in a second are.
_RATE_TOLERANCE = 0.01
#: Begins a convention that holds only within an embodiment.
_DIMENSIONS = "the dimensions of"


class _Disagreement(NamedTuple):
    """Two sources' values for one key."""

    key: str
    first: object
    other: object
    first_source: str
    other_source: str

    def worded(self, joint: str) -> str:
        first = f"{self.first!r:.200} in {self.first_source}"
        return f"{first}{joint}{self.other!r:.200} in {self.other_source}"


def longest_numbering(stores: Iterable[AnyStore], dropped: tuple[str, ...]) -> dict[str, Any]:
    """For each key of a batch whose numbers have a list of names, the longest that a store has."""
    longest: dict[str, Any] = {}
    for store in stores:
        for key, names in store.numbering().items():
            is_listed = isinstance(names, list) and not matching_keys(dropped, [key])
            if is_listed and len(names) > len(longest.get(key, ())):
                longest[key] = names
    return longest


def with_room_for_all(
    stores: Mapping[str, AnyStore], dropped: tuple[str, ...]
) -> dict[str, AnyStore]:
    """A class that one source has gained is a class of them all."""
    numbering = longest_numbering(stores.values(), dropped)
    return {name: store.with_numbering(numbering) for name, store in stores.items()}


def require_same_numbering(stores: Mapping[str, AnyStore], dropped: tuple[str, ...]) -> None:
    if not matching_keys(dropped, [_FEATURES]):
        require_same_features(stores)
    numberings = {name: store.numbering() for name, store in stores.items()}
    for clash in _disagreements(numberings):
        if not matching_keys(dropped, [clash.key]):
            if clash.key == "ids" and stores[clash.first_source].lead.kind == "table":
                raise ConfigError(
                    f"{clash.first_source} and {clash.other_source} number their `id_columns` "
                    "differently. Hash the same columns in each, in one order and into as many "
                    "buckets, as in `id_columns: {user: 1000}`. Or read all files into one store."
                )
            remedy = "Read the files of both into one store"
            if clash.key == "label":
                remedy = "List all classes in the `classes` of each source"
            elif clash.key == _FEATURES:
                remedy += ", put the columns that differ in `drop_columns`"
            raise ConfigError(
                f"The numbers in {clash.key!r} stand for {clash.worded(', and for ')}. {remedy}, "
                "or list the key in `drop_keys`."
            )


def check_conventions(
    stores: Mapping[str, AnyStore], config: MixConfig, warn: Callable[[str], None]
) -> None:
    """Other rates or other robots may well be mixed. One place with two meanings may not."""
    conventions = {name: _conventions_of(store) for name, store in stores.items()}
    for clash in _disagreements(conventions):
        quoted = re.search("'(.*)'", clash.key)
        if quoted and matching_keys(config.drop_keys, [quoted[1]]):
            continue
        difference = f"{clash.key} are {clash.worded(' and ')}"
        if config.check_names and _changes_meaning(clash):
            raise ConfigError(
                f"The sources would give one place two meanings: {difference}. Number them alike. "
                "If a `transform` does, or only the names differ, set `check_names: false`."
            )
        warn(f"{difference}, and their samples are mixed as they are")


def _conventions_of(store: AnyStore) -> dict[str, Any]:
    embodiment = embodiment_of(store)
    return {
        f"{key} of {embodiment}" if embodiment and key.startswith(_DIMENSIONS) else key: value
        for key, value in store.conventions().items()
    }


def _changes_meaning(clash: _Disagreement) -> bool:
    """Whether a number has two classes, or a dimension's name has two places."""
    first = _names_in(clash.first)
    other = _names_in(clash.other)
    if clash.key == CLASSES:
        return any(name != other_name for name, other_name in zip(first, other, strict=False))
    places = {name: place for place, name in enumerate(first)}
    return first != other and any(
        places.get(name, place) != place for place, name in enumerate(other)
    )


def _names_in(value: object) -> list[str]:
    """LeRobot gives the names of dimensions as a list, or in groups such as `motors`."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return [name for member in value for name in _names_in(member)]
    return [value] if isinstance(value, str) else []


def _disagreements(by_source: Mapping[str, Mapping[str, object]]) -> Iterator[_Disagreement]:
    """Each value of a key, against each earlier one that differs."""
    earlier: dict[str, list[tuple[str, object]]] = {}
    for name, values in by_source.items():
        for key, value in values.items():
            distinct = earlier.setdefault(key, [])
            if not any(_agree(value, seen) for _, seen in distinct):
                yield from (
                    _Disagreement(key, seen, value, source, name) for source, seen in distinct
                )
                distinct.append((name, value))


def _agree(value: object, other: object) -> bool:
    if value == other:
        return True
    if isinstance(value, list) and isinstance(other, list):
        return len(value) == len(other) and all(map(_agree, value, other))
    if isinstance(value, float) and isinstance(other, float):
        return math.isclose(value, other, rel_tol=_RATE_TOLERANCE)
    return False


def blanks_of(
    sources: Mapping[str, SampleSource], adapters: Mapping[str, Callable[[Any], Any]]
) -> dict[str, Any]:
    """A sample of each source, before any key is dropped or filled in."""
    with generators.preserved():
        blanks = {name: tensors.without_torch(source.blank()) for name, source in sources.items()}
    return {
        name: adapters[name](blank) if name in adapters else blank for name, blank in blanks.items()
    }


class Aligner:
    """Drops keys, fills in those that a source may lack, and names each sample's source.

    Args:
        sources: Those of one split and bucket.
        stores: All of the mix's.
        optional: The optional keys as the whole mix has them, since these sources may all lack one.
    """

    def __init__(
        self,
        sources: Mapping[str, SampleSource],
        stores: Mapping[str, AnyStore],
        config: MixConfig,
        optional: list[OptionalKey],
    ) -> None:
        dropped = config.drop_keys
        self._adapters = adapters_for(stores, config.optional)
        #: Only those that have samples must stack. The others have none in this bucket.
        self._in_use = [name for name, source in sources.items() if source.total]
        sources = {name: sources[name] for name in self._in_use} | dict(sources)
        self.first = next(iter(sources))
        self._blanks = blanks_of(sources, self._adapters)
        in_sources = find_optional(config.optional, self._blanks)
        self._optional = list({key["name"]: key for key in (*optional, *in_sources)}.values())
        # A dataset's batches are made by torch's rules, which fit only where all are datasets.
        self._finisher = min(sources.values(), key=lambda source: source.calls_user_code)
        mappings = [blank for blank in self._blanks.values() if isinstance(blank, Mapping)]
        #: What a `transform` must return.
        self.sample_type = dict if len(mappings) == len(sources) else self._finisher.sample_type
        self._fillers: dict[str, Any] = {}
        for name, source in sources.items():
            blank = self._blanks[name]
            self._fillers |= {key: _filler(blank[key]) for key in source.provenance if key in blank}
        if self._adapters:
            padding = {key: blank[key] for blank in mappings for key in blank if _is_pad(key)}
            self._fillers |= {key: _filler(mask) for key, mask in padding.items()}
        #: The keys that some source gives.
        self.keys = {key for blank in mappings for key in blank}
        named = [key for key in self.keys if isinstance(key, str)]
        self._dropped = {*dropped, *matching_keys(dropped, named)}
        if SOURCE in self.keys - self._dropped:
            raise ConfigError(f"A mix gives `{SOURCE}` itself. List that key in `drop_keys`.")
        #: The keys of each source's first sample that went into a batch, after any transform.
        self._batched_keys: dict[str, list[str]] = {}

    def require_same_keys(self) -> None:
        """For samples that no transform will change."""
        keys = {name: _keys_of(self._aligned(blank)) for name, blank in self._blanks.items()}
        _require_same_keys(keys)

    def require_stackable(self) -> None:
        self.require_same_keys()
        (first, blank), *others = self._blanks.items()
        first_values = dict(_leaves(self._aligned(blank), ""))
        for name, other in others:
            for key, value in _leaves(self._aligned(other), ""):
                first_type = _type(first_values[key])
                other_type = _type(value)
                if first_type != other_type:
                    raise ConfigError(
                        f"{key!r} is {first_type} in {first} and {other_type} in {name}. Give it "
                        "one type, with a `transform` if need be, or list it in `drop_keys`."
                    )
            if name not in self._in_use:
                continue
            try:
                slots = BatchSlice(epoch=0, step=0, start=0, stop=2)
                self.finish([self.blank(first), self.blank(name)], keep=2, slots=slots)
            except (RunError, ValueError) as error:
                raise ConfigError(f"{first} and {name} do not stack: {error}") from error

    def _aligned(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        filled = self._fillers | fill(sample, self._optional)
        return {key: value for key, value in filled.items() if key not in self._dropped}

    def named(self, sample: Any, name: str, source: str) -> Any:
        """A source's sample as the mix gives it. With `by_class`, its `name` is its class."""
        if source in self._adapters:
            sample = self._adapters[source](sample)
        return _with_name(self._aligned(sample), name)

    def transformed(self, sample: Any, transform: Callable[[Any], Any], blank_name: str) -> Any:
        """The result is named as the sample was, whether or not the transform passed the name on.

        A blank has no name, and the transform is told `blank_name`, the source whose keys it has.
        """
        name = _name_of(sample)
        shown_name = name or blank_name
        result = transform(_with_name(_without_name(sample, name), shown_name))
        return _with_name(_without_name(result, shown_name), name)

    def blank(self, name: str) -> Any:
        return _with_name(self._aligned(self._blanks[name]), "")

    def finish(self, samples: list[Any], keep: int, slots: BatchSlice) -> Any:
        self._check_batched_keys(samples)
        if self._finisher.calls_user_code or not isinstance(samples[0], Mapping):
            batch = self._finisher.finish(samples, keep, slots)
            return dict(batch) if isinstance(batch, Mapping) else [*batch[:-1], list(batch[-1])]
        names = [sample.get(SOURCE, "") for sample in samples[:keep]]
        bare = [
            {key: value for key, value in sample.items() if key != SOURCE} for sample in samples
        ]
        batch = self._finisher.finish(bare, keep, slots)
        if isinstance(batch, Mapping):
            return {**batch, SOURCE: names}
        return (*batch, names) if isinstance(batch, tuple) else (batch, names)

    def _check_batched_keys(self, samples: list[Any]) -> None:
        for sample in samples:
            name = _name_of(sample)
            if name in self._blanks and name not in self._batched_keys:
                keys = self._batched_keys | {name: _keys_of(_without_name(sample, name))}
                _require_same_keys(keys)
                self._batched_keys = keys


def _require_same_keys(keys_by_source: Mapping[str, list[str]]) -> None:
    shared = set.intersection(*map(set, keys_by_source.values()))
    complaints = []
    for name, keys in sorted(keys_by_source.items()):
        if extras := [key for key in keys if key not in shared]:
            complaints.append(f"{name} has {listed(extras)}")
    if not complaints:
        return
    remedy = (
        "Give them one `shape_meta` or the same keys, list those in `drop_keys` or `optional`, or "
        "make a `transform` return the same keys for all."
    )
    unshared = {key for keys in keys_by_source.values() for key in keys} - shared
    if all(key.endswith(DIM_MASK) for key in unshared):
        remedy = "Give them the same `pad_to`, even where there is nothing to pad."
    raise ConfigError(
        f"The sources' keys do not line up: {'; '.join(complaints)}, and some other source has "
        f"not. {remedy}"
    )


def _is_pad(key: object) -> bool:
    return isinstance(key, str) and key.endswith(IS_PAD)


def _keys_of(sample: object) -> list[str]:
    return [key for key, _ in _leaves(sample, "")]


def _with_name(sample: Any, name: str) -> Any:
    """A `source` that a transform has set to something else stays."""
    if isinstance(sample, Mapping):
        return {**sample, SOURCE: sample.get(SOURCE, name)}
    return (*sample, name) if isinstance(sample, tuple | list) else (sample, name)


def _name_of(sample: Any) -> str:
    name = sample.get(SOURCE) if isinstance(sample, Mapping) else sample[-1]
    return name if isinstance(name, str) else ""


def _without_name(sample: Any, name: str) -> Any:
    def is_name(value: object) -> bool:
        return isinstance(value, str) and value == name

    if isinstance(sample, Mapping) and is_name(sample.get(SOURCE)):
        return {key: value for key, value in sample.items() if key != SOURCE}
    if isinstance(sample, tuple | list) and sample and is_name(sample[-1]):
        return sample[:-1]
    return sample


def _filler(blank: str | int | np.ndarray) -> str | int | np.ndarray:
    if isinstance(blank, str):
        return ""
    if isinstance(blank, int):
        return -1
    return np.full_like(blank, False if blank.dtype == bool else -1)


def _leaves(value: object, path: str) -> Iterator[tuple[str, object]]:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, tuple):
        value = {f"item {number}": member for number, member in enumerate(value)}
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _leaves(member, f"{path}.{key}" if path else str(key))
    else:
        yield path or "the item", value


def _type(value: object) -> str:
    if isinstance(value, np.ndarray | np.generic | int | float) and not isinstance(value, str):
        return np.asarray(value).dtype.name
    return "text" if isinstance(value, str) else type(value).__name__
