"""Whatever a stream changes on the way, and however its colours are coded."""

import av
import numpy as np
import pytest
from footage import H264, HEIGHT, WIDTH, decode_all, ffmpeg, write_video

from raydata.core.errors import BadSample
from raydata.media.decode import decode_clip
from raydata.media.ffmpeg import to_rgb
from raydata.media.probe import probe

pytestmark = pytest.mark.slow

PART_FRAMES = 10
SIZE = (48, 48)
X264 = "-c:v libx264 -g 5 -bf 2 -x264-params b-adapt=0:scenecut=0"
X265 = "-c:v libx265 -x265-params log-level=none:keyint=5:repeat-headers=1"


def write_disc(path, options, shown=(160, 96), filters="null"):
    """A white disc, half as high as the shorter side, with a dark notch at its top left."""
    x, y = np.ogrid[: shown[0], : shown[1]]
    x = (x + 0.5 - shown[0] / 2) / min(shown)
    y = (y + 0.5 - shown[1] / 2) / min(shown)
    disc = (np.hypot(x, y) < 0.25) & (np.hypot(x + 0.12, y + 0.06) > 0.06)
    raw = f"-f rawvideo -pix_fmt gray -s {shown[0]}x{shown[1]} -i - -pix_fmt yuv420p".split()
    feed = (disc.T * 255).astype(np.uint8).tobytes() * PART_FRAMES
    ffmpeg(*raw, "-vf", filters, *options.split(), path, feed=feed)
    return path


def join(parts, path):
    path.with_suffix(".txt").write_text("".join(f"file {part.name}\n" for part in parts))
    ffmpeg("-f", "concat", "-i", path.with_suffix(".txt"), "-c", "copy", path)
    return path


def assert_the_same_disc_throughout(path, parts):
    plain = write_disc(path.with_name("plain.mkv"), "-c:v ffv1", (96, 96), "scale=48:48")
    expected = decode_all(plain, SIZE)[0].astype(int)
    index = probe(str(path), None)
    frames = np.arange(parts * PART_FRAMES)
    assert len(index.frame_packets) == len(frames)
    together, _ = decode_clip(str(path), index, frames, SIZE)
    for frame in frames:
        alone, _ = decode_clip(str(path), index, np.array([frame]), SIZE)
        assert np.array_equal(alone[0], together[frame]), frame
        assert np.abs(alone[0] - expected).max() < 100, frame


@pytest.mark.parametrize(
    ("part", "whole", "options"),
    [
        ("webm", "webm", "-c:v libvpx -g 5 -b:v 1M"),
        ("webm", "webm", "-c:v libvpx-vp9 -g 5"),
        ("ts", "mp4", X264),
        ("ts", "ts", X264),
        ("ts", "mkv", X265),
        ("avi", "avi", "-c:v mjpeg -q:v 2 -strict unofficial"),
    ],
)
def test_a_disc_stays_round_when_the_size_changes(tmp_path, part, whole, options):
    sizes = [(160, 96), (96, 160), (256, 128)]
    parts = [write_disc(tmp_path / f"{n}.{part}", options, size) for n, size in enumerate(sizes)]
    assert_the_same_disc_throughout(join(parts, tmp_path / f"whole.{whole}"), len(parts))


@pytest.mark.parametrize(("whole", "options"), [("mp4", X264), ("ts", X264), ("mkv", X265)])
def test_a_disc_stays_round_when_the_pixels_change_shape(tmp_path, whole, options):
    shapes = [(192, 96), (96, 96), (144, 96)]
    parts = [
        write_disc(tmp_path / f"{n}.ts", options, shown, "setsar=1,scale=96:96")
        for n, shown in enumerate(shapes)
    ]
    assert_the_same_disc_throughout(join(parts, tmp_path / f"whole.{whole}"), len(parts))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_the_containers_aspect_overrules_the_bitstreams(tmp_path, suffix):
    source = write_disc(tmp_path / "a.mp4", X264, (192, 96), "scale=96:96,setsar=3/4")
    ffmpeg("-i", source, "-c", "copy", "-aspect", "2", path := tmp_path / f"b.{suffix}")
    assert_the_same_disc_throughout(path, 1)


@pytest.mark.parametrize("whole", ["mp4", "ts"])
@pytest.mark.parametrize("turns", [(0, 90, 180), (90, 0, 270)])
def test_frames_stay_upright_when_the_bitstream_turns(tmp_path, whole, turns):
    parts = []
    for degrees in turns:
        # With `pic-struct` each keyframe has a header in which the turn can be put.
        turn = f"h264_metadata=display_orientation=insert:rotate={degrees}"
        options = f"{X264}:pic-struct=1 -bsf:v {turn}"
        clockwise = ",".join(["null"] + ["transpose=clock"] * (degrees // 90))
        path = tmp_path / f"{degrees}.ts"
        parts.append(write_disc(path, options if degrees else X264, filters=clockwise))
    assert_the_same_disc_throughout(join(parts, tmp_path / f"whole.{whole}"), len(parts))


def test_parameters_that_the_container_changes_reach_every_later_keyframe(tmp_path):
    sizes = [(160, 96), (96, 160)]
    first, second = (
        write_disc(tmp_path / f"{n}.flv", f"{X264} -output_ts_offset {n}", size).read_bytes()
        for n, size in enumerate(sizes)
    )
    (path := tmp_path / "whole.flv").write_bytes(first + second[13:])  # less the file's header
    with av.open(str(path)) as container:
        assert any(packet.has_sidedata("new_extradata") for packet in container.demux())
    assert_the_same_disc_throughout(path, 2)


def colour_error(path, reference=None):
    """Over blocks, since versions of FFmpeg enlarge chroma in different ways."""
    index = probe(str(path), None)
    frames = np.array([len(index.frame_packets) - 1])
    clip, _ = decode_clip(str(path), index, frames, (HEIGHT, WIDTH))
    gaps = clip.astype(int) - decode_all(reference or path, (HEIGHT, WIDTH))[frames]
    return np.abs(gaps.reshape(HEIGHT // 16, 16, WIDTH // 16, 16, 3).mean(axis=(1, 3))).mean()


@pytest.mark.parametrize("full_range", [0, 1])
@pytest.mark.parametrize("matrix", range(16))
def test_every_colour_matrix_gives_ffmpegs_frames_or_is_refused(tmp_path, matrix, full_range):
    tags = f"h264_metadata=matrix_coefficients={matrix}:video_full_range_flag={full_range}"
    form = "yuv420p" if matrix else "yuv444p"  # 0 is RGB
    path = write_video(tmp_path / "a.mp4", 3, f"{H264} -pix_fmt {form} -bsf:v {tags}")
    if matrix in (0, 1, 2, 4, 5, 6, 7, 9):
        assert colour_error(path) < 1.5
    elif matrix == 3:  # reserved, so as good as none
        untagged = write_video(tmp_path / "b.mp4", 3, f"{H264} -bsf:v {tags.replace('=3', '=2')}")
        assert colour_error(path, untagged) < 1.5
    else:
        with pytest.raises(BadSample, match=r"^unsupported: .* colour matrix"):
            probe(str(path), None)


@pytest.mark.parametrize("remedy", ["zscale=matrix=709", "setparams=colorspace=bt709"])
def test_the_remedies_for_a_refused_matrix_work(tmp_path, remedy):
    tags = "matrix_coefficients=8:colour_primaries=1:transfer_characteristics=1"
    path = write_video(tmp_path / "a.mp4", 3, f"{H264} -bsf:v h264_metadata={tags}")
    with pytest.raises(BadSample, match=f"YCgCo.*{remedy}"):
        probe(str(path), None)
    ffmpeg("-i", path, "-vf", remedy, converted := tmp_path / "b.mp4")
    assert colour_error(converted) < 1.5


PIXEL_FORMATS = {
    "ffv1.mkv": "gray gray12le ya8 yuv410p yuv411p yuv440p yuv422p10le yuv444p16le yuva420p bgra "
    "gbrp10le gbrap16le rgb48le",
    "rawvideo.nut": "nv12 uyvy422 yuyv422 rgb565le bgr8 monow gray16be xyz12le",
    "rawvideo.avi": "pal8 bgr24",
    "png.mov": "pal8 rgba64be",
    "qtrle.mov": "argb",
    "gif.gif": "pal8",
    "prores_ks.mov": "yuva444p10le",
    "mjpeg.avi": "yuvj422p",
}


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, form) for name, forms in PIXEL_FORMATS.items() for form in forms.split()],
)
def test_every_pixel_format_gives_ffmpegs_frames(tmp_path, name, form):
    path = write_video(tmp_path / name, 4, f"-c:v {name.split('.')[0]} -pix_fmt {form}")
    assert colour_error(path) < 1.5


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p"])
def test_every_size_has_the_pixels_of_one_pass_of_ffmpegs_scaler(pixel_format):
    rng = np.random.default_rng(0)
    for _ in range(200):
        height, width = rng.integers(2, 300, size=2).tolist()
        frame = av.VideoFrame(width, height, pixel_format)
        for plane in frame.planes:
            plane.update(rng.bytes(plane.buffer_size))
        frame.colorspace = int(rng.choice([1, 2, 5, 9]))
        frame.color_range = int(rng.integers(3))
        rows, columns = (1 + (rng.uniform(0.1, 1.2, 2) * [height, width]).astype(int)).tolist()
        expected = frame.reformat(columns, rows, "rgb24", threads=1).to_ndarray()
        assert np.array_equal(to_rgb(frame, (rows, columns)), expected)
