"""The most that options may be. Past these, numbers would wrap round or memory would run out."""

from typing import Annotated

from pydantic import Field

from raydata.core.errors import ConfigError

MAX_SAMPLE_BYTES = 4 << 30
MAX_SIDE = 16_384
MAX_OFFSET = 10**9
MAX_LENGTH = 1 << 20
MAX_SKIPPED_ROWS = 10**7
MAX_WORKERS = 4096
MAX_SECONDS = 10**9
MAX_EPOCH = 2**62

#: The height or the width of a picture.
Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
Size = tuple[Side, Side]
#: How many of something one sample has, or how often one input comes.
Length = Annotated[int, Field(gt=0, le=MAX_LENGTH)]
LengthOrZero = Annotated[int, Field(ge=0, le=MAX_LENGTH)]
#: A distance in steps.
Offset = Annotated[int, Field(ge=-MAX_OFFSET, le=MAX_OFFSET)]
#: A count of samples or of steps that is never held in memory.
Total = Annotated[int, Field(gt=0, le=10**12)]
Token = Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]
#: Frames or steps in a second.
Rate = Annotated[float, Field(ge=1e-6, le=10**9)]
Workers = Annotated[int, Field(ge=0, le=MAX_WORKERS)]


def require_sample_fits(sample_bytes: int, options: str) -> None:
    if sample_bytes > MAX_SAMPLE_BYTES:
        raise ConfigError(
            f"One sample would take {sample_bytes:,} bytes, and the limit is "
            f"{MAX_SAMPLE_BYTES >> 30} GiB. Lower {options}."
        )


def require_actors(num_actors: int | None) -> None:
    if num_actors is not None and num_actors < 0:
        raise ConfigError(f"num_actors={num_actors} is negative; use 0 or more.")
    if num_actors is not None and num_actors > MAX_WORKERS:
        raise ConfigError(
            f"num_actors={num_actors} is past the limit of {MAX_WORKERS:,}; lower it."
        )
