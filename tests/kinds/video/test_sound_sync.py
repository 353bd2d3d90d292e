"""Sound is decoded as FFmpeg plays it, and is in step with the picture, in any usual file."""

import itertools

import numpy as np
import pytest
from flashes import FLASHES, FPS, RATE, SIDE, X264, decibels, lag, played, write_clicks
from footage import ffmpeg

from raydata.core.cluster.isolation import Transient
from raydata.core.io.storage import Reader
from raydata.media.decode import decode_clip
from raydata.media.probe import probe
from raydata.media.sound_decode import decode_sound
from raydata.media.sound_index import SampleSpan
from raydata.media.sound_probe import probe_sound

AAC = "-c:a aac -ar 44100"
MP3 = "-c:a libmp3lame -ar 44100"
LAME_DELAY = 1105 / 44_100
OPUS = "-c:a libopus"
VP9 = "-c:v libvpx-vp9 -deadline realtime -pix_fmt yuv420p"
USUAL = {
    "aac.mp4": f"{X264} {AAC}",
    "aac.mkv": f"{X264} {AAC}",
    "aac.ts": f"{X264} {AAC}",
    "mp3.mp4": f"{X264} {MP3}",
    "mp3.mkv": f"{X264} {MP3}",
    "mp3.ts": f"{X264} {MP3}",
    "opus.mp4": f"{X264} {OPUS}",
    "opus.webm": f"{VP9} {OPUS}",
    "opus.ts": f"{X264} {OPUS}",
}
STARTS = {
    "together": ("", {}),
    "late sound": ("", {"sound_from": 0.317}),
    "late picture": ("", {"frames_from": 7}),
    "late file": ("-output_ts_offset 5.3", {}),
}
OTHERS = {
    "aac.flv": f"{X264} {AAC}",
    "fragments.mp4": f"{X264} {AAC} -movflags frag_keyframe+delay_moov",
    "speech.webm": f"{VP9} {OPUS} -application voip -b:a 16k -ac 1",
    "vorbis.webm": f"{VP9} -c:a libvorbis",
    "surround.mkv": f"{X264} -c:a ac3 -ac 6",
    "flac.mkv": f"{X264} -c:a flac",
    "pcm.mov": f"{X264} -c:a pcm_s24le",
    "pcm.avi": "-c:v mpeg4 -c:a pcm_u8",
    "mp2.mpg": "-c:v mpeg2video -bf 2 -c:a mp2",
    "adpcm.avi": "-c:v mpeg4 -c:a adpcm_ms",
}


class Recorded:
    """A file as the ingest sees it."""

    def __init__(self, path, track=None):
        self.path = str(path)
        self.frames = probe(self.path, None)
        self.index, copy, self.problem = probe_sound(self.path, self.frames, track)
        self.source = path.with_suffix(".copy") if copy else path
        if copy:
            self.source.write_bytes(copy)

    def sound(self, first, stop, rate=RATE, channels=1):
        samples = SampleSpan(first, stop, rate)
        excerpts = self.index.excerpts(samples)
        sound, _ = decode_sound(
            str(self.source), (0, 0), self.index.codec, excerpts, samples, channels
        )
        return sound

    def flash_times(self):
        every = np.arange(len(self.frames.frame_packets))
        pixels, _ = decode_clip(self.path, self.frames, every, (SIDE, SIDE))
        return self.frames.frame_times[pixels[:, 4:].mean(axis=(1, 2, 3)) > 128]

    def click_error(self, second):
        """How much later the loudest sample within a tenth of a second is."""
        first = round((second - 0.1) * RATE)
        (sound,) = self.sound(first, first + RATE // 5)
        return (first + np.abs(sound).argmax()) / RATE - second


def assert_in_step(path):
    recorded = Recorded(path)
    assert recorded.problem is None
    times = recorded.flash_times()
    assert len(times) == len(FLASHES)
    assert max(abs(recorded.click_error(second)) for second in times) < 0.002
    first = round(times[0] * RATE) - 1000
    (true,) = played(path)[:, first : first + RATE]
    assert abs(lag(recorded.sound(first, first + RATE)[0], true)) < 0.002
    return recorded


@pytest.mark.parametrize(("name", "start"), [*itertools.product(USUAL, STARTS)])
def test_a_click_is_within_two_milliseconds_of_its_flash(name, start, tmp_path):
    options, late = STARTS[start]
    recorded = assert_in_step(write_clicks(tmp_path / name, f"{USUAL[name]} {options}", **late))
    assert recorded.index.is_copied == name.endswith(".ts")
    assert len(recorded.index.rates) == 1, "rounded timestamps make no gaps"
    if start == "late picture":
        assert recorded.frames.frame_times[0] > 7 / FPS - 0.002
    if start == "late sound":
        heard = recorded.index.heard(SampleSpan(0, RATE, RATE))
        assert 0.317 - 0.03 < heard.argmax() / RATE < 0.317 + 0.002


@pytest.mark.parametrize("name", OTHERS)
def test_other_codecs_and_containers_are_in_step_too(name, tmp_path):
    assert_in_step(write_clicks(tmp_path / name, OTHERS[name]))


@pytest.mark.parametrize(
    "options", [f"{AAC} -aac_pns 0", MP3, f"{MP3} -b:a 32k", OPUS, "-c:a alac"]
)
def test_any_span_has_the_samples_of_ffmpegs_pass_over_the_whole_file(options, tmp_path):
    path = write_clicks(tmp_path / "a.mp4", f"{X264} {options}")
    recorded = Recorded(path)
    rng = np.random.default_rng(0)
    for rate, channels in ((16_000, 1), (44_100, 2), (48_000, 1)):
        true = played(path, rate, channels)
        for first in rng.integers(100, 2 * rate, 4).tolist():
            stop = first + int(rng.integers(500, rate // 2))
            assert decibels(recorded.sound(first, stop, rate, channels), true[:, first:stop]) > 60


def test_published_files_are_heard_as_ffmpeg_plays_them(public, tmp_path):
    for name in ("abseiling_k400.mp4", "v_GGSY1Qvo990.mp4", "flipping_a_pancake.mkv"):
        path = tmp_path / name
        path.symlink_to(public / "video" / name)
        true = played(path)[:, 3 * RATE : 4 * RATE]
        ours = Recorded(path).sound(3 * RATE, 4 * RATE)
        late = lag(ours[0], true[0])
        assert abs(late) < 0.001, name  # Matroska's times are whole milliseconds
        assert decibels(np.roll(ours, -round(late * RATE)), true) > 20, name


def test_a_span_does_not_depend_on_those_before_it(tmp_path):
    """At this bit rate, AAC replaces the noise with a generator's."""
    recorded = Recorded(write_clicks(tmp_path / "a.mp4", f"{X264} -c:a aac -b:a 48k"))
    sound = recorded.sound(20_000, 30_000)
    assert decibels(sound, played(recorded.path)[:, 20_000:30_000]) < 40
    recorded.sound(0, 10_000)
    assert np.array_equal(recorded.sound(20_000, 30_000), sound)


def test_sound_after_a_gap_is_in_step_and_the_gap_is_not_heard(tmp_path):
    lost = r"-bsf:a noise=drop=between(pts*tb\,1.0\,1.3)"
    recorded = assert_clicks_at_flashes(write_clicks(tmp_path / "a.mkv", f"{X264} {AAC} {lost}"))
    silent = np.flatnonzero(~recorded.index.heard(SampleSpan(RATE // 2, 2 * RATE, RATE)))
    assert np.allclose(0.5 + silent[[0, -1]] / RATE, [1.0, 1.3], atol=0.05)


def assert_clicks_at_flashes(path):
    recorded = Recorded(path)
    assert max(abs(recorded.click_error(second)) for second in recorded.flash_times()) < 0.002
    return recorded


def test_jitter_in_timestamps_cuts_no_holes_in_the_sound(tmp_path):
    jitter = r"-bsf:a setts=ts=TS+gt(N\,0)*0.006*sin(2.4*N)/TB"
    recorded = assert_clicks_at_flashes(write_clicks(tmp_path / "a.webm", f"{VP9} {OPUS} {jitter}"))
    assert len(recorded.index.rates) == 1


def test_joined_recordings_may_differ_in_rate_and_channels(tmp_path):
    first = write_clicks(tmp_path / "a.ts", f"{X264} {AAC}")
    second = write_clicks(tmp_path / "b.ts", f"{X264} -c:a aac -ar 32000 -ac 1")
    path = tmp_path / "joined.ts"
    path.write_bytes(first.read_bytes() + second.read_bytes())
    assert len(assert_clicks_at_flashes(path).flash_times()) == 2 * len(FLASHES)


def test_a_file_that_was_cut_without_encoding_is_in_step(tmp_path):
    whole = write_clicks(tmp_path / "a.mp4", f"{X264} {AAC}")
    ffmpeg("-ss", "0.6", "-i", whole, "-c", "copy", tmp_path / "cut.mp4")
    recorded = assert_in_step(tmp_path / "cut.mp4")
    assert np.isclose(recorded.flash_times()[0], FLASHES[0] / FPS - 0.6)
    assert not recorded.index.heard(SampleSpan(-RATE, 0, RATE)).any()


def test_mp3_in_avi_is_heard_as_ffmpeg_plays_it(tmp_path):
    """With the encoder's delay, which the file does not record, so clicks miss their flashes."""
    recorded = Recorded(write_clicks(tmp_path / "a.avi", f"-c:v mpeg4 {MP3}"))
    true = played(recorded.path)[:, RATE : 2 * RATE]
    assert decibels(recorded.sound(RATE, 2 * RATE), true) > 60
    flash = recorded.flash_times()[0]
    # FFmpeg's muxer makes room for the delay by showing the picture a whole frame later.
    assert recorded.click_error(flash) == pytest.approx(LAME_DELAY - 1 / FPS, abs=0.0005)


def test_an_avi_has_the_same_header_and_packets_whatever_the_delay_of_its_mp3(tmp_path):
    with_delay = write_clicks(tmp_path / "a.mp4", f"-c:v mpeg4 {MP3}")
    without = tmp_path / "b.mp4"
    ffmpeg("-i", with_delay, "-c", "copy", "-bsf:a", "setts=ts=TS-STARTPTS", without)
    errors = [Recorded(path).click_error(FLASHES[0] / FPS) for path in (with_delay, without)]
    assert errors == pytest.approx([0, LAME_DELAY], abs=0.0005)
    headers = set()
    packets = set()
    for path in (with_delay, without):
        avi = path.with_suffix(".avi")
        copy = "-c copy -b:a 128k -b:v 100k -fflags +bitexact -avoid_negative_ts disabled"
        ffmpeg("-i", path, *copy.split(), avi)
        headers.add(avi.read_bytes().partition(b"movi")[0])
        packets.add(ffmpeg("-i", avi, "-c", "copy", "-f", "framecrc", "-"))
    assert len(headers) == len(packets) == 1


@pytest.mark.parametrize("video", [X264, "-c:v mpeg4 -bf 2"])
def test_reordered_frames_in_avi_do_not_make_the_sound_early(video, tmp_path):
    assert_clicks_at_flashes(write_clicks(tmp_path / "a.avi", f"{video} -c:a pcm_s16le"))


def test_a_span_takes_one_read_of_its_own_part_of_the_file(tmp_path, monkeypatch):
    recorded = Recorded(write_clicks(tmp_path / "a.mkv", f"{X264} {AAC}"))
    counts = []
    read_at = Reader.read_at

    def counted(reader, offset, count):
        counts.append(count)
        return read_at(reader, offset, count)

    monkeypatch.setattr(Reader, "read_at", counted)
    recorded.sound(2 * RATE, 5 * RATE // 2)
    (count,) = counts
    assert count < recorded.source.stat().st_size / 4


def test_a_stream_that_begins_in_the_middle_of_a_broadcast_is_ignored(tmp_path):
    first = write_clicks(tmp_path / "a.ts", f"{X264} {AAC}")
    other = write_clicks(tmp_path / "b.ts", f"{X264} {AAC} -mpegts_start_pid 300")
    padding = (b"\x47\x1f\xff\x10" + bytes(184)) * 30_000  # more than FFmpeg looks at first
    first.write_bytes(first.read_bytes() + padding + other.read_bytes())
    assert_clicks_at_flashes(first)


def test_a_track_is_chosen_by_its_number(tmp_path):
    tracks = "-map 0 -map 1 -map 1 -filter:a:1 volume=0.25 -c:a flac"
    path = write_clicks(tmp_path / "a.mkv", f"{X264} {tracks}")
    loud, quiet = (Recorded(path, track).sound(0, RATE) for track in (0, 1))
    assert decibels(4 * quiet, loud) > 60
    assert Recorded(path, 2).index is None


def test_sound_that_changed_since_the_ingest_is_refused(tmp_path):
    path = write_clicks(tmp_path / "a.mp4", f"{X264} {AAC}")
    recorded = Recorded(path)
    data = bytearray(path.read_bytes())
    data[recorded.index.packet_offsets[10] + 5] ^= 1
    path.write_bytes(data)
    with pytest.raises(Transient, match=r"changed: .* run the ingest again"):
        recorded.sound(0, RATE)
