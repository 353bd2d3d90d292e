"""Text as vectors, by a sentence-transformers model."""

import functools
from typing import Any

from raydata.core.errors import ConfigError


@functools.lru_cache(1)
def load_encoder(name: str, option: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(name, device="cpu")
    except (ImportError, OSError, ValueError) as error:
        raise ConfigError(
            f"{option}={name!r} cannot be loaded ({str(error).splitlines()[0]}). Install "
            "raydata[text], and give a model's name or folder."
        ) from error
