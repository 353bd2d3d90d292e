"""A run goes on over later versions of its store, exactly, and says what changed."""

import copy
import functools
import itertools
import json
import pickle
import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from changing_data import SIZE, Episodes, Rows, Videos, loader_of
from footage import write_video
from helpers import ingest, plain

import raydata
from raydata.cli import drawing
from raydata.cli.commands import info, preview

pytestmark = pytest.mark.usefixtures("spare_decoder")


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    path = tmp_path_factory.mktemp("footage") / "video.mp4"
    return functools.cache(lambda number: write_video(path, count=6, seed=number).read_bytes())


def take(loader, steps):
    with loader:
        return list(
            itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)
        )


def state_after(data, steps, state=None, **options):
    loader = loader_of(data, state, **options)
    take(loader, steps)
    return loader.state_dict()


class Run:
    """A job that is killed and started again, with what a plain model says that it may give."""

    def __init__(self, folder, rng):
        self.folder = folder
        self.rng = rng
        self.data = folder.ingest()
        self.state = None
        self.epoch = 0
        #: The slots of this epoch so far, as a run that excludes nothing fills them.
        self.given = []
        self.excluded = set()
        self.ids = {}
        self.log = {}

    def loader(self, **options):
        return loader_of(self.data, self.state, seed=3, **options)

    def without_exclusions(self):
        state = copy.deepcopy(self.state)
        (state or {}).get("history", {}).pop("excluded", None)
        return loader_of(self.data, state, seed=3)

    def rest(self):
        loader = self.without_exclusions()
        steps = range(loader.step, len(loader)) if loader.epoch == self.epoch else ()
        return [
            key for step in steps for key in self.folder.named(loader.samples(self.epoch, step))
        ]

    def change(self, edit):
        waiting = self.rest()
        edit()
        self.data = self.folder.ingest()
        present = self.folder.expected()
        rest = self.rest()
        assert sorted(rest) == sorted(present - set(self.given))
        if self.given:
            assert [key for key in rest if key in waiting] == [k for k in waiting if k in present]
        self.state = self.loader().state_dict()
        self._turn_epoch()

    def exclude(self):
        loader = self.loader()
        table = loader.samples(*loader.place)
        if len(self.excluded) < 3:
            self.excluded.add(self.rng.choice(table["sample_id"].to_pylist()))
        loader.exclude(self.excluded)
        self.state = loader.state_dict()

    def train(self):
        ranks = self.rng.choice([1, 2, 4])
        loaders = [self.loader(rank=rank, world_size=ranks) for rank in range(ranks)]
        slots = self.without_exclusions()
        saved_at = self.rng.randint(1, 4)
        for _ in range(saved_at):
            given = [key for loader in loaders for key in self.folder.given(next(iter(loader)))]
            table = loaders[-1].samples()
            assert given == self.folder.named(table)
            assert set(given) <= self.folder.expected()
            unmoved = slots.samples(*loaders[0].last_place)
            self._check_slots(table, unmoved)
            self.log[loaders[0].last_place] = table["sample_id"].to_pylist()
            self.given += self.folder.named(unmoved)
            self.state = loaders[0].state_dict()
            self._turn_epoch()
        assert all(loader.state_dict() == self.state for loader in loaders)
        for loader in loaders:  # the job does some more, and is killed
            take(loader, self.rng.randint(0, 1))

    def _check_slots(self, table, unmoved):
        ids = table["sample_id"].to_pylist()
        assert not self.excluded & set(ids)
        slots = zip(unmoved["sample_id"].to_pylist(), self.folder.named(unmoved), strict=True)
        for (number, key), got in zip(slots, self.folder.named(table), strict=True):
            assert got == key or number in self.excluded
            assert self.ids.setdefault(key, number) == number

    def _turn_epoch(self):
        assert len(set(self.given)) == len(self.given)
        if self.state["epoch"] > self.epoch:
            assert self.folder.expected() <= set(self.given)
            self.epoch += 1
            self.given = []


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        *(("episodes", seed) for seed in range(1)),
        *(pytest.param("episodes", seed, marks=pytest.mark.slow) for seed in range(1, 5)),
        *(pytest.param("videos", seed, marks=pytest.mark.slow) for seed in range(2)),
    ],
)
def test_any_history_gives_each_sample_once_and_replays(kind, seed, footage, tmp_path):
    rng = random.Random(seed)
    reads = {"clips_per_video": 3, "clips_per_read": 3} if seed % 2 else {"clips_per_video": 2}
    folder = Episodes(tmp_path) if kind == "episodes" else Videos(tmp_path, footage, **reads)
    run = Run(folder.add(*range(10)), rng)

    def add():
        absent = sorted(set(range(20)) - folder.paths.keys())
        folder.add(*rng.sample(absent, min(len(absent), rng.randint(1, 3))))

    def remove():
        removable = sorted(folder.paths.keys() - {0, 1, 2, 3})
        folder.remove(*rng.sample(removable, min(len(removable), rng.randint(1, 3))))

    def rename():
        folder.rename(rng.choice(sorted(folder.paths)))

    for _ in range(8):
        run.train()
        for event in rng.choices([add, add, remove, remove, rename, None], k=rng.randint(1, 2)):
            run.change(event) if event else run.exclude()
    run.train()
    last = run.loader()
    recent = {place: ids for place, ids in run.log.items() if place.epoch >= run.epoch - 1}
    assert {place: last.samples(*place)["sample_id"].to_pylist() for place in recent} == recent
    assert len(json.dumps(run.state)) < 4000


def test_a_refusal_says_what_differs_and_names_the_way_on(footage, tmp_path):
    videos = Videos(tmp_path, footage, cache="none").add(*range(3))
    first = videos.ingest()
    state = loader_of(first).state_dict()
    released = {key: value for key, value in state.items() if key != "data"}
    later = videos.add(3, 4).ingest()
    for saved in (state, released):
        with pytest.raises(raydata.StateError, match=r'2 videos were added.*on_change="continue"'):
            loader_of(later, saved, on_change="refuse")
        with pytest.raises(raydata.StateError, match=r"`size` was \[16, 16\]") as refusal:
            loader_of(later.with_options(size=[24, 24]), saved)
        assert "on_change" not in str(refusal.value)
        assert loader_of(later, saved).num_samples == 5
    with pytest.raises(raydata.StateError, match="saved on version 2, and this is version 1"):
        loader_of(first, loader_of(later).state_dict())
    with pytest.raises(raydata.ConfigError, match='use "refuse" or "continue"'):
        loader_of(first).load_state_dict(state, on_change="go")


@pytest.mark.parametrize("kind", ["video", "episodes"])
def test_pruning_in_the_middle_of_an_epoch_changes_nothing_for_a_run(kind, footage, tmp_path):
    def batches(root, prune):
        if kind == "video":
            folder = Videos(root, footage, clips_per_video=2)
        else:
            folder = Episodes(root, normalize="mean_std")
        state = state_after(folder.add(*range(8)).ingest(), 1)
        state = state_after(folder.add(8).remove(0).ingest(prune=prune), 1, state)
        folder.add(9).ingest(prune=prune)
        data = folder.add(10).remove(5).ingest(prune=prune)
        assert len(data.kept_versions()) == (1 if prune else 4)
        assert raydata.verify(data.uri) == []
        loader = loader_of(data, state)
        assert loader.place == (0, 2)
        return [batch["video" if kind == "video" else "action"] for batch in take(loader, 8)]

    assert plain(batches(tmp_path / "a", True)) == plain(batches(tmp_path / "b", False))


def test_rows_need_their_version_until_the_epoch_ends_and_a_pin_keeps_it(tmp_path):
    rows = Rows(tmp_path)
    within = state_after(rows.ingest(12), 1)
    second = rows.ingest(16, prune=True)
    with pytest.raises(raydata.StateError, match=r"needs version 1 .* no longer there.*data\.pin"):
        loader_of(second, within)
    second.pin("my run", "my-run")
    whole = take(loader_of(second), 4)
    within = state_after(second, 1)
    assert plain(take(loader_of(rows.ingest(20, prune=True), within), 3)) == plain(whole[1:])


@pytest.mark.slow
def test_ray_train_goes_on_over_a_change_on_another_world_size(cluster, tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    episodes = Episodes(tmp_path).add(*range(6))
    with loader_of(episodes.ingest()) as alone:
        before = Episodes.given(next(iter(alone)))
        state = alone.state_dict()
    removed = min(set(range(6)) - {number for number, _ in before})
    uri = episodes.add(6, 7).remove(removed).ingest(prune=True).uri

    def train():
        with raydata.Loader(raydata.open(uri), 4, drop_last=False, num_actors=0) as loader:
            loader.load_state_dict(state, on_change="continue")
            actions = [batch["action"] for batch in loader]
            torch.save((actions, loader.state_dict()), tmp_path / f"{loader.rank}.pt")

    scaling = ScalingConfig(num_workers=2)
    TorchTrainer(
        train, scaling_config=scaling, run_config=RunConfig(storage_path=str(tmp_path))
    ).fit()
    shares, states = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True)
    steps = [torch.cat(step) for step in zip(*shares, strict=True)]
    assert sorted(before + Episodes.given({"action": torch.cat(steps)})) == sorted(
        episodes.expected()
    )
    alone = loader_of(raydata.open(uri), state)
    assert plain(steps) == plain([batch["action"] for batch in alone])
    assert states[0] == states[1] == alone.state_dict()


def test_a_run_does_not_go_on_over_a_fresh_ingest(tmp_path):
    episodes = Episodes(tmp_path).add(*range(1, 5))
    state = state_after(episodes.ingest(), 1)
    second = episodes.add(0).ingest()
    excluding = loader_of(second)
    excluding.exclude([0])
    fresh = episodes.ingest(fresh=True)
    with pytest.raises(raydata.StateError, match=r"--fresh.*version=1"):
        loader_of(fresh, state)
    with pytest.raises(raydata.StateError, match="numbers them in another way"):
        loader_of(fresh, excluding.state_dict())


def test_episodes_keep_the_statistics_that_the_run_began_with(tmp_path):
    episodes = Episodes(tmp_path, normalize="mean_std").add(*range(4))
    first = episodes.ingest()
    state = state_after(episodes.add(50).ingest(), 4, state_after(first, 1))
    third = episodes.add(90).ingest(prune=True)
    loader = loader_of(third, state | {"epoch": 2, "step": 0})
    actions = torch.cat([batch["action"] for batch in loader])
    for store in (first, loader.data):
        raw = {"action": store.unnormalize("action", actions).round()}
        assert set(episodes.given(raw)) == episodes.expected()


def test_rows_finish_the_epoch_on_their_version_and_keep_its_scaling(tmp_path):
    rows = Rows(tmp_path, normalize=True)
    first = rows.ingest(12)
    whole = take(loader_of(first), 3)
    state = state_after(rows.ingest(16), 1, state_after(first, 1))
    third = rows.ingest(22)
    loader = loader_of(third, state)
    assert (len(loader), loader.steps_in(1)) == (3, 6)
    assert plain(list(loader)) == plain(whole[2:])
    assert len(loader) == 6
    fresh = loader_of(third)
    for batch in pickle.loads(pickle.dumps(loader)):
        named = loader.samples(1, fresh.step)
        assert named == fresh.samples(1, fresh.step)
        assert np.array_equal(batch["features"], first.preprocessing(named))
        next(iter(fresh))
    ids = [
        {row["x"]: row["sample_id"] for row in loader_of(data, size=32).samples(0, 0).to_pylist()}
        for data in (first, third)
    ]
    assert ids[0].items() < ids[1].items()


def test_a_run_follows_a_column_that_is_renamed_and_refuses_one_that_is_gone(tmp_path):
    frame = pd.DataFrame({"x": np.arange(12.0), "z": np.arange(12.0) ** 2, "y": [0, 1] * 6})
    config = {"kind": "table", "path": tmp_path / "rows.csv", "target": "y", "normalize": True}

    def with_rows(rows):
        rows.to_csv(config["path"], index=False)
        return ingest(config, tmp_path / "store")

    first = with_rows(frame)
    expected = sorted(row for batch in loader_of(first) for row in batch["features"].tolist())
    state = state_after(first, 1)
    for name in ("width", "breadth"):
        loader = loader_of(with_rows(frame.rename(columns={"x": name})), state)
        list(loader)
        assert sorted(row for batch in loader for row in batch["features"].tolist()) == expected
        take(loader, 1)
        state = loader.state_dict()
    with pytest.raises(raydata.StateError, match="lack the column 'breadth'"):
        loader_of(with_rows(frame.drop(columns="x")), state)


def test_an_exclusion_outlasts_going_back_and_a_whole_episode_takes_little_room(tmp_path):
    data = Episodes(tmp_path).add(*range(6)).ingest()
    loader = loader_of(data)
    start = loader.state_dict()
    with pytest.raises(raydata.ConfigError, match="needs an epoch and a step"):
        loader.samples()
    take(loader, 2)
    spike = loader.samples()
    loader.exclude(spike)
    assert (loader.last_place, loader.samples(0, 1)) == ((0, 1), spike)
    loader.load_state_dict(start)
    given = {key for batch in loader for key in Episodes.given(batch)}
    assert not given & set(Episodes.named(spike))
    loader.exclude(range(7 * 10**9, 7 * 10**9 + 10_000))
    assert len(json.dumps(loader.state_dict())) < 800
    for wrong in (["a.mp4"], [-1], [0.5]):
        with pytest.raises(raydata.ConfigError, match="whole numbers"):
            loader.exclude(wrong)


def test_actors_follow_changes_and_exclusions(tmp_path, cluster):
    episodes = Episodes(tmp_path).add(*range(6))
    state = state_after(episodes.ingest(), 1)
    data = episodes.remove(2).add(7, 8).ingest()
    runs = []
    for actors in (0, 1):
        loader = loader_of(data, state, num_actors=actors, transform=lambda sample, rng: sample)
        loader.exclude(loader.samples(0, 2))
        runs.append(plain(take(loader, 8)))
    assert runs[0] == runs[1]


def by_source(batches, given):
    samples = {}
    for batch in batches:
        for name, key in zip(batch["source"], given(batch), strict=True):
            samples.setdefault(name, []).append(key)
    return samples


def assert_passes_go_on(stretches):
    """Each stretch has what a source holds, and what it gave meanwhile."""
    seen = set()
    for present, given in stretches:
        for key in given:
            if present <= seen:
                seen = set()
            assert key in present - seen
            seen.add(key)
        if present <= seen:
            seen = set()


@pytest.mark.parametrize("epoch_samples", [None, 10])
def test_a_mix_goes_on_over_its_sources_versions_and_gains_one(epoch_samples, tmp_path):
    folders = {name: Episodes(tmp_path / name) for name in "cab"}
    folders["a"].add(*range(5))
    folders["b"].add(*range(10, 13))
    edits = [
        lambda: None,
        lambda: folders["a"].add(5, 6).remove(1),
        lambda: folders["c"].add(20, 21),
        lambda: [folders["a"].remove(5).add(1), folders["b"].add(13)],
    ]
    state = None
    stretches = {name: [] for name in folders}
    log = {}
    for edit, steps in zip(edits, (2, 1, 3, 14), strict=True):
        edit()
        stores = {name: folder.ingest() for name, folder in folders.items() if folder.paths}
        weights = {name: 2 if name == "a" else 1 for name in stores}
        data = raydata.mix(stores, weights, epoch_samples)
        loader = loader_of(data, state)
        halves = [take(loader_of(data, state, rank=n, world_size=2), steps) for n in (0, 1)]
        batches = []
        for first, second in zip(*halves, strict=True):
            batches += take(loader, 1)
            given = Episodes.given(batches[-1])
            assert given == Episodes.given(first) + Episodes.given(second)
            assert given == Episodes.named(loader.samples())
            log[loader.last_place] = loader.samples()
        given = by_source(batches, Episodes.given)
        total = sum(map(len, given.values()))
        for name in stores:
            stretches[name].append((folders[name].expected(), given.get(name, [])))
            assert abs(len(given.get(name, [])) - total * data.shares()[name]) < 1
        state = loader.state_dict()
    for of_source in stretches.values():
        assert_passes_go_on(of_source)
    last = loader_of(data, state)
    assert {place: last.samples(*place) for place in log} == log
    with pytest.raises(raydata.StateError, match=r"the source c is gone.*weight of 0"):
        loader_of(raydata.mix({name: stores[name] for name in "ab"}, None, epoch_samples), state)


def test_a_mix_keeps_its_schedule_and_the_pass_of_a_table(tmp_path):
    rows = Rows(tmp_path / "a")
    other = Rows(tmp_path / "b").ingest(8)
    options = {"weights": {"a": 1, "b": 0}, "schedule": {12: {"a": 0, "b": 1}}}

    def values(batches):
        return [int(x) for batch in batches for x in batch["features"][:, 0]]

    loader = loader_of(raydata.mix({"a": rows.ingest(12), "b": other}, **options))
    before = values(take(loader, 7))
    released = {key: value for key, value in loader.state_dict().items() if key != "data"}
    later = raydata.mix({"a": rows.ingest(16), "b": other}, **options)
    with pytest.raises(raydata.StateError, match=r'in a, .*on_change="continue"'):
        loader_of(later, released, on_change="refuse")
    batches = take(loader_of(later, released), 6)
    given = before[24:] + values(batches)
    assert sorted(given[:12]) == list(range(12))
    assert len(set(given[12:24])) == 12
    assert max(given[12:24]) >= 12
    assert [batch["source"][0] for batch in batches] == [*"aaaaab"]


@pytest.mark.slow
def test_balanced_classes_go_on_each_in_its_own_pass(footage, tmp_path):
    videos = Videos(tmp_path, footage).add(0, 3, 6, 9, 12, 1, 4, 7)
    edits = [lambda: None, lambda: videos.add(15, 2, 5).remove(3), lambda: videos.add(10).remove(6)]
    state = None
    stretches = {name: [] for name in ("c0", "c1", "c2")}
    for edit, steps in zip(edits, (1, 1, 9), strict=True):
        edit()
        loader = loader_of(raydata.mix({"all": videos.ingest()}, by_class=True), state)
        given = by_source(take(loader, steps), videos.given)
        counts = Counter({name: len(keys) for name, keys in given.items()})
        assert max(counts.values()) - min(counts.values()) <= 1
        for name, keys in given.items():
            present = {key for key in videos.expected() if f"c{key[0] % 3}" == name}
            stretches[name].append((present, keys))
        state = loader.state_dict()
    for of_class in stretches.values():
        assert_passes_go_on(of_class)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle": False}])
def test_balanced_rows_finish_the_epoch_on_their_version(options, tmp_path):
    rows = Rows(tmp_path)
    first = raydata.mix({"rows": rows.ingest(12)}, by_class=True)
    whole = take(loader_of(first, **options), 3)
    later = raydata.mix({"rows": rows.ingest(20)}, by_class=True)
    state = state_after(later, 1, state_after(first, 1, **options), **options)
    loader = loader_of(later, state, **options)
    assert plain(list(loader)) == plain(whole[2:])
    assert sorted(int(x) for batch in loader for x in batch["features"][:, 0]) == list(range(20))


def test_a_stored_mix_pins_its_sources_and_says_when_they_have_moved_on(tmp_path, capsys):
    episodes = Episodes(tmp_path).add(*range(4))
    config = {"kind": "mix", "sources": {"robot": episodes.ingest().uri}}
    data = ingest(config, tmp_path / "mix")
    expected = plain(take(loader_of(data), 3))
    state = state_after(data, 1)
    assert episodes.add(4).ingest(prune=True).kept_versions() == [1, 2]
    moved_on = r"robot has moved on to version 2 \(1 episode was added\)"
    with pytest.warns(UserWarning, match=moved_on):
        assert plain(take(loader_of(raydata.open(data.uri)), 3)) == expected
    assert any("has moved on" in problem for problem in raydata.verify(data.uri))
    info(data.uri)
    assert "robot has moved on" in capsys.readouterr().out
    later = ingest(config, tmp_path / "mix")
    assert raydata.verify(later.uri) == []
    given = [key for batch in loader_of(later, state) for key in Episodes.given(batch)]
    assert len(set(given)) == len(episodes.expected()) - SIZE
    ingest(config, tmp_path / "mix", prune=True)
    assert episodes.ingest(prune=True).kept_versions() == [2]


@pytest.mark.slow
def test_a_class_that_one_source_gains_has_one_number_in_the_whole_mix(footage, tmp_path):
    videos = {name: Videos(tmp_path / name, footage) for name in "abc"}
    videos["a"].add(1, 4)
    videos["b"].add(7, 10)
    sources = {name: videos[name].config for name in "ab"}
    days = [
        (lambda: None, ["c1"]),
        (lambda: videos["b"].add(2), ["c1", "c2"]),
        (lambda: videos["a"].add(0), ["c1", "c2", "c0"]),
        (lambda: sources.update(c=videos["c"].add(3, 5).config), ["c1", "c2", "c0"]),
    ]
    state = None
    for edit, classes in days:
        edit()
        ingest({"kind": "mix", "sources": sources}, tmp_path / "mix")
        data = raydata.open(tmp_path / "mix")
        assert [source.classes for source in data.sources.values()] == [classes] * len(sources)
        loader = loader_of(data, state)
        for batch in take(loader, 3):
            folders = [path.split("/")[-2] for path in batch["path"]]
            assert [classes[label] for label in batch["label"]] == folders
        state = loader.state_dict()


@pytest.mark.slow
def test_finished_stores_mix_if_one_has_more_classes_after_the_other_s(footage, tmp_path):
    fewer = Videos(tmp_path / "a", footage, label_type="multi").add(0, 3).ingest()
    more = Videos(tmp_path / "b", footage, label_type="multi").add(6, 1).ingest()
    data = raydata.mix({"a": fewer, "b": more})
    assert data.lead.num_classes == 2
    (batch,) = loader_of(data, shuffle=False)
    assert batch["label"].tolist() == [[1, 0], [1, 0], [1, 0], [0, 1]]


def test_a_preview_draws_the_step_that_it_is_asked_for(footage, tmp_path, monkeypatch):
    videos = Videos(tmp_path, footage).add(*range(6))
    config = tmp_path / "videos.yaml"
    config.write_text(json.dumps(videos.config, default=str))
    drawn = []
    monkeypatch.setattr(drawing, "draw", lambda batch, *_: drawn.append(batch) or [])
    store = str(tmp_path / "store")
    preview(str(config), store=store, global_batch_size=2, epoch=3, step=1, num_actors=0)
    named = loader_of(raydata.open(store), size=2).samples(3, 1)
    assert drawn[0]["path"] == named["path"].to_pylist()
