"""A mix keeps its weights, exhausts its sources, and resumes on any ranks."""

import itertools
import json
import warnings
from collections import Counter
from pathlib import Path

import manual
import numpy as np
import pytest
import torch
from footage import write_video
from helpers import epoch, ingest, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from kind_cases import KINDS

import raydata
from raydata.cli.demo.data import write_episodes
from raydata.core.order.positions import EpochSpec
from raydata.kinds.mixing import blend

pytestmark = pytest.mark.usefixtures("spare_decoder")


class Numbers:
    def __init__(self, count, bad=(), targets=None, **extra):
        self.count = count
        self.bad = bad
        self.targets = targets
        self.extra = extra

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("unreadable")
        return {"n": index, "of": self.count, **self.extra}


def numbers(count, **options):
    return raydata.from_dataset(
        Numbers(count, **options), f"n{count}", skip_errors=OSError, max_bad_fraction=0.5
    )


def joined(lists):
    return list(itertools.chain(*lists))


def take(data, steps, size=8, state=None, ranks=1, **options):
    """Each step's samples as `(source, n)`, and the state after them."""
    per_rank = []
    for rank in range(ranks):
        with raydata.Loader(
            data, size, rank=rank, world_size=ranks, num_actors=0, **options
        ) as mix_loader:
            if state:
                mix_loader.load_state_dict(json.loads(json.dumps(state)))
            batches = itertools.islice(
                itertools.chain.from_iterable(itertools.repeat(mix_loader)), steps
            )
            per_rank.append([list(zip(b["source"], b["n"].tolist(), strict=True)) for b in batches])
    return [joined(step) for step in zip(*per_rank, strict=True)], mix_loader.state_dict()


WEIGHT = st.sampled_from([0, 0.001, 0.01, 0.3, 1, 1, 2.5, 7, 100])


@settings(max_examples=150, deadline=None)
@given(st.data(), st.integers(1, 9), st.integers(1, 40), st.booleans(), st.booleans())
def test_no_count_strays_from_its_weight_by_a_sample(data, sources, size, ramp, drop_last):
    knots = data.draw(
        st.lists(
            st.lists(WEIGHT, min_size=sources, max_size=sources).filter(any), min_size=1, max_size=3
        )
    )
    ticks = [0, 37, 90][: len(knots)]
    shares = [blend.shares(weights) for weights in knots]
    spec = EpochSpec(
        split="train", seed=0, global_batch_size=size, shuffle=True, drop_last=drop_last
    )
    place = blend.start_of({"ticks": ticks, "shares": shares, "ramp": ramp})
    total = 11 * size + 3
    dealer = blend.Blend(place, spec, total)
    steps = spec.steps(total)
    sizes = [min(size, total - tick % steps * size) for tick in range(200)]
    ends = np.cumsum([0, *sizes])
    middles = np.arange(ends[-1]) + 0.5
    if ramp:
        by_sample = np.stack(
            [
                np.interp(middles, ends[ticks], source_shares)
                for source_shares in np.transpose(shares)
            ],
            1,
        )
    else:
        by_sample = np.array(shares)[np.searchsorted(ends[ticks], middles) - 1]
    targets = by_sample.cumsum(axis=0)
    counts = np.zeros(sources, int)
    for tick in range(200):
        slots = dealer.slots(*divmod(tick, steps))
        assert len(slots.sources) == sizes[tick]
        counts += np.bincount(slots.sources, minlength=sources)
        assert np.abs(counts - targets[ends[tick + 1] - 1]).max() < 1
    assert blend.Blend(place, spec, total).counts(200).tolist() == counts.tolist()


def test_a_source_of_a_thousandth_comes_on_time_and_every_rank_gets_the_blend():
    data = raydata.mix(
        {"a": numbers(50), "b": numbers(31), "c": numbers(3)}, {"a": 0.7, "b": 0.299, "c": 0.001}
    )
    steps, _ = take(data, 400, size=40)
    rare = np.cumsum([sum(name == "c" for name, _ in step) for step in steps])
    assert np.abs(rare - 0.04 * np.arange(1, 401)).max() < 1
    for rank in range(4):
        rank_counts = [
            Counter(name for name, _ in step[10 * rank : 10 * rank + 10]) for step in steps
        ]
        assert all(6 <= counted["a"] <= 8 for counted in rank_counts) and any(
            counted["c"] for counted in rank_counts
        )


def test_each_source_is_exhausted_before_it_repeats_across_epochs():
    data = raydata.mix({"a": numbers(21), "b": numbers(5)}, {"a": 2, "b": 1}, epoch_samples=19)
    for options in ({}, {"drop_last": False}):
        samples = joined(take(data, 40, **options)[0])
        for name, count in (("a", 21), ("b", 5)):
            of_source = [n for source, n in samples if source == name]
            rounds = [
                of_source[at : at + count] for at in range(0, len(of_source) - count + 1, count)
            ]
            assert all(sorted(drawn) == list(range(count)) for drawn in rounds)
            assert len({tuple(drawn) for drawn in rounds}) > 3


def test_weights_may_change_on_resuming_and_each_source_keeps_its_place():
    sources = {"a": numbers(40), "b": numbers(30)}
    before, state = take(raydata.mix(sources, {"a": 3, "b": 1}), 5, ranks=2)
    changed = raydata.mix(sources, {"a": 1, "b": 3})
    after, _ = take(changed, 7, state=state, ranks=4)
    assert Counter(name for name, _ in joined(after)) == {"a": 14, "b": 42}
    steady = joined(take(raydata.mix(sources, {"a": 1, "b": 1}), 20)[0])
    for name in sources:
        of_source = [sample for sample in joined(before + after) if sample[0] == name]
        assert of_source == [sample for sample in steady if sample[0] == name][: len(of_source)]
    first, again = take(changed, 3, state=state)
    assert first + take(changed, 4, state=again, ranks=8)[0] == after
    with pytest.raises(raydata.StateError):
        take(raydata.mix(sources | {"b": numbers(31)}), 1, state=state)


def test_a_schedule_changes_the_weights_at_its_step():
    data = raydata.mix(
        {"a": numbers(9), "b": numbers(9)}, {"a": 1, "b": 0}, schedule={3: {"a": 1, "b": 3}}
    )
    assert [sum(name == "b" for name, _ in step) for step in take(data, 5)[0]] == [0, 0, 0, 6, 6]
    assert data.with_options(**{"weights.b": 3}).shares() == {"a": 0.25, "b": 0.75}


def test_a_bad_sample_is_replaced_from_its_own_source():
    data = raydata.mix({"a": numbers(20), "b": numbers(4, bad=[2])}, {"a": 1, "b": 1})
    with raydata.Loader(data, 8, num_actors=0) as loader:
        batches = list(loader)
    assert all(sorted(batch["of"].tolist()) == [4] * 4 + [20] * 4 for batch in batches)
    assert {(item["mix"], item["source"]) for item in loader.skipped} == {("b", "n4[2]")}
    assert take(data, 6, ranks=4)[0] == take(data, 6)[0]
    with pytest.raises(raydata.RunError, match="3 of 4 items"):
        take(raydata.mix({"a": numbers(20), "b": numbers(4, bad=[1, 2, 3])}, {"a": 1, "b": 1}), 6)


def test_an_unshuffled_pass_has_each_sample_once():
    data = raydata.mix({"a": numbers(5), "b": numbers(3)}, {"a": 1, "b": 0}, epoch_samples=100)
    assert take(data, 1, shuffle=False)[0] == [
        [*(("a", n) for n in range(5)), *(("b", n) for n in range(3))]
    ]


def test_tuples_get_their_sources_as_a_last_member():
    pairs = {
        name: raydata.from_dataset([(torch.ones(2), n) for n in range(4)], name) for name in "ab"
    }
    ((values, labels, names),) = epoch(raydata.mix(pairs), 8)
    assert (values.shape, labels.sum(), sorted(names)) == ((8, 2), 12, ["a"] * 4 + ["b"] * 4)


@pytest.mark.parametrize("kind", ["table", "sequences", "items"])
def test_stores_of_rows_mix(kind, tmp_path):
    (tmp_path / "raw").mkdir()
    unmasked = {"labels": "next_item"} if kind == "sequences" else {}
    data = ingest(KINDS[kind].config(tmp_path / "raw") | unmasked, tmp_path / "store")
    (alone,) = epoch(data, 999, shuffle=False)
    (mixed,) = epoch(raydata.mix({"a": data}), 999, shuffle=False)
    names = mixed.pop("source") if kind == "table" else mixed[-1]
    assert plain(mixed if kind == "table" else mixed[:-1]) == plain(
        [alone] if kind == "items" else alone
    )
    assert names == ["a"] * data.splits["train"]


def test_what_does_not_line_up_is_named(tmp_path):
    with pytest.raises(raydata.ConfigError, match="a has x; b has y"):
        raydata.Loader(raydata.mix({"a": numbers(3, x=1), "b": numbers(3, y=1)}), 2)
    assert epoch(raydata.mix({"a": numbers(3, x=1), "b": numbers(3)}, drop_keys="x"), 6)
    for other, message in (
        (np.zeros(3), "shapes"),
        (np.zeros(2, int), "float64 in a and int64 in b"),
    ):
        with pytest.raises(raydata.ConfigError, match=message):
            raydata.Loader(
                raydata.mix({"a": numbers(3, x=np.zeros(2)), "b": numbers(3, x=other)}), 2
            )
    with pytest.raises(raydata.ConfigError, match="lacks 'b'"):
        raydata.mix({"a": numbers(3), "b": numbers(3)}, {"a": 1})
    stores = {}
    for name, classes in (("a", ["cat", "dog"]), ("b", ["dog", "cat"])):
        write_video(tmp_path / "raw/cat/a.mp4")
        config = {
            "kind": "video",
            "index_paths": tmp_path / "raw",
            "size": [8, 8],
            "classes": classes,
        }
        stores[name] = ingest(config, tmp_path / name)
    with pytest.raises(raydata.ConfigError, match=r"'label' stand for \['cat', 'dog'\] in a"):
        raydata.mix(stores)


@pytest.mark.parametrize(
    "transform",
    [
        lambda sample, rng: {"value": sample["of"]},
        lambda sample, rng: {"value": sample["of"], "source": sample["source"]},
        lambda sample, rng: {"value": sample[{"a": "x", "b": "y"}[sample["source"]]]},
    ],
    ids=["drops the name", "passes it on", "goes by it"],
)
def test_a_transform_lines_keys_up_and_the_batch_still_names_the_sources(transform):
    data = raydata.mix({"a": numbers(3, x=3), "b": numbers(2, y=2, bad=[1])})
    options = {"shuffle": False, "transform": transform, "even_batches": True}
    ((batch, mask),) = epoch(data, 5, **options)
    assert batch["source"] == ["a", "a", "a", "b", ""]
    assert batch["value"][mask].tolist() == [3, 3, 3, 2]


def test_a_transform_lines_up_a_table_and_a_dataset_of_tuples(tmp_path):
    def transform(sample, rng):
        return {"y": np.float32(sample["target"] if isinstance(sample, dict) else sample[1])}

    (tmp_path / "a.csv").write_text("x,y\n1,0.5\n2,1.5\n")
    table = ingest({"kind": "table", "path": tmp_path / "a.csv", "target": "y"}, tmp_path / "a")
    data = raydata.mix({"rows": table, "pairs": raydata.from_dataset([(0, 7)])})
    (batch,) = epoch(data, 3, shuffle=False, transform=transform)
    assert batch["source"] == ["rows", "rows", "pairs"]
    assert batch["y"].tolist() == [0.5, 1.5, 7]


@pytest.mark.parametrize("members", [2, 3], ids=["drops the name", "passes it on"])
def test_a_transform_of_tuples_keeps_the_names_last(members):
    data = raydata.mix({name: raydata.from_dataset([(1.0, 7)], name) for name in "ab"})
    ((_, labels, names),) = epoch(data, 2, shuffle=False, transform=lambda s, _: s[:members])
    assert (labels.tolist(), names) == ([7, 7], ["a", "b"])


@pytest.mark.parametrize("size", [2, 4], ids=["in two batches", "in one"])
def test_keys_that_still_differ_after_the_transform_are_named(size):
    data = raydata.mix({"a": numbers(2), "b": numbers(2, y=1)})
    with pytest.raises(raydata.ConfigError, match="do not line up: b has y"):
        epoch(data, size, shuffle=False, transform=lambda sample, rng: sample)


def test_rates_are_compared_as_the_samples_have_them(tmp_path):
    def episodes_at(fps):
        path = Path(write_episodes(str(tmp_path / f"raw{fps}"), 1))
        info = json.loads((path / "meta/info.json").read_text())
        (path / "meta/info.json").write_text(json.dumps(info | {"fps": fps}))
        return ingest({"kind": "episodes", "path": path}, tmp_path / str(fps))

    def warned(first, second):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            raydata.mix({"a": first, "b": second})
        return [str(warning.message).split(", and their")[0] for warning in caught]

    view = {"type": "rgb", "shape": [8, 8, 3]}
    clips = {"shape_meta": {"obs": {"top": view}, "action": {"shape": [2]}}, "clip_len": 2}
    fast = episodes_at(25)
    slow = episodes_at(5)
    slow_clips = slow.with_options(**clips)
    assert warned(fast.with_options(**clips, frame_skip=5), slow_clips) == []
    assert warned(fast.with_options(**clips), slow_clips) == [
        "the steps in a second of a sample are 25.0 in a and 5.0 in b"
    ]
    assert len(warned(slow.with_options(**clips, frame_skip=5), slow_clips)) == 1
    assert len(warned(fast, slow)) == 1

    slow_chunks = slow.with_options(offsets={"action": [0, 1, 2]})
    assert warned(fast.with_options(offsets={"action": [0, 5, 10]}), slow_chunks) == []
    assert len(warned(fast.with_options(offsets={"action": [0, 1, 2]}), slow_chunks)) == 1

    path = write_video(tmp_path / "videos/a.mp4")
    videos = ingest({"kind": "video", "index_paths": path, "fps": 4.995, **clips}, tmp_path / "v")
    assert warned(videos, slow_clips) == []
    assert len(warned(videos.with_options(fps=10), slow_clips)) == 1


def test_a_dropped_key_may_be_of_a_source_that_lacks_a_split():
    split = raydata.from_dataset({"train": Numbers(4), "val": Numbers(2)})
    data = raydata.mix({"a": split, "b": numbers(3, x=1)}, drop_keys="x")
    assert epoch(data, 4, split="val")[0]["source"] == ["a", "a"]
    with pytest.raises(raydata.ConfigError, match="'y', which no source gives"):
        raydata.mix({"a": split}, drop_keys="y")


def test_episodes_at_other_offsets_get_a_warning(tmp_path):
    config = {
        "kind": "episodes",
        "path": write_episodes(str(tmp_path / "raw"), 1),
        "keys": "action",
    }
    data = ingest(config | {"offsets": {"action": [0, 1]}}, tmp_path / "store")
    with pytest.warns(
        UserWarning, match=r"'action', in seconds, are \[0.0, 0.04\] in a and \[0.0, 0.08\] in b"
    ):
        raydata.mix({"a": data, "b": data.with_options(offsets={"action": [0, 2]})})
    with pytest.raises(raydata.ConfigError, match="values have"):
        data.with_options(normalize=True).unnormalize("action", np.zeros((4, 1)))


def test_by_class_balances_a_dataset_and_replaces_within_the_class():
    targets = [7] * 90 + [3] * 8 + [5] * 2
    with pytest.warns(UserWarning, match="1 training samples have no class"):
        data = raydata.mix({"all": numbers(101, targets=[*targets, -1], bad=[91])}, by_class=True)
    steps, _ = take(data, 30, size=9)
    assert all(Counter(targets[n] for _, n in step) == {3: 3, 5: 3, 7: 3} for step in steps)
    assert all(str(targets[n]) == name for name, n in joined(steps))
    assert sorted(n for name, n in joined(steps) if name == "7") == list(range(90))
    assert take(data, 30, size=9, ranks=3)[0] == steps


def test_by_class_balances_a_table_and_videos(tmp_path):
    rows = "".join(f"{n},{'rare' if n < 3 else 'usual'}\n" for n in range(60))
    (tmp_path / "a.csv").write_text(f"x,y\n{rows}")
    table = {"kind": "table", "path": tmp_path / "a.csv", "target": "y", "chunk_rows": 2}
    for number in range(4):
        write_video(tmp_path / f"raw/{'usual' if number else 'rare'}/{number}.mp4")
    video = {"kind": "video", "index_paths": tmp_path / "raw", "size": [8, 8]}
    for source, key in ((table, "target"), (video, "label")):
        config = {"kind": "mix", "sources": {"all": source}, "by_class": True, "epoch_samples": 12}
        (batch,) = epoch(ingest(config | {"weights": {"rare": 3}}, tmp_path / key), 12)
        assert batch[key].bincount().tolist() == [9, 3]
        assert batch["source"] == [("rare", "usual")[label] for label in batch[key]]


@pytest.mark.slow
def test_a_stored_mix_masks_the_videos_actions_and_may_move(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_episodes(str(tmp_path / "raydata-demo/episodes"), count=4)
    for number in range(3):
        write_video(tmp_path / f"raydata-demo/videos/up/{number}.mp4", seed=number)
    (config,) = manual.texts_of(manual.ROOT / "docs/mixing.md", "yaml")
    (tmp_path / "a.yaml").write_text(config)
    stored = ingest(tmp_path / "a.yaml", tmp_path / "a")
    batch = epoch(stored, 16)[0]
    assert batch["action_mask"].tolist() == [name == "robot" for name in batch["source"]]
    assert batch["action_mask"].sum() == 12

    expected = plain(epoch(stored, 16))
    (tmp_path / "a").rename(tmp_path / "b")
    assert plain(epoch(raydata.open(tmp_path / "b"), 16)) == expected
    assert raydata.verify(tmp_path / "b") == []


def test_a_number_or_a_dimension_with_two_meanings_is_refused(tmp_path):
    def labelled(*classes):
        items = Numbers(2)
        items.classes = classes
        return raydata.from_dataset(items)

    def robot(*names):
        path = Path(write_episodes(str(tmp_path / "-".join(names)), 1))
        info = json.loads((path / "meta/info.json").read_text())
        info["features"]["action"]["names"] = {"motors": names}
        (path / "meta/info.json").write_text(json.dumps(info))
        config = {"kind": "episodes", "path": path, "keys": ["action", "observation.state"]}
        return ingest(config, path.with_suffix(".store"))

    classes = {"a": labelled("cat"), "b": labelled("cat", "dog"), "c": labelled("cat", "eel")}
    robots = {"a": robot("x", "y"), "b": robot("y", "x")}
    for sources in (classes, robots):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with pytest.raises(raydata.ConfigError, match=r"two meanings.*`check_names: false`"):
                raydata.mix(sources)
        with pytest.warns(UserWarning, match="mixed as they are"):
            raydata.mix(sources, check_names=False)
    with pytest.warns(UserWarning, match="mixed as they are"):
        raydata.mix({"a": robots["a"], "b": robot("left", "right")})
    assert "action" not in epoch(raydata.mix(robots, drop_keys="act*"), 4)[0]
