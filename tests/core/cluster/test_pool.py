"""The ordered map, and the pipeline beneath it."""

import itertools
import os
import subprocess
import sys
import time

import pytest

import raydata
from raydata.core.cluster.pool import ActorPool, TaskPool

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

POOLS = {
    "actors": lambda work: ActorPool(work, actors=2, ahead=6),
    "tasks": lambda work: TaskPool(work, workers=2, ahead=6),
}


@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_results_and_errors_come_in_order_and_tickets_are_drawn_a_bounded_way_ahead(pool):
    def work(number):
        time.sleep(0.2 if number % 5 == 0 else 0)
        if number == 12:
            raise raydata.InputError("twelve")
        return number

    tickets = itertools.count()
    seen = []
    with pytest.raises(raydata.InputError, match="twelve"):
        seen.extend(pool(work).map(tickets))
    assert seen == list(range(12))
    assert next(tickets) <= 12 + 6


@pytest.mark.oldest_ray
@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_a_death_loses_no_result(pool, tmp_path):
    def work(number):
        if number == 7 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return number

    assert list(pool(work).map(range(20))) == list(range(20))
    assert (tmp_path / "died").exists()


def test_streams_share_the_actors_and_outlive_the_dispatcher():
    from raydata.core.cluster import dispatcher

    first, second = (
        ActorPool(lambda number: (number, os.getpid()), actors=1, ahead=2).map(range(10))
        for _ in range(2)
    )
    before = [next(first), next(second)]
    assert before[0] == before[1]
    dispatcher.stop()
    after = [list(first), list(second)]
    assert [[number for number, _ in results] for results in after] == [list(range(1, 10))] * 2
    assert after[0][-1] == after[1][-1] != (9, before[0][1])


def test_a_reservation_that_no_node_can_hold_is_refused():
    with pytest.raises(raydata.ConfigError, match="cpus_per_actor=64"):
        next(ActorPool(abs, actors=1, ahead=1, cpus_per_actor=64).map([1]))


RESTART = """
import time, ray
from raydata.core.cluster.pool import ActorPool

for _ in range(2):
    print(list(ActorPool(abs, actors=1, ahead=2).map([-1, -2])))
    ray.shutdown()
    time.sleep(1)
    print(ray.is_initialized())
"""


def test_ray_may_be_shut_down_and_started_again_while_the_actors_wait():
    done = subprocess.run([sys.executable, "-c", RESTART], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[1, 2]", "False"] * 2, done.stderr
    assert done.returncode == 0
