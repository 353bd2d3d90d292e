"""What a run has to tell its user: warnings, guesses and the inputs that it left out."""

from collections.abc import Iterable
from typing import TypedDict


class Rejection(TypedDict):
    """An input that was left out."""

    source: str
    reason: str


class Findings:
    """Collects them in the order that they came. A warning or a guess is kept once.

    It can be pickled, so a worker may fill one of its own and return it.
    """

    def __init__(
        self,
        *,
        warnings: Iterable[str] = (),
        guesses: Iterable[str] = (),
        rejected: Iterable[Rejection] = (),
    ) -> None:
        self.warnings = list(dict.fromkeys(warnings))
        self.guesses = list(dict.fromkeys(guesses))
        self.rejected = list(rejected)

    def warn(self, message: str) -> None:
        """Name something that was given and not used as given, with the option that settles it."""
        if message not in self.warnings:
            self.warnings.append(message)

    def show_guess(self, message: str) -> None:
        """Say in the summary what was worked out, where the config did not say."""
        if message not in self.guesses:
            self.guesses.append(message)

    def reject(self, source: str, reason: str) -> None:
        """List an input that is left out."""
        self.rejected.append(Rejection(source=source, reason=reason))

    def include(self, other: "Findings", prefix: str = "") -> None:
        """Take over all that `other` holds, each entry after `prefix`."""
        for warning in other.warnings:
            self.warn(prefix + warning)
        for guess in other.guesses:
            self.show_guess(prefix + guess)
        for rejection in other.rejected:
            self.reject(prefix + rejection["source"], rejection["reason"])

    def as_warnings(self) -> list[str]:
        """The rejected inputs and then the warnings, for a caller that writes no report."""
        left_out = ["Left out {source}: {reason}".format(**entry) for entry in self.rejected]
        return left_out + self.warnings
