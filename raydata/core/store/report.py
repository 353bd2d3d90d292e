"""What an ingest reports: the summary that it prints, and the figures of `report.html`."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.core.cluster import runtime
from raydata.core.findings import printable
from raydata.core.store.shards import Format
from raydata.core.store.versions import Changes, Kept, Manifest, Pin, changed_options, history_of

REPORT = "report.json"
REPORT_FORMAT = Format("report", 1)


def summarise(uri: str, report: dict[str, Any], last_version: int | None) -> str:
    splits = ", ".join(f"{split} {rows:,}" for split, rows in report["splits"].items())
    lines = [
        f"Ingested {report['rows']:,} rows ({splits}) in {report['seconds']['total']:.1f} s: {uri}"
    ]
    if last_version == report["version"]:
        lines.append(f"still version {last_version}: nothing has changed")
    elif last_version:
        changes = ", ".join(report["changes"]) or "the data has changed"
        lines.append(f"version {report['version']}: {changes}")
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


def describe_versions(latest: Manifest, kept: Sequence[int], pins: Sequence[Pin]) -> list[str]:
    """A line for each version that a store has had, and one for each of its users."""
    lines = []
    for record in history_of(latest):
        version = record["version"]
        facts = [", ".join(f"{split} {rows:,}" for split, rows in record["splits"].items())]
        if record["fresh"] and version > 1:
            facts.append("ingested afresh")
        facts += Changes(**record["changes"]).in_words()
        facts += changed_options(record)
        created = f", {record['created']} UTC" if record["created"] else ""
        pruned = "" if version in kept else " (pruned)"
        lines.append(f"version {version}{pruned}{created}: {'; '.join(facts)}")
        lines += [f"  used by {pin.user}" for pin in pins if pin.version == version]
    return lines


def describe_pruning(kept: Kept, freed: int) -> str:
    deleted = f", with version {', '.join(map(str, kept.deleted))}" if kept.deleted else ""
    lines = [f"pruned: {freed / 1e6:,.1f} MB{deleted}"]
    latest = kept.manifests[-1]["version"]
    lines += [
        f"kept version {pin.version} for {pin.user}; delete {pin.path} to let it go"
        for pin in kept.pins
        if pin.version != latest
    ]
    return "\n".join(f"  {printable(line, lines=False)}" for line in lines)


@dataclass(frozen=True)
class Bars:
    """A bar chart for `report.html`, with one bar for each entry of `values`."""

    title: str
    values: dict[str, float]
    note: str = ""


@dataclass(frozen=True)
class HeatMap:
    """A grid of counts for `report.html`. `cells` lists its rows."""

    title: str
    cells: list[list[int]]
    note: str = ""


@dataclass(frozen=True)
class Pictures:
    """A gallery for `report.html`."""

    title: str
    #: Captions, and JPEG files.
    items: list[tuple[str, bytes]]
    note: str = ""


#: What a kind may show of itself in `report.html`. A figure holds values, and no markup.
Figure = Bars | HeatMap | Pictures


def jpeg_strip(frames: np.ndarray) -> bytes:
    """RGB frames side by side, for `Pictures`."""
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(np.hstack(list(frames))).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def doubling_bins(counts: dict[int, int]) -> dict[str, float]:
    """From counts by the power of two at which a bin starts, to counts by range."""
    filled = [start for start, count in counts.items() if count]
    if not filled:
        return {}
    bins: dict[str, float] = {}
    for power in range(min(filled).bit_length() - 1, max(filled).bit_length()):
        start = 1 << power
        label = f"{start:,} to {2 * start - 1:,}" if start > 1 else "1"
        bins[label] = counts.get(start, 0)
    return bins
