"""A mix of sources with buckets: one bucket a step, true shares, and nothing lost."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from footage import H264, write_video
from helpers import epoch, ingest, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import raydata
from raydata.core.order.positions import EpochSpec
from raydata.kinds.mixing import blend
from raydata.kinds.mixing.buckets import CellBlend

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

BUCKETS = [
    {"size": [16, 24], "clip_len": 2},
    {"size": [24, 16], "clip_len": 2, "batch_size": 2},
    {"size": [16, 24], "clip_len": 1, "batch_size": 6},
]
SHAPES = [(4, 2, 16, 24), (2, 2, 24, 16), (6, 1, 16, 24)]


@settings(max_examples=25)
@given(st.data(), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_each_cell_keeps_up_with_its_share_in_full_batches(data, buckets, sources, ramp):
    def lists(values, count):
        return st.lists(st.sampled_from(values), min_size=count, max_size=count).filter(any)

    sizes = np.array([data.draw(lists([0, 1, 7, 300], buckets)) for _ in range(sources)]).T
    batch_sizes = data.draw(lists([1, 2, 8, 64], buckets))
    shares = [blend.shares(data.draw(lists([0, 0.01, 1, 5], sources))) for _ in range(2)]
    place = blend.start_of({"ticks": [0, 300], "shares": shares, "ramp": ramp}, buckets)
    spec = EpochSpec(split="train", seed=0, global_batch_size=8, shuffle=True, drop_last=True)
    dealer = CellBlend(place, spec, 17, sizes, batch_sizes)
    counts = np.array([dealer.counts(tick) for tick in range(601)]).reshape(601, buckets, sources)
    steps = np.diff(counts, axis=0)
    assert (steps >= 0).all()
    assert ((steps.sum(axis=2) > 0).sum(axis=1) == 1).all()
    assert ((steps.sum(axis=2) == batch_sizes) | (steps.sum(axis=2) == 0)).all()
    for taken, weights in zip(steps.reshape(2, 300, buckets, sources), shares, strict=True):
        if ramp and weights is shares[0]:
            continue
        cells = sizes / sizes.sum(axis=0) * weights
        expected = cells * 300 / (cells.sum(axis=1) / batch_sizes).sum()
        assert (np.abs(taken.sum(axis=0) - expected) <= 4 * np.array(batch_sizes)[:, None]).all()
        assert not taken[:, cells == 0].any()
    at_once = CellBlend(place, spec, 17, sizes, batch_sizes).counts(600)
    np.testing.assert_array_equal(at_once, counts[600].ravel())


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """`films` has one upright video, `phones` has two and sound, and `photos` only stills."""
    folder = tmp_path_factory.mktemp("buckets")
    upright = f"{H264} -vf transpose"
    for number in range(6):
        write_video(
            folder / f"films/{'ab'[number // 4]}/{number}.mp4",
            6,
            upright if number == 5 else H264,
            number,
        )
    for number in range(2):
        sound = f"-f lavfi -i sine=440:duration=0.24 {upright} -c:a aac"
        write_video(folder / f"phones/{number}.mp4", 6, sound, 10 + number)
    (folder / "photos").mkdir()
    for number in range(7):
        Image.new("RGB", (48, 32), (30 * number, 9, 9)).save(folder / f"photos/{number}.png")
    common = {"kind": "video", "buckets": BUCKETS, "frame_skip": 1}
    options = {"films": {}, "phones": {"audio": {"rate": 8000}}, "photos": {"images": True}}
    return {
        name: ingest(common | {"index_paths": str(folder / name)} | more, folder / f"{name}-store")
        for name, more in options.items()
    }


def mixed(sources, weights=None, **options):
    weights = weights or {"films": 2, "phones": 1, "photos": 1}
    return raydata.mix(sources, weights, optional=["label", "audio*", "timestamps"], **options)


def take(data, steps, ranks=1, state=None, on_change=None):
    """Each step's samples with their bytes, and the state after each step."""
    per_rank = []
    for rank in range(ranks):
        with raydata.Loader(data, 4, rank=rank, world_size=ranks, num_actors=0) as loader:
            if state:
                loader.load_state_dict(state, on_change)
            samples = []
            states = []
            for batch in itertools.islice(
                itertools.chain.from_iterable(itertools.repeat(loader)), steps
            ):
                media = (batch[key].numpy() for key in ("video", "audio"))
                columns = [map(np.ndarray.tobytes, values) for values in media]
                samples.append([*zip(batch["source"], batch["path"], *columns, strict=True)])
                states.append(json.loads(json.dumps(loader.state_dict())))
        per_rank.append(samples)
    return [[*itertools.chain(*step)] for step in zip(*per_rank, strict=True)], states


def test_a_step_is_one_bucket_and_lists_its_samples(sources):
    buckets = set()
    with raydata.Loader(mixed(sources, epoch_samples=40), 4, num_actors=0) as loader:
        for batch in loader:
            (bucket,) = set(batch["bucket"].tolist())
            buckets.add(bucket)
            assert batch["video"].shape[:4] == SHAPES[bucket]
            assert loader.samples()["path"].to_pylist() == batch["path"]
            has_sound = [source == "phones" for source in batch["source"]]
            assert batch["audio_present"].tolist() == has_sound
            assert batch["audio"].flatten(1).any(dim=1).tolist() == has_sound
    assert buckets == {0, 1, 2}


def test_shares_hold_and_a_sources_smallest_bucket_comes_as_often_as_its_others(sources):
    with raydata.Loader(mixed(sources, epoch_samples=600), 4, num_actors=0) as loader:
        rows = [row for step in range(len(loader)) for row in loader.samples(0, step).to_pylist()]
    for name, share in {"films": 0.5, "phones": 0.25, "photos": 0.25}.items():
        counts = Counter(row["path"] for row in rows if row["source"] == name)
        assert len(counts) == sources[name].splits["train"]
        assert counts.total() == pytest.approx(share * len(rows), abs=6)
        assert max(counts.values()) - min(counts.values()) <= 2


def test_a_state_from_any_step_replays_on_another_world_size(sources):
    data = mixed(sources)
    steps, states = take(data, 7)
    for step, state in enumerate(states[:5]):
        assert take(data, 2, ranks=2, state=state)[0] == steps[step + 1 : step + 3]
    with pytest.raises(raydata.ConfigError, match=r"buckets\.1\.batch_size"):
        raydata.Loader(data, 4, rank=0, world_size=4)


def test_other_weights_hold_from_the_step_of_a_resume(sources):
    _, states = take(mixed(sources), 2)
    steps, _ = take(mixed(sources, {"films": 1, "phones": 0, "photos": 0}), 4, state=states[-1])
    assert {sample[0] for step in steps for sample in step} == {"films"}


def test_an_unshuffled_pass_gives_every_sample_once_in_its_own_bucket(sources):
    batches = epoch(mixed(sources), 4, shuffle=False)
    paths = [path for batch in batches for path in batch["path"]]
    assert len(paths) == len(set(paths)) == 15
    assert Counter(int(bucket) for batch in batches for bucket in batch["bucket"]) == {
        0: 5,
        1: 3,
        2: 7,
    }


def test_classes_are_balanced_across_buckets(sources):
    data = raydata.mix(
        {"films": sources["films"].with_options(buckets=BUCKETS[:2])},
        by_class=True,
        epoch_samples=40,
    )
    batches = epoch(data, 4)
    labels = [data.lead.classes[label] for batch in batches for label in batch["label"]]
    assert labels == [name for batch in batches for name in batch["source"]]
    assert abs(labels.count("a") - labels.count("b")) <= 4
    assert len({path for batch in batches for path in batch["path"]}) == 6


def test_a_source_that_rejects_padding_keeps_the_mix_from_padding(sources):
    buckets = [BUCKETS[0] | {"clip_len": 4}, BUCKETS[2] | {"batch_size": 8}]
    stores = {name: sources[name].with_options(buckets=buckets) for name in ("films", "photos")}
    stores["photos"] = stores["photos"].with_options(on_short="reject")
    batches = epoch(raydata.mix(stores, optional=["label"], epoch_samples=40), 4)
    lengths = {(name, batch["video"].shape[1]) for batch in batches for name in batch["source"]}
    assert lengths == {("films", 4), ("photos", 1)}


def test_sources_with_other_buckets_are_refused(sources):
    other = sources | {"films": sources["films"].with_options(buckets=BUCKETS[:2])}
    with pytest.raises(raydata.ConfigError, match="Give every source the same `buckets`"):
        mixed(other)


def test_an_excluded_video_is_replaced_from_its_own_source_and_bucket(sources):
    data = mixed(sources, epoch_samples=40)
    undisturbed = epoch(data, 4)
    with raydata.Loader(data, 4, num_actors=0) as loader:
        rows = (row for step in range(len(loader)) for row in loader.samples(0, step).to_pylist())
        victim = next(row for row in rows if row["path"].endswith("films/a/0.mp4"))
        loader.exclude([victim["sample_id"]])
        for batch, before in zip(loader, undisturbed, strict=True):
            assert (batch["source"], batch["video"].shape) == (
                before["source"],
                before["video"].shape,
            )
            for path, earlier in zip(batch["path"], before["path"], strict=True):
                assert (path != earlier) == (earlier == victim["path"])


def test_a_run_finishes_its_epoch_and_then_takes_the_new_samples(sources, tmp_path):
    def grown(count):
        for number in range(count):
            if not (path := tmp_path / f"new/{number}.png").exists():
                path.parent.mkdir(exist_ok=True)
                Image.new("RGB", (48, 32), (9, 20 * number, 9)).save(path)
        photos = {"kind": "video", "index_paths": str(tmp_path / "new"), "images": True}
        config = photos | {"buckets": BUCKETS, "frame_skip": 1}
        stores = sources | {"photos": ingest(config, tmp_path / "store")}
        return mixed(stores, epoch_samples=48)

    before = grown(6)
    length = len(raydata.Loader(before, 4))
    undisturbed, states = take(before, length)
    steps, later = take(grown(8), 3 * length, state=states[1], on_change="continue")
    assert steps[: length - 2] == undisturbed[2:]
    photos = {path for step in steps[length - 2 :] for name, path, *_ in step if name == "photos"}
    assert len(photos) == 8
    assert take(grown(8), 4, state=later[length - 5])[0] == steps[length - 4 : length]


@pytest.mark.slow
def test_actors_give_the_same_batches(sources, cluster):
    data = mixed(sources)
    assert plain(epoch(data, 4, num_actors=1)) == plain(epoch(data, 4))
