"""Prints the reference page of every config key: `python -m raydata.reference`."""

import json
import pkgutil
import typing
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from raydata.core.config.base import Config
from raydata.kinds import KINDS
from raydata.sweeps.config import SweepConfig


def _nested(annotation: Any) -> Iterator[type[Config]]:
    if isinstance(annotation, type) and issubclass(annotation, Config):
        yield annotation
    for member in typing.get_args(annotation):
        yield from _nested(member)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    unset = field.default is None or field.default in ((), {}) or isinstance(field.default, Config)
    return "" if unset else f"`{json.dumps(field.default).strip(chr(34))}`"


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [f"`{choice}`" for choice in typing.get_args(annotation)]
    return [choice for member in typing.get_args(annotation) for choice in _choices(member)]


def render() -> str:
    sections = {name: pkgutil.resolve_name(kind).config_type for name, kind in KINDS.items()}
    sections["sweep"] = SweepConfig
    lines = ["# Options", "", "Generated from the config classes by `python -m raydata.reference`."]
    todo, titles = list(sections.items()), {config: name for name, config in sections.items()}
    for title, config in todo:
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in config.model_fields.items():
            notes = [" ".join((field.description or "").split()).replace("|", "\\|")]
            if key != "kind" and (choices := _choices(field.annotation)):
                notes.append(f"Takes {', '.join(choices)}.")
            for inner in _nested(field.annotation):
                if inner not in titles:
                    titles[inner] = key if key not in titles.values() else f"{title}-{key}"
                    todo.append((titles[inner], inner))
                notes.append(f"See [{titles[inner]}](#{titles[inner]}).")
            if others := [f"`{other}`" for other, own in config.synonyms.items() if own == key]:
                notes.append(f"Also {', '.join(others)}.")
            if key != "kind":
                lines.append(f"| `{key}` | {_default(field)} | {' '.join(notes).strip()} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(render(), end="")
