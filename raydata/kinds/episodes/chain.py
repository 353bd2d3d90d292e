"""From a dataset's values to a batch's, and back: rename, rate, relative, normalise, pad.

The loader and the processor both run this code. It needs only NumPy, and it works on any leading
axes, element by element, so that a value does not depend on the batch that it is in.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

Form = Literal["numbers", "text", "camera"]
CameraFit = Literal["cover", "letterbox"]
#: Arrays by the dataset's own keys. Each ends in the shape of one step.
RawValues = Mapping[str, np.ndarray]


class Part(NamedTuple):
    """A key of the dataset, or some of its dimensions."""

    key: str
    #: Of one step of the whole key.
    shape: tuple[int, ...]
    dtype: str
    #: None takes the key as it is. Otherwise a scalar counts as a vector of one.
    dims: tuple[int, ...] | None = None

    @property
    def taken(self) -> tuple[int, ...]:
        return tuple(range(math.prod(self.shape))) if self.dims is None else self.dims

    def take(self, raw: RawValues) -> np.ndarray:
        values = np.asarray(raw[self.key])
        if self.dims is None:
            return values
        vectors = values if self.shape else values[..., None]
        index = _as_index(self.dims)
        return vectors[..., index] if isinstance(index, slice) else vectors.take(index, axis=-1)


@functools.lru_cache(maxsize=1024)
def _as_index(dims: tuple[int, ...]) -> slice | np.ndarray:
    """A slice where one will do, since it copies nothing."""
    stop = dims[0] + len(dims)
    return slice(dims[0], stop) if dims == tuple(range(dims[0], stop)) else np.array(dims)


def joined(parts: Sequence[Part], raw: RawValues) -> np.ndarray:
    pieces = [part.take(raw) for part in parts]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=-1)


def joined_shape(parts: Sequence[Part]) -> tuple[int, ...]:
    if parts[0].dims is None:
        return parts[0].shape
    return (sum(len(part.taken) for part in parts),)


class Reference(NamedTuple):
    """What a key is relative to."""

    #: Joined, they have a value for each of `dims`.
    parts: tuple[Part, ...]
    #: The relative dimensions of the key.
    dims: tuple[int, ...]


class Scaler(NamedTuple):
    """`(value - offset) / scale`, for arrays and for tensors."""

    offset: np.ndarray
    scale: np.ndarray
    #: Whether float32 would blur the values in their own units.
    needs_float64: bool = False

    def apply(self, values: Any) -> Any:
        if not hasattr(values, "new_tensor"):
            return self.in_float64(values).astype(np.float32)[()]
        values, offset, scale = self._operands(values)
        scaled = (values - offset) / scale
        return scaled.float() if self.needs_float64 else scaled

    def in_float64(self, values: np.ndarray) -> np.ndarray:
        """`apply` before the result is rounded. The values end in the shape of `scale`."""
        scaled = np.array(values, np.float64)
        scaled -= self.offset
        scaled /= self.scale
        return scaled

    def undo(self, values: Any) -> Any:
        values, offset, scale = self._operands(values)
        return values * scale + offset

    def _operands(self, values: Any) -> tuple[Any, Any, Any]:
        if not hasattr(values, "new_tensor"):
            return values, self.offset, self.scale
        if self.needs_float64:
            values = values.double()
        like = values if values.is_floating_point() and values.itemsize >= 4 else values.float()
        return values, like.new_tensor(self.offset), like.new_tensor(self.scale)


@dataclass(frozen=True, kw_only=True, eq=False)
class SampleField:
    """One entry of a sample, and the way to it from the dataset's keys."""

    #: Its name after `rename`.
    key: str
    form: Form
    parts: tuple[Part, ...]
    #: In a batch.
    dtype: str
    #: Of one step in a batch.
    shape: tuple[int, ...]
    #: Steps at the chain's rate, from the sample's own. None gives that step without an axis.
    offsets: np.ndarray | None = None
    #: The dataset's steps in one step at the chain's rate.
    stride: int = 1
    #: The dimensions that are changes from one step to the next.
    delta_dims: tuple[int, ...] = ()
    reference: Reference | None = None
    #: With a `reference` and `offsets`, it has a row for each offset.
    scaler: Scaler | None = None
    #: If it is padded, the number of dimensions that are real.
    width: int | None = None

    @property
    def is_camera(self) -> bool:
        return self.form == "camera"

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[0], self.shape[1]

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.shape if self.offsets is None else (len(self.offsets), *self.shape)

    @functools.cached_property
    def joined_shape(self) -> tuple[int, ...]:
        """Of one step after `rename`."""
        return joined_shape(self.parts)

    @property
    def statistics_shape(self) -> tuple[int, ...]:
        """A relative key has a row for each offset."""
        if self.reference is None or self.offsets is None:
            return self.joined_shape
        return (len(self.offsets), *self.joined_shape)

    def join(self, raw: RawValues) -> np.ndarray:
        """The step `rename`."""
        return joined(self.parts, raw)

    @property
    def pieces(self) -> dict[str, Part]:
        """What `split` gives: keys, or slices such as `KEY[2:4]` if dimensions would shift."""
        if self.parts[0].dims is None:
            return {self.parts[0].key: self.parts[0]}
        pieces = {}
        for key, part in {part.key: part for part in self.parts}.items():
            dims = sorted({dim for other in self.parts if other.key == key for dim in other.taken})
            starts = [dim for dim in dims if dim - 1 not in dims]
            stops = [dim + 1 for dim in dims if dim + 1 not in dims]
            for start, stop in zip(starts, stops, strict=True):
                name = key if starts == [0] else f"{key}[{start}:{stop}]"
                pieces[name] = part._replace(dims=tuple(range(start, stop)))
        return pieces

    def split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Undo `join`. Each of the `pieces` has its dimensions in the dataset's order."""
        if self.parts[0].dims is None:
            return {self.parts[0].key: values}
        taken = [(part.key, dim) for part in self.parts for dim in part.taken]
        places = {dimension: place for place, dimension in enumerate(taken)}
        raw = {}
        for name, piece in self.pieces.items():
            vectors = values.take([places[piece.key, dim] for dim in piece.taken], axis=-1)
            raw[name] = vectors if piece.shape else vectors[..., 0]
        return raw

    def at_rate(self, windows: np.ndarray, is_inside: np.ndarray) -> np.ndarray:
        """The step `rate` for a key with deltas: those are summed, and the others taken first.

        Args:
            windows: Joined values, with an axis of `stride` steps before those of one step.
            is_inside: For each of those steps, whether the episode has it.
        """
        vectors = windows.reshape(*is_inside.shape, -1)
        sums = np.zeros((*is_inside.shape[:-1], vectors.shape[-1]))
        for step in range(self.stride):
            sums += np.where(is_inside[..., step, None], vectors[..., step, :], 0)
        values = vectors[..., 0, :].copy()
        values[..., self.delta_dims] = sums[..., self.delta_dims]
        return values.reshape(*is_inside.shape[:-1], *self.joined_shape)

    def relative(self, values: np.ndarray, now: RawValues | None) -> np.ndarray:
        """The step `relative`. `now` has the reference's keys at the sample's own step."""
        return values if self.reference is None else values - self._origin(now)

    def _origin(self, now: RawValues | None) -> np.ndarray:
        assert self.reference is not None
        assert now is not None
        current = joined(self.reference.parts, now)
        leading = current.shape[:-1]
        origin = np.zeros((*leading, math.prod(self.joined_shape)), current.dtype)
        origin[..., _as_index(self.reference.dims)] = current
        time = () if self.offsets is None else (1,)
        return origin.reshape((*leading, *time, *self.joined_shape))

    def forward(self, values: np.ndarray, now: RawValues | None = None) -> np.ndarray:
        """Make joined values relative, normalise them and pad them."""
        values = self.relative(values, now)
        if self.scaler is not None:
            values = self.scaler.in_float64(values)
        leading = values.shape[: values.ndim - len(self.joined_shape)]
        if self.width is None:
            return values.astype(self.dtype, copy=False).reshape((*leading, *self.shape))
        padded = np.zeros((*leading, *self.shape), self.dtype)
        padded[..., : self.width] = values.reshape(*leading, self.width)
        return padded

    def inverse(self, output: np.ndarray, now: RawValues | None = None) -> np.ndarray:
        """Undo `forward`, in float64."""
        values = np.asarray(output, np.float64)
        leading = values.shape[: values.ndim - len(self.shape)]
        if self.width is not None:
            values = values[..., : self.width]
        values = values.reshape((*leading, *self.joined_shape))
        if self.scaler is not None:
            values = self.scaler.undo(values)
        return values if self.reference is None else values + self._origin(now)

    def to_json(self) -> dict[str, Any]:
        return {entry.name: _plain(getattr(self, entry.name)) for entry in dataclasses.fields(self)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "SampleField":
        reference = stored["reference"]
        if reference is not None:
            reference = Reference(_parts_from_json(reference["parts"]), tuple(reference["dims"]))
        scaler = stored["scaler"]
        if scaler is not None:
            offset = np.array(scaler["offset"], np.float64)
            scaler = Scaler(offset, np.array(scaler["scale"], np.float64), scaler["needs_float64"])
        return cls(
            key=stored["key"],
            form=stored["form"],
            parts=_parts_from_json(stored["parts"]),
            dtype=stored["dtype"],
            shape=tuple(stored["shape"]),
            offsets=None if stored["offsets"] is None else np.array(stored["offsets"], np.int64),
            stride=stored["stride"],
            delta_dims=tuple(stored["delta_dims"]),
            reference=reference,
            scaler=scaler,
            width=stored["width"],
        )


def _plain(value: Any) -> Any:
    """Named tuples as dicts, and other tuples and arrays as lists."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if hasattr(value, "_asdict"):
        return {name: _plain(member) for name, member in value._asdict().items()}
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def _parts_from_json(stored: Sequence[Mapping[str, Any]]) -> tuple[Part, ...]:
    return tuple(
        Part(
            key=part["key"],
            shape=tuple(part["shape"]),
            dtype=part["dtype"],
            dims=None if part["dims"] is None else tuple(part["dims"]),
        )
        for part in stored
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Chain:
    """All the fields of a sample."""

    #: By their names in a batch. If it `is_nested`, those under `obs`.
    fields: dict[str, SampleField]
    action: SampleField | None
    #: The name of the actions in a batch.
    action_name: str | None
    #: Whether samples follow a `shape_meta`. Otherwise `action` is among the `fields`.
    is_nested: bool
    #: The steps in a second that offsets count, if that is known.
    rate: float | None
    fit: CameraFit

    def masks(self) -> dict[str, np.ndarray]:
        """For each padded field `NAME_dim_mask`, which is true in its real dimensions."""
        fields = dict(self.fields)
        if self.action and self.action_name:
            fields[self.action_name] = self.action
        return {
            f"{name}_dim_mask": np.arange(field.shape[0]) < field.width
            for name, field in fields.items()
            if field.width is not None
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "fields": {name: field.to_json() for name, field in self.fields.items()},
            "action": self.action.to_json() if self.action and self.is_nested else None,
            "action_name": self.action_name,
            "is_nested": self.is_nested,
            "rate": self.rate,
            "fit": self.fit,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Chain":
        fields = {name: SampleField.from_json(field) for name, field in stored["fields"].items()}
        action = fields.get(stored["action_name"])
        if stored["is_nested"]:
            action = SampleField.from_json(stored["action"])
        return cls(
            fields=fields,
            action=action,
            action_name=stored["action_name"],
            is_nested=stored["is_nested"],
            rate=stored["rate"],
            fit=stored["fit"],
        )
