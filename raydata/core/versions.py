"""Each kind of file that raydata writes has a version of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raydata.core.errors import RaydataError, StoreError


@dataclass(frozen=True)
class Format:
    """A stored format, declared beside the code that writes it.

    Raise `version` when an earlier release would misread what is written now. Every version up to
    it must stay readable.
    """

    name: str
    version: int
    error: type[RaydataError] = StoreError

    @property
    def header(self) -> dict[str, int]:
        """What a writer puts first in the content."""
        return {"format_version": self.version}

    def check(self, where: str, content: Any) -> int:
        """The version of `content`, which was read from `where`, if this release can read it."""
        version = content.get("format_version") if isinstance(content, Mapping) else None
        if not isinstance(version, int):
            raise self.error(f"{where} is not a {self.name} that raydata wrote. Check its origin.")
        if version > self.version:
            raise self.error(
                f"{where} is a {self.name} of format version {version}, and this raydata reads up "
                f"to {self.version}. Upgrade raydata."
            )
        return version
