"""Histories: from tfrecord.gz to a store beside tf.data, and into batches beside a DataLoader."""

import contextlib
import gzip
import itertools
import os
import shutil
import struct
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

import raydata
from benchmarks import harness
from benchmarks.harness import Result, fresh
from benchmarks.tf_parse import tf_data

ROWS_PER_FILE, BATCH, LENGTH = 250_000, 256, 200


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _feature(name: bytes, packed: bytes) -> bytes:
    return _field(1, _field(1, name) + _field(2, _field(3, _field(1, packed))))


def _crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _write_file(folder: Path, number: int) -> None:
    """Amazon Beauty's histories, drawn again and again, with the items relabelled each round."""
    lines = (harness.public_data() / "interactions/s3rec/Beauty.txt").read_text().splitlines()
    beauty = [[int(item) for item in line.split()[1:]] for line in lines]
    rng, parts = np.random.default_rng(number), []
    for row in range(ROWS_PER_FILE):
        if row % 1000 == 0:
            codes = list(map(_varint, (rng.permutation(12_102) + 1).tolist()))
            picks = rng.integers(len(beauty), size=1000).tolist()
        items = b"".join([codes[item] for item in beauty[picks[row % 1000]]])
        user = _varint(number * ROWS_PER_FILE + row)
        record = _field(1, _feature(b"items", items) + _feature(b"user_id", user))
        size = struct.pack("<Q", len(record))
        parts += (size, _crc(size), record, _crc(record))
    (folder / f"{number:03}.tfrecord.gz").write_bytes(gzip.compress(b"".join(parts), 4))


def corpus() -> Path:
    folder = harness.WORK / "histories"
    if not (folder / "039.tfrecord.gz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor() as processes:
            list(processes.map(partial(_write_file, folder), range(40)))
    return folder


def config(rows: int) -> dict[str, Any]:
    options = {"min_sequence_length": 5, "limit_files": rows // ROWS_PER_FILE}
    options |= {"sequence_length": LENGTH, "labels": "next_item"}  # type: ignore[dict-item]
    return {"kind": "sequences", "data_folder": corpus(), "user_id_field": "user_id", **options}


def ingest(rows: int, watch_memory: bool = False) -> Result:
    """The steady rate runs from the first receipt of each actor to the finished store."""
    out = harness.WORK / f"store-histories-{rows}"
    shutil.rmtree(out, ignore_errors=True)
    ray_seconds, start = harness.start_ray(), time.time()
    with harness.PeakMemory() if watch_memory else contextlib.nullcontext() as memory:
        data = raydata.ingest(config(rows), out, progress=False)
    end = time.time()
    receipts = sorted(out.glob("receipts/*/*.json"), key=os.path.getmtime)
    warm = receipts[: os.cpu_count()]
    steady = end - warm[-1].stat().st_mtime
    later = rows * (1 - len(warm) / len(receipts))
    result = {"rate": later / steady, "first": ray_seconds + end - start - steady}
    result |= {"seconds": end - start, "events": data.report["counts"]["events"]}
    return result | ({"peak_mb": memory.peak, "net_mb": memory.net} if memory else {})


def _inflate(path: Path) -> int:
    from raydata.formats.streams import read_blocks

    return sum(map(len, read_blocks(str(path), "gzip")))


def bare_inflate() -> Result:
    files, start = sorted(corpus().iterdir()), time.perf_counter()
    with ProcessPoolExecutor() as processes:
        list(processes.map(_inflate, files))
    return {"rate": len(files) * ROWS_PER_FILE / (time.perf_counter() - start), "first": 0}


def loader(rows: int) -> Result:
    import torch  # noqa: F401  (imported before the clock starts, as for the peer)

    data = raydata.open(harness.WORK / f"store-histories-{rows}")
    batches = itertools.chain.from_iterable(itertools.repeat(raydata.Loader(data, BATCH)))
    return harness.steady_rate((len(inputs.mask) for inputs, _ in batches), 200, 6, 32)


def _collate(rows: list[Any]) -> tuple[Any, ...]:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    padded = pad_sequence([row[-LENGTH - 1 :] for row in rows], batch_first=True)
    padded = torch.nn.functional.pad(padded, (0, LENGTH + 1 - padded.shape[1]))
    mask = padded[:, 1:] != 0
    return padded[:, :-1] * mask, mask.long(), padded[:, 1:][mask], mask.nonzero()


def data_loader(workers: int) -> Result:
    """The peer gets its rows as tensors in memory, and only 1M of them."""
    import torch

    data = raydata.open(harness.WORK / "store-histories-1000000")
    rows = []
    for chunk in data.content["splits"]["train"]["chunks"]:
        lists = data.shards.table(chunk["file"])["items"].combine_chunks()
        rows += (
            torch.tensor(lists.flatten().to_numpy()).long().split(lists.value_lengths().to_pylist())
        )
    inputs, targets = next(iter(raydata.Loader(data, BATCH, shuffle=False)))
    ours = (
        inputs.transformed_sequences["items"],
        inputs.mask,
        targets.labels["items"],
        targets.label_location["items"],
    )
    assert all(map(torch.equal, ours, _collate(rows[:BATCH]))), "the peer makes other batches"
    peer: Any = torch.utils.data.DataLoader(
        rows, BATCH, True, num_workers=workers, collate_fn=_collate
    )  # type: ignore[arg-type]
    batches = itertools.chain.from_iterable(itertools.repeat(peer))
    return harness.steady_rate((len(batch[0]) for batch in batches), 20, 4)


def main() -> list[list[str]]:
    if not (tf_python := os.environ.get("RAYDATA_BENCH_TF")):
        sys.exit("Set RAYDATA_BENCH_TF to a Python that has TensorFlow; `make bench` does.")
    corpus()
    small, large = (fresh(ingest, rows, True) for rows in (1_000_000, 10_000_000))
    print(f"Peak memory, MB: {small['peak_mb']:.0f} at 1M rows, {large['peak_mb']:.0f} at 10M")
    print(f"Net of an idle Ray: {small['net_mb']:.0f} and {large['net_mb']:.0f}\n")
    sample = str(corpus() / "00[0-3].tfrecord.gz")
    trials = {batch: fresh(tf_data, sample, batch, python=tf_python) for batch in (1024, 16384)}
    assert all(trial["events"] == small["events"] for trial in trials.values())
    batch = max(trials, key=lambda size: trials[size]["rate"])
    workers = max((0, 1, 2), key=lambda count: fresh(data_loader, count)["rate"])
    first_two_million = str(corpus() / "00[0-7].tfrecord.gz")
    tables = {
        "ingest": {
            "raydata": partial(fresh, ingest, 10_000_000),
            f"tf.data (batch {batch})": partial(
                fresh, tf_data, first_two_million, batch, python=tf_python
            ),
            "bare decompression": partial(fresh, bare_inflate),
        },
        "batches": {
            "raydata": partial(fresh, loader, 10_000_000),
            f"DataLoader (workers {workers})": partial(fresh, data_loader, workers),
        },
    }
    return [
        row
        for name, table in tables.items()
        for row in harness.compare(f"Sequence {name}, rows/s", table, 0)
    ]
