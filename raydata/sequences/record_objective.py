"""What models on sequences and on items share: options that run at ingest, and are theirs."""

import json
from collections.abc import Iterator
from typing import Any, ClassVar

from raydata.core.config.fingerprints import identity
from raydata.core.config.functions import load_function
from raydata.core.io import storage
from raydata.core.order.positions import BatchSlice
from raydata.core.store.ingestion import Ingestion
from raydata.formats.arrays import is_array, load_array
from raydata.formats.files import columns_of
from raydata.formats.reading import Reading
from raydata.objectives.base import Objective
from raydata.objectives.jobs import Column, Job, TrainedModel
from raydata.sequences.splitting import files_by_split


def slices_of(rows: int, batch_size: int) -> Iterator[BatchSlice]:
    for step, start in enumerate(range(0, rows, batch_size)):
        yield BatchSlice(0, step, 0, min(batch_size, rows - start))


def tickets_of(store: Any, batch_size: int) -> list[tuple[str, BatchSlice]]:
    """Every batch of every split."""
    return [
        (split, batch_slice)
        for split, rows in store.splits.items()
        for batch_slice in slices_of(rows, batch_size)
    ]


def columns_read(reading: Reading) -> list[Column]:
    """Those of the first file."""
    names = columns_of(next(iter(reading.data.values()))) or reading.request.history_fields or ()
    return list(map(Column, names))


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
    split_keys: ClassVar[tuple[str, ...]] = ("split_seed", "test_ratio", "split_by_name")

    @classmethod
    def given_splits(cls, config: Any, run: Ingestion) -> set[str]:
        return set(files_by_split(config, run))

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

    def shaped_for(self, trained: TrainedModel, job: Job) -> Any:
        """This store, or its files ingested again if the trained model reads them another way."""
        ours, theirs = self.data.config, trained.data.config
        own = {key: getattr(theirs, key) for key in self.shaping}
        current = {key: getattr(ours, key) for key in self.shaping} | self.carry()
        if all(identity(current[key]) == identity(value) for key, value in own.items()):
            return self.data
        return job.ingest(self.data, **own)

    def ingest_new(self, path: str, job: Job, **changes: Any) -> Any:
        unset = dict.fromkeys(("limit_files", "file_format", "format"))
        unsplit = {"val_ratio": 0, "test_ratio": 0, "split_by_name": False}
        store = job.ingest(self.data, data_folder=path, **unset | unsplit | changes)
        counts = store.report["counts"]
        if filtered := counts.get("rows_filtered_out") or counts.get("events_filtered_out"):
            reason = f"{filtered:,} of its rows, by the model's `filter`"
            job.rejected.append({"source": path, "reason": reason})
        return store
