"""A store's manifests: the latest, the numbered versions, and the pins that keep a version.

`manifest.json` is a copy of the latest version, so that opening a store takes one read.
"""

import contextlib
import datetime
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NotRequired, TypedDict, cast

from raydata.core.errors import ConfigError, StoreError
from raydata.core.io import storage
from raydata.core.order.hashing import digest
from raydata.core.store.shards import Format, Shard, read_checked, shards_in, write_checked

MANIFEST = "manifest.json"
PIN_FORMAT = Format("pin", 1)

_VERSIONS = "versions"
_PINS = "pins"
_OUTLINES = "outlines"
#: The outlines of so many versions before the latest are kept.
_MAX_OUTLINES = 100
_VERSION_FILE = re.compile(r"([1-9][0-9]*)\.json")


@dataclass(frozen=True, kw_only=True)
class Changes:
    """How the samples of a version differ from those of the one before."""

    #: What is counted, in the plural.
    unit: str = "samples"
    added: int = 0
    removed: int = 0
    #: The same samples, with other labels or bytes.
    changed: int = 0
    #: The same samples, in another split.
    moved: int = 0

    def __add__(self, other: "Changes") -> "Changes":
        return Changes(
            unit=other.unit,
            added=self.added + other.added,
            removed=self.removed + other.removed,
            changed=self.changed + other.changed,
            moved=self.moved + other.moved,
        )

    def in_words(self) -> list[str]:
        """Such as "12 videos were added", for each count that is not zero."""
        counts = {
            "added": self.added,
            "removed": self.removed,
            "changed": self.changed,
            "moved to another split": self.moved,
        }
        return [f"{self._were(count)} {verb}" for verb, count in counts.items() if count]

    def _were(self, count: int) -> str:
        if count != 1:
            return f"{count:,} {self.unit} were"
        singular = re.sub("ies$", "y", self.unit).removesuffix("s")
        return f"1 {singular} was"


class VersionRecord(TypedDict):
    """What a store says of a version, also after that was pruned."""

    version: int
    #: In UTC. None for the store of a release that had no versions.
    created: str | None
    splits: dict[str, int]
    #: Whether it remembered nothing of the version before.
    fresh: bool
    #: The fields of `Changes`.
    changes: dict[str, Any]
    #: The config's keys whose values differ from those of the version before.
    options: list[str]


class ViewOrigin(TypedDict):
    """The published version that a program has made a view of, and how."""

    content_id: str
    splits: dict[str, int]
    #: The calls, in words.
    steps: list[str]
    #: The conditions of each call, if all were to `where`.
    filters: list[list[str]] | None


class Manifest(TypedDict):
    """A version of a store. These keys are the same for every kind."""

    #: The kind's `Store.format_version`, which describes `content`.
    format_version: int
    kind: str
    #: The keys that the user set. Functions and arrays are only named.
    config: dict[str, Any]
    #: The keys of `Config.earlier_defaults` that had their new default when it was written.
    changed_defaults: NotRequired[list[str]]
    splits: dict[str, int]
    content_id: str
    content: Any
    #: A table of the source files, with their sizes and times.
    sources: Shard
    report: Shard
    #: The rest is absent from the stores of releases that had no versions.
    version: NotRequired[int]
    #: The first version whose ids and splits this one keeps.
    since: NotRequired[int]
    #: What the kind keeps for the next ingest. It is no part of `content_id`.
    memory: NotRequired[Any]
    #: Every version up to this one.
    history: NotRequired[list[VersionRecord]]
    #: No published manifest has it.
    view_of: NotRequired[ViewOrigin]


def version_of(manifest: Manifest) -> int:
    return manifest.get("version", 1)


def published_id(manifest: Manifest) -> str:
    """The `content_id` that its version has in the folder. That of a view is another."""
    return manifest.get("view_of", manifest)["content_id"]


def history_of(manifest: Manifest) -> list[VersionRecord]:
    first = VersionRecord(
        version=1, created=None, splits=manifest["splits"], fresh=True, changes={}, options=[]
    )
    return manifest.get("history", [first])


def changed_options(record: VersionRecord) -> list[str]:
    """In words, the keys of the config that a version changed."""
    return [f"`{key}` was changed" for key in record["options"]]


def changes_between(manifest: Manifest, version: int, until: int) -> list[str]:
    """In words, what the ingests after `version` and up to `until` did to the samples."""
    records = [record for record in history_of(manifest) if version < record["version"] <= until]
    if fresh := [record["version"] for record in records if record["fresh"]]:
        return [f"version {fresh[-1]} was ingested afresh"]
    counted = [Changes(**record["changes"]) for record in records if record["changes"]]
    total = sum(counted, Changes())
    words = total.in_words()
    ingests = sum(bool(changes.in_words()) for changes in counted)
    may_count_twice = total.changed or total.moved or (total.added and total.removed)
    if ingests > 1 and may_count_twice:
        words.append(f"these are the sums of {ingests} ingests")
    return words


def version_path(uri: str, version: int) -> str:
    return storage.join(uri, _VERSIONS, f"{version}.json")


def _read(path: str) -> Manifest:
    manifest = read_checked(path)
    if not isinstance(manifest, dict) or not Manifest.__required_keys__ <= manifest.keys():
        raise StoreError(f"{path} is not a raydata manifest. Run the ingest again.")
    return cast(Manifest, manifest)


def _listed_versions(uri: str, folder: str = _VERSIONS) -> list[int]:
    matches = map(_VERSION_FILE.fullmatch, storage.list_names(storage.join(uri, folder)))
    return sorted(int(match[1]) for match in matches if match)


def read_manifest(uri: str, version: int | None = None) -> Manifest:
    """By default, that of the latest version."""
    if version is not None and (type(version) is not int or version < 1):
        raise ConfigError(f"version={version!r} is no version. They are numbered from 1.")
    path = storage.join(uri, MANIFEST)
    if storage.stat(path) is None:
        problem = "holds no finished store" if storage.is_folder(uri) else "does not exist"
        raise StoreError(f"{uri} {problem}. Run `raydata ingest CONFIG --out {uri}`.")
    latest = _read(path)
    if version is None or version == version_of(latest):
        return latest
    kept = kept_versions(uri)
    if version not in kept:
        problem = "was pruned" if version < version_of(latest) else "does not exist"
        raise StoreError(
            f"Version {version} of {uri} {problem}. Choose one of those that it has: "
            f"{', '.join(map(str, kept))}."
        )
    try:
        return _read(version_path(uri, version))
    except StoreError as error:
        raise StoreError(
            f"{version_path(uri, version)} is damaged. Put it back from a backup, or use "
            "another version."
        ) from error


def kept_versions(uri: str) -> list[int]:
    """The versions that can be opened, the oldest first."""
    latest = version_of(read_manifest(uri))
    return [*(version for version in _listed_versions(uri) if version < latest), latest]


def last_ingested(uri: str, *, fresh: bool = False) -> Manifest | None:
    """What an ingest goes on from, if the folder has a store. Either copy of it will do.

    If both are damaged that is an error, unless the ingest is `fresh` and needs neither.
    """
    newest = _listed_versions(uri)[-1:]
    paths = [storage.join(uri, MANIFEST), *(version_path(uri, version) for version in newest)]
    present = [path for path in paths if storage.stat(path) is not None]
    whole = []
    for path in present:
        with contextlib.suppress(StoreError):
            whole.append(_read(path))
    if present and not whole and not fresh:
        raise StoreError(
            f"{present[0]} is damaged, so the store cannot keep its ids and splits. Put that file "
            "back from a backup, or ingest with `--fresh` to choose them anew."
        )
    return max(whole, key=version_of, default=None)


def as_next_version(
    uri: str, manifest: Manifest, last: Manifest | None, changes: Changes | None, *, fresh: bool
) -> Manifest:
    """`manifest` with a new number. That is never one that the folder has had before."""
    version = max([version_of(last) if last else 0, *_listed_versions(uri)]) + 1
    before = last["config"] if last else manifest["config"]
    now = manifest["config"]
    record = VersionRecord(
        version=version,
        created=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M"),
        splits=manifest["splits"],
        fresh=fresh,
        changes=asdict(changes) if changes and not fresh else {},
        options=sorted(key for key in before | now if before.get(key) != now.get(key)),
    )
    numbered = manifest.copy()
    numbered["version"] = version
    numbered["since"] = last.get("since", 1) if last and not fresh else version
    numbered["history"] = [*(history_of(last) if last else ()), record]
    return numbered


def as_same_version(manifest: Manifest, last: Manifest) -> Manifest:
    """`manifest` in the place of `last`, whose batches it gives, perhaps from other files."""
    numbered = manifest.copy()
    numbered["version"] = version_of(last)
    numbered["since"] = last.get("since", 1)
    numbered["history"] = history_of(last)
    return numbered


def publish_version(uri: str, manifest: Manifest, last: Manifest | None) -> None:
    if last and "version" not in last:
        write_checked(version_path(uri, 1), last, durable=True)
        write_pin(uri, last, "the models and mixes of an earlier release, if any", "release")
    write_checked(version_path(uri, version_of(manifest)), manifest, durable=True)
    write_checked(storage.join(uri, MANIFEST), manifest, durable=True)


@dataclass(frozen=True, kw_only=True)
class Pin:
    """Something that still reads a version, which `--prune` therefore keeps."""

    path: str
    version: int
    #: In words, such as "version 3 of the model fraud".
    user: str
    #: The names of the shards that the user may read.
    shards: list[str]
    #: A file that the user needs too, and whose deletion ends the pin.
    lasts_while: str | None

    def has_ended(self) -> bool:
        """If the file's folder is gone as well, the user may only have moved."""
        if self.lasts_while is None or storage.stat(self.lasts_while) is not None:
            return False
        return storage.is_folder(storage.parent(self.lasts_while))


def write_pin(
    uri: str, manifest: Manifest, user: str, name: str, lasts_while: str | None = None
) -> None:
    version = version_of(manifest)
    pin = {
        **PIN_FORMAT.header,
        "version": version,
        "user": user,
        "lasts_while": lasts_while,
        "shards": sorted(shards_in(manifest)),
    }
    write_checked(
        storage.join(uri, _PINS, f"{version}-{digest(name)[:12]}.json"), pin, durable=True
    )


def read_pins(uri: str) -> list[Pin]:
    folder = storage.join(uri, _PINS)
    names = [name for name in storage.list_names(folder) if not name.startswith(".")]
    pins = [_read_pin(storage.join(folder, name)) for name in names if name.endswith(".json")]
    return sorted(pins, key=lambda pin: (pin.version, pin.user))


def _read_pin(path: str) -> Pin:
    try:
        content = read_checked(path)
    except StoreError as error:
        raise StoreError(
            f"{path} is damaged, so it is not known what uses that version. Put the file back "
            "from a backup, or delete it if nothing needs the version that its name begins with."
        ) from error
    PIN_FORMAT.check(path, content)
    return Pin(
        path=path,
        version=content["version"],
        user=content["user"],
        shards=content["shards"],
        lasts_while=content["lasts_while"],
    )


@dataclass(frozen=True, kw_only=True)
class Kept:
    """What is left of a store's versions after `prune_versions`."""

    manifests: Sequence[Manifest]
    pins: Sequence[Pin]
    deleted: Sequence[int]

    @property
    def shards(self) -> set[str]:
        return {*shards_in(self.manifests), *(name for pin in self.pins for name in pin.shards)}


def prune_versions(uri: str, latest: Manifest) -> Kept:
    """Delete the manifests of the earlier versions that have no pin."""
    pins = []
    for pin in read_pins(uri):
        if pin.has_ended():
            storage.delete(pin.path)
        else:
            pins.append(pin)
    pinned = {pin.version for pin in pins}
    earlier = [version for version in _listed_versions(uri) if version < version_of(latest)]
    manifests = [read_manifest(uri, version) for version in earlier if version in pinned]
    deleted = [version for version in earlier if version not in pinned]
    for version in deleted:
        storage.delete(version_path(uri, version))
    return Kept(manifests=[*manifests, latest], pins=pins, deleted=deleted)


def _outline_path(uri: str, version: int) -> str:
    return storage.join(uri, _OUTLINES, f"{version}.json")


def write_outline(uri: str, manifest: Manifest, content: Any) -> None:
    """An outline is a version's manifest with a `content` that only lists its samples."""
    outline = {key: value for key, value in manifest.items() if key not in ("memory", "history")}
    path = _outline_path(uri, version_of(manifest))
    write_checked(path, outline | {"content": content}, durable=True)


def read_outline(uri: str, version: int) -> Manifest | None:
    """None if the version has no whole one."""
    with contextlib.suppress(FileNotFoundError, StoreError):
        return _read(_outline_path(uri, version))
    return None


def prune_outlines(uri: str, latest: Manifest) -> list[Manifest]:
    """Delete those that are too old, or from before `--fresh`, and return the rest."""
    oldest = max(latest.get("since", 1), version_of(latest) - _MAX_OUTLINES)
    outlines = []
    for version in _listed_versions(uri, _OUTLINES):
        if version < oldest:
            storage.delete(_outline_path(uri, version))
        elif outline := read_outline(uri, version):
            outlines.append(outline)
    return outlines
