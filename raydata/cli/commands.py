"""The commands, and the one way in which they print.

Each imports what it needs when it runs, so that `--help` is instant.
"""

import json
import sys
import warnings
from pathlib import PurePath
from typing import Annotated, TextIO

import typer

from raydata.core.errors import ConfigError, RunError

_CELL_CHARACTERS = 72
_LIST_ITEMS = 8
_LISTED_PROBLEMS = 20

ConfigPath = Annotated[str, typer.Argument(metavar="CONFIG", help="The config, as a YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Values that replace the config's, in YAML."),
]
Actors = Annotated[
    int | None,
    typer.Option(
        min=0, help="The number of Ray actors, by default one for each CPU. 0 uses no Ray."
    ),
]
Prune = Annotated[
    bool, typer.Option("--prune", help="Delete the store's earlier versions that nothing uses.")
]
Fresh = Annotated[
    bool, typer.Option("--fresh", help="Forget the store's ids and splits, and choose them anew.")
]
StorePath = Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URI.")]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL@ALIAS", help="The model's name, and an alias or a version.")
]
TransformName = Annotated[
    str | None, typer.Option(help="Your function for each sample, as file.py:name.")
]
ModelStore = Annotated[
    str | None, typer.Option(help="The store that a graph model reads, if it has moved or grown.")
]
RegistryPath = Annotated[
    str | None,
    typer.Option(help="A sweep's output folder or an MLflow URI, by default runs/MODEL."),
]


def show(text: str, file: TextIO | None = None) -> None:
    """Print without secrets, and without control characters that a terminal would obey."""
    from raydata.core.findings import printable
    from raydata.core.io.secrets import redact

    print(printable(redact(text)), file=file, flush=True)


def show_error(text: str) -> None:
    """A model's error may quote any value that it was given."""
    from raydata.core.io.secrets import mask

    show(mask(text), file=sys.stderr)


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """In place of `warnings.showwarning`, which would print a file's name as it is."""
    from raydata.core.findings import printable

    show(printable(f"warning: {message}", lines=False), file=sys.stderr)


def ingest(
    config: ConfigPath,
    overrides: Overrides = None,
    out: Annotated[
        str | None,
        typer.Option(help="The store's folder or URI, by default stores/NAME for NAME.yaml."),
    ] = None,
    num_actors: Actors = None,
    prune: Prune = False,
    fresh: Fresh = False,
) -> None:
    """Read raw files into a store.

    Run again, it does only what is missing or changed.
    """
    from raydata import api

    api.ingest(
        config, out, overrides=overrides or (), num_actors=num_actors, prune=prune, fresh=fresh
    )


def info(
    store: StorePath,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 5,
    split: Annotated[
        str | None, typer.Option(help="The split whose rows are shown, by default the first.")
    ] = None,
    version: Annotated[
        int | None, typer.Option(min=1, help="The version to show, by default the latest.")
    ] = None,
) -> None:
    """Show what a store holds.

    It prints the splits, how the inputs were read, the versions and the first rows.
    """
    from raydata.core.findings import printable
    from raydata.core.io import storage
    from raydata.core.store.report import describe, describe_versions
    from raydata.core.store.versions import read_manifest, read_pins
    from raydata.kinds.registry import open_store

    data = open_store(storage.absolute(store), version)
    split = split or next(iter(data.splits))
    data.require_split(split)
    sources = data.shards.table(data.manifest["sources"])["uri"].to_pylist()
    sizes = ", ".join(f"{name} {count:,}" for name, count in data.splits.items())
    lines = [f"{data.uri}: {data.kind} ({sizes}), version {data.version}"]
    if sources:
        others = f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""
        lines.append(f"from {sources[0]}{others}")
    lines += describe(data.report)
    lines += describe_versions(read_manifest(data.uri), data.kept_versions(), read_pins(data.uri))
    lines += data.outdated()
    show("\n  ".join(printable(line, lines=False) for line in lines))
    if not rows:
        return
    try:
        table = data.head(rows, split)
    except ConfigError as error:
        show(f"\n{error}")
        return
    width = max(map(len, table.column_names))
    for number, row in enumerate(table.to_pylist()):
        show(f"\n{split}[{number}]")
        for name, value in row.items():
            show(printable(f"  {name:<{width}}  {_cell(value)}", lines=False))


def _cell(value: object) -> str:
    if isinstance(value, list):
        more = f", ... {len(value):,} in all" if len(value) > _LIST_ITEMS else ""
        return f"[{', '.join(map(_cell, value[:_LIST_ITEMS]))}{more}]"
    text = f"{value:.7g}" if isinstance(value, float) and value % 1 else str(value)
    if len(text) <= _CELL_CHARACTERS:
        return text
    return f"{text[: _CELL_CHARACTERS // 2]} ... {text[-_CELL_CHARACTERS // 2 :]}"


def verify(store: StorePath) -> None:
    """Check a store and its sources.

    It lists damaged files, and sources that have changed or are gone, and then exits with 1.
    """
    from raydata import api
    from raydata.core.findings import printable

    if problems := api.verify(store):
        lines = [f"{store} fails its checks:", *problems[:_LISTED_PROBLEMS]]
        if len(problems) > _LISTED_PROBLEMS:
            lines.append(f"... and {len(problems) - _LISTED_PROBLEMS:,} more.")
        raise RunError("\n".join(printable(line, lines=False) for line in lines))
    show(f"{store} matches its manifest and its sources.")


def init(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, a folder or a glob.")],
    answers: Annotated[
        list[str] | None,
        typer.Argument(metavar="[text.KEY=VALUE]...", help="How to read text that is ambiguous."),
    ] = None,
    out: Annotated[str, typer.Option(help="The config to write.")] = "raydata.yaml",
    kind: Annotated[str | None, typer.Option(help="The kind of data, if you know it.")] = None,
    buckets: Annotated[
        bool,
        typer.Option("--buckets", help="Give videos and stills buckets that suit their shapes."),
    ] = False,
) -> None:
    """Write a first config for your files."""
    from raydata.cli.first_config import write_config

    show(write_config(path, out, answers or (), kind, buckets))


def preview(
    config: ConfigPath,
    overrides: Overrides = None,
    out: Annotated[
        str, typer.Option(help="The picture to write, a .png or a .jpg.")
    ] = "preview.png",
    store: Annotated[
        str | None,
        typer.Option(
            help="The store, by default stores/NAME, or with overrides stores/NAME-preview."
        ),
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="The split, by default the first. Only train is shuffled.")
    ] = None,
    global_batch_size: Annotated[
        int, typer.Option(min=1, max=256, help="The number of samples in the batch.")
    ] = 8,
    seed: Annotated[int, typer.Option(min=0, help="The loader's seed.")] = 0,
    epoch: Annotated[int, typer.Option(min=0, help="The epoch that the batch is from.")] = 0,
    step: Annotated[
        int,
        typer.Option(
            min=0, help="The step. With a run's seed and batch size, you see that run's batch."
        ),
    ] = 0,
    bucket: Annotated[
        int | None,
        typer.Option(min=0, help="Draw the first step from --step on that has this bucket."),
    ] = None,
    transform: TransformName = None,
    num_actors: Actors = None,
) -> None:
    """Draw a batch as a picture.

    It shows frames, depth, latents and sound as the model gets them, after augmentation and your
    transform.
    """
    from raydata import api
    from raydata.cli import drawing, trial_loader
    from raydata.core.config.functions import load_reference

    picture_format = drawing.format_of(out)
    function = load_reference(transform) if transform else None
    if overrides and not store:  # an experiment must not change the store that training reads
        store = f"stores/{PurePath(config).stem}-preview"
    data = api.ingest(config, store, overrides=overrides or (), num_actors=num_actors)
    split = split or next(iter(data.splits))
    options = {"split": split, "seed": seed, "transform": function, "num_actors": 0}
    with trial_loader.open_loader(data, global_batch_size, split == "train", options) as loader:
        if bucket is not None:
            step = trial_loader.step_of_bucket(loader, bucket, epoch, step)
        loader.seek(epoch, step)
        batch = next(iter(loader))
        for line in trial_loader.describe_buckets(loader, epoch, step):
            show(line)
    for line in drawing.draw(batch, getattr(data, "classes", []), out, picture_format):
        show(line)
    show(f"Wrote {out}")


def profile(
    config: ConfigPath,
    overrides: Overrides = None,
    out: Annotated[
        str | None,
        typer.Option(
            help="The store, by default stores/NAME, or with overrides stores/NAME-profile."
        ),
    ] = None,
    global_batch_size: Annotated[
        int, typer.Option(min=1, help="The number of samples in a batch.")
    ] = 32,
    seconds: Annotated[float, typer.Option(min=0.1, help="How many seconds to measure for.")] = 8,
    step_seconds: Annotated[
        float, typer.Option(min=0, help="How many seconds your training step takes.")
    ] = 0,
    transform: TransformName = None,
    num_actors: Actors = None,
) -> None:
    """Find the loader's bottleneck.

    It runs the loader briefly, and says where its time goes and what to change.
    """
    from raydata import api
    from raydata.cli import profiling, trial_loader
    from raydata.core.config.functions import load_reference

    function = load_reference(transform) if transform else None
    if overrides and not out:  # an experiment must not change the store that training reads
        out = f"stores/{PurePath(config).stem}-profile"
    data = api.ingest(config, out, overrides=overrides or (), num_actors=num_actors)
    options = {"split": next(iter(data.splits)), "transform": function, "num_actors": num_actors}
    with trial_loader.open_loader(data, global_batch_size, True, options) as loader:
        for line in trial_loader.describe_buckets(loader, 0):
            show(line)
        measured = profiling.measure(loader, seconds, step_seconds)
        show(profiling.describe(measured, data))


def sweep(
    config: ConfigPath,
    overrides: Overrides = None,
    out: Annotated[
        str | None,
        typer.Option(help="The output folder, by default runs/NAME after the sweep's name."),
    ] = None,
    prune: Prune = False,
    fresh: Fresh = False,
) -> None:
    """Search for the best model, and promote it.

    After an interruption, the same command goes on where it stopped.
    """
    from raydata import api

    api.sweep(config, out, overrides=overrides or (), prune=prune, fresh=fresh)


def predict(
    model: ModelName,
    out: Annotated[str, typer.Option(help="The .csv, .tsv, .parquet or .jsonl file to write.")],
    inputs: Annotated[
        str | None,
        typer.Argument(
            metavar="[INPUT]",
            help="A file, a folder or a glob. Without it, --embeddings takes all nodes.",
        ),
    ] = None,
    registry: RegistryPath = None,
    store: ModelStore = None,
    top_k: Annotated[
        int | None,
        typer.Option(
            min=1, help="The results for each history or source node (10), or the classes to list."
        ),
    ] = None,
    embeddings: Annotated[
        bool,
        typer.Option("--embeddings", help="Write each node's vector in place of a prediction."),
    ] = False,
    node_type: Annotated[
        str | None, typer.Option(help="The type of those nodes, if there are several.")
    ] = None,
    num_actors: Actors = None,
) -> None:
    """Run a registered model over raw files."""
    from raydata import api

    saved = api.load_model(model, registry, store=store)
    if store and not saved.objective().needs_store:
        warnings.warn("--store is not used, as this model reads no store. Remove it.", stacklevel=1)
    api.predict(
        saved,
        inputs,
        out,
        top_k=top_k,
        embeddings=embeddings,
        node_type=node_type,
        num_actors=num_actors,
    )


def evaluate(
    model: ModelName,
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="Labelled files, a folder, a glob or a store.")
    ],
    registry: RegistryPath = None,
    store: ModelStore = None,
    split: Annotated[
        str | None,
        typer.Option(
            help="A store's split to score, by default what the model has not seen of test."
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(help="A metric to print, by default all. Repeat it for several."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    num_actors: Annotated[
        int, typer.Option(min=0, help="The number of Ray actors that decode.")
    ] = 0,
) -> None:
    """Score a registered model on labelled data."""
    from raydata import api
    from raydata.sweeps.train.trials import plain
    from raydata.tasks.base import format_metric

    saved = api.load_model(model, registry, store=store)
    scores = api.evaluate(saved, data, split=split, metrics=metric or (), num_actors=num_actors)
    if as_json:
        show(json.dumps(plain(scores)))
        return
    width = max(map(len, scores))
    for name, value in scores.items():
        show(f"{name:<{width}}  {format_metric(value)}")


def models(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL[@ALIAS]", help="The model's name, and the alias to move."),
    ],
    registry: RegistryPath = None,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Give the alias back to its previous holder.")
    ] = False,
    promote: Annotated[int | None, typer.Option(help="Give the alias to this version.")] = None,
    store: Annotated[
        str | None, typer.Option(help="That version's store, if it has moved.")
    ] = None,
) -> None:
    """List a model's versions, or move an alias."""
    from raydata import api
    from raydata.sweeps.registry import versions

    if rollback and promote is not None:
        raise ConfigError("Give either --rollback or --promote.")
    if rollback:
        api.roll_back(model, registry, store=store)
    elif promote is not None:
        api.promote(model, promote, registry, store=store)
    show(versions.as_table(versions.describe(model, registry)))


def demo(
    out: Annotated[str, typer.Option(help="The folder for the demo's files.")] = "raydata-demo",
    files_only: Annotated[
        bool, typer.Option("--files-only", help="Only write the sample files that the docs use.")
    ] = False,
) -> None:
    """Run raydata on built-in data."""
    from raydata.cli.demo.data import write_samples
    from raydata.core.io import storage
    from raydata.core.store.folder import claim

    folder = storage.absolute(out)
    claim(folder, "demo")
    configs = write_samples(folder)
    if files_only:
        show(f"Wrote the sample files to {out}")
        return
    from raydata.cli.demo.tour import run_demo

    run_demo(folder, configs)
