"""Behaviour cloning: a model gives the actions of a sample."""

import functools
import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError, StateError
from raydata.core.loader.tensors import to_numpy
from raydata.core.order.hashing import checksum, hash_text
from raydata.core.order.positions import BatchSlice
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.episodes import ingest
from raydata.kinds.episodes.catalog import EpisodeCatalog, EpisodeContent, sizes_of
from raydata.kinds.episodes.chain import Part, SampleField
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.processor import Processor, as_prediction
from raydata.kinds.episodes.source import StepSource
from raydata.kinds.episodes.steps import StepBlock
from raydata.kinds.episodes.store import EpisodeStore
from raydata.records.curation.trained import bundled_functions, require_computable, with_columns_of
from raydata.tasks.base import Outcomes
from raydata.tasks.jobs import (
    Job,
    Plan,
    Predictions,
    Skipped,
    TrainedModel,
    load_batch,
    plan_batches,
)
from raydata.tasks.objective import Incomparable, Objective, SampleKeys, with_only_train
from raydata.tasks.regression import ActionRegression, Actions
from raydata.tasks.requests import Predict, answer_for_files

#: A zip that a client sends may unpack to so many times its size, and always to so many bytes.
_MAX_EXPANSION = 100
_SMALL_BYTES = 64 << 20
#: Python unpacks the others without a bound on memory.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class _EpisodesToPredict(EpisodeStore):
    @classmethod
    def build(cls, config: EpisodesConfig, run: Ingestion) -> Built[EpisodeContent]:
        return ingest.build(config, run, is_for_training=False)


class CloningObjective(Objective):
    data: EpisodeStore
    applies_transform = True

    @functools.cached_property
    def task(self) -> ActionRegression:
        action = self.data.chain.action
        if action is None:
            raise ConfigError(
                "The episodes have no `action`. Set `action_key` to the key to learn."
            )
        return ActionRegression(scale=action.scaler.scale if action.scaler else None)

    @property
    def _key(self) -> str:
        """That of the actions in a batch."""
        return str(self.data.layout.action_name)

    def targets(self, batch: Mapping[str, Any]) -> Actions:
        return Actions.of_batch(batch, self._key)

    def size(self, batch: Mapping[str, Any]) -> int:
        return len(batch[self._key])

    def misses(self, split: str, skipped: Skipped, scored: Objective) -> Outcomes:
        rejected = self.data.content.get("unreadable", {}).get(split, [])
        return super().misses(split, [*skipped, *({"source": name} for name in rejected)], scored)

    def batches_for(self, trained: TrainedModel, split: str, job: Job) -> Iterator[dict[str, Any]]:
        data = _as_in_training(self.data, trained.data, job)
        if job.only is not None:
            data = _with_only(data, split, job.only)
        return job.batches(data, split, trained.transform)

    def bundled_config(self) -> dict[str, Any]:
        return bundled_functions(self.data.config)

    def sample_keys(self, split: str, earlier: EpisodeStore, job: Job) -> SampleKeys:
        """The steps of an episode have its keys: its name, and the actions that were taken."""
        action = earlier.layout.action
        keys = sorted({part.key for part in action.parts}) if action else ["action"]
        for key in keys:
            if key not in self.data.content["features"]:
                raise Incomparable(f"The episodes lack {key!r}, which the model was trained with.")
        catalog = EpisodeCatalog(self.data.shards, self.data.content, split)
        names = []
        actions = []
        for episode in map(catalog.episode, range(catalog.table.num_rows)):
            columns = (catalog.values(episode, key, np.arange(episode.steps)) for key in keys)
            values = b"".join(column.astype(np.float32).tobytes() for column in columns)
            names.append(hash_text(episode.name))
            actions.append(hash_text(checksum(values)))
        steps = np.diff(catalog.starts)
        return {
            "name": np.array(names, np.uint64).repeat(steps),
            "actions": np.array(actions, np.uint64).repeat(steps),
        }

    def all_in_train(self) -> EpisodeStore:
        data = self.data
        catalogs = [EpisodeCatalog(data.shards, data.content, split).table for split in data.splits]
        joined = pa.concat_tables(catalogs).combine_chunks()
        unreadable = [
            name for names in data.content.get("unreadable", {}).values() for name in names
        ]
        return with_only_train(
            data,
            catalogs={"train": data.shards.put_table(joined)},
            episodes={"train": joined.num_rows},
            unreadable={"train": unreadable},
        )

    def labelled(self, trained: TrainedModel, path: str, job: Job) -> EpisodeStore:
        return CloningObjective(self._ingest_new(path, job)).all_in_train()

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        job.ranks_nothing("the actions for each step")
        store = _as_in_training(self._ingest_new(path, job), self.data, job)
        return plan_batches(store, job.batch_size, functools.partial(self._predict, trained))

    def _ingest_new(self, path: str, job: Job) -> EpisodeStore:
        """Its columns are derived later, from batches with the statistics of training."""
        data = self.data
        require_computable(data)
        return job.ingest(
            _EpisodesToPredict(data.uri, data.manifest, data.config, data.shards),
            **data.config.for_new_samples(),
            **({"derive": {}, "keys": None} if data.config.derive else {}),
            path=path,
            episodes=None,
            ignore_splits=True,
            val_ratio=0,
            test_ratio=0,
            max_bad_fraction=1,
            cache="none",
            normalize="none",
        )

    def _predict(
        self, trained: TrainedModel, source: StepSource, slices: list[BatchSlice]
    ) -> Predictions:
        (slots,) = slices
        batch, rejected = load_batch(source, slots, trained.transform)
        if batch is None:
            return Predictions(pa.table({}), rejected)
        output = trained(batch)
        self.targets(batch).require_like(output)
        places = {key: batch[key].numpy() for key in ("episode_index", "frame_index")}
        numbers = source.catalog.table["number"]
        rows = pc.index_in(places["episode_index"], numbers).to_numpy()
        block = StepBlock(source.catalog, rows, places["frame_index"])
        action = self.data.chain.action
        assert action is not None
        actions = as_prediction(action, action.inverse(to_numpy(output), block.now(action)))
        return Predictions(pa.table(places | self.task.describe(actions, len(actions))), rejected)

    def processors(self) -> dict[str, Processor]:
        return {"": self.data.processor()}

    def predict_request(self, rows: pa.Table, predict: Predict) -> pa.Table:
        return answer_for_files(rows, predict, save_dataset)

    @property
    def extras(self) -> list[str]:
        return ["episodes"]


def _with_only(data: EpisodeStore, split: str, flags: np.ndarray) -> EpisodeStore:
    """With just those episodes in the split of which some step is flagged."""
    catalog = EpisodeCatalog(data.shards, data.content, split)
    kept = catalog.table.filter(np.logical_or.reduceat(flags, catalog.starts[:-1]))
    return data.with_split(
        split,
        int(sizes_of(kept).sum()),
        catalogs=data.content["catalogs"] | {split: data.shards.put_table(kept)},
        episodes=data.content["episodes"] | {split: kept.num_rows},
    )


def _as_in_training(data: EpisodeStore, trained: EpisodeStore, job: Job) -> EpisodeStore:
    """`data` with a trained model's options, statistics, sizes of frames and derived columns."""
    features = dict(data.content["features"])
    for key in _dataset_keys(trained.layout.named_fields.values()):
        theirs = trained.content["features"][key]
        if key not in features:
            raise Incomparable(f"The episodes lack {key!r}, which the model was trained with.")
        if theirs["form"] == "camera":
            features[key] = theirs
        elif features[key]["shape"] != theirs["shape"]:
            raise Incomparable(f"{key!r} had the shape {theirs['shape']} in training.")
        else:
            features[key] = theirs | {"dtype": features[key]["dtype"]}
    content = data.content | {
        "features": features,
        "names": trained.content["names"],
        "aliases": trained.content.get("aliases", {}),
    }
    options = {key: getattr(trained.config, key) for key in data.batch_options}
    options |= {"cache": "none", "weight_column": None}
    config = data.config.model_copy(update=options)
    store = EpisodeStore(data.uri, data.manifest | {"content": content}, config, data.shards)
    try:
        store = store.with_fitted(trained.fitted())
    except (ConfigError, StateError) as error:
        raise Incomparable(f"The model's options do not fit the episodes: {error}") from error
    return with_columns_of(store, trained, {}, job.ingestion_into(store))


def _dataset_keys(fields: Iterable[SampleField]) -> list[str]:
    """Those that the fields are made of, or are relative to."""
    parts: list[Part] = []
    for field in fields:
        parts += field.parts
        parts += field.reference.parts if field.reference else ()
    return list(dict.fromkeys(part.key for part in parts))


def save_dataset(content: bytes, folder: str) -> str:
    """Save what a client sent, an HDF5 file or a zip of any dataset, and return its path."""
    if not content.startswith(b"PK"):
        file = Path(folder, "episodes.hdf5")
        file.write_bytes(content)
        return str(file)
    try:
        _unpack(content, folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise InputError(f"The zip cannot be unpacked ({error}). Make it again.") from error
    entries = [entry for entry in Path(folder).iterdir() if entry.name != "__MACOSX"]
    return str(entries[0]) if len(entries) == 1 else folder


def _unpack(content: bytes, folder: str) -> None:
    """`extractall` makes no links, keeps every name in `folder`, and stops at a declared size."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = archive.infolist()
        if any(member.compress_type not in _ZIP_METHODS for member in members):
            raise InputError("The zip is not compressed with deflate. Make it with `zip -r`.")
        size = sum(member.file_size for member in members)
        if size > max(_MAX_EXPANSION * len(content), _SMALL_BYTES):
            raise InputError(
                f"The zip unpacks to {size:,} bytes, more than {_MAX_EXPANSION} times its size. "
                "Make it without compression."
            )
        archive.extractall(folder)
