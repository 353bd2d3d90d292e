"""Paths and URIs as text. A URI's query holds options, and goes with every path made from it."""

import os
import posixpath
import re
from urllib.parse import unquote

from raydata.core.io import secrets

_HTTP = re.compile(r"(https?://)([^?]*)(.*)", re.DOTALL)
# Elsewhere a question mark may be a wildcard, or part of a name.
_URI = re.compile(r"([a-zA-Z][\w+.-]+://)(.*?)(\?\w[\w-]*=.*|)", re.DOTALL)
# What a name may hold and a URL's path reads as something else; S3 takes `+` for a space. The
# HTTP client quotes the rest.
_ESCAPES = {"%": "%25", "#": "%23", "?": "%3F", "+": "%2B"}
_QUOTING = str.maketrans(_ESCAPES)
_ESCAPE = re.compile("|".join(_ESCAPES.values()))


def split(uri: str) -> tuple[str, str, str]:
    """The scheme with its `://`, the path, and the query with its `?`. A local path has neither."""
    if "://" not in uri:  # an ingest asks this of every file, many times
        return "", uri, ""
    match = _HTTP.fullmatch(uri) or _URI.fullmatch(uri)
    return (match[1], match[2], match[3]) if match else ("", uri, "")


def absolute(uri: str | os.PathLike[str], base: str | None = None) -> str:
    """`uri` as an absolute path, or as a URI without its secrets.

    A relative path starts at `base`, or at the working directory.
    """
    scheme, path, query = split(secrets.conceal(os.fspath(uri).removeprefix("file://")))
    if scheme:
        return scheme + path.rstrip("/") + query
    path = os.path.expanduser(path)
    return os.path.abspath(path) if base is None or os.path.isabs(path) else join(base, path)


def is_local(uri: str) -> bool:
    return "://" not in uri or _URI.fullmatch(uri) is None


def is_http(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def join(folder: str, *names: str) -> str:
    """`names` are as a filesystem has them, and never quoted."""
    scheme, path, query = split(folder)
    if is_http(folder):
        names = tuple(name.translate(_QUOTING) for name in names)
    return scheme + posixpath.normpath(posixpath.join(path, *names)) + query


def parent(uri: str) -> str:
    return join(uri, "..")


def name(uri: str) -> str:
    return posixpath.basename(split(uri)[1])


def relative(uri: str, folder: str) -> str:
    """The path from `folder` to `uri`; all of `uri` if they are on different filesystems."""
    scheme, path, _ = split(uri)
    folder_scheme, start, _ = split(folder)
    if scheme != folder_scheme:
        return scheme + path
    if path.startswith(f"{start}/"):
        return as_name(path[len(start) + 1 :], uri)
    return as_name(posixpath.relpath(f"/{path}", f"/{start}"), uri)


def as_name(part: str, uri: str) -> str:
    """A part of the path of `uri`, as it was before `join` quoted it."""
    return _ESCAPE.sub(lambda match: unquote(match[0]), part) if is_http(uri) else part
