"""A view's loader state: whose it is, and how it goes on over changes and pruning."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from curation_cases import loader_of, named, numbers_in, store_of
from helpers import ingest, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import LENGTHS, write_lerobot

import raydata
from raydata.core.errors import ConfigError, StateError, StorageError
from raydata.core.order.positions import EpochSpec
from raydata.core.order.weighted import WeightedDraws, WeightedRows

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")


def state_at(data, step, **options):
    """And the videos before that step."""
    loader = loader_of(data, **options)
    loader.seek(0, step)
    return json.loads(json.dumps(loader.state_dict())), named(loader, steps=range(step))


def rest_after(data, state):
    loader = loader_of(data, on_change="continue")
    loader.load_state_dict(state)
    numbers = []
    while loader.epoch == 0:
        numbers += numbers_in(next(iter(loader)))
    return numbers


def test_a_state_is_taken_only_by_the_view_that_saved_it(videos):
    data, scores = videos
    view = data.where("width == 16")
    state, _ = state_at(view, 1)
    loader_of(raydata.open(data.uri).where("width == 16")).load_state_dict(state)
    for other in (data, data.where("width == 32"), view.join(scores)):
        with pytest.raises(StateError, match=r"saved on the view where\('width == 16'\), and this"):
            loader_of(other).load_state_dict(state)
    with pytest.raises(StateError, match="saved on the store as it was ingested"):
        loader_of(view).load_state_dict(state_at(data, 1)[0])
    with pytest.raises(StateError, match="other samples or values"):
        loader_of(data.join(scores.assign(score=0))).load_state_dict(
            state_at(data.join(scores), 1)[0]
        )


def test_a_run_may_go_on_under_another_filter_and_keeps_its_exclusions(videos):
    data, scores = videos
    scored = data.join(scores)
    state, given_so_far = state_at(scored.where("score > 3"), 2)
    narrower = scored.where("score < 14")
    wanted = set(numbers_in(narrower.samples("train"))) - set(given_so_far)
    assert sorted(rest_after(narrower, state)) == sorted(wanted)

    loader = loader_of(narrower)
    excluded = loader.samples(0, 0)
    loader.exclude(excluded)
    again = loader_of(scored.where("score < 14"))
    again.load_state_dict(loader.state_dict())
    assert not set(named(again)) & set(numbers_in(excluded))


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("stated_in", ["python", "config"])
def test_a_view_goes_on_over_new_videos_and_new_scores(tmp_path, stated_in, prune):
    def view_of(count, bad):
        data, scores = store_of(tmp_path, range(count), prune=prune)
        scores["is_good"] = ~scores["score"].isin(bad)
        return data.join(scores).where("is_good")

    def ingested(count, bad):
        scores = store_of(tmp_path / "scratch", range(count))[1]
        scores["is_good"] = ~scores["score"].isin(bad)
        return store_of(tmp_path, range(count), prune=prune, join=scores, filter="is_good")[0]

    make = view_of if stated_in == "python" else ingested
    state, given_so_far = state_at(make(10, bad=[0, 1]), 2)
    later = make(13, bad=[1, 2, 3, 11])
    assert later.kept_versions() == ([2] if prune else [1, 2])
    with pytest.raises(StateError, match=r'3 videos were added.*on_change="continue"'):
        loader_of(later).load_state_dict(state)
    wanted = set(range(13)) - {1, 2, 3, 11, *given_so_far}
    assert sorted(rest_after(later, state)) == sorted(wanted)


def test_a_filter_goes_on_over_versions_of_a_store_that_it_cannot_write(tmp_path, monkeypatch):
    def refuse(uri, *_, **__):
        raise StorageError(f"{uri} cannot be written")

    earlier, _ = store_of(tmp_path, range(8))
    later, _ = store_of(tmp_path, range(12))
    monkeypatch.setattr("raydata.core.io.storage.write_stream", refuse)
    state, given_so_far = state_at(earlier.where("width == 16"), 1)
    assert sorted(rest_after(later.where("width == 16"), state) + given_so_far) == [
        *range(0, 12, 2)
    ]


def test_pruning_keeps_the_views_of_the_versions_that_it_keeps_and_no_others(tmp_path):
    data, scores = store_of(tmp_path, range(4))
    view = data.join({"path": scores["path"], "vector": np.eye(4, dtype=np.float32)})
    store_of(tmp_path, range(4), prune=True)
    assert sorted(next(iter(loader_of(view, 4)))["vector"].argmax(1).tolist()) == [0, 1, 2, 3]
    store_of(tmp_path, range(5), prune=True)
    assert not list((tmp_path / "store/shards").glob("*.bin"))


def test_a_state_is_refused_if_a_joined_class_has_another_number(tmp_path):
    def relabelled(count, **options):
        data, scores = store_of(tmp_path, range(count))
        return data.join(
            {"path": scores["path"][:1], "label": ["yak"]}, on_missing="keep", **options
        )

    state, _ = state_at(relabelled(2), 0)
    with pytest.raises(StateError, match="'yak' no longer has the number 2"):
        loader_of(relabelled(3), on_change="continue").load_state_dict(state)
    listed = relabelled(3, classes=["ant", "bee", "yak", "cat"])
    assert sorted(rest_after(listed, state)) == [0, 1, 2]


@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(st.integers(0, 9), st.integers(1, 5)), min_size=1, max_size=30),
    together=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_each_sample_comes_as_often_as_its_weight_says(rows, together, seed):
    weights, groups = np.array([*rows, (1, 1)]).T
    spec = EpochSpec(split="train", seed=seed, global_batch_size=1, shuffle=True, drop_last=False)
    positions = np.arange(groups.sum() * together)

    def drawn(weights):
        draws = WeightedDraws(spec, lambda: WeightedRows(weights, groups * together), together)
        return draws.indices(0, positions), draws.stand_ins(positions, spec.bits(1, 0, positions))

    indices, stand_ins = drawn(weights)
    of_samples = weights.repeat(groups * together)
    expected = of_samples / of_samples.sum() * len(positions)
    assert np.abs(np.bincount(indices, minlength=len(positions)) - expected).max() < 2
    assert of_samples[indices].all() and of_samples[stand_ins].all()
    assert (np.diff(indices.reshape(-1, together)) == 1).all()
    assert sorted(drawn(np.full(len(weights), 0.1))[0]) == positions.tolist()


def test_weighted_draws_follow_the_column_in_training_only(videos):
    data, scores = videos
    weighted = data.join(scores).with_options(weight_column="score")
    loader = loader_of(weighted, 32)
    counts = Counter(number for epoch in range(150) for number in named(loader, epoch))
    train = np.array(numbers_in(data.samples("train")))
    expected = 150 * len(train) * train / train.sum()
    assert np.abs([counts[number] for number in train] - expected).max() < 25
    assert named(loader_of(weighted, shuffle=False)) == train.tolist()
    assert sorted(named(loader_of(weighted, split="val", shuffle=True))) == sorted(
        numbers_in(data.samples("val"))
    )


def test_steps_are_drawn_by_the_weight_of_their_episode(tmp_path):
    write_lerobot(tmp_path / "robot", "v2.1")
    config = {"kind": "episodes", "path": tmp_path / "robot", "keys": ["action"]}
    weights = np.array([3, 0, 1, 0.5])
    data = ingest(config, tmp_path / "store").join(
        {"episode_index": range(4), "weight": weights}, on="episode_index"
    )
    table = loader_of(data.with_options(weight_column="weight"), sum(LENGTHS)).samples(0, 0)
    expected = weights * LENGTHS / (weights @ LENGTHS) * sum(LENGTHS)
    assert np.abs(np.bincount(table["episode_index"], minlength=4) - expected).max() < 2


def test_weighted_draws_replay_on_any_world_size_and_over_a_change(tmp_path):
    def weighted(count):
        data, scores = store_of(tmp_path, range(count), prune=True)
        return data.join(scores).with_options(weight_column="score")

    def batches(data, state, world_size):
        parts = []
        for rank in range(world_size):
            options = {"rank": rank, "world_size": world_size, "on_change": "continue"}
            with loader_of(data, 4, **options) as loader:
                loader.load_state_dict(state)
                parts.append([[plain(clip) for clip in batch["video"]] for batch in loader])
                saved = loader.state_dict()
        return [list(itertools.chain(*step)) for step in zip(*parts, strict=True)], saved

    earlier = weighted(8)
    state, _ = state_at(earlier, 1, batch_size=4)
    assert batches(earlier, state, 1) == batches(earlier, state, 2)
    later = weighted(12)
    alone, _ = batches(later, state, 1)
    assert len(alone) == 2 and batches(later, state, 4)[0] == alone
    with pytest.raises(StateError, match="`weight_column` was 'score'"):
        batches(later.with_options(weight_column=None), state, 1)


@pytest.mark.parametrize("form", ["buckets", "mix"])
def test_weighted_views_go_on_over_a_change_in_buckets_and_in_mixes(tmp_path, form):
    def weighted(count, lowest):
        data, scores = store_of(tmp_path, range(count), prune=form == "buckets")
        scores["weight"] = scores["score"] >= lowest
        view = data.join(scores).where("score != 9").with_options(weight_column="weight")
        if form == "mix":
            return raydata.mix({"weighted": view, "few": data.join(scores).where("score < 2")})
        return view.with_options(buckets=[{"size": [8, 8]}, {"size": [8, 16]}])

    state, given_so_far = state_at(weighted(8, lowest=4), 2)
    assert set(given_so_far) <= {0, 1, 4, 5, 6, 7}
    rest = set(rest_after(weighted(12, lowest=8), state))
    assert rest - {0, 1} == {8, 10, 11}


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("scor", "did you mean 'score'"),
        ("path", "holds no numbers"),
        ("negative", r"no finite 'negative' of 0 or more, such as .*mp4 with -1"),
        ("zero", "is 0 all through train"),
    ],
)
def test_a_column_that_cannot_be_weights_is_refused_at_once(videos, column, message):
    data, scores = videos
    with pytest.raises(ConfigError, match=message):
        data.join(scores.assign(negative=-1, zero=0)).with_options(weight_column=column)
