"""Writes the pages of the reference from the code, as plain Markdown: `make reference`."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import griffe
import options_page
import typer

import raydata
import raydata.ext
from raydata.cli import app
from raydata.kinds.registry import KINDS, find_kind

DOCS = Path(__file__).parent
_NOTICE = "Generated from the code by `make reference`."
_LINE_LENGTH = 90

#: What a program may use of a store. The other members are for kinds, and stand under `ext.Store`.
_STORE_MEMBERS = {
    "Store": "kind uri version splits config report fingerprint head with_options to_dataset "
    "kept_versions at_version changes_since pin",
    "video": "classes num_classes",
    "episodes": "normalize unnormalize",
    "sequences": "id_map vocab_size masking_token",
    "items": "",
    "graph": "",
    "relations": "node_ids families",
    "table": "",
    "mix": "sources shares",
}


@functools.cache
def _load() -> griffe.Object | griffe.Alias:
    return griffe.load(
        "raydata",
        search_paths=[DOCS.parent],
        docstring_parser="google",
        docstring_options={"warnings": False},
        extensions=griffe.load_extensions("griffe_sphinx"),  # reads `#:` comments
    )


def _target(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if isinstance(member, griffe.Alias) else member


def _parameters(function: griffe.Function | griffe.Class) -> Iterator[str]:
    keywords_began = False
    for parameter in function.parameters:
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        stars = {
            griffe.ParameterKind.var_positional: "*",
            griffe.ParameterKind.var_keyword: "**",
        }.get(parameter.kind, "")
        if parameter.kind is griffe.ParameterKind.keyword_only and not keywords_began:
            yield "*"
        keywords_began |= parameter.kind is griffe.ParameterKind.keyword_only or bool(stars)
        text = stars + parameter.name
        if parameter.annotation:
            text += f": {parameter.annotation}"
        yield f"{text} = {parameter.default}" if parameter.default and not stars else text


def _signature(name: str, member: griffe.Object) -> str | None:
    if isinstance(member, griffe.Attribute):
        if member.annotation:
            return f"{name}: {member.annotation}"
        return None
    assert isinstance(member, griffe.Function | griffe.Class)
    parameters = list(_parameters(member))
    if isinstance(member, griffe.Class) and not parameters:
        return None
    returns = getattr(member, "returns", None)
    ending = f" -> {returns}" if returns else ""
    line = f"{name}({', '.join(parameters)}){ending}"
    if len(line) <= _LINE_LENGTH:
        return line
    return "\n".join([f"{name}(", *(f"    {text}," for text in parameters), f"){ending}"])


def _prose(member: griffe.Object) -> Iterator[str]:
    if member.docstring is None:
        raise SystemExit(f"{member.path} is in the reference, and has no docstring. Write one.")
    for section in member.docstring.parsed:
        if isinstance(section, griffe.DocstringSectionText):
            yield section.value
        elif isinstance(section, griffe.DocstringSectionReturns):
            text = " ".join(item.description for item in section.value)
            yield f"Returns: {text}"
        elif isinstance(section, griffe.DocstringSectionRaises):
            yield from (f"Raises `{item.annotation}`: {item.description}" for item in section.value)
        else:
            yield "\n".join(
                f"- `{item.name}`: {' '.join(item.description.split())}" for item in section.value
            )


def _entry(name: str, member: griffe.Object, level: int, *, signed: bool = True) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if signed and (signature := _signature(name.rpartition(".")[2], member)):
        yield f"```py\n{signature}\n```"
    yield from _prose(member)


def _members(title: str, owner: griffe.Object, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        yield from _entry(f"{title}.{name}", _target(owner.all_members[name]), 4)


def _documented_members(owner: griffe.Object) -> list[str]:
    """A constructor's arguments are described with the class, and a config's keys in options.md."""
    members = {name: _target(member) for name, member in owner.members.items()}
    return [name for name, member in members.items() if member.docstring and name[0] != "_"]


def _export(name: str, member: griffe.Object, for_kinds: bool) -> Iterator[str]:
    is_store = name == "Store"
    yield from _entry(name, member, 3, signed=not is_store)
    if not member.is_class:
        return
    if name.endswith("Config") and not for_kinds:
        yield "Its keys are in [Options](options.md)."
        return
    names = _documented_members(member)
    if is_store:
        for_users = _STORE_MEMBERS["Store"].split()
        names = [name for name in names if name not in for_users] if for_kinds else for_users
    yield from _members(name, member, names)


def _section(name: str, member: griffe.Object) -> str:
    if name.endswith("Error"):
        return "Errors"
    if name.endswith("Config"):
        return "Configs"
    return "Classes" if member.is_class else "Functions"


def api_page() -> str:
    package = _load()
    exports = {name: _target(package[name]) for name in sorted(raydata.__all__)}
    parts = ["# Python API", f"Every name that `import raydata` gives. {_NOTICE}"]
    for section in ("Functions", "Classes", "Configs", "Errors"):
        parts.append(f"## {section}")
        for name, member in exports.items():
            if _section(name, member) == section:
                parts += _export(name, member, for_kinds=False)
    parts += ["## Stores by kind", "Each has these members, besides those of [`Store`](#store)."]
    for name in KINDS:
        store = package[find_kind(name).store.replace(":", ".").removeprefix("raydata.")]
        parts += _entry(f"kind: {name}", store, 3, signed=False)
        parts += _members("data", store, _STORE_MEMBERS[name].split())
    return "\n\n".join(parts) + "\n"


def ext_page() -> str:
    module = _target(_load()["ext"])
    parts = ["# API for new kinds", f"Every name in `raydata.ext`. {_NOTICE}", *_prose(module)]
    parts.append("## Names")
    for name in sorted(raydata.ext.__all__, key=str.lower):
        parts += _export(name, _target(module[name]), for_kinds=True)
    return "\n\n".join(parts) + "\n"


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar
    if parameter.is_flag:
        return parameter.opts[0]
    return f"{parameter.opts[0]} {parameter.metavar or parameter.name.split('_')[-1].upper()}"


def _command(name: str, command: Any) -> Iterator[str]:
    arguments = [item for item in command.params if item.param_type_name == "argument"]
    options = [item for item in command.params if item not in arguments]
    usage = [_spelling(item) for item in arguments + options if item in arguments or item.required]
    if options:
        usage.append("[OPTIONS]")
    yield f"## raydata {name}"
    yield f"```text\nraydata {name} {' '.join(usage)}\n```"
    yield command.help
    rows = ["| Argument | Meaning |", "|---|---|"]
    for parameter in arguments + options:
        meaning = parameter.help or ""
        if parameter.default is not None and parameter.default is not False:
            meaning += f" The default is `{parameter.default}`."
        rows.append(f"| `{_spelling(parameter)}` | {meaning} |")
    yield "\n".join(rows)


def command_page() -> str:
    program: Any = typer.main.get_command(app)
    rows = ["| Command | What it does |", "|---|---|"]
    for name, command in program.commands.items():
        rows.append(f"| [`{name}`](#raydata-{name}) | {command.help.splitlines()[0]} |")
    parts = ["# Command line", f"Every command of `raydata`. {_NOTICE}", "\n".join(rows)]
    parts.append(program.epilog)
    for name, command in program.commands.items():
        parts += _command(name, command)
    return "\n\n".join(parts) + "\n"


PAGES = {
    "api.md": api_page,
    "api-ext.md": ext_page,
    "commands.md": command_page,
    "options.md": options_page.render,
}

if __name__ == "__main__":
    for page, render in PAGES.items():
        (DOCS / page).write_text(render())
