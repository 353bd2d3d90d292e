"""Behaviour cloning: a model gives the actions of a sample."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError
from raydata.core.loader.tensors import to_numpy
from raydata.core.order.hashing import checksum, hash_text
from raydata.core.order.positions import BatchSlice
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.episodes.catalog import Catalog
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.ingest import chosen_episodes
from raydata.kinds.episodes.readers import require_reader
from raydata.kinds.episodes.requests import save_dataset
from raydata.kinds.episodes.source import StepSource
from raydata.kinds.episodes.store import EpisodeStore
from raydata.tasks import sent_files
from raydata.tasks.base import Incomparable, Objective, Outcomes, SampleKeys, require_shape
from raydata.tasks.jobs import Job, Plan, TrainedModel, in_order, load_batch, with_rejected
from raydata.tasks.metrics import mean


class CloningObjective(Objective):
    data: EpisodeStore
    applies_transform = True

    @classmethod
    def given_splits(cls, config: EpisodesConfig, run: Ingestion) -> set[str]:
        listing = require_reader(config).listing()
        return {
            one.split or "train"
            for one in chosen_episodes(listing, config)
            if one.uri in listing.files
        }

    @property
    def _key(self) -> str:
        if self.data.layout.action_key is None:
            raise ConfigError(
                "The episodes have no `action`. Set `action_key` to the key to learn."
            )
        return "action" if self.data.config.shape_meta else self.data.layout.action_key

    @property
    def metrics(self) -> tuple[str, ...]:
        """`rmse` and `mae` are in the dataset's units, however it is normalised."""
        assert self._key
        return "rmse", "mae", "loss"

    def size(self, batch: Any) -> int:
        return len(batch[self._key])

    def _by_example(self, errors: Any, batch: Any) -> Any:
        """The mean over a sample's steps that are no padding, for the samples that have any."""
        import torch

        everywhere = torch.zeros(len(errors), 1, dtype=torch.bool, device=errors.device)
        known = ~batch.get(f"{self._key}_is_pad", everywhere).to(errors.device)
        if "action_mask" in batch:
            known = known & batch["action_mask"].to(errors.device)[:, None]
        steps = errors.reshape(*known.shape, -1).mean(dim=2)
        counted = known.any(dim=1)
        return torch.where(known, steps, 0).sum(dim=1)[counted] / known.sum(dim=1)[counted]

    def _target(self, output: Any, batch: Any) -> Any:
        target = batch[self._key]
        require_shape(output, tuple(target.shape), "the actions, as the batch has them")
        return target.to(output.device)

    def loss(self, output: Any, batch: Any) -> Any:
        return self._by_example((output - self._target(output, batch).to(output.dtype)) ** 2, batch)

    def judge(self, model: Any, batch: Any) -> Outcomes:
        output = model(batch)
        errors = output.cpu().double() - self._target(output, batch).cpu().double()
        scaler = self.data.scaler("action")
        in_units = errors * errors.new_tensor(scaler.scale) if scaler else errors
        found = {"loss": errors**2, "squared": in_units**2, "absolute": in_units.abs()}
        return {name: to_numpy(self._by_example(own, batch)) for name, own in found.items()}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        rmse = math.sqrt(mean(outcomes["squared"]))
        return {"rmse": rmse, "mae": mean(outcomes["absolute"]), "loss": mean(outcomes["loss"])}

    def misses(self, split: str, skipped: list[dict[str, Any]], judge: Objective) -> Outcomes:
        rejected = self.data.content.get("unreadable", {}).get(split, [])
        return super().misses(split, [*skipped, *({"source": name} for name in rejected)], judge)

    def sample_keys(self, split: str, earlier: EpisodeStore, job: Job) -> SampleKeys:
        """The steps of an episode have its keys: its name, and the actions that were taken."""
        key = earlier.layout.action_key
        if key not in self.data.features:
            raise Incomparable(f"The episodes lack {key!r}, which the model was trained with.")
        catalog = Catalog(self.data.shards, self.data.content, split)
        names = []
        actions = []
        for episode in map(catalog.episode, range(catalog.table.num_rows)):
            values = catalog.values(episode, key, np.arange(episode.steps)).astype(np.float32)
            names.append(hash_text(episode.name))
            actions.append(hash_text(checksum(values.tobytes())))
        steps = np.diff(catalog.starts)
        return {
            "name": np.array(names, np.uint64).repeat(steps),
            "actions": np.array(actions, np.uint64).repeat(steps),
        }

    def translate(self, trained: TrainedModel, split: str, job: Job) -> Iterator[Any]:
        data = self.data if job.only is None else _only(self.data, split, job.only)
        return job.batches(_as_in_training(data, trained.data), split, trained.transform)

    @property
    def extras(self) -> list[str]:
        return ["episodes"]

    def predict_request(self, rows: pa.Table, predict: Callable[[Any], pa.Table]) -> pa.Table:
        return sent_files.answer(rows, predict, save_dataset)

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        job.ranks_nothing("the actions for each step")
        cleared = {"episodes": None, "val_ratio": 0, "test_ratio": 0, "max_bad_fraction": 1}
        store = job.ingest(self.data, path=path, cache="none", normalize="none", **cleared)
        store = _as_in_training(store, self.data)
        sources = {split: store.source(in_order(split, job.batch_size)) for split in store.splits}
        tickets = [(split, step) for split, own in sources.items() for step in range(own.steps)]
        return functools.partial(self._predict, trained, sources), tickets

    def _predict(
        self, trained: TrainedModel, sources: dict[str, StepSource], ticket: tuple[str, int]
    ) -> pa.Table:
        split, step = ticket
        slots = BatchSlice(0, step, 0, sources[split].count(0, step))
        batch, failed = load_batch(sources[split], slots, trained.transform)
        table = pa.table({})
        if batch is not None:
            output = trained(batch)
            self._target(output, batch)
            actions = self.data.unnormalize("action", to_numpy(output).astype(np.float64))
            kind = pa.float64()
            for _ in actions.shape[1:]:
                kind = pa.large_list(kind)
            places = {key: batch[key].numpy() for key in ("episode_index", "frame_index")}
            table = pa.table(places | {"prediction": pa.array(actions.tolist(), kind)})
        return with_rejected(table, failed)


def _only(data: EpisodeStore, split: str, flags: np.ndarray) -> EpisodeStore:
    """With just those episodes in the split of which some step is flagged."""
    catalog = Catalog(data.shards, data.content, split)
    kept = catalog.table.filter(np.logical_or.reduceat(flags, catalog.starts[:-1]))
    return data.with_split(
        split,
        int(kept["steps"].to_numpy().sum()),
        catalogs=data.content["catalogs"] | {split: data.shards.put_table(kept)},
        episodes=data.content["episodes"] | {split: kept.num_rows},
    )


def _as_in_training(data: EpisodeStore, trained: EpisodeStore) -> EpisodeStore:
    """`data` with a trained model's options, statistics and sizes of frames."""
    features = data.features
    for field in (*trained.layout.fields.values(), trained.layout.action):
        if field is None or field.key not in features:
            continue
        theirs = trained.features[field.key]
        if field.is_camera:
            features[field.key] = theirs
        elif features[field.key]["shape"] != theirs["shape"]:
            raise Incomparable(f"{field.key!r} had the shape {theirs['shape']} in training.")
    if lacking := [f.key for f in trained.layout.fields.values() if f.key not in features]:
        raise Incomparable(f"The episodes lack {lacking[0]!r}, which the model was trained with.")
    content = data.content | {"statistics": trained.content["statistics"], "features": features}
    options = {key: getattr(trained.config, key) for key in EpisodeStore.batch_options}
    options["normalize"] = trained.layout.scalings
    config = data.config.model_copy(update=options | {"cache": "none"})
    return EpisodeStore(data.uri, data.manifest | {"content": content}, config, data.shards)
