"""Long work with a user's model, as a `map_batches` of Ray Data on CPU or GPU actors.

Unlike the dispatcher's actors, these may reserve GPUs, and they end with the work. Each ticket is
first prepared, as by decoding, and then worked on. With GPUs, actors on the CPUs prepare.
"""

import functools
import math
import pickle
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from raydata.core.cluster import nodes, runtime
from raydata.core.cluster.pool import MAX_DEATHS_WITHOUT_PROGRESS, Outcome, SerializedFunction
from raydata.core.errors import ConfigError, RunError
from raydata.core.io import storage
from raydata.core.order.hashing import checksum

#: The results of a block arrive together, so this sets how often progress is seen.
_MAX_BLOCKS = 4096
_OUTCOME = "outcome"


def count_actors(num_actors: int | None, num_gpus: float) -> int:
    """The actors that will work. This starts Ray, and waits for a GPU if one may come."""
    cpus = nodes.cluster_cpus()
    if not num_gpus:
        return num_actors or cpus
    if num_gpus > 1 and num_gpus % 1:
        raise ConfigError(f"num_gpus={num_gpus:g} must be whole if it is above 1.")
    if not nodes.wait_for([{"GPU": num_gpus}], "an actor"):
        raise ConfigError(
            f"No node has num_gpus={num_gpus:g} GPUs. Add one, or set it to 0 to use the CPUs."
        )
    return num_actors or sum(math.floor(node.gpus / num_gpus + 1e-6) for node in nodes.capacity())


def map_on_actors(
    prepare: Callable[[Any], Iterable[Any]],
    work: Callable[[Iterable[Any]], Any],
    tickets: Sequence[Any],
    *,
    actors: int,
    num_gpus: float,
    scratch: str,
) -> Generator[Any, None, None]:
    """`work(prepare(ticket))` for each ticket, in any order. Each actor keeps its copy of both.

    `scratch` is an empty folder that all of them can write to.
    """
    runtime.ensure_ray_data()
    import ray.data

    blocks = min(len(tickets), _MAX_BLOCKS)
    parts = (tickets[first::blocks] for first in range(blocks))
    dataset = ray.data.from_arrow([_table((ticket, None) for ticket in part) for part in parts])
    dataset.context.enable_progress_bars = False
    dataset.context.execution_no_progress_timeout_s = -1  # a model may take long to load
    actors = min(actors, blocks)
    stage = functools.partial(_stage, scratch)
    on_cpus = {"num_cpus": nodes.cpus_for_a_task(), **nodes.off_the_head()}
    if num_gpus:
        decoders = min(nodes.cluster_cpus(), blocks)
        dataset = stage(dataset, functools.partial(_in_turn, prepare, list), decoders, on_cpus)
        dataset = stage(dataset, work, actors, {"num_cpus": 0, "num_gpus": num_gpus})
    else:
        dataset = stage(dataset, functools.partial(_in_turn, prepare, work), actors, on_cpus)
    try:
        for block in dataset.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for result, error in _outcomes(block):
                if error is not None:
                    raise error
                yield result
    except ray.exceptions.RayError as error:
        raise RunError(f"Ray's actors failed. Finished work is kept. Ray said: {error}") from error


def _in_turn(first: Callable[[Any], Any], second: Callable[[Any], Any], ticket: Any) -> Any:
    return second(first(ticket))


def _stage(
    scratch: str, dataset: Any, work: Callable[[Any], Any], actors: int, resources: dict[str, Any]
) -> Any:
    import ray.data

    return dataset.map_batches(
        RaydataBatchActor,
        fn_constructor_args=(SerializedFunction(work), scratch),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=actors, max_tasks_in_flight_per_actor=2),
        **resources,
    )


def _table(outcomes: Iterable[Outcome]) -> pa.Table:
    """Only this pipeline's own values are pickled. Errors travel too, and so keep their type."""
    pickles = [pickle.dumps(outcome, pickle.HIGHEST_PROTOCOL) for outcome in outcomes]
    return pa.table({_OUTCOME: pa.array(pickles, pa.large_binary())})


def _outcomes(block: pa.Table) -> Iterator[Outcome]:
    return (pickle.loads(cell.as_buffer()) for cell in block[_OUTCOME])


class RaydataBatchActor:
    def __init__(self, work: SerializedFunction, scratch: str) -> None:
        import ray

        self._work = work
        self._scratch = scratch
        self._has_died = ray.get_runtime_context().was_current_actor_reconstructed

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for value, error in _outcomes(block):
            if error is None and self._has_died:
                error = self._count_attempt(block)
            yield _table([self._work.attempt(value) if error is None else (None, error)])

    def _count_attempt(self, block: pa.Table) -> RunError | None:
        """Ray Data would restart an actor for ever, and give it the same work."""
        folder = storage.join(self._scratch, checksum(block[_OUTCOME][0].as_buffer()))
        storage.write_bytes(storage.join(folder, uuid.uuid4().hex), b"")
        if len(storage.list_names(folder)) < MAX_DEATHS_WITHOUT_PROGRESS:
            return None
        return RunError(
            "Ray actors died again and again on the same work. If memory ran out, lower "
            "`batch_size` or num_actors. If a function of yours crashes, find it with "
            "num_actors=0. Finished work is kept."
        )
