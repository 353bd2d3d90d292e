"""A folder of numbered images as a video, in which every frame is a keyframe."""

import zlib
from collections.abc import Iterator

import av
import numpy as np

from raydata.core.errors import BadSample
from raydata.core.io import storage
from raydata.media.containers import open_container, open_video
from raydata.media.geometry import Orientation, orientation_of, to_rgb
from raydata.media.index import FrameIndex

_SIGNATURE_BYTES = 2


class ImageFolder:
    def __init__(self, uri: str, names: str) -> None:
        self._uri = uri
        self._names = names
        #: The time spent reading.
        self.seconds = 0.0

    def read(self, number: int) -> bytes:
        name = self._names % number
        try:
            with open_video(storage.join(self._uri, name)) as reader:
                data = reader.read()
        except BadSample as error:
            raise type(error)(f"{error} ({name})") from error
        self.seconds += reader.seconds
        return data

    def packets(self, numbers: np.ndarray) -> Iterator[av.Packet]:
        for number in numbers.tolist():
            data = self.read(number)
            packet = av.Packet(len(data))  # a copy, with the zero padding that decoders read into
            packet.update(data)
            yield packet


def probe_images(uri: str, names: str, numbers: range) -> FrameIndex:
    """The index of the images `names % number` in the folder `uri`."""
    folder = ImageFolder(uri, names)
    first_name = names % numbers[0]
    sizes = []
    checksums = []
    signature = folder.read(numbers[0])[:_SIGNATURE_BYTES]
    for number in numbers:
        data = folder.read(number)
        if not data:
            raise BadSample(f"empty: {names % number} has 0 bytes")
        if not data.startswith(signature):
            raise BadSample(f"damaged: {names % number} is not in the format of {first_name}")
        sizes.append(len(data))
        checksums.append(zlib.crc32(data))
    with (
        open_video(storage.join(uri, first_name)) as reader,
        open_container(reader) as container,
    ):
        first = next(container.decode(video=0), None) if container.streams.video else None
        if first is None:
            raise BadSample(f"damaged: {first_name} cannot be decoded")
        to_rgb(first, (16, 16))
        decoder = container.streams.video[0].codec_context.name
    every = np.arange(len(numbers), dtype=np.int32)
    return FrameIndex(
        stream=0,
        decoder=decoder,
        codec_tag="",
        extradata=b"",
        reorder_depth=0,
        colorspace=int(first.colorspace),
        color_range=int(first.color_range),
        width=first.width,
        height=first.height,
        pixel_aspect=1,
        **(orientation_of(first) or Orientation())._asdict(),
        fps=0,
        direct=True,
        regular=False,
        image_names=names,
        packet_offsets=np.array(numbers, np.int64),
        packet_sizes=np.array(sizes, np.int32),
        packet_checksums=np.array(checksums, np.uint32),
        frame_packets=every,
        key_packets=every,
        key_frames=every,
        key_times=every.astype(np.int64),
    )
