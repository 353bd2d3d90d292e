"""`raydata ingest` as a job's entry point, which runs this checkout's copy of raydata."""

import sys

from raydata.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "ingest")
    main()
