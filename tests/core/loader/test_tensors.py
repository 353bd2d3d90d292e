import dataclasses
import gc
import weakref
from collections import OrderedDict, UserDict, defaultdict
from types import MappingProxyType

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
        assert [reference() for reference in watched] == [None, None]
    finally:
        gc.enable()


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    value: object
    twice: object = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "twice", self.value * 2)


class Movable:
    place = "cpu"

    def to(self, device):
        self.place = str(device)

    def pin_memory(self):
        return "pinned"


def test_a_batch_moves_through_any_mapping_dataclass_or_object_with_to():
    ones = torch.ones(1)
    mappings = [OrderedDict(x=ones), UserDict(x=ones), MappingProxyType({"x": ones})]
    mappings.append(defaultdict(list, x=ones))
    moved = tensors.to_device((mappings, Slotted(ones), Movable(), "text"), torch.device("meta"))
    assert [type(mapping) for mapping in moved[0]] == [type(mapping) for mapping in mappings]
    assert all(mapping["x"].is_meta for mapping in moved[0])
    assert not any(mapping["x"].is_meta for mapping in mappings)
    assert (moved[1].value.is_meta, moved[1].twice.is_meta) == (True, True)
    assert (moved[2].place, moved[3]) == ("meta", "text")
    assert tensors.pin(UserDict(x=[Movable()])) == {"x": ["pinned"]}


def test_only_a_copy_to_cuda_is_left_to_finish_by_itself():
    class Copy:
        def to(self, device, non_blocking=False):
            return non_blocking

    devices = [torch.device(name) for name in ("cpu", "mps", "cuda:1")]
    assert [tensors.to_device(Copy(), device) for device in devices] == [False, False, True]
    assert tensors.to_device(Movable(), devices[2]).place == "cuda:1"
