"""The statistics that an ingest fits: of the dataset's own keys, and of what the chain makes."""

from collections.abc import Iterator

import numpy as np

from raydata.core.errors import ConfigError
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shards, cached
from raydata.kinds.episodes import statistics
from raydata.kinds.episodes.cameras import UsableEpisode
from raydata.kinds.episodes.catalog import EpisodeCatalog, EpisodeContent, Feature, Statistics
from raydata.kinds.episodes.fitting import KeyStatistics
from raydata.kinds.episodes.keys import NEXT_OBSERVATION, follows_observation
from raydata.kinds.episodes.layout import SampleLayout
from raydata.kinds.episodes.reading import EpisodeReceipt, receipt_of, stored_columns
from raydata.kinds.episodes.resolving import is_float

_VERSION = 2


def fit_dataset_keys(
    train: list[UsableEpisode], features: dict[str, Feature], layout: SampleLayout, run: Ingestion
) -> dict[str, Statistics]:
    if not train:
        return {}
    large = {key for episode in train for key in episode.read["large_integers"]}
    scaled = {part.key for key in layout.scalings for part in layout.keys.parts[key]}
    shapes = {
        key: feature["shape"]
        for key, feature in features.items()
        if (is_float(feature) or key in large) and (key in scaled or not feature.get("is_depth"))
    }
    reads = [episode.read for episode in train]
    places = [(read["arrays"], read["start"], read["steps"], read["final_steps"]) for read in reads]
    with run.progress.stage("statistics"):
        fitted: dict[str, Statistics] = run.remember(
            "statistics",
            [places, shapes],
            lambda: _fit(run.shards, reads, shapes),
            version=_VERSION,
        )
    return _alike_for_next_observations(fitted)


def refit_dataset_keys(shards: Shards, content: EpisodeContent) -> dict[str, Statistics]:
    """`content["statistics"]` for the episodes that a view has left in train."""
    train = EpisodeCatalog(shards, content, "train")
    features = content["features"]
    reads = [receipt_of(train.episode(row), features) for row in range(len(train.table))]
    shapes = {key: features[key]["shape"] for key in content["statistics"]}
    return _alike_for_next_observations(_fit(shards, reads, shapes))


def _fit(
    shards: Shards, reads: list[EpisodeReceipt], shapes: dict[str, list[int]]
) -> dict[str, Statistics]:
    columns_in = cached(lambda shard: stored_columns(shards, shard, reads[0]["features"]), 1)
    padded = set(filter(follows_observation, shapes))

    def episodes() -> Iterator[dict[str, np.ndarray]]:
        for read in reads:
            stored = columns_in(read["arrays"])
            stop = read["start"] + read["steps"]
            yield {
                key: stored[key][read["start"] : stop - read["final_steps"] * (key in padded)]
                for key in shapes
            }

    return statistics.fit(episodes(), shapes, sum(read["steps"] for read in reads))


def _alike_for_next_observations(fitted: dict[str, Statistics]) -> dict[str, Statistics]:
    """An observation is scaled alike as this step's and as the next one of the step before."""
    return {
        key: fitted.get(key.replace(NEXT_OBSERVATION, "obs/", 1), of_key)
        for key, of_key in fitted.items()
    }


def fit_chain(
    layout: SampleLayout, content: EpisodeContent, run: Ingestion
) -> dict[str, Statistics]:
    """Return `content["fits"]`, for the keys whose statistics are not those of a dataset's key."""
    by_key = KeyStatistics(layout, content)
    lacking = by_key.lacking(by_key.keys)
    if "train" not in content["catalogs"]:
        if layout.scalings.keys() - by_key.from_config.keys():
            raise ConfigError("`normalize` is fitted on train, which has no episode. Add some.")
    elif lacking:
        train = EpisodeCatalog(run.shards, content, "train")
        inputs = [content["catalogs"]["train"], content["padded"], *map(by_key.recipe, lacking)]
        with run.progress.stage("statistics"):
            by_key.fits = run.remember(
                "statistics", inputs, lambda: by_key.fit(lacking, train), version=_VERSION
            )
    by_key.require_used()
    return by_key.fits


def rescaled_keys(fitted: dict[str, Statistics], layout: SampleLayout) -> list[str]:
    """The keys that earlier releases scaled otherwise, so that their states must not go on."""
    keys = []
    for key, of_key in fitted.items():
        if scaling := layout.scalings.get(key):
            earlier = of_key.copy()
            del earlier["exceeds_float32"]
            earlier_scale = statistics.scaler_of(earlier, scaling).scale
            if (earlier_scale != statistics.scaler_of(of_key, scaling).scale).any():
                keys.append(key)
    return keys
