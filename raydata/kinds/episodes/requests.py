"""A dataset that a client sends to a served model: an HDF5 file, or a zip of any dataset."""

import io
import zipfile
import zlib
from pathlib import Path

from raydata.core.errors import InputError

MAX_EXPANSION = 100
#: A zip may always unpack to this many bytes.
_SMALL_BYTES = 64 << 20
#: Python unpacks the others without a bound on memory.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def save_dataset(content: bytes, folder: str) -> str:
    """Returns the dataset's path."""
    if not content.startswith(b"PK"):
        file = Path(folder, "episodes.hdf5")
        file.write_bytes(content)
        return str(file)
    try:
        _unpack(content, folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise InputError(f"The zip cannot be unpacked ({error}). Make it again.") from error
    entries = [entry for entry in Path(folder).iterdir() if entry.name != "__MACOSX"]
    return str(entries[0]) if len(entries) == 1 else folder


def _unpack(content: bytes, folder: str) -> None:
    """`extractall` makes no links, keeps every name in `folder`, and stops at a declared size."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = archive.infolist()
        if any(member.compress_type not in _METHODS for member in members):
            raise InputError("The zip is not compressed with deflate. Make it with `zip -r`.")
        size = sum(member.file_size for member in members)
        if size > max(MAX_EXPANSION * len(content), _SMALL_BYTES):
            raise InputError(
                f"The zip unpacks to {size:,} bytes, more than {MAX_EXPANSION} times its size. "
                "Make it without compression."
            )
        archive.extractall(folder)
