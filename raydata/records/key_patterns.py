"""Keys of samples, as a config names them: one by one, by their group, or by a glob."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase


def is_named(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names this very key or group."""
    return any(path == pattern or fnmatchcase(path, pattern.rstrip("/")) for pattern in patterns)


def matching_keys(patterns: Iterable[str], keys: Collection[str]) -> set[str]:
    """A pattern that is a key means only that key. A group ends at a `/` or a `.`."""
    matches = set()
    for pattern in patterns:
        if pattern in keys:
            matches.add(pattern)
        else:
            members = f"{pattern.rstrip('/')}[./]*"
            matches |= {key for key in keys if is_named(key, [pattern, members])}
    return matches
