"""The citation graphs of Yang, Cohen and Salakhutdinov, with their public split."""

import codecs
import collections
import copyreg
import io
import pickle
from typing import Any

import numpy as np

from raydata.core.arrays import distinct, pack, unpack
from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.datasets.raw import RawFiles
from raydata.kinds.graphs.feeds import ComputedFeed, Feed, MemoryFeed
from raydata.kinds.graphs.graph import EDGE, NODE
from raydata.kinds.graphs.inputs import EdgeInput, GraphInput, NodeInput

_HOST = "https://github.com/kimiyoung/planetoid/raw/master/data"
_FILES = ("allx", "tx", "y", "ally", "ty", "graph", "test.index")
_VAL_NODES = 500


class _Sparse:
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
    "scipy.sparse.csr.csr_matrix": _Sparse,
    "scipy.sparse._csr.csr_matrix": _Sparse,
    "collections.defaultdict": collections.defaultdict,
    "__builtin__.list": list,
    "__builtin__.object": object,
    "builtins.list": list,
    "copy_reg._reconstructor": copyreg._reconstructor,  # type: ignore[attr-defined]
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin-1"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (found := _ALLOWED.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not allowed")
        return found


def _load(uri: str) -> Any:
    data = storage.read_bytes(uri)
    try:
        if storage.name(uri).endswith("test.index"):
            return np.array(data.split(), np.int64)
        value = _Unpickler(io.BytesIO(data), encoding="latin1").load()
        return value.dense() if isinstance(value, _Sparse) else value
    except Exception as error:  # a damaged pickle may raise anything
        raise InputError(
            f"{uri} is not a Planetoid file ({error}). Delete it to fetch it again."
        ) from error


def _by_node(known: str, tested: str, index: str) -> np.ndarray:
    """The rows of test nodes go where the index says. CiteSeer's has gaps, which get zeros."""
    first = _load(known)
    rest = _load(tested)
    places = _load(index)
    if len(rest) != len(places) or places.min(initial=len(first)) < len(first):
        raise InputError(f"{index} does not fit {tested}. Delete both to fetch them again.")
    rows = np.zeros((places.max() + 1, first.shape[1]), first.dtype)
    rows[: len(first)] = first
    rows[places] = rest
    return rows


def describe(config: GraphConfig, run: Ingestion) -> GraphInput:
    prefix = f"ind.{str(config.dataset).lower()}"
    raw = RawFiles(config, run, f"{config.dataset}/raw", f"{prefix}.graph")
    for name in _FILES:
        raw.fetch(f"{_HOST}/{prefix}.{name}", [f"{prefix}.{name}"])
    files = [raw[f"{prefix}.{name}"] for name in _FILES]
    allx, tx, y, ally, ty, graph, index = (file.uri for file in files)
    labels = _by_node(ally, ty, index).argmax(axis=1)
    train = len(_load(y))
    feeds: list[Feed] = [
        ComputedFeed("x", _by_node, (allx, tx, index), files, rows=len(labels)),
        MemoryFeed("y", labels, ally),
    ]
    val = np.arange(train, min(train + _VAL_NODES, len(_load(ally))))
    splits = {"train": np.arange(train), "val": val, "test": np.sort(_load(index))}
    pairs = np.array([(a, b) for a, others in _load(graph).items() for b in others if a != b])
    targets, sources = unpack(distinct(pack(pairs[:, 1], pairs[:, 0])))
    given: dict[str, Feed] = {s: MemoryFeed("id", ids, index) for s, ids in splits.items()}
    ends = MemoryFeed("ends", np.stack([sources, targets]), graph)
    return GraphInput(
        [NodeInput(NODE, feeds, splits=given, count=len(labels))], [EdgeInput(EDGE, [ends])]
    )
