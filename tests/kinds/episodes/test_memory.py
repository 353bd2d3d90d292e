"""An episode keeps its number and its split, and a task its number, however the dataset changes."""

import itertools
import json
import random
import shutil

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from robot_cases import STEPS, actions_of, frames_of, stored, whole, write_demos
from robots import write_lerobot

import raydata
from raydata.kinds.episodes.catalog import EpisodeCatalog

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")
RATIOS = {"val_ratio": 0.3, "test_ratio": 0.3}


def places(data, key="actions"):
    """The number and the split of each episode, by what it was written as."""
    result = {}
    for split in data.splits:
        written = (whole(data, split)[key][::STEPS, 0] // 10).int().tolist()
        numbers = EpisodeCatalog(data.shards, data.content, split).episode_ids.tolist()
        result |= {episode: (n, split) for episode, n in zip(written, numbers, strict=True)}
    return result


def write_episodes(root, tasks, extra=None):
    """LeRobot, numbered from 0 as its tools leave it. `tasks` has each episode's text."""
    shutil.rmtree(root, ignore_errors=True)
    (root / "meta").mkdir(parents=True)
    texts = sorted(set(tasks.values()))
    features = {key: {"dtype": "int64", "shape": [1]} for key in ("index", "task_index")}
    features |= {key: {"dtype": "float32", "shape": [2]} for key in ("action", extra) if key}
    for number, (episode, text) in enumerate(tasks.items()):
        columns = {
            "action": actions_of(episode).tolist(),
            "index": number * STEPS + np.arange(STEPS),
            "episode_index": [number] * STEPS,
            "task_index": [texts.index(text)] * STEPS,
        }
        if extra:
            columns[extra] = (-actions_of(episode)).tolist()
        parquet.write_table(pa.table(columns), root / f"{number}.parquet")
    lines = {
        "tasks": [{"task_index": number, "task": text} for number, text in enumerate(texts)],
        "episodes": [{"episode_index": number, "length": STEPS} for number in range(len(tasks))],
    }
    for name, rows in lines.items():
        (root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    info = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 1000, "features": features}
    (root / "meta/info.json").write_text(
        json.dumps(info | {"data_path": "{episode_index}.parquet"})
    )
    return root


def test_a_renamed_hdf5_file_moves_no_episode_and_is_not_cached_again(tmp_path):
    def add_camera(group, episode):
        group["image"] = frames_of(episode)

    path = write_demos(tmp_path / "raw/a.hdf5", add_camera, range(14))
    options = RATIOS | {"cache": "raw"}
    before = places(stored(path.parent, tmp_path / "store", **options))
    path.rename(path.with_name("b.hdf5"))
    data = stored(path.parent, tmp_path / "store", **options)
    assert places(data) == before and len(data.splits) == 3
    assert "cache" not in data.report["seconds"]
    assert places(stored(path.parent, tmp_path / "other", **RATIOS)) != before


def test_a_moved_dataset_is_the_same_version_and_its_videos_are_not_indexed_again(tmp_path):
    write_lerobot(tmp_path / "a", "v3.0")
    options = {"cache": "raw", "size": [16, 16]}
    first = stored(tmp_path / "a", tmp_path / "store", **options)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "a")
    moved = stored(tmp_path / "b", tmp_path / "store", **options)
    assert (moved.version, moved.fingerprint) == (1, first.fingerprint)
    assert not {"index", "cache"} & moved.report["seconds"].keys()
    assert raydata.verify(moved.uri) == []


def test_episodes_of_two_splits_that_become_copies_are_refused(tmp_path):
    path = write_demos(tmp_path / "a.hdf5", episodes=range(10))
    stored(path, tmp_path / "store", **RATIOS)
    write_demos(path, episodes=[50] * 10)
    with pytest.raises(raydata.InputError, match=r"demo_\d has been in .*--fresh"):
        stored(path, tmp_path / "store", **RATIOS)


@pytest.mark.parametrize("seed", range(3))
def test_random_histories_of_a_dataset_that_renumbers_follow_a_plain_model(seed, tmp_path):
    """Episodes go, come, return and change their task, on the same days that columns change."""
    draws = random.Random(seed)
    texts = ["wipe", "stack", "pour", "open", "fold", "close"]
    counter = itertools.count(8)
    tasks = {episode: draws.choice(texts[:2]) for episode in range(8)}
    gone = {}
    known = {}
    task_numbers = {}
    yesterday = {}
    extra = None
    for day in range(8):
        data = stored(write_episodes(tmp_path / "raw", tasks, extra), tmp_path / "store", **RATIOS)
        today = places(data, "action")
        assert today.keys() == tasks.keys()
        assert all(known.setdefault(episode, place) == place for episode, place in today.items())
        assert sorted(number for number, _ in known.values()) == list(range(len(known)))
        for batch in (whole(data, split) for split in data.splits):
            for text, number in zip(batch["task"], batch["task_index"].tolist(), strict=True):
                assert task_numbers.setdefault(text, number) == number
        assert len(set(map(str, task_numbers.values()))) == len(task_numbers)
        facts = {episode: (text, extra) for episode, text in tasks.items()}
        both = facts.keys() & yesterday.keys()
        assert not day or data.manifest["history"][-1]["changes"] == {
            "unit": "episodes",
            "added": len(facts) - len(both),
            "removed": len(yesterday) - len(both),
            "changed": sum(facts[episode] != yesterday[episode] for episode in both),
            "moved": 0,
        }
        yesterday = facts
        removed = draws.choice(list(tasks)[:-1])
        if gone and draws.random() < 0.5:
            tasks.update([gone.popitem()])
        gone[removed] = tasks.pop(removed)
        tasks[draws.choice(list(tasks))] = draws.choice(texts)
        tasks[next(counter)] = draws.choice(texts)
        extra = draws.choice([extra, None, "observation.state", "a_state"])
