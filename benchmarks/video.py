"""Clips a second: raydata through Ray, cold and from its caches, beside three peers.

`names` are those of some workloads. With none, all are run.
"""

import itertools
import json
import math
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import raydata
from benchmarks import harness, video_corpora, video_peers
from benchmarks.harness import CORES, Contenders, Result, Rows, Session, fresh
from benchmarks.video_corpora import (
    BATCH,
    CORPORA,
    CROP_SIZE,
    FILES,
    PER_READ,
    SIZE,
    WARM_UP,
    WORKLOADS,
    Workload,
)
from benchmarks.video_peers import RECIPES, Peer

CACHES = [(name, cache) for name in ("256p", "720p") for cache in ("compact", "raw")]
#: The caches hold this many of a corpus's files, with more clips of each in an epoch.
CACHED_FILES = 12
IN_TARS = "Kinetics"
TARS = "raydata, from tars"
ONE_PER_READ = "raydata, 1 clip from a read"
_RANDOM_CROPS = {"size": CROP_SIZE, "augment": {"random_resized_crop": True, "flip": 0.5}}


def open_store(name: str) -> Any:
    return raydata.open(harness.store_path(f"video-{name}"))


def _has_recipe() -> bool:
    """A baseline may be older than tars and random crops."""
    return "augment" in raydata.VideoConfig.model_fields


def _chosen(names: Sequence[str]) -> dict[str, Workload]:
    return {name: WORKLOADS[name] for name in names or WORKLOADS}


def _caches(names: Sequence[str]) -> list[tuple[str, str]]:
    return [(name, cache) for name, cache in CACHES if name in _chosen(names)]


def prepare(*names: str) -> None:
    """Every recipe must give raydata's frames, but for the difference between scalers."""
    if _has_recipe() and IN_TARS in _chosen(names):
        config = {"kind": "video", "index_paths": video_corpora.tars(IN_TARS), "size": SIZE}
        harness.prepare_store(config, "video-tars")
    for name in dict.fromkeys(workload.corpus for workload in _chosen(names).values()):
        config = {"kind": "video", "index_paths": video_corpora.corpus(name), "size": SIZE}
        data = harness.prepare_store(config, f"video-{name}")
        with raydata.Loader(data, 1, shuffle=False, num_actors=0) as loader:
            batch = next(iter(loader))
        clips = [(batch["path"][0], batch["frame_indices"][0].tolist())]
        for library, recipes in RECIPES.items():
            for recipe in recipes:
                gaps = Peer(clips, library, recipe)[0].float() - batch["video"][0]
                assert gaps.abs().mean() < 3, f"{library} with {recipe} decodes other frames"


def build_caches(*names: str) -> Result:
    """For each: its seconds and size for a video, and its pixels against a decode."""
    results = {}
    if _caches(names):
        harness.start_ray()
    for name, cache in _caches(names):
        files = sorted(video_corpora.corpus(name).iterdir())[:CACHED_FILES]
        config = {"kind": "video", "index_paths": files, "size": SIZE, "cache": cache}
        config["clips_per_video"] = FILES // CACHED_FILES
        out = harness.store_path(f"video-{name}-{cache}")
        shutil.rmtree(out, ignore_errors=True)
        data = raydata.ingest(config, out, progress=False)
        ours, true = (_first_clips(store) for store in (data, data.with_options(cache="none")))
        psnr = float(10 * torch.log10(255**2 / (ours - true).square().mean()))
        assert psnr >= (math.inf if cache == "raw" else 38), "the cache has other frames"
        results[f"{name}-{cache}"] = {
            "seconds": data.report["seconds"]["cache"] / CACHED_FILES,
            "mb": data.report["cache"]["bytes"] / len(CORPORA[name].footage) / 1e6,
            "psnr": psnr,
        }
    return results


def _first_clips(data: Any) -> torch.Tensor:
    with raydata.Loader(data, 4, num_actors=0) as loader:
        return next(iter(loader))["video"].float()


def _videos(loader: Any, clips: list[video_corpora.Clip]) -> Iterator[torch.Tensor]:
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        clips += zip(batch["path"], batch["frame_indices"].tolist(), strict=True)
        yield batch["video"]


def _time_loader(data: Any, name: str, per_read: int = 1, record: bool = True) -> Result:
    clips: list[video_corpora.Clip] = []
    with raydata.Loader(data, BATCH) as loader:
        count = video_corpora.timed_batches(name, per_read)
        result = video_corpora.time_batches(_videos(loader, clips), WARM_UP, count)
    if record:
        video_corpora.clips_path(name).write_text(json.dumps(clips))
    return result


def through_ray(*names: str) -> Result:
    results = {}
    harness.start_ray()
    for name, workload in _chosen(names).items():
        data = open_store(workload.corpus)
        if not workload.random_crops:
            results[name] = _time_loader(data, name)
        elif _has_recipe():
            data = data.with_options(**_RANDOM_CROPS)
            results[name] = _time_loader(data.with_options(clips_per_read=PER_READ), name, PER_READ)
            results[f"{name}: {ONE_PER_READ}"] = _time_loader(data, name, record=False)
        if name == IN_TARS and _has_recipe():
            results[f"{name}: {TARS}"] = _time_loader(open_store("tars"), name, record=False)
    for name, cache in _caches(names):
        with raydata.Loader(open_store(f"{name}-{cache}"), BATCH) as loader:
            # At a cache's rate, the first use of the object store's pages would be most of the run.
            results[f"{name}-{cache}"] = harness.steady_rate(
                map(len, _videos(loader, [])), 24, 3, 2
            )
    return results


class Bare(Dataset[int]):
    """raydata's decode function alone: nothing is sent anywhere."""

    def __init__(self, name: str) -> None:
        from raydata.media.probe import probe

        self._clips = video_corpora.timed_clips(name, CORES)
        self._indexes = {path: probe(path, None) for path in dict(self._clips)}

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> int:
        from raydata.media.decode import decode_clip

        path, frames = self._clips[index % len(self._clips)]
        return len(decode_clip(path, self._indexes[path], np.array(frames), SIZE)[0])


def bare(*names: str) -> Result:
    results = {}
    for name in filter(CORPORA.__contains__, _chosen(names)):
        corpus = CORPORA[name]
        batches = iter(DataLoader(Bare(name), BATCH, num_workers=CORES))
        results[name] = {"rate": video_corpora.time_batches(batches, CORES, corpus.batches)["rate"]}
    return results


def search(session: Session, *names: str) -> dict[str, dict[str, list[Any]]]:
    """For each library and workload: the best recipe, workers and threads (0 is automatic)."""
    best: dict[str, dict[str, list[Any]]] = {library: {} for library in RECIPES}
    candidates = [[CORES, 1], [CORES + 1, 1], [CORES, 0], [1, 0]]
    for library, recipes in RECIPES.items():
        by_height = {}
        for name, workload in _chosen(names).items():
            corpus = CORPORA[workload.corpus]
            trial = partial(fresh, video_peers.recipe_trials, name, library)
            recipe = session.best(f"{library}, {name}, recipe", recipes, trial)
            if corpus.height not in by_height:
                trial = partial(fresh, video_peers.worker_trials, name, library, recipe)
                key = f"{library}, {corpus.height} rows, workers and threads"
                by_height[corpus.height] = session.best(key, candidates, trial)
            best[library][name] = [recipe, *by_height[corpus.height]]
    return best


def run(session: Session, *names: str) -> Rows:
    built = {name: build() for name, build in session.ours(build_caches, *names).items()}
    settings = search(session, *names) if session.peers else {}
    peers: Contenders = {
        library: partial(fresh, video_peers.peer, library, setting)
        for library, setting in settings.items()
    }
    others: Contenders = {"bare decode": partial(fresh, bare, *names)} if session.peers else {}
    for library, setting in settings.items():
        cropping = {name: setting[name] for name in setting if WORKLOADS[name].random_crops}
        if cropping:
            together = partial(fresh, video_peers.peer, library, cropping, PER_READ)
            others[f"{library}, {PER_READ} clips from a read"] = together
    results = session.alternate(session.ours(through_ray, *names) | peers | others, {})

    def runs_of(tool: str, name: str) -> list[Result]:
        return [measured[name] for measured in results[tool] if name in measured]

    rows = []
    for number, name in enumerate(_chosen(names)):
        workload_results = {}
        for tool in results:
            how = ""
            if tool in peers:
                how = " ({}, workers {}, threads {})".format(*settings[tool][name])
            workload_results[tool + how] = runs_of(tool, name)
        workload_results |= {
            how: runs_of("raydata", f"{name}: {how}") for how in (TARS, ONE_PER_READ)
        }
        # Only a process's first loader shows the start-up.
        workload_results = {
            tool: [{"rate": r["rate"]} if number or tool == TARS else r for r in runs]
            for tool, runs in workload_results.items()
            if runs
        }
        rows += harness.rows_of(f"Video, {name}, clips/s", workload_results)
    caches = []
    for (name, cache), tool in itertools.product(_caches(names), built):
        runs = runs_of(tool, f"{name}-{cache}")
        facts = built[tool][f"{name}-{cache}"]
        rate = harness.median(runs, "rate")
        cold = harness.median(runs_of(tool, name), "rate")
        best_peer = max(
            (harness.median(runs_of(peer, name), "rate") for peer in peers), default=None
        )
        against = f"{rate / best_peer:.1f}x" if best_peer else ""
        paid = math.ceil(facts["seconds"] / (1 / cold - 1 / rate))
        figures = "{seconds:.2f} {mb:.1f} {psnr:.1f}".format(**facts).split()
        caches.append(
            [name, cache, tool, harness.spread(runs, "rate", 0), against, *figures, str(paid)]
        )
    header = ["Corpus", "Cache", "Tool", "Clips/s", "Against the best peer"]
    header += ["Build, s for a video", "MB for a video", "PSNR, dB", "Paid by epoch"]
    harness.print_table(header, caches)
    return rows
