"""What `where` costs on a simulated store of 10M videos.

It imports no other benchmark, since those bring torch, whose memory would count.
"""

import re
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

import raydata
from benchmarks import harness
from benchmarks.harness import Result, Rows, Session, fresh

_VIDEOS = 10_000_000
_CONDITIONS = ("duration >= 5", "duration >= 5 and score > 0.5", "not duplicate")


def _peak_mb() -> float:
    """Mapped files count too. `getrusage` would begin with the peak of the parent process."""
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6


def _numbered_texts(prefix: str, numbers: np.ndarray, suffix: str = "") -> pa.Array:
    digits = compute.utf8_lpad(pa.array(numbers).cast(pa.string()), 16, "0")
    return compute.binary_join_element_wise(prefix, digits, suffix, "")


def write_large_store(videos: int) -> Result:
    """A catalog with all columns, in which 1% are copies, and a joined score for each video.

    Its rows have paths, hashes and durations of their own, and lead to a few small videos.
    """
    from raydata.core.store import versions

    data = harness.small_video_store("where")
    rng = np.random.default_rng(0)
    ids = np.arange(videos)
    catalog = data.shards.table(data.content["catalogs"]["train"])
    catalog = catalog.take(ids % len(catalog))
    durations = rng.uniform(1, 21, videos)
    columns = {
        "sample_id": pa.array(ids),
        "path": _numbered_texts("s3://footage/clips/", ids, ".mp4"),
        "content_hash": _numbered_texts("", rng.permutation(ids) % (videos - videos // 100)),
        "duration": pa.array(durations),
    }
    for name, values in columns.items():
        catalog = catalog.set_column(catalog.column_names.index(name), name, values)
    content = data.content | {"catalogs": {"train": data.shards.put_table(catalog)}}
    manifest = data.manifest | {"content": content, "splits": {"train": videos}}
    scores = rng.random(videos)
    large = type(data)(data.uri, manifest).join({"sample_id": ids, "score": scores}, "sample_id")
    manifest = large.manifest.copy()
    del manifest["view_of"]
    versions.publish_version(data.uri, manifest, data.manifest)
    kept = (np.sum(durations >= 5), np.sum((durations >= 5) & (scores > 0.5)))
    return dict(zip(_CONDITIONS, [*map(int, kept), videos - videos // 100], strict=True))


def filter_large_store(condition: str) -> Result:
    """From opening the store to the names of a first batch's samples."""
    start = time.perf_counter()
    view = raydata.open(harness.store_path("where")).where(condition)
    filtered = time.perf_counter()
    peak_mb = _peak_mb()
    raydata.Loader(view, 512, num_actors=0).samples(0, 0)
    return {
        "kept": view.splits["train"],
        "seconds": filtered - start,
        "peak_mb": peak_mb,
        "first_step_seconds": time.perf_counter() - filtered,
    }


def run(session: Session, videos: int = _VIDEOS) -> Rows:
    rows = []
    for condition, kept in fresh(write_large_store, videos).items():
        runs = [fresh(filter_large_store, condition) for _ in range(session.repeats)]
        if runs[0]["kept"] != kept:
            raise RuntimeError(f"`{condition}` kept {runs[0]['kept']:,} videos, and not {kept:,}")
        seconds = (harness.spread(runs, key, 2) for key in ("seconds", "first_step_seconds"))
        peak = f"{harness.median(runs, 'peak_mb'):,.0f}"
        rows.append([f"`{condition}`", f"{kept:,}", peak, *seconds])
    harness.print_table(["Condition", "Kept", "Peak MB", "`where`, s", "First step, s"], rows)
    return []
