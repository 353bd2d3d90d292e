"""The ranges in pyproject.toml. `make test-lowest` runs the tests at their lower ends."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]

#: Versions that are known to fail, and how.
FAILING = {
    "kaminpar==3.6.0": "lacks a preset that raydata partitions with",
    "mlflow-skinny==3.8.0": "imports a pool that SQLAlchemy 2.1 lacks",
    "mlflow-skinny==3.10.0": "cannot start its model server with Starlette 1",
    "pyarrow==25.0.0": "composes no accents in NFC",
    "pymetis==2025.2": "has no zero_copy_dtype",
    "requests==2.32.5": "warns of chardet 7 whenever it is imported",
    "scipy==1.13.0": "has no `spmatrix` in mmread",
    "transformers==5.24.1": "has no hook for a Trainer to resume a loader",
    "typer==0.16.0": "crashes on a missing argument with click 8.5",
}


def ranges():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = list(project["dependencies"])
    for extra, members in project["optional-dependencies"].items():
        if extra not in ("dev", "bench"):
            lines += members
    return {canonicalize_name(line.name): line.specifier for line in map(Requirement, lines)}


@pytest.mark.parametrize("pin", FAILING)
def test_no_range_admits_a_version_that_is_known_to_fail(pin):
    name, version = pin.split("==")
    assert version not in ranges()[name], f"{pin} {FAILING[pin]}"


def test_every_range_has_a_lower_bound_and_admits_the_tested_version():
    pins = (line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines())
    tested = {canonicalize_name(name): version for name, version in pins}
    for name, versions in ranges().items():
        assert "0.0.1" not in versions, name
        assert tested[name] in versions, name
