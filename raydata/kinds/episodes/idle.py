"""`skip_idle`: the steps that start no sample, since the robot stands still for long."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from raydata.core.findings import Findings
from raydata.kinds.episodes.chain import RawValues, SampleField
from raydata.kinds.episodes.config import SkipIdle

#: By default a stretch is long from half a second on, and never with fewer steps than openpi's.
_SECONDS = 0.5
_FEWEST_STEPS = 7


class IdleFinder:
    def __init__(self, options: SkipIdle, fields: Sequence[SampleField], fps: float | None) -> None:
        self._fields = fields
        self._threshold = options.threshold
        self._min_steps = options.min_steps or max(_FEWEST_STEPS, round(_SECONDS * (fps or 0)))
        self._steps = 0
        self._skipped = 0
        self._motionless: list[str] = []

    def moving_spans(self, name: str, raw: RawValues) -> list[list[int]]:
        """The first step and the end of each run of steps that start samples. There is some."""
        positions = np.hstack([_positions(field, raw) for field in self._fields])
        is_kept = ~self._is_idle(positions)
        if not is_kept.any():
            is_kept[0] = True
            self._motionless.append(name)
        self._steps += len(is_kept)
        self._skipped += int((~is_kept).sum())
        edges = np.flatnonzero(np.diff(is_kept, prepend=False, append=False))
        spans: list[list[int]] = edges.reshape(-1, 2).tolist()
        return spans

    def _is_idle(self, positions: np.ndarray) -> np.ndarray:
        """The whole way over a stretch is measured, so that a slow, steady move is no rest."""
        steps = len(positions) - 1
        if steps < self._min_steps:
            return np.zeros(steps, bool)
        windows = sliding_window_view(positions, self._min_steps + 1, axis=0)
        begins_stretch = (np.ptp(windows, axis=-1) <= self._threshold).all(axis=1)
        return np.convolve(begins_stretch, np.ones(self._min_steps)) > 0

    def report(self, findings: Findings) -> None:
        findings.show_guess(
            f"idle, so they start no sample: {self._skipped:,} of {self._steps:,} steps, in "
            f"stretches of {self._min_steps} or more that move by at most {self._threshold:g}"
        )
        if self._motionless:
            findings.warn(
                f"{len(self._motionless):,} episodes never move, such as {self._motionless[0]}, "
                "and give only their first step. If their actions are changes, list them in "
                "`deltas`; if they are small, lower `skip_idle.threshold`"
            )


def _positions(field: SampleField, raw: RawValues) -> np.ndarray:
    """Where the field stands before the first step, and after each. Deltas are added up."""
    values = field.join(raw).astype(np.float64)
    values = values.reshape(len(values), -1)
    positions = np.concatenate([values[:1], values])
    positions[0, field.delta_dims] = 0
    positions[:, field.delta_dims] = positions[:, field.delta_dims].cumsum(axis=0)
    return positions
