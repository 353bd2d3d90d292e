"""Which rank this process is."""

import contextlib
import sys

from raydata.core.errors import ConfigError


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What the caller gave, else Ray Train's context, else torch.distributed, else 0 of 1."""
    if rank is None or world_size is None:
        found_rank, found_size = _ambient()
        if rank is None and world_size not in (None, 1, found_size):
            raise ConfigError(f"world_size={world_size} needs a rank too; pass rank=.")
        world_size = found_size if world_size is None else world_size
        rank = rank if rank is not None else found_rank if world_size > 1 else 0
    if not 0 <= rank < world_size:
        raise ConfigError(
            f"rank={rank} is outside world_size={world_size}; ranks run from 0 to world_size - 1."
        )
    return rank, world_size


def _ambient() -> tuple[int, int]:
    # A library that was never imported cannot have set up a group.
    if train := sys.modules.get("ray.train"):
        with contextlib.suppress(RuntimeError, DeprecationWarning):  # not in a Train worker
            context = train.get_context()
            if context.get_world_size():
                return context.get_world_rank(), context.get_world_size()
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1
