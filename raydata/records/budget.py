"""How much of a split may be unusable, at ingest and in a loader, for every kind."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raydata.core.errors import RunError
from raydata.core.io import storage
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.report import REPORT

#: The default of `max_bad_fraction`.
MAX_BAD_FRACTION = 0.02
_REJECTIONS_SHOWN = 5


class InputOutcome(NamedTuple):
    """What became of one input of an ingest."""

    split: str
    is_usable: bool
    classes: Sequence[object] = ()


def check_ingest(run: Ingestion, outcomes: Sequence[InputOutcome], max_bad_fraction: float) -> None:
    """Stop if a split lost too many inputs, or all of a class. A limit of 1 allows both."""
    problem = _excess(outcomes, max_bad_fraction) or _lost_class(outcomes, max_bad_fraction)
    if problem is None:
        return
    first = run.rejected[:_REJECTIONS_SHOWN]
    shown = "".join(f"\n  {item['source']}: {item['reason']}" for item in first)
    assert run.shards  # the report needs the folder
    raise RunError(f"{problem}{shown}\nAll are listed in {storage.join(run.uri, REPORT)}.")


def _excess(outcomes: Sequence[InputOutcome], limit: float) -> str | None:
    inputs = Counter(outcome.split for outcome in outcomes)
    bad = Counter(outcome.split for outcome in outcomes if not outcome.is_usable)
    if bad == inputs:
        return f"None of the {len(outcomes):,} inputs is usable. Fix them or the config."
    for split in SPLITS:
        if bad[split] and bad[split] / inputs[split] > limit:
            return (
                f"{bad[split]:,} of {inputs[split]:,} inputs of the {split} split are unusable, "
                f"past max_bad_fraction={limit}. Fix them, or raise the limit."
            )
    return None


def _lost_class(outcomes: Sequence[InputOutcome], limit: float) -> str | None:
    if limit == 1:
        return None
    kept = {
        (outcome.split, name)
        for outcome in outcomes
        if outcome.is_usable
        for name in outcome.classes
    }
    for outcome in outcomes:
        for name in outcome.classes:
            if (outcome.split, name) not in kept:
                return (
                    f"No input of the class {name!r} in the {outcome.split} split is usable. Fix "
                    "them or take them out, or set `max_bad_fraction: 1` to go on without them."
                )
    return None


def check_loader(
    failed: int, total: int, inputs: str, max_bad_fraction: float, last: Mapping[str, str]
) -> None:
    """Stop if too many of a split's `total` have failed. `inputs` names them, in the plural."""
    if failed / total > max_bad_fraction or failed == total:
        raise RunError(
            f"{failed:,} of {total:,} {inputs} have failed, past max_bad_fraction="
            f"{max_bad_fraction}. The last was {last['source']}: {last['reason']}. "
            "Fix them (see `loader.skipped`), or raise the limit."
        )
