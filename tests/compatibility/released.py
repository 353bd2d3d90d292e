"""The archives that `record.py` wrote with each release."""

import functools
import json
import tarfile
from pathlib import Path

import pytest
from compatibility import observe

#: The releases' commits, oldest first. The first two both have the version 0.1.0.
RELEASES = ("229d825", "c71c693")
FOLDER = Path(__file__).parent
#: The changelog's steps, with which a new ingest gives the splits that a release gave.
UPGRADES = {"sources/table.yaml": ("test_size", "split_on: [key, a, b, colour], test_size")}

needs_here = pytest.mark.skipif(
    not Path(observe.HERE).exists(), reason=f"the records find their sources through {observe.HERE}"
)


@functools.cache
def expected(release, archive):
    with tarfile.open(FOLDER / release / f"{archive}.tar.xz") as file:
        return json.load(file.extractfile("./expected.json"))


def recorded_names(archive, section):
    """Pairs of a release and a name, to parametrise a test with."""
    return [
        (release, name)
        for release in RELEASES
        for name in expected(release, archive).get(section, ())
    ]


def unpack(release, archive, folder):
    with tarfile.open(FOLDER / release / f"{archive}.tar.xz") as file:
        file.extractall(folder, filter="data")
    for name, (key, upgraded) in UPGRADES.items():
        if (folder / name).exists():
            (folder / name).write_text((folder / name).read_text().replace(key, upgraded))
    return folder
