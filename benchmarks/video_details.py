"""Video beside the headline: evaluation clips, a long run, and decord's usual recipe."""

import statistics
import time

import raydata
from benchmarks import harness, video, video_corpora, video_peers
from benchmarks.harness import CORES, Result, Rows, Session, fresh
from benchmarks.video_corpora import BATCH

prepare = video.prepare


def several_clips(name: str) -> Result:
    """Clips a second in one process, for 8 evaluation clips of each video: together, and alone."""
    data = video.open_store(name).with_options(clips_per_video=8)
    rates = {}
    for label, size in (("together", 8), ("alone", 1)):
        with raydata.Loader(data, size, shuffle=False, num_actors=0) as loader:
            counts = (len(batch["video"]) for batch in loader)
            rates[label] = harness.steady_rate(counts, 1, 2, 32 // size)["rate"]
    return rates


def long_run(clips: int) -> Result:
    """Waits at and between the starts of epochs, and memory along the way."""
    data = video.open_store("256p")
    harness.start_ray()
    waits: dict[bool, list[float]] = {True: [], False: []}
    memory = {}
    with raydata.Loader(data, BATCH) as loader:
        last = time.perf_counter()
        while loader.stats["samples"] < clips:
            for step, _ in enumerate(loader):
                waits[step == 0].append(time.perf_counter() - last)
                if (done := int(loader.stats["samples"])) % 1000 == 0:
                    memory[done] = round(harness.memory_now())
                last = time.perf_counter()
    at_start = statistics.mean(waits[True][1:])
    within = statistics.mean(waits[False])
    return {"epoch_start_wait": at_start, "other_wait": within, "memory_mb": memory}


def run(session: Session) -> Rows:
    print({name: fresh(several_clips, name) for name in ("256p", "720p")})
    print(fresh(long_run, 5000))
    if session.peers and all(
        video_corpora.clips_path(name).exists() for name in video_corpora.CORPORA
    ):
        usual = {name: ["v1 resize", CORES + 1, 1] for name in video_corpora.CORPORA}
        print("decord, then torchvision's v1 resize:", fresh(video_peers.peer, "decord", usual))
    return []
