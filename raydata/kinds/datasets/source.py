"""A dataset's items as samples."""

import functools
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from raydata.core.errors import BadSample, ConfigError, RunError
from raydata.core.loader import generators, tensors
from raydata.core.loader.rows import LeftOut, as_row
from raydata.core.order.positions import BatchSlice, EpochSpec, Shuffle, Stream, positions_of
from raydata.core.source import LoadStats, SampleSource, load_or_replace
from raydata.records.budget import check_loader


class MapDataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class DatasetSource(SampleSource):
    block_samples = None  # the size of an item is unknown, but a batch of them fits in memory
    sample_type = object
    calls_user_code = True

    def __init__(
        self,
        dataset: MapDataset,
        spec: EpochSpec,
        name: str,
        skip_errors: tuple[type[Exception], ...],
        max_bad_fraction: float,
    ) -> None:
        super().__init__(spec, len(dataset))
        self._dataset = dataset
        self._name = name
        self._skip_errors = skip_errors
        self._max_bad_fraction = max_bad_fraction
        self._order = Shuffle(self.total, spec)

    def samples(self, slots: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Any]]:
        positions = positions_of([slots], self.spec.global_batch_size)
        indices = self.indices_at(slots.epoch, positions).tolist()
        for position, index in zip(positions.tolist(), indices, strict=True):
            start = time.perf_counter()
            item = self._load(index, slots.epoch, position, stats, replace=self.spec.shuffle)
            stats.seconds["decode"] += time.perf_counter() - start
            if item is not None:
                yield position, item

    def shuffled_indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self._order.indices(epoch, positions)

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        """An item is known by its index."""
        return indices

    def sample_classes(self) -> tuple[np.ndarray, Sequence[Any]]:
        """By torchvision's convention, without loading any item."""
        targets = getattr(self._dataset, "targets", None)
        if targets is None or np.shape(targets) != (self.total,):
            raise ConfigError(
                f"`by_class` needs {self._name!r} to have `targets`, with one class for each item."
            )
        distinct, places = np.unique(np.asarray(targets), return_inverse=True)
        if distinct.dtype.kind == "i":  # a negative target means that there is none
            places = np.where(distinct[places] < 0, -1, places)
        names = dict(enumerate(getattr(self._dataset, "classes", ())))
        return places, [names.get(target, target) for target in distinct.tolist()]

    def blank(self) -> Any:
        return self._load(0, 0, 0, LoadStats(), replace=True)

    def _load(self, index: int, epoch: int, position: int, stats: LoadStats, replace: bool) -> Any:
        key = (self.spec.seed, Stream.SAMPLE, self.spec.random_epoch(epoch), position)
        return load_or_replace(
            self,
            stats,
            load=lambda index, _: generators.call_seeded(key, self._item, index),
            describe=self._describe,
            index=index,
            epoch=epoch,
            position=position,
            replace=replace,
            remedy="Check the dataset, and that `skip_errors` hides no bug.",
        )

    def _describe(self, index: int) -> str:
        return f"{self._name}[{index}]"

    def _item(self, index: int) -> Any:
        try:
            item = self._dataset[index]
        except BadSample:
            raise
        except self._skip_errors as error:
            raise BadSample(f"{type(error).__name__}: {error}") from error
        except Exception as error:
            raise RunError(
                f"{self._describe(index)} failed. If this means a bad item and not a bug, pass "
                f"skip_errors={type(error).__name__} to from_dataset.\n"
                f"{traceback.format_exc(limit=-4)}"
            ) from error
        if item is None:
            raise RunError(
                f"{self._describe(index)} is None. For a bad item, raise an error that "
                "`skip_errors` names."
            )
        return item

    def finish(self, samples: list[Any], keep: int, slots: BatchSlice) -> Any:
        # The documentation of `default_collate` gives these two as the way to extend it.
        from torch.utils.data._utils.collate import collate, default_collate_fn_map

        by_type: dict[Any, Any] = {
            kind: functools.partial(_first_of, function, keep)
            for kind, function in (default_collate_fn_map | {np.ndarray: _stack}).items()
        }
        try:
            return collate(samples, collate_fn_map=by_type)
        except (TypeError, ValueError, KeyError, RuntimeError) as error:
            raise RunError(
                f"The items of step {slots.step} of {self._name!r} cannot be batched "
                f"({type(error).__name__}: {error}). Make the dataset or `transform` give each the "
                "same keys and shapes, of tensors, arrays, numbers or text."
            ) from error

    def check_budget(self, bad_sources: int, last: dict[str, Any]) -> None:
        check_loader(bad_sources, self.total, "items", self._max_bad_fraction, last)

    def rows(self, step: int, left_out: LeftOut) -> list[dict[str, Any]]:
        """The items of a step as rows."""
        stats = LoadStats()
        with generators.preserved():
            slots = BatchSlice(epoch=0, step=step, start=0, stop=self.count(0, step))
            samples = list(self.samples(slots, stats))
        left_out.add(self, stats)
        return [as_row(tensors.without_torch(item)) for _, item in samples]


def _stack(arrays: Sequence[np.ndarray], **_: object) -> Any:
    """Unlike torch's own, this takes the read-only arrays that come from actors."""
    shapes = {array.shape for array in arrays}
    if len(shapes) > 1:
        raise ValueError(f"one value has the shapes {sorted(shapes)}")
    return tensors.to_torch(np.ascontiguousarray(np.stack(arrays)))


def _first_of(collate: Callable[..., Any], keep: int, values: Sequence[Any], **options: Any) -> Any:
    batch = collate(values, **options)
    return batch if keep == len(values) else batch[:keep]
