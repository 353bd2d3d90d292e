"""Which encoding some text is in."""

import codecs

#: Below this the detector has too few letters to go by, and its misses are mostly Western text.
_MIN_CONFIDENCE = 0.06


def guess_encoding(data: bytes) -> str | None:
    """A codec for `data`, which may end in the middle of a character. None if it is not text."""
    if b"\0" not in data:
        try:
            codecs.utf_8_decode(data, "strict", False)
            return "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
        except UnicodeDecodeError:
            data = b"\n".join(line for line in data.splitlines() if not line.isascii()) + b"\n"
    import chardet

    found = chardet.detect(
        data, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True, compat_names=False
    )
    if found["encoding"] is None:
        return None
    name = codecs.lookup(found["encoding"]).name
    return name if is_unicode(name) or found["confidence"] >= _MIN_CONFIDENCE else "cp1252"


def is_unicode(encoding: str) -> bool:
    return encoding.startswith("utf")
