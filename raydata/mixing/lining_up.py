"""Makes the samples of several sources alike, or says which keys keep them apart."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError, RunError
from raydata.core.loader import generators, tensors
from raydata.core.order.positions import BatchSlice
from raydata.core.source import SampleSource
from raydata.core.store.base import Store
from raydata.formats.value_checks import listed

SOURCE = "source"


def require_same_numbering(stores: Mapping[str, Store[Any, Any]], dropped: tuple[str, ...]) -> None:
    numberings = {name: store.numbering() for name, store in stores.items()}
    for key, first, other in _disagreements(numberings):
        if key not in dropped:
            raise ConfigError(
                f"The numbers in {key!r} stand for {first}, and for {other}. Number both alike, as "
                "`classes` does, or list the key in `drop_keys`."
            )


def warn_of_conventions(stores: Mapping[str, Store[Any, Any]], warn: Callable[[str], None]) -> None:
    conventions = {name: store.conventions() for name, store in stores.items()}
    for what, first, other in _disagreements(conventions):
        warn(f"{what} are {first} and {other}, and their samples are mixed as they are")


def _disagreements(by_source: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, str, str]]:
    """A key, its first value and a later one that differs, both worded as `<value> in <source>`."""
    first: dict[str, tuple[str, Any]] = {}
    for name, values in by_source.items():
        for key, own in values.items():
            other, theirs = first.setdefault(key, (name, own))
            if own != theirs:
                yield key, f"{theirs!r:.200} in {other}", f"{own!r:.200} in {name}"


class Aligner:
    """Drops keys, fills in those that only say where a sample came from, and names its source."""

    def __init__(self, sources: Mapping[str, SampleSource], dropped: tuple[str, ...]) -> None:
        self._dropped = dropped
        with generators.preserved():
            self._blanks = {
                name: tensors.without_torch(own.blank()) for name, own in sources.items()
            }
        # A dataset's batches are made by torch's rules, which fit only where all are datasets.
        self._finisher = min(sources.values(), key=lambda source: source.calls_user_code)
        self.is_mapping = all(isinstance(blank, Mapping) for blank in self._blanks.values())
        self._fillers: dict[str, Any] = {}
        for name, source in sources.items():
            blank = self._blanks[name]
            self._fillers |= {key: _filler(blank[key]) for key in source.provenance if key in blank}
        #: The keys that some source gives.
        self.keys = {key for own in self._blanks.values() if self.is_mapping for key in own}
        self._check_keys()

    def _check_keys(self) -> None:
        if SOURCE in self.keys - set(self._dropped):
            raise ConfigError(f"A mix gives `{SOURCE}` itself. List that key in `drop_keys`.")
        keys = {
            name: dict(_leaves(self._aligned(own), "")).keys() for name, own in self._blanks.items()
        }
        everywhere = set.intersection(*map(set, keys.values()))
        extras = {name: [key for key in own if key not in everywhere] for name, own in keys.items()}
        if any(extras.values()):
            told = "; ".join(f"{name} has {listed(own)}" for name, own in extras.items() if own)
            raise ConfigError(
                f"The sources' keys do not line up: {told}, and some other source has not. Give "
                "them one `shape_meta` or the same keys, or list those in `drop_keys`."
            )

    def require_stackable(self) -> None:
        (first, blank), *others = self._blanks.items()
        ours = dict(_leaves(self._aligned(blank), ""))
        for name, other in others:
            for key, value in _leaves(self._aligned(other), ""):
                if (types := (_type(ours[key]), _type(value)))[0] != types[1]:
                    raise ConfigError(
                        f"{key!r} is {types[0]} in {first} and {types[1]} in {name}. Give it one "
                        "type, with a `transform` if need be, or list it in `drop_keys`."
                    )
            try:
                self.finish([self.blank(first), self.blank(name)], 2, BatchSlice(0, 0, 0, 2))
            except (RunError, ValueError) as error:
                raise ConfigError(f"{first} and {name} do not stack: {error}") from error

    def _aligned(self, sample: Any) -> Any:
        if not self.is_mapping:
            return sample
        return {
            key: own
            for key, own in (self._fillers | dict(sample)).items()
            if key not in self._dropped
        }

    def named(self, sample: Any, name: str) -> Any:
        if self.is_mapping:
            return self._aligned(sample) | {SOURCE: name}
        return (*sample, name) if isinstance(sample, tuple | list) else (sample, name)

    def blank(self, name: str) -> Any:
        return self.named(self._blanks[name], "")

    def finish(self, samples: list[Any], keep: int, slots: BatchSlice) -> Any:
        if self._finisher.calls_user_code or not isinstance(samples[0], Mapping):
            batch = self._finisher.finish(samples, keep, slots)
            return dict(batch) if isinstance(batch, Mapping) else [*batch[:-1], list(batch[-1])]
        names = [sample.get(SOURCE, "") for sample in samples[:keep]]
        bare = [{key: own for key, own in sample.items() if key != SOURCE} for sample in samples]
        batch = self._finisher.finish(bare, keep, slots)
        if isinstance(batch, Mapping):
            return {**batch, SOURCE: names}
        return (*batch, names) if isinstance(batch, tuple) else (batch, names)


def _filler(blank: Any) -> Any:
    if isinstance(blank, str):
        return ""
    if isinstance(blank, int):
        return -1
    return np.full_like(blank, False if blank.dtype == bool else -1)


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, tuple):
        value = {f"item {number}": member for number, member in enumerate(value)}
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _leaves(member, f"{path}.{key}" if path else str(key))
    else:
        yield path or "the item", value


def _type(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic | int | float) and not isinstance(value, str):
        return np.asarray(value).dtype.name
    return "text" if isinstance(value, str) else type(value).__name__
