"""The archives that `record.py` wrote with a release."""

import json
import tarfile
from pathlib import Path

RELEASE = Path(__file__).parent / "0.1.0"


def read(archive, name):
    with tarfile.open(RELEASE / archive) as file:
        return json.load(file.extractfile(f"./{name}"))


def unpack(archive, folder):
    with tarfile.open(RELEASE / archive) as file:
        file.extractall(folder, filter="data")
    return folder
