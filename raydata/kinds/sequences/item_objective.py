"""Models on items. There are no labels, so the model brings its own `loss`."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError
from raydata.core.loader.tensors import to_numpy
from raydata.core.order.positions import BatchSlice
from raydata.core.store.chunks import ChunkReader
from raydata.formats.columns import hash_ids
from raydata.kinds.sequences.content import stored_ids
from raydata.kinds.sequences.item_store import ItemStore
from raydata.kinds.sequences.items import plan_reading
from raydata.kinds.sequences.new_items import as_trained, unusable_fields
from raydata.kinds.sequences.record_objective import (
    RecordObjective,
    batches_of,
    columns_read,
    ingest_new,
    tickets_of,
)
from raydata.kinds.sequences.requests import guarded
from raydata.tasks.base import Incomparable, Outcomes, SampleKeys
from raydata.tasks.jobs import Column, Job, Plan, TrainedModel, in_order
from raydata.tasks.metrics import mean


class ItemObjective(RecordObjective):
    data: ItemStore
    shaping = (
        *RecordObjective.shaping,
        "embedding_map",
        "category_maps",
        "tokenizer_config",
        "text_fields",
    )

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("loss",)

    @property
    def required_methods(self) -> tuple[str, ...]:
        return ("loss",)

    def size(self, batch: Any) -> int:
        tokens = getattr(batch, "text_tokens", None)
        columns = (batch.item_ids, tokens, *batch.transformed_features.values())
        return next(len(column) for column in columns if column is not None)

    def judge(self, model: Any, batch: Any) -> Outcomes:
        return {"loss": to_numpy(model.loss(batch)).reshape(-1)}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        return {"loss": mean(outcomes["loss"])}

    def carry(self) -> dict[str, Any]:
        given = self.data.config.tokenizer_config
        return super().carry() | ({"tokenizer_config": given.given()} if given else {})

    def translate(self, trained: TrainedModel, split: str, job: Job) -> Iterator[Any]:
        options = {key: getattr(trained.data.config, key) for key in self.data.batch_options}
        if trained.data.content.get("codebooks") != self.data.content.get("codebooks"):
            raise Incomparable("its semantic ids come from other codebooks")
        shaped = self.shaped_for(trained.data, job)
        source = shaped.with_options(**options).source(in_order(split, job.batch_size))
        for positions, batch_slice in batches_of(self.positions_in(shaped, split), job):
            yield source.assemble(source.read(0, positions), batch_slice)

    def owners(self, data: ItemStore, split: str) -> np.ndarray:
        tables = ChunkReader(data.shards, data.content["splits"][split]).tables()
        return np.concatenate([hash_ids(stored_ids(rows)) for rows in tables])

    def sample_keys(self, split: str, earlier: ItemStore, job: Job) -> SampleKeys:
        """An item is known by its id. `positions_in` makes sure that both stores read it alike."""
        return {"id": self.owners(self.data, split)}

    def changes_move_samples(self, earlier: ItemStore) -> bool:
        return self.data.content["id_field"] != earlier.content["id_field"]

    @property
    def extras(self) -> list[str]:
        return ["text"] if self.data.config.text_fields else []

    def request_columns(self, job: Job) -> list[Column]:
        return columns_read(plan_reading(self.data.config, job.ingestion())[1])

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        if self.data.config.semantic_ids:
            raise ConfigError(
                "New items would get other semantic ids. Ingest them into the model's store with "
                "`keep_ids`, and call the model on its batches."
            )
        job.ranks_nothing("the model's output for each item")
        store = ingest_new(self.data, path, job, keep_item_id=True)
        size = job.batch_size
        unusable = unusable_fields(store, self.data)
        store = as_trained(store, self.data, unusable)
        sources = {split: store.source(in_order(split, size)) for split in store.splits}
        work = functools.partial(self._predict, trained, sources, unusable)
        return work, tickets_of(store, size)

    def _predict(
        self,
        trained: TrainedModel,
        sources: Any,
        unusable: dict[str, str],
        ticket: tuple[str, BatchSlice],
    ) -> pa.Table:
        split, batch_slice = ticket
        (batch,) = sources[split].batches([batch_slice])
        ids = to_numpy(batch.item_ids)
        output = to_numpy(trained.run(lambda model, items: model(guarded(items, unusable)), batch))
        values = output if output.ndim == 1 else list(output.reshape(len(ids), -1))
        return pa.table({self.data.content["id_field"]: ids, "prediction": pa.array(values)})
