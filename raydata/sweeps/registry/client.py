"""A registry in MLflow: where it is, its versions and their aliases."""

import contextlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from filelock import FileLock

from raydata.core.cluster import runtime
from raydata.core.errors import ConfigError, RaydataError, RunError, StoreError, suggest
from raydata.core.io import storage
from raydata.core.io.secrets import expand, redact
from raydata.core.order.hashing import checksum
from raydata.core.store.base import AnyStore
from raydata.sweeps.registry import stores
from raydata.sweeps.registry.lock import ignoring, locked
from raydata.sweeps.registry.runs import SweepRun
from raydata.sweeps.registry.saved import (
    CODE,
    ESTIMATOR,
    FACTS,
    WEIGHTS,
    Files,
    SavedModel,
    files_in,
)
from raydata.sweeps.train.trials import Trial

if TYPE_CHECKING:
    from mlflow.entities import RunInfo
    from mlflow.entities.model_registry import ModelVersion, RegisteredModel

DATABASE = "mlflow.db"
SQLITE = "sqlite:///"
#: The folder of a sweep's store, unless its config names one.
STORE = "store"
_ARTIFACTS = "artifacts"
_COMPARISON = "raydata.comparison"
_POSITIVE_CLASS = "raydata.positive_class"
_FAMILY = "raydata.family"
_TEST = "raydata.test"
_TRIAL = "raydata.trial"
_ELIGIBLE = "raydata.passed_gates"
_REFIT = "raydata.refit"
#: Set once the store keeps what the version needs of it, or it is known to need nothing.
_PINNED = "raydata.pinned"
#: The first release's versions lack it, so their sweep run again gives one that MLflow loads.
_SERVABLE = "raydata.mlflow_model"


class Comparison(TypedDict):
    """The two scores that decided whether a version took an alias, on the same samples."""

    metric: str
    score: float
    #: The version that had the alias.
    holder: int
    holder_score: float | None
    samples: int


def registry_uri(location: str, base: str | None = None) -> str:
    """A URI from a URI, a SQLite file, or a sweep's output folder."""
    location = expand(location, "registry_uri")
    if re.fullmatch(r"databricks(-uc)?(://.*)?|uc:.+", location):
        raise ConfigError(
            "A Databricks registry is not supported. Give an MLflow server, a database or a folder."
        )
    if "://" in location.removeprefix(SQLITE):
        return location
    path = storage.absolute(location.removeprefix(SQLITE), base)
    is_file = location.startswith(SQLITE) or path.endswith((".db", ".sqlite", ".sqlite3"))
    return SQLITE + (path if is_file else storage.join(path, DATABASE))


def _is_database(uri: str) -> bool:
    """A database keeps no files, as a server does."""
    return bool(re.match(r"(sqlite|postgresql|mysql|mssql)(\+\w+)?://", uri))


def sqlite_file(uri: str) -> str:
    return uri.removeprefix(SQLITE).partition("?")[0]


def lasting_registry_uri(location: str | None, out: str, base: str | None) -> str:
    """The registry of a sweep, unless its models would vanish with a Ray job's working folder."""
    uri = registry_uri(location or out, base)
    if uri.startswith((SQLITE, "file://")):
        path = sqlite_file(uri).removeprefix("file://")
        runtime.require_lasting(path, "registry_uri" if location else "--out")
    elif _is_database(uri):
        runtime.require_lasting(out, "--out")
    return uri


class Registry:
    """`out` is the folder of a sweep that will register a version."""

    def __init__(self, uri: str, out: str | None = None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        # By default a server that is down takes minutes to report.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.ERROR)
        self.uri = redact(uri)
        #: The folder of files beside a SQLite file.
        self._beside: str | None = None
        self._runs: dict[str, SweepRun] = {}
        #: Where new versions keep their files, unless a server decides that.
        self._files = storage.join(out, _ARTIFACTS) if out and _is_database(uri) else None
        with self._errors(), contextlib.ExitStack() as stack:
            if uri.startswith(SQLITE):
                file = Path(sqlite_file(uri))
                file.parent.mkdir(parents=True, exist_ok=True)
                self._beside = str(file.parent / _ARTIFACTS)
                self._files = self._beside
                stack.enter_context(FileLock(f"{file}.lock"))
                if not file.exists():
                    _create_database(file)
            self._client = MlflowClient(uri, uri)
            self._client.search_registered_models(max_results=1)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            yield
        except ImportError as error:
            raise ConfigError(
                f"The registry {self.uri} needs a driver ({error}). Install it."
            ) from error
        except (MlflowException, SQLAlchemyError, OSError) as error:
            # Not chained: the cause may quote the URI, with its password.
            raise RunError(
                f"The registry {self.uri} failed: {redact(str(error))[:300]}. Check it and run "
                "again; finished trials are kept."
            ) from None

    @contextlib.contextmanager
    def _unless(self, code: str) -> Iterator[None]:
        with self._errors(), ignoring(code):
            yield

    def _model(self, name: str) -> "RegisteredModel | None":
        with self._unless("RESOURCE_DOES_NOT_EXIST"):
            return self._client.get_registered_model(name)
        return None

    def has(self, name: str) -> bool:
        return self._model(name) is not None

    def _versions(self, name: str) -> list["ModelVersion"]:
        versions: list[ModelVersion] = []
        token = None
        with self._errors():
            while True:
                page = self._client.search_model_versions(f"name = '{name}'", page_token=token)
                versions += page
                token = page.token
                if not token:
                    return sorted(versions, key=lambda version: int(version.version))

    def holder(self, name: str, alias: str) -> int | None:
        model = self._model(name)
        return int(model.aliases[alias]) if model and alias in model.aliases else None

    def positive_class(self, name: str, alias: str) -> str | None:
        """That of the version which has the alias."""
        holder = self.holder(name, alias)
        if holder is None:
            return None
        with self._errors():
            return self._client.get_model_version(name, str(holder)).tags.get(_POSITIVE_CLASS)

    def _require(self, name: str) -> "RegisteredModel":
        model = self._model(name)
        if model is None:
            names = self.names()
            remedy = suggest(name, names) if names else "run a sweep first"
            raise StoreError(f"{self.uri} has no model {name!r}; {remedy}")
        return model

    def describe(self, name: str) -> list[dict[str, Any]]:
        """Each version's number, aliases, time, family and test metrics, the deciding one first."""
        aliases = self._require(name).aliases
        return [
            {
                "version": int(version.version),
                "aliases": sorted(
                    alias for alias in aliases if int(aliases[alias]) == int(version.version)
                ),
                "created": version.creation_timestamp / 1000,
                "family": version.tags.get(_FAMILY),
                "test": json.loads(version.tags.get(_TEST, "{}")),
                "comparison": json.loads(version.tags.get(_COMPARISON, "null")),
                "refit": _REFIT in version.tags,
                "passed_gates": version.tags.get(_ELIGIBLE) == "true",
            }
            for version in self._versions(name)
        ]

    def note_comparison(self, name: str, version: int, comparison: Comparison) -> None:
        with self._errors():
            text = json.dumps(comparison)
            self._client.set_model_version_tag(name, str(version), _COMPARISON, text)

    def _run(self, name: str) -> SweepRun:
        if name not in self._runs:
            self._runs[name] = SweepRun(self._client, name, lambda: self._experiment(name))
        return self._runs[name]

    def log(self, trial: Trial, ended: bool) -> None:
        with self._errors():
            self._run(trial.context.config.name).update(trial, ended)

    def abandon(self, name: str, interrupted: bool) -> None:
        """End the runs of a sweep that registers nothing, if the registry still answers."""
        with contextlib.suppress(RunError), self._errors():
            self._run(name).abandon("KILLED" if interrupted else "FAILED")

    def register(
        self, name: str, files: Files, report: dict[str, Any], trials: Iterable[Trial] = ()
    ) -> int:
        """A run with its trials, and a version. The same winner again keeps its version."""
        best = report["best"]
        passed = all(gate["passed"] for gate in report["gates"])
        trained = files.get(WEIGHTS) or files[ESTIMATOR]
        run = self._run(name)
        key = f"{best['trial']}/{checksum(trained)}"
        with self._unless("RESOURCE_ALREADY_EXISTS"):
            self._client.create_registered_model(name)
        with self._errors():
            same = [
                version
                for version in self._versions(name)
                if _SERVABLE in version.tags and version.tags.get(_TRIAL) == key
            ]
            if same:
                if run.has_started:
                    run.finish(report, trials)
                self._client.set_model_version_tag(
                    name, same[-1].version, _ELIGIBLE, json.dumps(passed)
                )
                return int(same[-1].version)
            run_id = run.info.run_id
            source = self._upload(run.info, files)
            run.finish(report, trials)
            test = report["metrics"]["test"]
            deciding_first = sorted(test, key=lambda metric: metric != report["metric"])
            tags = {
                _TRIAL: key,
                _ELIGIBLE: json.dumps(passed),
                _FAMILY: best["family"],
                _TEST: json.dumps({metric: test[metric] for metric in deciding_first}),
                _SERVABLE: "true",
            }
            if report.get("refit"):
                tags[_REFIT] = "the run's metrics are those of the model before its refit"
            if "positive_class" in report:
                tags[_POSITIVE_CLASS] = report["positive_class"]
            return int(self._client.create_model_version(name, source, run_id, tags).version)

    def _experiment(self, name: str) -> str:
        """MLflow keeps the name of a deleted one, so the next is `name (2)`."""
        title = name
        number = 1
        while True:
            with self._unless("RESOURCE_ALREADY_EXISTS"):
                self._client.create_experiment(title, self._files and _as_uri(self._files))
            experiment = self._client.get_experiment_by_name(title)
            assert experiment is not None
            if experiment.lifecycle_stage == "active":
                return str(experiment.experiment_id)
            number += 1
            title = f"{name} ({number})"

    def _upload(self, run: "RunInfo", files: Files) -> str:
        """Returns where to. A local folder that the experiment names may be gone by now."""
        if self._files and storage.is_local(run.artifact_uri.removeprefix("file://")):
            folder = f"{self._files}/{_model_folder(run.run_id)}"
            _write_files(folder, files)
            return _as_uri(folder)
        with tempfile.TemporaryDirectory() as folder:
            _write_files(folder, files)
            self._client.log_artifacts(run.run_id, folder, "model")
        return f"{run.artifact_uri}/model"

    def _download(self, version: "ModelVersion") -> Files:
        """From beside a SQLite file wherever that lies now, so that its folder may be moved."""
        from mlflow.artifacts import download_artifacts

        source = str(version.source)
        below = _model_folder(str(version.run_id))
        was_beside = source.startswith("file:") and source.endswith(f"/{_ARTIFACTS}/{below}")
        if self._beside and was_beside:
            source = _as_uri(f"{self._beside}/{below}")
        with tempfile.TemporaryDirectory() as folder:
            path = download_artifacts(
                source, dst_path=folder, tracking_uri=self._client.tracking_uri
            )
            return files_in(Path(path))

    def load(self, name: str, which: str | int, store: str | AnyStore | None = None) -> SavedModel:
        """By alias or by version."""
        version = self._find(name, which)
        with self._errors():
            files = self._download(version)
        return SavedModel(files, int(version.version), store, self._store_of(files))

    def _store_of(self, files: Files) -> str:
        """Where a version's store lies. A sweep's folder may have moved with both."""
        recorded: str = json.loads(files[FACTS])["store"]
        if self._beside is None or not storage.is_local(recorded) or storage.is_folder(recorded):
            return recorded
        beside = storage.join(storage.parent(self._beside), STORE)
        return beside if storage.is_folder(beside) else recorded

    def _find(self, name: str, which: str | int) -> "ModelVersion":
        aliases = self._require(name).aliases
        versions = {int(version.version): version for version in self._versions(name)}
        number = int(which) if str(which).isdecimal() else int(aliases.get(which, 0))
        if number not in versions:
            remedy = suggest(which, [*aliases, *map(str, versions)])
            raise StoreError(f"{name} has no alias or version {which!r}; {remedy}")
        if _TRIAL not in versions[number].tags:
            raise StoreError(
                f"Version {number} of {name} was not made by raydata. Load it with MLflow."
            )
        return versions[number]

    def names(self) -> list[str]:
        with self._errors():
            return [model.name for model in self._client.search_registered_models(max_results=1000)]

    def pin(self, name: str, number: int, files: Files, store: str) -> None:
        """Make a version's store keep what it reads. `store` is where that may have moved to."""
        if stores.pin(files, number, self._store_of(files), store):
            with self._errors():
                self._client.set_model_version_tag(name, str(number), _PINNED, "true")

    def pin_earlier(self, name: str, store: str) -> None:
        """A release's versions have no pins, and a store that was made anew has lost them."""
        model = self._model(name)
        with_aliases = set(map(int, model.aliases.values())) if model else set()
        for version in self._versions(name):
            number = int(version.version)
            if _TRIAL in version.tags and (_PINNED not in version.tags or number in with_aliases):
                # Its files, its store or the code of its kind may be out of reach.
                with contextlib.suppress(RaydataError, KeyError), self._errors():
                    self.pin(name, number, self._download(version), store)

    def _require_usable(self, name: str, number: int, store: str | None) -> None:
        """This runs none of the version's code, so it may be asked where that is not installed."""
        version = self._find(name, number)
        try:
            with self._errors():
                files = self._download(version)
        except RunError as error:
            raise StoreError(
                f"Version {number} of {name} cannot predict, as its files cannot be read from "
                f"{redact(str(version.source))}. Put them back, or choose another with --promote."
            ) from error
        trained = files.get(WEIGHTS) or files.get(ESTIMATOR, b"")
        is_whole = version.tags[_TRIAL].endswith(f"/{checksum(trained)}")
        if not (is_whole and {FACTS, CODE} <= files.keys()):
            raise StoreError(
                f"Version {number} of {name} cannot predict, as its files in "
                f"{redact(str(version.source))} are damaged. Put them back, or choose another with "
                "--promote."
            )
        stores.require_kept(files, number, store or self._store_of(files))

    @contextlib.contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        with self._errors(), locked(self._client, name):
            yield

    def _earlier(self, name: str, alias: str) -> list[int]:
        return list(json.loads(self._require(name).tags.get(f"raydata.earlier.{alias}", "[]")))

    def _point(self, name: str, alias: str, version: int, earlier: list[int]) -> None:
        with self._errors():
            self._client.set_registered_model_alias(name, alias, str(version))
            self._client.set_registered_model_tag(
                name, f"raydata.earlier.{alias}", json.dumps(earlier[-200:])
            )

    def promote(
        self, name: str, alias: str, version: int, expected: int | None, store: str | None = None
    ) -> bool:
        """Move the alias, unless its holder is no longer the `expected` one.

        `store` is where the version's store has moved to.
        """
        known = {row["version"]: row for row in self.describe(name)}
        if version not in known:
            raise ConfigError(
                f"{name} has no version {version}; {suggest(version, map(str, known))}"
            )
        if not known[version]["passed_gates"]:
            raise ConfigError(
                f"Version {version} of {name} missed a gate. Change the gate, and sweep again."
            )
        self._require_usable(name, version, store)
        with self._lock(name):
            if self.holder(name, alias) != expected:
                return False
            if expected != version:
                earlier = self._earlier(name, alias)
                if expected is not None:
                    earlier.append(expected)
                self._point(name, alias, version, earlier)
            return True

    def roll_back(self, name: str, alias: str, store: str | None = None) -> int:
        """Give the alias back to the last version that had it and still passes the gates."""
        checked = None
        while True:
            with self._lock(name):
                passing = {row["version"] for row in self.describe(name) if row["passed_gates"]}
                earlier = [old for old in self._earlier(name, alias) if old in passing]
                if not earlier:
                    raise ConfigError(
                        f"No version had {name}@{alias} before. Choose one with --promote."
                    )
                if earlier[-1] == checked:
                    self._point(name, alias, earlier[-1], earlier[:-1])
                    return earlier[-1]
            checked = earlier[-1]
            self._require_usable(name, checked, store)  # it may take longer than a lock lasts


def _model_folder(run_id: str) -> str:
    """Where MLflow puts the model of a run, beneath the folder of its experiment."""
    return f"{run_id}/artifacts/model"


def _write_files(folder: str, files: Files) -> None:
    for path, content in files.items():
        storage.write_bytes(storage.join(folder, path), content)


def _as_uri(location: str) -> str:
    return Path(location).as_uri() if storage.is_local(location) else location


def _create_database(file: Path) -> None:
    """Under another name first, since MLflow cannot finish tables that are half made."""
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory(prefix=f".{file.name}-", dir=file.parent) as folder:
        uri = f"{SQLITE}{folder}/{DATABASE}"
        MlflowClient(uri, uri).search_registered_models(max_results=1)
        os.replace(sqlite_file(uri), file)
