"""One Ray Data execution that maps tickets to results, in order, a bounded distance ahead.

Ray Data's public API limits read-ahead only in bytes, and cannot stop an execution from another
thread. This module is the one place that goes beneath it.
"""

import atexit
import contextlib
import pickle
import threading
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray import cloudpickle
from ray.data._internal.execution.backpressure_policy import (
    ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY,
    BackpressurePolicy,
)
from ray.util.debug import log_once

from raydata.core.cluster.nodes import cluster_cpus, in_turn
from raydata.core.cluster.tasks import Shipped

# `max_restarts` and placement have no other way in yet, and users can do nothing about that.
warnings.filterwarnings("ignore", "`ray_remote_args(_fn)?` is deprecated", module=__name__)

_KEY = "raydata.execution"
_running: "weakref.WeakValueDictionary[str, Execution]" = weakref.WeakValueDictionary()


class Execution:
    """Starts its actors at once, and runs only as many tickets as `allowed` says."""

    def __init__(
        self,
        work: Callable[[Any], Any],
        tickets: Sequence[Any],
        actors: int,
        cpus: float,
        first: int,
    ) -> None:
        cluster_cpus()  # waits for a node, if the last one has gone
        self.tickets = tickets
        self.allowed = 0
        self._lock = threading.Lock()
        self._stopped = False
        self.actors: set[Any] = set()
        key = uuid.uuid4().hex
        _running[key] = self
        blocks = [pa.table({"ticket": [cloudpickle.dumps(t)]}) for t in enumerate(tickets)]
        dataset = ray.data.from_blocks(blocks)
        context = dataset.context  # a copy: the caller's settings stay as they are
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        log_once("ray_data_progress_manager_disabled")  # spares the console a notice about that
        context.print_on_execution_start = False
        context.execution_no_progress_timeout_s = -1  # a consumer may pause for hours
        context.target_max_block_size = None
        context.issue_detectors_config.detectors = []
        context.set_config(_KEY, key)
        context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [_Window])
        self._dataset = dataset.map_batches(
            RaydataActor,
            fn_constructor_args=(Shipped(work),),
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=actors, max_tasks_in_flight_per_actor=2),
            num_cpus=cpus,
            # Ray would retry a ticket that kills its actor forever. The caller counts restarts.
            max_restarts=0,
            ray_remote_args_fn=None if cpus else in_turn(first),
        )
        self._executor = self._dataset._create_executor()
        self._bundles = self._dataset._build_bundle_iterator(self._executor)
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)  # registered after Ray's own handler, so it runs before it

    def __iter__(self) -> Iterator[Any]:
        blocks = (ray.get(ref) for bundle in self._bundles for ref in bundle.block_refs)
        for expected in range(len(self.tickets)):
            block = next(blocks, None)
            number, result, error = (None, None, None) if block is None else _unpack(block)
            if number != expected:  # a result was lost with its actor, or the execution stopped
                raise ray.exceptions.WorkerCrashedError
            if error is not None:
                raise error
            yield result

    def stop(self) -> None:
        with self._lock:
            if not self._stopped and ray.is_initialized():
                self._stopped = True
                self._executor.shutdown(force=True)
                # An execution that ended by itself leaves its actors to the garbage collector.
                for actor in list(self.actors):
                    ray.kill(actor)


def _stop_all() -> None:
    for execution in list(_running.values()):
        with contextlib.suppress(Exception):
            execution.stop()


class _Window(BackpressurePolicy):
    def can_add_input(self, op: Any) -> bool:
        execution = _running.get(self._data_context.get_config(_KEY))
        if execution is None:
            return False
        if pool := getattr(op, "_actor_pool", None):
            execution.actors.update(pool._running_actors, pool._pending_actors.values())
        return bool(op.metrics.num_inputs_received < execution.allowed)


class RaydataActor:
    def __init__(self, work: Shipped) -> None:
        self._work = work

    def __call__(self, block: pa.Table) -> pa.Table:
        number, ticket = pickle.loads(block["ticket"][0].as_py())
        return _pack((number, *self._work.attempt(ticket)))


def _pack(value: Any) -> pa.Table:
    """A one-row block. Arrays are copied once, and one that occurs twice is stored once."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    parts = [np.frombuffer(b.raw(), np.uint8) for b in (pickle.PickleBuffer(head), *buffers)]
    offsets = np.cumsum([0, *map(len, parts)])
    data = pa.allocate_buffer(int(offsets[-1]))
    np.concatenate(parts, out=np.frombuffer(data, np.uint8))
    values = pa.Array.from_buffers(
        pa.large_binary(), len(parts), [None, pa.py_buffer(offsets), data]
    )
    return pa.table({"parts": pa.LargeListArray.from_arrays([0, len(parts)], values)})


def _unpack(block: pa.Table) -> Any:
    head, *buffers = (memoryview(part.as_buffer()) for part in block["parts"][0].values)
    return pickle.loads(head, buffers=[buffer.toreadonly() for buffer in buffers])
