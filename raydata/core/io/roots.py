"""Confines what is read for a client of a server to the places that its operator has named.

Storage asks before every look, listing and request, so it makes no difference whether a client
names a file, or a file that the client chose does.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from urllib.parse import unquote

from raydata.core.errors import InputError
from raydata.core.io import secrets, uris

#: Folders and URL prefixes, as `uris.absolute` gives them. None where nothing is confined.
Roots = tuple[str, ...] | None

_roots: ContextVar[Roots] = ContextVar("roots", default=None)
#: What some server takes for the folder above, also if it decodes twice or cuts at a semicolon.
_UPWARDS = re.compile(r"(^|[/\\])\.\.([/\\;#?\s\0]|$)")


class OutsideRoots(InputError):
    """A request leads to a place that the server may not read for it."""


def current() -> Roots:
    return _roots.get()


@contextlib.contextmanager
def confined(roots: Iterable[str] | None) -> Iterator[None]:
    """Holds for this thread, for those that it starts with `in_thread`, and in its sandboxes."""
    token = _roots.set(None if roots is None else tuple(roots))
    try:
        yield
    finally:
        _roots.reset(token)


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """A temporary folder, which counts as a root while it lasts."""
    roots = current()
    with (
        tempfile.TemporaryDirectory() as folder,
        confined(None if roots is None else (*roots, folder)),
    ):
        yield folder


def require(uri: str) -> None:
    """The refusal is the same whether or not there is anything at `uri`."""
    roots = current()
    if roots is None or any(_is_beneath(uri, root) for root in roots):
        return
    raise OutsideRoots(
        f"{secrets.redact(uri)!r} leads outside of the places that this server may read. Send the "
        "file's bytes, or have the place added to the server's `roots`."
    )


def require_links_inside(folder: str, *, recursive: bool) -> None:
    """For whatever walks a local folder, and follows the links that it finds there."""
    if current() is None or not uris.is_local(folder):
        return
    require(folder)
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:
            folders.clear()
            continue
        visited.add(real_parent)
        for name in (*folders, *files):
            path = os.path.join(parent, name)
            if os.path.islink(path):
                require(path)
        if not recursive:
            return


def _is_beneath(uri: str, root: str) -> bool:
    if "\0" in uri or uris.is_local(uri) != uris.is_local(root):
        return False
    if uris.is_local(uri):
        return _starts_with(os.path.realpath(uri), os.path.realpath(root))
    scheme, path, query = uris.split(uri)
    root_scheme, root_path, root_query = uris.split(root)
    if scheme != root_scheme or _UPWARDS.search(unquote(unquote(path))):
        return False
    if not uris.is_http(uri):
        # The query of a bucket's URI can name another endpoint.
        return query == root_query and _starts_with(path, root_path)
    host, _, name = path.partition("/")
    root_host, _, prefix = root_path.partition("/")
    return host == root_host and _starts_with(unquote(f"/{name}"), unquote(f"/{prefix}"))


def _starts_with(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
