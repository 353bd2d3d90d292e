"""Frozen, checked configs, from YAML, dicts or Python, with `key=value` overrides."""

import contextlib
import contextvars
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

from raydata.core.config.yaml_text import Lines, Located, parse_yaml, read_yaml
from raydata.core.errors import ConfigError, suggest
from raydata.core.io import secrets, storage

# The most that options may be. Past these, numbers would wrap round or memory would run out.
MAX_SAMPLE_BYTES = 4 << 30
MAX_SIDE = 16_384
MAX_OFFSET = 10**9
MAX_LENGTH = 1 << 20
MAX_SKIPPED_ROWS = 10**7
MAX_WORKERS = 4096
MAX_SECONDS = 10**9
MAX_EPOCH = 2**62

#: The height or the width of a picture.
Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
Size = tuple[Side, Side]
#: How many of something one sample has, or how often one input comes.
Length = Annotated[int, Field(gt=0, le=MAX_LENGTH)]
LengthOrZero = Annotated[int, Field(ge=0, le=MAX_LENGTH)]
#: A distance in steps.
Offset = Annotated[int, Field(ge=-MAX_OFFSET, le=MAX_OFFSET)]
#: A count of samples or of steps that is never held in memory.
Total = Annotated[int, Field(gt=0, le=10**12)]
Token = Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]
#: Frames or steps in a second.
Rate = Annotated[float, Field(ge=1e-6, le=10**9)]
Workers = Annotated[int, Field(ge=0, le=MAX_WORKERS)]


def require_sample_fits(sample_bytes: int, options: str) -> None:
    if sample_bytes > MAX_SAMPLE_BYTES:
        raise ConfigError(
            f"One sample would take {sample_bytes:,} bytes, and the limit is "
            f"{MAX_SAMPLE_BYTES >> 30} GiB. Lower {options}."
        )


def require_actors(num_actors: int | None) -> None:
    if num_actors is not None and num_actors < 0:
        raise ConfigError(f"num_actors={num_actors} is negative; use 0 or more.")
    if num_actors is not None and num_actors > MAX_WORKERS:
        raise ConfigError(
            f"num_actors={num_actors} is past the limit of {MAX_WORKERS:,}; lower it."
        )


#: Saves rows in memory as a file, where a config wants a path. See `saving_frames`.
_saver = contextvars.ContextVar[Callable[[Any], str] | None]("saver", default=None)


def is_dataset(value: object) -> bool:
    return "ray.data" in sys.modules and isinstance(value, sys.modules["ray.data"].Dataset)


def is_frame(value: object) -> bool:
    """Whether it is a data frame, an Arrow table or a Ray dataset."""
    has_columns = hasattr(type(value), "columns") and hasattr(value, "__arrow_c_stream__")
    return has_columns or is_dataset(value)


@contextlib.contextmanager
def saving_frames(save: Callable[[Any], str]) -> Iterator[None]:
    """Configs that are built in here take a frame for a path. `save` makes a file of it."""
    token = _saver.set(save)
    try:
        yield
    finally:
        _saver.reset(token)


def frame_as_path(value: Any) -> Any:
    if not is_frame(value):
        return value
    save = _saver.get()
    if save is None:
        raise ValueError("takes rows in memory only in a dict for raydata.ingest or raydata.sweep")
    return save(value)


def to_location(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    if not value:
        raise ValueError("is empty; give a path")
    return storage.absolute(value, value.folder if isinstance(value, Located) else None)


def to_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


#: A path or URI, made absolute. Rows in memory are first saved as a file.
Location = Annotated[str, BeforeValidator(to_location), BeforeValidator(frame_as_path)]
#: Any number of locations; a single one needs no brackets.
Locations = Annotated[tuple[Location, ...], BeforeValidator(to_list)]
#: Any number of names; a single one needs no brackets.
Names = Annotated[tuple[str, ...], BeforeValidator(to_list)]
#: A number from 0 to 1.
Ratio = Annotated[float, Field(ge=0, le=1)]
#: A whole number from 0 to `2**63 - 1`.
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Shapes:
    """Marks a field with the stages whose results depend on it: `Annotated[int, Shapes("rows")]`.

    The mark goes on the field's outermost `Annotated`. A field may have several.
    """

    def __init__(self, *stages: str) -> None:
        self.stages = stages


#: Marks a field that shapes batches and no shard. `with_options` may change it, and a loader's
#: state is only valid for its value.
BATCHES = Shapes("batches")
#: Marks a field that no stage takes from `Config.stage_key`: it changes no stored result, or it
#: enters a task's key in another form, as a path does through the files that it names.
NO_STAGE = Shapes()


if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass as _Checked
else:

    class _Checked(type(BaseModel)):
        """Makes a constructor raise ConfigError, while nested configs still report their keys."""

        def __call__(cls, *args: Any, **values: Any) -> Any:
            try:
                return super().__call__(*args, **values)
            except pydantic.ValidationError as error:
                raise RawConfig(values, cls.__name__).explain(error) from error


class _UnknownKey(ValueError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Config(BaseModel, metaclass=_Checked):
    """The base of every config. It is a frozen pydantic model, whose fields are the YAML keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        arbitrary_types_allowed=True,
        protected_namespaces=(),
        defer_build=True,
        hide_input_in_errors=True,  # a URI may hold a secret
    )

    #: Other accepted names of keys.
    synonyms: ClassVar[Mapping[str, str]] = {}
    #: Keys that people bring from other tools, and what to use in their place.
    replaced: ClassVar[Mapping[str, str]] = {}
    #: Keys whose default has changed, with the first one. A store from before keeps that.
    earlier_defaults: ClassVar[Mapping[str, object]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        return cls.named_keys(values) if isinstance(values, Mapping) else values

    @classmethod
    def named_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values under their fields' own names. Any other key is an error."""
        known = {}
        for key, value in values.items():
            name = cls.synonyms.get(key, key)
            if key in cls.replaced:
                raise _UnknownKey(key, f"is not an option of raydata; {cls.replaced[key]}")
            if name not in cls.model_fields:
                raise _UnknownKey(key, f"unknown key; {suggest(key, cls.model_fields)}")
            if name in known:
                raise _UnknownKey(key, f"sets `{name}` a second time; keep one")
            known[name] = value
        return known

    def given(self) -> dict[str, Any]:
        """The keys that were set, with their values."""
        return {key: getattr(self, key) for key in self.model_fields_set}

    @classmethod
    def keys_shaping(cls, stage: str) -> tuple[str, ...]:
        """The fields that are marked with `stage`, in the order of their definition."""
        return tuple(
            key
            for key, definition in cls.model_fields.items()
            if any(stage in mark.stages for mark in _marks_of(definition))
        )

    def stage_key(self, stage: str) -> dict[str, Any]:
        """The values that shape `stage`, for the key of its tasks.

        Every field must have a mark, since one that was forgotten would reuse a stale receipt.
        """
        config_type = type(self)
        fields = config_type.model_fields
        unmarked = [key for key, definition in fields.items() if not _marks_of(definition)]
        if unmarked:
            raise TypeError(
                f"{config_type.__name__} does not say which stages these fields shape: "
                f"{', '.join(unmarked)}. Mark each with Shapes(...), BATCHES or NO_STAGE."
            )
        keys = self.keys_shaping(stage)
        if not keys:
            raise TypeError(f"No field of {config_type.__name__} is marked Shapes({stage!r}).")
        return self.model_dump(include=set(keys))


def _marks_of(definition: FieldInfo) -> list[Shapes]:
    return [mark for mark in definition.metadata if isinstance(mark, Shapes)]


C = TypeVar("C", bound=Config)
ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


@dataclass(frozen=True)
class RawConfig:
    """Values that are not checked yet, and where they came from."""

    values: dict[str, Any]
    origin: str = "config"
    lines: Lines = field(default_factory=dict)

    def build(self, config_type: type[C]) -> C:
        try:
            return config_type.model_validate(self.values)
        except pydantic.ValidationError as error:
            raise self.explain(error) from error

    def explain(self, error: pydantic.ValidationError) -> ConfigError:
        messages = []
        for problem in error.errors()[:5]:
            path = problem["loc"]
            cause = problem.get("ctx", {}).get("error")
            if isinstance(cause, _UnknownKey):
                path = (*path, cause.key)
            if cause is not None:
                message = str(cause)
            elif problem["type"] == "missing":
                message = "is required; add it"
            else:
                wanted = problem["msg"].removeprefix("Input ").replace("tuple", "list")
                message = f"{wanted}, not {secrets.redact(repr(problem['input'])):.80}"
            messages.append(f"{self.place(path)}: {message}")
        return ConfigError("\n".join(messages))

    def inner(self, key: str, values: dict[str, Any]) -> "RawConfig":
        """A config that is nested under `key`, with its lines."""
        lines = {at[1:]: line for at, line in self.lines.items() if at[0] == key and at[1:]}
        return RawConfig(values, self.origin, lines)

    def place(self, path: tuple[str | int, ...]) -> str:
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        line = next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), None)
        where = f"{self.origin}, line {line}" if line else self.origin
        return f"{where}: {'.'.join(map(str, path))}" if path else where


def read_config(source: ConfigSource, overrides: Sequence[str] = ()) -> RawConfig:
    """Gather a config's values. Relative paths in overrides start at the working directory."""
    origin = "config"
    lines = Lines()
    if isinstance(source, Config):
        values = source.given()
        if hasattr(source, "kind"):
            values["kind"] = source.kind
    elif isinstance(source, Mapping):
        values = dict(source)
    elif isinstance(source, str | os.PathLike):
        origin = secrets.conceal(os.fspath(source))
        values, lines = read_yaml(storage.absolute(source))
        if not isinstance(values, dict):
            raise ConfigError(f"{origin} is not a config. Write `key: value` lines in YAML.")
    else:
        raise ConfigError(f"A config is a path, a dict or a typed config, not {source!r:.80}.")
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise ConfigError(
                f"{secrets.redact(override)!r} is not an override. Write it as key=value."
            )
        path = tuple(key.strip().split("."))
        values = _with_value(values, path, parse_yaml(text, f"override {key}")[0])
        lines = {at: line for at, line in lines.items() if at[: len(path)] != path}
    return RawConfig(values, origin, lines)


def _with_value(tree: Any, path: tuple[str, ...], value: Any) -> Any:
    if not path:
        return value
    if isinstance(tree, list | tuple) and path[0].isdecimal() and int(path[0]) < len(tree):
        at = int(path[0])
        return [*tree[:at], _with_value(tree[at], path[1:], value), *tree[at + 1 :]]
    branch = tree.given() if isinstance(tree, Config) else tree
    branch = dict(branch) if isinstance(branch, Mapping) else {}
    return branch | {path[0]: _with_value(branch.get(path[0]), path[1:], value)}
