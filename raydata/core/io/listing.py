"""From a file, a folder or a glob to the files that it means."""

import re
from typing import NamedTuple

from raydata.core.errors import InputError
from raydata.core.io import storage, uris
from raydata.core.io.storage import File

#: The file that marks a folder as raydata's.
MARKER = ".raydata"

_WILDCARD = re.compile(r"\*|\?(?!\w+=)|\[[^]/]+\]")
_INNER_STARS = re.compile(r"(?<=[^/])\*\*+|\*\*+(?=[^/])")
# What file managers, Spark and Hadoop leave beside data.
_HIDDEN = re.compile(r"(^|/)(\.[^/]|__MACOSX/|_temporary/|_(SUCCESS|(common_)?metadata)$)")


class Listing(NamedTuple):
    root: str  # the folder that relative names start from
    files: list[File]


def expand(pattern: str) -> Listing:
    """The visible files that `pattern` names, in order of their paths."""
    if file := storage.stat(pattern):
        return Listing(storage.parent(pattern), [file])
    if storage.is_folder(pattern):
        root = pattern
        matcher = re.compile(".*", re.DOTALL)
        recursive = True
    elif _WILDCARD.search(pattern) and not uris.is_http(pattern):
        root = before_wildcards(pattern)
        glob = storage.relative(pattern, root)
        matcher = glob_to_regex(glob)
        recursive = "/" in glob or "**" in glob
    else:
        raise InputError(f"{pattern} does not exist. Check the path.")
    found = storage.list_files(root, recursive)
    # raydata's own output, as when the store lies inside the folder that it was made from.
    marked = (storage.parent(file.uri) for file in found if storage.name(file.uri) == MARKER)
    outputs = tuple(f"{storage.relative(folder, root)}/" for folder in marked if folder != root)
    files = []
    for file in found:
        name = storage.relative(file.uri, root)
        if matcher.fullmatch(name) and not _HIDDEN.search(name) and not name.startswith(outputs):
            files.append(file)
    if not files:
        raise InputError(f"{pattern} matches no files. Check the path.")
    return Listing(root, files)


def before_wildcards(pattern: str) -> str:
    """The folder in which a glob starts. A path that is no glob stays as it is."""
    while _WILDCARD.search(pattern) and not storage.is_folder(pattern):
        pattern = storage.parent(pattern)
    return pattern


def glob_to_regex(glob: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    if stars := _INNER_STARS.search(glob):  # as in `**.csv`, which fsspec refuses
        before = glob[: stars.start()]
        after = glob[stars.end() :]
        near, far = (glob_to_regex(before + middle + after) for middle in ("*", "*/**/*"))
        return re.compile(f"{near.pattern}|{far.pattern}")
    return re.compile(glob_translate(glob))
