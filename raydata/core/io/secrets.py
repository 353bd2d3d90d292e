"""Keeps passwords and tokens out of logs, reports and notices."""

import os
import re
from collections.abc import Iterable
from typing import Any

from raydata.core.errors import ConfigError

_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s@]*:\S*|[^/\s]+)@")
_PARAMETERS = re.compile(r"(?i)([?&][\w-]*(?:token|secret|password|key|sig)[\w-]*=)[^&\s]+")


def expand(text: str, key: str) -> str:
    """`${NAME}` from the environment."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ConfigError(f"`{key}` names ${{{match[1]}}}, which is not set. Set it.")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", value, text)


def redact(value: Any, urls: Iterable[str] = ()) -> Any:
    """JSON without the credentials of any URL, and with only the scheme of each of `urls`."""
    urls = tuple(urls)
    if isinstance(value, dict):
        return {redact(key, urls): redact(member, urls) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [redact(member, urls) for member in value]
    if not isinstance(value, str):
        return value
    for url in urls:
        value = value.replace(url, scheme_of(url))
    return _PARAMETERS.sub(r"\1...", _CREDENTIALS.sub("...@", value))


def scheme_of(url: str) -> str:
    return f"{match[0]}..." if (match := re.match(r"\w+://", url)) else "..."
