"""A Ray that has one GPU, which torch cannot use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from sweep_cases import write_rows

TESTS = Path(__file__).parents[1]
PROGRAM = """
import json, pathlib, sys
import ray, raydata
from raydata.core.config.base import read_config
from raydata.sweeps import resources
from sweep_cases import family, sweep

ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False, log_to_driver=False)
data, space, found = json.loads(sys.argv[2]), {"mlp": family("raydata.models", "MLP")}, {}

def chosen(config):
    budget, sentence = resources.choose_resources(config, any_torch=True)
    return budget.use_gpu, sentence

paths = pathlib.Path(sys.argv[1]).glob("*.yaml")
configs = [read_config(path).build(raydata.SweepConfig) for path in paths]
found["ready"] = [chosen(config) for config in configs if config.num_workers == 2]
sweep(data, "out", space, epochs=1)  # the next sweep keeps this trial, and starts no workers
found["report"] = sweep(data, "out", space, epochs=1, num_workers=1)
try:
    sweep(data, "forced", space, use_gpu=True, num_workers=1)
except raydata.ConfigError as error:
    found["forced"] = str(error)
resources._gpu_problem = lambda: None
found["usable"] = chosen(raydata.SweepConfig(name="m", data=data, model_search_space=space))
pathlib.Path("found.json").write_text(json.dumps(found))
"""


@pytest.mark.slow
def test_gpus_are_used_only_if_a_trial_fits_them_and_torch_can(tmp_path):
    rows = write_rows(tmp_path / "rows.csv")
    command = [sys.executable, "-c", PROGRAM, TESTS.parent / "tune", json.dumps(rows)]
    # No machine has a device of this number, so the test holds on one with GPUs too.
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "99"}
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    seen = json.loads((tmp_path / "found.json").read_text())
    too_few = "Training on CPUs: a trial's 2 workers do not fit on the cluster's 1 GPUs"
    assert seen["ready"] == [[False, too_few]] * 7
    assert seen["report"]["promoted"]
    assert not seen["report"]["budget"]["use_gpu"]
    assert "on CPUs: torch cannot use the cluster's GPUs (" in seen["report"]["device"]
    assert "`use_gpu` is set, and torch cannot use" in seen["forced"]
    assert seen["usable"] == [True, "Training on GPUs, one for each worker"]
