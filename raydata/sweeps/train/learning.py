"""From batches to a step of the optimiser, and how the ranks learn of each other's errors."""

import contextlib
import math
import traceback
from bdb import BdbQuit
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from ray.exceptions import RayError
from torch import Tensor, distributed, nn

from raydata.core.errors import RaydataError, RunError, StorageError
from raydata.core.io.secrets import mask
from raydata.core.loader import tensors
from raydata.sweeps.train.trials import Trial

T = TypeVar("T")


class TrialFailed(Exception):
    """The model is at fault, and every rank knows it. A restart would fail alike."""


def may_pass(error: BaseException) -> bool:
    """Whether it comes from storage, from Ray or from the loss of another rank."""
    if isinstance(error, StorageError | RayError | distributed.DistError):
        return True
    return isinstance(error, RuntimeError) and "/gloo/transport/" in str(error)  # it has no type


def describe(error: BaseException) -> str:
    if isinstance(error, RaydataError):
        return mask(str(error))
    return mask("".join(traceback.format_exception(error, limit=-4)))


class ErrorGuard:
    """Holds back one rank's error until all ranks meet, so that none waits for it for ever."""

    def __init__(self) -> None:
        self.error: str | None = None

    def attempt(self, action: Callable[[], T]) -> T | None:
        try:
            return None if self.error else action()
        except Exception as error:
            if may_pass(error) or isinstance(error, BdbQuit):  # the user has left a breakpoint
                raise
            self.error = describe(error)
        return None

    def gather(self, value: T) -> list[T]:
        gathered: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(gathered, (self.error, value))
        if errors := [error for error, _ in gathered if error]:
            raise TrialFailed(errors[0])
        return [value for _, value in gathered]


_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES.values() else tensor


class _SummedLoss(nn.Module):
    """What DDP wraps: the sum of one rank's losses, and their number or their weight."""

    def __init__(self, model: Any, trial: Trial, device: torch.device, guard: ErrorGuard) -> None:
        super().__init__()
        self.model = model
        self._objective = trial.objective
        self._guard = guard
        self._device = device
        self._half = _HALVES.get(trial.config.precision)
        self._class_weights = trial.config.class_weights

    def _call(self, function: Any, batch: Any) -> Any:
        if self._half is None:
            return function(batch)
        with torch.autocast(self._device.type, self._half):
            output = function(batch)
        return tensors.map_leaves(_widened, output, tensors.is_tensor)

    def _losses(self, batch: Any) -> Tensor:
        if not hasattr(self.model, "loss"):
            return self._objective.loss(self._call(self.model, batch), batch)
        losses = self._call(self.model.loss, batch)
        if not (isinstance(losses, Tensor) and losses.requires_grad):
            raise RunError(f"`loss` returned {losses!r:.60}. Return a tensor that has gradients.")
        return losses

    def _summed(self, batch: Any) -> tuple[Tensor, float] | None:
        if not (size := self._objective.size(batch)):
            return None
        losses = self._losses(batch)
        if self._class_weights is not None:
            return self._weighted(losses, batch)
        if losses.ndim:
            return losses.sum(), losses.numel()
        return losses * size, size  # a single number is taken for a mean over these

    def _weighted(self, losses: Tensor, batch: Any) -> tuple[Tensor, float]:
        assert self._class_weights
        targets = torch.as_tensor(self._objective.targets(batch), device=losses.device)
        weights = losses.new_tensor(self._class_weights.by_position)[targets[targets >= 0].long()]
        if losses.shape != weights.shape:
            raise RunError(
                f"`loss` returned the shape {list(losses.shape)}. For `class_weights`, return a "
                f"loss for each of the {len(weights)} labelled examples."
            )
        return (losses * weights).sum(), weights.sum().item()

    def forward(self, batch: Any) -> tuple[Tensor, float]:
        if summed := self._guard.attempt(lambda: self._summed(batch)):
            return summed
        # Nothing to learn from, but the other ranks wait for this one's gradients.
        first = next(parameter for parameter in self.parameters() if parameter.requires_grad)
        return first.flatten()[:0].abs().sum(), 0


class Learner:
    """The learning rate follows from the step alone, so a restart has no schedule to restore."""

    def __init__(
        self, model: Any, trial: Trial, batches: int, device: torch.device, guard: ErrorGuard
    ) -> None:
        """`batches` is their number in an epoch."""
        self._model = model
        config = trial.config
        self._schedule = config.lr_schedule
        self._max_norm = config.max_grad_norm
        self._together = config.gradient_accumulation_steps
        self._steps_in_epoch = math.ceil(batches / self._together)
        self.steps = config.epochs * self._steps_in_epoch
        self.warmup = config.warmup_steps or math.ceil(config.warmup_epochs * self._steps_in_epoch)
        self.optimizer = trial.recipe.optimizer(model)
        self._rates = [group.get("lr") for group in self.optimizer.param_groups]
        # Losses are sums here, so torch's first scale, which suits means, would overflow.
        scale = 2.0 ** max(0, 16 - (trial.batch_size * self._together).bit_length())
        self.scaler = torch.amp.GradScaler(device.type, scale, enabled=config.precision == "fp16")
        self._summed_loss: Any = _SummedLoss(model, trial, device, guard)

    def join_ranks(self) -> None:
        if distributed.get_world_size() > 1:
            self._summed_loss = nn.parallel.DistributedDataParallel(
                self._summed_loss, broadcast_buffers=False, find_unused_parameters=True
            )

    def learn(self, batch: Any, is_last: bool) -> tuple[float, float]:
        """Adds to the gradients. The ranks exchange them only for a step's last batch."""
        apart = getattr(self._summed_loss, "no_sync", contextlib.nullcontext)
        with contextlib.nullcontext() if is_last else apart():
            loss, count = self._summed_loss(batch)
            self.scaler.scale(loss).backward()
        return loss.item(), count

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0].get("lr") or 0)

    def _share_of_rate(self, step: int) -> float:
        if step < self.warmup:
            return (step + 1) / self.warmup
        done = (step - self.warmup) / (self.steps - self.warmup)
        shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return shares[self._schedule]

    def step(self, epoch: int, batch: int, count: float) -> None:
        """After the batches from this one on, in which all ranks had `count` examples."""
        if self.warmup or self._schedule != "constant":
            share = self._share_of_rate(epoch * self._steps_in_epoch + batch // self._together)
            for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate * share
        self.scaler.unscale_(self.optimizer)
        # DDP gave the mean over ranks of sums. This makes it the mean over all examples.
        for parameter in self._model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(distributed.get_world_size() / count)
        if self._max_norm:
            nn.utils.clip_grad_norm_(self._model.parameters(), self._max_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
