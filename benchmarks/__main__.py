"""Runs benchmarks one after another, and prints the table that compares raydata with its peers."""

import argparse
import importlib
import time
from pathlib import Path

from benchmarks import harness

#: Each workload's module, which has `prepare` and `run`, and their arguments.
WORKLOADS = {
    "startup": ("startup",),
    "video": ("video",),
    "episodes": ("episodes",),
    "episodes-chain": ("episodes", "chain"),
    "processor": ("processor",),
    "buckets": ("buckets",),
    "stills": ("stills",),
    "sound": ("sound",),
    "where": ("filtering",),
    "derive": ("deriving",),
    "latents": ("latents",),
    "sequence-ingest": ("sequence_ingest",),
    "sequence-batches": ("sequence_batches",),
    "events": ("events",),
    "clicks": ("clicks",),
    "recommenders": ("recommenders",),
    "relations": ("relations",),
    "graph-tenth": ("graphs", "tenth"),
    "graph-full": ("graphs", "full"),
    "sampling-tenth": ("sampling", "tenth"),
    "sampling-full": ("sampling", "full"),
    "sampling-typed": ("sampling", "typed"),
    "sampling-temporal": ("sampling", "temporal"),
    "locality": ("locality",),
    "video-details": ("video_details",),
    "sweeps": ("sweeps",),
    "trial-overhead": ("trial_overhead",),
    "increments": ("increments",),
    "growth": ("growth", "all"),
    "seek": ("growth", "seek"),
    "table-growth": ("table_growth",),
}
#: Parts of a workload, to run alone. Those of 256p and 720p have the clip caches too.
PARTS = {
    "video-kinetics": ("video", "Kinetics"),
    "video-bunny": ("video", "Bunny"),
    "video-256p": ("video", "256p"),
    "video-720p": ("video", "720p"),
    "video-crops": ("video", "Kinetics, random crops", "Bunny, random crops"),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = f"of {', '.join(WORKLOADS)}; by default all. Or a part: {', '.join(PARTS)}"
    add("names", nargs="*", metavar="NAME", help=names)
    add("--repeats", type=int, default=3, help="runs of each contender")
    add("--prepare", action="store_true", help="make and check the inputs, and time nothing")
    add("--search", action="store_true", help="find the peers' best settings again, and stop")
    add("--baseline", type=Path, metavar="TREE", help="also time the raydata of this source tree")
    add("--no-peers", action="store_true", help="time only raydata")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in WORKLOADS | PARTS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    rows = []
    trees = {"raydata": harness.ROOT}
    if arguments.baseline:
        trees["raydata, baseline"] = arguments.baseline.resolve()
    session = harness.Session(arguments.repeats, trees, not arguments.no_peers, arguments.search)
    for name in arguments.names or WORKLOADS:
        module_name, *workload_arguments = (WORKLOADS | PARTS)[name]
        module = importlib.import_module(f"benchmarks.{module_name}")
        start = time.monotonic()
        print(f"## {name}\n", flush=True)
        for tree in trees.values():
            marker = harness.stores_of(tree) / f"{name}.prepared"
            if hasattr(module, "prepare") and (arguments.prepare or not marker.exists()):
                harness.fresh(module.prepare, *workload_arguments, tree=tree)
                marker.touch()
        if arguments.search and hasattr(module, "search"):
            module.search(session, *workload_arguments)
        elif not (arguments.prepare or arguments.search):
            workload_rows = module.run(session, *workload_arguments)
            rows += workload_rows
            harness.print_table(harness.HEADER, workload_rows)
        print(f"{name} took {time.monotonic() - start:.0f} s\n", flush=True)
    if rows:
        print("## Against peers\n")
        harness.print_table(harness.HEADER, rows)


main()
