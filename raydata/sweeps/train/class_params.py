"""Parameters of an estimator that name classes.

An estimator is fitted on the classes' positions, since some libraries take nothing else. Its
parameters name the user's classes, and are translated here.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from raydata.core.errors import ConfigError, suggest

#: Those that map classes to values, and those that are one class.
_BY_CLASS = ("class_weight", "class_weights", "sampling_strategy")
_ONE_CLASS = ("constant", "outlier_label", "pos_label")


def names_classes(key: str, value: Any) -> bool:
    own = key.rpartition("__")[2]
    if own in _BY_CLASS:
        return isinstance(value, Mapping)
    return own in _ONE_CLASS and value is not None and value != "most_frequent"


def as_positions(params: Mapping[str, Any], classes: Sequence[Any]) -> dict[str, Any]:
    """Those of `params` that name classes, with positions in their place."""
    # As text, since the keys of JSON are text.
    positions = {str(name): at for at, name in enumerate(classes)}
    if not any(str(name).lstrip("-").isdecimal() for name in classes):
        # Where no class is a number, a number can only be a position.
        positions |= {str(at): at for at in range(len(classes))}

    def position(key: str, name: Any) -> int:
        if str(name) not in positions:
            remedy = suggest(name, map(str, classes))
            raise ConfigError(f"`{key}` names {name!r}, which is no class; {remedy}")
        return positions[str(name)]

    return {
        key: {position(key, name): own for name, own in value.items()}
        if isinstance(value, Mapping)
        else position(key, value)
        for key, value in params.items()
        if classes and names_classes(key, value)
    }


def with_positions(estimator: Any, classes: Sequence[Any]) -> Any:
    """A scikit-learn estimator in which those parameters are positions, at any depth."""
    params = estimator.get_params(deep=True)
    # One-against-the-rest and its like give the estimators within them classes of their own.
    owners = {"": estimator} | {f"{key}__": value for key, value in params.items()}
    apart = tuple(
        key for key, own in owners.items() if type(own).__module__ == "sklearn.multiclass"
    )
    changes = as_positions({k: v for k, v in params.items() if not k.startswith(apart)}, classes)
    # A copy, as the estimators within it belong to the search space.
    return copy.deepcopy(estimator).set_params(**changes) if changes else estimator
