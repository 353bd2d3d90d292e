"""The loader's promises, tested in the same way for every kind."""

import itertools
import json
import os
import subprocess
import sys

import pytest
import ray
from helpers import epoch, plain
from kinds import KINDS

import raydata

SIZE = 6


@pytest.fixture(scope="module", params=KINDS)
def case(request, cluster, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp(request.param), KINDS[request.param]
    (folder / "raw").mkdir()
    return raydata.ingest(kind.config(folder / "raw"), folder / "store"), kind.samples


def take(loader, steps):
    endless = itertools.chain.from_iterable(itertools.repeat(loader))
    return list(itertools.islice(endless, steps))


def run(case, ranks, steps, state=None, **options):
    """Each step's samples, joined in rank order, and each rank's state afterwards."""
    data, samples = case
    shares, states = [], []
    for rank in range(ranks):
        options = {"num_actors": 0, "seed": 7} | options
        with raydata.Loader(data, SIZE, rank=rank, world_size=ranks, **options) as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            shares.append([samples(batch) for batch in take(loader, steps)])
            states.append(loader.state_dict())
    return [list(itertools.chain(*step)) for step in zip(*shares, strict=True)], states


def steps_of(case, **options):
    return len(raydata.Loader(case[0], SIZE, **options))


def test_any_number_of_actors_gives_the_same_bytes(case):
    steps, runs = 2 * steps_of(case), []
    for actors in (0, 1, 2):
        with raydata.Loader(case[0], SIZE, num_actors=actors) as loader:
            runs.append(plain(take(loader, steps)))
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize("shuffle", [True, False])
def test_ranks_joined_in_order_give_the_same_batches(case, shuffle):
    options = {"shuffle": shuffle, "drop_last": False}
    steps = steps_of(case, **options) + 2
    alone, _ = run(case, 1, steps, **options)
    for ranks in (2, 3, 6):
        assert run(case, ranks, steps, **options)[0] == alone


def test_resume_at_every_step_continues_exactly(case):
    steps = steps_of(case) + 3
    whole, _ = run(case, 1, steps)
    for stop in range(steps):
        _, (state,) = run(case, 1, stop)
        assert run(case, 1, steps - stop, state)[0] == whole[stop:]


def test_resume_from_two_ranks_on_three_repeats_no_sample(case):
    steps = 2 * steps_of(case)
    before, states = run(case, 2, 2)
    assert states[0] == states[1]
    assert before + run(case, 3, steps - 2, states[1])[0] == run(case, 1, steps)[0]


def test_an_epoch_holds_each_sample_once_and_counts_them(case):
    data, samples = case
    seen = {}
    for shuffle in (False, True):
        with raydata.Loader(data, SIZE, shuffle=shuffle, drop_last=False, num_actors=0) as loader:
            steps = [(samples(batch), loader.global_count) for batch in loader]
        assert len(steps) == len(loader)
        assert all(len(batch) == count for batch, count in steps)
        seen[shuffle] = [repr(s[0]) for batch, _ in steps for s in batch if s[0] is not None]
    assert len(set(seen[True])) == len(seen[True])
    assert seen[True] != seen[False]
    assert sorted(seen[True]) == sorted(seen[False])


def test_epochs_and_seeds_differ_but_unshuffled_passes_repeat(case):
    steps = steps_of(case)
    two, _ = run(case, 1, 2 * steps)
    assert two[:steps] != two[steps:]
    assert two[:steps] != run(case, 1, steps, seed=8)[0]
    steps = steps_of(case, shuffle=False)
    two, _ = run(case, 1, 2 * steps, shuffle=False)
    assert two[:steps] == two[steps:]


def test_a_share_may_be_empty_and_every_rank_takes_every_step(case):
    data, samples = case
    ranks = 600
    last = epoch(data, ranks, rank=ranks - 1, world_size=ranks, shuffle=False)
    assert len(last) == len(epoch(data, ranks, rank=0, world_size=ranks, shuffle=False))
    assert samples(last[-1]) == []


def test_a_reopened_store_verifies_and_replays(case):
    data, samples = case
    assert raydata.verify(data.uri) == []
    _, (state,) = run(case, 1, 1)
    assert run((raydata.open(data.uri), samples), 1, 2, state)[0] == run(case, 1, 3)[0][1:]


def test_to_dataset_has_rows(case):
    data, _ = case
    per_row = getattr(data.config, "clips_per_video", 1)
    assert len(data.to_dataset("train").take_all()) == data.splits["train"] * per_row


LATE_TRAINER = """
import sys, threading, raydata
from raydata.core.cluster import pool

pool.FIRST_STRETCH = 1
loader = raydata.Loader(raydata.open(sys.argv[1]), int(sys.argv[2]))
next(iter(loader))

def train():
    threading.main_thread().join()
    loader.set_epoch(1)
    print(sum(1 for _ in range(12) for _ in loader))

threading.Thread(target=train).start()
"""


def test_a_trainer_thread_gets_its_batches_after_the_main_thread_returns(case):
    command = [sys.executable, "-c", LATE_TRAINER, case[0].uri, str(SIZE)]
    env = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180, check=True)
    assert done.stdout.split() == [str(12 * steps_of(case))], done.stderr
