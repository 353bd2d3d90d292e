import importlib.util

import numba
import pytest

SOURCE = """
from raydata.core.jit import kernel

@kernel(inline="always")
def double(x):
    return 2 * x

@kernel
def odd(x):
    return double(x) + 1
"""


@pytest.mark.slow
@pytest.mark.parametrize("writable", [True, False])
def test_a_kernel_is_cached_where_it_can_be_and_runs_anyway(tmp_path, monkeypatch, writable):
    (tmp_path / "kernels.py").write_text(SOURCE)
    # A file in the place of each folder stops root too, which permissions would not.
    (tmp_path / "home").touch()
    if not writable:
        (tmp_path / "__pycache__").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    spec = importlib.util.spec_from_file_location("kernels", tmp_path / "kernels.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.odd(20) == 41
    assert bool(list(tmp_path.rglob("*.nbi"))) == writable
