"""The loader with its actors, on real Ray."""

import itertools
import os
import time

import pytest
import torch
from helpers import alive, descendants, epoch, ingest, plain, wait_for
from kind_cases import video_config

import raydata
from raydata.core.cluster import dispatcher

ACTOR = "ray::MapWorker"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    return ingest(video_config(folder / "raw"), folder / "store")


def epochs(loader, count):
    return itertools.chain.from_iterable(itertools.repeat(loader, count))


def expected(data, count, **options):
    with raydata.Loader(data, 4, num_actors=0, **options) as loader:
        return plain(list(epochs(loader, count)))


@pytest.mark.parametrize(
    "victim", [ACTOR, "raydata.core.cluster.isolation"], ids=["actor", "decoder"]
)
def test_sigkill_changes_no_byte_and_close_leaves_no_process(data, victim):
    dispatcher.stop()
    others = set(descendants(victim))
    batches = []
    with raydata.Loader(data, 4, num_actors=2) as loader:
        for batch in epochs(loader, 16):
            batches.append(batch)
            if len(batches) in (3, 40):
                wait_for(lambda: set(descendants(victim)) - others).pop().kill()
        assert loader.skipped == []
        started = set(descendants(victim)) - others
    assert plain(batches) == expected(data, 16)
    wait_for(lambda: not alive(started))  # idle actors end after a while


def test_the_same_actors_serve_every_jump_and_every_loader(data):
    def tag(sample, rng):
        return sample | {"pid": os.getpid()}

    def pids(loader):
        return set(torch.cat([batch["pid"] for batch in loader]).tolist())

    dispatcher.stop()
    with raydata.Loader(data, 4, transform=tag, num_actors=1) as loader:
        start = loader.state_dict()
        seen = pids(loader)
        loader.set_epoch(5)
        seen |= pids(loader)
        loader.seek(2, 3)
        seen |= pids(loader)
        loader.load_state_dict(start)
        seen |= pids(loader)
    with raydata.Loader(data, 2, transform=tag, num_actors=1) as second:
        assert len(seen | pids(second)) == 1
    with raydata.Loader(data, 4, num_actors=1) as loader:
        assert plain(list(epochs(loader, 15))) == expected(data, 15)


def test_transform_runs_in_actors_with_a_generator_seeded_by_position(data):
    def jitter(sample, rng):
        sample["video"] += rng.integers(0, 50, dtype="uint8")
        return sample | {"draw": torch.tensor(rng.random()), "pid": os.getpid()}

    with raydata.Loader(data, 4, transform=jitter, num_actors=2) as loader:
        batches = list(epochs(loader, 2))
    assert os.getpid() not in torch.cat([batch["pid"] for batch in batches])
    assert len(torch.cat([batch["draw"] for batch in batches]).unique()) == 40
    halves = [epoch(data, 4, transform=jitter, rank=rank, world_size=2) for rank in (0, 1)]
    for whole, first, second in zip(batches[:5], *halves, strict=True):
        assert torch.equal(whole["video"], torch.cat([first["video"], second["video"]]))
    empty = epoch(data, 30, transform=jitter, rank=29, world_size=30, shuffle=False)[0]
    assert (empty["video"].shape, empty["draw"].shape) == ((0, 4, 32, 48, 3), (0,))


def test_read_ahead_is_bounded_and_not_counted_in_the_state(data, tmp_path):
    def count(sample, rng):
        with (tmp_path / "made").open("a") as file:
            file.write("x")
        return sample

    with raydata.Loader(data, 4, transform=count, num_actors=1) as loader:
        next(iter(loader))
        wait_for(lambda: (tmp_path / "made").stat().st_size >= 32)
        time.sleep(1)
        assert (tmp_path / "made").stat().st_size <= 64
        assert (loader.state_dict()["step"], loader.stats["samples"]) == (1, 4)
        assert len(list(loader)) == len(loader) - 1


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda sample, rng: 1 / 0, "(?s)`transform` failed at position 0.*ZeroDivisionError"),
        (lambda sample, rng: os.abort(), "died 3 times in a row"),
    ],
    ids=["raises", "crashes"],
)
def test_a_broken_transform_stops_the_run(data, transform, message):
    with pytest.raises(raydata.RunError, match=message):
        epoch(data, 4, transform=transform, num_actors=1)


def test_timeout_raises_and_close_ends_the_stuck_actor(data, tmp_path):
    def hang(sample, rng):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(3600)

    with raydata.Loader(data, 4, transform=hang, num_actors=1, timeout=0.5) as loader:
        with pytest.raises(raydata.LoaderTimeoutError, match=r"timeout=0\.5"):
            next(iter(loader))
        pid = int(wait_for(lambda: list(tmp_path.iterdir()))[0].name)
        assert loader.state_dict()["step"] == 0
    wait_for(lambda: pid not in [actor.pid for actor in descendants(ACTOR)])


def test_a_state_is_refused_naming_what_differs(data):
    state = raydata.Loader(data, 4).state_dict()
    for name, loader in {
        "seed was 0 and is now 1": raydata.Loader(data, 4, seed=1),
        "global_batch_size was 4 and is now 2": raydata.Loader(data, 2),
        "`clip_len` was 4 and is now 2": raydata.Loader(data.with_options(clip_len=2), 4),
    }.items():
        with pytest.raises(raydata.StateError, match=name):
            loader.load_state_dict(state)
    for wrong in ({}, None, state | {"step": 5}, state | {"format_version": 2}):
        with pytest.raises(raydata.StateError):
            raydata.Loader(data, 4).load_state_dict(wrong)


def test_a_running_loader_can_go_back_and_jump(data):
    with raydata.Loader(data, 4, num_actors=0) as loader:
        start = loader.state_dict()
        first = list(loader)
        second = list(loader)
        loader.load_state_dict(start)
        assert plain(list(loader)) == plain(first)
        loader.set_epoch(0)
        loader.set_epoch(1)
        assert plain(list(loader)) == plain(second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch_size": 100, "rank": 0, "world_size": 8}, "8 ranks; use 96 or 104"),
        ({"global_batch_size": 21}, "drop_last=False"),
        ({"global_batch_size": 0}, "greater than 0"),
        ({"rank": 2, "world_size": 2}, "outside world_size"),
        ({"world_size": 2}, "needs a rank"),
        ({"split": "val"}, "no val split"),
        ({"split": "valid"}, "did you mean 'val'"),
        ({"device": "abacus"}, "device='abacus'"),
    ],
)
def test_bad_arguments_get_a_remedy(data, options, message):
    with pytest.raises(raydata.ConfigError, match=message):
        raydata.Loader(data, **{"global_batch_size": 4} | options)


def test_batches_move_to_the_device_and_are_pinned_where_that_is_possible(data):
    assert epoch(data, 4, device="meta")[0]["video"].is_meta
    assert epoch(data, 4, pin_memory=True)[0]["video"].is_pinned() == torch.cuda.is_available()


def test_the_callers_ray_data_settings_stay_as_they_are(data):
    from ray.data import DataContext

    before = repr(DataContext.get_current())
    epoch(data, 4, num_actors=1)
    assert repr(DataContext.get_current()) == before


def test_ranks_come_from_ray_train_whose_workers_hold_every_cpu(data, tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    def train():
        with raydata.Loader(data, 4) as loader:
            torch.save([batch["video"] for batch in loader], tmp_path / f"{loader.rank}.pt")

    TorchTrainer(
        train,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(tmp_path)),
    ).fit()
    shares = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True)
    assert plain([torch.cat(step) for step in shares]) == plain(
        [b["video"] for b in epoch(data, 4)]
    )


def test_ranks_come_from_torch_distributed(data):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
    try:
        loader = raydata.Loader(data, 4)
    finally:
        torch.distributed.destroy_process_group()
    assert (loader.rank, loader.world_size) == (1, 4)
