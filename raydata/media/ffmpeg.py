"""FFmpeg's two ends: opening files, with the checks that it does not make, and frames to RGB."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Interpolation, VideoReformatter

from raydata.core.cluster.isolation import UntimedReader
from raydata.core.errors import BadSample, MissingFile
from raydata.core.io import storage
from raydata.core.io.storage import Reader
from raydata.media.crops import Box, Crop, Fit, cover_size, place, scaled_size, shown_size
from raydata.media.index import UNSPECIFIED_MATRIX

MAX_FRAME_PIXELS = 8192 * 8192
#: What a packet may carry that every later packet needs.
LASTING_SIDE_DATA: tuple[Any, ...] = ("new_extradata", "palette")

CHANGED = "changed: the file is not what was ingested; run the ingest again"

_READ_BYTES = 16 << 20
#: With fewer, the scaler's filters are cut short by the picture's edges.
_FEWEST_ROWS = 16
_RGB_DECODERS = ("png", "ppm")
#: By their standards, a pair of pixels has the colour of its left one, and not of its middle.
_LEFT_CHROMA_DECODERS = ("h264", "hevc", "mpeg2video", "mpeg4")
_EBML = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_FIRST_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")

# Colour matrices, by their numbers in H.273.
_RESERVED_MATRIX = 3
_UNCONVERTIBLE = {
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE 2085",
    12: "chroma-derived",
    13: "chroma-derived constant luminance",
    14: "ICtCp",
}


class _VideoFile(UntimedReader):
    """A file, or with a `size` the part of it from `offset` on."""

    def __init__(self, uri: str, offset: int, size: int) -> None:
        super().__init__(uri)
        self._start = offset
        if size:
            self.size = max(min(size, self.size - offset), 0)


@contextlib.contextmanager
def open_video(uri: str, offset: int = 0, size: int = 0) -> Iterator[Reader]:
    """Turns what is wrong with the file into BadSample. Storage that fails or refuses is not."""
    try:
        with _VideoFile(uri, offset, size) as reader:
            yield reader
    except av.FFmpegError as error:
        raise BadSample(f"damaged: FFmpeg cannot read it ({error.strerror})") from error
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise MissingFile(f"missing: there is no file {uri}") from error


def open_container(reader: Reader) -> InputContainer:
    reader.seek(0)
    # No protocols: a playlist dressed up as a video must not make FFmpeg open what it names.
    options = {"protocol_whitelist": "none", "max_pixels": str(MAX_FRAME_PIXELS)}
    return av.open(reader, "r", options=options, metadata_errors="ignore", buffer_size=1 << 18)


def video_stream(container: InputContainer, number: int) -> av.VideoStream:
    return cast(av.VideoStream, container.streams[number])


def create_codec(name: str, mode: Literal["r", "w"]) -> av.VideoCodecContext:
    """A decoder or an encoder that belongs to no container."""
    return cast(av.VideoCodecContext, av.CodecContext.create(name, mode))


def as_packet(data: bytes | memoryview | np.ndarray) -> av.Packet:
    """A copy, with the zero padding that decoders read into."""
    packet = av.Packet(len(data))
    packet.update(data)  # type: ignore[arg-type]
    return packet


def packets_of(container: InputContainer, *streams: av.stream.Stream) -> Iterator[av.Packet]:
    # After the last packet, PyAV may stumble over a stream that began in the middle of the file.
    with contextlib.suppress(IndexError):
        yield from (packet for packet in container.demux(*streams) if packet.size)


def read_packets(reader: Reader, offsets: np.ndarray, sizes: np.ndarray) -> Iterator[av.Packet]:
    """Packets that lie whole in a file, in few reads. They end early if the file does."""
    end = int((offsets + sizes).max())
    data = memoryview(b"")
    data_start = 0
    for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
        if offset < data_start or offset + size > data_start + len(data):
            count = max(size, min(end - offset, _READ_BYTES))
            data = memoryview(reader.read_at(offset, count))
            data_start = offset
        content = data[offset - data_start :][:size]
        if len(content) < size:
            return
        yield as_packet(content)


def declared_size(reader: Reader) -> int:
    """The least size that the container's header promises.

    FFmpeg plays a cut-off file as far as it goes, without a word.
    """
    head = reader.read_at(0, 256)
    if head[:4] == b"RIFF":
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 0xFFFFFFFF else size  # some writers count the 8 header bytes too
    if head[:4] == _EBML:
        return _matroska_size(head)
    return _mp4_size(reader) if head[4:8] in _FIRST_MP4_BOXES else 0


def _matroska_size(head: bytes) -> int:
    at = head.find(_MATROSKA_SEGMENT) + 4  # its size follows, in a variable length
    if at < 4 or at + 8 > len(head) or not head[at]:
        return 0
    length = 9 - head[at].bit_length()
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(head[at : at + length]) & unknown
    return 0 if size == unknown else at + length + size


def _mp4_size(reader: Reader) -> int:
    offset = 0
    while True:
        box = reader.read_at(offset, 16)
        if len(box) < 8:
            break
        size = int.from_bytes(box[:4])
        if size == 1:  # the true size follows, in 64 bits
            size = int.from_bytes(box[8:])
        if size < 8:
            break
        offset += size
        if offset > reader.size and box[4:8] in (b"mdat", b"moov", b"moof"):
            return offset
    return 0


class ImageFolder:
    """A folder of numbered images as a video, in which every frame is a keyframe."""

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
            yield as_packet(self.read(number))


class _PerThread(threading.local):
    def __init__(self) -> None:
        #: It keeps its filter tables while the sizes stay the same.
        self.reformatter = VideoReformatter()
        self.interleaver = VideoReformatter()
        self.recorder = VideoReformatter()


_thread = _PerThread()


class Orientation(NamedTuple):
    """How to make a frame upright: transpose it, then mirror it top to bottom, left to right."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False


class Picture(NamedTuple):
    """A decoded frame, and how it is to be shown. All of it may change in mid-stream."""

    frame: av.VideoFrame
    #: Pixel width over pixel height.
    pixel_aspect: float = 1
    orientation: Orientation = Orientation()


def as_frame(pixels: np.ndarray) -> av.VideoFrame:
    """A frame that points at RGB pixels."""
    return av.VideoFrame.from_numpy_buffer(pixels, "rgb24")


def orientation_of(frame: av.VideoFrame) -> Orientation | None:
    # `frame.side_data` would tie the frame into a cycle, and keep its pixels until a collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return None
    # The display matrix sends the pixel at (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return Orientation(transpose=True, flip_rows=b < 0, flip_columns=c < 0)
    return Orientation(transpose=False, flip_rows=d < 0, flip_columns=a < 0)


class Clips:
    """Fills `pixels`, which are clips of one length end to end, each with a crop of its own.

    The crops have one `fit`. If the pictures were scaled before, `original_size` is what they had:
    their rounded sides would move a letterbox's bars.
    """

    def __init__(
        self,
        pixels: np.ndarray,
        crops: Sequence[Crop],
        original_size: tuple[int, int] | None = None,
    ) -> None:
        self.pixels = pixels
        self._crops = crops
        self._length = len(pixels) // len(crops)
        size = pixels.shape[1:3]
        self._scalers = {crop.box: _Scaler(crop, size, original_size) for crop in crops}

    def put(self, picture: Picture, slots: list[int]) -> None:
        """The picture is scaled once for all of the slots that want the same box."""
        scaled: dict[Box | None, np.ndarray] = {}
        for slot in slots:
            crop = self._crops[slot // self._length]
            if crop.box not in scaled:
                scaled[crop.box] = self._scalers[crop.box].scale(picture)
            place(self.pixels[slot], scaled[crop.box], crop)


def prepare_frame(
    picture: np.ndarray | bytes,
    size: tuple[int, int],
    fit: Fit = "cover",
    cache_size: tuple[int, int] | None = None,
    decoder: str = "h264",
) -> np.ndarray:
    """A live picture, as an evaluation's loader would give it.

    It is uint8 `[height, width, 3]` RGB, or a JPEG file, which other decoders colour differently.

    `decoder` is that of the camera's `FrameIndex`. With the `cache_size` of a cache, the picture is
    scaled twice, as the cached frames were.
    """
    if isinstance(picture, bytes):
        frame = _decode_jpeg(picture)
    else:
        frame = as_frame(np.ascontiguousarray(picture))
    shown = frame.height, frame.width
    first_size = cover_size(shown, cache_size) if cache_size else scaled_size(shown, size, fit)
    if first_size != shown and frame.format.is_rgb and decoder not in _RGB_DECODERS:
        frame = _as_recorded(frame, decoder)
    if cache_size:
        frame = as_frame(np.ascontiguousarray(to_rgb(frame, first_size)))
    original_size = None if fit == "cover" else shown
    clips = Clips(np.empty((1, *size, 3), np.uint8), [Crop(fit=fit)], original_size)
    clips.put(Picture(frame), [0])
    return np.asarray(clips.pixels[0])


def _decode_jpeg(file: bytes) -> av.VideoFrame:
    codec = create_codec("mjpeg", "r")
    codec.thread_count = 1
    codec.options = {"max_pixels": str(MAX_FRAME_PIXELS), "err_detect": "explode"}
    try:
        return [*codec.decode(as_packet(file)), *codec.decode(None)][0]
    except (av.FFmpegError, IndexError) as error:
        raise BadSample("damaged: FFmpeg cannot decode it as a JPEG") from error


def _as_recorded(frame: av.VideoFrame, decoder: str) -> av.VideoFrame:
    """In the planes that a recording has, since the scaler rounds RGB in another way.

    Pixels that FFmpeg decoded from a video are a level darker than the camera's. Either may come
    here, so a video's planes get half a level.
    """
    is_jpeg = decoder == "mjpeg"
    planes = "yuvj420p" if is_jpeg else "yuv420p"
    frame = _thread.recorder.reformat(
        frame, format=planes, interpolation=Interpolation.AREA, threads=1
    )
    if not is_jpeg:
        luma = np.frombuffer(memoryview(frame.planes[0]), np.uint8).reshape(frame.height, -1)
        luma[::2, ::2] += 1  # it is at most 235
        luma[1::2, 1::2] += 1
    if decoder not in _LEFT_CHROMA_DECODERS:
        return frame
    graph = _one_filter(_buffer_options(frame), "setparams", "chroma_location=left")
    graph.vpush(frame)
    return graph.vpull()


def _buffer_options(frame: av.VideoFrame) -> dict[str, str]:
    return {
        "video_size": f"{frame.width}x{frame.height}",
        "pix_fmt": frame.format.name,
        "colorspace": str(frame.colorspace),
        "range": str(frame.color_range),
    }


def _one_filter(source: dict[str, str], name: str, arguments: str) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1
    start = graph.add("buffer", None, time_base="1/1", **source)
    graph.link_nodes(start, graph.add(name, arguments), graph.add("buffersink")).configure()
    return graph


class _Scaler:
    def __init__(
        self, crop: Crop, size: tuple[int, int], original_size: tuple[int, int] | None
    ) -> None:
        self._crop = crop
        self._size = size
        self._original_size = original_size
        # A box has a size of its own, for which the scaler builds its filter tables.
        self._reformatter = _thread.reformatter if crop.box is None else VideoReformatter()
        self._graph: av.filter.Graph | None = None
        #: The frames and the cut that the graph was made for.
        self._graph_key: tuple[dict[str, str], str] | None = None

    def scale(self, picture: Picture) -> np.ndarray:
        """Scales and converts the colours in one step. Turning is only a view of the result.

        Without a box it gives the whole picture, which is still to be cut to the clip's size.
        """
        frame, aspect, orientation = picture
        shown = shown_size((frame.height, frame.width), aspect, orientation.transpose)
        height, width = self._crop.scaled_size(self._original_size or shown, self._size)
        if self._crop.box is not None:
            frame = self._within(frame, _as_stored(self._crop.box, orientation))
        if orientation.transpose:
            pixels = to_rgb(frame, (width, height), self._reformatter).swapaxes(0, 1)
        else:
            pixels = to_rgb(frame, (height, width), self._reformatter)
        if orientation.flip_rows:
            pixels = pixels[::-1]
        if orientation.flip_columns:
            pixels = pixels[:, ::-1]
        return pixels

    def _within(self, frame: av.VideoFrame, box: Box) -> av.VideoFrame:
        """A frame that points into this one. No pixel is copied."""
        top, left, height, width = box.in_pixels((frame.height, frame.width))
        if (height, width) == (frame.height, frame.width):
            return frame
        source = _buffer_options(frame)
        cut = f"{width}:{height}:{left}:{top}:exact=1"
        if self._graph is None or self._graph_key != (source, cut):
            self._graph = _one_filter(source, "crop", cut)
            self._graph_key = source, cut
        self._graph.vpush(frame)
        return self._graph.vpull()


def _as_stored(box: Box, orientation: Orientation) -> Box:
    """Where a box of the upright picture lies in the frame."""
    top, left, height, width = box
    if orientation.flip_rows:
        top = 1 - top - height
    if orientation.flip_columns:
        left = 1 - left - width
    return Box(left, top, width, height) if orientation.transpose else Box(top, left, height, width)


def _is_quicker_by_planes(frame: av.VideoFrame, size: tuple[int, int]) -> bool:
    """Whether scaling to planes of RGB and interleaving them gives the same pixels, and sooner.

    For an odd width, FFmpeg works out each pixel's own colour, which it has vector code for only
    in planes. It rounds both alike where a row is made from more than two.
    """
    height, width = size
    is_shrunk = _FEWEST_ROWS <= height <= 0.9 * frame.height
    return width % 2 == 1 and is_shrunk and frame.format.name in ("yuv420p", "yuvj420p")


def to_rgb(
    frame: av.VideoFrame, size: tuple[int, int], reformatter: VideoReformatter | None = None
) -> np.ndarray:
    reformatter = reformatter or _thread.reformatter
    if frame.colorspace == _RESERVED_MATRIX:  # it names no matrix, and some encoders write it
        frame.colorspace = UNSPECIFIED_MATRIX
    try:
        if _is_quicker_by_planes(frame, size):
            planes = reformatter.reformat(frame, size[1], size[0], "gbrp", threads=1)
            return _thread.interleaver.reformat(planes, format="rgb24", threads=1).to_ndarray()
        return reformatter.reformat(frame, size[1], size[0], "rgb24", threads=1).to_ndarray()
    except av.FFmpegError as error:
        matrix = _UNCONVERTIBLE.get(frame.colorspace, f"number {frame.colorspace}")
        raise BadSample(
            f"unsupported: FFmpeg's scaler cannot make RGB of {frame.format.name} with the colour "
            f"matrix {matrix}; convert it with `ffmpeg -vf zscale=matrix=709`, or if that tag is "
            "wrong, with `-vf setparams=colorspace=bt709`"
        ) from error
