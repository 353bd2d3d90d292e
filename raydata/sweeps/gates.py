"""Whether the winner's metrics lie within the sweep's bounds, and can be trusted to."""

import math
from typing import Any

from raydata.core.errors import RunError, suggest
from raydata.records.value_checks import listed
from raydata.sweeps.config import Gate
from raydata.sweeps.judging import Candidate
from raydata.tasks.base import Objective
from raydata.tasks.metrics import count_of, format_metric


def check_gate(
    gate: Gate, candidate: Candidate, objective: Objective, min_samples: int
) -> dict[str, Any]:
    """The gate with its `value`, whether it `passed`, and the `reason` if it did not."""
    metrics = candidate.evaluations[gate.split].metrics
    if gate.metric not in metrics:
        raise RunError(f"A gate names the metric {gate.metric!r}; {suggest(gate.metric, metrics)}")
    value = metrics[gate.metric]
    reason = _outside_bounds(gate, value) or _doubt(gate, candidate, objective, min_samples)
    return gate.model_dump() | {"value": value, "passed": reason is None, "reason": reason}


def _outside_bounds(gate: Gate, value: float) -> str | None:
    low = -math.inf if gate.min is None else gate.min
    high = math.inf if gate.max is None else gate.max
    if math.isfinite(value) and low <= value <= high:
        return None
    bounds = {"at least": gate.min, "at most": gate.max}
    wanted = " and ".join(f"{word} {at:g}" for word, at in bounds.items() if at is not None)
    return f"{gate.split} {gate.metric} is {format_metric(value)}, and must be {wanted}"


def _doubt(gate: Gate, candidate: Candidate, objective: Objective, min_samples: int) -> str | None:
    evaluations = candidate.evaluations
    evaluation = evaluations[gate.split]
    subject = f"{gate.split} {gate.metric}"
    if gate.split == "test" and candidate.doubt:
        return f"{subject} proves nothing, as {candidate.doubt}"
    if evaluation.unreadable and not objective.counts_misses(gate.metric):
        return (
            f"{subject} leaves out {count_of(len(evaluation.unreadable))} that cannot be read, "
            f"such as {evaluation.unreadable[0]}. Repair or remove them"
        )
    if evaluation.samples < min_samples:
        return (
            f"{subject} rests on {count_of(evaluation.samples)}, and `min_gate_samples` is "
            f"{min_samples:,}. Hold out more, or lower that"
        )
    if objective.averages_classes(gate.metric):
        every_class = frozenset().union(*(other.classes for other in evaluations.values()))
        if absent := sorted(every_class - evaluation.classes):
            return (
                f"{subject} is a mean over classes, and {gate.split} has no sample of "
                f"{listed(absent)}. Add some, or gate another metric"
            )
    return None
