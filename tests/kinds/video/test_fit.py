"""`resize` and letterboxes give the pixels of their usual recipes, for a live frame too."""

import io
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from footage import ffmpeg
from helpers import epoch, ingest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2 import functional

from raydata.core.cluster.isolation import sharing_child
from raydata.core.io import storage
from raydata.core.store.shards import Shards
from raydata.media import cache
from raydata.media.crops import Box, Crop, place, scaled_size
from raydata.media.decode import decode_clip
from raydata.media.ffmpeg import prepare_frame
from raydata.media.index import INDEX_TYPE, pack
from raydata.media.probe import probe
from raydata.media.recordings import Recording
from raydata.media.sources import Decoding, Indexed

SIDES = st.tuples(st.integers(1, 900), st.integers(1, 900))


@pytest.fixture(scope="module", params=["640:480", "270:480"])
def video(request, public, tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "a.mp4"
    options = f"-frames:v 1 -an -vf scale={request.param},setsar=1".split()
    ffmpeg("-ss", "3", "-i", public / "video" / "bigbuckbunny.mp4", *options, path)
    return str(path), probe(str(path), None)


@pytest.fixture(scope="module")
def one_decoder():
    with sharing_child():
        yield


def frame_of(video, size, crop):
    return decode_clip(*video, np.zeros(1, int), size, [crop])[0][0]


def whole(video):
    data = ffmpeg("-i", video[0], *["-f", "rawvideo", "-pix_fmt", "rgb24", "-"])
    return np.frombuffer(data, np.uint8).reshape(*video[1].shown_size, 3)


def distance(ours, true):
    return np.abs(ours.astype(int) - np.asarray(true)).mean()


@given(SIDES, st.integers(1, 40), st.integers(0, 9))
def test_resize_takes_the_pixels_that_torchvision_takes(shown, side, less):
    shown = max(shown[0], shown[1] // 8), max(shown[1], shown[0] // 8)
    size = (max(side - less, 1),) * 2
    resized = functional.resize(torch.zeros(1, *shown, dtype=torch.uint8), side)
    assert scaled_size(shown, size, side) == resized.shape[1:]
    pixels = np.random.default_rng(0).integers(0, 256, (*resized.shape[1:], 3), np.uint8)
    out = np.empty((*size, 3), np.uint8)
    place(out, pixels, Crop(fit=side))
    true = functional.center_crop(torch.from_numpy(pixels).permute(2, 0, 1), list(size))
    assert np.array_equal(out, true.permute(1, 2, 0))


def test_resize_gives_torchvisions_evaluation_crop(video):
    picture = torch.tensor(whole(video)).permute(2, 0, 1)
    true = functional.center_crop(functional.resize(picture, 256), [224, 224]).permute(1, 2, 0)
    assert distance(frame_of(video, (224, 224), Crop(fit=256)), true) < 2
    assert distance(frame_of(video, (224, 224), Crop()), true) > 10


@given(SIDES, SIDES)
def test_a_letterbox_holds_the_whole_picture_and_resize_leaves_no_bars(shown, size):
    inner = scaled_size(shown, size, "letterbox")
    assert np.all(np.less_equal(inner, size)) and np.any(np.equal(inner, size))
    assert np.allclose(inner, np.multiply(shown, min(np.divide(size, shown))), atol=1)
    assert np.all(np.greater_equal(scaled_size(shown, size, min(size)), size))


def test_a_letterbox_is_ffmpegs_scaled_and_padded_picture(video):
    fitted = "scale=224:224:force_original_aspect_ratio=decrease:flags=bilinear,format=rgb24"
    options = f"-vf {fitted},pad=224:224:-1:-1 -f rawvideo -".split()
    true = np.frombuffer(ffmpeg("-i", video[0], *options), np.uint8).reshape(224, 224, 3)
    ours = frame_of(video, (224, 224), Crop(fit="letterbox"))
    assert distance(ours, true) < 1
    part = frame_of(video, (224, 224), Crop(Box(0.2, 0.2, 0.5, 0.5), flip=True, fit="letterbox"))
    for pixels, axis in ((pixels, axis) for pixels in (ours, part) for axis in (0, 1)):
        assert np.array_equal(pixels.any(axis=(axis, 2)), true.any(axis=(axis, 2)))


@pytest.mark.parametrize("fit", ["cover", "letterbox", 256])
@pytest.mark.parametrize("size", [(224, 224), (96, 96), (180, 250)])
def test_a_live_frame_is_within_a_level_of_the_decoded_one(video, size, fit):
    live = whole(video)[..., ::-1].copy()[..., ::-1]  # as OpenCV's users make RGB
    assert distance(prepare_frame(live, size, fit), frame_of(video, size, Crop(fit=fit))) < 1


@pytest.mark.parametrize("size", [(224, 224), (96, 96), (180, 250)])
def test_a_camera_gives_live_what_its_recording_gives(video, size, tmp_path):
    live = whole(video)
    raw = f"-f rawvideo -pix_fmt rgb24 -s {live.shape[1]}x{live.shape[0]} -i -".split()
    ffmpeg(*raw, *["-qp", "0", "-pix_fmt", "yuv420p"], tmp_path / "a.mp4", feed=live.tobytes())
    recorded = frame_of(
        (str(tmp_path / "a.mp4"), probe(str(tmp_path / "a.mp4"), None)), size, Crop()
    )
    assert distance(prepare_frame(live, size), recorded) < 1
    for kind, most in (("JPEG", 1), ("PNG", 0)):
        image = io.BytesIO()
        Image.fromarray(live).save(image, kind)
        data, index = pack([image.getvalue()])
        (tmp_path / kind).write_bytes(data)
        ours = prepare_frame(np.asarray(Image.open(image)), size, decoder=index.decoder)
        loaded = frame_of((str(tmp_path / kind), index), size, Crop())
        assert distance(ours, loaded) <= most
        assert kind != "JPEG" or np.array_equal(prepare_frame(data, size), loaded)


def test_a_live_frame_needs_neither_ray_nor_torch():
    program = (
        "import sys, numpy; from raydata.media.ffmpeg import prepare_frame;"
        "prepare_frame(numpy.zeros((9, 7, 3), 'u1'), (4, 4), 'letterbox');"
        "assert not {'ray', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("fit", ["letterbox", 40])
@pytest.mark.parametrize("options", [{}, {"whole": True}, {"cache_size": (50, 50)}])
@pytest.mark.parametrize("mode", ["raw", "compact"])
def test_a_cache_gives_the_fitted_frames(video, mode, options, fit, tmp_path, one_decoder):
    path, index = video
    size = 32, 32
    cache_size = options.get("cache_size")
    config = SimpleNamespace(cache=mode, cache_size=cache_size)
    shape = cache.shape_of(
        mode, cache_size or size, "pyav", bool(options), "cover" if cache_size else fit
    )
    shards = Shards(str(tmp_path))
    table = pa.table({"index": pa.array([vars(index)], INDEX_TYPE)})
    indexed = Indexed(None, shards.put_table(table), 0, None, None)
    wanted = cache.Wanted(Recording(storage.stat(path)), indexed, shape, [(0, 1)])
    pieces = cache._CacheBuilder(Decoding(30))(shards, wanted)["segments"]
    ours = np.ones((1, *size, 3), np.uint8)
    stored = cache.stored_size(shape, index.shown_size)
    cell = cache.as_cell(pieces, 0, 1)
    reader = cache.CacheReader(shards, config)
    reader.fill(ours, cell, stored, np.zeros(1, int), [Crop(fit=fit)], index.shown_size)
    true = frame_of(video, size, Crop(fit=fit))
    is_exact = mode == "raw" and not cache_size
    assert distance(ours[0], true) <= (0 if is_exact else 4)
    if mode == "raw":
        for across in ((0, 2), (1, 2)):
            assert np.array_equal(ours[0].any(axis=across), true.any(axis=across))
        assert distance(ours[0], prepare_frame(whole(video), size, fit, cache_size)) < 1


@pytest.mark.parametrize("mode", ["none", "raw"])
def test_a_loader_resizes_each_of_three_crops(video, mode, tmp_path, one_decoder, no_report_page):
    config = {"kind": "video", "index_paths": video[0], "size": [32, 32], "clip_len": 1}
    data = ingest(config | {"resize": 40, "crops_per_clip": 3, "cache": mode}, tmp_path)
    (batch,) = epoch(data, 3, shuffle=False)
    true = [frame_of(video, (32, 32), Crop(along=along, fit=40)) for along in (0, 0.5, 1)]
    assert np.array_equal(batch["video"][:, 0], true)
