"""The statistics that the sources of one `embodiment` share."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata.core.errors import ConfigError
from raydata.kinds.episodes.catalog import Statistics
from raydata.kinds.episodes.chain import Part
from raydata.kinds.episodes.fitting import is_changed_in_time
from raydata.kinds.episodes.store import EpisodeStore


class _SourceKey(NamedTuple):
    """One source's key."""

    source: str
    store: EpisodeStore
    key: str

    @property
    def meaning(self) -> dict[str, Any]:
        layout = self.store.layout
        field = layout.by_key[self.key]
        meaning = self.store.key_statistics.meaning(self.key)
        meaning["`normalize`"] = layout.scalings.get(self.key, "none")
        meaning["normalised dimensions"] = layout.resolved.scaled_dims.get(self.key, "all")
        if field.delta_dims or (is_changed_in_time(field) and field.offsets is not None):
            meaning["steps in a second"] = layout.rate and float(f"{layout.rate:.2g}")
        return meaning


def with_pooled_statistics(stores: Mapping[str, EpisodeStore]) -> dict[str, EpisodeStore]:
    """Return the stores of one embodiment, each of which scales a key as the others do.

    Keys are matched by their names in a batch. Statistics that one store was given hold for all.
    """
    members_by_name: dict[str, list[_SourceKey]] = {}
    for source, store in stores.items():
        for name, field in store.layout.named_fields.items():
            if field.key in store.key_statistics.keys:
                members_by_name.setdefault(name, []).append(_SourceKey(source, store, field.key))
    shared: dict[str, dict[str, Statistics]] = {source: {} for source in stores}
    for name, members in members_by_name.items():
        is_scaled = any(member.key in member.store.key_statistics.scaled for member in members)
        for first, second in itertools.combinations(members, 2):
            _require_one_order(name, first, second, is_scaled)
        if is_scaled and len(members) > 1:
            _require_one_meaning(name, members)
            pooled = _from_configs(name, members) or _pooled(members)
            for member in members:
                shared[member.source][member.key] = pooled
    return {source: store.with_fitted(shared[source]) for source, store in stores.items()}


def _require_one_meaning(name: str, members: Sequence[_SourceKey]) -> None:
    first = members[0].meaning
    for member in members[1:]:
        other = member.meaning
        for aspect in first | other:
            if first.get(aspect) != other.get(aspect):
                raise ConfigError(
                    f"{members[0].source} and {member.source} have one `embodiment`, and cannot "
                    f"share the statistics of {name!r}, whose {aspect} differ: "
                    f"{first.get(aspect)} and {other.get(aspect)}. Make them alike, or give the "
                    "sources other embodiments."
                )


def _require_one_order(name: str, first: _SourceKey, second: _SourceKey, is_scaled: bool) -> None:
    """The datasets' names for the dimensions decide, and otherwise the keys that are joined."""

    def refusal(subject: str, first_order: Sequence[str], second_order: Sequence[str]) -> Exception:
        return ConfigError(
            f"{first.source} and {second.source} have one `embodiment`, and {subject} has its "
            f"dimensions in another order: {' + '.join(first_order)} and "
            f"{' + '.join(second_order)}. Put them in one order, with the slices and joins of "
            "`rename`, or give the sources other embodiments."
        )

    first_names = first.store.layout.keys.dimension_names(first.key)
    second_names = second.store.layout.keys.dimension_names(second.key)
    first_field = first.store.layout.by_key[first.key]
    second_field = second.store.layout.by_key[second.key]
    if first_names and second_names and sorted(first_names) == sorted(second_names):
        # Unscaled values are left to the mix's `check_names`, as a transform may reorder them.
        if is_scaled and first_names != second_names:
            raise refusal(repr(name), first_names, second_names)
        if len(set(first_names)) == len(first_names):
            return
    joins = {repr(name): (first_field.parts, second_field.parts)}
    if first_field.reference and second_field.reference:
        references = (first_field.reference.parts, second_field.reference.parts)
        joins[f"what {name!r} is `relative` to"] = references
    for subject, (first_parts, second_parts) in joins.items():
        if _are_reordered(first_parts, second_parts):
            raise refusal(subject, _spelled(first_parts), _spelled(second_parts))


def _are_reordered(first: Sequence[Part], second: Sequence[Part]) -> bool:
    """Slices of a key that the other source takes whole are how a user aligns two recordings."""
    first_terms = _spelled(first)
    second_terms = _spelled(second)
    if first_terms != second_terms and sorted(first_terms) == sorted(second_terms):
        return True
    first_places = _places_of_keys(first)
    second_places = _places_of_keys(second)
    return any(
        len(places) == len(second_places.get(key, ())) and places != second_places[key]
        for key, places in first_places.items()
    )


def _places_of_keys(parts: Sequence[Part]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for place, key in enumerate(part.key for part in parts for _ in part.taken):
        places.setdefault(key, []).append(place)
    return places


def _spelled(parts: Sequence[Part]) -> list[str]:
    whole_keys = [part._replace(dims=None) for part in parts]
    return [
        part.key if part.taken == whole.taken else f"{part.key}{list(part.taken)}"
        for part, whole in zip(parts, whole_keys, strict=True)
    ]


def _from_configs(name: str, members: Sequence[_SourceKey]) -> Statistics | None:
    configured = [
        member.store.key_statistics.from_config[member.key]
        for member in members
        if member.key in member.store.key_statistics.from_config
    ]
    if any(statistics != configured[0] for statistics in configured):
        raise ConfigError(
            f"Sources of one `embodiment` are given other `statistics` for {name!r}. Give them "
            "the same, or other embodiments."
        )
    return configured[0] if configured else None


def _pooled(members: Sequence[_SourceKey]) -> Statistics:
    """As if fitted on all their steps, except that the quantiles are the outermost, as GR00T's."""
    fits = [(member.store.fitted() or {}).get(member.key) for member in members]
    present = [fit for fit in fits if fit]
    if not present:
        raise ConfigError("`normalize` is fitted on train, which has no episode. Add some.")
    shape = np.shape(present[0]["mean"])
    counts = np.stack(
        [
            np.broadcast_to(fit.get("count", member.store.splits.get("train", 0)), shape)
            for member, fit in zip(members, fits, strict=True)
            if fit
        ]
    )
    total = counts.sum(axis=0)
    weights = counts / np.maximum(total, 1)

    def stacked(name: str) -> np.ndarray:
        return np.array([fit[name] for fit in present])  # type: ignore[literal-required]

    def outermost(name: str, sign: int) -> Any:
        farthest = np.where(counts > 0, sign * stacked(name), -np.inf).max(axis=0)
        return np.where(total > 0, sign * farthest, 0).tolist()

    mean = (weights * stacked("mean")).sum(axis=0)
    variance = (weights * (stacked("std") ** 2 + (stacked("mean") - mean) ** 2)).sum(axis=0)
    return {
        "mean": mean.tolist(),
        "std": np.sqrt(variance).tolist(),
        "min": outermost("min", -1),
        "max": outermost("max", 1),
        "q01": outermost("q01", -1),
        "q99": outermost("q99", 1),
        "exceeds_float32": any(fit.get("exceeds_float32") for fit in present),
        "count": total.tolist(),
    }
