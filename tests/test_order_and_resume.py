"""The loader's promises, tested in the same way for every kind."""

import functools
import itertools
import json
import os
import subprocess
import sys

import pytest
import ray
from helpers import epoch, ingest, plain
from kind_cases import (
    KINDS,
    LOCAL_GRAPHS,
    RECOMMENDERS,
    ROBOTS,
    VIDEO_RECIPES,
    WINDOWS,
    NoisyDataset,
    dataset_samples,
    documented_kind_installed,
)

import raydata
from raydata import ext

SIZE = 6
STORED = KINDS | VIDEO_RECIPES | LOCAL_GRAPHS | RECOMMENDERS | ROBOTS | {"windows": WINDOWS}
DATASET = "from_dataset"

pytestmark = pytest.mark.usefixtures("spare_decoder")


def cases(names=(*STORED, DATASET), **marks):
    """These cases, some of them with a mark, as in `slow=["video"]`."""
    marks["slow"] = [*marks.get("slow", ()), *VIDEO_RECIPES]
    parameters = [
        pytest.param(name, marks=[getattr(pytest.mark, m) for m in marks if name in marks[m]])
        for name in names
    ]
    return pytest.mark.parametrize("name", parameters)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Gives a kind's config and its store, which is made once and without Ray."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        (folder / "raw").mkdir()
        config = STORED[name].config(folder / "raw")
        return config, ingest(config, folder / "store")

    with documented_kind_installed(tmp_path_factory.mktemp("site")):
        yield make


@pytest.fixture(params=cases().args[1])
def name(request):
    return request.param


@pytest.fixture
def case(name, stored):
    if name == DATASET:
        return raydata.from_dataset(NoisyDataset()), dataset_samples
    return stored(name)[1], STORED[name].samples


def take(loader, steps):
    endless = itertools.chain.from_iterable(itertools.repeat(loader))
    return list(itertools.islice(endless, steps))


def run(case, ranks, steps, state=None, **options):
    """Each step's samples, joined in rank order, and each rank's state afterwards."""
    data, samples = case
    per_rank = []
    states = []
    for rank in range(ranks):
        options = {"num_actors": 0, "seed": 7} | options
        with raydata.Loader(data, SIZE, rank=rank, world_size=ranks, **options) as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            per_rank.append([samples(batch) for batch in take(loader, steps)])
            states.append(loader.state_dict())
    return [list(itertools.chain(*step)) for step in zip(*per_rank, strict=True)], states


def steps_of(case, **options):
    return len(raydata.Loader(case[0], SIZE, **options))


@cases(STORED, slow=["raw clips"])
def test_ray_ingests_and_loads_what_one_process_does(name, stored, cluster, tmp_path):
    config, alone = stored(name)
    data = raydata.ingest(config, tmp_path / "store", progress=False)
    assert data.fingerprint == alone.fingerprint
    spec = ext.EpochSpec(split="train", seed=0, global_batch_size=1, shuffle=True, drop_last=True)
    # Rows go through actors only for a transform.
    by_sample = isinstance(data.source(spec), ext.SampleSource)
    transform = (lambda sample, rng: sample) if by_sample else None
    with raydata.Loader(data, SIZE, transform=transform) as loader:
        assert plain(list(loader)) == plain(epoch(alone, SIZE))
        assert bool(loader.num_actors) == by_sample


@cases([DATASET])
def test_actors_load_a_dataset_as_one_process_does(case, cluster):
    assert run(case, 1, 3, num_actors=None) == run(case, 1, 3)


@pytest.mark.slow
@cases(oldest_ray=["video"])
def test_any_number_of_actors_gives_the_same_bytes(case, cluster):
    steps = 2 * steps_of(case)
    runs = []
    for actors in (0, 1, 2):
        with raydata.Loader(case[0], SIZE, num_actors=actors) as loader:
            runs.append(plain(take(loader, steps)))
    assert runs[0] == runs[1] == runs[2]


@cases(slow=["video"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_ranks_joined_in_order_give_the_same_batches(case, shuffle):
    options = {"shuffle": shuffle, "drop_last": False}
    steps = steps_of(case, **options) + 2
    alone, _ = run(case, 1, steps, **options)
    for ranks in (2, 3, 6):
        assert run(case, ranks, steps, **options)[0] == alone


@cases(slow=["video"])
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


@cases(["segments"])
def test_crops_for_evaluation_are_the_same_on_any_ranks_and_after_a_resume(case):
    case = case[0].with_options(crops_per_clip=3), case[1]
    whole, _ = run(case, 1, 9, shuffle=False)
    before, states = run(case, 3, 2, shuffle=False)
    assert before + run(case, 6, 7, states[0], shuffle=False)[0] == whole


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


def test_a_ranks_slice_may_be_empty_and_every_rank_takes_every_step(case):
    data, samples = case
    ranks = 600
    last = epoch(data, ranks, rank=ranks - 1, world_size=ranks, shuffle=False)
    assert len(last) == len(epoch(data, ranks, rank=0, world_size=ranks, shuffle=False))
    assert samples(last[-1]) == []


@cases(STORED)
def test_a_reopened_store_verifies_and_replays(case):
    data, samples = case
    assert raydata.verify(data.uri) == []
    _, (state,) = run(case, 1, 1)
    assert run((raydata.open(data.uri), samples), 1, 2, state)[0] == run(case, 1, 3)[0][1:]


@pytest.mark.slow
def test_to_dataset_has_rows(case, cluster):
    data, _ = case
    per_row = getattr(data.config, "clips_per_video", 1)
    assert len(data.to_dataset("train").take_all()) == data.splits["train"] * per_row


LATE_TRAINER = """
import sys, threading, raydata

loader = raydata.Loader(raydata.open(sys.argv[1]), int(sys.argv[2]))
next(iter(loader))

def train():
    threading.main_thread().join()
    loader.set_epoch(1)
    print(sum(1 for _ in range(12) for _ in loader))

threading.Thread(target=train).start()
"""


@pytest.mark.slow
@cases([*KINDS, "windows"])
def test_a_trainer_thread_gets_its_batches_after_the_main_thread_returns(case, cluster):
    command = [sys.executable, "-c", LATE_TRAINER, case[0].uri, str(SIZE)]
    env = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180, check=True)
    assert done.stdout.split() == [str(12 * steps_of(case))], done.stderr


#: The documented kind of another package does not name its samples.
NAMED = [name for name in (*STORED, DATASET) if name != "windows"]


def ids_by_step(loader):
    return [loader.samples(0, step)["sample_id"].to_pylist() for step in range(len(loader))]


@cases(NAMED)
def test_an_exclusion_replaces_its_samples_and_moves_no_other(case):
    with raydata.Loader(case[0], SIZE, seed=7, num_actors=0) as loader:
        steps = min(len(loader), 4)
        before = list(itertools.chain(*ids_by_step(loader)[:steps]))
        excluded = {before[0], before[-1]}
        loader.exclude(excluded)
        after = list(itertools.chain(*ids_by_step(loader)))
        state = loader.state_dict()
    assert not excluded & set(after)
    assert [old in excluded for old in before] == [
        a != b for a, b in zip(before, after, strict=False)
    ]
    plain_run, changed = (run(case, 1, steps, start)[0] for start in (None, state))
    assert run(case, 2, steps, state)[0] == changed
    pairs = list(zip(itertools.chain(*plain_run), itertools.chain(*changed), strict=True))
    kept = [pair for pair, old in zip(pairs, before, strict=True) if old not in excluded]
    assert pairs[0][0] != pairs[0][1]
    if case[0].kind != "graph":  # where a step's seeds are hidden from each other
        assert all(old == new for old, new in kept)


@cases(NAMED)
def test_an_unshuffled_pass_leaves_excluded_samples_out(case):
    data, samples = case
    with raydata.Loader(data, SIZE, shuffle=False, num_actors=0) as loader:
        first = loader.samples(0, 0)["sample_id"].to_pylist()
        loader.exclude(first[0])
        batch = next(iter(loader))
        kept = [number for number in first if number != first[0]]
        assert loader.samples()["sample_id"].to_pylist() == kept
        assert len(samples(batch)) == loader.local_count == loader.global_count == len(kept)
        assert loader.skipped == []
