"""What a function of `derive` is given, and what it may return."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence, Set
from copy import deepcopy
from typing import Any

import numpy as np

from raydata.core.loader import tensors
from raydata.core.store.array_columns import TypedArray

#: A function's value for one sample.
SampleValue = TypedArray | str | None
#: Before a key, it stands for whether batches have that key. Alone, for which keys they have.
PRESENCE = "\0"
_SEVERAL_RESULTS = (
    "Call `derive` once for each of several results, or join them, as with "
    "`torch.stack([mean, logvar], dim=1)`"
)


def _is_pixels(value: object) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    return bool(value.dtype == np.uint8 and value.ndim in (4, 5) and value.shape[-1] == 3)


def _first_samples(stacked: Any, count: int) -> Any:
    if isinstance(stacked, dict):
        return {key: _first_samples(member, count) for key, member in stacked.items()}
    return deepcopy(stacked[:count])


class FunctionBatch(MutableMapping[str, Any]):
    """A loader's batch that notes which keys are read, since a result depends on no others.

    Args:
        columns: the keys that were joined, kept or derived, and so are never a sample's own frames.
    """

    def __init__(self, arrays: dict[str, Any], size: int, columns: frozenset[str]) -> None:
        #: Its values before they become tensors. Reading these is not noted.
        self.arrays = arrays
        self.size = size
        self._columns = columns
        self._read: set[str] = set()
        self._values: dict[str, Any] = {}
        self._members: list[FunctionBatch] = []

    @property
    def keys_read(self) -> set[str]:
        """Those of `obs` by their own names. Frames are left out: they are the sample's content."""
        return self._read.union(*(member.keys_read for member in self._members))

    def pixels(self) -> list[np.ndarray]:
        """The frames of the video, or of each camera."""
        values = [value for key, value in self.arrays.items() if key not in self._columns]
        values += self.arrays.get("obs", {}).values()
        return list(filter(_is_pixels, values))

    def smaller(self) -> "FunctionBatch":
        """A copy of its first two samples, or of the first if it has only two."""
        size = min(self.size - 1, 2)
        return FunctionBatch(_first_samples(self.arrays, size), size, self._columns)

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            if key not in self.arrays:
                self._note_presence(key)
            value = self.arrays[key]
            if isinstance(value, dict):
                self._members.append(FunctionBatch(value, self.size, frozenset()))
                self._values[key] = self._members[-1]
            else:
                self._values[key] = tensors.to_torch(value)
                if key in self._columns or not _is_pixels(value):
                    self._read.add(key)
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._values[key] = self.arrays[key] = value

    def __delitem__(self, key: str) -> None:
        self._note_presence(key)
        del self.arrays[key]
        self._values.pop(key, None)

    def __contains__(self, key: object) -> bool:
        self._note_presence(key)
        return key in self.arrays

    def __iter__(self) -> Iterator[str]:
        self._note_presence()
        return iter(self.arrays)

    def __len__(self) -> int:
        self._note_presence()
        return len(self.arrays)

    def _note_presence(self, key: object = "") -> None:
        self._read.add(f"{PRESENCE}{key}")

    def copy(self) -> "FunctionBatch":
        """What is read from the copy counts too."""
        twin = FunctionBatch(dict(self.arrays), self.size, self._columns)
        twin._values = dict(self._values)
        self._members.append(twin)
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return deepcopy(dict(self), memo)

    def __or__(self, other: Mapping[str, Any]) -> "FunctionBatch":
        twin = self.copy()
        twin.update(other)
        return twin

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __repr__(self) -> str:
        return f"<a batch of {self.size} samples, with {', '.join(self.arrays)}>"


def sample_values(result: Any, size: int) -> list[SampleValue]:
    """A copy of a function's result, sample by sample. A `TypeError` says what is wrong with it."""
    if isinstance(result, tuple | Mapping) or hasattr(result, "columns"):
        raise TypeError(
            f"it returned a {type(result).__name__}, and a column has one value for each sample. "
            f"{_SEVERAL_RESULTS}. If these are the samples' values, make it a list"
        )
    is_sequence = hasattr(result, "__len__") and getattr(result, "ndim", 1) > 0
    batch = f"a batch of {size:,}"
    if size == 1:
        batch += ", whose axis a bare `.squeeze()` drops"
    if isinstance(result, Set | str | bytes) or not is_sequence:
        raise TypeError(f"it returned {result!r:.60} for {batch}")
    if len(result) != size:
        raise TypeError(
            f"it returned {len(result):,} values for {batch}. The samples must be the "
            f"first axis, in a batch of any size. {_SEVERAL_RESULTS}"
        )
    if hasattr(result, "to_pylist"):
        result = result.to_pylist()
    if tensors.is_tensor(result):  # one transfer from its device
        values, dtype = TypedArray.of(result)
        return [TypedArray(np.array(value), dtype) for value in values]
    if {type(value) for value in result} == {int, float}:
        result = list(map(float, result))
    return list(map(_sample_value, result))


def _sample_value(value: Any) -> SampleValue:
    if value is None or isinstance(value, str):
        return value
    try:
        values, dtype = TypedArray.of(value)
    except TypeError as error:
        raise TypeError(f"it returned {value!r:.60} for a sample, and {error}") from error
    return TypedArray(values.copy(), dtype)


def row_arrays(values: Sequence[SampleValue]) -> TypedArray | None:
    """The values of one video's clips or one episode's steps, stacked. None if any is missing."""
    if any(value is None for value in values):
        return None
    texts = [value for value in values if isinstance(value, str)]
    if len(texts) == len(values):
        return TypedArray.of_texts(texts)
    arrays = [value for value in values if isinstance(value, TypedArray)]
    forms = {f"{array.dtype} {list(array.values.shape)}" for array in arrays}
    if texts or len(forms) > 1:
        listed = " and ".join(sorted(forms | {"text"} if texts else forms)[:2])
        raise TypeError(f"it returned {listed} within one video or episode")
    return TypedArray(np.stack([array.values for array in arrays]), arrays[0].dtype)
