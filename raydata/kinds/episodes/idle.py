"""`skip_idle`: the steps that start no sample, since the robot stands still for long."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from raydata.core.errors import ConfigError
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.episodes.cameras import UsableEpisode
from raydata.kinds.episodes.chain import SampleField
from raydata.kinds.episodes.layout import SampleLayout
from raydata.kinds.episodes.readers.base import Episode
from raydata.kinds.episodes.reading import StoredSteps
from raydata.kinds.episodes.resolving import require_keys

#: By default a stretch is long from half a second on, and never with fewer steps than openpi's.
_SECONDS = 0.5
_FEWEST_STEPS = 7


def moving_spans(
    episodes: list[UsableEpisode], layout: SampleLayout, fps: float | None, run: Ingestion
) -> dict[int, list[list[int]]]:
    """By episodes' numbers, the first step and the end of each run of steps that start samples."""
    options = layout.config.skip_idle
    assert options is not None
    fields = _watched_fields(options.keys, layout)
    min_steps = options.min_steps or max(_FEWEST_STEPS, round(_SECONDS * (fps or 0)))
    stored_steps = StoredSteps(run.shards)
    spans = {}
    motionless = []
    skipped = 0
    for episode in episodes:
        stored = stored_steps.of(episode.read)
        positions = np.hstack([_positions(field, stored) for field in fields])
        is_idle = _is_idle(positions, min_steps, options.threshold)
        if is_idle.all():
            is_idle[0] = False
            motionless.append(episode.listed.name)
        skipped += int(is_idle.sum())
        edges = np.flatnonzero(np.diff(is_idle, prepend=True, append=True))
        spans[episode.listed.number] = edges.reshape(-1, 2).tolist()
    steps = sum(episode.read["steps"] for episode in episodes)
    run.show_guess(
        f"idle, so they start no sample: {skipped:,} of {steps:,} steps, in stretches of "
        f"{min_steps} or more that move by at most {options.threshold:g}"
    )
    if motionless:
        run.warn(
            f"{len(motionless):,} episodes never move, such as {motionless[0]}, and give only "
            "their first step. If their actions are changes, list them in `deltas`; if they are "
            "velocities, set `skip_idle.keys` to the state; if they are small, lower "
            "`skip_idle.threshold`"
        )
    return spans


def _watched_fields(names: tuple[str, ...], layout: SampleLayout) -> list[SampleField]:
    if not (names or layout.action_key):
        raise ConfigError("`skip_idle` finds no actions. Set `action_key`, or `skip_idle.keys`.")
    keys = [layout.resolved.key_called(name) for name in names] or [str(layout.action_key)]
    numbers = [key for key, feature in layout.features.items() if feature["form"] == "numbers"]
    require_keys(keys, numbers, "skip_idle.keys")
    return [layout.by_key[key] for key in keys]


def _is_idle(positions: np.ndarray, min_steps: int, threshold: float) -> np.ndarray:
    """The whole way over a stretch is measured, so that a slow, steady move is no rest."""
    steps = len(positions) - 1
    if steps < min_steps:
        return np.zeros(steps, bool)
    windows = sliding_window_view(positions, min_steps + 1, axis=0)
    begins_stretch = (np.ptp(windows, axis=-1) <= threshold).all(axis=1)
    return np.convolve(begins_stretch, np.ones(min_steps)) > 0


def _positions(field: SampleField, episode: Episode) -> np.ndarray:
    """Where the field stands before the first step, and after each. Deltas are added up."""
    raw = {part.key: np.asarray(episode.columns[part.key]) for part in field.parts}
    values = field.join(raw).astype(np.float64)
    values = values.reshape(len(values), -1)
    positions = np.concatenate([values[:1], values])
    positions[0, field.delta_dims] = 0
    positions[:, field.delta_dims] = positions[:, field.delta_dims].cumsum(axis=0)
    return positions
