"""A model class with its parameters, and how each flavour of model is built."""

import copy
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raydata.core.config.functions import accepts, name_of
from raydata.core.errors import ConfigError, suggest
from raydata.core.store.base import AnyStore
from raydata.sweeps.config import Loop

#: Parameters of a torch trial that are the loop's and not the model's, with their defaults.
OPTIMIZER = {"lr": 1e-3, "weight_decay": 0.0}
BATCH_SIZE = "global_batch_size"
DATA_PREFIX = "data."


@dataclass(frozen=True)
class Recipe:
    factory: Any
    params: Mapping[str, Any]

    @property
    def is_torch(self) -> bool:
        torch = sys.modules.get("torch")
        return bool(
            torch and isinstance(self.factory, type) and issubclass(self.factory, torch.nn.Module)
        )

    def _takes(self, key: str) -> bool:
        parameters = inspect.signature(self.factory).parameters.values()
        return any(one.name == key or one.kind is one.VAR_KEYWORD for one in parameters)

    @property
    def loop_params(self) -> dict[str, Any]:
        """Keys of `Loop`. One that the model takes stays the model's."""
        if not self.is_torch:
            return {}
        return {
            key: value
            for key, value in self.params.items()
            if key in Loop.model_fields and not self._takes(key)
        }

    @property
    def model_params(self) -> dict[str, Any]:
        loops = (*OPTIMIZER, BATCH_SIZE, *self.loop_params) if self.is_torch else ()
        return {
            k: v for k, v in self.params.items() if k not in loops and not k.startswith(DATA_PREFIX)
        }

    def view_of(self, data: AnyStore) -> Any:
        """The store with this recipe's `data.KEY` options."""
        options = {
            k.removeprefix(DATA_PREFIX): v
            for k, v in self.params.items()
            if k.startswith(DATA_PREFIX)
        }
        return data.with_options(**options) if options else data

    def build(self, data: AnyStore, seed: int) -> Any:
        if not self.is_torch:
            return self._estimator(seed % 2**32)
        import torch

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.factory(data.lead, **self.model_params)

    @property
    def factory_params(self) -> dict[str, Any]:
        """Those that the call gets. An estimator gets the rest, such as `step__C`, once built."""
        if self.is_torch:
            return self.model_params
        return {key: value for key, value in self.model_params.items() if self._takes(key)}

    def _estimator(self, seed: int) -> Any:
        seeded = {"random_state": seed} if accepts(self.factory, "random_state") else {}
        # Copies, as a pipeline fits its steps in place, and they belong to the search space.
        given = self.factory_params
        params = copy.deepcopy(self.model_params)
        estimator = self.factory(**seeded | {key: params[key] for key in given})
        later = {key: value for key, value in params.items() if key not in given}
        # The shortest first: `step` replaces what `step__C` then changes.
        for key in sorted(later, key=len):
            known = list(_params_of(estimator))
            owner = _params_of(estimator).get(key.rpartition("__")[0], estimator)
            if key not in known and not Recipe(type(owner), {})._takes(key):
                known += inspect.signature(self.factory).parameters
                raise ConfigError(
                    f"{name_of(self.factory)} has no parameter {key!r}; {suggest(key, known)}"
                )
            estimator.set_params(**{key: later[key]})
        for key, value in _params_of(estimator).items():
            if key.rpartition("__")[2] == "random_state" and value is None and key not in params:
                estimator.set_params(**{key: seed})
        return estimator

    def optimizer(self, model: Any) -> Any:
        import torch

        options = {key: self.params.get(key, default) for key, default in OPTIMIZER.items()}
        if hasattr(model, "configure_optimizer"):
            return model.configure_optimizer(**options)
        is_real = all(parameter.is_floating_point() for parameter in model.parameters())
        return torch.optim.Adam(model.parameters(), fused=is_real, **options)


def _params_of(estimator: Any) -> dict[str, Any]:
    return estimator.get_params(deep=True) if hasattr(estimator, "set_params") else {}
