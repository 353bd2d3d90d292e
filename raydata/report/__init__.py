"""`report.json` as one self-contained page."""

import base64
import functools
from collections import defaultdict
from typing import Any

from raydata.core.io import storage
from raydata.core.store.base import Store
from raydata.core.store.report import Bars, Figure
from raydata.report import charts

PAGE = "report.html"
_LISTED_PER_REASON = 200


def publish(uri: str, report: dict[str, Any], store: Store[Any] | None) -> None:
    page = render(report, list(store.figures()) if store else [])
    storage.write_bytes(storage.join(uri, PAGE), page.encode(errors="backslashreplace"))


def render(report: dict[str, Any], figures: list[Figure]) -> str:
    by_reason = defaultdict(list)
    for item in report["rejected"]:
        by_reason[item["reason"].partition(":")[0]].append(item)
    stages = {name: seconds for name, seconds in report["seconds"].items() if name != "total"}
    page: str = _template().render(
        report=report,
        rejected=sorted(by_reason.items(), key=lambda group: -len(group[1])),
        listed=_LISTED_PER_REASON,
        figures=[(type(figure).__name__, figure) for figure in figures],
        stages=Bars("Time", stages, "Seconds in each stage."),
        curves=charts.learning_curves(report),
        heat=charts.heat_cells,
    )
    return page


def _number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if value is None:
        return "NaN"
    return f"{value:,}" if type(value) is int else str(value)


@functools.cache
def _template() -> Any:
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
