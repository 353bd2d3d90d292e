"""The file by which raydata knows a folder as its own."""

import contextlib
from typing import Literal, get_args

from raydata.core.cluster import runtime
from raydata.core.errors import StoreError
from raydata.core.io import storage
from raydata.core.io.listing import MARKER
from raydata.core.store.base import read_manifest
from raydata.core.store.shards import read_checked, write_checked
from raydata.core.versions import Format

MARKER_FORMAT = Format("folder marker", 1)

Purpose = Literal["store", "sweep", "demo"]


def claim(uri: str, purpose: Purpose = "store") -> None:
    """Mark `uri` as raydata's, unless it holds something else. A damaged marker is replaced."""
    runtime.require_lasting(uri, "--out")
    marker = storage.join(uri, MARKER)
    if storage.stat(uri) is not None:
        raise StoreError(f"{uri} is a file. Choose a new or empty folder for the output.")
    # Listed first: whoever else is filling the folder wrote the marker before anything else.
    others = [name for name in storage.list_names(uri) if not name.startswith(MARKER)]
    if storage.stat(marker) is not None:
        found = _marked_purpose(marker)
        if found == purpose:
            return
        if found is not None:
            raise StoreError(f"{uri} holds a {found}, not a {purpose}. Choose another folder.")
    elif others and not (purpose == "store" and _holds_a_store(uri)):
        raise StoreError(
            f"{uri} holds files that raydata did not write, such as {others[0]}. "
            "Choose a new or empty folder for the output."
        )
    write_checked(marker, {**MARKER_FORMAT.header, "purpose": purpose})


def _marked_purpose(marker: str) -> str | None:
    """None if the marker is damaged."""
    try:
        content = read_checked(marker)
    except StoreError:
        return None
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        return None
    MARKER_FORMAT.check(marker, content)
    return content["purpose"] if content.get("purpose") in get_args(Purpose) else None


def _holds_a_store(uri: str) -> bool:
    """A copy of a store often lacks its hidden files."""
    with contextlib.suppress(StoreError):
        return bool(read_manifest(uri))
    return False
