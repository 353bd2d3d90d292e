"""The time that the processor takes for one live observation with a 480p camera."""

import time
from typing import Any

import numpy as np

import raydata
from benchmarks import harness
from benchmarks.harness import Result, Rows, Session

CAMERA = "observation.images.cam_high"
CALLS = 1000
#: Options of the G1 sample, beside `CHAIN`.
SETUPS: dict[str, dict[str, Any]] = {
    "224x224, cropped": {"size": [224, 224]},
    "224x224, letterboxed": {"size": [224, 224], "fit": "letterbox"},
    "480x640, as recorded": {},
}
CHAIN = {
    "rename": {"observation.state": "state", CAMERA: "camera"},
    "offsets": {"action": list(range(50))},
    "relative": {"action": {"to": "state"}},
    "normalize": "quantile",
    "pad_to": {"state": 32, "action": 32},
}


def prepare() -> None:
    path = harness.public_data() / "robot/lerobot_g1"
    config = {"kind": "episodes", "path": path, "episodes": [1, 2], **CHAIN}
    data = harness.prepare_store(config, "processor")
    for number, options in enumerate(SETUPS.values()):
        data.with_options(**options).processor().save(harness.store_path(f"processor{number}.json"))


def latency(number: int) -> Result:
    """Of preparing an observation and restoring a chunk of actions, as a control loop does."""
    processor = raydata.load_processor(harness.store_path(f"processor{number}.json"))
    rng = np.random.default_rng(0)
    # More frames than the CPU's caches hold, as each one from a camera is new.
    frames = rng.integers(0, 256, (64, 480, 640, 3), np.uint8)
    output = rng.normal(size=(50, 32)).astype(np.float32)
    seconds = []
    for call in range(CALLS + 1):
        observation = {CAMERA: frames[call % len(frames)], "observation.state": rng.normal(size=26)}
        start = time.perf_counter()
        processor(observation)
        processor.actions(output, observation)
        seconds.append(time.perf_counter() - start)
    median, slow = 1000 * np.quantile(seconds[1:], [0.5, 0.99])
    return {"median": median, "slow": slow, "first": 1000 * seconds[0]}


def run(session: Session) -> Rows:
    rows = []
    for number, setup in enumerate(SETUPS):
        for name, runs in session.alternate(session.ours(latency, number), {}).items():
            times = [harness.spread(runs, key, 2) for key in ("median", "slow", "first")]
            rows.append([setup, name, *times])
    header = ["The camera becomes", "Tool", "Median, ms", "99th percentile, ms", "First call, ms"]
    harness.print_table(header, rows)
    return []
