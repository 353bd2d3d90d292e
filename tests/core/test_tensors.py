import gc
import weakref

import numpy as np
import torch

from raydata.core.loader import tensors


def test_a_dropped_batch_is_freed_without_the_garbage_collector():
    pixels = np.zeros(8)
    gc.disable()
    try:
        batch = tensors.to_torch({"obs": {"left": pixels, "right": pixels}})
        assert torch.is_tensor(batch["obs"]["left"])
        watched = [weakref.ref(pixels), weakref.ref(batch["obs"]["left"])]
        del pixels, batch
        assert [one() for one in watched] == [None, None]
    finally:
        gc.enable()
