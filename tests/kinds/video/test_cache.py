"""The clip cache changes how frames are got, and not which."""

import numpy as np
import pytest
import torch
from footage import damage, numbers_in, write_video
from helpers import cli, epoch, ingest, plain
from kind_cases import video_config

import raydata
from raydata.media import cache

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spare_decoder")]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PIECE_BYTES", 13 * 64 * 96 * 3)  # so that clips span pieces
    return video_config(tmp_path / "raw") | {"size": [64, 96]}


def worst_psnr(ours, true):
    errors = (ours["video"].double() - true["video"]).square().mean(dim=(2, 3, 4))
    return float(10 * torch.log10(255**2 / errors.max()))


def test_raw_gives_the_uncached_bytes_and_takes_its_states(config, tmp_path):
    cached = ingest(config | {"cache": "raw"}, tmp_path / "a")
    cold = ingest(config, tmp_path / "b")
    assert cached.fingerprint == cold.fingerprint
    longer = {"clip_len": 20, "on_short": "loop"}
    expected = [plain(epoch(data, 6)) for data in (cold, cold.with_options(**longer))]
    for path in (tmp_path / "raw").rglob("*.mp4"):
        path.unlink()
    assert [plain(epoch(data, 6)) for data in (cached, cached.with_options(**longer))] == expected
    with pytest.raises(raydata.ConfigError, match="no raw cache for this size"):
        cached.with_options(size=[8, 8])


@pytest.mark.parametrize("size", [[64, 96], [33, 47]])
def test_compact_keeps_order_and_frames_and_says_that_it_is_lossy(size, config, tmp_path):
    cached = ingest(config | {"cache": "compact", "size": size}, tmp_path / "a")
    assert "lossy" in cached.report["warnings"][0]
    for ours, true in zip(
        epoch(cached, 6), epoch(cached.with_options(cache="none"), 6), strict=True
    ):
        assert plain(ours | {"video": 0}) == plain(true | {"video": 0})
        assert 38 <= cached.report["cache"]["min_psnr"] <= worst_psnr(ours, true) + 1e-6
        assert size != [64, 96] or np.array_equal(numbers_in(ours["video"]), ours["frame_indices"])


def test_real_footage_is_at_least_38_decibels(public, tmp_path):
    names = ["bigbuckbunny.mp4", "v_Basketball_g01_c01.avi"]
    config = {"kind": "video", "index_paths": [public / "video" / name for name in names]}
    data = ingest(config | {"size": [90, 160], "cache": "compact"}, tmp_path)
    assert worst_psnr(*epoch(data, 2), *epoch(data.with_options(cache="none"), 2)) >= 38
    assert data.report["cache"]["bytes"] < data.report["counts"]["frames"] * 90 * 160 * 3 / 6


def test_only_new_videos_are_cached_again_and_prune_keeps_the_rest(config, tmp_path):
    first = ingest(config | {"cache": "raw"}, tmp_path / "a").report
    write_video(tmp_path / "raw/class0/new.mp4", seed=77)
    second = ingest(config | {"cache": "raw", "clip_len": 6}, tmp_path / "a", prune=True)
    assert second.report["tasks"]["done"] == 2  # its index, and its frames
    assert second.report["cache"]["bytes"] - first["cache"]["bytes"] == 40 * 64 * 96 * 3
    assert raydata.verify(tmp_path / "a") == []
    next(tmp_path.glob("a/shards/*.rgb")).unlink()
    assert "is missing" in raydata.verify(tmp_path / "a")[0]


def test_the_budget_is_checked_before_anything_is_cached(config, tmp_path):
    needed = sum(range(30, 40)) * 64 * 96 * 3
    with pytest.raises(raydata.ConfigError, match=r"would take 6\.4 MB, past cache_max_bytes"):
        ingest(config | {"cache": "raw", "cache_max_bytes": needed - 1}, tmp_path / "a")
    assert not list(tmp_path.glob("a/shards/*.rgb"))
    data = ingest(config | {"cache": "raw", "cache_max_bytes": needed}, tmp_path / "a")
    assert data.report["cache"]["bytes"] == needed


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_damaged_video_stays_uncached_and_fails_as_it_would(shuffle, config, tmp_path):
    damage(tmp_path / "raw/class1/03.mp4")
    data = ingest(config | {"cache": "raw", "max_bad_fraction": 0.1}, tmp_path / "a")
    runs = []
    assert data.report["cache"]["uncached"] == 1
    for store in (data, data.with_options(cache="none")):
        with raydata.Loader(store, 4, shuffle=shuffle, num_actors=0) as loader:
            runs.append((plain(list(loader)), loader.skipped, loader.stats["samples"]))
    assert runs[0] == runs[1]
    assert runs[0][1]


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ([], "bottleneck is decoding. Set `cache`"),
        (["--transform", "slow.py:slow"], "bottleneck is transforming"),
        (["cache=raw", "--step-seconds", "0.2"], "bottleneck is the training step"),
    ],
)
def test_profile_names_the_bottleneck(options, verdict, config, tmp_path):
    (tmp_path / "a.yaml").write_text("kind: video\nindex_paths: raw\nsize: [64, 96]\nclip_len: 8")
    (tmp_path / "slow.py").write_text("import time\ndef slow(s, rng):\n time.sleep(0.2)\n return s")
    quick = ["--num-actors", 0, "--seconds", 1, "--global-batch-size", 4]
    done = cli("profile", "a.yaml", *quick, *options, cwd=tmp_path)
    assert verdict in done.stdout, done.stdout + done.stderr


def test_two_loaders_in_one_process_decode_the_compact_cache_at_once(config, tmp_path):
    data = ingest(config | {"cache": "compact", "clip_len": 12}, tmp_path / "a")
    options = {"shuffle": False, "num_actors": 0, "prefetch_batches": 50}
    with raydata.Loader(data, 2, **options) as first, raydata.Loader(data, 2, **options) as second:
        for _ in range(5):
            assert all(plain(a) == plain(b) for a, b in zip(first, second, strict=True))


def test_a_video_that_timed_out_is_cached_by_the_next_ingest(config, tmp_path):
    ingest(config, tmp_path / "a")
    config |= {"cache": "raw", "index_paths": tmp_path / "raw/class0/00.mp4"}
    hurried = ingest(config | {"decode_timeout_seconds": 1e-9, "size": [640, 960]}, tmp_path / "a")
    assert hurried.report["cache"]["uncached"] == 1
    assert ingest(config | {"size": [640, 960]}, tmp_path / "a").report["cache"]["uncached"] == 0
