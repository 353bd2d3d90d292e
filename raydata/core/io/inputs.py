"""The user's input files: which ones a pattern names, and which encoding a text is in."""

import codecs
import itertools
import re
from typing import NamedTuple

from braceexpand import braceexpand

from raydata.core.errors import InputError
from raydata.core.io import storage, uris
from raydata.core.io.storage import File

#: The file that marks a folder as raydata's.
MARKER = ".raydata"

_WILDCARD = re.compile(r"\*|\?(?!\w+=)|\[[^]/]+\]")
_BRACES = re.compile(r"(?<!\$)\{[^{}]*(,|\.\.)[^{}]*\}")
_MAX_BRACE_PATHS = 1_000_000
_INNER_STARS = re.compile(r"(?<=[^/])\*\*+|\*\*+(?=[^/])")
# What file managers, Excel, Spark and Hadoop leave beside data.
_HIDDEN = re.compile(r"(^|/)(\.[^/]|~\$|__MACOSX/|_temporary/|_(SUCCESS|(common_)?metadata)$)")


class FileListing(NamedTuple):
    root: str  # the folder that relative names start from
    files: list[File]


def expand(pattern: str) -> FileListing:
    """List the files that a path, a folder or a glob names, except for hidden ones.

    The result has the `files`, in the order of their paths, and their common `root`.
    """
    if file := storage.stat(pattern):
        return FileListing(storage.parent(pattern), [file])
    if storage.is_folder(pattern):
        root = pattern
        matcher = re.compile(".*", re.DOTALL)
        recursive = True
    elif _BRACES.search(pattern):
        return _expand_braces(pattern)
    elif _WILDCARD.search(pattern) and not uris.is_http(pattern):
        root = before_wildcards(pattern)
        glob = storage.relative(pattern, root)
        matcher = glob_to_regex(glob)
        recursive = "/" in glob or "**" in glob
    else:
        raise InputError(f"{pattern} does not exist. Check the path.")
    listed = storage.list_files(root, recursive)
    # raydata's own output, as when the store lies inside the folder that it was made from.
    marked = (storage.parent(file.uri) for file in listed if storage.name(file.uri) == MARKER)
    outputs = tuple(f"{storage.relative(folder, root)}/" for folder in marked if folder != root)
    files = []
    for file in listed:
        name = storage.relative(file.uri, root)
        if matcher.fullmatch(name) and not _HIDDEN.search(name) and not name.startswith(outputs):
            files.append(file)
    if not files:
        raise InputError(f"{pattern} matches no files. Check the path.")
    return FileListing(root, files)


def _expand_braces(pattern: str) -> FileListing:
    """`shard-{000..099}.tar` or `{train,test}.csv`. Each path that it spells out must exist."""
    scheme, path, query = uris.split(pattern)
    try:
        paths = list(itertools.islice(braceexpand(path, escape=False), _MAX_BRACE_PATHS + 1))
    except ValueError as error:
        raise InputError(f"{pattern} has a brace without its partner. Check the path.") from error
    if len(paths) > _MAX_BRACE_PATHS:
        raise InputError(f"{pattern} names over {_MAX_BRACE_PATHS:,} paths. Use a glob.")
    if any(map(_BRACES.search, paths)):  # such as `{1..b}`, which is no range
        raise InputError(f"{pattern} does not exist. Write a range as in {{000..099}}.")
    root = before_wildcards(pattern)
    members = [storage.absolute(scheme + path + query) for path in paths]
    plain_files = storage.stat_all(members)
    files = set[File]()
    for member in members:
        file = plain_files[member]
        files.update([file] if file else expand(member).files)
    return FileListing(root, sorted(files))


def before_wildcards(pattern: str) -> str:
    """The folder in which a glob starts. A path that is no glob stays as it is."""
    while _is_glob(pattern) and not storage.is_folder(pattern):
        pattern = storage.parent(pattern)
    return pattern


def _is_glob(pattern: str) -> bool:
    # Braces may hold slashes, so a parent may have only the opening one.
    path = uris.split(pattern)[1]
    return bool(_WILDCARD.search(path) or re.search(r"(?<!\$)\{", path))


def glob_to_regex(glob: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    if stars := _INNER_STARS.search(glob):  # as in `**.csv`, which fsspec refuses
        before = glob[: stars.start()]
        after = glob[stars.end() :]
        near, far = (glob_to_regex(before + middle + after) for middle in ("*", "*/**/*"))
        return re.compile(f"{near.pattern}|{far.pattern}")
    return re.compile(glob_translate(glob))


def guess_encoding(data: bytes) -> str | None:
    """A codec for `data`, which may end in the middle of a character. None if it is not text."""
    if b"\0" not in data:
        try:
            codecs.utf_8_decode(data, "strict", False)
            return "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
        except UnicodeDecodeError:  # rows of numbers would drown the few words that tell
            data = b"\n".join(line for line in data.splitlines() if not line.isascii()) + b"\n"
    import chardet

    guess = chardet.detect(
        data, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True, compat_names=False
    )
    return guess["encoding"] and codecs.lookup(guess["encoding"]).name


def is_unicode(encoding: str) -> bool:
    return encoding.startswith("utf")
