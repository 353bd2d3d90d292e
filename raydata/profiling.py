"""`raydata profile`: where a loader's time goes, and what to change."""

import itertools
import time
from dataclasses import dataclass
from typing import Any

from raydata.core.io import storage
from raydata.core.loader.cursor import STAGES, Loader

_WORDS = dict(
    zip(STAGES, ("reading", "decoding", "transforming", "transfer", "waiting"), strict=True)
)
#: A training step that waits less than this share of its time has nothing to gain.
_NEGLIGIBLE = 0.05


@dataclass(frozen=True)
class Profile:
    first_batch_seconds: float
    seconds: float
    #: The change in `loader.stats` over those seconds.
    stats: dict[str, float]
    actors: int

    @property
    def bottleneck(self) -> str | None:
        """None if the consumer hardly waited."""
        if self.stats["wait_seconds"] < _NEGLIGIBLE * self.seconds:
            return None
        # Actors share the other stages, and transfer falls to one thread.
        shares = dict.fromkeys(STAGES[:3], max(self.actors, 1)) | {"transfer": 1}
        return max(shares, key=lambda stage: self.stats[f"{stage}_seconds"] / shares[stage])


def measure(loader: Loader, seconds: float, step_seconds: float) -> Profile:
    import torch  # noqa: F401  (a trainer has imported it already)

    batches, start = itertools.chain.from_iterable(itertools.repeat(loader)), time.perf_counter()
    next(batches)
    first = time.perf_counter() - start

    def run(duration: float) -> float:
        start = time.perf_counter()
        for _ in batches:
            if step_seconds:
                time.sleep(step_seconds)
            if time.perf_counter() - start > duration:
                break
        return time.perf_counter() - start

    run(seconds / 4)  # the other actors start, and what was prefetched runs out
    before, elapsed = loader.stats, run(seconds)
    return Profile(
        first,
        elapsed,
        {key: value - before[key] for key, value in loader.stats.items()},
        loader.num_actors,
    )


def advice(stage: str, data: Any) -> str:
    cache = getattr(data.config, "cache", None)
    if stage == "transform":
        return (
            "Raise `num_actors`, make `transform` cheaper, or do its work on the batch, on the GPU."
        )
    if stage == "transfer":
        return (
            "Lower `size` or `clip_len`, and keep pixels as uint8."
            if cache
            else "Raise `global_batch_size`."
        )
    if stage == "read" and not storage.is_local(data.uri) and cache != "none":
        return "Raise RAYDATA_CACHE_BYTES until this node's share of the store fits."
    if stage == "read":
        remedy = "Set `cache: compact`, or raise `num_actors`" if cache == "none" else "Add ranks"
        return f"{remedy}, or move the data to faster storage."
    return {
        "none": "Set `cache` to compact (lossy) or raw (large), or add CPUs and `num_actors`.",
        "compact": "Set `cache: raw`, or raise `num_actors` on more CPUs.",
        "raw": "Lower `size` or `clip_len`, or add ranks.",
        "sequences": "Lower `sequence_length`, raise `global_batch_size`, or add ranks.",
        "graph": "Lower `num_neighbors`, leave `disjoint` off, or add ranks.",
        "relations": "Raise `global_batch_size`, or add ranks.",
    }.get(cache or data.kind, "Raise `global_batch_size`, leave out unused columns, or add ranks.")


def describe(profile: Profile, data: Any) -> str:
    stats, batches = profile.stats, profile.stats["batches"]
    lines = [
        f"{stats['samples'] / profile.seconds:,.1f} samples/s over {batches:,} batches; "
        f"the first took {profile.first_batch_seconds:.1f} s.",
        "Milliseconds for a batch, summed over actors:",
        *(f"  {_WORDS[s]:<13}{1000 * stats[f'{s}_seconds'] / batches:10.3f}" for s in STAGES),
    ]
    if (stage := profile.bottleneck) is None:
        return "\n".join([*lines, "The bottleneck is the training step: the loader keeps up."])
    return "\n".join([*lines, f"The bottleneck is {_WORDS[stage]}. {advice(stage, data)}"])
