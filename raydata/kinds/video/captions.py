"""Captions in text files beside the videos or stills of a folder: `cat.txt` for `cat.jpg`."""

import posixpath
from collections.abc import Sequence

from raydata.core.findings import Findings
from raydata.core.io import storage, uris
from raydata.core.io.storage import File
from raydata.core.threads import map_in_threads
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry

#: The suffix of a caption, in a folder or a tar, and its key in a batch.
CAPTION = "txt"
MAX_TEXT_BYTES = 16 << 20


def caption_files(
    samples: Sequence[File], files: Sequence[File], config: VideoConfig
) -> dict[str, File]:
    """The caption of each sample that has one among `files`, by the sample's URI.

    They are read under `images`, or where `keep_columns` names them.
    """
    is_wanted = config.images or CAPTION in config.kept.values()
    if not is_wanted or CAPTION in config.drop_columns:
        return {}
    texts = {_stem(file.uri): file for file in files if _suffix(file.uri) == f".{CAPTION}"}
    if not texts:
        return {}
    stems = {sample.uri: _stem(sample.uri) for sample in samples}
    return {uri: texts[stem] for uri, stem in stems.items() if stem in texts}


def _stem(uri: str) -> str:
    return posixpath.splitext(uris.split(uri)[1])[0]


def _suffix(uri: str) -> str:
    return posixpath.splitext(uris.split(uri)[1])[1].lower()


def add_captions(
    entries: Sequence[Entry], captions: dict[str, File], config: VideoConfig, findings: Findings
) -> None:
    """An entry without a caption gets an empty one."""
    if not captions:
        return
    keys = [key for key, column in config.kept.items() if column == CAPTION] or [CAPTION]
    encoding = config.text.encoding or "utf-8-sig"

    def read(entry: Entry) -> None:
        text = ""
        file = captions.get(entry.uri)
        if file and file.size > MAX_TEXT_BYTES:
            entry.problem = f"damaged: {file.uri} has {file.size:,} bytes, too many for a caption"
        elif file:
            try:
                text = storage.read_bytes(file.uri).decode(encoding).strip()
            except UnicodeError:
                entry.problem = f"damaged: {file.uri} is not {encoding}; set `text.encoding`"
        entry.kept |= dict.fromkeys(keys, text)

    threads = 1 if storage.is_local(entries[0].uri) else 32
    map_in_threads(read, entries, threads, "raydata-captions")
    if lacking := [entry.uri for entry in entries if entry.uri not in captions]:
        findings.warn(
            f"{len(lacking):,} files have no .{CAPTION} beside them and get an empty caption, such "
            f"as {lacking[0]}"
        )
