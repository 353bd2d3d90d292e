"""The options of one derived column."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, model_validator

from raydata.core.config.base import MAX_WORKERS, Config, Length
from raydata.core.config.functions import Function

#: The built-in functions, which are in `measures.py`.
_Measure = Literal["motion", "brightness"]
MEASURES: tuple[str, ...] = get_args(_Measure)


class Derive(Config):
    """A column that a function computes from evaluation batches. The function alone will do."""

    function: Function = None
    """`function(batch)` returns a number, a text or an array for each sample. A class is made once
    in each actor, and then called. Leave it out for the built-in `motion` or `brightness`."""
    measure: _Measure | None = None
    """The built-in measure in place of a `function`, by default the one with the column's name."""
    batch_size: Length = 16
    """The most samples that the function gets at once."""
    num_gpus: Annotated[float, Field(ge=0, le=MAX_WORKERS)] = 0
    """The GPUs that each actor reserves. With any, other actors decode on the CPUs."""
    options: dict[str, Any] = {}
    """Other values of the keys that shape batches, for this function only: `{size: [64, 64]}`."""
    reduce: Literal["mean", "min", "max"] = "mean"
    """How the numbers of a video's clips, or of an episode's steps, become the one that `filter`
    tests."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if isinstance(values, Derive):
            return values
        named = cls.named_keys(values) if isinstance(values, Mapping) else {"function": values}
        function = named.get("function")
        if isinstance(function, str) and function in MEASURES:
            named["measure"] = str(named.pop("function"))
        elif isinstance(function, str) and ":" not in function:
            raise ValueError(
                f"{function!r:.60} is no built-in measure ({' or '.join(MEASURES)}). Name a "
                "function of yours as file.py:name or package.module:name"
            )
        elif function is not None and named.get("measure"):
            raise ValueError("give either `function` or `measure`")
        return named
