"""How `raydata init` recognises edge lists and known datasets."""

import contextlib
import posixpath
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.store.ingestion import Scan
from raydata.formats.arrays import read_shape
from raydata.formats.columns import TEXT, array_of, is_list
from raydata.formats.options import SPACES, ReadOptions
from raydata.kinds.detection import (
    TARGET_NAMES,
    Evidence,
    Line,
    Preview,
    Proposal,
    Starter,
)
from raydata.kinds.graphs.config import DATASETS
from raydata.records.edge_checks import may_say_truth, name_users_and_items
from raydata.records.names import names_an_id
from raydata.records.roles import USUAL_NAMES, first_match, usual_column
from raydata.records.splits import flagged_split, likely_split_flags
from raydata.records.table import RoleTable

_SAMPLING = [Line("num_parts", 2), Line("num_neighbors", [10, 10], "drawn at each hop")]
_NODES = {"path": "nodes.csv", "feature_columns": ["a", "b"], "label_column": "label"}
_TWO_SIDES = {"type": ["left", "to", "right"], "add_reverse": True}
_ONE_WAY = "the edges seem to be stored one way; if they are directed, set it to false"
_EDGE_LIST = re.compile(r"\.(edges|edgelist)(\.gz)?$")
_EDGES_AND_NODES = [
    re.compile(rf"(?i)([^/]*[_ .-])?({words})\.(csv|tsv|jsonl|parquet)(\.gz)?")
    for words in ("edges|edge_?list|links", "nodes|node_?list|vertices")
]
_TYPE_NAME = re.compile(r"[^\W_]+(_[^\W_]+)*")


class GraphStarter(Starter):
    def from_names(self, path: str, names: list[str]) -> Proposal | None:
        files = set(map(posixpath.basename, names))
        for dataset in DATASETS:
            if f"ind.{dataset.lower()}.graph" in files:
                lines = [Line("dataset", dataset), Line("root_dir", path), *_SAMPLING]
                return Proposal(Evidence.LAYOUT, lines)
        edges, nodes = (list(filter(pattern.fullmatch, names)) for pattern in _EDGES_AND_NODES)
        if len(edges) == len(nodes) == 1 and storage.is_folder(self.source):
            with contextlib.suppress(InputError):
                return self._with_nodes(path, edges[0], nodes[0])
        return None

    def _with_nodes(self, path: str, edges: str, nodes: str) -> Proposal | None:
        """A table of edges beside a table of nodes."""
        edge_rows = self._first_rows(edges)
        node_rows = self._first_rows(nodes)
        if edge_rows.num_columns < 2 or not node_rows.num_columns:
            return None
        ends = [usual_column(end, edge_rows.column_names) for end in ("source", "target")]
        if not all(ends):
            ends = edge_rows.column_names[:2]
        edge_options: dict[str, Any] = {"path": posixpath.join(path, edges)}
        edge_options |= {"source_column": ends[0], "target_column": ends[1]}
        comment = ""
        if not _has_mirrors(*(array_of(edge_rows, str(end)) for end in ends)):
            edge_options["add_reverse"] = True
            comment = _ONE_WAY
        node_options = {"path": posixpath.join(path, nodes)} | _node_columns(node_rows)
        if text := self.text.model_dump(mode="json", exclude_unset=True):
            edge_options["text"] = text
            node_options["text"] = dict(text)
        lines = [Line("edges", edge_options, comment), Line("nodes", node_options)]
        return Proposal(Evidence.LAYOUT, [*lines, *_SAMPLING])

    def _first_rows(self, name: str) -> pa.Table:
        file = storage.require(storage.join(self.source, name))
        hints = ("id", *USUAL_NAMES["source"])
        table = RoleTable(Scan(), [file], ReadOptions(options=self.text, hints=hints))
        block = next(table.blocks(), None)
        if block is None:
            return pa.table({})
        names = block.table.column_names
        return block.table.select([name for name in names if name not in block.data.index_columns])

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
        predicts_links = preview.has_splits or preview.split_column
        if predicts_links and (truth := _truth_column(preview)):
            options["filter"] = f"{truth} == 1"
        proposal = _from_columns(preview, options)
        if proposal and predicts_links:
            lines = [line for line in proposal.lines if line.key != "seed_type"]
            lines.append(Line("num_negatives", 1, "the edges have splits, so links are predicted"))
            return Proposal(proposal.evidence, lines)
        return proposal


def _node_columns(rows: pa.Table) -> dict[str, Any]:
    """Complete columns of numbers are features. Gephi's `Label` is a node's name, and no class."""
    names = rows.column_names
    id_column = usual_column("id", names) or next(filter(names_an_id, names), names[0])
    options: dict[str, Any] = {"id_column": id_column}
    others = [name for name in names if name != id_column]
    label = first_match(TARGET_NAMES, others)
    if label and (rows[label].type != TEXT or len(pc.unique(rows[label])) < len(rows)):
        options["label_column"] = label
    marks = list(filter(flagged_split, others))
    if split_column := likely_split_flags(marks, lambda name: array_of(rows, name).drop_null()):
        options["split_column"] = split_column
    features = [
        name
        for name in others
        if name not in (label, *marks) and not names_an_id(name) and not rows[name].null_count
        if pa.types.is_integer(rows[name].type) or pa.types.is_floating(rows[name].type)
    ]
    return options | ({"feature_columns": features} if features else {})


def _truth_column(preview: Preview) -> str | None:
    """One that seems to tell true edges from false ones."""
    for name in filter(may_say_truth, list(preview.columns)[2:]):
        if set(pc.unique(preview.columns[name].drop_null())[:3].to_pylist()) in ({0, 1}, {-1, 1}):
            return name
    return None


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
    if not (source and target) and len(names) > 2 and _EDGE_LIST.search(preview.file.uri):
        source, target = names[:2]
        options |= {"source_column": source, "target_column": target}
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
    return Proposal(evidence, [*lines, *_SAMPLING])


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
