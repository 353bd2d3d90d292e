"""The kinds of data, a folder for each, and what each of them registers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Kind:
    """The parts of a kind, each named as `package.module:name` and imported when it is needed."""

    #: A subclass of `Store`. Its config's `kind` is the name that the kind is registered under.
    store: str
    #: A subclass of `Objective`. Without one, the kind cannot be swept.
    objective: str | None = None
    #: A subclass of `Starter`, with which `raydata init` recognises the kind's files.
    starter: str | None = None
    #: For `raydata profile`: `advise(stage, store)` says what to change when `read`, `decode`,
    #: `transform` or `transfer` is the bottleneck, or returns None to give the general advice.
    advice: str | None = None
