"""GR00T's `modality.json`, which names the parts of a dataset's vectors, and its cameras."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from raydata.core.errors import ConfigError
from raydata.core.io.storage import File
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.keys import TASK_INDEX
from raydata.kinds.episodes.readers import checks

#: The keys that hold a group's parts, unless a part has an `original_key`.
_VECTORS = {"state": "observation.state", "action": "action"}
_JOIN = re.compile(r"\s+\+\s+")


def read_aliases(uri: str, sources: list[File]) -> dict[str, str]:
    """For each of GR00T's names, such as `state.left_arm`, the key or the slice that it means."""
    content = checks.read_json(uri, sources)
    with checks.understanding(uri):
        return dict(_aliases(content))


def _aliases(content: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for group, usual_key in _VECTORS.items():
        for name, entry in (content.get(group) or {}).items():
            start = checks.whole_number(entry["start"], f"{group}.{name}.start")
            end = checks.whole_number(entry["end"], f"{group}.{name}.end", lowest=start)
            if end > start:  # some robots list a limb that they do not have
                yield f"{group}.{name}", f"{_original_key(entry, usual_key)}[{start}:{end}]"
    for name, entry in (content.get("video") or {}).items():
        yield f"video.{name}", _original_key(entry, f"observation.images.{name}")
    for name, entry in (content.get("annotation") or {}).items():
        key = _original_key(entry, f"annotation.{name}")
        yield f"annotation.{name}", "task" if key == TASK_INDEX else key


def _original_key(entry: Mapping[str, Any], usual_key: str) -> str:
    return checks.text(entry.get("original_key") or usual_key, "original_key")


def resolved(config: EpisodesConfig, aliases: Mapping[str, str]) -> EpisodesConfig:
    """With the dataset's own keys and slices in place of the aliases in `rename`."""
    if not aliases:
        return config
    rename: dict[str, str] = {}
    for old, new in config.rename.items():
        meant = " + ".join(aliases.get(term, term) for term in _JOIN.split(old))
        if rename.setdefault(meant, new) != new:
            raise ConfigError(f"`rename` calls {meant} {rename[meant]!r} and {new!r}. Keep one.")
    return config.model_copy(update={"rename": rename})
