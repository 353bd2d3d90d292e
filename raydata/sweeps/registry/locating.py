"""Where a registry is."""

import re

from raydata.core.cluster import runtime
from raydata.core.errors import ConfigError
from raydata.core.io import storage
from raydata.core.io.secrets import expand

DATABASE = "mlflow.db"
SQLITE = "sqlite:///"


def registry_uri(given: str, base: str | None = None) -> str:
    """A URI from a URI, a SQLite file, or a sweep's output folder."""
    given = expand(given, "registry_uri")
    if re.fullmatch(r"databricks(-uc)?(://.*)?|uc:.+", given):
        raise ConfigError(
            "A Databricks registry is not supported. Give an MLflow server, a database or a folder."
        )
    if "://" in given.removeprefix(SQLITE):
        return given
    path = storage.absolute(given.removeprefix(SQLITE), base)
    is_file = given.startswith(SQLITE) or path.endswith((".db", ".sqlite", ".sqlite3"))
    return SQLITE + (path if is_file else storage.join(path, DATABASE))


def is_database(uri: str) -> bool:
    """A database keeps no files, as a server does."""
    return bool(re.match(r"(sqlite|postgresql|mysql|mssql)(\+\w+)?://", uri))


def sqlite_file(uri: str) -> str:
    return uri.removeprefix(SQLITE).partition("?")[0]


def lasting_registry_uri(given: str | None, out: str, base: str | None) -> str:
    """The registry of a sweep, unless its models would vanish with a Ray job's working folder."""
    uri = registry_uri(given or out, base)
    if uri.startswith((SQLITE, "file://")):
        path = sqlite_file(uri).removeprefix("file://")
        runtime.require_lasting(path, "registry_uri" if given else "--out")
    elif is_database(uri):
        runtime.require_lasting(out, "--out")
    return uri
