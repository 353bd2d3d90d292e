"""Writes the pages of the reference from the code, as plain Markdown: `make reference`."""

import functools
import re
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
_LINE_LENGTH = 88

#: What the reference shows is a promise. These classes have further members, which raydata's own
#: modules share. Any other class shows all members that are public and have a docstring.
_MEMBERS = {
    "Loader": "data epoch step last_place rank world_size global_batch_size num_samples "
    "global_count local_count num_actors skipped stats sampler state_dict load_state_dict seek "
    "set_epoch steps_in samples exclude close",
    "SavedModel": "model data transform version facts scored predict act processor __call__ to",
    "Processor": "keys history rate action_offsets __call__ actions save",
    "Store": "kind uri version splits config report fingerprint head with_options to_dataset "
    "kept_versions at_version changes_since pin",
    "VideoStore": "classes num_classes samples where join derive",
    "EpisodeStore": "features statistics normalize unnormalize processor samples where join derive",
    "SequenceStore": "item_field item_width vocab_size masking_token id_map item_features",
    "ItemStore": "",
    "GraphStore": "classes num_classes node_ids over_nodes part",
    "RelationStore": "node_counts families node_ids positives adjacency",
    "TableStore": "feature_names task classes id_counts preprocessing encoding id_map",
    "MixStore": "sources shares processor",
}
_EXT_MEMBERS = {
    "BatchSource": "group_samples max_threads batches",
    "Changes": "unit changed moved",
    "Classification": "",
    "Config": "synonyms earlier_defaults",
    "EpochSpec": "is_training bits",
    "Ingestion": "shards fresh will_read map remember previous scratch warn show_guess reject",
    "Job": "scratch top_k embeddings node_type only findings ingest batches",
    "LoadStats": "",
    "MultiLabel": "",
    "Objective": "task targets plan_predictions size loss takes_rows request_columns sample_keys "
    "all_in_train labelled renumberings batches_for kept_shards",
    "Preview": "path columns text has_splits has_header target split_column text_lines",
    "SampleSource": "block_samples samples blank finish",
    "Shards": "put_bytes put_file put_json put_table put_arrays buffer json table arrays",
    "Source": "spec total shuffled_indices sample_ids sample_columns present_in admitted",
    "Store": "config_type format_version drops_last content shards build source _dataset _head "
    "given_splits figures",
    "Supervised": "classes",
    "TrainedModel": "facts data transform run",
}
#: Programs get these from raydata, and never call their constructors.
_HANDED_OUT = {
    "Store",
    "SavedModel",
    "Processor",
    "Ingestion",
    "Job",
    "LoadStats",
    "Preview",
    "Shards",
}

_SECTIONS = {
    "Ingesting and loading": "ingest open verify from_dataset mix Loader Store",
    "Sweeps and registered models": "sweep load_model predict evaluate list_versions promote "
    "roll_back SavedModel",
    "Policies on a robot": "load_processor Processor",
    "Batches of sequences and items": "SequentialModelInputData SequentialModuleLabelData "
    "LabelFunctionOutput ItemData ItemTextData",
    "Link prediction": "TrainingBatch EdgeDecoder auroc average_precision filtered_mrr",
}
_EXT_SECTIONS = {
    "Kinds and configs": "Kind Config Location Locations Names Ratio Seed",
    "Ingesting": "Store Built Changes Ingestion Task Shards Shard File expand read_bytes digest",
    "Making batches": "Source SampleSource BatchSource Sample EpochSpec BatchSlice positions_of "
    "Shuffle Stream stack to_torch load_or_replace BadSample LoadStats",
    "Training and predicting": "Objective Supervised LearningTask Classification MultiLabel "
    "Regression Outcomes TrainedModel Job Plan Predictions Column SampleKeys Renumbering "
    "Incomparable",
    "Writing a first config": "Starter Proposal Evidence Line Preview",
    "Figures in the report": "Figure Bars HeatMap Pictures",
}
_INTEGRATIONS = ("integrations.huggingface.Trainer", "integrations.lightning.callback")


@functools.cache
def _package() -> griffe.Object | griffe.Alias:
    return griffe.load(
        "raydata",
        search_paths=[DOCS.parent],
        docstring_parser="google",
        docstring_options={"warnings": False, "returns_multiple_items": False},
        extensions=griffe.load_extensions("griffe_sphinx"),  # reads `#:` comments
    )


def _target(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if isinstance(member, griffe.Alias) else member


def _find(path: str) -> griffe.Object:
    return _target(_package()[path])


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _parameters(member: griffe.Function | griffe.Class) -> list[griffe.Parameter]:
    if isinstance(member, griffe.Class) and "NamedTuple" in map(str, member.bases):
        fields = [field for field in member.attributes.values() if "property" not in field.labels]
        return [
            griffe.Parameter(field.name, annotation=field.annotation, default=field.value)
            for field in fields
        ]
    return [parameter for parameter in member.parameters if parameter.name not in ("self", "cls")]


def _spelled(parameters: Sequence[griffe.Parameter]) -> Iterator[str]:
    keywords_began = False
    for parameter in parameters:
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


def _signature(member: griffe.Object) -> Iterator[str]:
    if not isinstance(member, griffe.Function | griffe.Class) or member.name in _HANDED_OUT:
        return
    parameters = list(_spelled(_parameters(member)))
    if member.is_class and not parameters:
        return
    returns = getattr(member, "returns", None)
    ending = f" -> {returns}" if returns else ""
    text = f"{member.name}({', '.join(parameters)}){ending}"
    if len(text) > _LINE_LENGTH:
        lines = [f"    {parameter}," for parameter in parameters]
        text = "\n".join([f"{member.name}(", *lines, f"){ending}"])
    text = re.sub(r"\b(AnyStore\b|Store\[Any\])", "Store", text)
    yield f"```py\n{text}\n```"


def _prose(member: griffe.Object) -> Iterator[str]:
    if member.docstring is None:
        raise SystemExit(f"{member.path} is in the reference, and has no docstring. Write one.")
    for section in member.docstring.parsed:
        if isinstance(section, griffe.DocstringSectionText):
            yield section.value
        elif isinstance(section, griffe.DocstringSectionReturns):
            yield f"**Returns:** {_one_line(section.value[0].description)}"
        elif isinstance(section, griffe.DocstringSectionRaises):
            for error in section.value:
                yield f"**Raises** `{error.annotation}`: {_one_line(error.description)}"
        else:
            yield "\n".join(
                f"- `{item.name.replace(', ', '`, `')}`: {_one_line(item.description)}"
                for item in section.value
            )


def _attribute(member: griffe.Attribute) -> str:
    return f"- `{member.name}`: {_one_line(' '.join(_prose(member)))}"


def _members(title: str, owner: griffe.Object, chosen: dict[str, str]) -> Iterator[str]:
    if owner.name in chosen:
        members = [_target(owner.all_members[name]) for name in chosen[owner.name].split()]
    else:
        members = [_target(member) for name, member in owner.members.items() if name[0] != "_"]
        members = [member for member in members if member.docstring]
    if attributes := [member for member in members if isinstance(member, griffe.Attribute)]:
        yield "**Attributes:**"
        yield "\n".join(map(_attribute, attributes))
    for method in members:
        if method.is_function:
            yield from _entry(f"{title}.{method.name}", method, level=4)


def _entry(title: str, member: griffe.Object, level: int = 3) -> Iterator[str]:
    yield f"{'#' * level} `{title}`"
    yield from _signature(member)
    if "classmethod" in member.labels:
        yield "This is a class method."
    yield from _prose(member)


def _sections(module: str, sections: dict[str, str], chosen: dict[str, str]) -> Iterator[str]:
    for section, names in sections.items():
        yield f"## {section}"
        for name in names.split():
            member = _find(module + name)
            yield from _entry(name, member)
            if member.is_class:
                yield from _members(name, member, chosen)


def _stores() -> Iterator[str]:
    yield "## Stores by kind"
    yield "A store, here called `data`, has these members besides those of [`Store`](#store)."
    for kind in KINDS:
        store = _find(find_kind(kind).store.replace(":", ".").removeprefix("raydata."))
        yield f"### `kind: {kind}`"
        yield from _prose(store)
        yield from _members("data", store, _MEMBERS)


def _configs() -> Iterator[str]:
    yield "## Configs"
    yield "Each takes the keys of a YAML config as keyword arguments, and checks them at once."
    for config, title in options_page.section_titles().items():
        if config.__name__ in raydata.__all__:
            yield f"### `{config.__name__}`"
            yield from _prose(_find(config.__name__))
            yield f"Its keys are under [{title}](options.md#{title}) in the options."


def _errors() -> Iterator[str]:
    yield "## Errors"
    errors = [getattr(raydata, name) for name in sorted(raydata.__all__) if name.endswith("Error")]
    for error in sorted(errors, key=lambda error: len(error.__mro__)):
        yield from _entry(error.__name__, _find(error.__name__))
        if error is not raydata.RaydataError:
            bases = " and a ".join(f"`{base.__name__}`" for base in error.__bases__)
            yield f"It is a {bases}. A command exits with {error.exit_status}."


def _models() -> Iterator[str]:
    yield "## Reference models"
    yield (
        "These small torch modules are in `raydata.models`. A sweep takes one by "
        "`model_package: raydata.models`, and its arguments after `data` can be searched."
    )
    for name in _find("models").exports or ():
        yield from _entry(f"models.{name}", _find(f"models.{name}"))


def api_page() -> str:
    parts = [
        "# Python API",
        f"Every public name of `raydata`. {_NOTICE}",
        *_sections("", _SECTIONS, _MEMBERS),
        *_stores(),
        *_configs(),
        *_errors(),
        *_models(),
        "## Integrations",
    ]
    for path in _INTEGRATIONS:
        parts += _entry(path, _find(path))
    return "\n\n".join(parts) + "\n"


def ext_page() -> str:
    parts = [
        "# API for new kinds",
        f"Every name in `raydata.ext`, which [Adding a kind](extending.md) puts to use. {_NOTICE}",
        next(_prose(_find("ext"))).split("\n\n", 1)[1],
        *_sections("ext.", _EXT_SECTIONS, _EXT_MEMBERS),
    ]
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
        if not parameter.help:
            raise SystemExit(f"`{parameter.name}` of `raydata {name}` has no help. Write one.")
        meaning = parameter.help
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
