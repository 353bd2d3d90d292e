"""The packages that a saved model needs."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata

#: raydata has a line of its own, and Ray only lends its pickler.
_NOT_PINNED = ("raydata", "ray")


@functools.cache
def _providers() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    """The installed distributions that these modules come from."""
    tops = {module.partition(".")[0] for module in modules} - set(_NOT_PINNED)
    names = {name for top in tops for name in _providers().get(top, ())}
    return {name: _version(name) for name in sorted(names)}


def _version(name: str) -> str:
    try:
        return metadata.version(name).partition("+")[0]  # an index has no `+cpu`
    except metadata.PackageNotFoundError:
        return ""


def are_installed(versions: Mapping[str, str]) -> bool:
    return all(_version(name) == version for name, version in versions.items())


def requirements(extras: Sequence[str], versions: Mapping[str, str]) -> list[str]:
    """Lines for pip. raydata is taken from where it was installed from."""
    own = metadata.distribution("raydata")
    name = f"raydata[{','.join(extras)}]" if extras else "raydata"
    origin = json.loads(own.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        first = f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    elif origin:
        first = f"{name} @ {origin['url']}"
    else:
        first = f"{name}=={own.version}"
    return [first, *(f"{package}=={version}" for package, version in versions.items())]
