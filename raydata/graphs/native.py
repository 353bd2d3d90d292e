"""KaMinPar and METIS. They run in a child process, which imports little besides them."""

from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from raydata.core.cluster.isolation import Crashed, Sandbox
from raydata.core.errors import RunError

# In KaMinPar's ParHIP header: no edge weights, no node weights, and node numbers of 32 bits.
_FLAGS = 0b1011
_HEADER_BYTES = 24


def call(function: str, *args: object) -> np.ndarray:
    """A function of this module, in a child process whose crash is an error and not the end."""
    sandbox = Sandbox("its process")
    try:
        return np.array(sandbox.call(f"{__name__}:{function}", None, *args))
    except Crashed as error:
        raise RunError(
            f"The partitioner {error}. If memory ran out, use `method: streaming`; otherwise try "
            "another `method`."
        ) from None
    finally:
        sandbox.close()


def write_parhip(file: IO[bytes], indptr: np.ndarray, indices: Iterable[np.ndarray]) -> None:
    """A header, then where each node's neighbours start in the file, then the neighbours."""
    file.write(np.array([_FLAGS, len(indptr) - 1, indptr[-1]], np.uint64).data)
    file.write((_HEADER_BYTES + 8 * len(indptr) + 4 * indptr).astype(np.uint64).data)
    for block in indices:
        file.write(block.data)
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

    def wide(array: np.ndarray | None) -> Any:
        return None if array is None else array.astype(pymetis.zero_copy_dtype(), copy=False)

    _, assignment = pymetis.part_graph(
        parts,
        pymetis.CSRAdjacency(wide(indptr), wide(indices)),
        vweights=wide(node_weights),
        eweights=wide(edge_weights),
        recursive=recursive,
        options=pymetis.Options(seed=seed % 2**31),
    )
    return np.asarray(assignment, np.int32)
