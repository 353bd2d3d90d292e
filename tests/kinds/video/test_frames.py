"""The frames are the ones asked for, upright and in the right colours, as FFmpeg decodes them."""

import os
import shlex

import numpy as np
import pytest
import torch
from footage import H264, HEIGHT, WIDTH, decode_all, ffmpeg, numbers_in, write_video
from helpers import epoch, ingest

from raydata.media.decode import decode_clip, plan_runs
from raydata.media.probe import probe

pytestmark = pytest.mark.slow

HEVC = "-c:v libx265 -preset fast -x265-params log-level=none:keyint=12:min-keyint=12"
FULL_709 = "-vf scale=out_color_matrix=bt709:out_range=full,setparams=colorspace=bt709:range=full"
ENCODINGS = {
    "h264.mp4": H264,
    "h264.mkv": H264,
    "h264.avi": H264,
    "h264.ts": H264,
    "h264.flv": H264,
    "fragmented.mp4": f"{H264} -movflags frag_keyframe+empty_moov",
    "open-gop.mp4": f"{H264} -x264-params open-gop=1:scenecut=0:b-adapt=0",
    "intra-refresh.mp4": f"{H264} -bf 0 -x264-params intra-refresh=1",
    "interlaced.mp4": f"{H264} -flags +ildct+ilme",
    "10-bit.mp4": "-c:v libx264 -pix_fmt yuv420p10le -g 12",
    "444.mp4": "-c:v libx264 -pix_fmt yuv444p -g 12",
    "full-709.mp4": f"{FULL_709} {H264}",
    "full-709.webm": f"{FULL_709} -c:v libvpx-vp9 -pix_fmt yuv420p -g 12",
    "variable-rate.mkv": f"-vf setpts=(N+N*N/9)/25/TB -fps_mode passthrough {H264}",
    "late-start.mp4": f"{H264} -output_ts_offset 7.3",
    "hevc-open-gop.mp4": f"{HEVC}:open-gop=1:b-adapt=0 -pix_fmt yuv420p",
    "hevc-layers.mp4": f"{HEVC}:temporal-layers=3:b-adapt=0 -pix_fmt yuv420p",
    "hevc-10-bit.mkv": f"{HEVC} -pix_fmt yuv420p10le",
    "vp8.webm": "-c:v libvpx -g 12 -auto-alt-ref 1 -lag-in-frames 16 -b:v 300k -pix_fmt yuv420p",
    "vp9.webm": "-c:v libvpx-vp9 -g 24 -auto-alt-ref 1 -lag-in-frames 16 -pix_fmt yuv420p",
    "av1.mp4": "-c:v libaom-av1 -cpu-used 8 -g 24 -pix_fmt yuv420p",
    "mpeg4.mp4": "-c:v mpeg4 -g 12 -bf 2 -q:v 3",
    "mpeg4.avi": "-c:v mpeg4 -g 12 -bf 2 -q:v 3",
    "xvid.avi": "-c:v libxvid -g 12 -bf 2 -q:v 3",
    "mpeg2.mpg": "-c:v mpeg2video -g 12 -bf 2 -q:v 3",
    "mjpeg.avi": "-c:v mjpeg -q:v 3",
}
LEVELS = 1.5
# The oracle and PyAV are different versions of FFmpeg, which enlarge these files' chroma in
# different ways. So brightness is compared by pixel, and colour over blocks of 16 x 16.
OWN_CHROMA = {"interlaced.mp4", "10-bit.mp4", "hevc-10-bit.mkv"}


def error(clip, expected):
    return np.abs(np.asarray(clip, np.int16) - expected).mean(axis=(1, 2, 3)).max()


def error_but_for_chroma_edges(clip, expected):
    gaps = np.asarray(clip, np.int16) - expected
    blocks = gaps.reshape(-1, HEIGHT // 16, 16, WIDTH // 16, 16, 3).mean(axis=(2, 4))
    brightness = np.abs(gaps @ [0.299, 0.587, 0.114]).mean(axis=(1, 2))
    return max(brightness.max(), np.abs(blocks).mean(axis=(1, 2, 3)).max())


def check_against_ffmpeg(path, size=(HEIGHT, WIDTH), every=1, numbered=True, **oracle):
    index = probe(str(path), None)
    expected = decode_all(path, size, **oracle)
    assert len(index.frame_packets) == len(expected)
    count = len(expected)
    singles = [np.array([frame]) for frame in [*range(0, count, every), count - 1]]
    clips = [np.arange(start, count, 3)[:6] for start in range(0, count, 5 * every)]
    for frames in [*singles, *clips, np.array([count - 1, 0, count // 2, 0])]:
        clip, _ = decode_clip(str(path), index, frames, size)
        measure = error_but_for_chroma_edges if path.name in OWN_CHROMA else error
        assert measure(clip, expected[frames]) < LEVELS, frames
        if numbered:
            assert numbers_in(clip).tolist() == numbers_in(expected[frames]).tolist()
    return expected


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_frame_of_every_encoding_is_found(tmp_path, name):
    expected = check_against_ffmpeg(write_video(tmp_path / name, 50, ENCODINGS[name]))
    written = 48 if name == "xvid.avi" else 50  # that encoder never gives its last two frames
    assert numbers_in(expected).tolist() == list(range(written))


def test_vp8s_hidden_frames_are_not_counted(tmp_path):
    options = f"{ENCODINGS['vp8.webm']} -g 60 -arnr-maxframes 7 -passlogfile {tmp_path}/log -pass"
    write_video(tmp_path / "a.webm", 120, f"{options} 1")
    path = write_video(tmp_path / "a.webm", 120, f"{options} 2")
    assert len(check_against_ffmpeg(path, every=3)) == 120


@pytest.mark.parametrize("name", ["h264.mp4", "open-gop.mp4", "hevc-open-gop.mp4"])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_file_cut_without_reencoding_has_the_frames_that_ffmpeg_shows(tmp_path, name, suffix):
    source = write_video(tmp_path / name, 60, ENCODINGS[name])
    ffmpeg("-ss", "0.68", "-i", source, "-c", "copy", cut := tmp_path / f"cut.{suffix}")
    first = numbers_in(check_against_ffmpeg(cut))[0]
    assert first == 17 if suffix == "mp4" else 0 < first <= 17  # only MP4 has an edit list


@pytest.mark.parametrize("flip", [[], ["-display_hflip"]], ids=["plain", "mirrored"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_upright(tmp_path, degrees, flip):
    source = write_video(tmp_path / "a.mp4", 6)
    turned = tmp_path / "b.mp4"
    ffmpeg("-display_rotation", str(degrees), *flip, "-i", source, "-c", "copy", turned)
    size = (WIDTH, HEIGHT) if degrees % 180 else (HEIGHT, WIDTH)
    check_against_ffmpeg(turned, size, numbered=False)


def test_wide_pixels_are_made_square_before_the_crop(tmp_path):
    path = write_video(tmp_path / "a.mp4", 6, "-vf setsar=2 -c:v libx264 -pix_fmt yuv444p")
    filters = "scale=192:64:flags=bilinear,format=rgb24,crop=64:64"
    check_against_ffmpeg(path, (64, 64), numbered=False, filters=filters)


def test_a_cover_picture_audio_and_tags_in_latin_1_are_ignored(tmp_path):
    source = write_video(tmp_path / "a.mp4", 20)
    path = tmp_path / "b.mp4"
    others = ["-f", "lavfi", "-i", "sine=d=1", "-f", "lavfi", "-i", "color=s=320x320:d=0.04"]
    layout = shlex.split(
        "-map 1 -map 2 -map 0 -c:v:0 png -disposition:v:0 attached_pic -c:v:1 copy"
    )
    ffmpeg("-i", source, *others, *layout, "-metadata", os.fsdecode(b"title=caf\xe9"), path)
    assert b"caf\xe9" in path.read_bytes()
    assert numbers_in(check_against_ffmpeg(path, stream="V:0")).tolist() == list(range(20))


def test_groups_of_pictures_between_wanted_frames_are_not_decoded(tmp_path):
    index = probe(str(write_video(tmp_path / "a.mp4", 60, f"{H264} -sc_threshold 0")), None)
    runs = plan_runs(index, np.array([0, 48]))
    assert [(index.key_packets[run.key], run.stop) for run in runs] == [(0, 1), (48, 49)]


def test_public_files_match_ffmpeg(public):
    paths = sorted((public / "video").iterdir())
    assert len(paths) >= 14
    for path in paths:
        index = probe(str(path), None)
        size = (index.width, index.height) if index.transpose else (index.height, index.width)
        every = max(1, len(index.frame_packets) // 6)
        check_against_ffmpeg(path, size, every, numbered=False, stream=index.stream)


def test_the_larger_of_two_streams_is_the_default_and_the_other_can_be_chosen(public, tmp_path):
    config = {"kind": "video", "index_paths": public / "video/nasa_13013.mp4", "size": [8, 8]}
    assert ingest(config, tmp_path).report["counts"]["frames"] == 390
    assert ingest(config | {"stream_index": 0}, tmp_path).report["counts"]["frames"] == 325


@pytest.mark.parametrize("size", [[180, 320], [111, 111]])
def test_decord_gives_the_usual_recipes_pixels_and_pyav_is_close(public, tmp_path, size):
    from torchvision.transforms.functional import center_crop, resize

    decord = pytest.importorskip("decord")
    names = ("abseiling_k400.mp4", "bigbuckbunny.mp4", "v_Basketball_g01_c01.avi")
    config = {"kind": "video", "index_paths": [public / "video" / n for n in names], "size": size}
    (exact,) = epoch(ingest(config | {"decoder": "decord"}, tmp_path), 3)
    (fast,) = epoch(ingest(config, tmp_path), 3)
    for slot, path in enumerate(exact["path"]):
        pixels = decord.VideoReader(path).get_batch(exact["frame_indices"][slot].tolist()).asnumpy()
        scale = max(size[0] / pixels.shape[1], size[1] / pixels.shape[2])
        cover = [int(np.ceil(side * scale)) for side in pixels.shape[1:3]]
        usual = center_crop(resize(torch.from_numpy(pixels).permute(0, 3, 1, 2), cover), size)
        assert torch.equal(exact["video"][slot], usual.permute(0, 2, 3, 1))
        assert error(fast["video"][slot], exact["video"][slot].numpy()) < 3
