"""Videos with a click at each flash, made and played by the FFmpeg program as an oracle."""

import numpy as np
from footage import ffmpeg

FPS = 25
FRAMES = 75
FLASHES = (20, 41, 63)
RATE = 16_000
SIDE = 16
_RECORDED_RATE = 48_000
X264 = "-c:v libx264 -preset ultrafast -pix_fmt yuv420p -g 12 -bf 2"


def clicks(seed=0):
    """Stereo, with a click at the start of each flash, over noise that is nowhere the same."""
    times = np.arange(FRAMES * _RECORDED_RATE // FPS) / _RECORDED_RATE
    sound = np.random.default_rng(seed).normal(0, 0.03, (len(times), 2))
    for frame in FLASHES:
        after = times - frame / FPS
        sound += (
            0.8 * (np.exp(-((after / 0.0006) ** 2)) * np.cos(2 * np.pi * 1500 * after))[:, None]
        )
    return sound.astype("<f4")


def write_clicks(path, options, *, sound_from=0.0, frames_from=0, seed=0):
    """Either stream may start late: the sound at a second, or the video at a frame."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = np.zeros((FRAMES, SIDE, SIDE), np.uint8)
    frames[:, 0] = np.random.default_rng(seed).integers(0, 256, (FRAMES, SIDE))
    frames[list(FLASHES), 1:] = 255
    sound = path.with_name(f".{path.name}.f32")
    sound.write_bytes(clicks(seed)[round(sound_from * _RECORDED_RATE) :].tobytes())
    video_input = f"-f rawvideo -pix_fmt gray -s {SIDE}x{SIDE}"
    sound_input = f"-f f32le -ar {_RECORDED_RATE} -ac 2"
    if sound_from:
        options += f" -af asetpts=PTS+{sound_from}/TB"
    if frames_from:
        options += f" -vf setpts=PTS+{frames_from}"
    ffmpeg(
        *f"{video_input} -framerate {FPS} -i - {sound_input} -i".split(),
        sound,
        *f"-fps_mode passthrough {options}".split(),
        path,
        feed=frames[frames_from:].tobytes(),
    )
    sound.unlink()
    return path


def played(path, rate=RATE, channels=1):
    """`[channels, samples]` from the file's second 0 on, with silence where it has no sound."""
    layout = "mono" if channels == 1 else "stereo"
    timed = "aresample=async=1:first_pts=0:min_hard_comp=0.004"
    mixed = f"aresample={rate}:ochl={layout}:rematrix_maxval=1"
    sound = f"-map 0:a:0 -af {timed},{mixed} -f f32le -"
    # With the video read too, the file's start is the first of either stream.
    data = ffmpeg("-i", path, *sound.split(), *["-map", "0:v:0", "-c", "copy", "-f", "null", "-"])
    return np.frombuffer(data, "<f4").reshape(-1, channels).T


def decibels(sound, true):
    """How far the true sound is above the error."""
    error = np.square(np.asarray(sound, np.float64) - true).sum()
    return 10 * np.log10(np.square(true, dtype=np.float64).sum() / max(error, 1e-30))


def lag(sound, true, rate=RATE):
    """The seconds by which a mono sound is later than the true one."""
    size = 2 * len(true)
    spectrum = np.fft.rfft(sound, size) * np.fft.rfft(true, size).conj()
    return ((int(np.fft.irfft(spectrum).argmax()) + len(true)) % size - len(true)) / rate
