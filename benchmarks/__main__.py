"""`python -m benchmarks [NAME ...]` runs those benchmarks, or all of them, one after another.

Each prints its own details, and returns its rows of the one table that compares raydata with peers.
"""

import importlib
import sys

from benchmarks.harness import print_table

NAMES = ("video", "sequences", "graphs", "relations", "sweeps", "growth")

rows = []
for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"There is no benchmark {name!r}; choose from {', '.join(NAMES)}.")
    print(f"## {name}\n", flush=True)
    rows += importlib.import_module(f"benchmarks.{name}").main() or []
if rows:
    print("## Against peers\n")
    print_table(["Workload", "Tool", "Rate", "raydata is", "Start-up, s"], rows)
