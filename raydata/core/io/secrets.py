"""Keeps passwords and tokens out of stores, batches, logs, reports and notices.

A URI's secrets are taken out where it enters raydata, and a placeholder stands in for each:
`s3://KEY:SECRET@bucket/a` becomes `s3://hidden-3f9c01d2a7b4@bucket/a`. Only the call that opens a
connection puts them back. They are kept in memory, and reach other processes inside a `Carried`.

For a secret in a parameter the placeholder is `${NAME}`, which a process that loads the model later
fills in from its environment.
"""

import os
import re
import uuid
from collections.abc import Collection, Iterable
from typing import Any

from raydata.core.errors import ConfigError
from raydata.core.order.hashing import digest

_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s@]*:\S*|[^/\s]+)@")
_PARAMETERS = re.compile(
    r"(?i)([?&][\w-]*(?:token|secret|password|key|sig|credential)[\w-]*=)([^&\s]+)"
)
# A password may hold a slash or an @, but a port is none. In HTTP a lone name is often a token.
_LOGIN = re.compile(
    r"[\w+.-]+://(?P<pair>[^/:?\[]*:(?!\d+[/?])[^@]*(?:@[^/@?]*)*)@|https?://(?P<lone>[^/?]+)@"
)
_PLACEHOLDER = re.compile(r"hidden-[0-9a-f]{12}")
_HOST = re.compile(r"://(?:[^/?]*@)?([^/?]*)")

#: By host and placeholder. A secret never goes to another host than the one it was given for.
_kept: dict[tuple[str, str], str] = {}

#: `${NAME}`, or `$${NAME}`, which stands for that very text.
_VARIABLE = re.compile(r"\$(?P<escape>\$?)\{(?P<name>[A-Za-z_]\w*)\}")
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:\w*pass(?:word|wd|phrase)|pwd|secrets?|credentials?|auth|authorization|apikey|"
    r"(?:api|access|account|auth|license|private|secret|signing|subscription)_keys?|"
    r"(?:api|access|auth|bearer|github|hf|hub|oauth|refresh|sas|secret|security|session)_token)$"
)
_TEXT_TOKEN = re.compile(
    r"(?:bos|cls|end|eos|mask|masking|oov|pad|padding|sep|start|stop|unk)_token$"
)
_ONE_WORD = re.compile(r"\w[\w.+/=-]{5,}")
_RANDOM_TEXT = re.compile(r"[A-Za-z0-9]{20,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SETTING = re.compile(r"(?:^|(?<=[?&;\s]))(?P<name>[\w-]+)=(?P<value>[^&;\s]+)")
_QUOTED_SETTING = re.compile(r"""\b(?P<name>[\w-]{1,64})['"]?(?:: |=)['"](?P<value>[^'"]+)""")
_SECRETS_IN_QUERY = ("key", "token", "sig", "signature", "x_amz_signature", "x_goog_signature")
_PROCESS = uuid.uuid4().hex

#: The variables that parameters name, which are carried to other processes.
_wanted: set[str] = set()
#: Variables from the process that sent this one its work, and those made up for written secrets.
_received: dict[str, str] = {}
_made_up: dict[str, str] = {}
#: The placeholder for each value that a parameter was given, and those values that are secrets.
_placeholders: dict[str, str] = {}
_secret_values: set[str] = set()


def conceal(uri: str) -> str:
    """`uri` with a placeholder for each of its secrets, which are kept for `reveal`."""
    if "://" not in uri:
        return uri
    hidden = {}

    def placeholder(secret: str, *name: str) -> str:
        if _PLACEHOLDER.fullmatch(secret):
            return secret
        text = f"hidden-{digest(*name)[:12]}"
        hidden[text] = secret
        return text

    def parameter(match: re.Match[str]) -> str:
        # `key=a` and `key=b` may be two files. A password's hash, though, could be guessed.
        value = "" if "password" in match[1].lower() else match[2]
        return match[1] + placeholder(match[2], match[1][1:], value)

    if match := _LOGIN.match(uri):
        start, stop = match.span("pair" if match["pair"] else "lone")
        login = uri[start:stop].replace("/", "%2F").replace("@", "%40")
        uri = uri[:start] + placeholder(login, login.partition(":")[0]) + uri[stop:]
    path, mark, query = uri.partition("?")
    uri = path + _PARAMETERS.sub(parameter, mark + query)
    _kept.update({(_host(uri), text): secret for text, secret in hidden.items()})
    return uri


def reveal(uri: str) -> str:
    """`uri` with its secrets. An unknown login is left out, so that the environment's is used."""
    host = _host(uri)
    uri = _PLACEHOLDER.sub(lambda match: _kept.get((host, match[0]), match[0]), uri)
    return re.sub(f"://{_PLACEHOLDER.pattern}@", "://", uri, count=1)


def lacks_secret(uri: str) -> bool:
    """Whether `uri` had a secret that this process was never given."""
    return any(key not in _kept for key in _keys(uri))


def _host(uri: str) -> str:
    match = _HOST.search(uri)
    return match[1] if match else ""


def _keys(uri: str) -> list[tuple[str, str]]:
    return [(_host(uri), text) for text in _PLACEHOLDER.findall(uri)]


class Carried:
    """Pickle one with the work for another process, and that process has the secrets too.

    It holds those of `uris`, or else all that are known when it is pickled, and the variables that
    parameters name. Never store it.
    """

    def __init__(self, uris: Iterable[str] | None = None) -> None:
        self._keys = None if uris is None else [key for uri in uris for key in _keys(uri)]

    def __getstate__(self) -> Any:
        keys = list(_kept) if self._keys is None else self._keys
        names = list(_wanted) if self._keys is None else []
        values = {name: _look_up(name) for name in names}
        secrets = {key: _kept[key] for key in keys if key in _kept}
        variables = {name: value for name, value in values.items() if value is not None}
        return self._keys, secrets, variables, _PROCESS

    def __setstate__(self, state: Any) -> None:
        self._keys, secrets, variables, sender = state
        _kept.update(secrets)
        if sender != _PROCESS:
            _received.update(variables)
            _wanted.update(variables)


def require_set(names: Collection[str], user: str) -> None:
    """From now on these variables also go with work that is sent to other processes."""
    unset = [f"${{{name}}}" for name in names if _look_up(name) is None]
    if unset:
        raise ConfigError(
            f"{user} needs {unset[0]}, which is not set. Set {', '.join(names)} in this process's "
            "environment."
        )
    _wanted.update(names)


def _look_up(name: str) -> str | None:
    return _received.get(name, os.environ.get(name, _made_up.get(name)))


def variables_in(text: str) -> list[str]:
    return [match["name"] for match in _VARIABLE.finditer(text) if not match["escape"]]


def has_placeholder(text: str) -> bool:
    return _VARIABLE.search(text) is not None


def expand(text: str, key: str) -> str:
    """`${NAME}` from the environment."""

    def value_of(match: re.Match[str]) -> str:
        if match["escape"]:
            return match[0][1:]
        value = _look_up(match["name"])
        if value is None:
            raise ConfigError(
                f"`{key}` names {match[0]}, which is not set. Set it in this process's environment."
            )
        return value

    return _VARIABLE.sub(value_of, text)


def placeholder_for(secret: str, name: str) -> str:
    """`${name}`, numbered if that stands for something else. This process can expand it."""
    candidate = name
    number = 1
    while _look_up(candidate) not in (None, secret):
        number += 1
        candidate = f"{name}_{number}"
    _made_up[candidate] = secret
    return f"${{{candidate}}}"


def words_of(name: str) -> str:
    """`x_api_key` for `X-Api-Key` and `xApiKey`."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return "_".join(re.findall(r"[a-z0-9]+", spaced.lower()))


def is_secret(name: str, value: str = "") -> bool:
    """By the last words of its name. For most keys and tokens, the value's looks decide."""
    words = words_of(name)
    if _SECRET_NAME.search(words):
        return True
    if words.endswith("token") and not _TEXT_TOKEN.search(words) and _ONE_WORD.fullmatch(value):
        return words == "token" or re.search(r"\d", value) is not None
    return words.endswith(("key", "token")) and _RANDOM_TEXT.search(value) is not None


def secret_spans(text: str) -> list[tuple[int, int, str]]:
    """The start, the end and a name for each secret in a URL or in a connection string."""
    spans = []
    is_url = "://" in text and re.search(r"\s", text) is None
    host = words_of(_host(text)) if is_url else ""
    login = _LOGIN.search(text) if is_url else None
    if login and login["pair"]:
        start = text.index(":", login.start("pair")) + 1
        spans.append((start, login.end("pair"), f"{host}_password"))
    elif login:
        spans.append((*login.span("lone"), f"{host}_token"))
    for setting in _SETTING.finditer(text, login.end() if login else 0):
        name = words_of(setting["name"])
        if (is_url and name in _SECRETS_IN_QUERY) or is_secret(name, setting["value"]):
            spans.append((*setting.span("value"), f"{host}_{name}"))
    return spans


def is_distinct(value: str) -> bool:
    """Whether it can be looked for. A short word also occurs where it means something else."""
    return len(value) >= 6 and re.fullmatch(r"[a-z]{6,8}", value) is None


def remember(name: str, secret_parts: Iterable[str]) -> None:
    """A parameter was given this variable, so `mask` hides its value and `redact` its secrets."""
    _wanted.add(name)
    placeholder = f"${{{name}}}"
    _placeholders[expand(placeholder, name)] = placeholder
    for part in secret_parts:
        _placeholders.setdefault(part, "...")
        if is_distinct(part):
            _secret_values.add(part)


def require_absent(content: bytes | memoryview, what: str, remedy: str) -> None:
    """The last check before bytes that hold something of the user's model are stored."""
    for secret in tuple(_secret_values):
        if re.search(re.escape(secret.encode(errors="replace")), content):
            raise ConfigError(
                f"{what} holds a secret from the parameters, and is not stored. {remedy}"
            )


def _without(text: str, values: Iterable[str]) -> str:
    longest_first = sorted(values, key=len, reverse=True)
    if not longest_first:
        return text
    pattern = "|".join(map(re.escape, longest_first))
    return re.sub(pattern, lambda match: _placeholders[match[0]], text)


def mask(message: str) -> str:
    """An error's text without any value that a parameter took from the environment."""
    values = [value for value in tuple(_placeholders) if len(value) >= 4]
    return str(redact(_without(message, values)))


def _hide_setting(match: re.Match[str]) -> str:
    if is_secret(match["name"], match["value"]) and not has_placeholder(match["value"]):
        return match[0].removesuffix(match["value"]) + "..."
    return match[0]


def redact(value: Any, urls: Iterable[str] = ()) -> Any:
    """JSON without secrets or any URL's credentials, and with only the scheme of each of `urls`."""
    urls = tuple(urls)
    if isinstance(value, dict):
        return {redact(key, urls): redact(member, urls) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [redact(member, urls) for member in value]
    if not isinstance(value, str):
        return value
    for url in urls:
        value = value.replace(url, scheme_of(url))
    value = _QUOTED_SETTING.sub(_hide_setting, _without(value, _secret_values))
    return _PARAMETERS.sub(r"\1...", _CREDENTIALS.sub("...@", value))


def scheme_of(url: str) -> str:
    match = re.match(r"\w+://", url)
    return f"{match[0]}..." if match else "..."
