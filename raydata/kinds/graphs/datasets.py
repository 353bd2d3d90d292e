"""Public graphs by name, read from their raw files, which are downloaded if they are missing."""

import codecs
import collections
import contextlib
import copyreg
import functools
import http.client
import io
import pickle
import posixpath
import shutil
import tempfile
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import distinct, pack, unpack
from raydata.core.errors import InputError, StorageError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Scan
from raydata.formats.arrays import read_header
from raydata.formats.columns import TEXT
from raydata.formats.options import ReadOptions, TextOptions
from raydata.formats.text import TextFile
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.inputs import EdgeInput, GraphInput, NodeInput
from raydata.records.edge_feeds import (
    ComputedFeed,
    Feed,
    FeedBlock,
    FeedSegment,
    MemoryFeed,
    TableFeed,
)
from raydata.records.edges import EDGE, NODE
from raydata.records.encoders import load_encoder
from raydata.records.roles import Roles
from raydata.records.table import RoleTable
from raydata.records.vocabulary import Vocabulary, as_ids


def describe(config: GraphConfig, run: Scan) -> GraphInput:
    readers = {
        "ogbn-products": _products,
        "ogbn-arxiv": _arxiv,
        "ogbn-mag": _mag,
        "Reddit": _reddit,
        "MovieLens": _movielens,
    }
    return readers.get(str(config.dataset), _planetoid)(config, run)


class RawFiles:
    """`layout` is where PyG and OGB keep the files, under `root_dir/dataset/NAME`.

    `other_layout` is where OGB keeps them, if that differs.
    """

    def __init__(
        self,
        config: GraphConfig,
        run: Scan,
        layout: str,
        telltale: str,
        other_layout: str | None = None,
    ) -> None:
        self._run = run
        self._mirror = config.download_from
        root = config.root_dir or storage.absolute("data")
        name = str(config.dataset)
        steps = layout.split("/")
        # Also look where `root_dir` is PyG's own root, or any folder on the way to the files.
        tops = [storage.join(root, "dataset", name), storage.join(root, name), root]
        places = [storage.join(top, *steps[at:]) for top in tops for at in range(len(steps) + 1)]
        if other_layout:
            places += [storage.join(top, other_layout) for top in tops]
        holding = (place for place in places if storage.stat(storage.join(place, telltale)))
        self.folder = next(holding, places[0])

    def __getitem__(self, path: str) -> File:
        return storage.require(storage.join(self.folder, path))

    def fetch(self, url: str, paths: Sequence[str]) -> None:
        """Make sure of `paths`, which `url` holds: as members of a zip, or as the one file."""
        missing = [path for path in paths if not storage.stat(storage.join(self.folder, path))]
        if not missing:
            return
        if self._mirror:
            url = f"{self._mirror.rstrip('/')}/{posixpath.basename(url)}"
        with tempfile.TemporaryFile() as file:
            try:
                self._download(url, file)
                if url.endswith(".zip"):
                    self._extract(zipfile.ZipFile(file), missing)
                else:
                    self._put(missing[0], file)
            except (OSError, ValueError, http.client.HTTPException, zipfile.BadZipFile) as error:
                blame = InputError if _is_absent_or_wrong(error) else StorageError
                raise blame(
                    f"{storage.join(self.folder, missing[0])} is missing, and {url} could not be "
                    f"fetched ({error}). Put the raw files there, or set `root_dir` or "
                    "`download_from`."
                ) from error

    def _download(self, url: str, file: IO[bytes]) -> None:
        with urllib.request.urlopen(url, timeout=60) as response:
            size = int(response.headers.get("Content-Length") or 0)
            with self._run.progress.stage("download", size or None, "bytes") as advance:
                while block := response.read(1 << 20):
                    advance(file.write(block))
        if file.tell() < size:
            raise ConnectionError(f"it ended after {file.tell():,} of {size:,} bytes")

    def _extract(self, archive: zipfile.ZipFile, paths: list[str]) -> None:
        """Only the files asked for, and to the paths asked for, whatever else the zip names."""
        for path in paths:
            names = [name for name in archive.namelist() if f"/{name}".endswith(f"/{path}")]
            plain = posixpath.basename(path)
            if not names and plain in archive.namelist():
                names = [plain]
            if not names:
                raise ValueError(f"it holds no {path}")
            with archive.open(min(names, key=len)) as member:
                self._put(path, member)

    def _put(self, path: str, file: IO[bytes]) -> None:
        storage.write_stream(storage.join(self.folder, path), functools.partial(_copy, file))


def _is_absent_or_wrong(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in (404, 410)
    return isinstance(error, ValueError | zipfile.BadZipFile)


def _copy(file: IO[bytes], stream: IO[bytes]) -> None:
    file.seek(0)
    shutil.copyfileobj(file, stream, 1 << 20)


# The node property graphs of the Open Graph Benchmark.

_OGB_HOST = "https://snap.stanford.edu/ogb/data/nodeproppred"
_MAG_EMBEDDINGS = "raw/mag_metapath2vec_emb.pt"
_OGB_SPLITS = {"train": "train", "val": "valid", "test": "test"}
_MAG_EDGES = [
    ("author", "affiliated_with", "institution"),
    ("author", "writes", "paper"),
    ("paper", "cites", "paper"),
    ("paper", "has_topic", "field_of_study"),
]
_OGB_CSV = TextOptions(delimiter=",", header=False, decimal=".")


def _ogb_table(raw: RawFiles, path: str, *roles: str) -> Feed:
    """The columns play `roles` in order. Without any, all are features."""
    columns = {role: f"column_{at}" for at, role in enumerate(roles)}
    return TableFeed(
        [raw[path]], Roles(columns=columns, text=_OGB_CSV, features=None if roles else ())
    )


def _ogb_rows(raw: RawFiles, path: str) -> list[list[str]]:
    lines = TextFile.open(raw[path].uri, None).lines()
    return [line.strip().split(",") for _, line in lines if line.strip()]


def _ogb_split_paths(folder: str) -> dict[str, str]:
    return {split: f"split/{folder}/{name}.csv.gz" for split, name in _OGB_SPLITS.items()}


def _untyped_ogb(
    config: GraphConfig, run: Scan, name: str, split: str, both_ways: bool
) -> GraphInput:
    paths = [f"raw/{n}.csv.gz" for n in ("edge", "num-node-list", "node-feat", "node-label")]
    edges, count, features, labels = paths
    raw = RawFiles(config, run, f"ogbn_{name}", edges)
    splits = _ogb_split_paths(split)
    raw.fetch(f"{_OGB_HOST}/{name}.zip", [*paths, *splits.values()])
    nodes = NodeInput(
        NODE,
        [_ogb_table(raw, features), _ogb_table(raw, labels, "y")],
        int(_ogb_rows(raw, count)[0][0]),
        splits={split: _ogb_table(raw, path, "id") for split, path in splits.items()},
    )
    ends = _ogb_table(raw, edges, "source", "target")
    return GraphInput([nodes], [EdgeInput(EDGE, [ends], add_reverse=both_ways)])


def _products(config: GraphConfig, run: Scan) -> GraphInput:
    return _untyped_ogb(config, run, "products", "sales_ranking", both_ways=True)


def _arxiv(config: GraphConfig, run: Scan) -> GraphInput:
    return _untyped_ogb(config, run, "arxiv", "time", both_ways=False)


def _mag(config: GraphConfig, run: Scan) -> GraphInput:
    """Papers have their own features, and the other nodes metapath2vec embeddings."""
    counts = "raw/num-node-dict.csv.gz"
    splits = _ogb_split_paths("time/paper")
    features, labels = (f"raw/{name}/paper/{name}.csv.gz" for name in ("node-feat", "node-label"))
    edges = {name: f"raw/relations/{'___'.join(name)}/edge.csv.gz" for name in _MAG_EDGES}
    raw = RawFiles(config, run, "mag", features, other_layout="ogbn_mag")
    # PyG moves `split` into `raw`.
    if storage.stat(storage.join(raw.folder, "raw", splits["train"])):
        splits = {split: f"raw/{path}" for split, path in splits.items()}
    raw.fetch(f"{_OGB_HOST}/mag.zip", [counts, features, labels, *edges.values(), *splits.values()])
    raw.fetch("https://data.pyg.org/datasets/mag_metapath2vec_emb.zip", [_MAG_EMBEDDINGS])
    sizes = dict(zip(*_ogb_rows(raw, counts), strict=True))
    file = raw[_MAG_EMBEDDINGS]
    nodes = [
        NodeInput(
            "paper",
            [_ogb_table(raw, features), _ogb_table(raw, labels, "y")],
            int(sizes["paper"]),
            splits={split: _ogb_table(raw, path, "id") for split, path in splits.items()},
        )
    ]
    for name in ("author", "institution", "field_of_study"):
        feed = ComputedFeed("x", _embeddings, (file.uri, name), [file])
        nodes.append(NodeInput(name, [feed], int(sizes[name])))
    both_ways = [
        EdgeInput(name, [_ogb_table(raw, path, "source", "target")], add_reverse=True)
        for name, path in edges.items()
    ]
    return GraphInput(nodes, both_ways, typed=True)


def _embeddings(uri: str, node_type: str) -> np.ndarray:
    import torch

    try:
        file = io.BytesIO(storage.map_file(uri))
        by_type = torch.load(file, map_location="cpu", weights_only=True)
        return np.asarray(by_type[node_type].detach())
    except (pickle.UnpicklingError, RuntimeError, LookupError, EOFError) as error:
        raise InputError(
            f"{uri} holds no embeddings for {node_type} ({str(error)[:100]}). Delete it to fetch "
            "it again."
        ) from error


# The citation graphs of Yang, Cohen and Salakhutdinov, with their public split.

_PLANETOID_HOST = "https://github.com/kimiyoung/planetoid/raw/master/data"
_PLANETOID_FILES = ("allx", "tx", "y", "ally", "ty", "graph", "test.index")
_VAL_NODES = 500


class _SparseMatrix:
    """Takes the attributes of a pickled SciPy CSR matrix, so that none of SciPy's code runs."""

    def dense(self) -> np.ndarray:
        state = vars(self)
        rows = np.repeat(np.arange(len(state["indptr"]) - 1), np.diff(state["indptr"]))
        matrix = np.zeros(state["_shape"], np.float32)
        np.add.at(matrix, (rows, state["indices"]), state["data"])
        return matrix


_ALLOWED: dict[str, Any] = {
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    "numpy.core.multiarray._reconstruct": np.zeros(0).__reduce__()[0],
    "numpy._core.multiarray._reconstruct": np.zeros(0).__reduce__()[0],
    "scipy.sparse.csr.csr_matrix": _SparseMatrix,
    "scipy.sparse._csr.csr_matrix": _SparseMatrix,
    "collections.defaultdict": collections.defaultdict,
    "__builtin__.list": list,
    "__builtin__.object": object,
    "builtins.list": list,
    "copy_reg._reconstructor": copyreg._reconstructor,  # type: ignore[attr-defined]
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin-1"),
}


class _PlanetoidUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED.get(f"{module}.{name}")
        if allowed is None:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not allowed")
        return allowed


def _load_planetoid(uri: str) -> Any:
    data = storage.read_bytes(uri)
    try:
        if storage.name(uri).endswith("test.index"):
            return np.array(data.split(), np.int64)
        value = _PlanetoidUnpickler(io.BytesIO(data), encoding="latin1").load()
        return value.dense() if isinstance(value, _SparseMatrix) else value
    except Exception as error:  # a damaged pickle may raise anything
        raise InputError(
            f"{uri} is not a Planetoid file ({error}). Delete it to fetch it again."
        ) from error


def _by_node(known: str, tested: str, index: str) -> np.ndarray:
    """The rows of test nodes go where the index says. CiteSeer's has gaps, which get zeros."""
    first = _load_planetoid(known)
    rest = _load_planetoid(tested)
    places = _load_planetoid(index)
    if len(rest) != len(places) or places.min(initial=len(first)) < len(first):
        raise InputError(f"{index} does not fit {tested}. Delete both to fetch them again.")
    rows = np.zeros((places.max() + 1, first.shape[1]), first.dtype)
    rows[: len(first)] = first
    rows[places] = rest
    return rows


def _planetoid(config: GraphConfig, run: Scan) -> GraphInput:
    prefix = f"ind.{str(config.dataset).lower()}"
    raw = RawFiles(config, run, f"{config.dataset}/raw", f"{prefix}.graph")
    for name in _PLANETOID_FILES:
        raw.fetch(f"{_PLANETOID_HOST}/{prefix}.{name}", [f"{prefix}.{name}"])
    files = [raw[f"{prefix}.{name}"] for name in _PLANETOID_FILES]
    allx, tx, y, ally, ty, graph, index = (file.uri for file in files)
    labels = _by_node(ally, ty, index).argmax(axis=1)
    train = len(_load_planetoid(y))
    feeds: list[Feed] = [
        ComputedFeed("x", _by_node, (allx, tx, index), files, rows=len(labels)),
        MemoryFeed("y", labels, ally),
    ]
    val = np.arange(train, min(train + _VAL_NODES, len(_load_planetoid(ally))))
    splits = {"train": np.arange(train), "val": val, "test": np.sort(_load_planetoid(index))}
    pairs = np.array(
        [(a, b) for a, others in _load_planetoid(graph).items() for b in others if a != b]
    )
    targets, sources = unpack(distinct(pack(pairs[:, 1], pairs[:, 0])))
    split_feeds: dict[str, Feed] = {
        split: MemoryFeed("id", ids, index) for split, ids in splits.items()
    }
    ends = MemoryFeed("ends", np.stack([sources, targets]), graph)
    return GraphInput(
        [NodeInput(NODE, feeds, splits=split_feeds, count=len(labels))], [EdgeInput(EDGE, [ends])]
    )


# Reddit and MovieLens.


class _NpzFeed(Feed):
    """Arrays of a `.npz` file, one for each role, streamed by one task."""

    def __init__(self, file: File, dtype: type[np.generic], **members: str) -> None:
        self._dtype = dtype
        self._members = members
        self.name = file.uri
        self.roles = tuple(members)
        self.files = [file]

    @property
    def key(self) -> list[object]:
        return [self._members, self.files]

    def segments(self, run: Scan) -> list[FeedSegment]:
        return [FeedSegment(self._read)]

    def _read(self) -> Iterator[FeedBlock]:
        streams = [_read_member(self.name, member) for member in self._members.values()]
        for blocks in zip(*streams, strict=True):
            arrays = (block.astype(self._dtype, copy=False) for block in blocks)
            yield FeedBlock(dict(zip(self.roles, arrays, strict=True)), lambda *_: self.name)


def _read_member(uri: str, member: str) -> Iterator[np.ndarray]:
    try:
        with contextlib.ExitStack() as stack:
            archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(storage.Reader(uri))))
            file = stack.enter_context(archive.open(f"{member}.npy"))
            shape, fortran, dtype = read_header(file)
            width = int(np.prod(shape[1:]))
            step = shape[0] if fortran and width > 1 else max(1, (1 << 21) // width)
            for start in range(0, shape[0], step):
                rows = min(step, shape[0] - start)
                flat = np.frombuffer(file.read(rows * width * dtype.itemsize), dtype)
                yield flat.reshape((rows, *shape[1:]), order="F" if fortran else "C")
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError) as error:
        raise InputError(
            f"{uri}: the array {member!r} cannot be read ({error}). Fetch the file again."
        ) from error


def _reddit(config: GraphConfig, run: Scan) -> GraphInput:
    """The Reddit graph of Hamilton, Ying and Leskovec, as DGL distributes it."""
    paths = ["reddit_data.npz", "reddit_graph.npz"]
    raw = RawFiles(config, run, "raw", paths[0])
    raw.fetch("https://data.dgl.ai/dataset/reddit.zip", paths)
    data = raw[paths[0]]
    graph = raw[paths[1]]
    codes = np.concatenate(list(_read_member(data.uri, "node_types")))
    labels = np.concatenate(list(_read_member(data.uri, "label")))
    nodes = NodeInput(
        NODE,
        [
            _NpzFeed(data, np.float32, x="feature"),
            MemoryFeed("y", labels.astype(np.int64), "label"),
        ],
        len(codes),
        splits={
            split: MemoryFeed("id", codes == code, split) for code, split in enumerate(SPLITS, 1)
        },
    )
    ends = _NpzFeed(graph, np.int64, source="row", target="col")
    return GraphInput([nodes], [EdgeInput(EDGE, [ends], coalesce=True)])


_RATES = ("user", "rates", "movie")
_MOVIELENS_CSV = TextOptions(delimiter=",", header=True)


def _read_columns(run: Scan, file: File, text: tuple[str, ...], *numbers: str) -> list[pa.Array]:
    options = ReadOptions(options=_MOVIELENS_CSV, only=(*text, *numbers), ids=text)
    blocks = list(RoleTable(run, [file], options).blocks())
    return [
        pa.concat_arrays([block.complete(name, "a value") for block in blocks])
        for name in options.only
    ]


def _movielens(config: GraphConfig, run: Scan) -> GraphInput:
    """GroupLens's ml-latest-small: users who rate movies, split by time."""
    raw = RawFiles(config, run, "raw/ml-latest-small", "ratings.csv")
    url = "https://files.grouplens.org/datasets/movielens/ml-latest-small.zip"
    raw.fetch(url, ["movies.csv", "ratings.csv"])
    movies = raw["movies.csv"]
    ratings = raw["ratings.csv"]
    ids, titles, genres = _read_columns(run, movies, ("movieId", "title", "genres"))
    users, stars = _read_columns(run, ratings, ("userId",), "rating")
    arguments = (config.title_model, titles.to_pylist(), genres.to_pylist())
    features = ComputedFeed("x", _features, arguments, [movies], rows=len(ids))
    columns = {"source": "userId", "target": "movieId", "time": "timestamp"}
    roles = Roles(columns=columns, text=_MOVIELENS_CSV, drop=("rating",))
    # Labels are whole stars, as in PyG.
    labels = MemoryFeed("y", stars.to_numpy().astype(np.int64), "rating")
    feeds: list[Feed] = [TableFeed([ratings], roles), labels]
    return GraphInput(
        [
            NodeInput("movie", [features], ids=as_ids(ids)),
            NodeInput("user", ids=as_ids(pc.unique(users))),
        ],
        [EdgeInput(_RATES, feeds, add_reverse=True)],
        typed=True,
        defaults={"seed_type": _RATES, "val_ratio": 0.1, "test_ratio": 0.1},
    )


def _features(model: str, titles: list[str], genres: list[str]) -> np.ndarray:
    """The title's embedding, then a flag for each genre in sorted order."""
    encoder = load_encoder(model, "title_model")
    lists = pc.split_pattern(pa.array(genres, TEXT), "|")
    names = pc.unique(lists.flatten()).sort()
    flags = np.zeros((len(titles), len(names)), np.float32)
    columns = Vocabulary(names).numbers(lists.flatten())
    flags[lists.value_parent_indices().to_numpy(), columns] = 1
    return np.hstack([encoder.encode(titles, batch_size=128, show_progress_bar=False), flags])
