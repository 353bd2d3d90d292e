"""The folders that PyG's distributed loaders read. They can be made again from the store."""

import contextlib
import functools
import itertools
import random
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from raydata.core.errors import RunError, StorageError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards, write_json
from raydata.core.store.shuffle import BinRun
from raydata.kinds.graphs import torch_file
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.graph import EdgeBlock, Graph, NodesOrEdges, Rows, StoredEdges
from raydata.kinds.graphs.partition.parts import (
    GatheredPart,
    Ranking,
    gather_part,
    put_features,
    read_column,
    read_rankings,
    scatter,
)
from raydata.kinds.graphs.torch_file import Tensor

_RENEW_SECONDS = 1.0
_DEAD_SECONDS = 15.0

#: What `torch_file.save` is to write, by path.
TorchFiles = dict[str, object]


@dataclass(frozen=True)
class ExportLayout:
    """Paths under the output folder."""

    name: str
    typed: bool

    @classmethod
    def of(cls, config: GraphConfig, graph: Graph) -> "ExportLayout":
        return cls(config.name or config.dataset or "graph", graph.typed)

    @property
    def folders(self) -> list[str]:
        ends = ("partitions", "label", "ids", *(f"{split}-partitions" for split in SPLITS))
        return [f"{self.name}-{end}" for end in ends]

    @property
    def meta(self) -> str:
        return f"{self.name}-partitions/META.json"

    @property
    def label(self) -> str:
        return f"{self.name}-label/label.pt"

    def part(self, part: int, file: str) -> str:
        return f"{self.name}-partitions/part_{part}/{file}.pt"

    def owners(self, of: str, name: str | list[str]) -> str:
        kind = name if isinstance(name, str) else "__".join(name)
        file = f"{of}_map/{kind}" if self.typed else f"{of}_map"
        return f"{self.name}-partitions/{file}.pt"

    def split(self, split: str, part: int) -> str:
        return f"{self.name}-{split}-partitions/partition{part}.pt"

    def ids(self, name: str) -> str:
        return f"{self.name}-ids/{name}.parquet"


def meta(graph: Graph, parts: int) -> dict[str, object]:
    typed = {
        "node_types": [nodes["name"] for nodes in graph.nodes],
        "edge_types": [edges["name"] for edges in graph.edges],
        "node_offset": graph.node_offsets[:-1].tolist(),
    }
    return {
        "num_parts": parts,
        **(typed if graph.typed else dict.fromkeys(typed)),
        "is_hetero": graph.typed,
        "is_sorted": True,
    }


def _whole(rows: Rows) -> Tensor:
    return Tensor(rows.dtype, (len(rows), *rows.row_shape), rows.blocks)


def part_files(
    graph: Graph,
    layout: ExportLayout,
    rankings: list[Ranking],
    part: int,
    blocks: list[list[EdgeBlock]],
) -> TorchFiles:
    """The content of a part's three files, by path."""
    files: dict[str, dict[object, object]] = {"graph": {}, "node_feats": {}, "edge_feats": {}}
    for number, nodes in enumerate(graph.nodes):
        files["node_feats"][nodes["name"]] = _nodes(graph, number, rankings[number], part)
    for number, edges in enumerate(graph.edges):
        name = tuple(edges["name"])
        structure, features = _edges(graph, number, rankings, blocks[number])
        files["graph"][name] = structure
        if features:
            files["edge_feats"][name] = features
    return {
        layout.part(part, file): by_type if graph.typed else next(iter(by_type.values()), {})
        for file, by_type in files.items()
    }


def _nodes(graph: Graph, number: int, ranking: Ranking, part: int) -> dict[str, object]:
    nodes = graph.nodes[number]
    numbers = ranking.nodes_of(part)
    x = None
    if "x" in nodes:
        rows = graph.rows(nodes, "x")
        x = Tensor(rows.dtype, (len(numbers), *rows.row_shape), lambda: rows.take_sorted(numbers))
    entry: dict[str, object] = {"global_id": numbers + graph.node_offsets[number]}
    if graph.typed:
        entry["id"] = numbers
    entry["feats"] = {"x": x}
    if "time" in nodes:
        entry["time"] = _whole(graph.rows(nodes, "time"))
    return entry


def _edges(
    graph: Graph, number: int, rankings: list[Ranking], blocks: list[EdgeBlock]
) -> tuple[dict[str, object], dict[str, object]]:
    edges = graph.edges[number]
    count = sum(block["edges"] for block in blocks)
    ends = graph.ends_of(edges)
    offset = graph.edge_offsets[number]
    read = functools.partial(read_column, graph.shards, blocks, targets=rankings[ends[1]])

    def column(name: str, dtype: DTypeLike = np.int64) -> Tensor:
        return Tensor(dtype, (count,), lambda: read(name))

    numbered = Tensor(np.int64, (count,), lambda: (ids + offset for ids in read("edge")))
    structure: dict[str, object] = {
        "edge_id": numbered if offset else column("edge"),
        "row": column("source"),
        "col": column("target"),
        "size": tuple(graph.nodes[end]["count"] for end in ends),
    }
    features: dict[str, object] = {}
    if "x" in edges:
        rows = graph.rows(edges, "x")
        x = Tensor(rows.dtype, (count, *rows.row_shape), lambda: map(rows.take, read("edge")))
        features = {"global_id": column("edge"), "feats": {"edge_attr": x}}
    if "time" in edges:
        features["edge_time"] = column("time", graph.rows(edges, "time").dtype)
    return structure, features


def owner_files(graph: Graph, layout: ExportLayout, rankings: list[Ranking]) -> TorchFiles:
    """The part of each node and of each edge."""
    files: TorchFiles = {
        layout.owners("node", nodes["name"]): ranking.part.astype(np.int64)
        for nodes, ranking in zip(graph.nodes, rankings, strict=True)
    }

    def owners(edges: StoredEdges) -> Tensor:
        rows = graph.rows(edges, "ends")
        part = rankings[graph.ends_of(edges)[1]].part
        part = part.astype(np.min_scalar_type(part.max(initial=0)))  # to fit the processor's cache
        return Tensor(
            np.int64, (len(rows),), lambda: (part.take(ends[:, 1]) for ends in rows.blocks())
        )

    return files | {layout.owners("edge", edges["name"]): owners(edges) for edges in graph.edges}


def seed_files(graph: Graph, layout: ExportLayout, parts: int) -> TorchFiles:
    """The labels, and each split in even slices."""
    owner = graph.seed_type
    files: TorchFiles = {}
    if "y" in owner:
        files[layout.label] = _whole(graph.rows(owner, "y"))
    for split in SPLITS:
        for part, seeds in enumerate(np.array_split(graph.split(split), parts)):
            path = layout.split(split, part)
            files[path] = seed_edges(graph, seeds) if graph.seeds_are_edges else seeds
    return files


def seed_edges(
    graph: Graph, seeds: np.ndarray, rows: Callable[[NodesOrEdges, str], Rows] | None = None
) -> dict[str, np.ndarray]:
    """Seed edges as PyG takes them. Each is timed just before itself, so it is not sampled."""
    edges = graph.seed_type
    rows = rows or graph.rows
    arrays = {"edge_label_index": rows(edges, "ends").take(seeds).T.astype(np.int64, order="C")}
    if "y" in edges:
        arrays["edge_label"] = rows(edges, "y").take(seeds)
    if "time" in edges:
        times = rows(edges, "time").take(seeds)
        times = times.astype(torch_file.torch_dtype(times.dtype))
        if "pairs" not in graph.seeds:  # whose `edge_label_time` is the user's own
            times = np.nextafter(times, -np.inf) if times.dtype.kind == "f" else times - 1
        arrays["edge_label_time"] = times
    return arrays


def write_ids(graph: Graph, layout: ExportLayout) -> list[str]:
    """The users' ids in order of the nodes' numbers, for the types whose ids were mapped."""
    paths = {layout.ids(nodes["name"]): nodes["ids"] for nodes in graph.nodes if nodes["ids"]}
    for path, shard in paths.items():
        from pyarrow import parquet

        write = functools.partial(parquet.write_table, graph.shards.table(shard))
        storage.write_stream(storage.join(graph.shards.root, path), write)
    return list(paths)


def write(root: str, files: TorchFiles) -> list[str]:
    for path, value in files.items():
        torch_file.save(storage.join(root, path), value)
    return list(files)


class ExportLock:
    """Lets one ingest at a time write a store's export, on any storage.

    Object stores have no locks, but they do list what was written. So an ingest puts a ticket in a
    folder, and holds the lock if it then finds no other there. It keeps rewriting the ticket, and
    one that has stopped changing is a dead process's.
    """

    def __init__(self, root: str, say: Callable[[str], None]) -> None:
        self._root = root
        self._say = say
        self._folder = storage.join(root, "export-lock")
        self._ticket = storage.join(self._folder, uuid.uuid4().hex)
        #: When each state of another's ticket was first seen. Machines' clocks may differ.
        self._first_seen: dict[File, float] = {}
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="raydata-lock", daemon=True)

    def __enter__(self) -> Self:
        if not self._acquire():
            self._say(f"Waiting for another ingest to finish its export to {self._root}")
            while not self._acquire():
                time.sleep(random.uniform(0.05, 0.5))
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(StorageError):  # the ticket then expires
            storage.delete(self._ticket)

    def require_held(self) -> None:
        """Raise if this process stood still for so long that another took over."""
        if storage.stat(self._ticket) is None:
            raise RunError(
                f"Another ingest took over the export to {self._root} while this one was stalled. "
                "Run the ingest again, once that one has ended."
            )

    def _acquire(self) -> bool:
        if self._has_rivals():
            return False
        storage.write_bytes(self._ticket, b"")
        if self._has_rivals():
            storage.delete(self._ticket)
            return False
        return True

    def _has_rivals(self) -> bool:
        now = time.monotonic()
        rivals = [file for file in storage.list_files(self._folder) if file.uri != self._ticket]
        for file in rivals:
            if now - self._first_seen.setdefault(file, now) > _DEAD_SECONDS:
                storage.delete(file.uri)
        return bool(rivals)

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with contextlib.suppress(StorageError):  # the export itself reports an outage
                if storage.stat(self._ticket) is not None:
                    storage.write_bytes(self._ticket, b"")


class _Written(TypedDict):
    """A task's result. That of a part has the keys of a `GatheredPart` too."""

    #: The size and time of each file that it wrote, by path.
    files: dict[str, list[int] | None]


class _PartJob(NamedTuple):
    #: None stands for the files that all parts share.
    part: int | None
    #: Where the part's edges of each type lie in the scratch folder.
    runs: list[list[BinRun]]


@dataclass(frozen=True, kw_only=True)
class _PartWriter:
    """Runs in a task, for one part or for the files that all parts share."""

    graph: Graph
    layout: ExportLayout
    rankings: list[Shard]
    scratch: Shards
    features_by_part: bool

    def __call__(self, shards: Shards, job: _PartJob) -> Mapping[str, object]:
        graph = self.graph
        layout = self.layout
        rankings = read_rankings(shards, self.rankings)
        if job.part is None:
            paths = write_ids(graph, layout)
            files = owner_files(graph, layout, rankings)
            files |= seed_files(graph, layout, len(rankings[0].starts) - 1)
            return _stamped(shards.root, paths + write(shards.root, files))
        gathered = gather_part(graph, rankings, job.part, self.scratch, job.runs)
        if self.features_by_part:
            gathered["features"] = put_features(graph, rankings, job.part)
        files = part_files(graph, layout, rankings, job.part, gathered["blocks"])
        return {**gathered, **_stamped(shards.root, write(shards.root, files))}


def _stamped(root: str, paths: list[str]) -> _Written:
    return {"files": {path: _stamp(root, path) for path in paths}}


def _stamp(root: str, path: str) -> list[int] | None:
    file = storage.stat(storage.join(root, path))
    return [file.size, file.mtime_ns] if file else None


def _is_intact(root: str, written: _Written | None) -> bool:
    if written is None:
        return False
    return all(_stamp(root, path) == stamp for path, stamp in written["files"].items())


def write_parts(
    config: GraphConfig, graph: Graph, rankings: list[Shard], run: Ingestion
) -> list[GatheredPart]:
    """Gather each part into the store and export it, unless its files are as they were written."""
    layout = ExportLayout.of(config, graph)
    meta_uri = storage.join(run.uri, layout.meta)
    key = digest(graph.json, rankings, layout.name)
    if config.locality == "parts":
        key = digest(key, config.locality)
    # The lock is held until the manifest is written, so that it and the export are of one ingest.
    lock = run.until_published.enter_context(ExportLock(run.uri, run.progress.say))
    parts = [None, *range(config.num_parts)]
    redo = {
        part
        for part in parts
        if not _is_intact(run.uri, run.result("parts", [key, part], version=1))
    }
    if redo:
        storage.delete(meta_uri)
    with run.scratch() as folder:
        scratch = Shards(folder)
        runs: dict[int | None, list[list[BinRun]]] = {}
        if redo - {None}:
            runs = dict(enumerate(scatter(graph, rankings, scratch, config.chunk_edges, run)))
        tasks = [
            Task(key=[key, part], input=_PartJob(part, runs.get(part, [])), redo=part in redo)
            for part in parts
        ]
        writer = _PartWriter(
            graph=graph,
            layout=layout,
            rankings=rankings,
            scratch=scratch,
            features_by_part=config.locality == "parts",
        )
        results = run.map(
            "write", writer, tasks, version=1, unit="parts", group="parts", runner="tasks"
        )
    lock.require_held()
    current = {layout.meta, *(path for result in results for path in result["files"])}
    _delete_others(run.uri, layout, current, config.num_parts)
    write_json(meta_uri, meta(graph, config.num_parts), durable=True)
    return results[1:]


def _delete_others(root: str, layout: ExportLayout, current: set[str], parts: int) -> None:
    """A file of an earlier export, such as a part that no longer exists, would be misread."""
    for name in layout.folders:
        for file in storage.list_files(storage.join(root, name)):
            if storage.relative(file.uri, root) not in current:
                storage.delete(file.uri)
    for part in itertools.count(parts):
        folder = storage.parent(storage.join(root, layout.part(part, "graph")))
        if not storage.is_folder(folder):
            return
        storage.delete_folder(folder)
