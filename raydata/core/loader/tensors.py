"""Samples into batches, and batches into torch."""

import copy
import dataclasses
import functools
import inspect
import math
import weakref
from collections import UserDict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from raydata.core.errors import ConfigError, RunError

_PLAIN = (np.ndarray, np.generic, str, int, float)


class _Lease(NamedTuple):
    memory: np.ndarray
    #: Every view of the memory, and so every tensor, keeps this array alive.
    array: "weakref.ref[np.ndarray]"


class Recycler:
    """Makes large arrays in the memory of earlier ones that nothing refers to any more.

    The allocator hands such memory back to the system, and new pages cost more than filling them.
    """

    _LEAST_BYTES = 1 << 17
    _MOST_BYTES = 1 << 25
    #: Long copies are quicker into memory that starts on a line of the CPU's cache.
    _LINE_BYTES = 64

    def __init__(self) -> None:
        self._leases = deque[_Lease](maxlen=64)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not self._LEAST_BYTES <= size <= self._MOST_BYTES:
            return np.empty(shape, dtype)
        memory = self._take(size)
        array = np.frombuffer(memory.data[:size], dtype)
        self._leases.append(_Lease(memory, weakref.ref(array)))
        return array.reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        free = [at for at, lease in enumerate(self._leases) if lease.array() is None]
        for at in reversed(free):
            memory = self._leases[at].memory
            if size <= len(memory) <= 2 * size:
                del self._leases[at]
                return memory
        if free:
            del self._leases[free[0]]
        memory = np.empty(size + size // 8, np.uint8)
        return memory[-memory.ctypes.data % self._LINE_BYTES :]


def stack(samples: Sequence[Any], keep: int | None = None, path: str = "sample") -> Any:
    """Stack samples leaf by leaf, and keep the first `keep`.

    Numbers become arrays, and anything else a list. Keys that hold the very same arrays in every
    sample share one result.
    """
    first = samples[0]
    if isinstance(first, Mapping):
        require_same_keys(samples, path)
        stacked = {}
        seen = dict[tuple[int, ...], Any]()
        for key in first:
            values = [sample[key] for sample in samples]
            identity = tuple(map(id, values))
            if identity not in seen or not isinstance(values[0], np.ndarray):
                seen[identity] = stack(values, keep, f"{path}[{key!r}]")
            stacked[key] = seen[identity]
        return stacked
    if isinstance(first, np.ndarray | np.number | np.bool_ | int | float):
        _require_one_shape({np.shape(sample) for sample in samples}, path)
        return np.stack(samples)[:keep]
    if is_tensor(first):  # such as bfloat16, which NumPy lacks
        import torch

        _require_one_shape({tuple(sample.shape) for sample in samples}, path)
        return torch.stack(list(samples))[:keep]
    return list(samples[:keep])


def join(parts: Sequence[Any], path: str) -> Any:
    """What `stack` made of some runs of samples, as if it had stacked them all. It is a copy."""
    if any(isinstance(part, Mapping) for part in parts):
        require_same_keys(parts, path)
        return {key: join([part[key] for part in parts], f"{path}[{key!r}]") for key in parts[0]}
    if all(isinstance(part, np.ndarray) for part in parts):
        _require_one_shape({part.shape[1:] for part in parts}, path)
        return np.concatenate(parts)
    if all(map(is_tensor, parts)):
        import torch

        _require_one_shape({tuple(part.shape[1:]) for part in parts}, path)
        return torch.cat(list(parts))
    return [value for part in parts for value in part]


def require_same_keys(samples: Sequence[Any], path: str) -> None:
    first = samples[0]
    if any(not isinstance(sample, Mapping) or sample.keys() != first.keys() for sample in samples):
        raise RunError(f"{path} differs in its keys. Make `transform` return the same ones.")


def _require_one_shape(shapes: set[tuple[int, ...]], path: str) -> None:
    if len(shapes) > 1:
        raise RunError(
            f"{path} has the shapes {sorted(shapes)} in one batch. "
            "Make `transform` return one shape."
        )


def map_members(function: Callable[[Any], Any], value: Any) -> Any:
    """A mapping, sequence or dataclass with `function` applied to its members, else `value`."""
    if type(value) is dict:
        return {key: function(member) for key, member in value.items()}
    if isinstance(value, Mapping):
        return _mapping_like(value, {key: function(member) for key, member in value.items()})
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(function, value))
    if isinstance(value, tuple | list):
        return type(value)(map(function, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(result, field.name, function(getattr(value, field.name)))
        return result
    return value


def _mapping_like(original: Mapping[Any, Any], members: dict[Any, Any]) -> Any:
    try:
        if isinstance(original, dict | UserDict):  # a copy of these shares no storage
            result = copy.copy(original)
            for key, member in members.items():
                result[key] = member
            return result
        return type(original)(members)  # type: ignore[call-arg]
    except TypeError:
        return members


def map_leaves(function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """Apply `function` through mappings, sequences and dataclasses, once for each distinct leaf."""
    done: dict[int, tuple[Any, Any]] = {}  # holds the leaf too, so that its id is not reused

    def visit(item: Any) -> Any:
        if is_leaf(item):
            if id(item) not in done:
                done[id(item)] = item, function(item)
            return done[id(item)][1]
        return item if isinstance(item, _PLAIN) else map_members(visit, item)

    try:
        return visit(value)
    finally:
        done.clear()  # `visit` is in a cycle, which would hold the batch until a collection


def is_tensor(value: object) -> bool:
    """Without importing torch."""
    return hasattr(value, "__torch_function__") and hasattr(value, "numpy")


def without_torch(value: Any) -> Any:
    """Tensors as arrays, which leave an actor quickly and without the rest of their storage."""
    return map_leaves(_as_array, value, is_tensor)


def _as_array(tensor: Any) -> Any:
    try:
        return tensor.numpy(force=True)
    except TypeError:  # such as bfloat16, which NumPy lacks
        return tensor.detach().clone()


def to_torch(value: Any) -> Any:
    """Turn the NumPy arrays in a nested value into tensors that share their memory."""
    import torch

    return map_leaves(torch.from_numpy, value, lambda item: isinstance(item, np.ndarray))


def to_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    return np.asarray(value)


def pinning_gpu(device: Any) -> int | None:
    """The GPU for which this thread pins batches that go to `device`, if there is any."""
    import torch

    if not torch.cuda.is_available():
        return None
    if device is not None and device.type == "cuda":
        return int(device.index)
    return torch.cuda.current_device()


def pin(batch: Any) -> Any:
    return map_leaves(lambda item: item.pin_memory(), batch, _has_method("pin_memory"))


def check_device_name(device: Any) -> None:
    """Without touching the device, which may exist only in the process that will iterate."""
    import torch

    if not isinstance(device, int):
        try:
            torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"device={device!r} is no device ({error}); try 'cpu'.") from error


def usable_device(device: Any) -> Any:
    """With its index: "cuda" is the GPU that this thread has chosen by now."""
    import torch

    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(f"device={device!r} cannot be used ({error}); try 'cpu'.") from error


def to_device(batch: Any, device: Any) -> Any:
    """Move everything that has a `to` method.

    A CUDA stream puts later work after the copy. Nothing does so on the CPU, so any other copy is
    waited for.
    """
    overlap = str(device).startswith("cuda")

    def move(item: Any) -> Any:
        if overlap and _is_pinned_array(item):
            moved = _copy_beside_step(item, device)
        elif overlap and (
            is_tensor(item) or "non_blocking" in inspect.signature(item.to).parameters
        ):
            moved = item.to(device, non_blocking=True)
        else:
            moved = item.to(device)
        return item if moved is None else moved

    return map_leaves(move, batch, _has_method("to"))


def _is_pinned_array(item: Any) -> bool:
    import torch

    return type(item) is torch.Tensor and item.layout == torch.strided and item.is_pinned()


def _copy_beside_step(tensor: Any, device: Any) -> Any:
    """On a stream of its own, so that the copy does not wait for the last step's queued work."""
    import torch

    copying = _copy_stream(device)
    with torch.cuda.stream(copying):
        moved = tensor.to(device, non_blocking=True)
    computing = torch.cuda.current_stream(device)
    computing.wait_stream(copying)
    moved.record_stream(computing)  # or a later copy could reuse its memory while a step reads it
    return moved


@functools.cache
def _copy_stream(device: Any) -> Any:
    import torch

    return torch.cuda.Stream(device)


def _has_method(name: str) -> Callable[[Any], bool]:
    return lambda item: callable(getattr(type(item), name, None))
