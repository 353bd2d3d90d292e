"""Datasets that live in the user's program, in the place of a store."""

import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict, cast

import numpy as np

from raydata.core.cluster.nodes import cluster_cpus
from raydata.core.config.base import Config, Ratio, RawConfig
from raydata.core.errors import ConfigError, suggest
from raydata.core.loader.rows import LeftOut, first_samples
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLIT_NAMES, SPLITS, EpochSpec
from raydata.core.store.base import CLASSES, Built, Store
from raydata.core.store.versions import Manifest
from raydata.kinds.datasets.source import DatasetSource, MapDataset
from raydata.records.budget import MAX_BAD_FRACTION

if TYPE_CHECKING:
    import pyarrow as pa
    import ray.data

    from raydata.core.store.ingestion import Ingestion


class DatasetConfig(Config):
    kind: Literal["dataset"] = "dataset"
    name: str
    max_bad_fraction: Ratio


class DatasetContent(TypedDict):
    """Held in memory, and never written."""

    datasets: dict[str, MapDataset]
    skip_errors: tuple[type[Exception], ...]


def from_dataset(
    dataset: Any,
    name: str | None = None,
    *,
    skip_errors: type[Exception] | tuple[type[Exception], ...] = (),
    max_bad_fraction: float = MAX_BAD_FRACTION,
) -> "DatasetStore":
    """Return a map-style dataset as a store for a `Loader`. Nothing is read or written.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, which becomes the `train` split, or a
            dict of such datasets under `train`, `val` and `test`. Items are batched as by torch's
            `default_collate`.
        name: A loader's state knows the data by this name and by its length, so change the name
            when the items change. The default is the name of the dataset's class.
        skip_errors: The exceptions of `__getitem__` that mean a bad item, which is then replaced or
            left out. Any other exception stops the run.
        max_bad_fraction: The share of a split's items that may fail before the run stops.
    """
    datasets = _by_split(dataset)
    for (split, items), (other_split, other_items) in itertools.combinations(datasets.items(), 2):
        _require_apart(items, other_items, f"{split} and {other_split}")
        _require_same_classes(items, other_items, f"{split} and {other_split}")
    if name is None:
        name = "+".join(sorted({type(items).__name__ for items in datasets.values()}))
    options = {"name": name, "max_bad_fraction": max_bad_fraction}
    config = RawConfig(options, "from_dataset").build(DatasetConfig)
    errors = tuple(skip_errors) if isinstance(skip_errors, tuple | list) else (skip_errors,)
    if not all(isinstance(error, type) and issubclass(error, Exception) for error in errors):
        raise ConfigError(f"skip_errors={skip_errors!r} must be exception types, such as OSError.")
    splits = {split: len(items) for split, items in datasets.items() if len(items)}
    if not splits:
        raise ConfigError(f"The dataset {name!r} has no items. Check what it was made from.")
    manifest = {
        "format_version": DatasetStore.format_version,
        "kind": config.kind,
        "config": options,
        "splits": splits,
        "content_id": digest(config.kind, name, splits),
        "content": DatasetContent(datasets=datasets, skip_errors=errors),
    }
    return DatasetStore(f"dataset:{name}", cast(Manifest, manifest), config)


def _by_split(by_key: Any) -> dict[str, MapDataset]:
    if not (isinstance(by_key, Mapping) and all(isinstance(key, str) for key in by_key)):
        by_key = {"train": by_key}
    datasets = {}
    for key, dataset in by_key.items():
        split = SPLIT_NAMES.get(key)
        if split is None:
            raise ConfigError(f"from_dataset got the split {key!r}; {suggest(key, SPLITS)}")
        if split in datasets:
            raise ConfigError(f"from_dataset got the {split} split twice, once as {key!r}.")
        if not _is_map_style(dataset):
            raise ConfigError(
                f"from_dataset needs an object with `__len__` and `__getitem__`, not "
                f"{dataset!r:.80}. For files, use raydata.ingest."
            )
        datasets[split] = dataset
    return datasets


def _require_apart(items: MapDataset, other_items: MapDataset, splits: str) -> None:
    """As far as can be told without loading any item."""
    base, indices = _unwrapped(items)
    other_base, other_indices = _unwrapped(other_items)
    if base is other_base:
        shared = (f"item {index}" for index in np.intersect1d(indices, other_indices)[:1])
    else:
        other_files = set(_files_of(other_base, other_indices))
        shared = (file for file in _files_of(base, indices) if file in other_files)
    if item := next(shared, None):
        raise ConfigError(
            f"from_dataset got {item} in both {splits}. Give each split items of its own; to score "
            "the training items, read `train` with shuffle=False."
        )


def _unwrapped(dataset: MapDataset) -> tuple[MapDataset, np.ndarray | range]:
    """The dataset beneath any of torch's `Subset`s, and the places of these items in it."""
    torch_data = sys.modules.get("torch.utils.data")
    indices = None
    while torch_data and isinstance(dataset, torch_data.Subset):
        chosen = np.asarray(dataset.indices, np.int64)
        indices = chosen if indices is None else chosen[indices]
        dataset = dataset.dataset
    return dataset, range(len(dataset)) if indices is None else indices


def _files_of(dataset: MapDataset, indices: np.ndarray | range) -> Iterator[str]:
    """By the convention of torchvision's folders."""
    folders = sys.modules.get("torchvision.datasets.folder")
    if folders and isinstance(dataset, folders.DatasetFolder):
        yield from (os.path.abspath(dataset.samples[index][0]) for index in indices)


def _require_same_classes(items: MapDataset, other_items: MapDataset, splits: str) -> None:
    pairs = zip(_classes_of(items), _classes_of(other_items), strict=False)
    for number, (name, other_name) in enumerate(pairs):
        if name != other_name:
            raise ConfigError(
                f"In the `classes` of {splits}, {number} is {name!r} and {other_name!r}. Give both "
                "the same classes; ImageFolder needs a folder for each, with allow_empty=True."
            )


def _classes_of(dataset: MapDataset) -> list[str]:
    classes = getattr(dataset, "classes", None)
    return list(map(str, classes)) if isinstance(classes, list | tuple) else []


def _is_map_style(dataset: object) -> bool:
    torch_data = sys.modules.get("torch.utils.data")
    if isinstance(dataset, str) or (torch_data and isinstance(dataset, torch_data.IterableDataset)):
        return False
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


class DatasetStore(Store[DatasetConfig, DatasetContent]):
    config_type = DatasetConfig

    def __repr__(self) -> str:
        return f"<raydata dataset {self.config.name!r}: {self.splits}>"

    @classmethod
    def build(cls, config: DatasetConfig, run: "Ingestion") -> Built[DatasetContent]:
        raise ConfigError("A dataset is not ingested; use raydata.from_dataset(dataset).")

    def require_split(self, split: str) -> None:
        if split in SPLITS and split not in self.splits:
            raise ConfigError(
                f"The dataset {self.config.name!r} has no {split} split. Give it one with "
                f"from_dataset({{{split!r}: dataset}})."
            )
        super().require_split(split)

    def source(self, spec: EpochSpec) -> DatasetSource:
        if problem := next(self.problems(), None):
            raise ConfigError(problem)
        return DatasetSource(
            self.content["datasets"][spec.split],
            spec,
            name=self.config.name,
            skip_errors=self.content["skip_errors"],
            max_bad_fraction=self.config.max_bad_fraction,
        )

    def conventions(self) -> dict[str, Any]:
        classes = max(map(_classes_of, self.content["datasets"].values()), key=len)
        return {CLASSES: classes} if classes else {}

    def problems(self) -> Iterator[str]:
        for split, count in self.splits.items():
            now = len(self.content["datasets"][split])
            if now != count:
                yield (
                    f"The {split} split of {self.config.name!r} had {count:,} items and now has "
                    f"{now:,}. Call from_dataset again."
                )

    @property
    def report(self) -> dict[str, Any]:
        raise ConfigError("A dataset is not ingested, so it has no report; see `loader.stats`.")

    def _head(self, split: str, count: int) -> "pa.Table":
        return first_samples(self, split, count)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        """One row for each item, as an unshuffled loader gives them."""
        import ray.data

        spec = EpochSpec(split=split, seed=0, global_batch_size=1, shuffle=False, drop_last=False)
        source = self.source(spec)
        blocks = min(source.total, max(cluster_cpus(), min(source.total // 256, 2048)))
        indices = ray.data.range(source.total, override_num_blocks=blocks)
        left_out = LeftOut()
        return indices.flat_map(lambda row: source.rows(int(row["id"]), left_out))
