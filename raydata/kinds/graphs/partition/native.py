"""KaMinPar and METIS. They run in a child process, which imports little besides them."""

import importlib.util
import tempfile
from collections.abc import Iterable
from typing import IO

import numpy as np

from raydata.core.cluster.isolation import Crashed, Sandbox
from raydata.core.errors import RunError
from raydata.core.io.storage import write_in_steps

#: The package that each method needs. Every platform has a wheel of at least one.
PACKAGES = {"kaminpar": "kaminpar", "metis": "pymetis", "recursive": "pymetis"}
# Flags of KaMinPar's ParHIP header. Node numbers have 32 bits, and so do weights, if there are any.
_UNWEIGHTED = 0b001011
_WEIGHTED = 0b111000
_HEADER_BYTES = 24


def installed(method: str) -> bool:
    return importlib.util.find_spec(PACKAGES[method]) is not None


def call(function: str, *args: object) -> np.ndarray:
    """A function of this module, in a child process whose crash is an error and not the end."""
    sandbox = Sandbox("its process")
    try:
        return np.array(sandbox.call(f"{__name__}:{function}", None, *args))
    except Crashed as error:
        raise RunError(
            f"The partitioner {error}. If memory ran out, use `method: streaming`; otherwise try "
            "another `method`."
        ) from error
    finally:
        sandbox.close()


def write_parhip(
    file: IO[bytes], indptr: np.ndarray, blocks: Iterable[np.ndarray], flags: int = _UNWEIGHTED
) -> None:
    """A header, then where each node's neighbours start in the file, then the int32 blocks.

    These hold the neighbours, and then any weights of the nodes and of the edges.
    """
    file.write(np.array([flags, len(indptr) - 1, indptr[-1]], np.uint64).data)
    file.write((_HEADER_BYTES + 8 * len(indptr) + 4 * indptr).astype(np.uint64).data)
    for block in blocks:
        write_in_steps(file, block.data)
    file.flush()


def _read_parhip(path: str) -> tuple[np.ndarray, np.ndarray]:
    nodes = int(np.fromfile(path, np.uint64, 3)[1])
    starts = np.fromfile(path, np.int64, nodes + 1, offset=_HEADER_BYTES)
    return (starts - starts[0]) // 4, np.fromfile(path, np.int32, offset=int(starts[0]))


def kaminpar(path: str, parts: int, seed: int, threads: int, preset: str, eps: float) -> np.ndarray:
    import kaminpar as library

    library.reseed(seed % 2**31)
    graph = library.load_graph(path, library.GraphFileFormat.PARHIP, compress=False)
    partitioner = library.KaMinPar(threads, library.context_by_name(preset))
    return np.array(partitioner.compute_partition(graph, parts, eps), np.int32)


def weighted_kaminpar(
    indptr: np.ndarray,
    indices: np.ndarray,
    parts: int,
    seed: int,
    node_weights: np.ndarray,
    edge_weights: np.ndarray,
) -> np.ndarray:
    divisor = 1 + int(edge_weights.sum()) // 2**30  # KaMinPar adds weights up in 32 bits
    blocks = indices, node_weights, np.maximum(edge_weights // divisor, 1)
    with tempfile.NamedTemporaryFile(prefix="raydata-", suffix=".parhip") as file:
        write_parhip(file, indptr, (block.astype(np.int32) for block in blocks), _WEIGHTED)
        return kaminpar(file.name, parts, seed, 1, "default", 0.01)


def metis_from_file(path: str, parts: int, seed: int, recursive: bool) -> np.ndarray:
    return metis(*_read_parhip(path), parts, seed, recursive)


def metis(
    indptr: np.ndarray,
    indices: np.ndarray,
    parts: int,
    seed: int,
    recursive: bool = False,
    node_weights: np.ndarray | None = None,
    edge_weights: np.ndarray | None = None,
) -> np.ndarray:
    import pymetis

    def wide(array: np.ndarray) -> np.ndarray:
        return array.astype(pymetis.zero_copy_dtype(), copy=False)

    _, assignment = pymetis.part_graph(
        parts,
        pymetis.CSRAdjacency(wide(indptr), wide(indices)),
        vweights=None if node_weights is None else wide(node_weights),
        eweights=None if edge_weights is None else wide(edge_weights),
        recursive=recursive,
        options=pymetis.Options(seed=seed % 2**31),
    )
    return np.asarray(assignment, np.int32)
