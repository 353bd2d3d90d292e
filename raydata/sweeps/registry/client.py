"""Runs, versions and aliases in MLflow."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict

from filelock import FileLock

from raydata.core.errors import ConfigError, RunError, StoreError, suggest
from raydata.core.io import storage
from raydata.core.io.secrets import redact
from raydata.core.order.hashing import checksum
from raydata.sweeps.config import check_name
from raydata.sweeps.registry.locating import (
    DATABASE,
    SQLITE,
    is_database,
    registry_uri,
    sqlite_file,
)
from raydata.sweeps.registry.locks import locked, unless
from raydata.sweeps.registry.runs import SweepRun
from raydata.sweeps.registry.saved import ESTIMATOR, WEIGHTS, Files, SavedModel, files_in
from raydata.sweeps.train.trials import Trial

_ARTIFACTS = "artifacts"
_COMPARISON = "raydata.comparison"
_POSITIVE_CLASS = "raydata.positive_class"
_TRIAL = "raydata.trial"
_ELIGIBLE = "raydata.passed_gates"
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


def split_reference(model: str) -> tuple[str, str | None]:
    name, _, which = model.partition("@")
    try:
        return check_name(name), which or None
    except ValueError as error:
        raise ConfigError(f"{error}.") from error


def find_registry(name: str, given: str | os.PathLike[str] | None) -> "Registry":
    """The one given, else that of the default output folder, else that of the environment."""
    ambient = os.environ.get("MLFLOW_REGISTRY_URI") or os.environ.get("MLFLOW_TRACKING_URI")
    if not given and (os.path.isfile(f"runs/{name}/{DATABASE}") or not ambient):
        given = f"runs/{name}"
    uri = registry_uri(os.fspath(given or ambient or ""))
    if uri.startswith(SQLITE) and not os.path.isfile(sqlite_file(uri)):
        raise StoreError(
            f"There is no registry at {uri.removeprefix(SQLITE)}. Give the sweep's output folder "
            "or its `registry_uri` with --registry."
        )
    return Registry(uri)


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
        self._beside = None
        self._runs: dict[str, SweepRun] = {}
        #: Where new versions keep their files, unless a server decides that.
        self._files = _as_uri(storage.join(out, _ARTIFACTS)) if out and is_database(uri) else None
        with self._errors(), contextlib.ExitStack() as stack:
            if uri.startswith(SQLITE):
                file = Path(sqlite_file(uri))
                file.parent.mkdir(parents=True, exist_ok=True)
                self._files = self._beside = (file.parent / _ARTIFACTS).as_uri()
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
        with self._errors(), unless(code):
            yield

    def _model(self, name: str) -> Any:
        with self._unless("RESOURCE_DOES_NOT_EXIST"):
            return self._client.get_registered_model(name)
        return None

    def has(self, name: str) -> bool:
        return self._model(name) is not None

    def _versions(self, name: str) -> list[Any]:
        found: list[Any] = []
        page: Any = None
        with self._errors():
            while page is None or page.token:
                page = self._client.search_model_versions(
                    f"name = '{name}'", page_token=page and page.token
                )
                found += page
        return sorted(found, key=lambda version: int(version.version))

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

    def _require(self, name: str) -> Any:
        model = self._model(name)
        if model is None:
            with self._errors():
                names = [model.name for model in self._client.search_registered_models()]
            remedy = suggest(name, names) if names else "run a sweep first"
            raise StoreError(f"{self.uri} has no model {name!r}; {remedy}")
        return model

    def describe(self, name: str) -> list[dict[str, Any]]:
        """Each version's number, aliases, time, family and test metrics, the deciding one first."""
        aliases = self._require(name).aliases
        return [
            {
                "version": int(one.version),
                "aliases": sorted(
                    a for a, version in aliases.items() if int(version) == int(one.version)
                ),
                "created": one.creation_timestamp / 1000,
                "family": one.tags.get("raydata.family"),
                "test": json.loads(one.tags.get("raydata.test", "{}")),
                "comparison": json.loads(one.tags.get(_COMPARISON, "null")),
                "passed_gates": one.tags.get(_ELIGIBLE) == "true",
            }
            for one in self._versions(name)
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
            servable = (one for one in self._versions(name) if _SERVABLE in one.tags)
            same = [one for one in servable if one.tags.get(_TRIAL) == key]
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
            tags = {_TRIAL: key, _ELIGIBLE: json.dumps(passed), "raydata.family": best["family"]}
            test = sorted(report["metrics"]["test"].items(), key=lambda m: m[0] != report["metric"])
            tags |= {"raydata.test": json.dumps(dict(test)), _SERVABLE: "true"}
            if "positive_class" in report:
                tags[_POSITIVE_CLASS] = report["positive_class"]
            return int(self._client.create_model_version(name, source, run_id, tags).version)

    def _experiment(self, name: str) -> str:
        """MLflow keeps the name of a deleted one, so the next is `name (2)`."""
        title = name
        number = 1
        while True:
            with self._unless("RESOURCE_ALREADY_EXISTS"):
                self._client.create_experiment(title, self._files)
            found: Any = self._client.get_experiment_by_name(title)
            if found.lifecycle_stage == "active":
                return str(found.experiment_id)
            number += 1
            title = f"{name} ({number})"

    def _upload(self, run: Any, files: Files) -> str:
        """Returns where to. A local folder that the experiment names may be gone by now."""
        root = run.artifact_uri
        if self._files and storage.is_local(root.removeprefix("file://")):
            root = f"{self._files}/{run.run_id}/artifacts"
        with tempfile.TemporaryDirectory() as folder:
            for path, content in files.items():
                storage.write_bytes(storage.join(folder, path), content)
            self._repository(root).log_artifacts(folder, "model")
        return f"{root}/model"

    def _repository(self, uri: str) -> Any:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(uri, tracking_uri=self._client.tracking_uri)

    def _download(self, version: Any, folder: str) -> Path:
        """From beside a SQLite file wherever that lies now, so that its folder may be moved."""
        root = version.source.removesuffix("/model")
        own = f"{version.run_id}/artifacts"
        if self._beside and root.startswith("file:") and root.endswith(f"/{_ARTIFACTS}/{own}"):
            root = f"{self._beside}/{own}"
        return Path(self._repository(root).download_artifacts("model", folder))

    def load(self, name: str, which: str | int, store: str | None = None) -> SavedModel:
        """By alias or by version."""
        aliases = self._require(name).aliases
        versions = {int(one.version): one for one in self._versions(name)}
        number = int(which) if str(which).isdecimal() else int(aliases.get(which, 0))
        if number not in versions:
            remedy = suggest(which, [*aliases, *map(str, versions)])
            raise StoreError(f"{name} has no alias or version {which!r}; {remedy}")
        if _TRIAL not in versions[number].tags:
            raise StoreError(
                f"Version {number} of {name} was not made by raydata. Load it with MLflow."
            )
        with self._errors(), tempfile.TemporaryDirectory() as folder:
            files = files_in(self._download(versions[number], folder))
        return SavedModel(files, number, store)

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

    def promote(self, name: str, alias: str, version: int, expected: int | None) -> bool:
        """Move the alias, unless its holder is no longer the `expected` one."""
        known = {one["version"]: one for one in self.describe(name)}
        if version not in known:
            raise ConfigError(
                f"{name} has no version {version}; {suggest(version, map(str, known))}"
            )
        if not known[version]["passed_gates"]:
            raise ConfigError(
                f"Version {version} of {name} missed a gate. Change the gate, and sweep again."
            )
        with self._lock(name):
            if self.holder(name, alias) != expected:
                return False
            if expected != version:
                earlier = self._earlier(name, alias)
                if expected is not None:
                    earlier.append(expected)
                self._point(name, alias, version, earlier)
            return True

    def roll_back(self, name: str, alias: str) -> int:
        """Give the alias back to the last version that had it and still passes the gates."""
        with self._lock(name):
            passing = {one["version"] for one in self.describe(name) if one["passed_gates"]}
            earlier = [old for old in self._earlier(name, alias) if old in passing]
            if not earlier:
                raise ConfigError(
                    f"No version had {name}@{alias} before. Choose one with --promote."
                )
            self._point(name, alias, earlier[-1], earlier[:-1])
            return earlier[-1]


def _as_uri(location: str) -> str:
    return Path(location).as_uri() if storage.is_local(location) else location


def _create_database(file: Path) -> None:
    """Under another name first, since MLflow cannot finish tables that are half made."""
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory(prefix=f".{file.name}-", dir=file.parent) as folder:
        uri = f"{SQLITE}{folder}/{DATABASE}"
        MlflowClient(uri, uri).search_registered_models(max_results=1)
        os.replace(sqlite_file(uri), file)
