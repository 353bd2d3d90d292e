"""How `raydata init` recognises edge lists and known datasets."""

import posixpath
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raydata.formats.arrays import read_shape
from raydata.formats.columns import TEXT, is_list
from raydata.formats.options import SPACES
from raydata.kinds.detection import KEEP_IDS, Evidence, Line, Preview, Proposal, Starter
from raydata.kinds.graphs.config import DATASETS
from raydata.records.edge_checks import name_users_and_items
from raydata.records.roles import USUAL_NAMES

_SAMPLING = [Line("num_parts", 2), Line("num_neighbors", [10, 10], "drawn at each hop")]
_NODES = {"path": "nodes.csv", "feature_columns": ["a", "b"], "label_column": "label"}
_TWO_SIDES = {"type": ["left", "to", "right"], "add_reverse": True}
_ONE_WAY = "the edges seem to be stored one way; if they are directed, set it to false"
_TYPE_NAME = re.compile(r"[^\W_]+(_[^\W_]+)*")


class GraphStarter(Starter):
    def from_names(self, path: str, names: list[str]) -> Proposal | None:
        files = set(map(posixpath.basename, names))
        for dataset in DATASETS:
            if f"ind.{dataset.lower()}.graph" in files:
                lines = [Line("dataset", dataset), Line("root_dir", path), *_SAMPLING]
                return Proposal(Evidence.LAYOUT, lines)
        return None

    def from_lines(self, path: str, lines: list[list[str]]) -> Proposal | None:
        """KONECT's files say on their first line what they are."""
        if lines[0][:2] == ["%", "bip"]:
            return _propose(Evidence.LAYOUT, path, _TWO_SIDES)
        if lines[0][:2] in (["%", "sym"], ["%", "asym"]):
            return _propose(Evidence.LAYOUT, path, {"add_reverse": lines[0][1] == "sym"})
        return None

    def from_rows(self, preview: Preview) -> Proposal | None:
        has_lists = any(is_list(column.type) for column in preview.columns.values())
        if has_lists and preview.file.format != "networkx":
            return None
        options: dict[str, Any] = {"text": preview.text} if preview.text else {}
        if preview.split_column and not preview.has_splits:
            options["split_column"] = preview.split_column
        proposal = _from_columns(preview, options)
        if proposal and (preview.has_splits or preview.split_column):
            lines = [line for line in proposal.lines if line.key != "seed_type"]
            lines.append(Line("num_negatives", 1, "the edges have splits, so links are predicted"))
            return Proposal(proposal.evidence, lines)
        return proposal


def _from_columns(preview: Preview, options: dict[str, Any]) -> Proposal | None:
    names = [name for name in preview.columns if name != preview.split_column]
    if preview.file.format == "matrix_market":
        assert preview.file.text is not None
        rows, columns = read_shape(preview.file.text)
        return _propose(Evidence.LAYOUT, preview.path, {} if rows == columns else _TWO_SIDES)
    if preview.file.format == "networkx":
        if _has_mirrors(preview.columns["source"], preview.columns["target"]):
            return _propose(Evidence.METADATA, preview.path, options)
        options["add_reverse"] = True
        return _propose(Evidence.METADATA, preview.path, options, _ONE_WAY)
    if names[:3] == ["u", "i", "ts"]:  # as TGN and its successors save interactions
        ends = {"source_column": "u", "target_column": "i"}
        return _propose(Evidence.LAYOUT, preview.path, options | ends)
    source, target = (preview.named(USUAL_NAMES[role]) for role in ("source", "target"))
    if not (source and target):
        if not _may_be_pairs(preview, names):
            return None
        source, target = names
    return _from_ends(preview, source, target, options)


def _from_ends(
    preview: Preview, source: str, target: str, options: dict[str, Any]
) -> Proposal | None:
    sources = preview.columns[source]
    targets = preview.columns[target]
    shared = _share_ids(sources, targets)
    apart = not shared and _are_apart(sources, targets)
    is_bare = preview.columns.keys() - {preview.split_column} == {source, target}
    usual = is_bare and preview.named(USUAL_NAMES["source"]) == source
    if name_users_and_items(source, target) or (apart and (usual or _is_many_to_many(preview))):
        why = "no id is in both columns" if apart else "by the columns' names"
        sides = _TWO_SIDES
        if preview.has_header and all(map(_TYPE_NAME.fullmatch, (source, target))):
            sides = sides | {"type": [source, "to", target]}
        return _propose(Evidence.VALUES, preview.path, options | sides, f"two types of node: {why}")
    if not (shared or usual):
        return None
    if _has_mirrors(sources, targets):
        return _propose(Evidence.VALUES, preview.path, options)
    comment = _ONE_WAY
    if preview.has_header and preview.named(USUAL_NAMES["source"]) != source:
        comment += f". If {source} and {target} are different things, add `type: [a, to, b]`"
    return _propose(Evidence.VALUES, preview.path, options | {"add_reverse": True}, comment)


def _propose(evidence: Evidence, path: str, options: dict[str, Any], comment: str = "") -> Proposal:
    lines = [Line("edges", {"path": path, **options} if options else path, comment)]
    if "type" in options:
        lines.append(Line("seed_type", options["type"][0], "the side that batches are drawn from"))
    else:
        lines.append(Line("nodes", _NODES, optional=True))
    return Proposal(evidence, [*lines, KEEP_IDS, *_SAMPLING])


def _may_be_pairs(preview: Preview, names: list[str]) -> bool:
    if len(names) != 2:
        return False
    dialect = preview.file.dialect
    if dialect and dialect.delimiter == SPACES and not preview.has_header:
        return True
    return min(map(preview.distinct, names)) > 20


def _is_many_to_many(preview: Preview) -> bool:
    """Whether the values of two columns repeat and their pairs do not, unlike a table's samples."""
    if len(preview.columns) != 2 or preview.target:
        return False
    if max(map(preview.distinct, preview.columns)) > 0.5 * preview.rows:
        return False
    pairs = zip(*(column.to_pylist() for column in preview.columns.values()), strict=True)
    return len(set(pairs)) == preview.rows


def _are_apart(sources: pa.Array, targets: pa.Array) -> bool:
    """For columns that share no id: whether they differ in form or range, and not by chance."""
    if pa.types.is_floating(sources.type) or pa.types.is_floating(targets.type):
        return False
    if sources.type != targets.type:
        return True
    low, high = pc.min_max(sources).as_py().values()
    their_low, their_high = pc.min_max(targets).as_py().values()
    return low is not None and their_low is not None and (high < their_low or their_high < low)


def _has_mirrors(sources: pa.Array, targets: pa.Array) -> bool:
    pairs = set(zip(sources.to_pylist(), targets.to_pylist(), strict=True))
    return any((target, source) in pairs for source, target in pairs if source != target)


def _share_ids(sources: pa.Array, targets: pa.Array) -> bool:
    """Whether two columns hold ids of one kind, so that some occur in both."""
    if pa.types.is_floating(sources.type):
        return False
    return bool(pc.any(pc.is_in(sources.cast(TEXT), pc.unique(targets.cast(TEXT)))).as_py())
