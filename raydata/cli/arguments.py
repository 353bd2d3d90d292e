"""Arguments that several commands take."""

from typing import Annotated

import typer

ConfigPath = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Values that replace the config's."),
]
Actors = Annotated[
    int | None,
    typer.Option(min=0, help="Ray actors to use; one for each CPU by default, 0 for no Ray."),
]
RegistryPath = Annotated[
    str | None,
    typer.Option(help="A sweep's output folder or an MLflow URI; runs/MODEL by default."),
]
