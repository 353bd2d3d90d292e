"""`samples`, `where` and `join` give stores like any other."""

import json
import pickle
import shutil
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from compatibility.released import RELEASES, needs_here, unpack
from curation_cases import CLASSES, config_of, loader_of, named, numbers_in, store_of, write_videos
from helpers import epoch, ingest, plain, write_tar
from robots import LENGTHS, state_of, write_lerobot

import raydata
from raydata.core.errors import ConfigError, InputError, StorageError

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")


def in_order(data, key, split="train"):
    batches = epoch(data, 4, split=split, shuffle=False)
    return {
        number: value
        for batch in batches
        for number, value in zip(numbers_in(batch), batch[key], strict=True)
    }


def test_samples_has_what_ffmpeg_says_of_each_video(videos):
    data, _ = videos
    table = data.samples().to_pandas()
    assert sorted(numbers_in(table)) == list(range(18))
    assert table["split"].value_counts().to_dict() == data.splits
    assert table["sample_id"].is_unique and table["content_hash"].is_unique
    for row in table.itertuples():
        with av.open(row.path) as container:
            stream = container.streams.video[0]
            facts = stream.height, stream.width, stream.frames, stream.name, stream.average_rate
            assert (row.height, row.width, row.frames, row.codec, row.rate) == facts
            assert row.duration == pytest.approx(float(stream.duration * stream.time_base))
        assert row.label == row.path.split("/")[-2]
    assert data.samples("val", columns=["path"]).column_names == ["path"]


@pytest.mark.parametrize(
    ("condition", "query"),
    [
        ("score >= 7 and width == 32", None),
        ("label in ['ant', 'cat'] or frames < 5", None),
        ("not (split == 'train' and duration > 0.21)", None),
        ("'bee/' in path", "label == 'bee'"),
    ],
)
def test_where_keeps_the_rows_that_pandas_does(videos, condition, query):
    data, scores = videos
    scored = data.join(scores)
    wanted = scored.samples().to_pandas().query(query or condition).reset_index(drop=True)
    view = scored.where(condition)
    pd.testing.assert_frame_equal(view.samples().to_pandas(), wanted)
    assert view.splits == wanted["split"].value_counts().to_dict()
    assert sorted(named(loader_of(view))) == sorted(wanted.query("split == 'train'")["score"])
    assert view.classes == data.classes == list(CLASSES)


def test_a_view_gives_its_videos_own_batches_and_changes_no_store(videos):
    data, scores = videos
    before = json.dumps(data.manifest)
    view = data.where("width == 32").join(scores).where("score != 3")
    pixels = in_order(data, "video")
    copy = pickle.loads(pickle.dumps(view)).with_options(keep_video_index=True)
    for number, clip in in_order(copy, "video").items():
        assert number % 2 and number != 3 and torch.equal(clip, pixels[number])
    assert all(number == score for number, score in in_order(copy, "score").items())
    assert json.dumps(data.manifest) == before == json.dumps(raydata.open(data.uri).manifest)
    assert not list(view.problems())


def test_equal_views_are_one_however_they_were_stated(videos):
    data, _ = videos
    stepwise = data.where("frames > 4").where("width == 16")
    assert stepwise.fingerprint == data.where("width < 20 and frames >= 5").fingerprint
    assert stepwise.fingerprint != data.where("frames > 4").fingerprint != data.fingerprint
    assert data.where("frames > 0").fingerprint == data.fingerprint


def test_a_filter_lets_longer_clips_be_asked_for(videos):
    data, _ = videos
    options = {"clip_len": 7, "frame_skip": 1, "on_short": "reject"}
    with pytest.raises(ConfigError, match="as short as 4 frames"):
        data.with_options(**options)
    assert data.where("frames >= 7").with_options(**options).config.clip_len == 7


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("widht > 3", "did you mean 'width'"),
        ("width >", "is no condition"),
        ("width > 99", "None of the 18 videos passes `width > 99`"),
        ("width", "is not true or false"),
        (lambda row: True, "takes a condition as text"),
    ],
)
def test_a_wrong_condition_is_named(videos, condition, message):
    with pytest.raises(raydata.RaydataError, match=message):
        videos[0].where(condition)


def test_one_copy_of_each_video_is_left_and_the_oldest_stays(tmp_path):
    store_of(tmp_path, range(4))
    for name in ("ant/00.mp4", "bee/01.mp4"):
        shutil.copy(tmp_path / "videos" / name, tmp_path / "videos/ant" / f"-9{name[-5:]}")
    data, _ = store_of(tmp_path, range(4))
    assert sorted(numbers_in(data.where("duplicate").samples())) == [90, 91]
    assert sorted(numbers_in(data.where("not duplicate").samples())) == [0, 1, 2, 3]
    # Without its original, a copy is no duplicate.
    ants = data.where("not duplicate and label == 'ant'")
    assert sorted(numbers_in(ants.samples())) == [0, 3, 91]


@pytest.mark.parametrize("form", ["frame", "arrow", "dict", "csv", "parquet", "jsonl"])
def test_any_table_is_joined_by_its_key_and_not_by_its_order(videos, tmp_path, form):
    data, scores = videos
    table = scores.assign(caption=[f"no. {n}" for n in scores["score"]]).iloc[::-1]
    table.loc[99] = ["not/here.mp4", 99, ""]
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_parquet(tmp_path / "t.parquet", index=False)
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    in_memory = {
        "frame": table,
        "arrow": pa.table(table.to_dict("list")),
        "dict": table.to_dict("list"),
    }
    joined = data.join(in_memory.get(form, tmp_path / f"t.{form}")).samples()
    assert joined["score"].to_pylist() == numbers_in(joined)
    assert joined["caption"].to_pylist() == [f"no. {n}" for n in numbers_in(joined)]


def test_a_table_made_from_samples_adds_only_what_is_new(videos):
    data, _ = videos
    table = data.samples().to_pandas().assign(area=lambda rows: rows.height * rows.width)
    view = data.join(table.sample(frac=1, random_state=0), on="sample_id")
    assert view.added_columns("train").column_names == ["area"]
    assert view.samples()["area"].to_pylist() == table["area"].tolist()
    with pytest.raises(ConfigError, match=r"`width` already.*my_width"):
        data.join(table.assign(width=1), on="sample_id")


def test_a_key_may_have_several_columns_and_other_names(videos):
    table = {"w": [16, 16, 16, 32, 32, 32], "kind": CLASSES * 2, "cell": list(range(6))}
    rows = videos[0].join(table, on={"width": "w", "label": "kind"}).samples()
    assert rows["cell"].to_pylist() == [n % 2 * 3 + n % 3 for n in numbers_in(rows)]


def test_missing_and_repeated_keys_are_refused_unless_the_user_decides(videos):
    data, scores = videos
    with pytest.raises(InputError, match=r"no row for 2 of the 18 videos.*/0[01].mp4.*on_missing"):
        data.join(scores[2:])
    assert sorted(numbers_in(data.join(scores[2:], on_missing="drop").samples())) == [*range(2, 18)]
    gaps = data.join(scores[2:], on_missing="keep").where("score is None")
    assert sorted(numbers_in(gaps.samples())) == [0, 1]
    with pytest.raises(InputError, match=r"Its keys are 'x/ant/00.mp4'"):
        data.join(scores.assign(path="x/" + scores["path"]), on_missing="keep")

    twice = pd.concat([scores, scores[5:6].assign(score=-5)])
    with pytest.raises(InputError, match=r"'cat/05.mp4' \(rows 6, 19\).*on_repeated"):
        data.join(twice)
    for choice, score in (("first", 5), ("last", -5)):
        fifth = data.join(twice, on_repeated=choice).where("'05.mp4' in path")
        assert fifth.samples()["score"].to_pylist() == [score]


def test_an_empty_cell_among_corrections_changes_nothing(videos, tmp_path):
    data, scores = videos
    first, second = scores["path"][:2]
    (tmp_path / "fixes.csv").write_text(f"path,label,score\n{first},yak,\n{second},,{2**40 + 1}\n")
    before = data.join(scores)
    after = before.join(tmp_path / "fixes.csv", on_missing="keep")
    rows = zip(before.samples().to_pylist(), after.samples().to_pylist(), strict=True)
    changes = {(key, new[key]) for old, new in rows for key in old if old[key] != new[key]}
    assert changes == {("label", "yak"), ("score", 2**40 + 1)}
    gaps = data.join({"path": [first], "count": [2**40 + 1]}, on_missing="keep")
    (batch,) = epoch(gaps.where("count > 0"), 1)
    assert batch["count"].item() == 2**40 + 1


def test_a_path_that_may_mean_two_videos_is_refused_even_if_one_is_filtered_out(tmp_path):
    write_videos(tmp_path / "videos", range(2))
    (tmp_path / "videos/bee/01.mp4").rename(tmp_path / "videos/bee/00.mp4")
    data, _ = store_of(tmp_path, [])
    with pytest.raises(InputError, match=r"may mean .*ant/00.mp4 or .*bee/00.mp4"):
        data.where("label == 'bee'").join({"path": ["00.mp4"], "score": [1]})


def test_two_spellings_of_one_file_are_a_repeated_key(videos):
    data, _ = videos
    data = data.where("frames == 4")
    whole = Path(data.samples()["path"][0].as_py())
    paths = [whole.relative_to(whole.parents[1]), whole, whole.name]
    table = pd.DataFrame({"path": paths, "score": [1, 2, 3]})
    with pytest.raises(InputError, match=r"repeats 1 of the keys.*rows 1, 2"):
        data.join(table, on_missing="drop")
    for on_repeated, score in (("first", 1), ("last", 3)):
        view = data.join(table, on_missing="drop", on_repeated=on_repeated)
        assert view.samples()["score"].to_pylist() == [score]


def test_a_path_that_ends_another_files_path_means_the_file_that_has_no_longer_one(tmp_path):
    write_videos(tmp_path / "videos", range(2))
    (tmp_path / "videos/bee/01.mp4").rename(tmp_path / "videos/bee/00.mp4")
    data, _ = store_of(tmp_path, [])
    view = data.join({"path": [Path("00.mp4"), Path("bee/00.mp4")], "score": [1, 2]})
    assert view.samples()["score"].to_pylist() == [1, 2]
    with pytest.raises(InputError, match=r"'00\.mp4' may mean"):
        data.join({"path": ["00.mp4", "ant/00.mp4", "bee/00.mp4"], "score": [1, 2, 3]})


def test_joined_arrays_keep_their_shape_and_type(videos):
    data, scores = videos
    latents = np.arange(18 * 6, dtype=np.float16).reshape(18, 2, 3)
    view = data.join({"path": scores["path"], "latent": latents}).where("width == 16")
    for number, latent in in_order(view, "latent").items():
        assert latent.dtype == torch.float16 and np.array_equal(latent, latents[number])


def test_replaced_labels_keep_the_numbers_of_the_classes(videos):
    data, scores = videos
    fixes = {"path": scores["path"][:6], "label": ["cat"] * 3 + ["aardvark"] * 3}
    view = data.join(fixes, on_missing="keep")
    assert view.classes == [*CLASSES, "aardvark"] and view.num_classes == 4
    wanted = [2, 2, 2, 3, 3, 3, *(number % 3 for number in range(6, 18))]
    for split in view.splits:
        assert all(label == wanted[n] for n, label in in_order(view, "label", split).items())
    assert sorted(numbers_in(view.where("label == 'aardvark'").samples())) == [3, 4, 5]
    assert data.classes == list(CLASSES) and view.fingerprint != data.fingerprint

    with pytest.raises(InputError, match="has the label 1, and the other videos keep names"):
        data.join(scores[:2].assign(label=1), on_missing="keep")

    others = scores.assign(label=np.where(scores["score"] % 2, "odd", "even"))
    assert data.join(others).classes == ["even", "odd"]
    assert data.join(others, classes=["odd", "even"]).classes == ["odd", "even"]


@pytest.mark.parametrize(
    ("label_type", "labels", "wanted"),
    [
        ("multi", ["ant,bee", "", "cat,emu"], [[1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 1, 1]]),
        ("number", [0.5, 2, -1], [0.5, 2, -1]),
    ],
)
def test_other_types_of_labels_can_be_joined(tmp_path, label_type, labels, wanted):
    data, scores = store_of(tmp_path, range(3), label_type=label_type)
    view = data.join({"path": scores["path"], "label": labels})
    assert [label.tolist() for label in in_order(view, "label").values()] == wanted
    if label_type == "multi":
        assert numbers_in(view.where("'emu' in label").samples()) == [2]


def test_a_store_that_cannot_be_written_has_views_too(videos, monkeypatch):
    def refuse(uri, *_, **__):
        raise StorageError(f"{uri} cannot be written")

    data, scores = videos
    monkeypatch.setattr("raydata.core.io.storage.write_stream", refuse)
    view = pickle.loads(pickle.dumps(data.join(scores.assign(score=-scores["score"]))))
    assert sorted(numbers_in(view.where("score > -3").samples())) == [0, 1, 2]


def test_config_keys_give_the_view_that_the_calls_give(tmp_path):
    scores = write_videos(tmp_path / "videos", range(9))
    scores[1:].to_csv(tmp_path / "scores.csv", index=False)  # the filter spares video 0 a row
    options = {"join": tmp_path / "scores.csv", "filter": "score < 7 and frames > 4"}
    data, _ = store_of(tmp_path, [], **options)
    plain_store = ingest(config_of(tmp_path / "videos"), tmp_path / "plain")
    view = plain_store.where("frames > 4").join(scores).where("score < 7")
    reopened = raydata.open(data.uri)
    assert reopened.samples().equals(view.samples())
    assert plain(epoch(reopened, 2)) == plain(epoch(view, 2))
    assert data.report["counts"]["videos_filtered_out"] == 4
    assert store_of(tmp_path, [], **options)[0].version == 1

    scores.assign(score=scores["score"] + 1).to_csv(tmp_path / "scores.csv", index=False)
    assert "scores.csv has changed" in raydata.verify(data.uri)[0]
    later, _ = store_of(tmp_path, [], prune=True, **options)
    assert (later.version, sorted(numbers_in(later.samples()))) == (2, [1, 2, 3, 4])
    assert not raydata.verify(data.uri)


@pytest.mark.parametrize("container", ["index", "tar"])
def test_a_column_of_the_index_goes_before_a_fact(tmp_path, container):
    scores = write_videos(tmp_path / "videos", range(6))
    source = tmp_path / "videos/index.csv"
    scores.assign(duration=scores["score"]).to_csv(source, index=False)
    if container == "tar":
        source = tmp_path / "all.tar"
        members = {}
        for path, score in scores.itertuples(index=False):
            members[path[4:]] = (tmp_path / "videos" / path).read_bytes()
            members[f"{path[4:6]}.duration"] = str(score).encode()
        write_tar(source, members)
    config = config_of(source, filter="duration > 1 and width == 32", label_type="none")
    assert numbers_in(ingest(config, tmp_path / "store").samples()) == [3, 5]


def test_joined_classes_keep_their_numbers_over_versions(tmp_path):
    def ingested(labels):
        scores = write_videos(tmp_path / "videos", range(len(labels)))
        return store_of(tmp_path, [], join=scores.assign(label=labels), prune=True)[0]

    assert ingested(["ant", "yak"]).classes == ["ant", "bee", "yak"]
    assert ingested(["ant", "bee", "cat"]).classes == ["ant", "bee", "yak", "cat"]
    later = ingested(["ant", "yak", "cat", "emu"])
    assert later.classes == ["ant", "bee", "yak", "cat", "emu"]
    assert {n: int(label) for n, label in in_order(later, "label").items()} == {
        0: 0,
        1: 2,
        2: 3,
        3: 4,
    }


def test_views_are_mixed_and_a_stored_mix_outlives_pruning(tmp_path, recwarn):
    data, scores = store_of(tmp_path, range(8))
    scored = data.join(scores)
    sources = {"low": scored.where("score < 3"), "high": scored.where("score > 5")}
    ingest({"kind": "mix", "sources": sources}, tmp_path / "mix")
    before = plain(epoch(raydata.open(tmp_path / "mix"), 5))
    assert not [warning for warning in recwarn if "moved on" in str(warning.message)]
    store_of(tmp_path, range(10), prune=True)
    with pytest.warns(UserWarning, match="has moved on to version 2"):
        (batch,) = epoch(raydata.open(tmp_path / "mix"), 5)
    assert plain([batch]) == before
    assert sorted(batch["score"].tolist()) == [0, 1, 2, 6, 7]


def test_statistics_are_those_of_the_episodes_that_are_left(tmp_path):
    write_lerobot(tmp_path / "robot", "v2.1")
    config = {"kind": "episodes", "path": tmp_path / "robot", "normalize": "mean_std"}
    config["keys"] = ["observation.state", "action"]
    data = ingest(config, tmp_path / "store")
    assert data.samples()["frames"].to_pylist() == list(LENGTHS)
    outcomes = pd.DataFrame({"episode_index": range(4), "success": [True, False, True, False]})
    by_keys = {"join": {"table": outcomes, "on": "episode_index"}, "filter": "success"}
    views = [
        data.join(outcomes, on="episode_index").where("success"),
        ingest(config | by_keys, tmp_path / "store"),
    ]
    states = np.concatenate([state_of(number, np.arange(LENGTHS[number])) for number in (0, 2)])
    for view in views:
        assert view.splits == {"train": len(states)}
        assert np.allclose(view.statistics["observation.state"]["mean"], states.mean(axis=0))
        (batch,) = epoch(view, len(states))
        assert set(batch["episode_index"].tolist()) == {0, 2}
        assert batch["observation.state"][:, 0].std(correction=0) == pytest.approx(1)
    assert data.statistics["observation.state"]["max"][0] > 300
    with pytest.raises(ConfigError, match="have `success` already"):
        views[0].with_options(rename={"action": "success"}, keys=["success"])


@needs_here
@pytest.mark.parametrize("release", RELEASES)
def test_the_stores_of_releases_have_views(release, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(release, "stores", tmp_path))
    data = raydata.open("stores/video")
    table = data.samples().to_pandas()
    view = data.join(table.assign(odd=table["sample_id"] % 2), on="sample_id").where("odd == 1")
    wanted = table[table["sample_id"] % 2 == 1]
    assert view.samples()["path"].to_pylist() == wanted["path"].tolist()
    paths = {path for batch in epoch(view, 2, shuffle=False) for path in batch["path"]}
    assert paths == set(wanted.query("split == 'train'")["path"])
