"""The loop that each Ray Train worker runs."""

import contextlib
import math
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from raydata.core.errors import RaydataError, RunError, StorageError
from raydata.core.io import storage
from raydata.core.loader.cursor import Loader
from raydata.core.order.hashing import mix
from raydata.objectives.base import Objective, Outcomes
from raydata.sweeps.train import checkpoints
from raydata.sweeps.train.trials import BEST, CHECKPOINT, Epoch, Record, Trial

T = TypeVar("T")

_CHECKPOINT_SECONDS = 300
_STOP_POLL_SECONDS = 0.5


class _Failed(Exception):
    """The model is at fault, and every rank knows it. A restart would fail alike."""


class _Guard:
    """Holds back one rank's error until all ranks meet, so that none waits for it for ever."""

    def __init__(self) -> None:
        self.error: str | None = None

    def attempt(self, action: Callable[[], T]) -> T | None:
        try:
            return None if self.error else action()
        except StorageError:  # worth a restart
            raise
        except RaydataError as error:
            self.error = str(error)
        except Exception:
            self.error = traceback.format_exc(limit=-4)
        return None

    def gather(self, value: T) -> list[T]:
        found: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(found, (self.error, value))
        if errors := [error for error, _ in found if error]:
            raise _Failed(errors[0])
        return [value for _, value in found]


class _SummedLoss(nn.Module):
    """What DDP wraps: the sum of one rank's losses, and their number."""

    def __init__(self, model: Any, objective: Objective, guard: _Guard) -> None:
        super().__init__()
        self.model, self._objective, self._guard = model, objective, guard

    def _losses(self, batch: Any) -> Any:
        if not self._objective.size(batch):
            return None
        if not hasattr(self.model, "loss"):
            return self._objective.loss(self.model(batch), batch)
        losses = self.model.loss(batch)
        if not (isinstance(losses, Tensor) and losses.requires_grad):
            raise RunError(f"`loss` returned {losses!r:.60}. Return a tensor that has gradients.")
        return losses

    def forward(self, batch: Any) -> tuple[Tensor, int]:
        losses = self._guard.attempt(lambda: self._losses(batch))
        if losses is None:
            # Nothing to learn from, but the other ranks wait for this one's gradients.
            return next(p for p in self.parameters() if p.requires_grad).flatten()[:0].sum(), 0
        if losses.ndim:
            return losses.sum(), losses.numel()
        count = self._objective.size(batch)  # a single number is taken for a mean over these
        return losses * count, count


class Worker:
    def __init__(self, trial: Trial, device: torch.device, deadline: float) -> None:
        self.trial, self.device, self.deadline = trial, device, deadline
        self.config, self.goal = trial.setting.config, trial.setting.goal
        self.objective = trial.objective
        self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
        self.guard, self.record = _Guard(), Record()
        #: The epoch's losses so far: their sum, and their number.
        self.losses = [0.0, 0.0]
        self._polled = self._saved = time.monotonic()
        self._timed: tuple[float, float] | None = None

    def run(self) -> None:
        torch.set_num_threads(max(1, round(self.trial.setting.budget.worker_cpus)))
        with contextlib.ExitStack() as stack:
            try:
                self.guard.attempt(lambda: self._build(stack))
                self.guard.gather(None)
                self._restore()
                self._train()
            except _Failed as error:
                self.record.status, self.record.error = "failed", str(error)
            if self.rank == 0:
                self.trial.write(self.record)

    def _build(self, stack: contextlib.ExitStack) -> None:
        trial, data = self.trial, self.objective.data
        options: dict[str, Any] = {"num_actors": trial.setting.budget.actors}
        if self.device.type == "cuda":
            options |= {"device": self.device, "pin_memory": True}
        drop_last = data.drops_last and data.splits["train"] >= trial.batch_size
        self.train = stack.enter_context(
            Loader(data, trial.batch_size, seed=self.config.seed, drop_last=drop_last, **options)
        )
        common = {key: getattr(trial.setting.data.config, key) for key in self.objective.judged_by}
        judged = self.objective.for_evaluation.with_options(**common)
        self.val = stack.enter_context(
            Loader(judged, trial.batch_size, split="val", seed=0, **options)
        )
        self.model = trial.recipe.build(data, self.config.seed).to(self.device)
        self.optimizer = trial.recipe.optimizer(self.model)

    def _train(self) -> None:
        summed_loss: nn.Module = _SummedLoss(self.model, self.objective, self.guard)
        if self.world_size > 1:
            summed_loss = nn.parallel.DistributedDataParallel(
                summed_loss, broadcast_buffers=False, find_unused_parameters=True
            )
        while not self._finished():
            self.model.train()
            # A checkpoint may lie between an epoch's last step and its validation.
            while self.train.epoch == len(self.record.history):
                stop, save = self._step(summed_loss)
                if stop or save:
                    self._save()
                if stop:
                    return
            self._validate()
            self._save()
        self.record.status = "done"

    def _finished(self) -> bool:
        epochs, best = len(self.record.history), self.record.best(self.goal)
        waited = epochs - best["epoch"] if best else 0
        return epochs >= self.config.epochs or waited >= (self.config.patience or math.inf)

    def _seed(self, *position: int) -> None:
        seed = int(mix(self.config.seed, *position, self.rank)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _step(self, summed_loss: nn.Module) -> tuple[bool, bool]:
        """Returns whether to stop and whether to save, on which all ranks agree."""
        epoch, step = self.train.epoch, self.train.step
        batch = self.guard.attempt(lambda: next(iter(self.train)))
        self._timed = self._timed or (time.perf_counter(), self._waited())
        self._seed(epoch, step)
        self.optimizer.zero_grad()
        loss, count = summed_loss(batch)
        loss.backward()
        flags = [loss.item(), count, bool(self.guard.error), *self._due()]
        totals = torch.tensor(flags, dtype=torch.float64, device=self.device)
        distributed.all_reduce(totals)
        total, count, failed, stop, save = totals.tolist()
        if failed:
            self.guard.gather(None)
        if not math.isfinite(total):
            raise _Failed(
                f"its loss was {total} at step {step} of epoch {epoch + 1}; try a lower `lr`"
            )
        if count:
            # DDP gave the mean over ranks of sums. This makes it the mean over all examples.
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(self.world_size / count)
            self.optimizer.step()
        self.losses = [self.losses[0] + total, self.losses[1] + count]
        every = self.config.checkpoint_every_steps
        steps_done = epoch * len(self.train) + step + 1
        return bool(stop), bool(save or (every and steps_done % every == 0))

    def _due(self) -> tuple[bool, bool]:
        """Whether it is time to stop, and to save. Only rank 0 looks."""
        now = time.monotonic()
        if self.rank or now - self._polled < _STOP_POLL_SECONDS:
            return False, False
        self._polled = now
        stop = time.time() > self.deadline or self.trial.is_asked_to_stop()
        return stop, now - self._saved > _CHECKPOINT_SECONDS

    def _validate(self) -> None:
        # Statistics such as batch norm's differ by rank, and it is rank 0's that are saved.
        saved = self.model.state_dict().keys()
        for name, buffer in self.model.named_buffers():
            if name in saved:
                distributed.broadcast(buffer, 0)
        self.model.eval()
        self._seed(self.train.epoch)
        with torch.no_grad():
            own = self.guard.attempt(self._outcomes)
            parts = [part for rank in self.guard.gather(own) for part in rank or ()]
            measured = self.guard.attempt(lambda: self._measure(parts)) if self.rank == 0 else None
        metrics = self.guard.gather(measured)[0]
        assert metrics is not None
        loss = self.losses[0] / max(self.losses[1], 1)
        epoch: Epoch = {"epoch": self.train.epoch, "train_loss": loss, "val": metrics}
        self.record.history.append(epoch)
        self.losses = [0.0, 0.0]
        if self.rank == 0 and self.record.best(self.goal) is epoch:
            self._put(BEST, {"epoch": epoch["epoch"], "model": self.model.state_dict()})

    def _outcomes(self) -> list[Outcomes]:
        return [self.objective.outcomes(self.model, batch) for batch in self.val]

    def _measure(self, parts: list[Outcomes]) -> dict[str, float]:
        metrics = self.objective.measure(parts)
        if self.goal.metric not in metrics:
            metrics |= self.objective.whole_split_metrics(self.model, "val", self.device)
        if self.goal.merit(metrics) == -math.inf:
            raise RunError(f"its {self.goal.metric} was NaN after epoch {self.train.epoch}")
        return metrics

    def _waited(self) -> float:
        return self.train.stats["wait_seconds"] + self.val.stats["wait_seconds"]

    def _put(self, name: str, content: dict[str, Any]) -> None:
        storage.write_bytes(self.trial.path(name), checkpoints.encode(content))

    def _save(self) -> None:
        if self.rank:
            return
        now, waited, seconds = time.perf_counter(), self._waited(), self.record.seconds
        then, waited_then = self._timed or (now, waited)
        seconds["training"] = seconds.get("training", 0) + now - then
        seconds["waiting"] = seconds.get("waiting", 0) + waited - waited_then
        self._timed, self._saved = (now, waited), time.monotonic()
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "loader": self.train.state_dict(),
            "losses": self.losses,
            "history": self.record.history,
            "seconds": seconds,
        }
        self._put(CHECKPOINT, state)
        self.trial.write(self.record)

    def _restore(self) -> None:
        uri = self.trial.path(CHECKPOINT)
        if storage.stat(uri) is None:
            return
        state = checkpoints.decode(uri, storage.read_bytes(uri))
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.train.load_state_dict(state["loader"])
        self.losses = state["losses"]
        self.record = Record(history=state["history"], seconds=state["seconds"])
