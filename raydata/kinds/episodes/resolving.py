"""Checks the options of the chain against a dataset's keys, and gives each key's field."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from raydata.core.errors import ConfigError, suggest
from raydata.kinds.episodes import renaming
from raydata.kinds.episodes.catalog import Feature
from raydata.kinds.episodes.chain import Part, Reference, SampleField
from raydata.kinds.episodes.config import EpisodesConfig, Normalization, Relative, Scaling
from raydata.kinds.episodes.keys import is_bookkeeping
from raydata.records.key_patterns import matching_keys

T = TypeVar("T")
#: A rate may be this far from one that the dataset has, as 10 is from a third of 29.97.
RATE_TOLERANCE = 0.01


def is_float(feature: Feature) -> bool:
    return feature["dtype"].startswith("float")


def require_keys(keys: Iterable[str], known: Collection[str], option: str) -> None:
    for key in keys:
        if key not in known:
            raise ConfigError(f"`{option}` cannot have {key!r}; {suggest(key, known)}")


def require_renamed_keys(config: EpisodesConfig, keys: Collection[str]) -> None:
    for sources in renaming.sources_by_name(config.rename, keys).values():
        require_keys(sources, keys, "rename")


def stride_of(rate: float | None, fps: float | None) -> int:
    """The dataset's steps in one step at `rate`."""
    if rate is None:
        return 1
    if fps is None:
        raise ConfigError("`rate` needs the dataset's own rate, which it does not say. Set `fps`.")
    stride = round(fps / rate)
    if not math.isclose(stride * rate, fps, rel_tol=RATE_TOLERANCE):
        nearest = sorted({max(math.floor(fps / rate), 1), math.ceil(fps / rate)})
        raise ConfigError(
            f"`rate` takes every nth step, and {rate:g} does not divide the dataset's {fps:g} "
            f"steps in a second. Use {' or '.join(f'{fps / stride:.4g}' for stride in nearest)}."
        )
    return stride


class RenamedKeys:
    """A dataset's keys after `rename`."""

    def __init__(
        self, config: EpisodesConfig, stored: Mapping[str, Feature], names: Mapping[str, Any]
    ) -> None:
        self._names = names
        self.parts: dict[str, tuple[Part, ...]] = {}
        expressions = {new: old for old, new in config.rename.items()}
        sources = renaming.sources_by_name(config.rename, stored)
        dropped = matching_keys(config.drop_keys, sources)
        for key, of_key in sources.items():
            if key not in expressions:
                self.parts[key] = (renaming.whole(key, stored[key]),)
            elif key not in dropped and set(of_key) <= stored.keys():  # `keys` leaves some unread
                self.parts[key] = renaming.parts_of(expressions[key], stored, "rename")
        self.features = {key: renaming.feature_of(part, stored) for key, part in self.parts.items()}

    def dimension_names(self, key: str) -> list[str] | None:
        return renaming.dimension_names(self.parts[key], self._names)

    def width(self, key: str, option: str) -> int:
        return renaming.vector_width(key, self.features[key], option)

    def dims_except(self, key: str, excepted: Iterable[int | str], option: str) -> tuple[int, ...]:
        """The dimensions of a vector other than some, which are numbers or the dataset's names."""
        width = self.width(key, option)
        names = self.dimension_names(key) or []
        spared = set()
        for dim in excepted:
            if isinstance(dim, int) and -width <= dim < width:
                spared.add(dim % width)
            elif dim in names:
                spared |= {place for place, name in enumerate(names) if name == dim}
            else:
                named = f", or {', '.join(map(repr, names))}" if names else ""
                raise ConfigError(
                    f"`{option}`: {key!r} has no dimension {dim!r}. Use 0 to {width - 1}{named}."
                )
        if len(spared) == width:
            raise ConfigError(f"`{option}` excepts every dimension of {key!r}. Remove the key.")
        return tuple(dim for dim in range(width) if dim not in spared)


class ResolvedChain:
    """What the options of the chain do to each key.

    Args:
        aliases: Other names by which the options may call keys: those of `shape_meta`.
    """

    def __init__(
        self, config: EpisodesConfig, keys: RenamedKeys, aliases: Mapping[str, str], stride: int
    ) -> None:
        self._keys = keys
        self._aliases = aliases
        self._stride = stride
        if config.shape_meta:
            self._refuse_double_meanings(config)
        self._floats = [key for key, feature in keys.features.items() if is_float(feature)]
        self._delta_dims = {
            key: keys.dims_except(key, deltas.except_dims, "deltas")
            for key, deltas in self._by_key(config.deltas, self._floats, "deltas").items()
        }
        self._references = {
            key: self._reference(key, relative)
            for key, relative in self._by_key(config.relative, self._floats, "relative").items()
        }
        self._padded_widths = self._by_key(config.pad_to, keys.features, "pad_to")
        self.scalings: dict[str, Scaling] = {}
        #: For the keys that are normalised only in part, the dimensions that are.
        self.scaled_dims: dict[str, tuple[int, ...]] = {}
        for key, normalization in self._normalizations(config).items():
            if normalization.mode != "none":
                self.scalings[key] = normalization.mode
            if excepted := normalization.except_dims:
                self.scaled_dims[key] = keys.dims_except(key, excepted, "normalize")

    def _refuse_double_meanings(self, config: EpisodesConfig) -> None:
        """`shape_meta` may call one key by the name that another has in the dataset."""
        features = self._keys.features
        origins = [relative.to for relative in config.relative.values()]
        names_by_option = {
            "deltas": [*config.deltas],
            "relative": [*config.relative, *renaming.keys_in(origins, features)],
            "pad_to": [*config.pad_to],
        }
        for option, names in names_by_option.items():
            for name in names:
                key = self._aliases.get(name, name)
                if key != name and name in features:
                    raise ConfigError(
                        f"`{option}` has {name!r}, which is a key of the dataset, and is also what "
                        f"`shape_meta` calls {key!r}. Write {key!r} for that one, or give the "
                        "dataset's another name in `rename`."
                    )

    def key_called(self, name: str) -> str:
        return name if name in self._keys.features else self._aliases.get(name, name)

    def _by_key(self, option: Mapping[str, T], known: Collection[str], name: str) -> dict[str, T]:
        by_key = {self.key_called(called): value for called, value in option.items()}
        require_keys(by_key, known, name)
        if len(by_key) < len(option):
            raise ConfigError(f"`{name}` has one key under two names. Keep one.")
        return by_key

    def _normalizations(self, config: EpisodesConfig) -> dict[str, Normalization]:
        if isinstance(config.normalize, str):
            keys = (key for key in self._floats if self._is_measured(key))
            return dict.fromkeys(keys, Normalization(mode=config.normalize))
        return {
            key: Normalization(mode=value) if isinstance(value, str) else value
            for key, value in self._by_key(config.normalize, self._floats, "normalize").items()
        }

    def _is_measured(self, key: str) -> bool:
        """Whether one word of `normalize` applies to a key of floats."""
        if self._keys.features[key].get("is_depth"):
            return False
        return not all(is_bookkeeping(part.key) for part in self._keys.parts[key])

    def _reference(self, key: str, relative: Relative) -> Reference:
        keys = self._keys
        dims = keys.dims_except(key, relative.except_dims, "relative")
        if both := sorted(set(dims) & set(self._delta_dims.get(key, ()))):
            raise ConfigError(
                f"The dimensions {both} of {key!r} are `deltas` already, and `relative` would "
                "subtract the state from them again. Remove the key from one, or use `except`."
            )
        features = {alias: keys.features[to] for alias, to in self._aliases.items()} | keys.features
        places = []
        for part in renaming.parts_of(relative.to, features, "relative"):
            origin = self.key_called(part.key)
            keys.width(origin, "relative")
            places += [(origin, dim) for dim in part.taken]
        width = keys.width(key, "relative")
        if len(places) == width:
            places = [places[dim] for dim in dims]
        elif len(places) != len(dims):
            raise ConfigError(
                f"`relative`: {key!r} has {width} dimensions, {len(dims)} of them relative, and "
                f"{relative.to!r} has {len(places)}. If they are the same quantities, name those "
                f"that match, as in `to: 'KEY[0:{len(dims)}]'`."
            )
        for origin, dim in places:
            if dim in self._delta_dims.get(origin, ()):
                raise ConfigError(
                    f"`relative`: {origin!r} is among the `deltas`, so it is no position to count "
                    "from. Set `to` to the state."
                )
        dimensions = [renaming.dimensions_of(keys.parts[origin])[dim] for origin, dim in places]
        return Reference(renaming.parts_giving(dimensions), dims)

    def field(self, key: str) -> SampleField:
        """Without offsets or a scaler."""
        feature = self._keys.features[key]
        field = SampleField(
            key=key,
            form=feature["form"],
            parts=self._keys.parts[key],
            dtype="float32" if key in self.scalings else feature["dtype"],
            shape=tuple(feature["shape"]),
            stride=self._stride,
            delta_dims=self._delta_dims.get(key, ()),
            reference=self._references.get(key),
        )
        if key not in self._padded_widths:
            return field
        width = self._keys.width(key, "pad_to")
        if width > self._padded_widths[key]:
            raise ConfigError(
                f"`pad_to` gives {key!r} {self._padded_widths[key]} dimensions, and it has "
                f"{width}. Raise it, or take a slice in `rename`."
            )
        return dataclasses.replace(field, shape=(self._padded_widths[key],), width=width)
