"""The names, arguments, keys and flags that a program can use, as facts of one line each."""

import inspect
import re
import typing
from typing import NamedTuple

import pydantic
import typer

import raydata
from raydata.cli import app

#: These are about raydata's insides, and promise nothing.
_NOT_FOR_USERS = ("architecture.md", "benchmarks.md")
#: What the docs call a store, as in `data.classes`.
_STORE = r"(data|store|self|sources\[name\])"


class Fact(NamedTuple):
    text: str
    #: Patterns that one page of the docs must all have, for the fact to be a promise.
    mentions: tuple[str, ...]


def facts(stores):
    """Of the raydata that is imported, given a store of each kind."""
    for name in raydata.__all__:
        yield from _export(name, getattr(raydata, name))
    stores = {data.kind: data for data in stores}
    for kind, data in stores.items():
        yield from _members(f"{kind} store", data, _STORE)
    with raydata.Loader(stores["table"], 4, num_actors=0) as loader:
        yield from _members("Loader", loader, "loader")
    yield from _members("SavedModel", raydata.SavedModel, r"load_model\([^)]*\)")
    yield from _members("EdgeDecoder", raydata.EdgeDecoder, "(EdgeDecoder|decoder)")
    yield from _commands()


def documented(stores, checkout):
    """The facts that a checkout's user docs show."""
    paths = [checkout / "README.md", *checkout.glob("docs/*.md")]
    pages = [path.read_text() for path in paths if path.name not in _NOT_FOR_USERS]
    return {
        fact.text
        for fact in facts(stores)
        for page in pages
        if all(re.search(mention, page) for mention in fact.mentions)
    }


def _export(name, value):
    mentions = (rf"(raydata\.|`){name}\b",)
    if name[0].islower():
        mentions = (rf"raydata\.{name}\b",)
    yield Fact(f"raydata.{name}", mentions)
    if not isinstance(value, type):
        yield from _arguments(name, value, mentions)
    elif issubclass(value, Exception):
        if value is not raydata.RaydataError and issubclass(value, raydata.RaydataError):
            yield Fact(f"{name} is a RaydataError", mentions)
    elif value is raydata.SweepConfig:
        yield from _keys("sweep config", value)
    elif issubclass(value, pydantic.BaseModel):
        if "kind" in value.model_fields:
            yield from _keys(f"{value.model_fields['kind'].default} config", value)
    elif not inspect.isabstract(value):
        yield from _arguments(name, value, mentions)


def _members(title, holder, receiver):
    for name in dir(holder):
        if name.startswith("_"):
            continue
        mentions = (rf"\b{receiver}\.{name}\b",)
        if title == "Loader":  # its page also shows calls bare
            mentions = (rf"\b{receiver}\.{name}\b|`{name}\(",)
        yield Fact(f"{title}.{name}", mentions)
        member = inspect.getattr_static(holder, name)
        if inspect.isfunction(member):
            yield from _arguments(f"{title}.{name}", member, mentions)


def _arguments(name, function, mentions):
    parameters = inspect.signature(function).parameters
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    named = [
        parameter
        for parameter in parameters.values()
        if parameter.name != "self" and parameter.kind not in variadic
    ]
    required = sum(parameter.default is parameter.empty for parameter in named)
    for count in range(required, len(named) + 1):  # to require fewer breaks nothing
        yield Fact(f"{name} requires {count} of its arguments", mentions)
    for place, parameter in enumerate(named):
        text = f"{name} takes {parameter.name}"
        if parameter.default is not parameter.empty:
            text += f"={parameter.default!r}"
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            text += f" in place {place}"
        call = rf"\b{name.rpartition('.')[2]}\((?:[^()]|\([^()]*\))*"
        yield Fact(text, (*mentions, rf"{call}\b{parameter.name}\b"))


def _keys(title, config):
    for synonym, key in config.synonyms.items():
        yield Fact(f"{title}.{synonym} means {key}", (rf"`{synonym}\b",))
    for key, field in config.model_fields.items():
        mentions = (rf"`{key}\b",)
        text = f"{title}.{key}"
        default = field.get_default(call_default_factory=True)
        if not field.is_required() and not isinstance(default, pydantic.BaseModel):
            text += f" is {default!r} by default"
        yield Fact(text, mentions)
        yield from _values(f"{title}.{key}", field.annotation, mentions)


def _values(title, annotation, mentions):
    if typing.get_origin(annotation) is typing.Literal:
        for choice in typing.get_args(annotation):
            yield Fact(f"{title} may be {choice!r}", (*mentions, re.escape(f"{choice}`")))
    elif isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        yield from _keys(title, annotation)
    else:
        for member in typing.get_args(annotation):
            yield from _values(title, member, mentions)


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        required = sum(parameter.required for parameter in command.params)
        for count in range(required, len(command.params) + 1):
            text = f"raydata {name} requires {count} of its arguments"
            yield Fact(text, (rf"raydata {name}\b",))
        for parameter in command.params:
            if parameter.param_type_name == "option":
                for flag in parameter.opts:
                    yield Fact(f"raydata {name} {flag}", (rf"{flag}\b",))
