"""Frame-numbered videos, made and decoded by the FFmpeg program as an outside oracle."""

import ctypes
import subprocess
import time

import imageio_ffmpeg
import numpy as np

from raydata.core.cluster import isolation

HEIGHT = 64
WIDTH = 96
BITS = 8
H264 = "-c:v libx264 -pix_fmt yuv420p -g 12 -bf 3"


def ffmpeg(*args, feed=None):
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y", *args]
    result = subprocess.run(command, input=feed or b"", capture_output=True)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout


def numbered_frames(count, seed=0):
    """The top half spells the frame's number in bars. The bottom is colours and moving noise."""
    rng = np.random.default_rng(seed)
    frames = np.zeros((count, HEIGHT, WIDTH, 3), np.uint8)
    bits = (np.arange(count)[:, None] >> np.arange(BITS)) & 1
    frames[:, :32] = np.repeat(bits * 200 + 25, WIDTH // BITS, axis=1)[:, None, :, None]
    frames[:, 32:48] = np.repeat([[220, 30, 30], [30, 200, 60], [40, 60, 230]], 32, axis=0)
    texture = np.repeat(rng.integers(0, 256, (4, (WIDTH + count) // 4 + 1, 3)), 4, 0).repeat(4, 1)
    for number in range(count):
        frames[number, 48:] = texture[:, number : number + WIDTH]
    return frames


def numbers_in(frames):
    frames = np.asarray(frames)
    bars = frames[..., 8:24, WIDTH // BITS // 2 :: WIDTH // BITS, :].mean(axis=(-3, -1))
    return (bars > 128) @ (1 << np.arange(BITS))


def write_video(path, count=40, options=H264, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    raw = f"-f rawvideo -pix_fmt rgb24 -s {WIDTH}x{HEIGHT} -r 25 -i -".split()
    ffmpeg(*raw, *options.split(), path, feed=numbered_frames(count, seed).tobytes())
    return path


def decode_all(path, size, filters="null", stream="v:0"):
    options = f"-map 0:{stream} -fps_mode passthrough -f rawvideo -pix_fmt rgb24".split()
    data = ffmpeg("-i", path, "-vf", filters, *options, "-")
    return np.frombuffer(data, np.uint8).reshape(-1, *size, 3)


def damage(path):
    """Overwrite much of an MP4's picture data, and leave its header and first frames whole."""
    data = bytearray(path.read_bytes())
    start = data.index(b"mdat")
    length = int.from_bytes(data[start - 4 : start])
    low = start + length * 35 // 100
    high = start + length * 90 // 100
    data[low:high] = np.random.default_rng(0).bytes(high - low)
    path.write_bytes(data)


def crashing_decoder(uri, *args):
    from raydata.media.decode import decode_clip

    if uri.endswith("03.mp4"):
        ctypes.string_at(0)
    return decode_clip(uri, *args)


def read_then_work(reading_seconds, working_seconds, patience_seconds=60):
    isolation._STORAGE_SECONDS = patience_seconds
    with isolation.waiting_for_storage():
        time.sleep(reading_seconds)
    time.sleep(working_seconds)
    return "done"
