"""`report.json` as one self-contained page."""

import base64
import functools
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raydata.core.io import storage
from raydata.core.store.base import AnyStore
from raydata.core.store.report import Bars, Figure

if TYPE_CHECKING:
    import jinja2

PAGE = "report.html"
_LISTED_PER_REASON = 200
_CHART_WIDTH = 400
_CHART_HEIGHT = 170
_DIGIT_WIDTH = 7
_CURVES = 30
_HEAT_CELLS = 32


class _CurveLine(NamedTuple):
    name: str
    winner: bool
    #: As an SVG polyline has them.
    points: str


class _CurveChart(NamedTuple):
    title: str
    lines: list[_CurveLine]
    low: float
    high: float
    epochs: int

    @property
    def margin(self) -> int:
        """The room that the labels need on the left of the axis."""
        return 10 + _DIGIT_WIDTH * max(len(_number(self.low)), len(_number(self.high)))


class _HeatCells(NamedTuple):
    #: The first row and column of each block.
    starts: list[int]
    #: Each cell's count and shade.
    rows: list[list[tuple[int, float]]]


def publish(uri: str, report: dict[str, Any], store: AnyStore | None) -> None:
    page = render(report, list(store.figures()) if store else [])
    storage.write_bytes(storage.join(uri, PAGE), page.encode(errors="backslashreplace"))


def render(report: dict[str, Any], figures: list[Figure]) -> str:
    by_reason = defaultdict(list)
    for item in report["rejected"]:
        by_reason[item["reason"].partition(":")[0]].append(item)
    stages = {name: seconds for name, seconds in report["seconds"].items() if name != "total"}
    return _template().render(
        report=report,
        rejected=sorted(by_reason.items(), key=lambda group: -len(group[1])),
        listed=_LISTED_PER_REASON,
        figures=[(type(figure).__name__, figure) for figure in figures],
        stages=Bars("Time", stages, "Seconds in each stage."),
        curves=_learning_curves(report),
        heat=_heat_cells,
    )


def _number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    if value is None:
        return "NaN"
    return f"{value:,}" if type(value) is int else str(value)


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2

    # Escaping is what keeps file names, labels and errors as text.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _number,
        "base64": lambda data: base64.b64encode(data).decode(),
    }
    return environment.get_template("page.html")


def _learning_curves(report: dict[str, Any]) -> list[_CurveChart]:
    """A chart of the metric on `val` and one of the training loss, for trials with epochs."""
    trials = [trial for trial in report.get("trials", ()) if len(trial["history"]) > 1][:_CURVES]
    if not trials:
        return []
    metric = report["metric"]
    winner = (report["best"] or {}).get("trial")
    readers = {
        f"Validation {metric}": lambda epoch: epoch["val"][metric],
        "Training loss": lambda epoch: epoch["train_loss"],
    }
    epochs = max(len(trial["history"]) for trial in trials)
    charts = []
    for title, read in readers.items():
        series = [np.array([read(epoch) for epoch in trial["history"]], float) for trial in trials]
        # No further from the leader's curve than its own span, or one that diverged flattens all.
        least = np.nanmin(series[0])
        most = np.nanmax(series[0])
        reach = most - least or abs(most)
        low = max(min(map(np.nanmin, series)), least - reach)
        high = min(max(map(np.nanmax, series)), most + reach)
        lines = [
            _CurveLine(
                name=f"{trial['family']} {trial['id']}",
                winner=trial["id"] == winner,
                points=_points(values, low, high, epochs),
            )
            for trial, values in zip(trials, series, strict=True)
        ]
        lines.sort(key=lambda line: line.winner)  # drawn last, so on top
        charts.append(
            _CurveChart(title=title, lines=lines, low=float(low), high=float(high), epochs=epochs)
        )
    return charts


def _points(values: np.ndarray, low: float, high: float, epochs: int) -> str:
    across = np.linspace(0, _CHART_WIDTH, epochs)
    down = _CHART_HEIGHT * (high - values.clip(low, high)) / (high - low or 1)
    return " ".join(
        f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=False) if np.isfinite(y)
    )


def _heat_cells(cells: list[list[int]]) -> _HeatCells:
    """Counts with their shades on a log scale. A large matrix is summed into blocks."""
    counts = np.array(cells)
    step = -(-len(cells) // _HEAT_CELLS)
    starts = np.arange(0, len(cells), step)
    counts = np.add.reduceat(np.add.reduceat(counts, starts, axis=0), starts, axis=1)
    shades = np.log1p(counts) / max(np.log1p(counts.max()), 1)
    rows = [
        list(zip(*row, strict=True))
        for row in zip(counts.tolist(), (shades**2).round(2).tolist(), strict=True)
    ]
    return _HeatCells(starts=starts.tolist(), rows=rows)
