"""The derived columns of a trained model, which only its own functions may compute for it."""

from collections.abc import Mapping
from typing import Any, TypeVar

from raydata.core.config.functions import load_function
from raydata.core.errors import InputError
from raydata.core.store.ingestion import Ingestion
from raydata.records.curation import steps
from raydata.records.curation.config import CurationOptions
from raydata.records.curation.store import CuratedStore
from raydata.records.key_patterns import matching_keys

S = TypeVar("S", bound=CuratedStore[Any, Any])


def bundled_functions(config: CurationOptions) -> dict[str, Any]:
    """The key `derive` with its functions loaded, so that they outlive their files."""
    columns = {}
    for name, derive in config.derive.items():
        columns[name] = derive.given()
        if derive.function is not None:
            columns[name]["function"] = load_function(derive.function)
    return {"derive": columns} if columns else {}


def _recipes(data: CuratedStore[Any, Any]) -> dict[str, str | None]:
    """For each added column in its order, a hash of how it was derived. None if it was joined."""
    columns = data.content.get("view", {}).get("columns", ())
    return {name: stored.get("recipe") for stored in columns for name in stored["checksums"]}


def columns_in_batches(trained: CuratedStore[Any, Any]) -> dict[str, str | None]:
    recipes = _recipes(trained)
    names = matching_keys(trained.config.keys, recipes) if trained.config.keys else recipes
    return {name: recipe for name, recipe in recipes.items() if name in names}


def require_computable(trained: CuratedStore[Any, Any]) -> None:
    """For new files. Without `keys` nothing says whether the model reads a column."""
    for name in columns_in_batches(trained) if trained.config.keys else ():
        if name not in trained.config.derive:
            raise InputError(
                f"The model reads {name!r}, which was joined, or derived in Python, so new files "
                "lack it. Evaluate it on a store that has the column, or call it on such batches. "
                "To predict on files, train with the column under the config's `derive`."
            )


def with_columns_of(
    data: S, trained: CuratedStore[Any, Any], options: Mapping[str, Any], run: Ingestion
) -> S:
    """`data` under a trained model's `options`, with the columns that its functions give."""
    ours = _recipes(data)
    theirs = columns_in_batches(trained)
    stale = [name for name, recipe in theirs.items() if recipe and ours.get(name) != recipe]
    options = {"keys": data.config.keys, **options}
    if stale:
        data = data.with_options(**options | {"keys": None})
    for name in stale:
        if name in trained.config.derive:
            data = steps.derived(data, name, trained.config.derive[name], run)
        elif name in ours or trained.config.keys:
            raise InputError(
                f"The model was trained on {name!r} from another function or other options than "
                "this store's. Derive it here as it was derived for training."
            )
    return data.with_options(**options)
