"""A model class with its parameters, and how each flavour of model is built."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.core.config.functions import accepts, name_of
from raydata.core.errors import ConfigError, suggest
from raydata.core.store.base import Store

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

    @property
    def model_params(self) -> dict[str, Any]:
        loops = (*OPTIMIZER, BATCH_SIZE) if self.is_torch else ()
        return {
            k: v for k, v in self.params.items() if k not in loops and not k.startswith(DATA_PREFIX)
        }

    def view_of(self, data: Store[Any]) -> Any:
        """The store with this recipe's `data.KEY` options."""
        options = {
            k.removeprefix(DATA_PREFIX): v
            for k, v in self.params.items()
            if k.startswith(DATA_PREFIX)
        }
        return data.with_options(**options) if options else data

    def check(self, family: str, data: Store[Any]) -> None:
        """What would fail in every trial is better said once, now."""
        where, name = f"model_search_space.{family}", name_of(self.factory)
        if not self.is_torch and not all(hasattr(self.factory, m) for m in ("fit", "predict")):
            raise ConfigError(
                f"{where}: {name} is neither a torch.nn.Module nor an estimator with `fit` and "
                "`predict`. Name one of those."
            )
        if not self.is_torch and data.kind != "table":
            raise ConfigError(
                f"{where}: an estimator takes tables. For {data.kind}, use a torch model."
            )
        signature = inspect.signature(self.factory)
        try:
            signature.bind(*[data] * self.is_torch, **self.model_params)
        except TypeError as error:
            known = [*signature.parameters, *(OPTIMIZER if self.is_torch else ())]
            unknown = [key for key in self.model_params if key not in known]
            remedy = suggest(unknown[0], known) if unknown else "give it in `search_grid`"
            call = f"{name}(data, **params)" if self.is_torch else name
            raise ConfigError(f"{where}: {call}: {error}; {remedy}") from None
        self.view_of(data)

    def build(self, data: Store[Any], seed: int) -> Any:
        if not self.is_torch:
            seeded = {"random_state": seed % 2**32} if accepts(self.factory, "random_state") else {}
            return self.factory(**seeded | self.model_params)
        import torch

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.factory(data, **self.model_params)

    def optimizer(self, model: Any) -> Any:
        import torch

        options = {key: self.params.get(key, default) for key, default in OPTIMIZER.items()}
        if hasattr(model, "configure_optimizer"):
            return model.configure_optimizer(**options)
        return torch.optim.Adam(model.parameters(), fused=True, **options)


@dataclass(frozen=True)
class Fitted:
    """Makes an estimator answer as a torch model does: with a score for each class."""

    estimator: Any
    #: The number of classes, which `fit` saw as 0, 1 and so on. For regression it is 0.
    classes: int

    def __call__(self, batch: Mapping[str, Any]) -> np.ndarray:
        estimator, features = self.estimator, np.asarray(batch["features"])
        if not self.classes:
            return np.asarray(estimator.predict(features))
        scores = np.full((len(features), self.classes), -np.inf)
        columns = getattr(estimator, "classes_", range(self.classes))  # a fold may lack a class
        if hasattr(estimator, "predict_proba"):
            with np.errstate(divide="ignore"):
                scores[:, columns] = np.log(estimator.predict_proba(features))
        elif len(columns) == 2 and hasattr(estimator, "decision_function"):
            scores[:, columns] = np.outer(estimator.decision_function(features), [0, 1])
        else:
            scores[np.arange(len(scores)), estimator.predict(features)] = 0
        return scores
