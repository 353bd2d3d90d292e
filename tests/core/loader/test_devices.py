"""Devices are settled by the process that uses them. No test here needs a GPU."""

import pickle
import subprocess
import sys
import threading

import pytest
import torch

import raydata
from raydata.core.loader import tensors

NUMBERS = raydata.from_dataset(range(8))


def first(loader):
    return next(iter(loader))


class Gpus(threading.local):
    """Stands in for CUDA: each thread has a current GPU, and a batch becomes where it went."""

    current = 0

    def install(self, monkeypatch):
        empty = torch.empty

        def empty_on_gpu(*size, device=None, **options):
            if device != "cuda":
                return empty(*size, device=device, **options)
            return type("Empty", (), {"device": torch.device("cuda", self.current)})

        monkeypatch.setattr(torch, "empty", empty_on_gpu)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: self.current)
        monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: setattr(self, "current", gpu))
        monkeypatch.setattr(tensors, "pin", lambda batch: f"pinned for {self.current}")
        monkeypatch.setattr(tensors, "to_device", lambda batch, device: str(device))


def test_cuda_is_the_gpu_that_is_current_when_iteration_starts(monkeypatch):
    Gpus().install(monkeypatch)
    loader = raydata.Loader(NUMBERS, 2, num_actors=0, device="cuda")
    assert first(loader) == "cuda:0"
    torch.cuda.set_device(3)
    assert first(loader) == "cuda:3"


@pytest.mark.parametrize("collate_fn", [None, list])
def test_a_loader_from_a_head_without_a_gpu_pins_for_its_workers_gpu(collate_fn, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_head = raydata.Loader(NUMBERS, 2, num_actors=0, pin_memory=True, collate_fn=collate_fn)
    Gpus().install(monkeypatch)
    loader = pickle.loads(pickle.dumps(on_head))
    assert first(loader) == "pinned for 0"
    torch.cuda.set_device(3)
    assert first(loader) == "pinned for 3"


def test_a_device_that_is_missing_is_refused_only_where_iteration_starts():
    loader = raydata.Loader(NUMBERS, 2, num_actors=0, device="cuda:99")
    with pytest.raises(raydata.ConfigError, match="device='cuda:99' cannot be used"):
        first(loader)


GPU_TASKS = """
import os, psutil, ray
from helpers import wait_for
from raydata.core.cluster.pool import run_on_worker

ray.init("local", num_cpus=1, num_gpus=1, include_dashboard=False, log_to_driver=False)
assert run_on_worker(os.getpid, 1, 0) == run_on_worker(os.getpid, 1, 0)
worker = run_on_worker(os.getpid, 1, 1)
wait_for(lambda: not psutil.pid_exists(worker))
assert run_on_worker(os.getpid, 1, 0) == run_on_worker(os.getpid, 1, 0)
"""


@pytest.mark.slow
def test_a_worker_ends_after_a_task_on_a_gpu_and_stays_after_any_other():
    subprocess.run([sys.executable, "-c", GPU_TASKS], check=True)
