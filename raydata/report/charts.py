"""The geometry of the page's charts."""

from typing import Any

import numpy as np

WIDTH = 400
HEIGHT = 170
_CURVES = 30
_HEAT_CELLS = 32


def learning_curves(report: dict[str, Any]) -> list[dict[str, Any]]:
    """A chart of the metric on `val` and one of the training loss, for trials with epochs."""
    trials = [t for t in report.get("trials", ()) if len(t["history"]) > 1][:_CURVES]
    if not trials:
        return []
    metric = report["metric"]
    winner = (report["best"] or {}).get("trial")
    readers = {
        f"Validation {metric}": lambda e: e["val"][metric],
        "Training loss": lambda e: e["train_loss"],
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
            {
                "name": f"{trial['family']} {trial['id']}",
                "winner": trial["id"] == winner,
                "points": _points(values, low, high, epochs),
            }
            for trial, values in zip(trials, series, strict=True)
        ]
        lines.sort(key=lambda line: line["winner"])  # drawn last, so on top
        charts.append(
            {
                "title": title,
                "lines": lines,
                "low": float(low),
                "high": float(high),
                "epochs": epochs,
            }
        )
    return charts


def _points(values: np.ndarray, low: float, high: float, epochs: int) -> str:
    across = np.linspace(0, WIDTH, epochs)
    down = HEIGHT * (high - values.clip(low, high)) / (high - low or 1)
    return " ".join(
        f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=False) if np.isfinite(y)
    )


def heat_cells(cells: list[list[int]]) -> dict[str, Any]:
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
    return {"starts": starts.tolist(), "rows": rows}
