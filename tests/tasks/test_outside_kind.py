"""A kind from another package is swept, compared, run and served as the built-in ones are."""

import numpy as np
import pytest
from sweep_cases import family, served, sweep

import raydata

pytestmark = pytest.mark.slow


def install(name, folder, monkeypatch):
    info = folder / "points-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: points\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[raydata.kinds]\npoints = outside_kind:{name}")
    monkeypatch.syspath_prepend(folder)


def write_points(path, count):
    """More points begin with those of fewer."""
    places = np.random.default_rng(0).normal(size=(count, 2))
    np.savetxt(path, np.column_stack([places, places[:, 0] > 0]))
    return {"kind": "points", "path": str(path)}


def test_a_supervised_kind_needs_only_its_classes_targets_and_predictions(tmp_path, monkeypatch):
    install("SIDES", tmp_path, monkeypatch)
    out = tmp_path / "out"
    space = {"line": family("outside_kind", "Line", outputs=[2], lr=[0.1])}
    report = sweep(write_points(tmp_path / "a.txt", 400), out, space, epochs=5, threshold="f1")
    assert report["promoted"]
    assert report["metrics"]["test"]["accuracy"] > 0.9

    (tmp_path / "new.txt").write_text("-2 0 0\n2 0 0\n")
    predicted = raydata.load_model("m@staging", out).predict(tmp_path / "new.txt")
    assert predicted["prediction"].to_pylist() == ["left", "right"]
    answer = served(out).predict({"file": (tmp_path / "new.txt").read_bytes()})
    assert answer["probability_right"].tolist() == predicted["probability_right"].to_pylist()

    # With `sample_keys`, it is compared on the points that the first model did not train on.
    later = sweep(write_points(tmp_path / "a.txt", 600), out, space, epochs=5, test_size=0.4)
    assert later["decision"]["left_out"] > 0


def test_an_objective_may_bring_a_task_of_its_own(tmp_path, monkeypatch):
    install("HEIGHTS", tmp_path, monkeypatch)
    space = {"line": family("outside_kind", "Line", outputs=[1], lr=[1e-6, 0.03])}
    report = sweep(write_points(tmp_path / "a.txt", 400), tmp_path / "out", space, epochs=15)
    assert report["metrics"]["test"]["largest_error"] < 0.5

    (tmp_path / "new.txt").write_text("0 1 0\nnan 1 0\n")
    with pytest.warns(UserWarning, match="a point lacks a number"):
        predicted = raydata.load_model("m@staging", tmp_path / "out").predict(tmp_path / "new.txt")
    assert predicted["prediction"].to_pylist() == [pytest.approx(1, abs=0.3)]
