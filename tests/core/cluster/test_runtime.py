"""Whether Ray is this program's own decides if raydata waits for an autoscaler."""

import os
import subprocess
import sys

import pytest
import ray

from raydata.core.cluster import runtime

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

JOIN = "from raydata.core.cluster import runtime; runtime.ensure_ray(); print(runtime.is_own_ray())"


def test_ray_is_a_programs_own_only_if_that_program_started_it():
    assert runtime.is_own_ray()
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    joined = subprocess.check_output([sys.executable, "-c", JOIN], env=environment, text=True)
    assert joined.split() == ["False"]
