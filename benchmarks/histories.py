"""The corpus of the sequence benchmarks: histories in tfrecord.gz files."""

import gzip
import struct
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from benchmarks import harness

FILES, ROWS_PER_FILE, LENGTH = 40, 250_000, 200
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
    if len(list(folder.glob("*.gz"))) < FILES:
        folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor() as processes:
            list(processes.map(partial(_write_file, folder), range(FILES)))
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
