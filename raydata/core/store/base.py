"""A finished store, and the protocol that each data kind implements on top of it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self

from typing_extensions import TypeVar

from raydata.core.config.base import Config, RawConfig
from raydata.core.config.functions import without_code
from raydata.core.errors import ConfigError, StoreError, suggest
from raydata.core.io import secrets, storage
from raydata.core.io.storage import File
from raydata.core.order.buckets import BucketShape
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS, EpochSpec
from raydata.core.source import Source
from raydata.core.store import versions
from raydata.core.store.lineage import Lineage, with_manifest
from raydata.core.store.report import Figure
from raydata.core.store.shards import Format, Shards, shards_in
from raydata.core.store.versions import MANIFEST, Changes, Manifest

if TYPE_CHECKING:
    import pyarrow as pa
    import ray.data

    from raydata.core.store.ingestion import Ingestion

#: The convention by which a mix compares the names of classes, in the order of their numbers.
CLASSES = "the `classes`"

C = TypeVar("C", bound=Config)
#: A kind's TypedDict for what it keeps in the manifest.
Content = TypeVar("Content", default=dict[str, Any])


@dataclass(frozen=True, kw_only=True)
class Built(Generic[Content]):
    """What a kind's ingest hands back. All of it is JSON."""

    #: The kind's own description of its shards.
    content: Content
    #: Equal for two stores that hold the same samples, wherever they and their sources lie.
    content_id: str
    #: The number of samples in each split that has any.
    splits: dict[str, int]
    #: The number of rows that the summary reports.
    rows: int
    #: Every source file, as it was before it was read.
    sources: Sequence[File]
    #: Counts for the summary.
    counts: dict[str, int | float] = field(default_factory=dict)
    #: Whatever else the report should hold.
    details: dict[str, Any] = field(default_factory=dict)
    #: What the next ingest needs to keep ids and splits. Its shards get second copies.
    memory: Any = None
    #: How the samples differ from those of `run.previous`, if there is such a version.
    changes: Changes | None = None


def changed_sources(files: Sequence[File]) -> dict[str, File | None]:
    """The files that are no longer as they were, by URI. None stands for one that is gone."""
    current = storage.stat_all(uri for uri, _, _ in files)
    changed = {}
    for uri, size, mtime_ns in files:
        now = current[uri]
        if now is None or now.size != size or mtime_ns not in (0, now.mtime_ns):
            changed[secrets.conceal(uri)] = now
    return changed


class Store(ABC, Generic[C, Content]):
    """Ingested data, as `raydata.ingest` and `raydata.open` return it.

    Each kind of data has a subclass. A store reads one version, and does not follow later ingests.
    """

    #: The kind's subclass of `Config`.
    config_type: ClassVar[type[Any]]
    #: Raise it when an earlier release would misread the content or the shards written now.
    format_version: ClassVar[int] = 1
    #: Whether a shuffled pass drops its last, short batch unless told otherwise.
    drops_last: ClassVar[bool] = True

    def __init__(
        self,
        uri: str,
        manifest: Manifest,
        config: C | None = None,
        shards: Shards | None = None,
    ) -> None:
        self.require_readable(uri, manifest)
        #: The store's folder, as an absolute path or a URI.
        self.uri: str = uri
        self.manifest = manifest
        #: The `Shards` through which it reads its files.
        self.shards = shards or Shards(uri)
        #: The `kind` of its config, such as `video` or `table`.
        self.kind: str = manifest["kind"]
        #: The number of this version, from 1. Each ingest that changes something adds one.
        self.version: int = versions.version_of(manifest)
        #: What `build` returned as `Built.content`.
        self.content: Content = manifest["content"]
        #: The number of rows in each split that has any.
        self.splits: dict[str, int] = manifest["splits"]
        #: The config that it was ingested with, and any changes from `with_options`.
        self.config: C = config or self.stored_config()

    def __repr__(self) -> str:
        return f"<raydata {self.kind} store at {self.uri}: {self.splits}>"

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.uri, self.manifest, self.config, self.shards
        return type(self), arguments, {"_secrets": secrets.Carried()}

    @classmethod
    def require_readable(cls, uri: str, manifest: Manifest) -> None:
        Format(f"{manifest['kind']} store", cls.format_version).check(uri, manifest)

    @classmethod
    @abstractmethod
    def build(cls, config: C, run: "Ingestion") -> Built[Content]:
        """Read the sources, and write shards through `run.shards`.

        Costly work goes through `run.map` or `run.remember`, under a key that covers all that
        shapes its result. The same sources and config must give the same `content_id`. Every
        source file goes into `Built.sources`, as it was before it was read.
        """

    @classmethod
    def build_version(cls, config: C, run: "Ingestion") -> Built[Content]:
        """What an ingest publishes. Kinds that have views apply them here to what `build` gave."""
        return cls.build(config, run)

    @classmethod
    def given_splits(cls, config: C) -> set[str]:
        """The splits that an ingest would find, whatever the config's ratios. It writes nothing."""
        return {"train"}

    @classmethod
    def training_options(cls, config: C) -> dict[str, object]:
        """Keys to set where splits are made to train on, if the config's defaults do not suit."""
        return {}

    @classmethod
    def default_out(cls, config: C) -> str | None:
        """Where the store goes if the config itself implies a place."""
        return None

    @abstractmethod
    def source(self, spec: EpochSpec) -> Source:
        """The batches of a split, which depend only on the store, its options and `spec`.

        It is called in each process that makes batches, so it should read little until asked.
        """

    @abstractmethod
    def _dataset(self, split: str) -> "ray.data.Dataset":
        """Return the rows of a split, in their stored order, for `to_dataset`.

        Ray is running, and the split has rows.
        """

    def stored_config(self) -> C:
        origin = storage.join(self.uri, MANIFEST)
        changed = self.manifest.get("changed_defaults", ())
        values = dict(self.manifest["config"])
        for key, default in self.config_type.earlier_defaults.items():
            section, _, name = key.rpartition(".")
            if key in changed:
                continue
            if not section:
                values.setdefault(name, default)
            elif values.get(section) is not None:
                values[section] = {name: default} | values[section]
        with without_code():
            return RawConfig(values, origin).build(self.config_type)

    def to_dataset(self, split: str = "train") -> "ray.data.Dataset":
        """Return the rows of `split` as a `ray.data.Dataset`. This starts Ray if need be."""
        from raydata.core.cluster.runtime import ensure_ray_data

        self.require_split(split)
        ensure_ray_data()
        return self._dataset(split)

    def head(self, n: int = 5, split: str = "train") -> "pa.Table":
        """Return the first `n` rows of `split`, with your own ids and labels. It starts no Ray."""
        self.require_split(split)
        if not isinstance(n, int) or n < 1:
            raise ConfigError(f"n={n!r} is no number of rows; use 1 or more.")
        return self._head(split, min(n, self.splits[split]))

    def _head(self, split: str, count: int) -> "pa.Table":
        """Return the first `count` rows of a split that has as many, for `head`."""
        raise ConfigError(f"`kind: {self.kind}` cannot show its rows. Take a batch from a Loader.")

    @property
    def batch_options(self) -> frozenset[str]:
        """The keys that the config marks with `BATCHES`, which `with_options` may change."""
        return frozenset(self.config.keys_shaping("batches"))

    def with_options(self, **options: Any) -> Self:
        """Return the same store, with other values for config keys that shape only its batches.

        Args:
            options: The keys and their new values, as in `data.with_options(clip_len=16)`.

        Raises:
            ConfigError: A key cannot change without a new ingest.
        """
        if fixed := sorted(options.keys() - self.batch_options):
            others = sorted(self.batch_options)
            remedy = suggest(fixed[0], others) if others else "nor can any key of this kind."
            raise ConfigError(f"`{fixed[0]}` cannot change without a new ingest; {remedy}")
        config = RawConfig(self.config.given() | options).build(self.config_type)
        return type(self)(self.uri, self.manifest, config, self.shards)

    def kept_versions(self) -> list[int]:
        """Return the numbers of the versions that can still be opened, the oldest first."""
        if "sources" not in self.manifest:  # it lives in this program only
            return [self.version]
        return versions.kept_versions(self.uri)

    def at_version(self, version: int) -> Self:
        """Return another `version` of this store, with this one's options for batches."""
        if version == self.version:
            return self
        manifest = versions.read_manifest(self.uri, version)
        if manifest["kind"] != self.kind:
            raise StoreError(
                f"Version {version} of {self.uri} is of `kind: {manifest['kind']}`, and not "
                f"{self.kind}. Open it with `raydata.open(path, version={version})`."
            )
        return with_manifest(self, manifest)

    def outline(self) -> Content | None:
        """If sources have an `inventory`, a content with no more than that and `fitted` need.

        It outlasts `--prune`, so that a run can go on from the middle of an epoch.
        """
        return None

    def changes_since(self, version: int) -> list[str]:
        """Say what has changed since an earlier `version`, as in `["12 videos were added"]`."""
        return versions.changes_between(self.manifest, version, self.version)

    def pin(self, user: str, name: str, *, lasts_while: str | None = None) -> None:
        """Make `--prune` keep this version.

        Args:
            user: What needs the version, in the words that `--prune` and `raydata info` are to
                show.
            name: The pin's name. A second pin of this version under that name replaces the first.
            lasts_while: The path of a file. The pin ends when that file is deleted from its folder.
        """
        versions.write_pin(self.uri, self.manifest, user, name, lasts_while)

    def with_split(self, split: str, rows: int, **content: Any) -> Self:
        """A view in which a split has other rows, which these keys of the content describe."""
        manifest = self.manifest.copy()
        manifest["splits"] = self.splits | {split: rows}
        manifest["content"] = self.manifest["content"] | content
        return type(self)(self.uri, manifest, self.config, self.shards)

    def require_split(self, split: str) -> None:
        if split not in SPLITS:
            raise ConfigError(f"split={split!r} is not a split; {suggest(split, SPLITS)}")
        if not self.splits.get(split):
            raise ConfigError(
                f"{self.uri} has no {split} split, only {', '.join(self.splits)}. "
                "Ask for one in the config and ingest again."
            )

    @property
    def report(self) -> dict[str, Any]:
        """The content of the `report.json` of the ingest that wrote this version."""
        report = self.shards.json(self.manifest["report"])
        changes = self.changes_since(self.version - 1) if self.version > 1 else []
        changes += versions.changed_options(versions.history_of(self.manifest)[-1])
        return {**report, "version": self.version, "changes": changes}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that changes when the samples do, or the options that shape batches."""
        # A key with its first default is left out, so that a later release changes nothing. A
        # function counts by its name: what it did at ingest is in `content_id`.
        config = self.config
        earlier = config.earlier_defaults
        steady = set(self.batch_options - earlier.keys())
        changed = {
            key for key in self.batch_options - steady if getattr(config, key) != earlier[key]
        }
        options = config.model_dump(mode="json", include=steady, exclude_defaults=True)
        options |= config.model_dump(mode="json", include=changed)
        return digest(self.manifest["content_id"], options)

    @property
    def lead(self) -> "AnyStore":
        """The store that a model is built from. Only a mix gives another: its first source."""
        return self

    def numbering(self) -> dict[str, Any]:
        """What the numbers under some keys of a batch stand for. Stores in a mix must agree."""
        return {}

    def with_numbering(self, numbering: Mapping[str, Any]) -> Self:
        """With room for the classes that another store of a mix has after this one's, if any."""
        return self

    def conventions(self) -> dict[str, Any]:
        """What else stores in a mix usually share, by names in the plural. It warns if not."""
        return {}

    def resumed(self, state: Mapping[str, Any], spec: EpochSpec) -> Self:
        """The store that goes on from a state, which has what `Source.state_at` put in it."""
        return self

    @property
    def lineage(self) -> Lineage:
        """How a loader's state names this version, and goes on from an earlier one."""
        return Lineage(self)

    def fitted(self) -> Any:
        """As JSON, the statistics of `train` by which batches are scaled, if any are."""
        return None

    def with_fitted(self, fitted: Any) -> Self:
        """The same samples, scaled by what `fitted` gave for another version, unless by None."""
        return self

    @property
    def bucket_shapes(self) -> tuple[BucketShape, ...]:
        return ()

    def figures(self) -> Iterator[Figure]:
        """What `report.html` shows besides the counts."""
        yield from ()

    def outdated(self) -> Iterator[str]:
        """The stores that this one reads, and that have later versions by now. It is quick."""
        yield from ()

    def problems(self) -> Iterator[str]:
        """Every way in which the store differs from its manifest or its sources."""
        if damaged := self._damaged(shards_in(self.manifest)):
            yield from damaged
            return
        rows = self.shards.table(self.manifest["sources"]).to_pylist()
        for uri, now in changed_sources([File(**row) for row in rows]).items():
            if now is None:
                yield f"The source {uri} is gone. Restore it, or run the ingest again."
            else:
                yield f"The source {uri} has changed. Run the ingest again."
        yield from self._damaged(self.listed_shards())
        yield from self._content_problems()

    def listed_shards(self) -> Iterator[str]:
        """The names of the shards that it reads, and that only its other shards list."""
        yield from ()

    def _damaged(self, shards: Iterable[str]) -> list[str]:
        problems = map(self.shards.problem, shards)
        return [problem for problem in problems if problem]

    def _content_problems(self) -> Iterator[str]:
        """A kind's own checks, once the shards are known to be whole."""
        yield from ()


#: A store of whatever kind.
AnyStore = Store[Any, Any]
