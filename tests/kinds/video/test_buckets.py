"""Buckets: one shape a step, exact replay, and no sample left out for good."""

import json
import pickle
import shutil
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from bucket_cases import (
    BUCKETS,
    COUNTS,
    FOLDERS,
    add_video,
    config_of,
    home_of,
    listed,
    loader_of,
    with_batch_sizes,
    write_footage,
)
from footage import decode_all
from helpers import epoch, ingest, plain, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

import raydata
from raydata.cli.first_config import write_config
from raydata.core.cluster.isolation import sharing_child
from raydata.kinds.video.assignment import assign

TOTAL = sum(COUNTS.values())
SEEDS = st.integers(0, 999)
BATCH_SIZES = st.lists(st.sampled_from([None, 4, 8]), min_size=5, max_size=5)


@pytest.fixture(scope="module", autouse=True)
def one_decoder():
    """These tests start hundreds of loaders, each of which would start a child."""
    with sharing_child():
        yield


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_footage(tmp_path_factory.mktemp("buckets"))


@pytest.fixture(scope="module")
def data(videos):
    return ingest(config_of(videos), videos.parent / "store")


@pytest.fixture(scope="module")
def cached(videos):
    return ingest(config_of(videos, cache="raw"), videos.parent / "cached")


@pytest.fixture
def folder(videos, tmp_path):
    """A copy of the videos that a test may change."""
    for name in ("videos", "originals"):
        shutil.copytree(videos.parent / name, tmp_path / name)
    return tmp_path


def shape_of(bucket):
    return (BUCKETS[bucket]["clip_len"], *BUCKETS[bucket]["size"], 3)


def paths_in(steps):
    return [row["path"] for rows in steps for row in rows]


def bucket_for(buckets, size, frames, seconds=np.nan, **options):
    config = raydata.VideoConfig(index_paths="x", buckets=buckets, frame_skip=1, **options)
    return assign(config, np.array([size]), np.array([frames]), np.array([seconds]))[0]


def test_a_video_takes_the_nearest_shape_and_the_longest_length_that_it_fills():
    assert bucket_for(BUCKETS, (1080, 1920), 8) == 0
    assert bucket_for(BUCKETS, (1080, 1920), 7) == 1
    assert bucket_for(BUCKETS, (1920, 1080), 500) == 2
    assert bucket_for(BUCKETS, (480, 640), 500) == 4
    assert bucket_for(BUCKETS, (640, 480), 7) == 3  # it does not fill the square one
    assert bucket_for(BUCKETS, (1080, 1920), 1) == 1  # it fills none
    assert bucket_for(BUCKETS, (1080, 1920), 500, 0.6, fps=10) == 1
    assert bucket_for(BUCKETS, (1080, 1920), 3, 0.8, fps=10) == 0


def test_a_bucket_of_one_frame_is_for_stills_and_for_videos_that_fill_no_other():
    buckets = [{"size": [32, 32], "clip_len": 1}, {"size": [16, 32], "clip_len": 8}]
    assert [bucket_for(buckets, (64, 64), frames) for frames in (1, 7, 8)] == [0, 0, 1]
    assert bucket_for(buckets, (16, 32), 1, fps=10) == 0


def test_of_one_shape_a_video_takes_the_largest_size_that_it_has_the_pixels_for():
    buckets = [{"size": [side, 2 * side]} for side in (256, 512, 128)]
    sides = (100, 128, 300, 4000)
    assert [bucket_for(buckets, (side, 2 * side), 99) for side in sides] == [2, 2, 0, 1]


def test_random_videos_go_where_the_documented_rules_send_them():
    rng = np.random.default_rng(0)
    for _ in range(30):
        shapes = {
            (*rng.choice([8, 16, 32], 2).tolist(), int(rng.choice([1, 4, 9]))) for _ in "123456"
        }
        shapes = sorted(shapes)
        buckets = [{"size": shape[:2], "clip_len": shape[2]} for shape in shapes]
        config = raydata.VideoConfig(index_paths="x", buckets=buckets, frame_skip=1)
        sizes = rng.choice([8, 12, 16, 32, 64], (40, 2))
        frames = rng.integers(1, 12, 40)
        chosen = assign(config, sizes, frames, frames / 25)
        for size, count, bucket in zip(sizes.tolist(), frames.tolist(), chosen, strict=True):
            ranks = [rank_of(shape, size, count) for shape in shapes]
            assert ranks[bucket] == min(ranks)


def rank_of(shape, size, frames):
    height, width, length = shape
    ratio = Fraction(height, width) / Fraction(*size)
    enlarges = height > size[0] or width > size[1]
    area = height * width if enlarges else -height * width
    return max(length - frames, 0), length == 1, max(ratio, 1 / ratio), -length, area


def test_an_unshuffled_pass_gives_every_sample_once_in_its_own_bucket(data):
    batches = epoch(data.with_options(clips_per_video=2), 4, shuffle=False)
    samples = Counter()
    for batch in batches:
        assert {home_of(path) for path in batch["path"]} == set(batch["bucket"].tolist())
        assert batch["video"].shape[1:] == shape_of(batch["bucket"][0])
        samples.update(zip(batch["path"], batch["clip_index"].tolist(), strict=True))
    assert len(samples) == samples.total() == 2 * TOTAL


def test_a_buckets_pixels_are_those_of_ffmpeg(data):
    (batch,) = [batch for batch in epoch(data, 8, shuffle=False) if batch["bucket"][0] == 2]
    filters = "format=rgb24,scale=22:32:flags=bilinear,crop=16:32"
    upright = decode_all(batch["path"][0], (32, 16), filters)
    expected = upright[batch["frame_indices"][0].numpy()]
    assert np.abs(batch["video"][0].numpy() - expected.astype(int)).mean() < 6


@settings(max_examples=25)
@given(BATCH_SIZES, st.integers(1, 9), SEEDS, st.booleans(), st.sampled_from([1, 2]))
def test_an_epoch_has_each_sample_at_most_once(data, sizes, default, seed, drop_last, per_read):
    data = with_batch_sizes(data, sizes).with_options(clips_per_read=per_read)
    loader = loader_of(data, default, seed=seed, drop_last=drop_last)
    steps = listed(loader)
    samples = [(row["path"], row["clip_index"]) for rows in steps for row in rows]
    assert len(set(samples)) == len(samples)
    size_of = {}
    for rows in steps:
        (bucket,) = {row["bucket"] for row in rows}
        size_of[bucket] = sizes[bucket] or default
        assert len(rows) == size_of[bucket] or (len(rows) < size_of[bucket] and not drop_last)
    most_dropped = sum(size - 1 for size in size_of.values()) if drop_last else 0
    assert loader.num_samples == TOTAL * per_read
    assert 0 <= loader.num_samples - len(samples) <= most_dropped


@settings(max_examples=8)
@given(BATCH_SIZES, SEEDS, st.booleans(), st.booleans())
def test_ranks_have_equal_shapes_and_steps_and_share_the_batches_of_one(
    cached, sizes, seed, shuffle, drop_last
):
    data = with_batch_sizes(cached, sizes)
    options = {"seed": seed, "shuffle": shuffle, "drop_last": drop_last}
    alone = epoch(data, 4, **options)
    for world_size in (2, 4):
        ranks = [
            epoch(data, 4, rank=rank, world_size=world_size, **options)
            for rank in range(world_size)
        ]
        for whole, *parts in zip(alone, *ranks, strict=True):
            assert {part["video"].shape[1:] for part in parts} == {whole["video"].shape[1:]}
            assert not drop_last or len({len(part["video"]) for part in parts}) == 1
            assert [path for part in parts for path in part["path"]] == whole["path"]
            assert torch.equal(torch.cat([part["video"] for part in parts]), whole["video"])


@settings(max_examples=4)
@given(BATCH_SIZES, SEEDS, st.booleans())
def test_a_run_resumes_at_every_step_on_another_world_size(data, sizes, seed, drop_last):
    data = with_batch_sizes(data, sizes).with_options(augment={"flip": 0.5})
    options = {"seed": seed, "drop_last": drop_last}
    with loader_of(data, 4, rank=1, world_size=4, **options) as loader:
        states = [loader.state_dict()] + [loader.state_dict() for _ in loader]
    with loader_of(data, 4, **options) as loader:
        whole = list(loader)
        whole.append(next(iter(loader)))
    for state, expected in zip(states, whole, strict=True):
        with loader_of(data, 4, **options) as resumed:
            resumed.load_state_dict(json.loads(json.dumps(state)))
            assert plain(next(iter(resumed))) == plain(expected)
        assert state.keys() == states[0].keys()


def test_no_sample_is_left_out_for_good(data):
    loader = loader_of(data, 4)
    epochs = [listed(loader, number) for number in range(12)]
    assert len({path for steps in epochs for path in paths_in(steps)}) == TOTAL
    assert len({tuple(rows[0]["bucket"] for rows in steps) for steps in epochs}) > 6
    given_as = {(home_of(row["path"]), row["bucket"]) for e in epochs for s in e for row in s}
    assert given_as == {(0, 0), (1, 1), (2, 2), (3, 1), (4, 4)}


def test_no_join_pads_a_clip_under_on_short_reject(data):
    data = data.with_options(on_short="reject")
    refusal = r"Bucket 1 \(2 frames of \[16, 32\]\) .* 8 samples, .* `on_short: reject`"
    with pytest.raises(raydata.ConfigError, match=refusal):
        loader_of(with_batch_sizes(data, [4, 10, 4, 10, 4]))
    # The two short buckets fill their batch only with the wide videos, which are longer.
    with pytest.warns(UserWarning, match=r"Bucket 0 .* come in bucket 1"):
        batches = epoch(with_batch_sizes(data, [12, 19, 7, 19, 5]), 1)
    assert len({path for batch in batches for path in batch["path"]}) == TOTAL
    assert all((batch["frame_indices"].diff() > 0).all() for batch in batches)


@pytest.mark.parametrize(("key", "value"), [("size", [8, 8]), ("clip_len", 4)])
def test_an_option_that_every_bucket_overrides_is_refused(data, key, value):
    with pytest.raises(raydata.ConfigError, match=f"`{key}` would change nothing"):
        data.with_options(**{key: value})
    first = BUCKETS[0] | {key: None}
    data = data.with_options(buckets=[first, BUCKETS[2]], size=[16, 32])
    shape = data.with_options(**{key: value}).bucket_shapes[0]
    assert np.array_equal(getattr(shape, key), value)


def test_an_ingest_warns_of_a_size_that_every_bucket_overrides(videos, data, tmp_path):
    warning = "`size` has no effect, since every bucket has its own"
    assert warning in ingest(config_of(videos / "square", size=[8, 8]), tmp_path).report["warnings"]
    assert warning not in data.report["warnings"]


def test_init_proposes_only_buckets_that_get_videos_and_no_idle_option(videos, tmp_path):
    write_config(str(videos), str(tmp_path / "config.yaml"), buckets=True)
    data = ingest(tmp_path / "config.yaml", tmp_path / "store")
    counts = [bucket["videos"] for bucket in data.report["buckets"]]
    assert sorted(counts) == sorted(COUNTS.values())
    assert not {"size", "clip_len"} & data.config.given().keys()


def test_init_takes_no_lengths_from_the_files_that_segments_are_cut_from(videos, tmp_path):
    paths = sorted(videos.glob("*/0[01].mp4"))
    rows = [{"path": str(path), "start": 0.0, "end": 0.2, "label": "a"} for path in paths]
    write_jsonl(tmp_path / "index.jsonl", rows)
    write_config(str(tmp_path / "index.jsonl"), str(tmp_path / "config.yaml"), buckets=True)
    data = ingest(tmp_path / "config.yaml", tmp_path / "store")
    assert all(bucket["videos"] for bucket in data.report["buckets"])
    assert {shape.clip_len for shape in data.bucket_shapes} == {17}


def test_samples_names_what_a_step_gives(data):
    with loader_of(with_batch_sizes(data, [3, 6, None, 1, 5])) as loader:
        for batch in loader:
            table = loader.samples()
            assert table["path"].to_pylist() == batch["path"]
            assert table["bucket"].to_pylist() == batch["bucket"].tolist()
            assert loader.global_count == loader.local_count == len(batch["video"])


def test_a_world_size_that_does_not_divide_a_buckets_batch_is_refused_by_name(data):
    data = with_batch_sizes(data, [4, 4, 6, 4, 4])
    with pytest.raises(raydata.ConfigError, match=r"buckets\.2\.batch_size=6 .* 4 ranks"):
        loader_of(data, 4, rank=0, world_size=4)
    assert len(loader_of(data, 1, rank=0, world_size=2)) == 6  # no bucket uses the loader's size


def test_even_batches_have_blanks_in_the_shape_of_their_bucket(data):
    ranks = [
        epoch(data, 4, shuffle=False, even_batches=True, rank=rank, world_size=4)
        for rank in range(4)
    ]
    for step in zip(*ranks, strict=True):
        assert len({batch["video"].shape for batch, _ in step}) == 1
    assert sum(mask.sum() for batches in ranks for _, mask in batches) == TOTAL


@pytest.mark.parametrize("cache", ["none", "raw"])
def test_a_bad_sample_is_replaced_from_its_own_bucket(folder, cache):
    config = config_of(folder / "videos", cache=cache, max_bad_fraction=0.5)
    data = ingest(config, folder / "store")
    # Under a cache, only a video that has joined another bucket is read from its file.
    bad = folder / "videos/tall-short/00.mp4"
    bad.write_bytes(bytes(bad.stat().st_size))
    with loader_of(data, 4) as loader:
        named = listed(loader)
        batches = list(loader)
    (step,) = [step for step, rows in enumerate(named) if str(bad) in paths_in([rows])]
    assert {(failure["source"], failure["step"]) for failure in loader.skipped} == {
        (str(bad), step)
    }
    assert batches[step]["video"].shape == (4, *shape_of(1))
    assert {home_of(path) for path in batches[step]["path"]} <= {1, 3}
    assert str(bad) not in batches[step]["path"]


def test_an_excluded_sample_is_replaced_from_its_own_bucket_and_no_other_moves(data):
    with loader_of(data) as loader:
        before = listed(loader)
        excluded = {rows[0]["bucket"]: rows[0]["sample_id"] for rows in before}.values()
        loader.exclude(list(excluded))
        batches = list(loader)
    for rows, batch in zip(before, batches, strict=True):
        for row, path in zip(rows, batch["path"], strict=True):
            assert (path != row["path"]) == (row["sample_id"] in excluded)
            assert home_of(path) == row["bucket"]
    with loader_of(data, 3, shuffle=False) as loader:
        loader.exclude(list(excluded))
        counts = [(len(batch["video"]), loader.global_count) for batch in loader]
    assert np.sum(counts, axis=0).tolist() == [TOTAL - len(BUCKETS)] * 2


def test_excluding_a_whole_bucket_is_refused_at_once(data):
    loader = loader_of(data)
    before = listed(loader)
    ids = [row["sample_id"] for rows in before for row in rows if row["bucket"] == 3]
    with pytest.raises(raydata.ConfigError, match=r"bucket 3 \(2 frames of \[32, 16\]\)"):
        loader.exclude(ids)
    assert listed(loader) == before


def test_the_clips_of_one_read_stay_side_by_side(data):
    for batch in epoch(data.with_options(clips_per_read=2), 4):
        assert batch["path"][::2] == batch["path"][1::2]


@pytest.mark.parametrize("size", [2, 4])
def test_a_raw_cache_changes_no_batch_even_of_joined_buckets(data, cached, size):
    assert plain(epoch(cached, size)) == plain(epoch(data, size))
    assert cached.report["cache"]["bytes"] < 2 * sum(
        frames * np.prod(bucket["size"]) * 3
        for bucket, frames in zip(BUCKETS, (30, 6, 30, 6, 30), strict=True)
    )


def test_a_cache_serves_only_the_sizes_that_it_was_made_for(cached):
    for options in ({"buckets": BUCKETS[:4]}, {"buckets": [], "size": [16, 32]}):
        with pytest.raises(raydata.ConfigError, match="no raw cache for this size"):
            cached.with_options(**options)


def test_a_compact_cache_gives_each_bucket_its_frames(videos, data, tmp_path):
    compact = ingest(config_of(videos, cache="compact"), tmp_path)
    for ours, true in zip(epoch(compact, 4), epoch(data, 4), strict=True):
        assert ours["path"] == true["path"]
        assert (ours["video"].float() - true["video"]).abs().mean() < 4


def test_random_crops_are_drawn_around_the_shape_of_their_bucket(data):
    augment = {"random_resized_crop": True, "scale": [1, 1], "ratio": [1, 1]}
    cropped = epoch(data.with_options(augment=augment), 2)
    for ours, whole in zip(cropped, epoch(data, 2), strict=True):
        colours = ours["video"].float() - whole["video"]
        assert colours.abs().mean() < 20


@pytest.mark.parametrize(
    ("shuffle", "drop_last", "prune"),
    [(True, True, False), (True, False, True), (False, False, False)],
)
def test_an_epoch_goes_on_over_new_versions_with_what_it_has_not_given(
    folder, shuffle, drop_last, prune
):
    config = config_of(folder / "videos")
    options = {"shuffle": shuffle, "drop_last": drop_last, "on_change": "continue"}
    loader = loader_of(ingest(config, folder / "store"), 4, **options)
    given_paths = []
    for day in range(2):
        for _ in range(3):
            given_paths += loader.samples(*loader.place)["path"].to_pylist()
            loader.seek(0, loader.step + 1)
        state = loader.state_dict()
        (folder / f"videos/turned/{day:02}.mp4").unlink()
        for name in ("wide", "tall-short", "square"):
            add_video(folder, name, 50 + day)
            add_video(folder, name, 60 + day)
        data = ingest(config, folder / "store", prune=prune)
        loader = loader_of(data, 4, **options)
        loader.load_state_dict(state)
    rest = listed(loader, 0, loader.step)
    with pickle.loads(pickle.dumps(loader)) as copy:
        assert [batch["path"] for batch in copy] == [paths_in([rows]) for rows in rest]
    given_paths += paths_in(rest)
    today = {str(path) for path in folder.glob("videos/*/*.mp4")}
    assert len(set(given_paths)) == len(given_paths)
    assert set(paths_in(rest)) <= today
    assert len(today - set(given_paths)) <= (4 * 3 if drop_last else 0)
    assert listed(loader, 1) == listed(loader_of(data, 4, **options), 1)


def test_the_report_has_each_buckets_count_and_its_share_of_pixels_cropped(data):
    summaries = data.report["buckets"]
    assert [summary["videos"] for summary in summaries] == list(COUNTS.values())
    cropped = [summary["cropped"] for summary in summaries]
    assert cropped == pytest.approx([1 / 4, 1 / 4, 1 / 4, 1 / 6, 0], abs=1e-3)
    assert "3: 2 frames of [32, 16]" in Path(data.uri, "report.html").read_text()


def test_head_and_a_transform_see_the_bucket(data):
    data = with_batch_sizes(data, [3] * 5)
    assert data.head(13)["bucket"].to_pylist() == [0] * 11 + [1] * 2

    def describe(sample, rng):
        return {"is_home": FOLDERS[sample["bucket"]] in sample["path"], "draw": rng.random()}

    batches = epoch(data, 1, transform=describe, drop_last=False)
    assert all(batch["is_home"].all() for batch in batches)
    assert len({draw for batch in batches for draw in batch["draw"].tolist()}) == TOTAL


@pytest.mark.slow
def test_actors_give_the_same_batches(data, cluster):
    data = with_batch_sizes(data, [3, 6, None, 1, 5])
    assert plain(epoch(data, 2, num_actors=1)) == plain(epoch(data, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": [{"clip_len": 4}]}, "bucket 0 needs a `size"),
        ({"buckets": [{}, {"batch_size": 4}], "size": [8, 8]}, "buckets 0 and 1 both have"),
        ({"buckets": BUCKETS, "crop": False}, "`buckets` and `crop: false`"),
        ({"buckets": BUCKETS, "keep_columns": ["bucket"]}, "a key `bucket` of its own"),
        ({"buckets": BUCKETS, "audio": {"seconds": [1, 2]}}, "2 lengths for 5 buckets"),
        ({"buckets": BUCKETS, "resize": 20}, r"smaller than the clips' \[24, 24\]"),
        ({"buckets": [{"size": [16384, 16384], "clip_len": 9}]}, "One sample would take"),
    ],
)
def test_buckets_that_cannot_be_are_refused(options, message):
    with pytest.raises(raydata.ConfigError, match=message):
        raydata.VideoConfig(index_paths="x", **options)
