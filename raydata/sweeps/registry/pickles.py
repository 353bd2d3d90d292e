"""The pickles of a saved model.

They hold no value that came from the environment, and no name that depends on raydata's layout.
A public name is written as users import it, such as `raydata.models:MLP`. Any other class is
written as `raydata:NAME` and found by its name alone, which no two of raydata's classes share.
"""

import contextlib
import functools
import importlib
import io
import json
import operator
import pickle
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from ray import cloudpickle

from raydata.core.config.parameters import Filled
from raydata.core.config.yaml_text import Located
from raydata.core.io import secrets
from raydata.core.store.base import AnyStore

if TYPE_CHECKING:
    import torch

#: The classes that a saved model may name and that have another name by now.
RENAMED = {"_OwnShards": "BundledShards"}
_PUBLIC_MODULES = ("raydata", "raydata.ext")
#: Importing it imports torch, which the process of an estimator does without.
_MODELS = "raydata.models"
#: What stands for the store in a skeleton.
_STORE = "store"


def _is_raydatas(module: str) -> bool:
    return module.partition(".")[0] == "raydata"


@functools.cache
def _modules_of_classes() -> dict[str, str]:
    """Read from the source, since importing every module would take seconds and every extra."""
    package = Path(importlib.import_module("raydata").__path__[0])
    modules = {}
    for path in sorted(package.rglob("*.py")):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for name in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.MULTILINE):
            modules[name] = module.removesuffix(".__init__")
    return modules


def _public_module_of(name: str) -> str | None:
    for module in _PUBLIC_MODULES:
        if name in importlib.import_module(module).__all__:
            return module
    return None


def _by_name(name: str) -> Any:
    """A public class or function, or any other class of raydata, wherever it is defined now."""
    name = RENAMED.get(name, name)
    module = _public_module_of(name) or _modules_of_classes().get(name)
    if module is None:
        raise AttributeError(f"raydata has no {name!r}")
    return getattr(importlib.import_module(module), name)


def _import_raydatas(name: str) -> ModuleType:
    """A module that is gone gets a stand-in, which finds its members by their names.

    A function that uses `raydata` and an attribute such as `sequences` names the module
    `raydata.sequences` by accident, so a missing one must not keep the model from loading.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not _is_raydatas(error.name or ""):
            raise
    stand_in = ModuleType(name)
    vars(stand_in)["__getattr__"] = _by_name
    return stand_in


def _lasting_name(definition: type | FunctionType) -> str | None:
    """None for an internal function, and for all that is not raydata's."""
    module = str(definition.__module__)
    name = definition.__qualname__
    if not _is_raydatas(module):
        return None
    if module.startswith(_MODELS) and name in importlib.import_module(_MODELS).__all__:
        return f"{_MODELS}:{name}"
    with contextlib.suppress(AttributeError):
        if _by_name(name) is definition:
            return f"{_public_module_of(name) or 'raydata'}:{name}"
    return None


class ModelPickler(cloudpickle.CloudPickler):
    """Writes raydata's code under names that last."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Located):
            return str, (str(value),)
        name = _lasting_name(value) if isinstance(value, type | FunctionType) else None
        if name:
            return pkgutil.resolve_name, (name,)
        return super().reducer_override(value)


class ModelUnpickler(pickle.Unpickler):
    """`load` runs whatever code the pickle holds.

    Earlier releases named raydata's code by the module that it was in, which may be gone.
    """

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        #: The modules that the pickle has named so far.
        self.modules: set[str] = set()

    def persistent_load(self, key: Any) -> Any:
        """Text that `dumps` has cut where the values of variables were."""
        pieces = json.loads(key)
        pieces[1::2] = [
            Filled(f"${{{name}}}", key="the model", is_secret=False) for name in pieces[1::2]
        ]
        return "".join(pieces)

    def find_class(self, module: str, name: str) -> Any:
        self.modules.add(module)
        if name == "subimport" and "cloudpickle" in module:  # how it names a whole module
            return self._import_module
        if (module, name) == ("pkgutil", "resolve_name"):
            return self._resolve_name
        if not _is_raydatas(module):
            return super().find_class(module, name)
        outer, _, inner = name.partition(".")
        definition = getattr(_import_raydatas(module), outer, None) or _by_name(outer)
        return operator.attrgetter(inner)(definition) if inner else definition

    def _import_module(self, name: str) -> ModuleType:
        self.modules.add(name)
        return _import_raydatas(name) if _is_raydatas(name) else importlib.import_module(name)

    def _resolve_name(self, reference: str) -> Any:
        module, colon, name = reference.partition(":")
        if colon and name and _is_raydatas(module):
            return self.find_class(module, name)
        return pkgutil.resolve_name(reference)


class _VariableCollector(cloudpickle.CloudPickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.variables: dict[str, str] = {}

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Filled):
            self.variables |= value.variables
        return super().reducer_override(value)


class _CuttingPickler(ModelPickler):
    """Text that a model has made from a value, such as a header, is cut where the value was.

    The pieces are text and the name of a variable by turns. `ModelUnpickler` joins them.
    """

    def __init__(self, file: io.BytesIO, names_by_value: dict[str, str]) -> None:
        super().__init__(file)
        self._names = names_by_value
        longest_first = sorted(names_by_value, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def persistent_id(self, value: object) -> str | None:
        if type(value) is not str or not self._pattern.search(value):
            return None
        pieces = self._pattern.split(value)
        pieces[1::2] = [self._names[piece] for piece in pieces[1::2]]
        return json.dumps(pieces)


def variables_of(value: object) -> dict[str, str]:
    """The values, by their names, of all the variables that `value` names at any depth."""
    collector = _VariableCollector()
    collector.dump(value)
    return collector.variables


def dumps(value: object, variables: dict[str, str]) -> bytes:
    """A pickle of `value` that holds the names of these variables in place of their values."""
    file = io.BytesIO()
    names_by_value = {text: name for name, text in variables.items() if secrets.is_distinct(text)}
    if not names_by_value:
        ModelPickler(file).dump(value)
        return file.getvalue()
    _CuttingPickler(file, names_by_value).dump(value)
    secrets.require_absent(
        file.getvalue(),
        "The model",
        "It is no longer whole text there. Derive that value where it is used, or leave it out in "
        "`__getstate__`.",
    )
    return file.getvalue()


class _SkeletonPickler(ModelPickler):
    def __init__(self, file: io.BytesIO, model: "torch.nn.Module", store: AnyStore) -> None:
        import torch

        super().__init__(file)
        self._store = store
        # It is kept so that no other object gets the id of one of its tensors.
        self._state = model.state_dict(keep_vars=True)
        self._keys = {
            id(value): (name, isinstance(value, torch.nn.Parameter), value.requires_grad)
            for name, value in self._state.items()
            if type(value) in (torch.Tensor, torch.nn.Parameter)
        }

    def persistent_id(self, value: object) -> str | tuple[str, bool, bool] | None:
        if value is self._store:
            return _STORE
        if id(value) in self._keys:
            return self._keys[id(value)]
        is_raydatas = any(_is_raydatas(str(base.__module__)) for base in type(value).__mro__)
        if is_raydatas and not isinstance(value, str):
            raise pickle.PicklingError(
                "the attributes of raydata's objects change between releases"
            )
        return None


def dump_skeleton(model: "torch.nn.Module", store: AnyStore) -> bytes | None:
    """A torch model as it was built, less its weights, so that loading it need not run `__init__`.

    That may read pretrained weights from a file or a hub which the serving machine cannot reach.
    None if the model cannot be kept like this. It is then built anew when it is loaded.
    """
    file = io.BytesIO()
    try:
        _SkeletonPickler(file, model, store).dump(model)
    except Exception:  # its attributes are the user's, and may raise anything
        return None
    return file.getvalue()


class SkeletonUnpickler(ModelUnpickler):
    def __init__(
        self, content: bytes, store: AnyStore, weights: Mapping[str, "torch.Tensor"]
    ) -> None:
        super().__init__(content)
        self._store = store
        self._weights = weights
        self._tensors: dict[str, torch.Tensor] = {}

    def persistent_load(self, key: Any) -> Any:
        import torch

        if key == _STORE:
            return self._store
        name, is_parameter, learns = key
        if name not in self._tensors:  # tied weights stay one
            tensor = self._weights[name]
            self._tensors[name] = torch.nn.Parameter(tensor, learns) if is_parameter else tensor
        return self._tensors[name]
