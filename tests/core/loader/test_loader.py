"""The loader's place, rank, generators, threads and forks, mostly without Ray."""

import copy
import gc
import multiprocessing
import pickle
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import epoch, ingest, plain, wait_for
from kind_cases import KINDS, sequences_config, table_config
from torch.testing._internal.distributed.fake_pg import FakeStore

import raydata
from raydata.core.loader.rows import RowSource
from raydata.kinds.datasets.store import from_dataset

NUMBERS = from_dataset(range(23))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    return ingest(table_config(folder), folder / "store")


def numbers(**options):
    return raydata.Loader(NUMBERS, 4, **{"num_actors": 0} | options)


def first(loader):
    return plain(next(iter(loader)))


def draw():
    return [random.random(), np.random.normal(), torch.rand(()).item()]


def seed_all():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def test_seek_gives_the_batch_of_any_step():
    loader = numbers()
    whole = [plain(list(loader)) for _ in range(3)]
    for place in [(2, 4), (0, 0), (1, 3), (np.int64(1), np.int64(3))]:
        loader.seek(*place)
        assert plain(list(loader)) == whole[place[0]][place[1] :]
    for place, message in {(0, 5): "divmod", (-1, 0): "epoch=-1", (0, 1.5): "step=1.5"}.items():
        with pytest.raises(raydata.ConfigError, match=message):
            loader.seek(*place)


def test_a_break_goes_on_and_the_sampler_starts_again_unless_restored():
    whole = plain(list(numbers()))
    loader = numbers()
    assert [first(loader), first(loader)] == whole[:2]
    state = loader.state_dict()
    loader.set_epoch(0)
    assert first(loader) == whole[2]
    loader.sampler.set_epoch(0)
    assert first(loader) == whole[0]
    loader.load_state_dict(state)
    loader.sampler.set_epoch(0)
    assert plain(list(loader)) == whole[2:]


def test_the_rank_follows_a_group_that_comes_after_the_first_batch():
    loader = numbers()
    assert (len(loader), loader.state_dict()["step"], loader.world_size) == (5, 0, 1)
    first(loader)
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        assert plain(list(loader)) == plain(list(numbers(rank=1, world_size=2)))[1:]
        assert len(next(iter(numbers(world_size=1)))) == 4
    finally:
        torch.distributed.destroy_process_group()
    assert copy.copy(loader).world_size == 1


def test_the_rank_comes_from_torchruns_environment_before_there_is_a_group(monkeypatch):
    loader = numbers()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert first(loader) == first(numbers(rank=1, world_size=2))
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(raydata.ConfigError, match="does not split over 3 ranks"):
        first(loader)


def test_a_started_loader_is_pickled_with_its_place(table):
    loader = raydata.Loader(table, 6)
    first(loader)
    twin = pickle.loads(pickle.dumps(loader))
    assert twin.state_dict() == loader.state_dict()
    assert plain(list(twin)) == plain(list(loader))


def test_the_users_code_replays_and_leaves_the_callers_generators_alone(table):
    def noisy(sample, rng):
        return sample | {"draws": np.array(draw())}

    def collate(batch):
        return batch | {"mix": draw()}

    seed_all()
    undisturbed = [draw() for _ in range(7 * 101)]
    seed_all()
    batches = []
    drawn = []
    for batch in raydata.Loader(table, 6, transform=noisy, collate_fn=collate, num_actors=0):
        batches.append(batch)
        drawn += [draw() for _ in range(101)]  # an odd number leaves NumPy a spare normal
    assert drawn == undisturbed
    assert plain(batches) == plain(epoch(table, 6, transform=noisy, collate_fn=collate))
    assert len(torch.cat([batch["draws"] for batch in batches]).unique()) == 42 * 3
    assert len({value for batch in batches for value in batch["mix"]}) == 7 * 3
    half = epoch(table, 6, transform=noisy, rank=1, world_size=2)
    assert plain([b["draws"] for b in half]) == plain([b["draws"][3:] for b in batches])


def test_without_actors_a_transform_runs_only_while_the_caller_waits():
    waiting = threading.Event()
    calls = []

    def watch(item, rng):
        calls.append(waiting.is_set())
        return item

    batches = iter(numbers(transform=watch))
    for _ in range(5):
        waiting.set()
        next(batches)
        waiting.clear()
        waiting.wait(0.02)
    assert calls == [True] * 20


def test_loaders_on_several_threads_take_turns_with_the_generators():
    def slow(item, rng):
        time.sleep(0.001)
        return np.array(draw())

    with ThreadPoolExecutor(2) as threads:
        runs = list(threads.map(lambda _: plain(list(numbers(transform=slow))), range(2)))
    assert runs == [plain(list(numbers(transform=slow)))] * 2


def random_labels(sequence, padding_token, masking_token):
    return raydata.LabelFunctionOutput(sequence, torch.rand(len(sequence)))


def test_a_label_function_replays_too(tmp_path):
    config = sequences_config(tmp_path) | {
        "labels": {"type": "function", "function": random_labels}
    }
    data = ingest(config, tmp_path / "store")
    before = torch.get_rng_state()
    assert plain(epoch(data, 6)) == plain(epoch(data, 6))
    assert torch.equal(torch.get_rng_state(), before)


LAZY_TORCH = """
import sys
from raydata.core.loader import blocks, generators
from raydata.kinds.datasets import source

generators.call_seeded([1], print, "torch" in sys.modules)
assert "torch" not in sys.modules
for _ in range(2):
    print(generators.call_seeded([1], lambda: __import__("torch").rand(()).item()))
"""


@pytest.mark.slow
def test_actors_import_torch_only_for_code_that_does_and_seed_it_even_then():
    done = subprocess.run([sys.executable, "-c", LAZY_TORCH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    imported, before, after = done.stdout.split()
    assert (imported, before) == ("False", after)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["raw clips", "sequences", "items", "graph", "relations", "table"])
def test_even_batches_are_equally_long_and_their_masks_leave_each_sample_once(name, tmp_path):
    kind = KINDS[name]
    (tmp_path / "raw").mkdir()
    data = ingest(kind.config(tmp_path / "raw"), tmp_path / "store")
    options = {"shuffle": False, "even_batches": True, "world_size": 7}
    ranks = [epoch(data, 14, rank=rank, **options) for rank in range(7)]
    for whole, *parts in zip(epoch(data, 14, shuffle=False), *ranks, strict=True):
        assert len({len(mask) for _, mask in parts}) == 1
        pairs = [pair for b, mask in parts for pair in zip(kind.samples(b), mask, strict=True)]
        assert [sample for sample, real in pairs if real] == kind.samples(whole)
    assert not all(mask.all() for batches in ranks for _, mask in batches)


def test_a_failed_sample_is_masked_in_an_even_batch():
    data = from_dataset(
        {n: n for n in range(8) if n not in (1, 4)} | {-1: 0},
        skip_errors=KeyError,
        max_bad_fraction=0.5,
    )
    options = {"shuffle": False, "even_batches": True, "world_size": 2}
    steps = list(zip(*(epoch(data, 4, rank=rank, **options) for rank in (0, 1)), strict=True))
    assert {len(batch) for step in steps for batch, _ in step} == {2}
    assert [n for step in steps for batch, mask in step for n in batch[mask]] == [0, 2, 3, 5, 6]


@pytest.mark.parametrize("actors", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_closing_from_another_thread_ends_the_wait_and_keeps_the_place(actors, tmp_path, request):
    def stuck(item, rng):
        (tmp_path / "reached").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return item

    if actors:
        request.getfixturevalue("cluster")
    loader = numbers(transform=stuck, num_actors=actors)
    with ThreadPoolExecutor(2) as threads:
        waiting = threads.submit(first, loader)
        wait_for((tmp_path / "reached").exists, 120)
        threads.submit(loader.close)
        error = waiting.exception(timeout=30)
        (tmp_path / "go").touch()
    assert "closed while this thread waited" in str(error)
    assert plain(list(loader)) == plain(list(numbers()))


def in_forked_child(work):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def answer():
        try:
            theirs.send(work())
        except raydata.RunError as error:
            theirs.send(str(error))

    child = context.Process(target=answer)
    child.start()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.slow
def test_a_started_loader_goes_on_in_a_forked_child_and_in_its_parent(table):
    for loader in (numbers(), raydata.Loader(table, 6)):
        first(loader)
        assert in_forked_child(lambda started=loader: plain(list(started))) == plain(list(loader))


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_forks_neither_use_nor_disturb_the_parents_ray(cluster):
    def collect(items):
        gc.collect()
        return items

    reference = numbers()
    with numbers(num_actors=1) as loader:
        for _ in range(6):
            with numbers(num_actors=1) as dropped:  # leaves handles for a collection to find
                first(dropped)
            assert plain(list(loader)) == plain(list(reference))
            peer = torch.utils.data.DataLoader(
                range(4), num_workers=2, collate_fn=collect, multiprocessing_context="fork"
            )
            assert list(peer) == [[0], [1], [2], [3]]
        assert "forked from one that uses Ray" in in_forked_child(lambda: first(loader))
        assert plain(list(loader)) == plain(list(reference))


@pytest.mark.parametrize("make_config", [table_config, sequences_config])
@pytest.mark.parametrize("block_samples", [3, 1024])
def test_rows_come_back_from_a_transform_alike_wherever_blocks_end(
    make_config, block_samples, tmp_path, monkeypatch
):
    monkeypatch.setattr(RowSource, "block_samples", block_samples)
    data = ingest(make_config(tmp_path), tmp_path / "store")
    options = {"num_actors": 0, "drop_last": False}
    with (
        raydata.Loader(data, 4, **options) as direct,
        raydata.Loader(data, 4, transform=lambda sample, _: sample, **options) as transformed,
    ):
        for _ in range(2):
            assert plain(list(transformed)) == plain(list(direct))


@pytest.mark.parametrize("block_samples", [1, 1024])
@pytest.mark.parametrize(
    ("extra", "message"),
    [(lambda n: {str(n): 0}, "differs in its keys"), (lambda n: {"a": np.zeros(n)}, "the shapes")],
)
def test_rows_that_a_transform_makes_unlike_are_refused(
    table, extra, message, block_samples, monkeypatch
):
    monkeypatch.setattr(RowSource, "block_samples", block_samples)
    with pytest.raises(raydata.RunError, match=message):
        epoch(table, 8, transform=lambda sample, rng: sample | extra(rng.integers(100)))
