"""Samples into batches, and batches into torch."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raydata.core.errors import RunError


def stack(samples: Sequence[Any], keep: int | None = None, path: str = "sample") -> Any:
    """Stack samples leaf by leaf, and keep the first `keep`.

    Numbers become arrays, and anything else a list. Keys that hold the very same arrays in every
    sample share one result.
    """
    first = samples[0]
    if isinstance(first, Mapping):
        if any(not isinstance(s, Mapping) or s.keys() != first.keys() for s in samples):
            raise RunError(f"{path} differs in its keys. Make `transform` return the same ones.")
        stacked, seen = {}, dict[tuple[int, ...], Any]()
        for key in first:
            values = [sample[key] for sample in samples]
            identity = tuple(map(id, values))
            if identity not in seen or not isinstance(values[0], np.ndarray):
                seen[identity] = stack(values, keep, f"{path}[{key!r}]")
            stacked[key] = seen[identity]
        return stacked
    if isinstance(first, np.ndarray | np.number | np.bool_ | int | float):
        if len(shapes := {np.shape(sample) for sample in samples}) > 1:
            raise RunError(
                f"{path} has the shapes {sorted(shapes)} in one batch. "
                "Make `transform` return one shape."
            )
        return np.stack(samples)[:keep]
    return list(samples[:keep])


def map_leaves(function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """Apply `function` through dicts, tuples and dataclasses, once for each distinct leaf."""
    done: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if is_leaf(item):
            if id(item) not in done:
                done[id(item)] = function(item)
            return done[id(item)]
        if isinstance(item, dict):
            return {key: visit(member) for key, member in item.items()}
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(visit, item))
        if isinstance(item, tuple | list):
            return type(item)(map(visit, item))
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.replace(item, **visit(vars(item)))
        return item

    try:
        return visit(value)
    finally:
        done.clear()  # `visit` is in a cycle, which would hold the batch until a collection


def is_tensor(value: Any) -> bool:
    """True for tensors, and for PyG objects, which move like them."""
    return hasattr(value, "pin_memory")


def to_torch(value: Any) -> Any:
    import torch

    return map_leaves(torch.from_numpy, value, lambda item: isinstance(item, np.ndarray))


def to_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    return np.asarray(value)


def pin(batch: Any) -> Any:
    return map_leaves(lambda tensor: tensor.pin_memory(), batch, is_tensor)


def to_device(batch: Any, device: Any) -> Any:
    return map_leaves(lambda tensor: tensor.to(device, non_blocking=True), batch, is_tensor)
