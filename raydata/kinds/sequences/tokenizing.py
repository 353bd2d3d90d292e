"""Turns the text of items into tokens, with a Hugging Face tokeniser."""

import copy
import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged, offsets_of
from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.core.store.shards import Shards
from raydata.kinds.sequences.config import TokenizerConfig
from raydata.kinds.sequences.content import SavedTokenizer


def put_tokenizer(config: TokenizerConfig, shards: Shards) -> SavedTokenizer:
    """Save the configured tokeniser in the store, and describe it."""
    tokenizer = _load_tokenizer(config.tokenizer)
    try:
        tokenizer.add_special_tokens(config.special_tokens or {})
    except (AssertionError, ValueError, TypeError) as error:
        raise ConfigError(f"`special_tokens`: {error}. Use keys such as pad_token.") from error
    needed = ["pad_token", "eos_token"] if config.postprocess_eos_token else ["pad_token"]
    if missing := [name for name in needed if getattr(tokenizer, name) is None]:
        raise ConfigError(f"The tokenizer has no {missing[0]}. Add one with `special_tokens`.")
    backend = tokenizer.backend_tokenizer
    if config.postprocess_eos_token:
        from tokenizers.processors import TemplateProcessing

        end = (tokenizer.eos_token, tokenizer.eos_token_id)
        backend.post_processor = TemplateProcessing(single=["$A", end[0]], special_tokens=[end])
    backend.no_padding()
    backend.no_truncation()
    if config.truncation:
        backend.enable_truncation(config.max_length, direction=tokenizer.truncation_side)
    return {
        "file": shards.put_bytes(backend.to_str().encode(), "json"),
        "add_special_tokens": config.add_special_tokens,
        "pad_id": tokenizer.pad_token_id,
        "pad_left": tokenizer.padding_side == "left",
        "width": config.max_length if config.padding == "max_length" else None,
    }


def _load_tokenizer(source: Any) -> Any:
    if isinstance(source, str) or hasattr(source, "__fspath__"):
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise ConfigError(
                "`tokenizer_config` needs raydata's `text` extra. Install it."
            ) from error
        folder = storage.absolute(source, getattr(source, "folder", None))
        try:
            name = folder if storage.is_folder(folder) else str(source)
            source = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(
                f"The tokenizer {source} cannot be loaded ({cause}). Check its name."
            ) from error
    if not hasattr(source, "backend_tokenizer"):
        raise ConfigError(f"{type(source).__name__} is not a fast Hugging Face tokenizer. Use one.")
    return copy.deepcopy(source)


class TextTokenizer:
    """The driver configures a Hugging Face tokeniser, and a task gets only its Rust backend."""

    def __init__(self, saved: SavedTokenizer, shards: Shards) -> None:
        import tokenizers

        self._saved = saved
        definition = shards.buffer(saved["file"]).to_pybytes().decode()
        self._backend = tokenizers.Tokenizer.from_str(definition)

    def __call__(self, texts: pa.Array, ids: pa.Array, where: str) -> pa.Array:
        marks = self._saved["add_special_tokens"]
        width = self._saved["width"]
        encoded = self._backend.encode_batch_fast(texts.to_pylist(), add_special_tokens=marks)
        lengths = np.fromiter(map(len, encoded), np.int64)
        if width and lengths.max() > width:
            raise InputError(
                f"{where}: item {ids[int(lengths.argmax())]} has {lengths.max()} tokens, past "
                f"max_length={width}. Raise it, or set `truncation: true`."
            )
        tokens = np.fromiter(itertools.chain.from_iterable(row.ids for row in encoded), np.int64)
        return Ragged(tokens, offsets_of(lengths)).to_arrow()
