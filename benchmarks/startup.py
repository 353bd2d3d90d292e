"""Whole processes, from their start: to the first batch, or to the end of a small ingest."""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import harness, histories, sequence_ingest, video_corpora
from benchmarks.harness import CORES, Contenders, Result, Rows, Session
from benchmarks.video_corpora import BATCH, CLIP_LEN, SIZE

CORPUS = "Kinetics"
#: How many of the corpus's tfrecord.gz files are ingested.
FILE_COUNTS = (1, 6)
COMPILED_KINDS = ("table", "sequences", "relations", "graph")

# Each program gets `arguments`, and imports only what it needs. The clock stops at `done()`, or
# else when the process has ended.
_PRELUDE = """
import json, sys, time
arguments = json.loads(sys.argv[1])
def done():
    print("DONE", time.time(), flush=True)
"""
_FIRST_BATCH = """
import raydata
store, size = arguments
with raydata.Loader(raydata.open(store), size) as loader:
    next(iter(loader))
    done()
"""
# It is told the frames' size, and crops by slicing, which spares it the import of torchvision.
_DECORD = """
import decord, torch
clips, batch, (height, width), cover, workers, threads = arguments
decord.bridge.set_bridge("torch")
class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return len(clips)
    def __getitem__(self, index):
        path, frames = clips[index]
        reader = decord.VideoReader(path, height=cover[0], width=cover[1], num_threads=threads)
        top, left = (cover[0] - height) // 2, (cover[1] - width) // 2
        return reader.get_batch(frames)[:, top : top + height, left : left + width]
first = next(iter(torch.utils.data.DataLoader(Clips(), batch, num_workers=workers)))
done()
assert first.shape == (batch, len(clips[0][1]), height, width, 3)
"""
_INGEST = """
import raydata
config, actors = arguments
raydata.ingest(config, "store", num_actors=actors, progress=False)
"""
_TF_DATA = """
from benchmarks.tf_parse import tf_data
tf_data(*arguments)
"""


def _seconds(
    program: str,
    *arguments: object,
    tree: Path = harness.ROOT,
    python: str = sys.executable,
    compiles: bool = False,
) -> Result:
    command = [python, "-P", "-c", _PRELUDE + program, json.dumps(arguments, default=str)]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    with harness.scratch_folder() as folder, tempfile.TemporaryFile("w+") as output:
        if compiles:
            environment["NUMBA_CACHE_DIR"] = str(folder / "kernels")
        start = time.time()
        process = subprocess.run(command, stdout=output, stderr=output, env=environment, cwd=folder)
        end = time.time()
        output.seek(0)
        printed = output.read()
    if process.returncode:
        raise RuntimeError(f"{program}exited {process.returncode}:\n{printed[-3000:]}")
    if "DONE " in printed:
        end = float(printed.partition("DONE ")[2].split()[0])
    return {"seconds": end - start}


def _clips_path() -> Path:
    return harness.WORK / "clips-startup.json"


def prepare() -> None:
    """Also compiles the kernels, and notes raydata's first clips, which decord is then given."""
    import raydata
    from benchmarks.video_peers import know
    from raydata.cli.demo.data import write_files

    config = {"kind": "video", "index_paths": video_corpora.corpus(CORPUS), "size": SIZE}
    data = harness.prepare_store(config, "startup-video")
    with raydata.Loader(data, CORES * BATCH, num_actors=0) as loader:
        batch = next(iter(loader))
    assert batch["video"].shape[1] == CLIP_LEN
    clips = list(zip(batch["path"], batch["frame_indices"].tolist(), strict=True))
    _clips_path().write_text(json.dumps({"clips": clips, "cover": know(clips[0][0]).cover}))
    harness.prepare_store(histories.config(histories.ROWS_PER_FILE), "histories-one-file")
    configs = write_files(str(harness.store_path("startup-files")))
    configs["sequences"] |= {"sequence_length": 50, "labels": "next_item"}
    configs["graph"] |= {"num_neighbors": [5, 5]}
    for kind in COMPILED_KINDS:
        data = harness.prepare_store({"kind": kind, **configs[kind]}, f"startup-{kind}")
        with raydata.Loader(data, BATCH) as loader:
            next(iter(loader))


def _ours(session: Session, program: str, *arguments: object) -> Contenders:
    return {
        name: partial(_seconds, program, *arguments, tree=tree)
        for name, tree in session.trees.items()
    }


def _first_video_batch(session: Session) -> Contenders:
    contenders: Contenders = {}
    for name, tree in session.trees.items():
        store = harness.stores_of(tree) / "startup-video"
        contenders[name] = partial(_seconds, _FIRST_BATCH, store, BATCH, tree=tree)
        # Then the first clips cannot be decoded while torch is imported.
        contenders[f"{name}, after `import torch`"] = partial(
            _seconds, f"import torch{_FIRST_BATCH}", store, BATCH, tree=tree
        )
    if session.peers:
        known = json.loads(_clips_path().read_text())
        for workers, threads in ((CORES, 1), (0, 0)):
            contenders[f"decord (workers {workers}, threads {threads})"] = partial(
                _seconds, _DECORD, known["clips"], BATCH, SIZE, known["cover"], workers, threads
            )
    return contenders


def _table_ingest(session: Session) -> Contenders:
    path = harness.public_data() / "tabular/titanic_train.csv"
    config = {"kind": "table", "path": path, "target": "Survived"}
    without_ray = partial(_seconds, _INGEST, config, 0)
    return _ours(session, _INGEST, config, None) | {"raydata, `num_actors=0`": without_ray}


def _tfrecord_ingest(session: Session, count: int) -> Contenders:
    contenders = _ours(session, _INGEST, histories.config(count * histories.ROWS_PER_FILE), None)
    if session.peers:
        recipe, batch = sequence_ingest.search(session)
        python = harness.program("RAYDATA_BENCH_TF", "a Python that has TensorFlow")
        files = sorted(histories.corpus().iterdir())[:count]
        contenders[f"tf.data ({recipe}, batch {batch}), parsing only"] = partial(
            _seconds, _TF_DATA, files, recipe, batch, python=python
        )
    return contenders


def _print_compiling(session: Session) -> None:
    rows = []
    for kind in COMPILED_KINDS:
        for name, tree in session.trees.items():
            store = harness.stores_of(tree) / f"startup-{kind}"
            first_batch = partial(_seconds, _FIRST_BATCH, store, BATCH, tree=tree)
            times = (first_batch(compiles=True), first_batch())
            rows.append([kind, name, *(f"{result['seconds']:.1f}" for result in times)])
    harness.print_table(["First batch of", "Tool", "After an install, s", "Later, s"], rows)


def run(session: Session) -> Rows:
    workloads = {
        "A new process to its first batch of video": _first_video_batch(session),
        "A whole process that ingests a small table": _table_ingest(session),
    }
    for count in FILE_COUNTS:
        name = f"A whole process that ingests {count * histories.ROWS_PER_FILE:,} histories"
        workloads[name] = _tfrecord_ingest(session, count)
    rows = []
    for workload, contenders in workloads.items():
        results = session.alternate(contenders, {})
        ours = harness.median(results["raydata"], "seconds")
        for name, runs in results.items():
            ratio = harness.median(runs, "seconds") / ours
            rows.append([workload, name, "", f"{ratio:.2f}x", harness.spread(runs, "seconds", 2)])
    _print_compiling(session)
    return rows
