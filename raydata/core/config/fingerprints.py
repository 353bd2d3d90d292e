"""A hash of a user's function and of all that it uses, so that results are reused only if right."""

import contextlib
import copyreg
import dis
import enum
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
import types
import uuid
import warnings
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from raydata.core.config.parameters import Filled
from raydata.core.io import storage
from raydata.core.order.hashing import checksum, digest

_FILE_NAME = re.compile(r"/.*|[^\n]+\.[A-Za-z]\w{0,9}")
_RAYDATA = __file__.removesuffix("core/config/fingerprints.py")
_PLAIN_BASES = {"object", "ABC", "Module"}
_Definition = types.FunctionType | types.ModuleType | type


class _Opaque(Exception):
    """A value does not tell what it holds."""


def identity(
    value: Any,
    warn: Callable[[str], None] = warnings.warn,
    describe_file: Callable[[str], Any] = storage.stat,
) -> str:
    """Changes with a function's code, and with the user's code, values and files that it uses.

    If one of them cannot be looked into, `warn` is told and the result is new each time, so
    nothing that is keyed by it is reused. `describe_file` stands in for the files that it names.
    """
    try:
        return _Walk(ChainMap(), describe_file).fingerprint(value)
    except (_Opaque, RecursionError) as error:
        cause = error if isinstance(error, _Opaque) else "a deeply nested value"
        name = getattr(value, "__name__", "a function or a parameter of yours")
        warn(
            f"{name} uses {cause}, which cannot be fingerprinted, so its results are never "
            "reused. To reuse them, make that value inside the function."
        )
        return uuid.uuid4().hex


class _Walk:
    """Describes a value as JSON.

    The folders of trials are named by the result, so the outline that `describe` returns keeps
    its form from release to release. What the outline cannot tell apart goes into `_details`.
    """

    def __init__(
        self,
        seen: ChainMap[int, tuple[int, Any]],
        describe_file: Callable[[str], Any],
        count: int = 0,
    ) -> None:
        self._describe_file = describe_file
        #: By id, the number of each object and the object, so that no later one gets its id.
        self._seen = seen
        self._count = count
        self._details: list[Any] = []
        self._bases: list[type] = []

    def fingerprint(self, value: Any) -> str:
        outline = self.describe(value)
        details = []
        while self._details or self._bases:
            if self._details:
                details.append(self.describe(self._details.pop()))
                continue
            base = self._bases.pop()
            if id(base) not in self._seen:
                details.append(self.describe(base))
        return digest(outline, *details)

    def each(self, values: Iterable[Any]) -> list[Any]:
        return [self.describe(value) for value in values]

    def describe(self, value: Any) -> Any:
        if isinstance(value, Filled):
            return [value.template, self._path_or_text(value.without_secrets)]
        if isinstance(value, str | os.PathLike):
            return self._path_or_text(value)
        if value is None or isinstance(value, bool | int | float | bytes | np.generic):
            return repr(value)
        if isinstance(value, tuple):
            if type(value) is not tuple:
                self._details.append(type(value))
            return self.each(value)
        if id(value) in self._seen:
            self._details.append(self._seen[id(value)][0])
            return None
        self._count += 1
        self._seen[id(value)] = self._count, value
        if isinstance(value, _Definition):
            return self._definition(value)
        if isinstance(value, list | set | frozenset | Mapping):
            return self._collection(value)
        return self._object(value)

    def _path_or_text(self, value: str | os.PathLike[str]) -> Any:
        text = os.fspath(value)
        if (text is not value or _FILE_NAME.fullmatch(text)) and os.path.isfile(text):
            return self._describe_file(os.path.abspath(text))
        return repr(value) if isinstance(value, str) else ["path", text]

    def _collection(self, value: Any) -> Any:
        if isinstance(value, defaultdict):
            self._details.append(value.default_factory)
        if isinstance(value, Mapping):
            return self.each(value.items())
        if isinstance(value, list):
            return self.each(value)
        # A walk for each member, since their order differs from one process to the next.
        return sorted(
            _Walk(self._seen.new_child(), self._describe_file, self._count).fingerprint(member)
            for member in value
        )

    def _object(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return [value.co_code.hex(), value.co_names, self.each(value.co_consts)]
        if isinstance(value, functools.partial):
            return self.each([value.func, value.args, value.keywords])
        if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            self._details.append((str(value.dtype), value.shape))
            if value.dtype.hasobject:
                return self.each(value.reshape(-1).tolist())
            return checksum(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        return self.each(_parts(value))

    def _definition(self, value: Any) -> Any:
        source = _users_source(value)
        if source is None:
            if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
                self._details.append((value.__code__, _closure(value)))  # made while running
            # A class that has moved since a release says what it was called then.
            released_name = vars(value).get("fingerprint_name")
            return released_name or f"{getattr(value, '__module__', '')}.{value.__name__}"
        if isinstance(value, types.ModuleType):
            return source
        if isinstance(value, type):
            self._bases += [base for base in value.__bases__ if base.__name__ not in _PLAIN_BASES]
            return self.each(
                (name, member)
                for name, member in vars(value).items()
                if not name.startswith("__") or inspect.isfunction(member)
            )
        return self._function(value)

    def _function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        names = sorted({name for inner in _nested(code) for name in inner.co_names})
        closure = _closure(function)
        used = {name: function.__globals__.get(name) for name in names}
        outline = self.each([code, function.__defaults__, function.__kwdefaults__])
        for variables in (closure, used):
            outline.append([self._variable(name, value) for name, value in variables.items()])

        self._details += [item for item in vars(function).items() if item[0] != "__wrapped__"]
        modules = [*closure.values(), *used.values(), *_imported_inside(function)]
        self._details += _attributes(modules, names)
        if {"environ", "getenv"} & set(names):
            constants = [constant for inner in _nested(code) for constant in inner.co_consts]
            self._details += [os.getenv(text) for text in constants if isinstance(text, str)]
        return outline

    def _variable(self, name: str, value: Any) -> Any:
        """A module, or a definition under its own name, is known by that name once it was seen."""
        seen = isinstance(value, _Definition) and id(value) in self._seen
        if seen and (inspect.ismodule(value) or name in (value.__name__, "__class__")):
            return None
        return self.describe(value)


def _parts(value: Any) -> list[Any]:
    """The values that an object is made of."""
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, enum.Enum):
        return [type(value), value.name, value.value]
    if type(value).__name__ == "_abc_data":  # what ABCMeta keeps in each class
        return [type(value), None]
    return _pickled_parts(value)


def _pickled_parts(value: Any) -> list[Any]:
    """What pickle would save of an object, which is all that a worker gets of it."""
    kind = type(value)
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(value, torch.Tensor):  # its pickle holds a memory address
            flat = value.detach().cpu().to_dense().reshape(-1).contiguous()
            return [str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()]
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception as error:
        raise _Opaque(f"a {kind.__module__}.{kind.__name__}") from error
    if isinstance(reduced, str):  # saved by its name, as a built-in or a cached function is
        wrapped = getattr(value, "__wrapped__", None)
        return [kind, reduced, wrapped or getattr(value, "__module__", None)]
    parts: list[Any] = [*reduced, None, None, None]
    build, arguments, state, items, pairs = parts[:5]
    if build.__name__ == "__newobj__" and len(arguments) == 1 and not (items or pairs):
        return [kind, state or None]
    return [build, arguments, state, list(items or ()), list(pairs or ())]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _closure(function: types.FunctionType) -> dict[str, Any]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            closure[name] = cell.cell_contents
    return closure


def _imported_inside(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """The user's modules that the function imports when it runs."""
    for code in _nested(function.__code__):
        steps = list(dis.get_instructions(code))
        steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError, ValueError):  # the call will say so
                    package = function.__globals__.get("__package__")
                    name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                    top = importlib.util.find_spec(name.partition(".")[0])
                    if top and not is_library(top.origin or ""):
                        yield importlib.import_module(name)


def _attributes(values: list[Any], names: list[str]) -> list[tuple[str, Any]]:
    """What code with these names may take from the user's modules among `values`."""
    attributes = []
    todo = list(values)
    done = set()
    while todo:
        module = todo.pop()
        if inspect.ismodule(module) and module not in done and _users_source(module) is not None:
            done.add(module)
            members = [(name, vars(module)[name]) for name in names if name in vars(module)]
            attributes += members
            todo += [value for _, value in members]
    return attributes


def is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def is_library(path: str) -> bool:
    standard = os.path.dirname(os.__file__)
    return is_installed(path) or path.startswith((standard, _RAYDATA, "built-in", "frozen"))


def _users_source(value: Any) -> str | None:
    """A checksum of the file that defines `value`, or None if it is a library's."""
    module = value if inspect.ismodule(value) else sys.modules.get(value.__module__)
    path = getattr(module, "__file__", None)
    if path is None:  # built in, or else typed into a notebook
        return "" if module is None or module.__name__ == "__main__" else None
    if is_library(path):
        return None
    return checksum(storage.read_bytes(path)) if storage.stat(path) else ""
