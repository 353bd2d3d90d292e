"""Models that rank the next item of a history, and models on items, which bring their own loss."""

import functools
import json
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.config.fingerprints import identity
from raydata.core.config.functions import load_function, name_of
from raydata.core.errors import ConfigError
from raydata.core.io import storage
from raydata.core.loader.tensors import to_numpy
from raydata.core.order.hashing import mix
from raydata.core.order.positions import BatchSlice
from raydata.core.store.chunks import ChunkReader, join_splits
from raydata.formats.arrays import is_array, load_array
from raydata.formats.columns import hash_ids
from raydata.formats.files import columns_of
from raydata.kinds.sequences.batches import ItemData
from raydata.kinds.sequences.content import stored_ids, tensor_types
from raydata.kinds.sequences.counting import read_counts
from raydata.kinds.sequences.inputs import sequence_files
from raydata.kinds.sequences.item_store import ItemRequestStore, ItemSource, ItemStore
from raydata.kinds.sequences.items import item_files
from raydata.kinds.sequences.recommending import Recommender, SequenceBatch
from raydata.kinds.sequences.refitting import with_whole_histories
from raydata.kinds.sequences.remapping import (
    IdRemapper,
    keys_of_events,
    renumbered_tokens,
    users_of_scored,
)
from raydata.kinds.sequences.requests import (
    GuardedModel,
    RequestReview,
    guarded,
    in_trained_shapes,
    in_trained_types,
    unusable_fields,
)
from raydata.kinds.sequences.store import RequestStore, SequenceStore
from raydata.records.table import RoleTable
from raydata.tasks.base import Column, Outcomes, SelfSupervised
from raydata.tasks.exposure import UnknownExposure
from raydata.tasks.jobs import Job, Plan, StoreType, TrainedModel, in_order, plan_batches
from raydata.tasks.objective import (
    Incomparable,
    Objective,
    Renumbering,
    SampleKeys,
    with_only_train,
)
from raydata.tasks.ranking import ItemRanking, RankedItems
from raydata.tasks.requests import Predict

if TYPE_CHECKING:
    from torch import Tensor

#: The keys of a store's content that mention the shards which a trained model needs.
_KEPT = ("id_maps", "catalogs", "item_features", "item_counts", "gone_items")


class _Samples(NamedTuple):
    """The positions of one batch's samples in their split."""

    positions: np.ndarray
    slots: BatchSlice


class RecordObjective(Objective):
    """What both kinds share: some options that shape what a model sees take effect at ingest."""

    takes_rows = True

    def bundled_config(self) -> dict[str, Any]:
        config = self.data.config
        bundled: dict[str, Any] = {
            "preprocessing_functions": tuple(map(load_function, config.preprocessing_functions))
        }
        for key in {"semantic_id_map", "embedding_map"} & config.model_fields_set:
            bundled[key] = {
                name: load_array(source, key).copy() if is_array(source) else source
                for name, source in getattr(config, key).items()
            }
        return bundled

    def _shaped_for(self, earlier: StoreType, job: Job) -> StoreType:
        """This store, or its files ingested again if an earlier store reads them another way."""
        if earlier is self.data:
            return self.data
        then = {key: getattr(earlier.config, key) for key in earlier.config.keys_shaping("model")}
        now = {key: getattr(self.data.config, key) for key in then} | self.bundled_config()
        if all(identity(now[key]) == identity(value) for key, value in then.items()):
            return self.data
        return job.ingest(self.data, **then)

    @abstractmethod
    def _owners(self, data: Any, split: str) -> np.ndarray:
        """For each sample that is scored in a split, the hash of its row's id."""

    def _positions_in(self, shaped: SequenceStore | ItemStore, split: str) -> np.ndarray:
        """Where the store that `_shaped_for` gave has each of this one's scored samples."""
        ours = self._owners(self.data, split)
        if shaped is self.data:
            return np.arange(len(ours))
        ours = _numbered(ours)
        theirs = _numbered(self._owners(shaped, split)) if split in shaped.splits else ours[:0]
        lacking = int(np.sum(~np.isin(ours, theirs)))
        if lacking:
            raise UnknownExposure(
                f"its options for reading the files change or leave out {lacking:,} of the "
                f"{len(ours):,} samples in `{split}`"
            )
        order = np.argsort(theirs)
        return np.asarray(order[np.searchsorted(theirs[order], ours)])

    def predict_request(self, rows: pa.Table, predict: Predict) -> pa.Table:
        return predict(in_trained_types(rows, self.data))

    @property
    def renamed_columns(self) -> dict[str, str]:
        outputs = [column.name for column in self.answer_columns()]
        renames = self.data.config.feature_map.items()
        return {new: old for old, new in renames if new not in outputs}


class SequenceObjective(RecordObjective):
    data: SequenceStore
    refitted_content = ("item_counts",)

    @functools.cached_property
    def _recommender(self) -> Recommender:
        return Recommender(self.data, self.exclude_seen)

    @functools.cached_property
    def task(self) -> ItemRanking:
        has_ranks = self._recommender.ranks_items
        if not has_ranks and any(map(ItemRanking.needs_ranks, self.wanted)):
            raise ConfigError(
                "Semantic ids are ranked as whole items. Set `labels` to `next_item`, or to a "
                f"`next_k` of {self.data.item_width}; or else judge by `loss`."
            )
        return ItemRanking(self.data.vocab_size, self.wanted, has_ranks)

    def targets(self, batch: SequenceBatch) -> "Tensor":
        return self._recommender.answers(batch)

    @property
    def for_evaluation(self) -> SequenceStore:
        """A row for each event, so that `sequence_length` does not decide which are scored."""
        return self.data.with_options(for_scoring=True, keep_earlier_items=self.exclude_seen)

    def evaluate_batch(self, model: Any, batch: SequenceBatch) -> Outcomes:
        output = model(batch)
        losses = self._recommender.by_event(to_numpy(self.loss(output, batch)), batch)
        ranks = None
        if self.task.has_ranks:
            ranks = self._recommender.ranks(model, batch, output, self.task.largest_k)
        return self.task.outcomes(RankedItems(losses, ranks))

    def code(self) -> object:
        return [labels.function for labels in self.data.config.labels.values()]

    def bundled_config(self) -> dict[str, Any]:
        bundled = {}
        for name, labels in self.data.config.labels.items():
            bundled[name] = labels.given()
            if labels.function:
                bundled[name]["function"] = load_function(labels.function)
        return super().bundled_config() | {"labels": bundled}

    def kept_shards(self) -> object:
        return [self.data.content.get(key) for key in _KEPT]

    def batches_for(self, trained: TrainedModel, split: str, job: Job) -> Iterator[SequenceBatch]:
        if _tokens_asked(trained.data) != _tokens_asked(self.data):
            raise Incomparable("its `labels` ask for other tokens")
        shaped = self._shaped_for(trained.data, job)
        remapper = IdRemapper(shaped, trained.data, split, job.batch_size)
        for samples in _in_batches(self._positions_in(shaped, split), job):
            yield remapper.batch(remapper.read(samples.positions), samples.slots)

    def _owners(self, data: SequenceStore, split: str) -> np.ndarray:
        return users_of_scored(data, split)

    def sample_keys(self, split: str, earlier: SequenceStore, job: Job) -> SampleKeys:
        if split == "test":
            return self.scored_keys(split, earlier, job)
        shaped = self._shaped_for(earlier, job)
        events, users = keys_of_events(shaped, split, earlier, only_scored=False)
        return {"event": events, "user": users}

    def scored_keys(self, split: str, earlier: SequenceStore, job: Job) -> SampleKeys:
        """Where whole users are held out, one that the earlier model trained on is seen too."""
        shaped = self._shaped_for(earlier, job)
        events, users = keys_of_events(shaped, split, earlier, only_scored=True)
        positions = self._positions_in(shaped, split)
        # Under `split` both models have trained on a user's past, and the user tells nothing.
        users = events if self.data.config.split or split == "train" else users
        return {"event": events[positions], "user": users[positions]}

    def renumberings(self, earlier: SequenceStore) -> list[Renumbering]:
        return renumbered_tokens(self.data, earlier)

    def all_in_train(self) -> SequenceStore:
        return with_whole_histories(self.data)

    def labelled(self, trained: TrainedModel, path: str, job: Job) -> SequenceStore:
        """The last event of each history is its label."""
        events = self.data.config.events
        store = _ingest_new(
            self.data,
            path,
            job,
            **dict.fromkeys(("split", "val_start", "test_start", "min_sequence_length")),
            events=events and events.given() | {"k_core": None},
        )
        return store if list(store.splits) == ["train"] else with_whole_histories(store)

    def count_keys(self) -> int:
        """Each event has a key, and most are in `train`."""
        return int(read_counts(self.data.shards, self.data.content["item_counts"]).counts.sum())

    def changes_move_samples(self, earlier: SequenceStore) -> bool:
        return self.data.content["user_field"] != earlier.content["user_field"]

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        if not self._recommender.asks_next:
            raise ConfigError(
                "`predict` needs `labels` that ask for whole items: `next_item`, `random_mask` or "
                "`next_k`. Load the model with raydata.load_model, and call it on batches."
            )
        request = self._ingest_request(path, job)
        review = RequestReview(request, self.data)
        review.report(path, job.findings)
        remapper = IdRemapper(request, self.data, "train", job.batch_size, list(review.unusable))
        predict = functools.partial(
            self._predict, trained, remapper, review.unusable, job.ranking_length
        )
        return predict, list(_in_batches(np.arange(request.splits["train"]), job))

    def _ingest_request(self, path: str, job: Job) -> SequenceStore:
        config = self.data.config
        fields = self.data.content["fields"]
        ids = [name for name, stats in fields.items() if stats.get("id")]
        # The new histories keep their own ids, clear of the reserved tokens, until `IdRemapper`.
        shifts = dict.fromkeys(self.data.semantic_fields, abs(config.padding_token) + 1)
        return _ingest_new(
            RequestStore(self.data.uri, self.data.manifest, config),
            path,
            job,
            **dict.fromkeys(("split", "val_start", "test_start", "labels", "masking_token")),
            **dict.fromkeys(("semantic_id_map", "item_features", "window_stride")),
            events=config.events and config.events.given() | {"k_core": None},
            id_fields=list(dict.fromkeys([self.data.item_field, *ids])),
            context_fields=[name for name, stats in fields.items() if stats.get("context")],
            num_placeholder_tokens_map=config.num_placeholder_tokens_map | shifts,
            field_type_map={},
            num_negatives=0,
        )

    def _predict(
        self,
        trained: TrainedModel,
        remapper: IdRemapper,
        unusable: dict[str, str],
        count: int,
        samples: _Samples,
    ) -> pa.Table:
        recommender = self._recommender
        histories = remapper.read(samples.positions)
        batch = remapper.batch(histories, samples.slots, ask_next=True)
        is_bare = recommender.lacks_history(batch)

        def ask(model: Any, on_device: SequenceBatch) -> pa.Table:
            return recommender.best(GuardedModel(model, unusable), on_device, count)

        parts = [recommender.most_popular(np.flatnonzero(is_bare), count)]
        if not is_bare.all():
            best = trained.run(ask, batch)
            parts.append(best.filter(~is_bare[best["row"].to_numpy()]))
        table = pa.concat_tables(parts).sort_by("row")
        rows = table["row"].to_numpy()
        ranks = 1 + np.arange(len(rows)) - np.searchsorted(rows, rows)
        user = remapper.data.content["user_field"]
        columns = {
            user: pa.array(histories[user]).take(rows),
            "rank": ranks,
            "prediction": table["item"],
            "probability": table["probability"],
            "by_popularity": is_bare[rows],
        }
        return pa.table(columns).filter(ranks <= count)

    def request_columns(self, job: Job) -> list[Column]:
        return _columns_read(sequence_files(self.data.config, job.ingestion()).table)


class ItemObjective(RecordObjective):
    data: ItemStore
    task = SelfSupervised()

    def targets(self, batch: ItemData) -> None:
        return None

    def size(self, batch: ItemData) -> int:
        tokens = getattr(batch, "text_tokens", None)
        columns = (batch.item_ids, tokens, *batch.transformed_features.values())
        return next(len(column) for column in columns if column is not None)

    def evaluate_batch(self, model: Any, batch: ItemData) -> Outcomes:
        return self.task.outcomes(model.loss(batch), None)

    def bundled_config(self) -> dict[str, Any]:
        config = self.data.config
        bundled = super().bundled_config()
        if config.category_maps:
            bundled["category_maps"] = {
                name: json.loads(storage.read_bytes(source)) if isinstance(source, str) else source
                for name, source in config.category_maps.items()
            }
        if config.tokenizer_config:
            bundled["tokenizer_config"] = config.tokenizer_config.given()
        return bundled

    def batches_for(self, trained: TrainedModel, split: str, job: Job) -> Iterator[ItemData]:
        if trained.data.content.get("codebooks") != self.data.content.get("codebooks"):
            raise Incomparable("its semantic ids come from other codebooks")
        options = {key: getattr(trained.data.config, key) for key in self.data.batch_options}
        shaped = self._shaped_for(trained.data, job)
        # Which floats need float64 depends on the data, and the model knows only its own types.
        types = tensor_types(trained.data.config, trained.data.content["fields"])
        floats = {name: dtype.name for name, dtype in types.items() if dtype.kind == "f"}
        options["field_type_map"] = floats | options["field_type_map"]
        source = shaped.with_options(**options).source(in_order(split, job.batch_size))
        for samples in _in_batches(self._positions_in(shaped, split), job):
            yield source.assemble(source.read(0, samples.positions), samples.slots)

    def _owners(self, data: ItemStore, split: str) -> np.ndarray:
        tables = ChunkReader(data.shards, data.content["splits"][split]).tables()
        return np.concatenate([hash_ids(stored_ids(rows)) for rows in tables])

    def sample_keys(self, split: str, earlier: ItemStore, job: Job) -> SampleKeys:
        """An item is known by its id. `_positions_in` makes sure that both stores read it alike."""
        return {"id": self._owners(self.data, split)}

    def all_in_train(self) -> ItemStore:
        splits = join_splits({"train": split} for split in self.data.content["splits"].values())
        return with_only_train(self.data, splits=splits)

    def labelled(self, trained: TrainedModel, path: str, job: Job) -> ItemStore:
        return ItemObjective(_ingest_new(self.data, path, job)).all_in_train()

    def changes_move_samples(self, earlier: ItemStore) -> bool:
        return self.data.content["id_field"] != earlier.content["id_field"]

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        if self.data.config.semantic_ids:
            raise ConfigError(
                "New items would get other semantic ids. Ingest them into the model's store, "
                "and call the model on its batches."
            )
        job.ranks_nothing("the model's output for each item")
        like = ItemRequestStore(self.data.uri, self.data.manifest, self.data.config)
        items = _ingest_new(like, path, job, keep_item_id=True)
        unusable = unusable_fields(items, self.data)
        predict = functools.partial(self._predict, trained, unusable)
        return plan_batches(in_trained_shapes(items, self.data, unusable), job.batch_size, predict)

    def _predict(
        self,
        trained: TrainedModel,
        unusable: dict[str, str],
        source: ItemSource,
        slices: list[BatchSlice],
    ) -> pa.Table:
        (batch,) = source.batches(slices)
        ids = to_numpy(batch.item_ids)
        output = trained.run(lambda model, items: model(guarded(items, unusable)), batch)
        return pa.table({self.data.content["id_field"]: ids} | self.task.describe(output, len(ids)))

    def request_columns(self, job: Job) -> list[Column]:
        return _columns_read(item_files(self.data.config, job.ingestion()).table)

    @property
    def extras(self) -> list[str]:
        return ["text"] if self.data.config.text_fields else []


def _tokens_asked(data: SequenceStore) -> int | str | None:
    """What decides which tokens are labels, besides the next item."""
    labels = data.label_plan("train").get(data.item_field)
    if labels and labels.type == "next_k":
        return labels.next_k if labels.next_k % data.item_width else None
    if labels and labels.type == "function":
        return name_of(labels.function)
    return None


def _in_batches(positions: np.ndarray, job: Job) -> Iterator[_Samples]:
    """The samples that the job scores, batch by batch."""
    if job.only is not None:
        positions = positions[job.only]
    for step, start in enumerate(range(0, len(positions), job.batch_size)):
        in_batch = positions[start : start + job.batch_size]
        yield _Samples(in_batch, BatchSlice(0, step, 0, len(in_batch)))


def _numbered(owners: np.ndarray) -> np.ndarray:
    """Hashes of each owner, of its place among its equals, and of their number."""
    order = np.argsort(owners, kind="stable")
    first = np.searchsorted(owners[order], owners, "left")
    stop = np.searchsorted(owners[order], owners, "right")
    return mix(owners, np.argsort(order) - first, stop - first)


def _columns_read(table: RoleTable) -> list[Column]:
    names = columns_of(table.first) or table.options.history_fields or ()
    return list(map(Column, names))


def _ingest_new(like: StoreType, path: str, job: Job, **changes: Any) -> StoreType:
    """The files at `path`, as one split, under the config of `like` with `changes`."""
    unset = dict.fromkeys(("limit_files", "file_format", "format"))
    unsplit: dict[str, object] = {"val_ratio": 0, "test_ratio": 0, "split_by_name": False}
    unsplit["split_column"] = like.content.get("split_column", False)  # only to be left out
    store = job.ingest(like, data_folder=path, **unset | unsplit | changes)
    counts = store.report["counts"]
    filtered = counts.get("rows_filtered_out") or counts.get("events_filtered_out")
    if filtered:
        job.findings.reject(path, f"{filtered:,} of its rows, by the model's `filter`")
    return store
