"""What the preview and the report draw stays legible, whatever its text."""

import re

import numpy as np
import pytest

from raydata import report
from raydata.cli import drawing


@pytest.fixture(params=["installed fonts", "no fontconfig"])
def caption_of(request, tmp_path, monkeypatch):
    if request.param == "no fontconfig":
        monkeypatch.setenv("PATH", "")
    drawing._font_for.cache_clear()

    def draw(label):
        batch = {"video": np.zeros((1, 1, 8, 8, 3), np.uint8), "label": np.arange(1)}
        drawing.draw(batch, [label], str(tmp_path / "preview.png"), "PNG")
        return (tmp_path / "preview.png").read_bytes()

    yield draw
    drawing._font_for.cache_clear()


def test_labels_in_any_script_look_different_in_a_preview(caption_of):
    labels = ["ł", "ę", "猫", "犬", "고", "개", "ж", "ф", "🐈", "🐕"]
    assert len(set(map(caption_of, labels))) == len(labels)


@pytest.mark.parametrize("loss", [0.5, -1.2345e-7, 9.87e11, 3e30])
def test_a_curve_has_room_for_the_labels_of_its_axis(loss):
    history = [{"val": {"mae": value}, "train_loss": value} for value in (loss, loss / 2)]
    trial = {"id": "a", "family": "mlp", "history": history, "params": {}, "seconds": {}}
    fields = {"kind": "sweep", "name": "a", "metric": "mae", "best": None, "rejected": []}
    page = report.render(fields | {"trials": [trial | {"score": 1}], "seconds": {"total": 1}}, [])
    margin = int(re.search(r'viewBox="-(\d+)', page)[1])
    labels = re.findall(r'<text x="-6"[^>]*>([^<]+)', page)
    assert float(labels[0].replace(",", "")) in (
        pytest.approx(loss, 1e-3),
        pytest.approx(loss / 2, 1e-3),
    )
    assert margin >= 6 + 7 * max(map(len, labels))  # a digit of 11 px is at most 7 wide
