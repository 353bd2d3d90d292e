"""The TensorFlow peer. It runs in an environment of its own, and imports nothing of raydata."""

import os
import time
from typing import Any


def tf_data(files: list[str], recipe: str, batch: int) -> dict[str, Any]:
    """`interleave` batches and parses each file on a thread of its own. `parallel reads`, the
    first recipe in TensorFlow's guide, hands single records from thread to thread."""
    start = time.perf_counter()
    import tensorflow as tf

    cores = os.cpu_count()
    auto = tf.data.AUTOTUNE
    items = tf.io.VarLenFeature if recipe.endswith("sparse") else tf.io.RaggedFeature
    features = {"user_id": tf.io.FixedLenFeature([], tf.int64), "items": items(tf.int64)}

    def parse(serialised: Any) -> Any:
        return tf.io.parse_example(serialised, features)

    def parse_file(file: Any) -> Any:
        return tf.data.TFRecordDataset(file, "GZIP", 1 << 20).batch(batch).map(parse)

    if recipe == "parallel reads":
        records = tf.data.TFRecordDataset(files, "GZIP", 1 << 22, auto)
        parsed = records.batch(batch).map(parse, auto, deterministic=False)
    else:
        parsed = tf.data.Dataset.from_tensor_slices(files).interleave(
            parse_file, cycle_length=cores, num_parallel_calls=cores, deterministic=False
        )
    sizes = ((len(batch["user_id"]), len(batch["items"].values)) for batch in parsed.prefetch(auto))
    head = next(sizes)
    started = time.perf_counter()
    rows, events = map(sum, zip(*sizes, strict=True))
    rate = rows / (time.perf_counter() - started)
    return {"rate": rate, "first": started - start, "counts": [rows + head[0], events + head[1]]}


def trials(files: list[str], candidates: list[list[Any]]) -> list[float]:
    results = [tf_data(files, *candidate) for candidate in candidates]
    assert all(result["counts"] == results[0]["counts"] for result in results)
    return [result["rate"] for result in results]
