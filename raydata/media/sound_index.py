"""What a store knows about one video's sound: enough to decode any span of it by itself.

Samples are numbered from second 0 of the frames' clock, so sample `n` at a `rate` is heard at
`n / rate`, when a frame with that time is shown.
"""

import math
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata.media.index import values_of


class SoundCodec(NamedTuple):
    """What a decoder needs, besides packets and their rate."""

    name: str
    extradata: bytes
    layout: str


class SampleSpan(NamedTuple):
    """The samples from `first` up to `stop`, of which `rate` make a second."""

    first: int
    stop: int
    rate: int

    @property
    def length(self) -> int:
        return self.stop - self.first

    def at_rate(self, rate: int) -> "SampleSpan":
        """Those of another rate that lie in the same time."""
        return SampleSpan(
            -(-self.first * rate // self.rate), -(-self.stop * rate // self.rate), rate
        )

    def within(self, other: "SampleSpan") -> "SampleSpan":
        """The part that the two share, which may be empty."""
        first = max(self.first, other.first)
        return SampleSpan(first, max(min(self.stop, other.stop), first), self.rate)

    def place_in(self, other: "SampleSpan") -> slice:
        """Where they lie in an array of the other's samples."""
        return slice(self.first - other.first, self.stop - other.first)

    def with_margin(self) -> "SampleSpan":
        """With as much on each side as a resampler's filter reaches."""
        margin = max(math.ceil(0.005 * self.rate), 24)
        return SampleSpan(self.first - margin, self.stop + margin, self.rate)


class Excerpt(NamedTuple):
    """Packets for one fresh decoder."""

    offsets: np.ndarray
    sizes: np.ndarray
    checksums: np.ndarray
    #: So many of them come first only to fill the decoder's state.
    preroll: int
    #: The sample with which the others start, and the samples that are wanted of them.
    start: int
    wanted: SampleSpan


@dataclass(frozen=True, kw_only=True)
class SoundIndex:
    """A stretch is sound without a gap, at one rate. Stretches are in order, and do not overlap."""

    decoder: str
    extradata: bytes
    layout: str
    #: How many earlier packets a decoder needs, to give what it would in a pass over the file.
    preroll: int
    #: Whether the offsets are into a copy in the store, and not into the video.
    is_copied: bool

    packet_offsets: np.ndarray
    packet_sizes: np.ndarray
    packet_checksums: np.ndarray
    #: The first sample that each packet gives, at the rate of its stretch.
    packet_starts: np.ndarray

    #: Of each stretch: its first packet and the one after its last, then its `SampleSpan`. Those
    #: leave out what an encoder added at either end.
    first_packets: np.ndarray
    stop_packets: np.ndarray
    first_samples: np.ndarray
    stop_samples: np.ndarray
    rates: np.ndarray

    @classmethod
    def from_row(cls, row: pa.StructScalar) -> "SoundIndex":
        return cls(**values_of(row))

    @property
    def codec(self) -> SoundCodec:
        return SoundCodec(self.decoder, self.extradata, self.layout)

    @property
    def checksum(self) -> int:
        """Changes with the sound, and with the time at which it is heard."""
        arrays = self.packet_checksums, self.packet_starts, self.first_samples, self.stop_samples
        return zlib.crc32(b"".join(array.tobytes() for array in arrays))

    def heard(self, samples: SampleSpan) -> np.ndarray:
        """Whether the file has sound at each of these samples."""
        mask = np.zeros(samples.length, bool)
        for stretch in self._stretches_in(samples).values():
            mask[stretch.at_rate(samples.rate).within(samples).place_in(samples)] = True
        return mask

    def excerpts(self, samples: SampleSpan) -> list[Excerpt]:
        """What these samples are made from. It is a small part of a long video's index."""
        samples = samples.with_margin()
        excerpts = []
        for number, stretch in self._stretches_in(samples).items():
            wanted = samples.at_rate(stretch.rate).within(stretch)
            if not wanted.length:
                continue
            base = int(self.first_packets[number])
            starts = self.packet_starts[base : self.stop_packets[number]]
            first = base + int(starts.searchsorted(wanted.first, "right")) - 1
            stop = base + int(starts.searchsorted(wanted.stop))
            packets = slice(max(first - self.preroll, 0), stop)
            excerpt = Excerpt(
                offsets=self.packet_offsets[packets],
                sizes=self.packet_sizes[packets],
                checksums=self.packet_checksums[packets],
                preroll=first - packets.start,
                start=int(self.packet_starts[first]),
                wanted=wanted,
            )
            excerpts.append(excerpt)
        return excerpts

    def _stretches_in(self, samples: SampleSpan) -> dict[int, SampleSpan]:
        ends_later = self.stop_samples * samples.rate > samples.first * self.rates
        starts_sooner = self.first_samples * samples.rate < samples.stop * self.rates
        return {
            number: SampleSpan(
                first=int(self.first_samples[number]),
                stop=int(self.stop_samples[number]),
                rate=int(self.rates[number]),
            )
            for number in (ends_later & starts_sooner).nonzero()[0].tolist()
        }


SOUND_INDEX_TYPE = pa.struct(
    {
        "decoder": pa.string(),
        "extradata": pa.binary(),
        "layout": pa.string(),
        "preroll": pa.int32(),
        "is_copied": pa.bool_(),
        "packet_offsets": pa.list_(pa.int64()),
        "packet_sizes": pa.list_(pa.int32()),
        "packet_checksums": pa.list_(pa.uint32()),
        "packet_starts": pa.list_(pa.int64()),
        "first_packets": pa.list_(pa.int64()),
        "stop_packets": pa.list_(pa.int64()),
        "first_samples": pa.list_(pa.int64()),
        "stop_samples": pa.list_(pa.int64()),
        "rates": pa.list_(pa.int64()),
    }
)
