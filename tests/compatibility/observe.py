"""What a user can see of raydata, as JSON. This runs on a release and on today's code alike."""

import dataclasses
import hashlib
import itertools
import platform
import random
from collections import defaultdict
from collections.abc import Mapping

import av
import numpy as np
import torch

import raydata

#: Stores name their sources by absolute paths. This one is absolute, and leads to wherever the
#: files are unpacked.
HERE = "/proc/self/cwd"

#: Another FFmpeg, or another processor, may round pixels differently.
CODECS = [av.__version__, platform.machine()]

#: Each is resumed two steps into its second epoch, and followed into the next.
LOADERS = {
    "shuffled": {"global_batch_size": 4, "seed": 7},
    "in order": {"global_batch_size": 6, "shuffle": False},
    "one rank": {"global_batch_size": 6, "drop_last": False, "rank": 1, "world_size": 2},
}


def noise(sample, rng):
    return sample | {"features": sample["features"] + rng.random(1, dtype="float32")}


class NoisyDataset:
    """It draws from each of the global generators."""

    def __init__(self, length):
        self.targets = [index % 3 // 2 for index in range(length)]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        features = np.float32([index, random.random(), np.random.random(), torch.rand(()).item()])
        return {"features": features, "target": self.targets[index]}


def _dataset(folder):
    return raydata.from_dataset({"train": NoisyDataset(21), "val": NoisyDataset(5)}, name="noisy")


def _mix_of_datasets(folder):
    sources = {"long": _dataset(folder), "short": raydata.from_dataset(NoisyDataset(7))}
    return raydata.mix(sources, {"long": 0.7, "short": 0.3}, epoch_samples=18)


def _balanced_dataset(folder):
    return raydata.mix({"noisy": _dataset(folder)}, by_class=True)


def _mix_of_stores(folder):
    table = raydata.open(folder / "stores/table")
    return raydata.mix({"a": table, "b": table}, {"a": 1, "b": 0}, schedule={3: {"a": 1, "b": 2}})


#: What has loader states and no folder of its own. Each is made from the folder of the record.
IN_MEMORY = {
    "dataset": _dataset,
    "mix of datasets": _mix_of_datasets,
    "balanced dataset": _balanced_dataset,
    "mix of stores": _mix_of_stores,
}


def loaders_of(data):
    """The arguments of each loader that is recorded for a store, by name."""
    by_name = dict(LOADERS)
    for split in data.splits.keys() - {"train"}:
        by_name[split] = {"global_batch_size": 2, "split": split}
    if data.lead.kind in ("table", "dataset"):
        by_name["transformed"] = {"global_batch_size": 4, "transform": noise}
    return by_name


def take(loader, steps):
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)


def following_batches(loader):
    """A digest of each field over the next epoch's worth of batches, and one more."""
    digests = defaultdict(hashlib.sha256)
    for batch in take(loader, len(loader) + 1):
        for name, value in _fields(batch, "batch"):
            digests[name].update(value)
    return {name: digest.hexdigest()[:12] for name, digest in digests.items()}


def first_rows(data):
    """A digest of each column of the head, which has the user's own ids and labels."""
    columns = data.head(3).to_pydict()
    return {
        name: hashlib.sha256(repr(values).encode()).hexdigest()[:12]
        for name, values in columns.items()
    }


def _fields(value, name):
    if isinstance(value, torch.Tensor):
        yield name, f"{value.dtype}{list(value.shape)}".encode() + value.numpy().tobytes()
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _fields(getattr(value, field.name), f"{name}.{field.name}")
    elif hasattr(value, "to_dict"):
        yield from _fields(value.to_dict(), name)
    elif isinstance(value, Mapping):
        for key, member in value.items():
            yield from _fields(member, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _fields(member, f"{name}[]")
    elif value is not None:
        yield name, repr(value).encode()
