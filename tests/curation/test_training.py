"""Views in actors, in sweeps, and in what a model knows of its samples."""

import pytest
from curation_cases import config_of, numbers_in, store_of, write_videos
from helpers import epoch, ingest, plain
from sweep_cases import family, sweep

import raydata
from raydata.core.errors import ConfigError
from raydata.kinds.registry import objective_type
from raydata.tasks.exposure import overlap
from raydata.tasks.jobs import Job
from raydata.tasks.supervised import count_classes

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")


def brightest(batch):
    return batch["video"].flatten(1).amax(1)


def test_the_steps_can_be_chained_in_any_order(tmp_path):
    data, scores = store_of(tmp_path, range(6))
    here = {"num_actors": 0, "progress": False}
    views = [
        data.where("frames > 4").derive("peak", brightest, **here).join(scores),
        data.join(scores).derive("peak", brightest, **here).where("frames > 4"),
    ]
    first, second = (plain(epoch(view.where("score < 4 and peak > 0"), 3)) for view in views)
    assert first == second and len(first) == 1


def test_classes_are_counted_as_the_loader_draws_them(tmp_path):
    data, scores = store_of(tmp_path, range(6))
    view = data.join(scores).where("score > 0")
    assert count_classes(objective_type("video")(view)).tolist() == [1, 2, 2]
    weighted = view.with_options(weight_column="score")
    assert count_classes(objective_type("video")(weighted), as_drawn=True).tolist() == [3, 5, 7]
    with pytest.raises(ConfigError, match="`by_class` and `weight_column`"):
        raydata.mix({"videos": weighted}, by_class=True)


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_actors_give_the_batches_of_this_process(videos):
    data, scores = videos
    relabelled = data.join(scores.assign(label="yak")[:9], on_missing="drop")
    view = relabelled.where("score != 2").with_options(weight_column="score")
    assert plain(epoch(view, 2, num_actors=1)) == plain(epoch(view, 2))


@pytest.mark.slow
def test_a_model_of_a_view_has_seen_only_its_samples_and_predicts_for_any_video(tmp_path):
    scores = write_videos(tmp_path / "videos", range(36))
    whole = config_of(tmp_path / "videos", val_ratio=0.25, test_ratio=0.25)
    config = whole | {"join": scores, "filter": "score >= 9", "weight_column": "score"}
    space = {"one": family("raydata.models", "ClipClassifier", lr=0.01)}
    report = sweep(config, tmp_path / "out", space, epochs=1, global_batch_size=4)
    assert sum(report["splits"].values()) == 27
    saved = raydata.load_model("m@1", tmp_path / "out")
    assert len(saved.predict(tmp_path / "videos/ant")) == 12

    data = ingest(whole, tmp_path / "whole")
    job = Job(str(tmp_path / "scratch"), 4, 0)
    seen = overlap(objective_type("video")(data), saved, job, "train").seen
    assert seen.tolist() == [number >= 9 for number in numbers_in(data.samples("train"))]
    assert "accuracy" in raydata.evaluate(saved, data)
