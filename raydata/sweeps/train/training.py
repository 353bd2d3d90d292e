"""One trial, as each Ray Train worker runs it, or with `num_workers: 0` the sweep's process."""

import contextlib
import copy
import dataclasses
import itertools
import math
import sys
import time
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import distributed

from raydata.core.errors import ConfigError, RunError
from raydata.core.io import storage
from raydata.core.loader.loader import Loader
from raydata.core.order.hashing import mix
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.train.learning import ErrorGuard, Learner, TrialFailed, describe, may_pass
from raydata.sweeps.train.trials import (
    BEST,
    CHECKPOINT,
    Curve,
    Epoch,
    Trial,
    TrialRecord,
    decode_checkpoint,
    encode_checkpoint,
)
from raydata.tasks.base import Outcomes

_CHECKPOINT_SECONDS = 300
_STOP_POLL_SECONDS = 0.5
_CURVE_SECONDS = 3


class ValidationPass(NamedTuple):
    """One rank's."""

    parts: list[Outcomes]
    skipped: list[dict[str, Any]]


class TrainingLoop:
    """One rank's part of a trial.

    Rank 0 asks `should_stop()` twice a second, and every rank asks `falls_behind(record)` before
    each epoch.
    """

    def __init__(
        self,
        trial: Trial,
        device: torch.device,
        should_stop: Callable[[], bool],
        falls_behind: Callable[[TrialRecord], bool],
    ) -> None:
        self.trial = trial
        self.device = device
        self.should_stop = should_stop
        self.falls_behind = falls_behind
        self.config = trial.config
        self.goal = trial.context.goal
        self.objective = trial.objective
        self.rank = distributed.get_rank()
        self.world_size = distributed.get_world_size()
        self.guard = ErrorGuard()
        self.record = TrialRecord()
        #: The epoch's losses so far: their sum, and their number.
        self.losses = [0.0, 0.0]
        now = time.monotonic()
        self._polled = now
        self._saved = now
        self._shown = now
        #: The time of the last checkpoint or the first batch, and the wait for data until then.
        self._timed: tuple[float, float] | None = None

    def run(self) -> TrialRecord:
        torch.set_num_threads(max(1, round(self.trial.context.budget.worker_cpus)))
        with contextlib.ExitStack() as stack:
            try:
                self.guard.attempt(lambda: self._build(stack))
                self.guard.gather(None)
                self._restore()
                self._train()
            except TrialFailed as error:
                self.record.status = "failed"
                self.record.error = str(error)
            if self.rank == 0:
                self.trial.write(self.record)
        return self.record

    def _build(self, stack: contextlib.ExitStack) -> None:
        trial = self.trial
        data = self.objective.data
        config = self.config
        options: dict[str, Any] = {"num_actors": trial.context.budget.actors}
        if self.device.type == "cuda":
            options |= {"device": self.device, "pin_memory": True}
        drop_last = data.drops_last and data.splits["train"] >= trial.batch_size
        self.train = stack.enter_context(
            Loader(
                data,
                trial.batch_size,
                seed=config.seed,
                drop_last=drop_last,
                transform=config.transform,
                **options,
            )
        )
        common = {key: getattr(trial.context.data.config, key) for key in self.objective.judged_by}
        judged = self.objective.for_evaluation.with_options(**common)
        self.loaders = [self.train]
        if trial.fixed_epochs is None:
            self.val = Loader(
                judged,
                trial.batch_size,
                split="val",
                seed=0,
                transform=config.eval_transform,
                **options,
            )
            self.loaders.append(stack.enter_context(self.val))
        self.model = trial.recipe.build(data, config.seed)
        if config.warm_start:
            self.record.warnings += config.warm_start.load_into(
                self.model, trial.context.out, data, config.name
            )
        self.model.to(self.device)
        self.learner = Learner(self.model, trial, len(self.train), self.device, self.guard)
        if self.learner.warmup > self.learner.steps:
            self.record.warnings.append(
                f"the warm-up has {self.learner.warmup:,} steps and a trial only "
                f"{self.learner.steps:,}, so the learning rate never reaches `lr`"
            )
        self.curve = Curve(len(self.train))

    def _train(self) -> None:
        self.learner.join_ranks()
        while not self._finished():
            if self.falls_behind(self.record):
                self.record.status = "stopped"
                return
            self.model.train()
            # A checkpoint may lie between an epoch's last step and its validation.
            while self.train.epoch == len(self.record.history):
                stop, save = self._step()
                if stop or save:
                    self._save()
                if stop:
                    return
            self._end_epoch()
            self._save()
        self.record.status = "done"

    def _finished(self) -> bool:
        epochs = len(self.record.history)
        if self.trial.fixed_epochs is not None:
            return epochs >= self.trial.fixed_epochs
        best = self.record.best(self.goal)
        waited = epochs - best["epoch"] if best else 0
        return epochs >= self.config.epochs or waited >= (self.config.patience or math.inf)

    def _seed(self, *position: int) -> None:
        seed = int(mix(self.config.seed, *position, self.rank)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _learn(self, epoch: int, steps: range) -> tuple[float, float]:
        """The sum of this rank's losses in these batches, and their number."""
        total = 0.0
        count = 0.0
        self.learner.optimizer.zero_grad()
        for step in steps:
            batch = self.guard.attempt(lambda: next(iter(self.train)))
            self._timed = self._timed or (time.perf_counter(), self._waited())
            self._seed(epoch, step)
            loss, examples = self.learner.learn(batch, is_last=step == steps[-1])
            total += loss
            count += examples
        return total, count

    def _step(self) -> tuple[bool, bool]:
        """A step of the optimiser. Returns whether to stop and to save, on which ranks agree."""
        epoch = self.train.epoch
        first = self.train.step
        config = self.config
        steps = range(first, min(first + config.gradient_accumulation_steps, len(self.train)))
        flags = [*self._learn(epoch, steps), bool(self.guard.error), *self._due()]
        totals = torch.tensor(flags, dtype=torch.float64, device=self.device)
        distributed.all_reduce(totals)
        total, count, failed, stop, save = totals.tolist()
        if failed:
            self.guard.gather(None)
        if not math.isfinite(total):
            remedy = "a lower `lr`" + (", or bf16" if config.precision == "fp16" else "")
            raise TrialFailed(
                f"its loss was {total} at step {first} of epoch {epoch + 1}; try {remedy}"
            )
        if count:
            self.learner.step(epoch, first, count)
        self.losses = [self.losses[0] + total, self.losses[1] + count]
        before = epoch * len(self.train) + steps.start
        after = before + len(steps)
        self.curve.add(after, config.epochs, (total, count), self.learner.rate)
        every = config.checkpoint_every_steps
        return bool(stop), bool(save or (every and after // every > before // every))

    def _due(self) -> tuple[bool, bool]:
        """Whether it is time to stop, and to save. Only rank 0 looks."""
        now = time.monotonic()
        if self.rank or now - self._polled < _STOP_POLL_SECONDS:
            return False, False
        self._polled = now
        if now - self._shown > _CURVE_SECONDS:
            self._shown = now
            self.curve.write(self.trial)
        return self.should_stop(), now - self._saved > _CHECKPOINT_SECONDS

    def _end_epoch(self) -> None:
        is_refit = self.trial.fixed_epochs is not None
        metrics = {} if is_refit else self._validate()
        loss = self.losses[0] / max(self.losses[1], 1)
        epoch: Epoch = {"epoch": self.train.epoch, "train_loss": loss, "val": metrics}
        self.record.history.append(epoch)
        self.losses = [0.0, 0.0]
        if self.rank == 0 and (is_refit or self.record.best(self.goal) is epoch):
            self._put(BEST, {"epoch": epoch["epoch"], "model": self.model.state_dict()})

    def _validate(self) -> dict[str, float]:
        # Statistics such as batch norm's differ by rank, and it is rank 0's that are saved.
        saved = self.model.state_dict().keys()
        for name, buffer in self.model.named_buffers():
            if name in saved:
                distributed.broadcast(
                    torch.view_as_real(buffer) if buffer.is_complex() else buffer, 0
                )
        self.model.eval()
        self._seed(self.train.epoch)
        with torch.no_grad():
            gathered = self.guard.gather(self.guard.attempt(self._run_validation))
            ranks = [one_pass for one_pass in gathered if one_pass is not None]
            measured = self.guard.attempt(lambda: self._measure(ranks)) if self.rank == 0 else None
        metrics = self.guard.gather(measured)[0]
        assert metrics is not None
        return metrics

    def _run_validation(self) -> ValidationPass:
        earlier_failures = len(self.val.skipped)
        parts = [self.objective.outcomes(self.model, batch) for batch in self.val]
        return ValidationPass(parts, self.val.skipped[earlier_failures:])

    def _measure(self, ranks: list[ValidationPass]) -> dict[str, float]:
        parts = [part for rank in ranks for part in rank.parts]
        skipped = [failure for rank in ranks for failure in rank.skipped]
        misses = self.objective.misses("val", skipped, self.objective)
        metrics = self.objective.evaluate([*parts, misses]).metrics
        if self.goal.metric not in metrics:
            metrics |= self.objective.whole_split_metrics(self.model, "val", self.device)
        if self.goal.score(metrics) == -math.inf:
            raise RunError(f"its {self.goal.metric} was NaN after epoch {self.train.epoch}")
        return metrics

    def _waited(self) -> float:
        return sum(loader.stats["wait_seconds"] for loader in self.loaders)

    def _put(self, name: str, content: dict[str, Any]) -> None:
        storage.write_bytes(self.trial.path(name), encode_checkpoint(content))

    def _save(self) -> None:
        if self.rank:
            return
        now = time.perf_counter()
        waited = self._waited()
        seconds = self.record.seconds
        then, waited_then = self._timed or (now, waited)
        seconds["training"] = seconds.get("training", 0) + now - then
        seconds["waiting"] = seconds.get("waiting", 0) + waited - waited_then
        self._timed = (now, waited)
        self._saved = time.monotonic()
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.learner.optimizer.state_dict(),
            "scaler": self.learner.scaler.state_dict(),
            "curve": vars(self.curve),
            "loader": self.train.state_dict(),
            "losses": self.losses,
            "history": self.record.history,
            "seconds": seconds,
        }
        self._put(CHECKPOINT, state)
        self.curve.write(self.trial)
        self.trial.write(self.record)

    def _restore(self) -> None:
        uri = self.trial.path(CHECKPOINT)
        if storage.stat(uri) is None:
            return
        state = decode_checkpoint(uri, storage.read_bytes(uri))
        self.model.load_state_dict(state["model"])
        self.learner.optimizer.load_state_dict(state["optimizer"])
        self.learner.scaler.load_state_dict(state.get("scaler", {}))
        self.curve = Curve(**state.get("curve", vars(self.curve)))
        self.train.load_state_dict(state["loader"])
        self.losses = state["losses"]
        self.record.history = state["history"]
        self.record.seconds = state["seconds"]


def train_in_process(
    trial: Trial, deadline: float, falls_behind: Callable[[TrialRecord], bool]
) -> None:
    """For `num_workers: 0`. How it ends appears in its record."""

    def is_late() -> bool:
        return time.time() > deadline

    trial.begin()
    with _as_one_worker(trial.context.budget.use_gpu) as device:
        for failures in itertools.count(1):
            try:
                TrainingLoop(_with_fresh_params(trial), device, is_late, falls_behind).run()
                return
            except BdbQuit:
                raise
            except Exception as error:
                if failures > trial.context.config.max_failures or not may_pass(error):
                    trial.update(status="failed", error=describe(error))
                    return


def _with_fresh_params(trial: Trial) -> Trial:
    """A parameter may be a module, which a trial trains in place."""
    params = {**trial.recipe.params, **copy.deepcopy(trial.recipe.model_params)}
    return dataclasses.replace(trial, recipe=Recipe(trial.recipe.factory, params))


@contextlib.contextmanager
def _as_one_worker(use_gpu: bool) -> Iterator[torch.device]:
    """A process group of one rank, as a Train worker has. Torch's global state is put back."""
    if distributed.is_initialized() and distributed.get_world_size() > 1:
        raise ConfigError(
            "`num_workers: 0` trains in this process alone, and it is one rank of several. Run "
            "the sweep without torchrun, or set `num_workers` to 1 or more."
        )
    gpus = [torch.cuda.current_device()] if use_gpu else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        if not distributed.is_initialized():
            stack.callback(setattr, sys, "excepthook", sys.excepthook)  # torch adds a prefix
            backend = "nccl" if use_gpu else "gloo"
            store = distributed.HashStore()
            distributed.init_process_group(backend, store=store, rank=0, world_size=1)
            stack.callback(distributed.destroy_process_group)
        yield torch.device("cuda", gpus[0]) if use_gpu else torch.device("cpu")
