"""Small JSON documents, such as a dataset's metadata."""

import json
from typing import Any

import pydantic_core


def parse_json(content: bytes | str) -> Any:
    """A ValueError, unlike with `json`, also for nesting past 200 levels and half a character.

    Both would pass here, and fail wherever the value is next copied or written.
    """
    if isinstance(content, bytes):
        content = content.decode(json.detect_encoding(content))
    return pydantic_core.from_json(content)
