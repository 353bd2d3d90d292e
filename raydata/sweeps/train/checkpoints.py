"""The files in which a torch trial keeps its state and its best weights."""

import io
from typing import Any

import torch

from raydata.core.io import secrets
from raydata.core.versions import Format

CHECKPOINT_FORMAT = Format("checkpoint", 1)


def encode(content: dict[str, Any]) -> memoryview:
    file = io.BytesIO()
    torch.save({**CHECKPOINT_FORMAT.header, **content}, file)
    secrets.require_absent(
        file.getbuffer(), "A checkpoint", "Leave it out of the model's `state_dict`."
    )
    return file.getbuffer()


def decode(where: str, content: bytes) -> Any:
    state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    CHECKPOINT_FORMAT.check(where, state)
    return state
