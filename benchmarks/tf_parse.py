"""The TensorFlow peer. It runs in an environment of its own, and imports nothing of raydata."""

import glob
import time
from typing import Any


def tf_data(pattern: str, batch: int) -> dict[str, Any]:
    start = time.perf_counter()
    import tensorflow as tf

    features = {
        "user_id": tf.io.FixedLenFeature([], tf.int64),
        "items": tf.io.RaggedFeature(tf.int64),
    }
    auto = tf.data.AUTOTUNE
    records = tf.data.TFRecordDataset(sorted(glob.glob(pattern)), "GZIP", 1 << 22, auto)
    parsed = records.batch(batch).map(
        lambda serialised: tf.io.parse_example(serialised, features), auto, deterministic=False
    )
    batches = iter(parsed.prefetch(auto))
    head = next(batches)
    started, rows, events = time.perf_counter(), 0, 0
    for found in batches:
        rows, events = rows + len(found["user_id"]), events + len(found["items"].values)
    rate = rows / (time.perf_counter() - started)
    return {"rate": rate, "first": started - start, "events": events + len(head["items"].values)}
