"""A video's scores are the mean of its clips', which may lie in many batches and on any rank."""

from typing import Any

import numpy as np

from raydata.core.loader.tensors import to_numpy
from raydata.core.order.hashing import checksum, mix
from raydata.tasks.base import Outcomes

PREFIX = "video_"


def _summed(keys: np.ndarray, sums: np.ndarray, clips: np.ndarray, labels: np.ndarray) -> Outcomes:
    videos, first, places = np.unique(keys, return_index=True, return_inverse=True)
    totals = np.zeros((len(videos), *sums.shape[1:]))
    np.add.at(totals, places, sums)
    counts = np.bincount(places, clips)
    return {"videos": videos, "sums": totals, "clips": counts, "labels": labels[first]}


def sums(store_id: str, batch: Any, output: Any) -> Outcomes:
    """A row for each video of a batch. `store_id` keeps apart those of a mix's sources."""
    numbers = to_numpy(batch["video_index"])
    keys = mix(int(checksum(store_id.encode())[:15], 16), numbers)
    return _summed(keys, to_numpy(output), np.ones(len(keys)), to_numpy(batch["label"]))


def means(outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray] | None:
    """Each video's scores and its label."""
    if "videos" not in outcomes:
        return None
    whole = _summed(*(outcomes[key] for key in ("videos", "sums", "clips", "labels")))
    return (whole["sums"].T / whole["clips"]).T, whole["labels"]
