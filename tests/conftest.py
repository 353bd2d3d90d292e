"""Keeps every test on loopback, and provides Ray and the public test files."""

import importlib.metadata
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

TESTS = Path(__file__).parent

# Ray's dashboard process asks cloud metadata services who hosts it, even with usage stats off,
# unless this file is in its home folder. Set before anything imports Ray.
HOME = Path(tempfile.mkdtemp(prefix="rd"))
(HOME / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "AWS_PROFILE"):
    os.environ.pop(name, None)
os.environ.update(
    HOME=str(HOME),
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # makes Ray take loopback as the node's address
    RAY_worker_niceness="0",  # or the tests that run beside them would starve Ray's workers
    RAYDATA_WAIT_FOR_RAY="1",  # or work as small as a test's would never reach Ray
    OMP_NUM_THREADS="1",  # tests run side by side, and OpenMP's threads spin while they wait
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    RAYDATA_CACHE_DIR=str(HOME / "cache"),
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    PYTHONPATH=os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
)

# A background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_report_header():
    return f"ray {importlib.metadata.version('ray')}"


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time, and all processes must name the tests alike."""
    return argname if isinstance(val, bytes) else None


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def ctrl_c_restored():
    """`TorchTrainer.fit` leaves its handler behind, which would swallow a later test's Ctrl-C."""
    yield
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def cluster():
    import ray

    if not ray.is_initialized():
        ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def public():
    if not (folder := os.environ.get("RAYDATA_TEST_DATA")):
        pytest.skip("RAYDATA_TEST_DATA does not name the folder of public test files")
    return Path(folder).resolve()


@pytest.fixture
def spare_decoder():
    """As in an actor, loaders share one decoder's process, so that the later ones start sooner."""
    from raydata.core.cluster.isolation import sharing_child

    with sharing_child():
        yield


@pytest.fixture
def no_report_page(monkeypatch):
    """For tests of hundreds of ingests. Each page's contact sheet would start a decoder."""
    monkeypatch.setattr("raydata.report.publish", lambda *_: None)
