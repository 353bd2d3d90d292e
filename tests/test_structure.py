"""Rules about the package's source that `.importlinter` cannot state."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import raydata
from raydata.kinds.registry import KINDS

PACKAGE = Path(raydata.__file__).parent


def violations(rule, *folders):
    paths = [path for folder in folders for path in (PACKAGE / folder).rglob("*.py")]
    assert paths
    return [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in paths
        for node in rule(ast.parse(path.read_text()))
    ]


def kinds_named(tree):
    return [
        node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node.value in KINDS
    ]


def private_ray(node):
    """Uses of Ray's private names, unless a `try` or a `suppress` goes on without them."""
    guards = [handler.type for handler in getattr(node, "handlers", ()) if handler.type]
    if isinstance(node, ast.With):
        guards = node.items
    if any(re.search("ImportError|AttributeError", ast.unparse(guard)) for guard in guards):
        return []
    names = []
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        names = [f"{node.module}.{alias.name}" for alias in node.names]
    elif isinstance(node, ast.Attribute):
        names = [ast.unparse(node)]
    for top, *parts in (name.split(".") for name in names):
        if top == "ray" and any(part.startswith("_") and part[-2:] != "__" for part in parts):
            return [node]
    return [name for child in ast.iter_child_nodes(node) for name in private_ray(child)]


def test_shared_code_names_no_kind():
    assert kinds_named(ast.parse("if data.kind == 'table': pass"))
    assert violations(kinds_named, "core", "sweeps", "records", "tasks", "report") == []
    # The demo makes data of each kind, as a user would.
    assert [place for place in violations(kinds_named, "cli") if "cli/demo/" not in place] == []


def test_nothing_private_to_ray_is_needed():
    assert private_ray(ast.parse("from ray.data._internal import plan"))
    assert private_ray(ast.parse("ray._private.worker.global_worker"))
    assert violations(private_ray, ".") == []


@pytest.mark.slow
def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "raydata", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "ingest" in done.stdout and "typer" in imported
    assert not imported & {"numpy", "pyarrow", "pydantic", "ray", "torch"}


def test_every_public_name_loads():
    for name in raydata.__all__:
        assert getattr(raydata, name).__name__ == name
