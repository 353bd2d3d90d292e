"""Writes the pickles of saved models, without the values that came from the environment."""

import io
import json
import re
from typing import Any

from ray import cloudpickle

from raydata.core.config.parameters import Filled
from raydata.core.io import secrets


class _Collector(cloudpickle.CloudPickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.variables: dict[str, str] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Filled):
            self.variables |= value.variables
        return super().reducer_override(value)


class _Pickler(cloudpickle.CloudPickler):
    """Text that a model has made from a value, such as a header, is cut where the value was.

    The pieces are text and the name of a variable by turns. `Unpickler` joins them.
    """

    def __init__(self, file: io.BytesIO, names_by_value: dict[str, str]) -> None:
        super().__init__(file)
        self._names = names_by_value
        longest_first = sorted(names_by_value, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def persistent_id(self, value: Any) -> str | None:
        if type(value) is not str or not self._pattern.search(value):
            return None
        pieces = self._pattern.split(value)
        pieces[1::2] = [self._names[piece] for piece in pieces[1::2]]
        return json.dumps(pieces)


def variables_of(value: Any) -> dict[str, str]:
    """The values, by their names, of all the variables that `value` names at any depth."""
    collector = _Collector()
    collector.dump(value)
    return collector.variables


def dumps(value: Any, variables: dict[str, str]) -> bytes:
    names_by_value = {text: name for name, text in variables.items() if secrets.is_distinct(text)}
    if not names_by_value:
        return bytes(cloudpickle.dumps(value))
    file = io.BytesIO()
    _Pickler(file, names_by_value).dump(value)
    secrets.require_absent(
        file.getvalue(),
        "The model",
        "It is no longer whole text there. Derive that value where it is used, or leave it out in "
        "`__getstate__`.",
    )
    return file.getvalue()
