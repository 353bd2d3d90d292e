"""A model class with its parameters, and how each flavour of model is built."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raydata.core.config.functions import accepts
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

    def view_of(self, data: Store[Any, Any]) -> Any:
        """The store with this recipe's `data.KEY` options."""
        options = {
            k.removeprefix(DATA_PREFIX): v
            for k, v in self.params.items()
            if k.startswith(DATA_PREFIX)
        }
        return data.with_options(**options) if options else data

    def build(self, data: Store[Any, Any], seed: int) -> Any:
        if not self.is_torch:
            seeded = {"random_state": seed % 2**32} if accepts(self.factory, "random_state") else {}
            return self.factory(**seeded | self.model_params)
        import torch

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.factory(data.lead, **self.model_params)

    def optimizer(self, model: Any) -> Any:
        import torch

        options = {key: self.params.get(key, default) for key, default in OPTIMIZER.items()}
        if hasattr(model, "configure_optimizer"):
            return model.configure_optimizer(**options)
        return torch.optim.Adam(model.parameters(), fused=True, **options)
