"""The reference page of every config key."""

import json
import typing
from collections.abc import Iterator

from pydantic.fields import FieldInfo

from raydata.core.config.base import Config
from raydata.kinds.registry import KINDS, store_type
from raydata.sweeps.config import Loop, SweepConfig


def _nested(annotation: object) -> Iterator[type[Config]]:
    if isinstance(annotation, type) and issubclass(annotation, Config):
        yield annotation
    for member in typing.get_args(annotation):
        yield from _nested(member)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.default
    if default is None or default in ((), {}) or isinstance(default, Config):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def _choices(annotation: object) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [f"`{choice}`" for choice in typing.get_args(annotation) if isinstance(choice, str)]
    return [choice for member in typing.get_args(annotation) for choice in _choices(member)]


def _limits(annotation: object) -> list[str]:
    """The upper bounds in a type or in a field, but for those of shares and of int64."""
    upper_bound = getattr(annotation, "le", 1)
    if 1 < upper_bound < 2**63 - 1:
        return [f"{upper_bound:,}"]
    if isinstance(annotation, FieldInfo):
        members = (annotation.annotation, *annotation.metadata)
    else:
        members = typing.get_args(annotation)
    return [limit for member in members for limit in _limits(member)]


def _meaning(config: type[Config], key: str, titles: dict[type[Config], str]) -> str:
    field = config.model_fields[key]
    sentences = [" ".join((field.description or "").split()).replace("|", "\\|")]
    if choices := dict.fromkeys(_choices(field.annotation)):
        sentences.append(f"Takes {', '.join(choices)}.")
    if limits := dict.fromkeys(_limits(field)):
        sentences.append(f"The limit is {', '.join(limits)}.")
    for inner in _nested(field.annotation):
        sentences.append(f"See [{titles[inner]}](#{titles[inner]}).")
    if others := [f"`{other}`" for other, meant in config.synonyms.items() if meant == key]:
        sentences.append(f"Also {', '.join(others)}.")
    return " ".join(sentences).strip()


def section_titles() -> dict[type[Config], str]:
    """The kinds' configs and the sweep's, then those nested in them, named for their keys."""
    titles = {store_type(name).config_type: name for name in KINDS} | {SweepConfig: "sweep"}
    configs = list(titles)
    for config in configs:
        for key, field in config.model_fields.items():
            for inner in _nested(field.annotation):
                if inner not in titles:
                    titles[inner] = f"{titles[config]}-{key}" if key in titles.values() else key
                    configs.append(inner)
    return titles


def _fields(config: type[Config]) -> list[tuple[str, FieldInfo]]:
    """A sweep's own keys come before those of its training loop."""
    fields = config.model_fields.items()
    return sorted(fields, key=lambda item: config is SweepConfig and item[0] in Loop.model_fields)


def render() -> str:
    lines = ["# Options", "", "Generated from the config classes by `make reference`."]
    titles = section_titles()
    for config, title in titles.items():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in _fields(config):
            if key != "kind":
                lines.append(f"| `{key}` | {_default(field)} | {_meaning(config, key, titles)} |")
    return "\n".join(lines) + "\n"
