"""The loader that `preview` and `profile` try a config with, and what its buckets get."""

import bisect
import contextlib
from typing import Any

from raydata.core.buckets import BucketedSource
from raydata.core.errors import ConfigError
from raydata.core.loader.loader import Loader
from raydata.core.store.base import AnyStore


def open_loader(
    data: AnyStore, global_batch_size: int, shuffle: bool, options: dict[str, Any]
) -> Loader:
    """Its steps are those of a training run, and it has one even if the split is very small.

    Short batches change the order of steps only where there are buckets.
    """
    if shuffle and data.bucket_shapes:
        with contextlib.suppress(ConfigError):  # any other than of too few samples comes again
            return Loader(data, global_batch_size, shuffle=True, **options)
    return Loader(data, global_batch_size, shuffle=shuffle, drop_last=False, **options)


def _bucketed(loader: Loader) -> BucketedSource | None:
    source = loader.source
    return source if isinstance(source, BucketedSource) else None


def step_of_bucket(loader: Loader, bucket: int, epoch: int, start: int) -> int:
    """The first step from `start` on that has the bucket."""
    source = _bucketed(loader)
    if source is None:
        raise ConfigError("--bucket needs a config that has `buckets`. Leave it out.")
    for host, part in source.parts.items():
        if bucket in part.spec.buckets[1:]:
            raise ConfigError(
                f"Bucket {bucket} is too small for a batch, and has joined bucket {host}. Lower "
                "--global-batch-size, or the bucket's `batch_size`."
            )
    if bucket not in source.parts:
        raise ConfigError(f"No video is in a bucket {bucket}. Choose from {list(source.parts)}.")
    loader.seek(epoch, start)

    def steps_had(step: int) -> int:
        return source.steps_before(epoch, step)[bucket]

    steps = source.steps_in(epoch)
    after = bisect.bisect_right(range(steps + 1), steps_had(start), key=steps_had)
    if after > steps:
        raise ConfigError(f"Bucket {bucket} has no step from {start} on. Lower --step.")
    return after - 1


def describe_buckets(loader: Loader, epoch: int, step: int | None = None) -> list[str]:
    """A line for each bucket that has steps, and one that says which the `step` has."""
    source = _bucketed(loader)
    if source is None:
        return []
    shapes = loader.data.bucket_shapes
    lines = [
        f"Bucket {bucket} ({shapes[bucket]}): {part.steps:,} of {source.steps:,} steps, with "
        f"batches of {part.spec.global_batch_size:,}"
        for bucket, part in source.parts.items()
    ]
    if step is not None:
        bucket = source.turn_at(epoch, step).bucket
        lines.append(f"Step {step} has bucket {bucket}; --bucket draws another.")
    return lines
