"""`${NAME}` and secrets in the parameters of users' models and functions.

The model gets the value. Whatever is shown or pickled has only the placeholder.
"""

import copy
import functools
import operator
from collections.abc import Mapping
from typing import Any, Self

from raydata.core.errors import ConfigError
from raydata.core.io import secrets


class Filled(str):
    """Text with its variables filled in. It pickles as its template, and is filled in anew.

    Saved models name this class, and pass it these arguments.
    """

    template: str
    #: The name of its parameter, and whether that says that it is a secret.
    key: str
    is_secret: bool

    def __new__(cls, template: str, key: str, is_secret: bool) -> Self:
        self = super().__new__(cls, secrets.expand(template, key))
        self.template = template
        self.key = key
        self.is_secret = is_secret
        for name, value in self.variables.items():
            secrets.remember(name, self._secret_parts(name, value))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Filled, (self.template, self.key, self.is_secret)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return repr(self.template)

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        names = secrets.variables_in(self.template)
        return {name: secrets.expand(f"${{{name}}}", self.key) for name in names}

    def _secret_parts(self, name: str, value: str) -> list[str]:
        if self.is_secret or secrets.is_secret(name, value):
            return [value]
        spans = secrets.secret_spans(self.template)
        if any(f"${{{name}}}" in self.template[start:end] for start, end, _ in spans):
            return [value]
        return [value[start:end] for start, end, _ in secrets.secret_spans(value)]

    @property
    def without_secrets(self) -> str:
        """What results may depend on. A password changes none, and its hash could be guessed."""
        text = self.template
        for name, value in self.variables.items():
            public = value
            for part in self._secret_parts(name, value):
                public = public.replace(part, "")
            text = text.replace(f"${{{name}}}", public)
        return text


def protect(value: Any, owner: str, key: str = "", is_secret: bool = False) -> Any:
    """`value` with `Filled` text wherever it has `${NAME}` or a secret, at any depth.

    A secret that is written out gets a variable, named for the `owner` and the `key`. What has
    neither is returned itself, so that its fingerprint stays.
    """
    is_secret = is_secret or secrets.is_secret(key)
    if isinstance(value, str):
        return _protect_text(value, owner, key, is_secret or secrets.is_secret(key, value))
    if type(value) is int and value >= 1000 and secrets.words_of(key).endswith("password"):
        raise ConfigError(f"`{key}` of {owner} is a number. Quote it, or write ${{NAME}}.")
    if type(value) in (list, tuple):
        members = [protect(member, owner, key, is_secret) for member in value]
        return value if all(map(operator.is_, members, value)) else type(value)(members)
    if isinstance(value, Mapping):
        changes = _changes(value, owner, is_secret)
        return {**value, **changes} if changes else value
    if isinstance(value, functools.partial):
        arguments = protect(value.args, owner)
        keywords = protect(value.keywords, owner)
        if arguments is not value.args or keywords is not value.keywords:
            return functools.partial(value.func, *arguments, **keywords)
    elif (
        hasattr(value, "get_params")
        and hasattr(value, "set_params")
        and not isinstance(value, type)
    ):
        return _protect_estimator(value)
    return value


def _changes(members: Mapping[Any, Any], owner: str, is_secret: bool) -> dict[Any, Any]:
    changes = {}
    for key, value in members.items():
        protected = protect(value, owner, str(key), is_secret)
        if protected is not value:
            changes[key] = protected
    return changes


def _protect_estimator(estimator: Any) -> Any:
    changes = _changes(estimator.get_params(deep=False), type(estimator).__name__, is_secret=False)
    return copy.deepcopy(estimator).set_params(**changes) if changes else estimator


def _protect_text(text: str, owner: str, key: str, is_secret: bool) -> str:
    if isinstance(text, Filled) or not text:
        return text
    spans = [(0, len(text), key)] if is_secret else secrets.secret_spans(text)
    template = str(text)
    for start, end, name in reversed(spans):
        secret = template[start:end]
        if secret and not secrets.has_placeholder(secret):
            variable = secrets.words_of(f"raydata_{owner}_{name}").upper()
            placeholder = secrets.placeholder_for(secret, variable)
            template = template[:start] + placeholder + template[end:]
    return Filled(template, key, is_secret) if secrets.has_placeholder(template) else text
