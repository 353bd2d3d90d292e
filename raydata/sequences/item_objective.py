"""Models on items. There are no labels, so the model brings its own `loss`."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from raydata.core.loader.tensors import to_numpy
from raydata.core.order.positions import BatchSlice
from raydata.objectives.base import Job, Outcomes, Plan, mean
from raydata.sequences.record_objective import RecordObjective, in_order, shares_of
from raydata.sequences.store import ItemStore

if TYPE_CHECKING:
    from raydata.sweeps.registry.saved import SavedModel


class ItemObjective(RecordObjective):
    data: ItemStore
    shaping = (
        *RecordObjective.shaping,
        "embedding_map",
        "category_maps",
        "tokenizer_config",
        "text_fields",
    )
    needs_own_loss = True

    @property
    def metrics(self) -> tuple[str, ...]:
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

    def translate(self, saved: "SavedModel", split: str, job: Job) -> Iterator[Any]:
        options = {key: getattr(saved.data.config, key) for key in ItemStore.batch_options}
        return job.batches(self.shaped_for(saved, job).with_options(**options), split)

    def plan_predictions(self, saved: "SavedModel", path: str, job: Job) -> Plan:
        store, size = self.ingest_new(path, job, keep_item_id=True), job.batch_size
        sources = {split: store.source(in_order(split, size)) for split in store.splits}
        tickets = [
            (s, share) for s, rows in store.splits.items() for share in shares_of(rows, size)
        ]
        return functools.partial(self._predict, saved, sources), tickets

    def _predict(
        self, saved: "SavedModel", sources: Any, ticket: tuple[str, BatchSlice]
    ) -> pa.Table:
        (batch,) = sources[ticket[0]].batches([ticket[1]])
        ids, output = to_numpy(batch.item_ids), to_numpy(saved(batch))
        values = output if output.ndim == 1 else list(output.reshape(len(ids), -1))
        return pa.table({self.data.content["id_field"]: ids, "prediction": pa.array(values)})
