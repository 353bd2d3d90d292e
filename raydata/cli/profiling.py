"""Where a loader's time goes, and what to change."""

import itertools
import time
from dataclasses import dataclass

from raydata.core.cluster import runtime
from raydata.core.io import storage
from raydata.core.loader.loader import Loader
from raydata.core.store.base import AnyStore
from raydata.kinds.registry import find_kind, load_part

_WORDS = {
    "read": "reading",
    "decode": "decoding",
    "transform": "transforming",
    "transfer": "transfer",
    "wait": "waiting",
}
_GENERAL_ADVICE = {
    "read": "Add ranks, or move the data to faster storage.",
    "decode": "Raise `global_batch_size`, leave out unused columns, or add ranks.",
    "transform": "Raise `num_actors`, make `transform` cheaper, or do its work on the GPU.",
    "transfer": "Raise `global_batch_size`.",
}
#: A training step that waits less than this fraction of its time has nothing to gain.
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
        workers = dict.fromkeys(_GENERAL_ADVICE, max(self.actors, 1)) | {"transfer": 1}
        return max(workers, key=lambda stage: self.stats[f"{stage}_seconds"] / workers[stage])


def measure(loader: Loader, seconds: float, step_seconds: float) -> Profile:
    import torch  # noqa: F401  (a trainer has imported it already)

    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    start = time.perf_counter()
    with runtime.environment(**{runtime.WAIT_FOR_RAY: "1"}):  # it is the actors that are measured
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
    before = loader.stats
    elapsed = run(seconds)
    return Profile(
        first_batch_seconds=first,
        seconds=elapsed,
        stats={key: value - before[key] for key, value in loader.stats.items()},
        actors=loader.num_actors,
    )


def advice(stage: str, data: AnyStore) -> str:
    reference = find_kind(data.kind).advice
    particular: str | None = load_part(reference)(stage, data) if reference else None
    if particular:
        return particular
    if stage == "read" and not storage.is_local(data.uri):
        return "Raise RAYDATA_CACHE_BYTES until this node's part of the store fits."
    return _GENERAL_ADVICE[stage]


def describe(profile: Profile, data: AnyStore) -> str:
    stats = profile.stats
    batches = profile.stats["batches"]
    lines = [
        f"{stats['samples'] / profile.seconds:,.1f} samples/s over {batches:,} batches; "
        f"the first took {profile.first_batch_seconds:.1f} s.",
        "Milliseconds for a batch, summed over actors:",
    ]
    for name, words in _WORDS.items():
        milliseconds = 1000 * stats[f"{name}_seconds"] / batches
        lines.append(f"  {words:<13}{milliseconds:10.3f}")
    stage = profile.bottleneck
    if stage is None:
        return "\n".join([*lines, "The bottleneck is the training step: the loader keeps up."])
    return "\n".join([*lines, f"The bottleneck is {_WORDS[stage]}. {advice(stage, data)}"])
