"""`python -m benchmarks [NAME ...]` runs those benchmarks, or all of them, one after another."""

import importlib
import sys

NAMES = ("video", "sequences", "graphs", "relations", "sweeps", "growth")

for name in sys.argv[1:] or NAMES:
    print(f"## {name}\n", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()
