"""The step `rename`: common names for a dataset's keys, with slices and joins of its vectors."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raydata.core.errors import ConfigError, suggest
from raydata.kinds.episodes.chain import Part, joined_shape

if TYPE_CHECKING:
    from raydata.kinds.episodes.catalog import Feature

_JOIN = re.compile(r"\s+\+\s+")
_SLICE = re.compile(r"(?P<key>.+)\[(?:(?P<dim>-?\d+)|(?P<start>-?\d+)?:(?P<stop>-?\d+)?)\]")


class _Term(NamedTuple):
    """`KEY`, `KEY[3]` or `KEY[0:7]`."""

    text: str
    key: str
    #: None for the whole key.
    span: slice | None


def with_distinct_names(rename: dict[str, str]) -> dict[str, str]:
    old_by_new: dict[str, str] = {}
    for old, new in rename.items():
        earlier = old_by_new.setdefault(new, old)
        if earlier != old:
            raise ValueError(
                f"{earlier!r} and {old!r} are both called {new!r}; give each a name of its own, "
                f'or join them as `"{earlier} + {old}": {new}`'
            )
    return rename


def _terms(expression: str, keys: Collection[str]) -> list[_Term]:
    """A key's own name may look like a slice or a join, and then means the key."""
    terms = []
    for text in [expression] if expression in keys else _JOIN.split(expression):
        match = None if text in keys else _SLICE.fullmatch(text)
        if match is None:
            terms.append(_Term(text, text, None))
        elif match["dim"]:
            dim = int(match["dim"])
            terms.append(_Term(text, match["key"], slice(dim, dim + 1 or None)))
        else:
            ends = (int(end) if end else None for end in match.group("start", "stop"))
            terms.append(_Term(text, match["key"], slice(*ends)))
    return terms


def keys_in(expressions: Iterable[str], keys: Collection[str]) -> list[str]:
    """Those that some keys, slices or joins name."""
    return [term.key for expression in expressions for term in _terms(expression, keys)]


def sources_by_name(rename: Mapping[str, str], keys: Collection[str]) -> dict[str, list[str]]:
    """For each key after renaming, the dataset's keys that it is made of, in the dataset's order.

    A new name replaces a key that has it already.
    """
    renamed = {new: keys_in([old], keys) for old, new in rename.items()}
    used = {key for sources in renamed.values() for key in sources}
    sources = {key: [key] for key in keys if key not in used} | renamed
    places = {key: place for place, key in enumerate(keys)}
    names = sorted(sources, key=lambda name: (places.get(sources[name][0], len(places)), name))
    return {name: sources[name] for name in names}


def whole(key: str, feature: "Feature") -> Part:
    return Part(key, tuple(feature["shape"]), feature["dtype"])


def parts_of(expression: str, features: Mapping[str, "Feature"], option: str) -> tuple[Part, ...]:
    terms = _terms(expression, features)
    for term in terms:
        if term.key not in features:
            raise ConfigError(f"`{option}` cannot have {term.key!r}; {suggest(term.key, features)}")
    if len(terms) == 1 and terms[0].span is None:
        return (whole(terms[0].key, features[terms[0].key]),)
    return tuple(_sliced(term, features[term.key], option) for term in terms)


def _sliced(term: _Term, feature: "Feature", option: str) -> Part:
    width = vector_width(term.key, feature, option)
    span = term.span or slice(None)
    dims = tuple(range(width)[span])
    if not dims or any(abs(end or 0) > width for end in (span.start, span.stop)):
        raise ConfigError(
            f"`{option}` cannot have {term.text!r}, as {term.key!r} has {width} dimensions. Take "
            f"some of {term.key}[0:{width}]."
        )
    return whole(term.key, feature)._replace(dims=dims)


def vector_width(key: str, feature: "Feature", option: str) -> int:
    if feature["form"] != "numbers" or len(feature["shape"]) > 1:
        raise ConfigError(
            f"`{option}` needs a number or a vector, and {key!r} is {feature['dtype']} "
            f"{feature['shape']}. Leave it out there, or reshape it in a `transform`."
        )
    return math.prod(feature["shape"])


def feature_of(parts: Sequence[Part], features: Mapping[str, "Feature"]) -> "Feature":
    if parts[0].dims is None:
        return features[parts[0].key]
    dtype = np.result_type(*(part.dtype for part in parts))
    return {"form": "numbers", "dtype": dtype.name, "shape": list(joined_shape(parts))}


def dimensions_of(parts: Sequence[Part]) -> list[Part]:
    """A part for each dimension that `parts` give."""
    return [part._replace(dims=(dim,)) for part in parts for dim in part.taken]


def parts_giving(dimensions: Sequence[Part]) -> tuple[Part, ...]:
    """The fewest parts that give these dimensions, in their order."""
    parts: list[Part] = []
    for dimension in dimensions:
        earlier = parts.pop().taken if parts and parts[-1].key == dimension.key else ()
        parts.append(dimension._replace(dims=(*earlier, *dimension.taken)))
    return tuple(parts)


def dimension_names(parts: Sequence[Part], names: Mapping[str, Any]) -> list[str] | None:
    """What the dataset calls the dimensions that `parts` give, if it names them all."""
    result = []
    for part in parts:
        of_key = _flattened(names.get(part.key))
        if len(of_key) != math.prod(part.shape):
            return None
        result += [of_key[dim] for dim in part.taken]
    return result


def _flattened(names: object) -> list[str]:
    """LeRobot gives names as a list, or in groups such as `motors`."""
    if isinstance(names, Mapping):
        names = list(names.values())
    if isinstance(names, list):
        return [name for member in names for name in _flattened(member)]
    return [names] if isinstance(names, str) else []
