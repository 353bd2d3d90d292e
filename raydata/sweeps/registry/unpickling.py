"""Reads the pickles of saved models, which name raydata's code by where it was at the time."""

import importlib
import io
import json
import pickle
from types import ModuleType
from typing import Any

from raydata.core.config.parameters import Filled

#: What has moved since a release: `module` for a whole one, and `module:name` for a single name.
#: Strings from YAML are `Located`, and a model's own file may use or be annotated with any of the
#: others. Public classes need no entry: they are found under `raydata`, wherever they are defined.
MOVED = {
    "raydata.core.chunks": "raydata.core.store.chunks",
    "raydata.core.config": "raydata.core.config.base",
    "raydata.core.functions": "raydata.core.config.functions",
    "raydata.core.shards": "raydata.core.store.shards",
    "raydata.core.storage": "raydata.core.io.storage",
    "raydata.core.yaml_text": "raydata.core.config.yaml_text",
    "raydata.sweeps.saved": "raydata.sweeps.registry.saved",
}


class Unpickler(pickle.Unpickler):
    """`load` runs whatever code the pickle holds."""

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        #: Those that it has named.
        self.modules: set[str] = set()

    def persistent_load(self, key: Any) -> Any:
        """Text that `pickling.dumps` has cut where the values of variables were."""
        pieces = json.loads(key)
        pieces[1::2] = [Filled(f"${{{name}}}", "the model", False) for name in pieces[1::2]]
        return "".join(pieces)

    def _import_module(self, name: str) -> ModuleType:
        self.modules.add(name)
        return importlib.import_module(MOVED.get(name, name))

    def find_class(self, module: str, name: str) -> Any:
        self.modules.add(module)
        if name == "subimport" and "cloudpickle" in module:  # how it names a whole module
            return self._import_module
        if module.startswith("raydata.") and name[0].isupper():
            package = importlib.import_module("raydata")
            if name in package.__all__:
                return getattr(package, name)
        if moved := MOVED.get(f"{module}:{name}"):
            return super().find_class(*moved.split(":"))
        return super().find_class(MOVED.get(module, module), name)
