"""A model class with its parameters, and how each flavour of model is built."""

import copy
import inspect
import sys
from collections.abc import Mapping, Sequence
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
        return any(
            parameter.name == key or parameter.kind is parameter.VAR_KEYWORD
            for parameter in parameters
        )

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

    def view_of(self, data: AnyStore) -> AnyStore:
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
        for_factory = self.factory_params
        params = copy.deepcopy(self.model_params)
        estimator = self.factory(**seeded | {key: params[key] for key in for_factory})
        later = {key: value for key, value in params.items() if key not in for_factory}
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


# An estimator is fitted on the classes' positions, since some libraries take nothing else. Its
# parameters name the user's classes, and are translated here. These are the parameters that map
# classes to values, and those that are one class.
_BY_CLASS = ("class_weight", "class_weights", "sampling_strategy")
_ONE_CLASS = ("constant", "outlier_label", "pos_label")


def names_classes(key: str, value: Any) -> bool:
    parameter = key.rpartition("__")[2]
    if parameter in _BY_CLASS:
        return isinstance(value, Mapping)
    return parameter in _ONE_CLASS and value is not None and value != "most_frequent"


def as_positions(params: Mapping[str, Any], classes: Sequence[Any]) -> dict[str, Any]:
    """Those of `params` that name classes, with positions in their place."""
    # As text, since the keys of JSON are text.
    positions = {str(name): at for at, name in enumerate(classes)}
    if not any(str(name).lstrip("-").isdecimal() for name in classes):
        # Where no class is a number, a number can only be a position.
        positions |= {str(at): at for at in range(len(classes))}

    def position(key: str, name: Any) -> int:
        if str(name) not in positions:
            remedy = suggest(name, map(str, classes))
            raise ConfigError(f"`{key}` names {name!r}, which is no class; {remedy}")
        return positions[str(name)]

    return {
        key: {position(key, name): setting for name, setting in value.items()}
        if isinstance(value, Mapping)
        else position(key, value)
        for key, value in params.items()
        if classes and names_classes(key, value)
    }


def with_positions(estimator: Any, classes: Sequence[Any]) -> Any:
    """A scikit-learn estimator in which those parameters are positions, at any depth."""
    params = estimator.get_params(deep=True)
    # One-against-the-rest and its like give the estimators within them classes of their own.
    owners = {"": estimator} | {f"{key}__": value for key, value in params.items()}
    with_own_classes = tuple(
        key for key, owner in owners.items() if type(owner).__module__ == "sklearn.multiclass"
    )
    changes = as_positions(
        {k: v for k, v in params.items() if not k.startswith(with_own_classes)}, classes
    )
    # A copy, as the estimators within it belong to the search space.
    return copy.deepcopy(estimator).set_params(**changes) if changes else estimator
