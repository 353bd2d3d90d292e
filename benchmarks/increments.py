"""What an ingest that adds 1% costs, beside the store's first."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
from pyarrow import parquet

import raydata
from benchmarks import events, harness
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
    events.prepare()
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


def ingest_log(folder: str, options: dict[str, object]) -> float:
    return _timed(events.config(Path(folder, "raw")) | options, Path(folder, "store"))


def event_log(options: dict[str, object], tree: Path) -> Result:
    """A new day's file, whose users are drawn from all over the log."""
    with harness.scratch_folder() as folder:
        (folder / "raw").mkdir()
        for path in events.FOLDER.iterdir():
            os.link(path, folder / "raw" / path.name)
        first = harness.fresh(ingest_log, folder, options, tree=tree)
        new_day = events.day_of_events(events.DAYS, events.EVENTS // 100)
        parquet.write_table(new_day, folder / f"raw/{events.DAYS}.parquet")
        second = harness.fresh(ingest_log, folder, options, tree=tree)
    return {"first": first, "second": second, "share": second / first}


def run(session: Session) -> Rows:
    for_training = {"split": "leave_one_out", "labels": "next_item", "min_sequence_length": None}
    workloads: dict[str, Callable[[Path], Result]] = {
        f"{VIDEOS:,} Kinetics clips": videos,
        f"{events.EVENTS:,} events": partial(event_log, {}),
        f"{events.EVENTS:,} events, with labels": partial(event_log, dict(for_training)),
    }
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
