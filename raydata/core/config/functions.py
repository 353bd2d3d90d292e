"""Users' functions in configs: how they are named and loaded."""

import contextlib
import contextvars
import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from raydata.core.config.base import to_location
from raydata.core.config.parameters import protect
from raydata.core.config.yaml_text import Located
from raydata.core.errors import ConfigError
from raydata.core.io import storage
from raydata.core.order.hashing import checksum


class Unavailable:
    """Stands for a function or an array that a manifest mentions but does not hold."""

    def __init__(self, name: str) -> None:
        self.name = name


_code_allowed = contextvars.ContextVar("code_allowed", default=True)


@contextlib.contextmanager
def without_code() -> Iterator[None]:
    """For configs read from data files: whatever function they name is never imported."""
    token = _code_allowed.set(False)
    try:
        yield
    finally:
        _code_allowed.reset(token)


def _check_reference(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, str) and not _code_allowed.get():
        return Unavailable(name_of(value))
    if isinstance(value, Mapping) and value.keys() == {"unavailable"}:
        return Unavailable(str(value["unavailable"]))
    if isinstance(value, Mapping) and "function" in value:
        reference = {**value, "function": _check_reference(value["function"])}
        return protect(reference, name_of(reference)) if _code_allowed.get() else reference
    if isinstance(value, functools.partial):
        return protect(value, name_of(value))
    if not isinstance(value, str):
        if callable(value) or isinstance(value, Unavailable):
            return value
        raise ValueError(f"should be a function, or name one as file.py:name, not {value!r:.60}")
    module, colon, name = value.rpartition(":")
    if not (colon and module and name):
        raise ValueError(f"{value!r} should be file.py:name or package.module:name")
    if not module.endswith(".py"):
        beside = f"{module.replace('.', '/')}.py"
        if not isinstance(value, Located) or not storage.stat(storage.join(value.folder, beside)):
            return str(value)
        module = beside
    return f"{storage.absolute(module, getattr(value, 'folder', None))}:{name}"


def join_reference(module: str, name: str) -> str:
    """`module:name`, which starts at the same folder as `module` does."""
    if not isinstance(module, Located):
        return f"{module}:{name}"
    joined = Located(f"{module}:{name}")
    joined.folder = module.folder
    return joined


def name_of(value: Any) -> str:
    if isinstance(value, Mapping):
        return name_of(value["function"])
    if isinstance(value, functools.partial):
        return name_of(value.func)
    if isinstance(value, Unavailable):
        return value.name
    if isinstance(value, str):
        return value.rpartition(":")[2]
    return str(getattr(value, "__name__", type(value).__name__))


def _mention(value: Any) -> dict[str, str]:
    return {"unavailable": name_of(value)}


#: A callable, `file.py:name`, `package.module:name`, or `{function: ..., keyword: value}`.
#: A manifest keeps only its name: opening a store never imports anything.
Function = Annotated[
    Any,
    PlainValidator(_check_reference),
    PlainSerializer(_mention, when_used="unless-none"),
    WithJsonSchema({"type": ["string", "object"]}),
]


def _check_data(value: Any) -> Any:
    if isinstance(value, Mapping) and value.keys() == {"unavailable"}:
        return Unavailable(str(value["unavailable"]))
    return to_location(value)


#: A path, or the thing itself (an array, a mapping, an object) when the config is made in Python.
PathOrObject = Annotated[
    Any,
    PlainValidator(_check_data),
    PlainSerializer(
        lambda value: value if isinstance(value, str) else _mention(type(value)),
        when_used="unless-none",
    ),
    WithJsonSchema({"type": ["string", "object", "array"]}),
]


def load_function(reference: Any) -> Callable[..., Any]:
    if isinstance(reference, Unavailable):
        raise ConfigError(
            f"This store was ingested with your function {reference.name!r}, and a store holds no "
            "code. Pass it again, as in data.with_options(labels=...), or ingest from your config."
        )
    if isinstance(reference, Mapping):
        keywords = {key: value for key, value in reference.items() if key != "function"}
        return functools.partial(load_function(reference["function"]), **keywords)
    if not isinstance(reference, str):
        return reference
    place, _, name = reference.rpartition(":")
    try:
        module = _run_file(place) if place.endswith(".py") else pkgutil.resolve_name(f"{place}:")
        function = functools.reduce(getattr, name.split("."), module)
    except Exception as error:
        raise ConfigError(
            f"{reference} cannot be loaded ({type(error).__name__}: {error}). "
            "Check the name, and that the module imports."
        ) from error
    if not callable(function):
        raise ConfigError(f"{reference} is not a function. Name one.")
    return function


def load_reference(text: str) -> Callable[..., Any]:
    """A function that is named on the command line."""
    try:
        return load_function(_check_reference(text))
    except ValueError as error:
        raise ConfigError(f"{error}.") from error


def _run_file(uri: str) -> types.ModuleType:
    """A module whose functions travel to the workers by value, since they cannot import it."""
    from ray import cloudpickle

    source = storage.read_bytes(uri)
    name = f"raydata_user_{checksum(source + uri.encode())[:12]}"
    if name not in sys.modules:
        if storage.is_local(uri) and storage.parent(uri) not in sys.path:
            sys.path.append(storage.parent(uri))  # for the modules beside it
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = uri
        known = set(sys.modules)
        try:
            exec(compile(source, uri, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)
        for other in sys.modules.keys() - known:
            if _lies_beside(other, uri):
                cloudpickle.register_pickle_by_value(sys.modules[other])
    return sys.modules[name]


def _lies_beside(module_name: str, uri: str) -> bool:
    package = module_name.partition(".")[0]
    top = storage.join(storage.parent(uri), package)
    path = getattr(sys.modules[module_name], "__dict__", {}).get("__file__") or ""
    return package != "raydata" and path.startswith((f"{top}.py", f"{top}/"))


def accepts(function: Callable[..., Any], keyword: str) -> bool:
    try:
        return keyword in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
