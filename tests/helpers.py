import dataclasses
import io
import json
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import psutil
import torch

import raydata


def ingest(config, out, **options):
    """Without actors, for tests that are about the data and not about Ray."""
    return raydata.ingest(config, out, **{"num_actors": 0, "progress": False} | options)


def epoch(data, global_batch_size, **options):
    with raydata.Loader(data, global_batch_size, **{"num_actors": 0} | options) as loader:
        return list(loader)


def plain(value):
    """Batches as values that `==` compares exactly."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.numpy().tobytes()
    if dataclasses.is_dataclass(value):
        return plain(vars(value))
    if hasattr(value, "to_dict"):
        return plain(value.to_dict())
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    return value


RAY = Path(sys.executable).with_name("ray")
COMMAND = [sys.executable, "-m", "raydata"]


def cli(*args, **options):
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, **options)


def submit(address, env, *entry):
    """Run a script of this checkout through `ray job submit`."""
    command = [RAY, "job", "submit", "--runtime-env", "jobs/runtime_env.yaml"]
    return subprocess.run(
        [*command, "--", sys.executable, *entry],
        cwd=Path(__file__).parents[1],
        env=env | {"RAY_API_SERVER_ADDRESS": address},
        capture_output=True,
        text=True,
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


def descendants(marker):
    """This test run's own processes with `marker` in their command line."""

    def matches(process):
        try:
            return marker in " ".join(process.cmdline())
        except psutil.NoSuchProcess:
            return False

    return alive(filter(matches, psutil.Process().children(recursive=True)))


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def read_files(pattern, store, task_bytes=None, **options):
    """The rows of some files, as the formats layer gives them to a kind, and its `RoleTable`."""
    from raydata.core.findings import Progress
    from raydata.core.store.ingestion import Ingestion
    from raydata.formats.options import ReadOptions, TextOptions
    from raydata.records.listing import list_data
    from raydata.records.table import RoleTable

    run = Ingestion(str(store), 0, Progress(visible=False))
    rows = []
    wants = ReadOptions(options=TextOptions(**options))
    reading = RoleTable(
        run, list_data(str(pattern), run), wants, task_bytes=task_bytes, receipts=True
    )

    def collect(shards, group, blocks):
        rows.extend(row for block in blocks for row in block.table.to_pylist())

    reading.map("read", collect, None, reusable=False)
    return rows, reading
