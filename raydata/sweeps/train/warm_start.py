"""Starting a trial from a registered model, whose weights follow the ids that they were learnt for.

A model does not say which of its weights go with ids, classes or features. That is told from the
sizes of their axes, then and now, and from the layers that own them.
"""

import itertools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.errors import RunError
from raydata.core.io import storage
from raydata.core.store.base import AnyStore
from raydata.core.store.shards import decode_arrays, encode_arrays
from raydata.records.value_checks import listed
from raydata.sweeps.train.trials import decode_checkpoint
from raydata.tasks.objective import Renumbering

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True, repr=False)
class WarmStart:
    """The weights of a registered version, which a trial starts from."""

    fingerprint_name = "raydata.sweeps.train.warm_start.WarmStart"

    #: `NAME@VERSION`, since an alias may move.
    version: str
    #: The sweep keeps a copy of its weights under this name, as workers do not see the registry.
    checksum: str
    #: Whether numbers were added, and none has changed its meaning.
    ids_last: bool

    def __repr__(self) -> str:
        return self.version

    def _weights_file(self, out: str) -> str:
        return storage.join(out, "warm_starts", f"{self.checksum}.pt")

    def _numbers_file(self, out: str, data: AnyStore) -> str:
        name = f"{self.checksum}-{data.manifest['content_id']}.arrow"
        return storage.join(out, "warm_starts", name)

    def prepare(
        self, out: str, weights: bytes, data: AnyStore, renumberings: Sequence[Renumbering]
    ) -> None:
        """Write what `load_into` needs for a model of `data`."""
        if storage.stat(self._weights_file(out)) is None:
            storage.write_bytes(self._weights_file(out), weights)
        headers = [[entry.name, entry.role, entry.earlier_count] for entry in renumberings]
        arrays = {f"places_{at}": entry.places for at, entry in enumerate(renumberings)}
        arrays["headers"] = np.frombuffer(json.dumps(headers).encode(), np.uint8)
        storage.write_bytes(self._numbers_file(out, data), encode_arrays(**arrays))

    def _renumberings(self, out: str, data: AnyStore) -> list[Renumbering]:
        arrays = decode_arrays(pa.py_buffer(storage.read_bytes(self._numbers_file(out, data))))
        headers = json.loads(arrays["headers"].tobytes())
        return [
            Renumbering(name=name, role=role, places=arrays[f"places_{at}"], earlier_count=count)
            for at, (name, role, count) in enumerate(headers)
        ]

    def load_into(self, model: "nn.Module", out: str, data: AnyStore, name: str) -> list[str]:
        """Returns warnings about the weights that do not fit. `name` is the new model's."""
        saved = storage.read_bytes(self._weights_file(out))
        theirs = decode_checkpoint(self.version, saved)["model"]
        ours = model.state_dict()
        mover = WeightMover(model, self._renumberings(out, data), self.ids_last)
        moved = {key: mover.move(key, theirs[key], ours[key]) for key in ours if key in theirs}
        fitting = {key: weight for key, weight in moved.items() if weight is not None}
        if not fitting:
            problem = f"no weight of {self} has the name and the shape of one of this model's"
            if self.version.partition("@")[0] == name:  # another family won an earlier sweep
                return [f"{type(model).__name__} starts cold, as {problem}"]
            raise RunError(f"{problem}. Use its class and its sizes, or remove `warm_start`")
        lost = listed([entry.name for entry in mover.not_followed()])
        doubtful = mover.doubtful() & fitting.keys()
        safe = {key: weight for key, weight in fitting.items() if key not in doubtful}
        model.load_state_dict(safe, strict=False)
        told = {
            "start fresh, as it has none of that name and shape": ours.keys() - fitting.keys(),
            "start fresh for the ids, classes or features that are new": mover.extended - doubtful,
            f"start fresh, as they may go with {lost}, which have other numbers now": doubtful,
            "are left out, as the model has none of that name": theirs.keys() - ours.keys(),
        }
        return [
            f"warm start from {self}: these weights {what}: {listed(sorted(names))}"
            for what, names in told.items()
            if names
        ]


class _UnexplainedAxis(NamedTuple):
    """An axis that was copied as it is, since no numbering has its size."""

    key: str
    owner: "nn.Module | None"
    axis: int
    size: int


class WeightMover:
    """Lays an earlier model's weights out for today's numbers. Ask in the order of the weights."""

    def __init__(
        self, model: "nn.Module", renumberings: Sequence[Renumbering], ids_last: bool
    ) -> None:
        from torch import nn

        self._renumberings = renumberings
        self._ids_last = ids_last
        self._modules = dict(model.named_modules(remove_duplicate=False))
        layers = [
            layer
            for layer in model.modules()
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
            and not nn.parameter.is_lazy(layer.weight)
        ]
        self._first_layer = layers[0] if layers else None
        self._last_layer = layers[-1] if layers else None
        #: What layers take in. An output of such a size may be a hidden one, by coincidence.
        self._widths = {layer.weight.shape[1] for layer in layers}
        before = itertools.takewhile(lambda layer: layer is not self._first_layer, model.modules())
        self._input_norms = [
            layer for layer in before if isinstance(layer, nn.BatchNorm1d | nn.LayerNorm)
        ]
        self._uses = Counter[str]()
        self._unexplained: list[_UnexplainedAxis] = []
        #: The weights of which a part starts fresh.
        self.extended: set[str] = set()

    def move(self, key: str, old: Any, new: Any) -> Any:
        """`old` in the shape of `new`, which gives what `old` lacks. None if it does not fit."""
        import torch

        if not torch.is_tensor(new) or torch.nn.parameter.is_lazy(new):
            return old
        if old.ndim != new.ndim:
            return None
        owner = self._modules.get(key.rpartition(".")[0])
        places = {}
        for axis, (then, now) in enumerate(zip(old.shape, new.shape, strict=True)):
            of_axis = self._places(owner, axis, then, now)
            if of_axis is not None:
                places[axis] = of_axis
            elif then != now:
                return None
            else:
                self._unexplained.append(_UnexplainedAxis(key, owner, axis, now))
        if any((of_axis < 0).any() for of_axis in places.values()):
            self.extended.add(key)
        return _rearranged(old.to(new), new, places)

    def _places(self, owner: object, axis: int, then: int, now: int) -> np.ndarray | None:
        """For each index of an axis its earlier one, or -1. None if it goes with no numbering."""
        from torch import nn

        if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
            if axis:
                return None
            places = self._of_embedding(then, now, owner.padding_idx)
        elif (axis == 1 and owner is self._first_layer) or owner in self._input_norms:
            places = self._of_first_inputs(then, now)
        elif then != now:
            roles = ("features", "ids", "classes") if axis else ("classes", "ids", "features")
            places = self._choose(roles, then, now)
        elif axis == 0 and (owner is self._last_layer or now not in self._widths):
            places = self._choose(("classes", "ids"), then, now)
        else:
            places = None
        return self._appended(then, now) if places is None and axis == 0 else places

    def _choose(self, roles: Sequence[str], then: int, now: int) -> np.ndarray | None:
        """Numberings that have the same sizes take turns, as the embeddings of columns do."""
        for role in roles:
            fitting = [
                entry
                for entry in self._renumberings
                if (entry.role, entry.earlier_count, len(entry.places)) == (role, then, now)
            ]
            if fitting:
                chosen = min(fitting, key=lambda entry: self._uses[entry.name])
                self._uses[chosen.name] += 1
                return chosen.places
        return None

    def _of_embedding(self, then: int, now: int, padding_row: int | None) -> np.ndarray | None:
        places = self._choose(["ids"], then, now)
        if places is not None or padding_row != 0:
            return places
        places = self._choose(["ids"], then - 1, now - 1)
        return None if places is None else np.append(0, np.where(places < 0, -1, places + 1))

    def _of_first_inputs(self, then: int, now: int) -> np.ndarray | None:
        """The features, and after them whatever else the first layer takes, such as embeddings."""
        for entry in self._renumberings:
            others = now - len(entry.places)
            if entry.role == "features" and then - entry.earlier_count == others >= 0:
                self._uses[entry.name] += 1
                return np.append(entry.places, np.arange(entry.earlier_count, then))
        return None

    def _appended(self, then: int, now: int) -> np.ndarray | None:
        """For an axis that has grown as a numbering has, and has some entries of its own."""
        growths = {len(entry.places) - entry.earlier_count for entry in self._renumberings}
        if not (self._ids_last and now > then and now - then in growths):
            return None
        return np.append(np.arange(then), np.full(now - then, -1))

    def not_followed(self) -> list[Renumbering]:
        """The numberings that have changed, and whose size no weight has."""
        return [
            entry
            for entry in self._renumberings
            if not (entry.keeps_numbers or self._uses[entry.name])
        ]

    def doubtful(self) -> set[str]:
        """The weights that may go with those in another way, as a table with spare rows does."""
        lost = self.not_followed()
        return {
            unexplained.key
            for unexplained in self._unexplained
            if any(self._may_go_with(unexplained, entry) for entry in lost)
        }

    def _may_go_with(self, unexplained: _UnexplainedAxis, entry: Renumbering) -> bool:
        from torch import nn

        _, owner, axis, size = unexplained
        has_room = size >= entry.earlier_count
        if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
            return axis == 0  # a smaller one may be indexed by a hash of the number
        if entry.role == "features" and owner is self._first_layer:
            return axis == 1
        if entry.role != "features" and owner is self._last_layer:
            return axis == 0 and (has_room or entry.role == "classes")
        is_container = isinstance(owner, nn.ParameterList | nn.ParameterDict | nn.ModuleDict)
        is_bare = is_container or type(owner) is nn.Module or not _is_torchs_own(owner)
        return is_bare and has_room and (axis == 0 or entry.role == "features")


def _is_torchs_own(module: object) -> bool:
    return type(module).__module__.startswith("torch.")


def _rearranged(old: "Tensor", new: "Tensor", places: Mapping[int, np.ndarray]) -> "Tensor":
    import torch

    is_known = torch.ones((), dtype=torch.bool, device=new.device)
    for axis, of_axis in places.items():
        indices = torch.tensor(of_axis, dtype=torch.int64, device=new.device)
        old = old.index_select(axis, indices.clamp(min=0))
        is_known = is_known & (indices >= 0).reshape(-1, *[1] * (new.ndim - axis - 1))
    return old if is_known.all() else torch.where(is_known, old, new)
