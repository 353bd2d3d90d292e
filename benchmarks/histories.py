"""The corpus of the sequence benchmarks: histories in tfrecord.gz files."""

import functools
import gzip
import struct
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from benchmarks import harness

FILES = 40
ROWS_PER_FILE = 250_000
LENGTH = 200
ROWS = FILES * ROWS_PER_FILE


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _feature(name: bytes, packed: bytes) -> bytes:
    return _field(1, _field(1, name) + _field(2, _field(3, _field(1, packed))))


def _crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _framing(item_bytes: int, user_bytes: int) -> tuple[bytes, bytes, bytes]:
    """What precedes a record, its items and its user. It depends only on their lengths."""
    items = _feature(b"items", bytes(item_bytes))
    user = _feature(b"user_id", bytes(user_bytes))
    record = _field(1, items + user)
    size = struct.pack("<Q", len(record))
    return size + _crc(size), record[: -len(user) - item_bytes], user[:-user_bytes]


def _write_file(folder: Path, number: int) -> None:
    """Amazon Beauty's histories, drawn again and again, with the items relabelled each round."""
    lines = (harness.public_data() / "interactions/s3rec/Beauty.txt").read_text().splitlines()
    beauty = [[int(item) for item in line.split()[1:]] for line in lines]
    varints = np.array([_varint(item + 1) for item in range(12_102)], object)
    rng = np.random.default_rng(number)
    parts = []
    for first in range(0, ROWS_PER_FILE, 1000):
        codes = varints[rng.permutation(len(varints))].tolist()
        picks = rng.integers(len(beauty), size=1000).tolist()
        for user_id, pick in enumerate(picks, number * ROWS_PER_FILE + first):
            items = b"".join([codes[item] for item in beauty[pick]])
            user = _varint(user_id)
            header, before_items, before_user = _framing(len(items), len(user))
            record = before_items + items + before_user + user
            parts += (header, record, _crc(record))
    unfinished = folder.parent / f"histories-{number}.partial"
    unfinished.write_bytes(gzip.compress(b"".join(parts), 4))
    unfinished.rename(folder / f"{number:03}.tfrecord.gz")


def corpus() -> Path:
    folder = harness.WORK / "histories"
    if missing := [n for n in range(FILES) if not (folder / f"{n:03}.tfrecord.gz").exists()]:
        folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor() as processes:
            list(processes.map(functools.partial(_write_file, folder), missing))
    return folder


def config(rows: int) -> dict[str, Any]:
    return {
        "kind": "sequences",
        "data_folder": corpus(),
        "user_id_field": "user_id",
        "min_sequence_length": 5,
        "limit_files": rows // ROWS_PER_FILE,
        "sequence_length": LENGTH,
        "labels": "next_item",
    }
