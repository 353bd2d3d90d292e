"""From a file, a folder or a glob to the files that it means."""

import re
from typing import NamedTuple

from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.io.storage import File

#: The file that marks a folder as raydata's.
MARKER = ".raydata"

_WILDCARD = re.compile(r"\*|\?(?!\w+=)|\[[^]/]+\]")
_GLOB_TOKEN = re.compile(r"\*\*/|\*\*|\*|\?|\[[^]/]+\]|.", re.DOTALL)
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
        root, matcher, recursive = pattern, re.compile(".*", re.DOTALL), True
    elif _WILDCARD.search(pattern):
        root = storage.parent(pattern)
        while _WILDCARD.search(root) and not storage.is_folder(root):
            root = storage.parent(root)
        glob = storage.relative(pattern, root)
        matcher, recursive = glob_to_regex(glob), "/" in glob or "**" in glob
    else:
        raise InputError(f"{pattern} does not exist. Check the path.")
    found = storage.list_files(root, recursive)
    # raydata's own output, as when the store lies inside the folder that it was made from.
    marked = (storage.parent(file.uri) for file in found if storage.name(file.uri) == MARKER)
    outputs = tuple(f"{storage.relative(folder, root)}/" for folder in marked if folder != root)
    files = [
        file
        for file in found
        if matcher.fullmatch(name := storage.relative(file.uri, root)) and not _HIDDEN.search(name)
        if not name.startswith(outputs)
    ]
    if not files:
        raise InputError(f"{pattern} matches no files. Check the path.")
    return Listing(root, files)


def glob_to_regex(glob: str) -> re.Pattern[str]:
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

    def translate(token: str) -> str:
        if token in wildcards:
            return wildcards[token]
        if len(token) == 1:
            return re.escape(token)
        members = re.escape(token[1:-1].removeprefix("!")).replace("\\-", "-")
        return f"[{'^' if token[1] == '!' else ''}{members}]"

    try:
        return re.compile("".join(map(translate, _GLOB_TOKEN.findall(glob))), re.DOTALL)
    except re.error as error:
        raise InputError(f"{glob} is not a valid glob ({error.msg}). Correct it.") from None
