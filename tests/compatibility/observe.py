"""What a user can see of raydata, as JSON. This runs on a release and on today's code alike."""

import dataclasses
import hashlib
import inspect
import itertools
import platform
import random
import typing
from collections import defaultdict
from collections.abc import Mapping

import av
import numpy as np
import pydantic
import torch
import typer

import raydata
from raydata.cli import app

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
    found = dict(LOADERS)
    for split in data.splits.keys() - {"train"}:
        found[split] = {"global_batch_size": 2, "split": split}
    if data.lead.kind in ("table", "dataset"):
        found["transformed"] = {"global_batch_size": 4, "transform": noise}
    return found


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


def surface(instances):
    """Facts that a program may rely on. A later release may add to them, and keeps them all."""
    facts = set()
    for name in raydata.__all__:
        value = getattr(raydata, name)
        facts.add(f"raydata.{name}")
        if not isinstance(value, type):
            facts.update(_call(name, value))
        elif issubclass(value, pydantic.BaseModel):
            facts.update(_keys(name, value))
        elif issubclass(value, Exception):
            facts.update(f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
            facts.add(f"{name} exits with {value.exit_status}")
        else:
            facts.update(_call(name, value))
            facts.update(_members(name, value))
    for name, instance in instances.items():
        facts.update(f"{name}.{key}" for key in dir(instance) if _is_public(key))
        facts.update(_members(name, type(instance)))
    facts.update(_flags())
    return facts


#: What only raydata itself calls on a store.
_INTERNAL = {"arrays", "build", "can_serve", "default_out", "graph", "source", "subgraphs"}


def _is_public(name):
    return not name.startswith("_") and name not in _INTERNAL


def _members(name, cls):
    for base in cls.__mro__:
        if base.__module__.startswith("raydata"):
            for key in filter(_is_public, vars(base)):
                yield f"{name}.{key}"
                if inspect.isfunction(member := getattr(cls, key)):
                    yield from _call(f"{name}.{key}", member)


def _call(name, function):
    required = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        yield f"{name} takes {parameter.name}"
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} in place {place}"
        if parameter.default is not parameter.empty:
            yield f"{name} takes {parameter.name}={parameter.default!r}"
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            required.append(parameter.name)
    yield f"{name} requires {', '.join(required) or 'nothing'}"


def _keys(name, config):
    for synonym, key in config.synonyms.items():
        yield f"{name}.{synonym} means {key}"
    for key, field in config.model_fields.items():
        yield f"{name}.{key}"
        if not field.is_required():
            default = field.get_default(call_default_factory=True)
            if not isinstance(default, pydantic.BaseModel):
                yield f"{name}.{key} is {default!r} by default"
        yield from _values(f"{name}.{key}", field.annotation)


def _values(name, annotation):
    if typing.get_origin(annotation) is typing.Literal:
        yield from (f"{name} may be {choice!r}" for choice in typing.get_args(annotation))
    elif isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        yield from _keys(name, annotation)
    else:
        for member in typing.get_args(annotation):
            yield from _values(name, member)


def _flags():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        for place, argument in enumerate(arguments):
            yield f"raydata {name} takes {argument.name} in place {place}"
        for option in command.params:
            if option not in arguments:
                for flag in option.opts:
                    yield f"raydata {name} {flag} is {option.default!r} by default"
        required = [one.name for one in command.params if one.required]
        yield f"raydata {name} requires {', '.join(required) or 'nothing'}"


def instances(stores):
    """Objects whose attributes are public, from a store of each kind."""
    found = {f"{data.kind} store": data for data in stores}
    found["Loader"] = raydata.Loader(found["table store"], 4, num_actors=0)
    return found
