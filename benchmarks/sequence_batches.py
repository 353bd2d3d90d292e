"""Histories into padded, labelled batches, beside a DataLoader that has them in memory."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import raydata
from benchmarks import harness, histories
from benchmarks.harness import CORES, Result, Rows, Session, fresh
from benchmarks.histories import LENGTH

BATCH = 256
SECONDS = 4
_ARRAYS = harness.WORK / "histories.npz"


def prepare() -> None:
    data = harness.prepare_store(histories.config(histories.ROWS), "histories")
    chunks = data.content["splits"]["train"]["chunks"]
    table = pa.concat_tables(data.shards.table(chunk["file"]) for chunk in chunks)
    lists = table["items"].combine_chunks()
    np.savez(_ARRAYS, items=lists.flatten().to_numpy(), offsets=lists.offsets.to_numpy())
    with raydata.Loader(data, BATCH, shuffle=False) as batches:
        inputs, targets = next(iter(batches))
    labels = targets.labels["items"]
    places = targets.label_location["items"]
    ours = inputs.transformed_sequences["items"], inputs.mask, labels, places
    peer = Histories()
    for theirs in (peer[np.arange(BATCH)], _collate(peer.rows(BATCH))):
        assert all(map(torch.equal, ours, theirs)), "the peer makes other batches"


def loader() -> Result:
    with raydata.Loader(raydata.open(harness.store_path("histories")), BATCH) as history_loader:
        batches = itertools.chain.from_iterable(itertools.repeat(history_loader))
        return harness.steady_rate((len(inputs.mask) for inputs, _ in batches), 200, SECONDS, 32)


class Histories(Dataset[tuple[torch.Tensor, ...]]):
    """All items in one array. An index is a whole batch, made with no Python work for a row."""

    def __init__(self) -> None:
        with np.load(_ARRAYS) as arrays:
            self._items = arrays["items"]
            self._offsets = arrays["offsets"].astype(np.int64)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, chosen: np.ndarray) -> tuple[torch.Tensor, ...]:
        lasts = self._offsets[chosen + 1] - 1
        starts = np.maximum(self._offsets[chosen], lasts - LENGTH)
        lengths = lasts - starts
        rows = np.repeat(np.arange(len(chosen)), lengths)
        columns = np.arange(len(rows)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        sources = starts[rows] + columns
        slots = rows * LENGTH + columns
        inputs, mask = np.zeros((2, len(chosen), LENGTH), np.int64)
        inputs.ravel()[slots] = self._items[sources]
        mask.ravel()[slots] = 1
        labels = self._items[sources + 1].astype(np.int64)
        places = np.stack([rows, columns], 1)
        return tuple(map(torch.from_numpy, (inputs, mask, labels, places)))

    def rows(self, count: int) -> list[torch.Tensor]:
        items = torch.from_numpy(self._items[: self._offsets[count]]).long()
        return list(items.split(np.diff(self._offsets[: count + 1]).tolist()))


def _collate(rows: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    padded = pad_sequence([row[-LENGTH - 1 :] for row in rows], batch_first=True)
    padded = torch.nn.functional.pad(padded, (0, LENGTH + 1 - padded.shape[1]))
    mask = padded[:, 1:] != 0
    return padded[:, :-1] * mask, mask.long(), padded[:, 1:][mask], mask.nonzero()


def _rate(peer: DataLoader[Any], seconds: float) -> Result:
    batches = itertools.chain.from_iterable(itertools.repeat(peer))
    return harness.steady_rate((len(batch[0]) for batch in batches), 20, seconds)


def vectorised(workers: int, seconds: float = SECONDS) -> Result:
    dataset = Histories()
    order = np.random.default_rng(0).permutation(len(dataset))
    batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    peer = DataLoader(dataset, None, sampler=batches, num_workers=workers, collate_fn=tuple)
    return _rate(peer, seconds)


def row_by_row() -> Result:
    """The usual recipe, on a tenth of the rows."""
    rows: Any = Histories().rows(histories.ROWS // 10)
    return _rate(DataLoader(rows, BATCH, shuffle=True, collate_fn=_collate), SECONDS)


def trials(candidates: list[int]) -> list[float]:
    return [vectorised(workers, 1)["rate"] for workers in candidates]


def search(session: Session) -> Any:
    return session.best("DataLoader over histories", [0, 1, CORES], partial(fresh, trials))


def run(session: Session) -> Rows:
    contenders = session.ours(loader)
    once = {}
    if session.peers:
        workers = search(session)
        name = f"DataLoader (vectorised, workers {workers})"
        contenders[name] = partial(fresh, vectorised, workers)
        once["DataLoader, row by row with pad_sequence"] = partial(fresh, row_by_row)
    return harness.rows_of("Sequence batches, rows/s", session.alternate(contenders, once), 0)
