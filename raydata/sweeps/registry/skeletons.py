"""A torch model as it was built, less its weights, so that loading it need not run `__init__`.

That may read pretrained weights from a file or a hub which the serving machine cannot reach.
"""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from ray import cloudpickle

from raydata.sweeps.registry.unpickling import Unpickler

_STORE = "store"


class _Pickler(cloudpickle.CloudPickler):
    def __init__(self, file: io.BytesIO, model: torch.nn.Module, store: Any) -> None:
        super().__init__(file)
        self._store = store
        self._state = model.state_dict(keep_vars=True)
        self._names = {
            id(value): name
            for name, value in self._state.items()
            if type(value) in (torch.Tensor, torch.nn.Parameter)
        }

    def persistent_id(self, value: Any) -> Any:
        if value is self._store:
            return _STORE
        if id(value) in self._names:
            is_parameter = isinstance(value, torch.nn.Parameter)
            return self._names[id(value)], is_parameter, value.requires_grad
        is_ours = any(str(kind.__module__).startswith("raydata.") for kind in type(value).__mro__)
        if is_ours and not isinstance(value, str):
            raise pickle.PicklingError(
                "the attributes of raydata's objects change between releases"
            )
        return None


def dump(model: torch.nn.Module, store: Any) -> bytes | None:
    """None if the model cannot be kept like this. It is then built anew when it is loaded."""
    file = io.BytesIO()
    try:
        _Pickler(file, model, store).dump(model)
    except Exception:  # its attributes are the user's, and may raise anything
        return None
    return file.getvalue()


class SkeletonUnpickler(Unpickler):
    def __init__(self, content: bytes, store: Any, weights: Mapping[str, Any]) -> None:
        super().__init__(content)
        self._store = store
        self._weights = weights
        self._made: dict[str, Any] = {}

    def persistent_load(self, key: Any) -> Any:
        if key == _STORE:
            return self._store
        name, is_parameter, learns = key
        if name not in self._made:  # tied weights stay one
            tensor = self._weights[name]
            self._made[name] = torch.nn.Parameter(tensor, learns) if is_parameter else tensor
        return self._made[name]
