"""Users' functions in configs: how they are named, loaded, and recognised when edited."""

import contextlib
import contextvars
import functools
import inspect
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from raydata.core.config.base import to_location
from raydata.core.config.yaml_text import Located
from raydata.core.errors import ConfigError
from raydata.core.io import storage
from raydata.core.order.hashing import checksum, digest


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
        return {**value, "function": _check_reference(value["function"])}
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
        ) from None
    if not callable(function):
        raise ConfigError(f"{reference} is not a function. Name one.")
    return function


def load_reference(text: str) -> Callable[..., Any]:
    """A function that is named on the command line."""
    try:
        return load_function(_check_reference(text))
    except ValueError as error:
        raise ConfigError(f"{error}.") from None


def _run_file(uri: str) -> types.ModuleType:
    """A module whose functions travel to the workers by value, since they cannot import it."""
    from ray import cloudpickle

    source = storage.read_bytes(uri)
    name = f"raydata_user_{checksum(source + uri.encode())[:12]}"
    if name not in sys.modules:
        if storage.is_local(uri) and storage.parent(uri) not in sys.path:
            sys.path.append(storage.parent(uri))  # for the modules beside it
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__, known = uri, set(sys.modules)
        try:
            exec(compile(source, uri, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)
        for other in sys.modules.keys() - known:  # and so do those of the modules beside it
            top = storage.join(storage.parent(uri), package := other.partition(".")[0])
            path = getattr(sys.modules[other], "__dict__", {}).get("__file__") or ""
            if package != "raydata" and path.startswith((f"{top}.py", f"{top}/")):
                cloudpickle.register_pickle_by_value(sys.modules[other])
    return sys.modules[name]


def accepts(function: Callable[..., Any], keyword: str) -> bool:
    try:
        return keyword in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def identity(value: Any) -> str:
    """Changes with a function's code, and with the user's functions and data that it uses."""
    return digest(_describe(value, {}))


def _describe(value: Any, seen: dict[int, Any]) -> Any:
    def each(items: Any) -> list[Any]:
        return [_describe(item, seen) for item in items]

    if isinstance(value, str | os.PathLike) and os.path.isabs(value) and os.path.isfile(value):
        return storage.stat(os.fspath(value))
    if value is None or isinstance(value, bool | int | float | str | bytes | np.generic):
        return repr(value)
    if isinstance(value, tuple):
        return each(value)
    if id(value) in seen:
        return None
    seen[id(value)] = value  # kept, or a later object could get its id
    if isinstance(value, list):
        return each(value)
    if isinstance(value, set | frozenset):
        return sorted(map(digest, each(value)))
    if isinstance(value, Mapping):
        return each(value.items())
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        return each(array.flat) if array.dtype == object else checksum(array.tobytes())
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_names, each(value.co_consts)]
    if isinstance(value, functools.partial):
        return each([value.func, value.args, value.keywords])
    if isinstance(value, staticmethod | classmethod | property):
        return each([value.fget if isinstance(value, property) else value.__func__])
    if isinstance(value, types.MethodType):
        return each([value.__func__, value.__self__])
    if not isinstance(value, types.FunctionType | types.ModuleType | type):
        state = getattr(value, "__dict__", None) or getattr(value, "pattern", None)
        return each([type(value), state])
    if (source := _users_source(value)) is None:
        return f"{getattr(value, '__module__', '')}.{value.__name__}"
    if isinstance(value, types.ModuleType):
        return source
    if isinstance(value, type):
        members = vars(value).items()
        return each(item for item in members if item[0][:2] != "__" or inspect.isfunction(item[1]))
    used = [value.__globals__.get(name) for name in sorted(_names(value.__code__))]
    closure = [cell.cell_contents for cell in value.__closure__ or ()]
    return each([value.__code__, value.__defaults__, value.__kwdefaults__, closure, used])


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*inner)


def _users_source(value: Any) -> str | None:
    """A checksum of the file that defines `value`, or None if it is a library's."""
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    path = getattr(module, "__file__", None)
    if path is None:  # built in, or else typed into a notebook
        return "" if module is None or module.__name__ == "__main__" else None
    if "-packages" in path or path.startswith(os.path.dirname(os.__file__)):
        return None
    return checksum(storage.read_bytes(path)) if storage.stat(path) else ""
