"""Every kind that reads a table, given the same table: two columns of ids and one of numbers.

The columns are `source`, `target` and `score`. Each kind gives back the pairs of ids in each split,
as text, and takes a case's options under its own keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from graph_cases import stored_edges
from helpers import epoch, ingest

import raydata
from raydata.core.store.ingestion import Scan
from raydata.formats.columns import narrow_ids
from raydata.kinds.video.inputs import gather
from raydata.kinds.video.labels import read_labels

#: More than any case has.
ALL_ROWS = 10_000


class Outcome(NamedTuple):
    pairs: dict[str, list[tuple[str, str]]]
    warnings: list[str]
    guesses: list[str]
    #: How many tasks ran, and were not reused.
    tasks_done: int


@dataclass(frozen=True)
class TableKind:
    #: The config, from the path and the options.
    config: Callable
    #: The pairs, from the store and a split.
    pairs: Callable
    keeps_order: bool = True

    def read(self, path, store, options):
        data = ingest(self.config(path, dict(options)), store)
        pairs = {
            split: [(str(source), str(target)) for source, target in self.pairs(data, split)]
            for split in data.splits
        }
        report = data.report
        return Outcome(pairs, report["warnings"], report["guesses"], report["tasks"]["done"])


def taken(options, *keys):
    """Those of the keys that are set, which leave `options`."""
    return {key: options.pop(key) for key in keys if key in options}


def table_config(path, options):
    config = {"kind": "table", "path": path, "target": "score", "task": "regression"}
    return config | {"id_columns": ["source", "target"]} | options


def table_pairs(data, split):
    if split != "train":  # its ids are unknown to the vocabulary
        return [(row["source"], row["target"]) for row in data.head(ALL_ROWS, split).to_pylist()]
    (batch,) = epoch(data, ALL_ROWS, shuffle=False)
    sources = data.id_map("source")
    targets = data.id_map("target")
    return [(sources[source], targets[target]) for source, target in batch["ids"].tolist()]


def sequences_config(path, options):
    config = {"kind": "sequences", "data_folder": path, "user_id_field": "source"}
    config["events"] = {"item_field": "target", "time_field": "score"}
    return config | {"min_sequence_length": 1, "keep_user_id": True} | options


def as_list(values):
    return values if isinstance(values, list) else values.tolist()


def sequences_pairs(data, split):
    ((inputs, _),) = epoch(data, ALL_ROWS, split=split, shuffle=False)
    histories = [row[row > 0].tolist() for row in inputs.transformed_sequences["target"]]
    if "target" in data.content["id_maps"]:
        ids = data.id_map()
        histories = [[ids[token] for token in history] for history in histories]
    users = zip(as_list(inputs.user_id_list), histories, strict=True)
    return [(user, item) for user, history in users for item in history]


def items_config(path, options):
    config = {"kind": "items", "data_folder": path, "item_id_field": "source"}
    return config | {"features_to_consider": "target"} | options


def items_pairs(data, split):
    (batch,) = epoch(data, ALL_ROWS, split=split, shuffle=False)
    targets = as_list(batch.transformed_features["target"])
    return zip(as_list(batch.item_ids), targets, strict=True)


def edge_list(path, options):
    taken(options, "task_bytes")
    return {"path": path, "drop_columns": "score"} | taken(
        options, "text", "filter", "drop_columns", "split_column"
    )


def graph_config(path, options):
    edges = edge_list(path, options) | taken(options, "split_by_name")
    return {"kind": "graph", "method": "random", "edges": edges} | options


def named_ends(data, ends):
    ids = data.node_ids()
    assert narrow_ids(ids).type == ids.type, "ids that are all integers were kept as text"
    return zip(ids.take(ends[0]).to_pylist(), ids.take(ends[1]).to_pylist(), strict=True)


def graph_pairs(data, split):
    """Where the splits are of nodes, an edge is counted with its source."""
    if data.graph.seeds_are_edges:
        return named_ends(data, stored_edges(data)[:, data.graph.split(split)])
    ends = stored_edges(data)
    nodes = set(data.graph.split(split).tolist())
    return named_ends(data, ends[:, [source in nodes for source in ends[0].tolist()]])


def relations_config(path, options):
    family = edge_list(path, options) | {"row_type": "node", "column_type": "node"}
    if share := options.pop("test_ratio", None):
        options["ratios"] = [1 - share, 0, share]
    return {"kind": "relations", "families": family} | options


def relations_pairs(data, split):
    (ends,) = data.positives(split).values()
    return named_ends(data, ends.numpy() if hasattr(ends, "numpy") else ends)


class VideoIndex:
    """Only the index is read, so the videos need not exist."""

    keeps_order = True

    def read(self, path, store, options):
        options = {"drop_columns": "score"} | options
        taken(options, "task_bytes")
        config = raydata.VideoConfig(
            index_paths=path / "**/*.*",
            path_template="{source}.mp4",
            label_type="class",
            label_column="target",
            size=(8, 8),
            **options,
        )
        scan = Scan()
        pairs = {}
        entries = gather(config, scan).entries
        labels = read_labels(entries, config, scan)
        for row, entry in enumerate(entries):
            (label,) = labels.classes_of(row) or [None]
            pairs.setdefault(entry.split, []).append((Path(entry.uri).stem, str(label)))
        return Outcome(pairs, scan.warnings, scan.guesses, tasks_done=0)


KINDS = {
    "table": TableKind(table_config, table_pairs),
    "sequences": TableKind(sequences_config, sequences_pairs, keeps_order=False),
    "items": TableKind(items_config, items_pairs),
    "graph": TableKind(graph_config, graph_pairs),
    "relations": TableKind(relations_config, relations_pairs, keeps_order=False),
    "video": VideoIndex(),
}
