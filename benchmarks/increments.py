"""What an ingest that adds 1% costs, beside the store's first."""

import os
import time
from functools import partial
from pathlib import Path

import av

import raydata
from benchmarks import harness
from benchmarks.harness import Result, Rows, Session

HEADER = ["Workload", "First ingest, s", "Adding 1%, s", "Share of the first"]
VIDEOS = 5000
_CLASSES = 30
_CORPUS = harness.WORK / "increments-video"
#: H.264's type for a unit of filler, which a decoder passes over.
_FILLER = b"\x0c"


def _write_variant(source: Path, path: Path, number: int) -> None:
    """The same footage with packets of its own, so that it is no copy of any other."""
    with av.open(source) as original, av.open(path, "w", format="mp4") as variant:
        stream = variant.add_stream_from_template(original.streams.video[0])
        packets = [packet for packet in original.demux(video=0) if packet.size]
        filler = _FILLER + b"\xff" * (number + 1) + b"\x80"
        last = av.Packet(bytes(packets[-1]) + len(filler).to_bytes(4) + filler)
        for name in ("pts", "dts", "duration", "time_base"):
            setattr(last, name, getattr(packets[-1], name))
        for packet in (*packets[:-1], last):
            packet.stream = stream
            variant.mux(packet)


def prepare() -> None:
    _CORPUS.mkdir(parents=True, exist_ok=True)
    source = harness.public_data() / "video/abseiling_k400.mp4"
    for number in range(VIDEOS + VIDEOS // 100):
        path = _CORPUS / f"{number}.mp4"
        if not path.exists():
            _write_variant(source, path.with_suffix(".part"), number)
            path.with_suffix(".part").rename(path)


def _timed(config: dict[str, object], out: Path) -> float:
    start = time.perf_counter()
    raydata.ingest(config, out, progress=False)
    return time.perf_counter() - start


def ingest_videos(folder: str, count: int) -> float:
    """Adds videos to the folder until it has so many, and times an ingest with all defaults."""
    for number in range(count):
        path = Path(folder, f"raw/class-{number % _CLASSES}/{number}.mp4")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            os.link(_CORPUS / path.name, path)
    config = {"kind": "video", "index_paths": f"{folder}/raw", "size": [224, 224], "val_ratio": 0.1}
    return _timed(config, Path(folder, "store"))


def videos(tree: Path) -> Result:
    """Each ingest has a new process, as a daily job would."""
    with harness.scratch_folder() as folder:
        first = harness.fresh(ingest_videos, folder, VIDEOS, tree=tree)
        second = harness.fresh(ingest_videos, folder, VIDEOS + VIDEOS // 100, tree=tree)
    return {"first": first, "second": second, "share": second / first}


def run(session: Session) -> Rows:
    workloads = {f"{VIDEOS:,} Kinetics clips": videos}
    contenders: harness.Contenders = {
        f"{workload}, {name}": partial(measure, tree)
        for workload, measure in workloads.items()
        for name, tree in session.trees.items()
    }
    rows = [
        [name, *(harness.spread(runs, key, 2) for key in ("first", "second", "share"))]
        for name, runs in session.alternate({}, once=contenders).items()
    ]
    harness.print_table(HEADER, rows)
    return []
