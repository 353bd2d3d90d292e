"""What models on sequences and on items share: options that run at ingest, and are theirs."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from raydata.core.config.fingerprints import identity
from raydata.core.config.functions import load_function
from raydata.core.io import storage
from raydata.core.order.hashing import mix
from raydata.core.order.positions import BatchSlice
from raydata.core.store.base import AnyStore
from raydata.core.store.ingestion import Ingestion
from raydata.formats.arrays import is_array, load_array
from raydata.formats.files import columns_of
from raydata.kinds.sequences.fields import files_by_split
from raydata.kinds.sequences.sent_rows import as_in_training
from raydata.records.table import RoleTable
from raydata.tasks.base import Objective
from raydata.tasks.exposure import UnknownExposure
from raydata.tasks.jobs import Column, Job


def slices_of(rows: int, batch_size: int) -> Iterator[BatchSlice]:
    for step, start in enumerate(range(0, rows, batch_size)):
        yield BatchSlice(0, step, 0, min(batch_size, rows - start))


def batches_of(positions: np.ndarray, job: Job) -> Iterator[tuple[np.ndarray, BatchSlice]]:
    """The positions of the samples that the job scores, batch by batch."""
    positions = positions if job.only is None else positions[job.only]
    for batch_slice in slices_of(len(positions), job.batch_size):
        start = batch_slice.step * job.batch_size
        yield positions[start : start + batch_slice.size], batch_slice


def _numbered(owners: np.ndarray) -> np.ndarray:
    """Hashes of each owner, of its place among its equals, and of their number."""
    order = np.argsort(owners, kind="stable")
    first = np.searchsorted(owners[order], owners, "left")
    stop = np.searchsorted(owners[order], owners, "right")
    return mix(owners, np.argsort(order) - first, stop - first)


def tickets_of(store: Any, batch_size: int) -> list[tuple[str, BatchSlice]]:
    """Every batch of every split."""
    return [
        (split, batch_slice)
        for split, rows in store.splits.items()
        for batch_slice in slices_of(rows, batch_size)
    ]


def columns_read(table: RoleTable) -> list[Column]:
    """Those of the first file."""
    names = columns_of(table.first) or table.options.history_fields or ()
    return list(map(Column, names))


def ingest_new(like: AnyStore, path: str, job: Job, **changes: Any) -> Any:
    """The files at `path`, as one split, under the config of `like` with `changes`."""
    unset = dict.fromkeys(("limit_files", "file_format", "format"))
    unsplit = {"val_ratio": 0, "test_ratio": 0, "split_by_name": False}
    store = job.ingest(like, data_folder=path, **unset | unsplit | changes)
    counts = store.report["counts"]
    if filtered := counts.get("rows_filtered_out") or counts.get("events_filtered_out"):
        reason = f"{filtered:,} of its rows, by the model's `filter`"
        job.rejected.append({"source": path, "reason": reason})
    return store


class RecordObjective(Objective):
    takes_rows = True
    #: Keys that shape what a model sees, and take effect at ingest.
    shaping: ClassVar[tuple[str, ...]] = (
        "feature_map",
        "features_to_consider",
        "preprocessing_functions",
        "iterate_per_row",
        "num_placeholder_tokens_map",
        "oov_token",
    )

    @classmethod
    def given_splits(cls, config: Any, run: Ingestion) -> set[str]:
        return set(files_by_split(config, run))

    def predict_request(self, rows: pa.Table, predict: Callable[[Any], pa.Table]) -> pa.Table:
        return predict(as_in_training(rows, self.data))

    @property
    def renamed_columns(self) -> dict[str, str]:
        outputs = [column.name for column in self.answer_columns()]
        renames = self.data.config.feature_map.items()
        return {new: old for old, new in renames if new not in outputs}

    def carry(self) -> dict[str, Any]:
        config = self.data.config
        carried: dict[str, Any] = {
            "preprocessing_functions": tuple(map(load_function, config.preprocessing_functions))
        }
        for key in {"semantic_id_map", "embedding_map"} & config.model_fields_set:
            carried[key] = {
                name: load_array(own, key).copy() if is_array(own) else own
                for name, own in getattr(config, key).items()
            }
        if maps := getattr(config, "category_maps", None):
            carried["category_maps"] = {
                name: json.loads(storage.read_bytes(one)) if isinstance(one, str) else one
                for name, one in maps.items()
            }
        return carried

    def shaped_for(self, earlier: Any, job: Job) -> Any:
        """This store, or its files ingested again if an earlier store reads them another way."""
        if earlier is self.data:
            return self.data
        then = {key: getattr(earlier.config, key) for key in self.shaping}
        now = {key: getattr(self.data.config, key) for key in self.shaping} | self.carry()
        if all(identity(now[key]) == identity(value) for key, value in then.items()):
            return self.data
        return job.ingest(self.data, **then)

    @abstractmethod
    def owners(self, data: Any, split: str) -> np.ndarray:
        """For each sample that is scored in a split, the hash of its row's id."""

    def positions_in(self, shaped: Any, split: str) -> np.ndarray:
        """Where the store that `shaped_for` gave has each of this one's scored samples."""
        ours = self.owners(self.data, split)
        if shaped is self.data:
            return np.arange(len(ours))
        ours = _numbered(ours)
        theirs = _numbered(self.owners(shaped, split)) if split in shaped.splits else ours[:0]
        if lacking := int(np.sum(~np.isin(ours, theirs))):
            raise UnknownExposure(
                f"its options for reading the files change or leave out {lacking:,} of the "
                f"{len(ours):,} samples in `{split}`"
            )
        order = np.argsort(theirs)
        return np.asarray(order[np.searchsorted(theirs[order], ours)])
