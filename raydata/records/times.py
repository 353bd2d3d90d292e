"""A column of times, and the moments at which it is cut into splits."""

from datetime import UTC, datetime
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator

from raydata.core.errors import ConfigError, InputError
from raydata.formats.columns import TEXT
from raydata.formats.dates import DATE_TYPE, parse_dates
from raydata.formats.files import DataFile

#: As seconds, this is after the year 5000.
LARGEST_SECONDS = 1e11
_SAMPLES = 4096
#: Evenly spaced order statistics of some times, each with the number that it stands for.
Samples = list[tuple[float, int]]


def _to_moment(value: Any) -> Any:
    return datetime.fromisoformat(value) if isinstance(value, str) else value


#: A number in the unit of the times, or a date.
Moment = Annotated[float | datetime | None, BeforeValidator(_to_moment)]


def seconds_at(moment: float | datetime) -> float:
    if not isinstance(moment, datetime):
        return moment
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def clear_dates(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The dates, and the texts that are missing, no date, or another one with the month first."""
    dates = parse_dates(texts, day_first=True)
    unclear = pc.fill_null(pc.not_equal(dates, parse_dates(texts, day_first=False)), True)
    return dates, texts.filter(unclear)


def as_times(column: pa.Array, name: str, data: DataFile) -> pa.Array:
    """Numbers or dates."""
    if column.type != TEXT:
        return column
    dates, unclear = clear_dates(column)
    if len(unclear):
        value = unclear[0].as_py()
        raise InputError(
            f"{data.place(name, value)}: {value!r} is not a number or a clear date. "
            "Write times as numbers, or as in 2024-01-31 12:00."
        )
    return dates


def seconds_of(times: pa.Array) -> np.ndarray:
    """Dates as seconds, and numbers as they are."""
    if times.type == DATE_TYPE:
        return np.asarray(times.cast(pa.int64()).to_numpy() / 10**6)
    return np.asarray(times.to_numpy(zero_copy_only=False))


def sample_times(arrays: list[np.ndarray]) -> Samples:
    times = np.sort(np.concatenate([np.zeros(0), *arrays]))
    bounds = np.unique(np.linspace(0, len(times), _SAMPLES + 1).astype(np.int64))
    return list(zip(times[bounds[:-1]].tolist(), np.diff(bounds).tolist(), strict=True))


def split_starts(
    samples: Samples, ratios: tuple[float, float], given: tuple[Moment, Moment]
) -> dict[str, float]:
    """When each split after `train` begins. `ratios` and `given` are for `val` and `test`."""
    # A sample from a receipt is a list.
    times, weights = np.array(sorted(map(tuple, samples))).reshape(-1, 2).T
    earlier = (np.cumsum(weights) - weights) / max(weights.sum(), 1)

    def start(moment: Moment, ratio: float, ratio_after: float) -> float | None:
        if moment is not None:
            return seconds_at(moment)
        if not ratio or not len(times):
            return None
        return float(times[min(np.searchsorted(earlier, 1 - ratio_after - 1e-12), len(times) - 1)])

    if (
        any(isinstance(moment, datetime) for moment in given)
        and times.max(initial=0) > LARGEST_SECONDS
    ):
        raise InputError(
            f"The times reach {times.max():.0f}, which does not look like seconds since 1970. Give "
            "`val_start` and `test_start` as numbers in the same unit."
        )
    starts = {
        "val": start(given[0], ratios[0], sum(ratios)),
        "test": start(given[1], ratios[1], ratios[1]),
    }
    found = {split: time for split, time in starts.items() if time is not None}
    if len(found) == 2 and found["val"] > found["test"]:
        raise ConfigError("`val_start` is after `test_start`. Swap them.")
    return found
