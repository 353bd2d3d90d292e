"""Reads the numbers and texts of many samples at once, at each field's offsets and rate."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from raydata.core.store.ranges import REQUESTS_AT_ONCE
from raydata.core.threads import map_in_threads
from raydata.kinds.episodes.catalog import EpisodeCatalog, StoredEpisode
from raydata.kinds.episodes.chain import Part, SampleField

_OWN_STEP = np.zeros(1, np.int64)


class StepValues(NamedTuple):
    """A row for each sample. Without `offsets`, neither has an axis of time."""

    values: np.ndarray
    #: Whether a step lies outside its episode, or is one that has no value.
    is_pad: np.ndarray


class _ShardGroup(NamedTuple):
    """The samples whose values lie in the same files."""

    #: Any of their episodes.
    episode: StoredEpisode
    samples: np.ndarray


class StepBlock:
    """Some samples of a split, each of which is a row of the catalog and a step."""

    def __init__(self, catalog: EpisodeCatalog, rows: np.ndarray, steps: np.ndarray) -> None:
        self._catalog = catalog
        self.steps = steps
        distinct, self._members = np.unique(rows, return_inverse=True)
        self._episodes = [catalog.episode(row) for row in distinct.tolist()]
        self._starts = self._of_samples(episode.start for episode in self._episodes)
        self._last = self._of_samples(episode.steps - 1 for episode in self._episodes)
        self._final_steps = self._of_samples(episode.final_steps for episode in self._episodes)
        self._groups = self._group_by_shard()
        self.is_remote = not all(catalog.is_on_node(group.episode) for group in self._groups)

    def _of_samples(self, of_episodes: Iterable[int]) -> np.ndarray:
        """A column, with its episode's value for each sample."""
        return np.fromiter(of_episodes, np.int64)[self._members, None]

    def _group_by_shard(self) -> list[_ShardGroup]:
        firsts: dict[tuple[str, str], int] = {}
        leaders = self._of_samples(
            firsts.setdefault((episode.arrays["shard"], episode.texts["shard"]), number)
            for number, episode in enumerate(self._episodes)
        )
        return [
            _ShardGroup(self._episodes[first], np.flatnonzero(leaders == first))
            for first in firsts.values()
        ]

    def episodes(self) -> list[StoredEpisode]:
        """That of each sample."""
        return [self._episodes[member] for member in self._members.tolist()]

    def read(self, field: SampleField) -> StepValues:
        """The field after `rename` and `rate`. Of a camera it gives the steps to decode."""
        offsets = _OWN_STEP if field.offsets is None else field.offsets
        wanted = self.steps[:, None] + offsets * field.stride
        last = self._last_of(field.parts)
        nearest = np.minimum(np.maximum(wanted, 0), last)
        if field.is_camera:
            values = nearest
        elif field.delta_dims:
            windows = wanted[..., None] + np.arange(field.stride)
            inside = np.minimum(np.maximum(windows, 0), last[..., None])
            joined = field.join(self._raw(field.parts, inside))
            values = field.at_rate(joined, inside == windows)
        else:
            values = field.join(self._raw(field.parts, nearest))
        is_pad = nearest != wanted
        if field.offsets is None:
            return StepValues(values[:, 0], is_pad[:, 0])
        return StepValues(values, is_pad)

    def now(self, field: SampleField) -> dict[str, np.ndarray] | None:
        """The keys that the field is relative to, at each sample's own step."""
        if field.reference is None:
            return None
        parts = field.reference.parts
        return self._raw(parts, np.minimum(self.steps, self._last_of(parts)[:, 0]))

    def _last_of(self, parts: Iterable[Part]) -> np.ndarray:
        return self._last - self._final_steps if self._catalog.is_padded(parts) else self._last

    def _raw(self, parts: Iterable[Part], steps: np.ndarray) -> dict[str, np.ndarray]:
        return {key: self._gather(key, steps) for key in {part.key for part in parts}}

    def _gather(self, key: str, steps: np.ndarray) -> np.ndarray:
        rows = steps.reshape(len(steps), -1) + self._starts

        def fetch(group: _ShardGroup) -> np.ndarray:
            return self._catalog.rows_of_shard(group.episode, key, rows[group.samples].ravel())

        if self.is_remote:
            pieces = map_in_threads(fetch, self._groups, REQUESTS_AT_ONCE, "raydata-steps")
        else:
            pieces = list(map(fetch, self._groups))
        step_shape = pieces[0].shape[1:]
        if len(pieces) == 1:
            return pieces[0].reshape(*steps.shape, *step_shape)
        values = np.empty((*steps.shape, *step_shape), pieces[0].dtype)
        for group, piece in zip(self._groups, pieces, strict=True):
            values[group.samples] = piece.reshape(len(group.samples), *values.shape[1:])
        return values
