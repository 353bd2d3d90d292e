"""The few lines that an ingest prints when it is done."""

from typing import Any

from raydata.core.cluster import runtime
from raydata.core.progress import printable
from raydata.core.versions import Format

REPORT = "report.json"
REPORT_FORMAT = Format("report", 1)


def summarise(uri: str, report: dict[str, Any]) -> str:
    splits = ", ".join(f"{split} {rows:,}" for split, rows in report["splits"].items())
    lines = [
        f"Ingested {report['rows']:,} rows ({splits}) in {report['seconds']['total']:.1f} s: {uri}"
    ]
    if report["tasks"]["reused"]:
        lines.append("tasks: {done:,} done, {reused:,} reused".format(**report["tasks"]))
    if report["files"]["reused"]:
        lines.append("source files: {read:,} read, {reused:,} reused".format(**report["files"]))
    lines += describe(report)
    if log := runtime.log_path():
        lines.append(f"Ray's log: {log}")
    return "\n  ".join(printable(line, lines=False) for line in lines)


def describe(report: dict[str, Any]) -> list[str]:
    """What was counted, left out, guessed and doubted. The first release's reports lack some."""
    lines = []
    if counts := report["counts"]:
        lines.append(", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in counts.items()))
    if rejected := report["rejected"]:
        lines.append(f"rejected: {len(rejected):,}, all listed in {REPORT}")
        lines += [f"  {item['source']}: {item['reason']}" for item in rejected[:3]]
    lines += [f"read as: {guess}" for guess in report.get("guesses", ())]
    return lines + [f"warning: {warning}" for warning in report["warnings"]]
