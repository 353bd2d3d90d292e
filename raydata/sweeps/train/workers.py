"""Torch trials on Ray Train workers, which stay from one trial to the next."""

import contextlib
import functools
import gc
import importlib
import logging
import math
import tempfile
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from typing import NamedTuple

import ray.train
import torch
from ray.exceptions import RayActorError
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device
from ray.util.placement_group import (
    PlacementGroup,
    get_current_placement_group,
    placement_group,
    remove_placement_group,
)
from torch import distributed

from raydata.core.cluster import runtime, switches
from raydata.core.cluster.pool import SerializedFunction
from raydata.core.errors import RunError
from raydata.core.io import storage
from raydata.core.threads import in_thread
from raydata.sweeps.config import SweepConfig
from raydata.sweeps.resources import Budget, describe_workers
from raydata.sweeps.train import learning
from raydata.sweeps.train.mailbox import Channel, Mailbox, Signals
from raydata.sweeps.train.training import TrainingLoop
from raydata.sweeps.train.trials import Epoch, SweepContext, Trial, TrialRecord, plain

_MAX_FAILED_STARTS = 5
#: How long one wait for a signal lasts, before the waiter looks at anything else.
_SIGNAL_SECONDS = 0.5
#: The other ranks wait for rank 0 in a collective call, which fails after half an hour.
_IDLE_SECONDS = 300


class _Search(NamedTuple):
    """What the workers learn of the search, which may begin after they have started."""

    trial_of: SerializedFunction
    deadline: float


class _SpareWorkersFailed(Exception):
    """Stands for Train's error, which was raised in the sweep's own process."""


_FAILURES = (ray.train.TrainingFailedError, RayActorError, _SpareWorkersFailed)


class TrainWorkers:
    """Runs one trial after another on the workers of one `TorchTrainer.fit`.

    Most of a worker's start is importing torch, which the later trials are spared. When the workers
    die, or have left to make room for others, it starts new ones.
    """

    def __init__(
        self,
        trial_of: Callable[[str], Trial],
        channel: Channel,
        scratch: str,
        deadline: float = math.inf,
        max_wait_seconds: float = math.inf,
    ) -> None:
        """`trial_of` turns a ticket into its trial. `max_wait_seconds` limits a wait for room."""
        channel.keep(_Search(SerializedFunction(trial_of), deadline))
        self._channel = channel
        self._scratch = scratch
        self._deadline = deadline
        self._max_wait_seconds = max_wait_seconds
        self._fit: Future[None] | None = None
        if channel.read().has_workers:
            self._fit = in_thread(functools.partial(_follow_spare_fit, channel), "raydata-train")

    def train(self, trial: Trial, ticket: str) -> Iterator[list[Epoch]]:
        """Train from the trial's checkpoint, until it is done, stopped or out of time.

        This yields its history whenever that has grown, and closing the generator stops the
        trial. How it ends appears in its record.
        """
        start = time.perf_counter()
        before = trial.begin()
        try:
            yield before.history
            yield from self._train_with_restarts(trial, ticket)
        except GeneratorExit:
            self._stop(trial)
        if not trial.context.config.reuse_workers:
            self.dismiss()
        seconds = trial.read().seconds
        trained = seconds.get("training", 0) - before.seconds.get("training", 0)
        trial.update(seconds=seconds | {"overhead": time.perf_counter() - start - trained})

    def dismiss(self) -> None:
        """Returns once the workers' room is free."""
        if self._fit and not self._fit.done():
            self._channel.post(phase="dismissed")
            wait([self._fit])

    def _train_with_restarts(self, trial: Trial, ticket: str) -> Iterator[list[Epoch]]:
        """Train would count failures over all trials of a fit, so they are counted here."""
        failures = 0
        failed_starts = 0
        cause = None
        while cause is None:
            self._channel.post(
                phase="assigned", ticket=ticket, history=[], trial_is_stopped=False, fault=None
            )
            if self._channel.read().is_stopped or not self._start_workers(trial):
                return
            try:
                was_taken = yield from self._follow()
                if was_taken:
                    return
            except ray.train.ControllerError as error:
                # After a lost node there may be no room, which is no fault of the trial's.
                if self._has_room(trial.context):
                    failed_starts += 1
                if failed_starts == _MAX_FAILED_STARTS:
                    cause = f"its workers cannot be started:\n{error}"
            except _FAILURES as error:
                failures += 1
                cause = self._channel.read().fault
                if cause is None and failures > trial.context.config.max_failures:
                    cause = f"its workers failed {failures} times:\n{error}"
        trial.update(status="failed", error=cause)

    def _follow(self) -> Generator[list[Epoch], None, bool]:
        """Returns False if the workers left without taking the trial. Raises what Train raises."""
        assert self._fit is not None
        epochs = 0
        while True:
            fit_has_ended = self._fit.done()
            signals = self._wait_for_news(epochs, 0 if fit_has_ended else _SIGNAL_SECONDS)
            if signals.phase == "idle":
                return True
            if fit_has_ended:
                self._fit.result()
                return False
            if len(signals.history) > epochs:
                epochs = len(signals.history)
                yield signals.history

    def _wait_for_news(self, epochs: int, seconds: float) -> Signals:
        def has_news(signals: Signals) -> bool:
            return signals.phase == "idle" or len(signals.history) > epochs

        return self._channel.read(has_news, seconds)

    def _stop(self, trial: Trial) -> None:
        """Returns once the workers have saved a checkpoint, or have died."""
        if self._fit and not self._fit.done():
            self._channel.post(trial_is_stopped=True)
            with contextlib.suppress(*_FAILURES):
                for _ in self._follow():
                    pass
        if trial.read().status == "unfinished":
            trial.update(status="stopped")

    def _start_workers(self, trial: Trial) -> bool:
        """Does nothing if the last trial's are still there. False if there was no room in time."""
        if self._fit and not self._fit.done():
            return True
        if not self._has_room(trial.context) and not self._wait_for_room(trial):
            return False
        # `fit` blocks, and on the main thread it would take over Ctrl-C.
        self._fit = in_thread(functools.partial(self._run_trainer, trial.context), "raydata-train")
        return True

    def _run_trainer(self, context: SweepContext) -> None:
        self._channel.post(has_workers=True)
        try:
            _fit(context.config, context.budget, self._channel, self._scratch, is_spare=False)
        finally:
            self._channel.post(has_workers=False)

    @contextlib.contextmanager
    def _asking_for_room(self, context: SweepContext) -> Iterator[PlacementGroup]:
        """While the group is pending, an autoscaler sees the demand."""
        earlier_group = self._channel.read().workers_group
        if earlier_group:
            remove_placement_group(earlier_group)
        self._channel.mailbox.remove_orphaned_groups()
        group = placement_group([context.budget.worker_resources] * context.config.num_workers)
        try:
            self._channel.post(workers_group=group)
            yield group
        finally:
            remove_placement_group(group)

    def _has_room(self, context: SweepContext) -> bool:
        with self._asking_for_room(context) as group:
            return bool(group.wait(1))

    def _wait_for_room(self, trial: Trial) -> bool:
        """False if the trial is stopped, or its time ends, before its workers fit."""
        budget = trial.context.budget
        workers = trial.context.config.num_workers
        trial.note_waiting(describe_workers(workers, budget.worker_cpus, budget.use_gpu))
        give_up = min(self._deadline, time.time() + self._max_wait_seconds)
        with self._asking_for_room(trial.context) as group:
            while not group.wait(1):
                if self._channel.read().is_stopped or time.time() > give_up:
                    return False
                self._channel.mailbox.remove_orphaned_groups()
        trial.update(error=None)
        return True


def start_spare_workers(config: SweepConfig, budget: Budget, mailbox: Mailbox) -> None:
    """Start the first trial's workers from the sweep's own process, which goes on meanwhile."""
    runtime.log_to_file(logging.getLogger("ray.train"))

    def run() -> None:
        channel = mailbox.open_spare_channel()
        failure = None
        try:
            # A sweep that fails early deletes its own scratch folder before this fit ends.
            with tempfile.TemporaryDirectory(prefix="raydata-") as scratch:
                _fit(config, budget, channel, scratch, is_spare=True)
        except ray.train.ControllerError:
            pass  # they did not start, so the trial starts its own
        except Exception as error:
            failure = str(error)
        with contextlib.suppress(RunError):  # the sweep has ended
            channel.post(has_workers=False, failure=failure)

    in_thread(run, "raydata-train")


def _follow_spare_fit(channel: Channel) -> None:
    """Ends as the fit in the sweep's own process does."""
    signals = channel.read()
    while signals.has_workers:
        signals = channel.read(lambda signals: not signals.has_workers, _IDLE_SECONDS)
    if signals.failure is not None:
        raise _SpareWorkersFailed(signals.failure)


def _fit(
    config: SweepConfig, budget: Budget, channel: Channel, scratch: str, *, is_spare: bool
) -> None:
    filesystem, path = storage.locate(scratch)
    failures = FailureConfig(max_failures=0, controller_failure_limit=0)  # type: ignore[call-arg]
    serve = functools.partial(_serve, channel, is_spare)
    trainer = TorchTrainer(
        # No `train_loop_config`: Train's controller would unpickle it, and import raydata.
        lambda: serve(),
        scaling_config=ScalingConfig(
            num_workers=config.num_workers,
            use_gpu=budget.use_gpu,
            resources_per_worker=budget.worker_resources,
        ),
        run_config=RunConfig(
            name=f"{config.name}-{uuid.uuid4().hex[:12]}",
            storage_path=path,
            storage_filesystem=filesystem,
            failure_config=failures,
        ),
    )
    with switches.quick_train():
        trainer.fit()


def _serve(channel: Channel, is_spare: bool) -> None:
    """What each worker runs: one trial after another, until it is dismissed or makes room."""
    leads = ray.train.get_context().get_world_rank() == 0
    if leads:
        channel.post(workers_group=get_current_placement_group())
    if is_spare:
        importlib.import_module("torch._dynamo")  # the first optimizer would, for seconds
    may_leave = is_spare
    while True:
        shared = [_take_ticket(channel, may_leave) if leads else None]
        distributed.broadcast_object_list(shared, 0)
        (ticket,) = shared
        if ticket is None:
            return
        try:
            can_go_on = _train(ticket, channel)
        except (Exception, SystemExit) as error:
            if not learning.may_pass(error):
                channel.post(fault=learning.describe(error))
            raise RuntimeError(learning.describe(error)) from None
        if leads:
            channel.post(phase="idle")
        if not can_go_on:
            return
        may_leave = True
        gc.collect()
        torch.cuda.empty_cache()


def _take_ticket(channel: Channel, may_leave: bool) -> str | None:
    """None ends the workers. With `may_leave` they make way for anyone who needs room."""
    began = time.monotonic()
    while True:
        if may_leave and (_is_room_wanted() or time.monotonic() - began > _IDLE_SECONDS):
            return None
        signals = channel.read(lambda signals: signals.phase != "idle", _SIGNAL_SECONDS)
        if signals.phase == "dismissed" or signals.search_is_stopped:
            return None
        if signals.phase == "assigned":
            return signals.ticket


def _is_room_wanted() -> bool:
    """Any new placement group is pending for a moment, hence two looks."""
    pending = switches.pending_groups()
    if not pending:
        return False
    time.sleep(0.3)
    return bool(pending & switches.pending_groups())


def _train(ticket: str, channel: Channel) -> bool:
    """Returns whether the workers are fit for another trial."""
    # A copy unpickles anew, so no trial gets parameters that an earlier one has trained.
    trial_of, deadline = channel.kept()
    trial = trial_of(ticket)

    def should_stop() -> bool:
        return time.time() > deadline or channel.read().is_stopped

    def falls_behind(record: TrialRecord) -> bool:
        """The workers do not wait for the scheduler, whose answer comes as a stop."""
        if distributed.get_rank() == 0:
            channel.post(history=plain(record.history))
        return False

    device = get_device()
    dtype = torch.get_default_dtype()
    record = TrainingLoop(trial, device, should_stop, falls_behind).run()
    torch.set_default_dtype(dtype)
    # After some errors a process cannot use CUDA again.
    return record.status != "failed" or device.type != "cuda"
