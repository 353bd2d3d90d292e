"""What the commands print, and the registry of kinds behind them."""

import sys
import warnings

import h5py
import numpy as np
import pytest
from helpers import ingest
from kind_cases import KINDS, WINDOWS, documented_kind_installed

import raydata
from raydata import api, cli
from raydata.cli import profiling
from raydata.kinds import registry


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `raydata` in this process, and gives its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["raydata", *arguments])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, "".join(capsys.readouterr())

    return run


def fail_with(error, monkeypatch):
    def verify(store):
        raise error from KeyError("s3://key:hunter2@bucket/\x1b[2J")

    monkeypatch.setattr(api, "verify", verify)


def test_debug_adds_the_causes_of_an_error(command, monkeypatch):
    fail_with(raydata.StoreError("It is gone."), monkeypatch)
    assert command("verify", "x") == (2, "error: It is gone.\n")
    for arguments in (["--debug", "verify", "x"], ["verify", "x", "--debug"]):
        status, printed = command(*arguments)
        assert status == 2
        assert "KeyError" in printed
        assert printed.endswith("error: It is gone.\n")


@pytest.mark.parametrize("error", [raydata.RunError, ValueError])
def test_no_error_prints_a_secret_or_a_control_character(error, command, monkeypatch):
    fail_with(error("https://me:hunter2@host/\x1b]0;title\x07"), monkeypatch)
    status, printed = command("verify", "x", "--debug")
    assert status == 1
    assert "host" in printed
    assert "hunter2" not in printed
    assert printed.replace("\n", "").isprintable()


def test_names_with_control_characters_are_escaped_and_still_work(command, tmp_path):
    name = "a\x1b[2J\x9b.csv"
    (tmp_path / name).write_text("x,y\n1,0\n2,1\n")
    for arguments in (
        ["init", name],
        ["ingest", "raydata.yaml", "--num-actors", "0", "--out", "s\x1b"],
        ["verify", "s\x1b"],
    ):
        status, printed = command(*arguments)
        assert status == 0, printed
        assert printed.replace("\n", "").isprintable()


def test_a_key_cannot_steer_the_terminal_or_forge_a_line(command, tmp_path):
    key = "\x1b]0;title\x07\nforged"
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.zeros((4, 2))
        file[f"data/demo_0/obs/camera{key}"] = np.zeros((4, 16, 16, 3), np.uint8)
    (tmp_path / "a.yaml").write_text("kind: episodes\npath: a.hdf5\n")
    for arguments in (["preview", "a.yaml", "--num-actors=0"], ["info", "stores/a"]):
        status, printed = command(*arguments)
        assert status == 0, printed
        assert r"camera\x1b]0;title\x07\nforged" in printed
        assert "\nforged" not in printed
        assert printed.replace("\n", "").isprintable()


def test_warnings_and_problems_are_one_escaped_line_each(command, monkeypatch):
    def verify(store):
        warnings.warn("https://me:hunter2@host/\x1b[2J\nforged", stacklevel=1)
        return ["a\nforged is gone"]

    monkeypatch.setattr(api, "verify", verify)
    assert command("verify", "x")[1].splitlines() == [
        r"warning: https://...@host/\x1b[2J\nforged",
        "error: x fails its checks:",
        r"a\nforged is gone",
    ]


def test_profile_takes_a_kinds_own_advice_or_else_the_general_one(tmp_path):
    relations = ingest(KINDS["relations"].config(tmp_path), tmp_path / "relations")
    table = ingest(KINDS["table"].config(tmp_path), tmp_path / "table")
    assert "unused columns" in profiling.advice("decode", table)
    assert profiling.advice("decode", relations) == "Raise `global_batch_size`, or add ranks."
    assert profiling.advice("read", relations) == profiling.advice("read", table)


def test_every_command_takes_an_installed_kind(command, tmp_path):
    (tmp_path / "raw").mkdir()
    WINDOWS.config(tmp_path / "raw")
    with documented_kind_installed(tmp_path):
        assert "kind: windows" in command("init", "raw")[1]
        assert "warning" not in command("ingest", "raydata.yaml", "length=4", "--num-actors=0")[1]
        assert "36 bytes" in command("ingest", "raydata.yaml", "--num-actors=0")[1]
        assert command("verify", "stores/raydata")[0] == 0
        profiled = command("profile", "raydata.yaml", "--num-actors=0", "--seconds=0.1")
        assert "The bottleneck is" in profiled[1]
        assert registry.objective_type("windows").__name__ == "LastByte"
    with pytest.raises(raydata.StoreError, match="install the package"):
        raydata.open("stores/raydata")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("mine = nowhere:KIND", "nowhere:KIND cannot be loaded"),
        ("mine = byte_windows:cut", "is no raydata.ext.Kind"),
        ("table = byte_windows:KIND", "registered as the kind 'table'"),
    ],
)
def test_a_broken_entry_point_is_named_and_spares_the_built_in_kinds(entry, message, tmp_path):
    with documented_kind_installed(tmp_path) as info:
        (info / "entry_points.txt").write_text(f"[raydata.kinds]\n{entry}\n")
        with pytest.raises(raydata.ConfigError, match=message):
            ingest({"kind": "mine"}, tmp_path / "mine")
        assert ingest(KINDS["table"].config(tmp_path), tmp_path / "table").kind == "table"


@pytest.mark.parametrize("name", registry.KINDS)
def test_every_part_of_a_built_in_kind_loads(name):
    for reference in filter(None, vars(registry.find_kind(name)).values()):
        assert callable(registry.load_part(reference))
    assert registry.store_type(name).config_type.model_fields["kind"].default == name
