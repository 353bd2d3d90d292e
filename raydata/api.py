"""The public functions."""

import functools
import os
import posixpath
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from raydata import report
from raydata.core.config.base import ConfigSource, read_config, require_actors, saving_frames
from raydata.core.errors import ConfigError
from raydata.core.findings import Progress
from raydata.core.io import storage
from raydata.core.store.base import Store
from raydata.core.store.folder import save_frame
from raydata.core.store.publishing import run_ingest
from raydata.kinds.registry import kind_of, open_store

if TYPE_CHECKING:
    from raydata.sweeps.registry.saved import SavedModel

PathLike = str | os.PathLike[str]


def ingest(
    config: ConfigSource,
    out: PathLike | None = None,
    *,
    overrides: Sequence[str] = (),
    num_actors: int | None = None,
    prune: bool = False,
    fresh: bool = False,
    progress: bool = True,
) -> Store[Any]:
    """Read raw files into a store, doing only what is missing or changed.

    An ingest into an existing store keeps the number of every id and class, and the split of every
    sample. If it changes anything, the result is the store's next version.

    Args:
        config: the path of a YAML file, a dict, or a typed config. Where a dict has the path of
            some rows, it may have a DataFrame, an Arrow table or a `ray.data.Dataset`.
        out: the store's folder or URI; by default `stores/` and the name of the config file.
        overrides: `key=value` strings, with dots for nested keys and values in YAML.
        num_actors: by default one for each CPU of the cluster. With 0 the work is done in this
            process, without Ray, and so is work that would end before a local Ray is up.
        prune: delete the earlier versions, except those that a registered model or a stored mix
            uses. Nothing else may be using the store meanwhile.
        fresh: forget the store's ids and splits, and choose them as a first ingest would.
        progress: show a progress bar and a summary on standard error.
    """
    require_actors(num_actors)
    raw = read_config(config, overrides)
    kind = kind_of(raw)
    name = raw.values["kind"]
    if isinstance(config, str | os.PathLike):
        name, _ = posixpath.splitext(storage.name(raw.origin))
    uri = storage.absolute(out or f"stores/{name}")
    with saving_frames(functools.partial(save_frame, uri)):
        checked = raw.build(kind.config_type)
    uri = storage.absolute(out or kind.default_out(checked) or uri)
    if prune:
        _pin_for_sweep_around(uri)
    return run_ingest(
        kind,
        checked,
        uri,
        num_actors=num_actors,
        prune=prune,
        fresh=fresh,
        visible=progress,
        publish=report.publish,
    )


def _pin_for_sweep_around(store: str) -> None:
    """The models that a release registered have left no pins in their store."""
    database = storage.join(storage.parent(store), "mlflow.db")
    if storage.is_local(store) and os.path.isfile(database):
        from raydata.sweeps.registry import versions

        versions.pin_all(database, store)


def open(path: PathLike, version: int | None = None) -> Store[Any]:
    """Open a finished store.

    Args:
        path: its folder or URI.
        version: one of those that `raydata info` lists; by default the latest.
    """
    data = open_store(storage.absolute(path), version)
    for message in data.outdated() if version is None else ():
        warnings.warn(message, stacklevel=2)
    return data


def verify(path: PathLike) -> list[str]:
    """Check a store against its manifest and its sources. Returns the problems found."""
    return list(open_store(storage.absolute(path)).problems())


def sweep(
    config: ConfigSource,
    out: PathLike | None = None,
    *,
    overrides: Sequence[str] = (),
    prune: bool = False,
    fresh: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Ingest, search, gate, promote and notify. Called again, it goes on where it stopped.

    Args:
        config: the path of a YAML file, a dict, or a `SweepConfig`.
        out: the output folder; by default `runs/` and the sweep's name.
        overrides: as for `ingest`. `data.KEY=VALUE` reaches the data config.
        prune, fresh: as for `ingest`.
        progress: show each trial's result and a summary on standard error.

    Returns:
        The run's `report.json`, with `best`, `metrics` and `promoted`.
    """
    from raydata.sweeps.run import run_sweep

    folder = os.fspath(out) if out else None
    return run_sweep(config, folder, overrides, Progress(progress), prune=prune, fresh=fresh)


def load_model(
    model: str, registry_uri: PathLike | None = None, *, store: PathLike | Store[Any] | None = None
) -> "SavedModel":
    """A model with its preprocessing. This runs the model's code, so trust the registry.

    Args:
        model: `name@alias` or `name@version`.
        registry_uri: a sweep's output folder or `registry_uri`. By default `runs/NAME` if it
            exists, else MLFLOW_REGISTRY_URI or MLFLOW_TRACKING_URI.
        store: for a graph or relations model, where its store is if that has moved. A graph model
            that works from features predicts on the latest version there, with its new nodes.
    """
    from raydata.sweeps.registry.versions import find_registry, split_reference

    name, which = split_reference(model)
    if which is None:
        raise ConfigError(f"{model!r} names no alias or version. Write it as {model}@staging.")
    given = store if isinstance(store, Store) else _location(store)
    return find_registry(name, registry_uri).load(name, which, given)


def _location(path: PathLike | None) -> str | None:
    return storage.absolute(path) if path else None


def evaluate(
    model: "str | SavedModel",
    data: Any,
    registry_uri: PathLike | None = None,
    *,
    split: str | None = None,
    metrics: Sequence[str] | str = (),
    num_actors: int = 0,
) -> dict[str, float]:
    """A registered model's metrics on labelled data, through its own preprocessing and threshold.

    Args:
        model: `name@alias`, or what `load_model` returned.
        data: labelled samples in the form of the training data: a file, a folder, a glob, a data
            frame, an Arrow table or a dict of columns. All of them count, and a warning says if
            the model has trained on some. Or a store, or its path.
        registry_uri: as for `load_model`.
        split: of a store, the split to score as a whole. By default the scores are those of the
            samples in `test` that the model has not trained on.
        metrics: the ones to give; by default all that its sweep reported.
        num_actors: Ray actors that decode. With 0 the work is done in this process.
    """
    from raydata.sweeps.registry import evaluating

    require_actors(num_actors)
    saved = load_model(model, registry_uri) if isinstance(model, str) else model
    names = [metrics] if isinstance(metrics, str) else metrics
    return evaluating.evaluate(saved, data, split, names, num_actors)


def list_versions(model: str, registry_uri: PathLike | None = None) -> list[dict[str, Any]]:
    """A model's versions, the oldest first. `registry_uri` is as for `load_model`.

    Each has its `version`, `aliases`, `created` (seconds since 1970), `family`, `passed_gates` and
    `test` metrics, each on its own day's samples. If a sweep compared it with the serving version,
    `comparison` has the `metric`, its `score`, that `holder`, the `holder_score` and the `samples`.
    If `refit` is true, all of these are from before the version was trained on all the data.
    """
    from raydata.sweeps.registry import versions

    return versions.describe(model, registry_uri)


def promote(
    model: str, version: int, registry_uri: PathLike | None = None, *, store: PathLike | None = None
) -> None:
    """Give the alias in `name@alias` to a version that passed its gates, whoever has it now.

    A version that cannot predict is refused. `store` is where its store is, if that has moved.
    """
    from raydata.sweeps.registry import versions

    versions.promote(model, version, registry_uri, _location(store))


def roll_back(
    model: str, registry_uri: PathLike | None = None, *, store: PathLike | None = None
) -> int:
    """Give the alias in `name@alias` back to the version that had it before, and return that.

    It is refused if that version cannot predict. `store` is as for `promote`.
    """
    from raydata.sweeps.registry import versions

    return versions.roll_back(model, registry_uri, _location(store))


def predict(
    model: "str | SavedModel",
    inputs: PathLike | None,
    out: PathLike,
    *,
    registry_uri: PathLike | None = None,
    top_k: int | None = None,
    embeddings: bool = False,
    node_type: str | None = None,
    num_actors: int | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run a model over raw files, and return `rows` and `rejected`. Long work goes to actors.

    Args:
        model: `name@alias`, or what `load_model` returned.
        inputs: a file, a folder, a glob or a URI. With `embeddings`, None stands for all nodes.
        out: a `.csv`, `.tsv`, `.parquet` or `.jsonl` file.
        top_k: the items to give for each history, or the targets for each source: 10 by default.
            For a classifier, the classes to list.
        embeddings: write a vector for each node in `inputs`, in place of a prediction.
        node_type: the type of those nodes, if the model has several.
    """
    from raydata.sweeps.registry.predicting import write_predictions

    require_actors(num_actors)
    saved = load_model(model, registry_uri) if isinstance(model, str) else model
    path = _location(inputs)
    out = storage.absolute(out)
    options: dict[str, Any] = {"top_k": top_k, "embeddings": embeddings, "node_type": node_type}
    return write_predictions(saved, path, out, num_actors, Progress(progress), **options)
