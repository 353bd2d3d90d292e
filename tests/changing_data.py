"""Sources whose samples say what they are, and which change between ingests."""

import itertools
import json
import os
from pathlib import Path

import h5py
import numpy as np
from helpers import ingest

import raydata

SIZE = 4


class Folder:
    """Numbered videos or episodes, which come, go and change their names."""

    def __init__(self, root):
        self.root = root
        self.paths = {}
        self._names = itertools.count()

    def add(self, *numbers):
        for number in numbers:
            path = self.paths[number] = self._path(number, 0)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._write(path, number)
            os.utime(path, (10**9 + number, 10**9 + number))
        return self

    def remove(self, *numbers):
        for number in numbers:
            self.paths.pop(number).unlink()
        return self

    def rename(self, number):
        self.paths[number] = self.paths[number].rename(self._path(number, next(self._names) + 1))

    def ingest(self, **options):
        return ingest(self.config, self.root / "store", **options)


class Videos(Folder):
    """Video `n` has the class `n % 3`, and the bytes `footage(n)`."""

    def __init__(self, root, footage, **options):
        super().__init__(root)
        self._footage = footage
        self.config = {"kind": "video", "index_paths": root / "raw", "size": [16, 16]}
        self.config |= {"clip_len": 1, "cache": "raw", **options}
        self._clips = options.get("clips_per_video", 1)

    def _path(self, number, renamed):
        return self.root / f"raw/c{number % 3}/r{99 - renamed}-{number}.mp4"

    def _write(self, path, number):
        path.write_bytes(self._footage(number))

    def expected(self):
        return {(number, clip) for number in self.paths for clip in range(self._clips)}

    @staticmethod
    def given(batch):
        numbers = [int(Path(path).stem.split("-")[1]) for path in batch["path"]]
        return list(zip(numbers, batch["clip_index"].tolist(), strict=True))

    def named(self, table):
        return self.given(
            {"path": table["path"].to_pylist(), "clip_index": table["clip_index"].to_numpy()}
        )


class Episodes(Folder):
    """Episode `n` has `2 + n % 3` steps, whose actions are `[n, step]`."""

    def __init__(self, root, **options):
        super().__init__(root)
        self.config = {"kind": "episodes", "path": root / "raw", **options}

    def _path(self, number, renamed):
        return self.root / f"raw/r{99 - renamed}-{number}.hdf5"

    def _write(self, path, number):
        steps = 2 + number % 3
        with h5py.File(path, "w") as file:
            file["action"] = np.array([[number, step] for step in range(steps)], np.float32)

    def expected(self):
        return {(number, step) for number in self.paths for step in range(2 + number % 3)}

    @staticmethod
    def given(batch):
        return [tuple(action) for action in batch["action"].reshape(-1, 2).int().tolist()]

    @staticmethod
    def named(table):
        names = table["episode"].to_pylist()
        numbers = [int(name.split(".hdf5")[0].rsplit("-", 1)[1]) for name in names]
        return list(zip(numbers, table["frame_index"].to_pylist(), strict=True))


class Rows:
    def __init__(self, root, **options):
        self.root = root
        root.mkdir(exist_ok=True)
        self.config = {"kind": "table", "path": root / "rows.csv", "target": "y", **options}

    def ingest(self, count, **options):
        lines = (f"{number},{'ab'[number % 2]}\n" for number in range(count))
        self.config["path"].write_text("x,y\n" + "".join(lines))
        return ingest(self.config, self.root / "store", **options)


def loader_of(data, state=None, size=SIZE, **options):
    defaults = {"num_actors": 0, "drop_last": False, "on_change": "continue"}
    loader = raydata.Loader(data, size, **defaults | options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state, sort_keys=True)))
    return loader
