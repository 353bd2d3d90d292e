"""What the report shows of columns and filters."""

import numpy as np
import pyarrow as pa
import pytest
from curation_cases import store_of, write_videos

from raydata.core.store.report import Pictures
from raydata.records.curation.figures import histogram

pytestmark = pytest.mark.usefixtures("spare_decoder")


def test_the_report_has_histograms_and_the_clips_nearest_to_a_filter(tmp_path):
    scores = write_videos(tmp_path / "videos", range(14)).assign(note="<b>")
    data, _ = store_of(tmp_path, [], join=scores, filter="score > 5.5")
    figures = {figure.title: figure for figure in data.figures()}
    assert list(figures["score"].values.values()) == np.histogram(range(14), 12)[0].tolist()
    assert figures["width"].values == {"16": 7, "32": 7}
    for side, numbers in (("Kept", [6, 7, 8, 9]), ("Dropped", [5, 4, 3, 2])):
        pictures = figures[f"{side} by score > 5.5"]
        assert isinstance(pictures, Pictures)
        for (caption, jpeg), number in zip(pictures.items, numbers, strict=True):
            assert caption.startswith(f"{number:02}.mp4") and caption.endswith(f"score {number}")
            assert jpeg.startswith(b"\xff\xd8")
    page = (tmp_path / "store/report.html").read_text()
    assert "Dropped by score &gt; 5.5" in page and "<th>&lt;b&gt;</th>" in page


@pytest.mark.parametrize(
    "values",
    [
        1 + np.arange(50) * 1e-9,
        [*range(40), np.inf, np.nan, None],
        [f"class {number % 20}" for number in range(50)],
        [True, False, True],
    ],
)
def test_a_histogram_counts_each_finite_value_once(values):
    finite = [value for value in values if value == value and value not in (None, np.inf)]
    assert sum(histogram(pa.array(values)).values()) == len(finite)
