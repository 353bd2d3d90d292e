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
    """Read raw files into a store, and return it. Only what is missing or changed is done.

    An ingest into an existing store keeps the number of every id and class, and the split of every
    sample. If it changes anything, the result is the store's next version.

    Args:
        config: The path of a YAML file, a dict, or a config object such as `VideoConfig`. In place
            of the path of some rows, a dict may have a DataFrame, an Arrow table or a
            `ray.data.Dataset`.
        out: The store's folder or URI. The default is `stores/NAME`, after the config's file, or
            after its kind if it is no file.
        overrides: Strings such as `"clip_len=16"`, which replace values of the config. Nested keys
            are joined by dots, and values are YAML.
        num_actors: The number of Ray actors, by default one for each CPU of the cluster. With 0 the
            work is done in this process, without Ray. So is work that ends before a local Ray has
            started.
        prune: Delete the earlier versions, except those that a registered model or a stored mix
            uses. Nothing else may be using the store meanwhile.
        fresh: Forget the store's ids and splits, and choose them as a first ingest would.
        progress: Show a progress bar and a summary on standard error.

    Raises:
        ConfigError: The config is wrong, or does not fit the files.
        InputError: A source is missing, or cannot be read as what it should be.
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
    """Open a store that was ingested earlier, and return it.

    Args:
        path: The store's folder or URI.
        version: One of the versions that `raydata info` lists, by default the latest.

    Raises:
        StoreError: There is no finished store at `path` that this release can read.
    """
    data = open_store(storage.absolute(path), version)
    for message in data.outdated() if version is None else ():
        warnings.warn(message, stacklevel=2)
    return data


def verify(path: PathLike) -> list[str]:
    """Check the store at `path` for damaged files, and for sources that have changed or are gone.

    Returns:
        A sentence for each problem. The list is empty if the store is sound.
    """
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
    """Ingest data, search for the best model, check it against the gates, and promote it.

    If it was interrupted, the same call goes on where it stopped.

    Args:
        config: The path of a YAML file, a dict, or a `SweepConfig`.
        out: The output folder. The default is `runs/NAME`, after the sweep's `name`.
        overrides: As for `ingest`. `data.KEY=VALUE` changes the data config.
        prune, fresh: As for `ingest`.
        progress: Show each trial's result and a summary on standard error.

    Returns:
        The content of the run's `report.json`, whose keys include `best`, `metrics` and `promoted`.

    Raises:
        RunError: The run failed, or its winner missed a gate under `fail_on_quality_gates`.
    """
    from raydata.sweeps.run import run_sweep

    folder = os.fspath(out) if out else None
    return run_sweep(config, folder, overrides, Progress(progress), prune=prune, fresh=fresh)


def load_model(
    model: str, registry_uri: PathLike | None = None, *, store: PathLike | Store[Any] | None = None
) -> "SavedModel":
    """Return a registered model, with its preprocessing.

    Loading runs the model's code, so use only a registry that you trust.

    Args:
        model: `name@alias` or `name@version`.
        registry_uri: A sweep's output folder, or the `registry_uri` of its config. The default is
            `runs/NAME` if that exists, and otherwise `MLFLOW_REGISTRY_URI` or `MLFLOW_TRACKING_URI`
            from the environment.
        store: Where the store of a graph or relations model is, if it has moved. A graph model that
            works from features predicts on the latest version there, with its new nodes.

    Raises:
        StoreError: The registry has no such model, alias or version.
    """
    from raydata.sweeps.registry.versions import find_registry, split_reference

    name, which = split_reference(model)
    if which is None:
        raise ConfigError(f"{model!r} names no alias or version. Write it as {model}@staging.")
    other_store = store if isinstance(store, Store) else _location(store)
    return find_registry(name, registry_uri).load(name, which, other_store)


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
    """Score a registered model on labelled data, through its own preprocessing and threshold.

    Args:
        model: `name@alias`, or what `load_model` returned.
        data: A store, its path, or labelled samples in the form of the training data. Samples may
            be a file, a folder, a glob, a DataFrame, an Arrow table or a dict of columns. All of
            them are scored, and a warning says if the model has trained on some.
        registry_uri: The registry, as for `load_model`.
        split: The split of a store to score as a whole. By default the scores are those of the
            samples in `test` that the model has not trained on.
        metrics: The metrics to compute, by default all that the model's sweep reported.
        num_actors: The number of Ray actors that decode. With 0 the work is done in this process.

    Returns:
        The value of each metric, by name.
    """
    from raydata.sweeps.registry import evaluating

    require_actors(num_actors)
    saved = load_model(model, registry_uri) if isinstance(model, str) else model
    names = [metrics] if isinstance(metrics, str) else metrics
    return evaluating.evaluate(saved, data, split, names, num_actors)


def list_versions(model: str, registry_uri: PathLike | None = None) -> list[dict[str, Any]]:
    """List the versions of a registered model, the oldest first.

    Args:
        model: The model's name.
        registry_uri: The registry, as for `load_model`.

    Returns:
        A dict for each version, with its `version`, `aliases`, `created` (seconds since 1970),
            `family`, `passed_gates` and `test` metrics. Each version was tested on the data of its
            own day. If a sweep compared it with the serving version, `comparison` has the `metric`,
            its `score`, that `holder`, the `holder_score` and the number of `samples`. If `refit`
            is true, the scores are from before the version was trained on all the data.
    """
    from raydata.sweeps.registry import versions

    return versions.describe(model, registry_uri)


def promote(
    model: str, version: int, registry_uri: PathLike | None = None, *, store: PathLike | None = None
) -> None:
    """Give an alias to a version of a model, without comparing it with the alias's holder.

    A version that missed a gate, or that cannot predict, is refused.

    Args:
        model: `name@alias`.
        version: The number of the version that gets the alias.
        registry_uri: The registry, as for `load_model`.
        store: Where that version's store is, if it has moved.
    """
    from raydata.sweeps.registry import versions

    versions.promote(model, version, registry_uri, _location(store))


def roll_back(
    model: str, registry_uri: PathLike | None = None, *, store: PathLike | None = None
) -> int:
    """Give an alias back to the version that had it before, and return that version's number.

    This is refused if that version cannot predict.

    Args:
        model: `name@alias`.
        registry_uri: The registry, as for `load_model`.
        store: Where that version's store is, if it has moved.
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
    """Run a registered model over raw files, and write its predictions to a file.

    Args:
        model: `name@alias`, or what `load_model` returned.
        inputs: A file, a folder, a glob or a URI. With `embeddings`, None stands for all nodes.
        out: The file to write. Its name ends in `.csv`, `.tsv`, `.parquet` or `.jsonl`.
        registry_uri: The registry, as for `load_model`.
        top_k: The number of items to give for each history, or of targets for each source node, by
            default 10. For a classifier it is the number of classes to list.
        embeddings: Write a vector for each node in `inputs`, in place of a prediction.
        node_type: The type of those nodes, if the model has several.
        num_actors: The number of Ray actors that share a long job. With 0 the work is done in this
            process.
        progress: Show the progress on standard error.

    Returns:
        A dict with the number of `rows` that were written, and the `rejected` inputs, each with its
            `source` and `reason`.
    """
    from raydata.sweeps.registry.predicting import write_predictions

    require_actors(num_actors)
    saved = load_model(model, registry_uri) if isinstance(model, str) else model
    path = _location(inputs)
    out = storage.absolute(out)
    options: dict[str, Any] = {"top_k": top_k, "embeddings": embeddings, "node_type": node_type}
    return write_predictions(saved, path, out, num_actors, Progress(progress), **options)
