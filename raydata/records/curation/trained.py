"""The derived columns of a trained model, which only its own functions may compute for it."""

from collections.abc import Mapping
from typing import Any, TypeVar

from raydata.core.config.functions import load_function
from raydata.core.errors import InputError
from raydata.core.store.ingestion import Ingestion
from raydata.records.curation import steps
from raydata.records.curation.config import CurationOptions
from raydata.records.curation.store import CuratedStore
from raydata.records.derived.derivation import Derivation, is_alike, replaced_files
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


def _derivations(data: CuratedStore[Any, Any]) -> dict[str, Derivation | None]:
    """For each added column in its order, how it was derived. None if it was joined."""
    columns = data.content.get("view", {}).get("columns", ())
    return {name: stored.get("derivation") for stored in columns for name in stored["checksums"]}


def columns_in_batches(trained: CuratedStore[Any, Any]) -> list[str]:
    names = list(_derivations(trained))
    wanted = matching_keys(trained.config.keys, names) if trained.config.keys else names
    return [name for name in names if name in wanted]


def _derivations_needed(trained: CuratedStore[Any, Any]) -> dict[str, Derivation]:
    """Of the columns in its batches, and of those that they were derived from, in their order."""
    names = set(columns_in_batches(trained))
    needed = {}
    for name, derivation in reversed(_derivations(trained).items()):
        if derivation and name in names:
            needed[name] = derivation
            names.update(derivation["inputs"])
    return dict(reversed(needed.items()))


def require_same_files(data: CuratedStore[Any, Any], trained: CuratedStore[Any, Any]) -> None:
    """A model has its functions, but not the weights that they read."""
    derivations = _derivations(data)
    for name, in_training in _derivations_needed(trained).items():
        today = derivations.get(name)
        for path in replaced_files(in_training, today) if today else ():
            raise InputError(
                f"{path} is not what it was when {name!r} was derived for training, so the model "
                "would get other values than it learned from. Put back the earlier content, or "
                "train again."
            )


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
    derivations = _derivations(data)
    needed = _derivations_needed(trained)
    stale: list[str] = []
    for name, in_training in needed.items():
        has_stale_input = any(column in stale for column in in_training["inputs"])
        if has_stale_input or not is_alike(in_training, derivations.get(name)):
            stale.append(name)
    options = {"keys": data.config.keys, **options}
    if stale:
        data = data.with_options(**options | {"keys": None})
    for name in stale:
        if name in trained.config.derive:
            derive = trained.config.derive[name]
            data = steps.derived(data, name, derive, run, fitted=needed[name]["fitted"])
        elif name in derivations or trained.config.keys:
            raise InputError(
                f"The model was trained on {name!r} from another function, or other files, options "
                "or statistics than this store's. Derive it here as it was derived for training."
            )
    require_same_files(data, trained)
    return data.with_options(**options)
