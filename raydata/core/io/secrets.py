"""Keeps passwords and tokens out of stores, batches, logs, reports and notices.

A URI's secrets are taken out where it enters raydata, and a placeholder stands in for each:
`s3://KEY:SECRET@bucket/a` becomes `s3://hidden-3f9c01d2a7b4@bucket/a`. Only the call that opens a
connection puts them back. They are kept in memory, and reach other processes inside a `Carried`.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from raydata.core.errors import ConfigError
from raydata.core.order.hashing import digest

_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s@]*:\S*|[^/\s]+)@")
_PARAMETERS = re.compile(
    r"(?i)([?&][\w-]*(?:token|secret|password|key|sig|credential)[\w-]*=)([^&\s]+)"
)
# A password may hold a slash or an @, but a port is none. In HTTP a lone name is often a token.
_LOGIN = re.compile(
    r"[\w+.-]+://(?P<pair>[^/:?\[]*:(?!\d+[/?])[^@]*(?:@[^/@?]*)*)@|https?://(?P<lone>[^/?]+)@"
)
_PLACEHOLDER = re.compile(r"hidden-[0-9a-f]{12}")
_HOST = re.compile(r"://(?:[^/?]*@)?([^/?]*)")

#: By host and placeholder. A secret never goes to another host than the one it was given for.
_kept: dict[tuple[str, str], str] = {}


def conceal(uri: str) -> str:
    """`uri` with a placeholder for each of its secrets, which are kept for `reveal`."""
    if "://" not in uri:
        return uri
    found = {}

    def placeholder(secret: str, *name: str) -> str:
        if _PLACEHOLDER.fullmatch(secret):
            return secret
        found[text := f"hidden-{digest(*name)[:12]}"] = secret
        return text

    def parameter(match: re.Match[str]) -> str:
        # `key=a` and `key=b` may be two files. A password's hash, though, could be guessed.
        value = "" if "password" in match[1].lower() else match[2]
        return match[1] + placeholder(match[2], match[1][1:], value)

    if match := _LOGIN.match(uri):
        start, stop = match.span("pair" if match["pair"] else "lone")
        login = uri[start:stop].replace("/", "%2F").replace("@", "%40")
        uri = uri[:start] + placeholder(login, login.partition(":")[0]) + uri[stop:]
    path, mark, query = uri.partition("?")
    uri = path + _PARAMETERS.sub(parameter, mark + query)
    _kept.update({(_host(uri), text): secret for text, secret in found.items()})
    return uri


def reveal(uri: str) -> str:
    """`uri` with its secrets. An unknown login is left out, so that the environment's is used."""
    host = _host(uri)
    uri = _PLACEHOLDER.sub(lambda match: _kept.get((host, match[0]), match[0]), uri)
    return re.sub(f"://{_PLACEHOLDER.pattern}@", "://", uri, count=1)


def lacks_secret(uri: str) -> bool:
    """Whether `uri` had a secret that this process was never given."""
    return any(key not in _kept for key in _keys(uri))


def _host(uri: str) -> str:
    return match[1] if (match := _HOST.search(uri)) else ""


def _keys(uri: str) -> list[tuple[str, str]]:
    return [(_host(uri), text) for text in _PLACEHOLDER.findall(uri)]


class Carried:
    """Pickle one with the work for another process, and that process has the secrets too.

    It holds those of `uris`, or else all that are known when it is pickled. Never store it.
    """

    def __init__(self, uris: Iterable[str] | None = None) -> None:
        self._keys = None if uris is None else [key for uri in uris for key in _keys(uri)]

    def __getstate__(self) -> Any:
        keys = list(_kept) if self._keys is None else self._keys
        return self._keys, {key: _kept[key] for key in keys if key in _kept}

    def __setstate__(self, state: Any) -> None:
        self._keys, secrets = state
        _kept.update(secrets)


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
