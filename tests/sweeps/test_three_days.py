"""Three days of growing data, each with the same command."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import pytest
from footage import write_video
from remembering_models import MOVIES, USERS
from sweep_cases import family

import raydata

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spare_decoder")]


class Growing(NamedTuple):
    data: dict[str, Any]
    model: str
    #: Writes the files that arrive on a day, counted from 0.
    arrive: Callable[[int], None]
    #: Lists of a store's ids, each in the order of their numbers.
    ids: Callable[[Any], list[list[Any]]]
    request: Any


def daily_ratings(folder, public):
    """MovieLens in the order of time: 70% at first, then 15% a day."""
    log = pd.read_csv(public / "interactions/ml-latest-small/ratings.csv")
    log = log[(log["userId"] < USERS) & (log["movieId"] < MOVIES)].drop(columns="rating")
    log = log.sort_values("timestamp", kind="stable")
    ends = [0, *(int(len(log) * share) for share in (0.7, 0.85, 1))]
    folder.mkdir()

    def arrive(day):
        log[ends[day] : ends[day + 1]].to_csv(folder / f"day{day}.csv", index=False)

    return arrive, log[:20]


def histories(folder, request):
    arrive, first_rows = daily_ratings(folder, request.getfixturevalue("public"))
    data = {"kind": "sequences", "data_folder": folder, "user_id_field": "userId"}
    data |= {"events": {"item_field": "movieId", "time_field": "timestamp"}, "split": "time"}
    data |= {"val_ratio": 0.1, "test_ratio": 0.1, "keep_user_id": True}
    data |= {"sequence_length": 20, "window_stride": 19}
    return Growing(data, "Histories", arrive, lambda store: [store.id_map()], first_rows)


def links(folder, request):
    """Its model reads the store to predict."""
    arrive, first_rows = daily_ratings(folder, request.getfixturevalue("public"))
    edges = {"path": folder, "type": ["user", "rates", "movie"]}
    edges |= {"source_column": "userId", "target_column": "movieId", "time_column": "timestamp"}
    data = {"kind": "graph", "edges": edges, "num_negatives": 1, "num_eval_negatives": 2}
    data |= {"num_neighbors": [2], "val_ratio": 0.1, "test_ratio": 0.1}

    def ids(store):
        return [store.node_ids(name).to_pylist() for name in ("user", "movie")]

    return Growing(data, "Ratings", arrive, ids, first_rows[["userId", "movieId"]])


def videos(folder, request):
    """The new classes would come first in the alphabet."""

    def arrive(day):
        for place, name in enumerate(["dog", "cat", "bee", "ant"][: day + 2]):
            for number in range(6):
                seed = 100 * day + 10 * place + number
                write_video(folder / name / f"{9 - day}{number}{name}.mp4", 1, seed=seed)

    data = {"kind": "video", "index_paths": folder, "size": [16, 16], "clip_len": 1}
    data |= {"min_file_bytes": 0, "cache": "raw", "val_ratio": 0.2, "test_ratio": 0.3}
    return Growing(data, "Clips", arrive, lambda store: [store.classes], folder / "cat/90cat.mp4")


@pytest.mark.parametrize("case", [histories, links, videos])
def test_no_id_moves_no_test_sample_was_learned_and_a_rollback_predicts(case, tmp_path, request):
    growing = case(tmp_path / "files", request)
    out = tmp_path / "out"
    config = {
        "name": "daily",
        "data": growing.data,
        "model_search_space": {"m": family("remembering_models", growing.model)},
        "warm_start": "daily@staging",
        "refit": True,
        "min_gain": -1,
        "min_gate_samples": 1,
        "max_test_learned": 0,
        "max_val_learned": 0,
        "epochs": 1,
        "global_batch_size": 256,
        "num_workers": 0,
    }
    ids = []
    predictions = []
    for day in range(3):
        growing.arrive(day)
        report = raydata.sweep(config, out, prune=True, progress=False)
        assert report["promoted"] and report["version"] == report["store_version"] == day + 1
        assert any("starts cold" in warning for warning in report["warnings"]) == (day == 0)

        # No sample had to be left out for the record to be clean, and the record works.
        learned = {split: scores["learned"] for split, scores in report["metrics"].items()}
        assert learned["test"] == learned["val"] == 0 and learned["train"] > 0.7
        assert "seen_by_warm_start" not in report
        if day:
            assert report["decision"]["holder_test"]["learned"] == 0
            assert report["decision"]["left_out"] == 0
        saved = raydata.load_model("daily@staging", out)
        with pytest.warns(UserWarning, match="that the model has trained on"):
            assert raydata.evaluate(saved, report["store"], split="test")["learned"] > 0.5

        today = growing.ids(raydata.open(report["store"]))
        for then, now in zip(ids, today, strict=bool(day)):
            assert now[: len(then)] == then and len(now) > len(then)
        ids = today
        predictions.append(saved.predict(growing.request))

    assert raydata.open(report["store"]).kept_versions() == ([1, 2, 3] if case is links else [3])
    for version in (2, 1):
        assert raydata.roll_back("daily@staging", out) == version
        rolled_back = raydata.load_model("daily@staging", out).predict(growing.request)
        assert rolled_back == predictions[version - 1] != predictions[2]
