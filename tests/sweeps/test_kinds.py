"""Each kind's model learns, is promoted, predicts, and is scored again on changed data."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from footage import ffmpeg, write_video
from helpers import epoch, ingest, write_jsonl
from kind_cases import items_config
from sweep_cases import assert_same, family, served, sweep

import raydata
from raydata.cli.demo.data import write_episodes, write_videos
from raydata.core.order.positions import SPLITS
from raydata.kinds.registry import objective_type
from raydata.models import BehaviourCloning
from raydata.tasks.jobs import Job


def sweeps(test):
    return pytest.mark.slow(pytest.mark.usefixtures("cluster")(test))


def promoted(data, folder, name, grid, package="raydata.models", **options):
    report = sweep(data, folder / "out", {"one": family(package, name, **grid)}, **options)
    assert report["promoted"]
    return report["metrics"]["test"], raydata.load_model("m@staging", folder / "out")


def rescored(saved, config, folder, wanted=()):
    """The model's metrics on another store's test split, as a later sweep would measure them."""
    data = ingest(config, folder / "later")
    job = Job(str(folder / "tmp"), 16, 0)
    return objective_type(data.kind)(data, wanted).score(saved, "test", job).metrics


@sweeps
def test_clips(tmp_path):
    write_videos(str(tmp_path / "videos"), per_class=16)
    data = {"kind": "video", "index_paths": tmp_path / "videos", "size": [24, 32], "clip_len": 4}
    test, saved = promoted(
        data,
        tmp_path,
        "ClipClassifier",
        {"lr": 0.01, "data.clips_per_video": 4},
        epochs=8,
        global_batch_size=8,
    )
    assert test["accuracy"] > 0.8
    (tmp_path / "videos/up/bad.mp4").write_bytes(bytes(5000))
    summary = raydata.predict(saved, tmp_path / "videos", tmp_path / "p.csv")
    assert (summary["rows"], len(summary["rejected"])) == (64, 1)
    predicted = pd.read_csv(tmp_path / "p.csv")
    assert (predicted["path"].str.split("/").str[-2] == predicted["prediction"]).mean() > 0.8
    later = data | {"size": [8, 8], "classes": ["up", "right", "left", "down"], "test_ratio": 0.2}
    assert rescored(saved, later, tmp_path) == pytest.approx(test, 1e-4)


def test_scores_by_video_and_top_5_are_scikit_learns_however_the_clips_are_batched(tmp_path):
    from sklearn.metrics import accuracy_score, top_k_accuracy_score

    write_video(tmp_path / "0.mp4")
    for number in range(1, 16):
        shutil.copy(tmp_path / "0.mp4", tmp_path / f"{number}.mp4")
    (tmp_path / "index.txt").write_text("".join(f"{n}.mp4 {n % 8}\n" for n in range(16)))
    config = {"kind": "video", "index_paths": tmp_path / "index.txt", "size": [8, 8], "clip_len": 1}
    objective = objective_type("video")(ingest(config | {"clips_per_video": 3}, tmp_path / "s"))
    batches = epoch(objective.for_evaluation, 5, drop_last=False)
    videos, labels = (
        torch.cat([part[key] for part in batches]) for key in ("video_index", "label")
    )
    scores = torch.randn(48, 8, generator=torch.Generator().manual_seed(0))
    scores[range(48), labels] += 0.5
    evaluation = objective.evaluate(
        objective.outcomes(lambda _, batch_scores=batch_scores: batch_scores, batch)
        for batch, batch_scores in zip(batches, scores.split(5), strict=True)
    ).metrics
    means = pd.DataFrame(scores).groupby(videos.numpy()).mean().to_numpy()
    whole = pd.Series(labels).groupby(videos.numpy()).first()
    assert evaluation["top5_accuracy"] == top_k_accuracy_score(labels, scores, k=5)
    assert evaluation["video_top5_accuracy"] == top_k_accuracy_score(whole, means, k=5)
    assert (
        evaluation["video_accuracy"]
        == accuracy_score(whole, means.argmax(1))
        != evaluation["accuracy"]
    )
    assert evaluation.keys() == set(objective.task.metrics)


def shades(folder):
    """Segments of two videos, in which each third of a second has a colour of its own."""
    rng = np.random.default_rng(0)
    rows = []
    for name in ("a", "b"):
        colours = rng.choice([40, 200], (60, 3)) + rng.integers(-30, 30, (60, 3))
        frames = np.broadcast_to(colours[:, None, None, None], (60, 4, 16, 16, 3)).astype(np.uint8)
        raw = [
            "-f",
            "rawvideo",
            "-pix_fmt",
            "rgb24",
            "-s",
            "16x16",
            "-r",
            "12",
            "-i",
            "-",
            "-pix_fmt",
            "yuv420p",
        ]
        ffmpeg(*raw, folder / f"{name}.mp4", feed=frames.tobytes())
        for n, colour in enumerate(colours):
            tags = np.compress(colour > 128, ["red", "green", "blue"]).tolist()
            row = {"id": f"{name}{n}", "path": f"{name}.mp4", "first": 4 * n, "count": 4}
            rows.append(
                row | {"tags": tags, "red": colour[0] / 100, "part": SPLITS[min(n % 6, 3) % 3]}
            )
    config = {"kind": "video", "index_paths": write_jsonl(folder / "index.jsonl", rows)}
    config |= {"start_column": "first", "duration_column": "count", "time_unit": "frames"}
    config |= {"split_column": "part", "keep_columns": "id", "size": [8, 8], "clip_len": 2}
    return config | {"augment": {"random_resized_crop": True}}, pd.DataFrame(rows).set_index("id")


@sweeps
def test_clips_with_several_labels(tmp_path):
    data, rows = shades(tmp_path)
    data |= {"label_column": "tags", "label_type": "multi"}
    test, saved = promoted(
        data, tmp_path, "ClipClassifier", {"lr": 0.02}, epochs=5, global_batch_size=8
    )
    assert test["map"] > 0.9 and test["f1"] > 0.8
    raydata.predict(saved, data["index_paths"], tmp_path / "p.parquet")
    predicted = pd.read_parquet(tmp_path / "p.parquet").set_index("id")
    assert predicted["first_frame"].tolist() == rows["first"].tolist()
    assert (predicted["prediction"].map(set) == rows["tags"].map(set)).mean() > 0.8
    index = pd.read_json(data["index_paths"], lines=True)[:5]
    index["path"] = [str(tmp_path / name) for name in index["path"]]
    model = served(tmp_path / "out", model_config={"roots": [tmp_path]})
    assert_same(model.predict(index), saved.predict(data["index_paths"])[:5])
    assert len(model.predict(index[["path"]][:1])) == 1  # the whole video
    later = data | {"classes": ["red", "purple", "green", "blue"]}
    again = rescored(saved, later, tmp_path)
    assert (again["map"], again["f1"]) == pytest.approx((test["map"], test["f1"]))


@sweeps
def test_clips_with_a_number(tmp_path):
    data, rows = shades(tmp_path)
    data |= {"label_column": "red", "label_type": "number"}
    test, saved = promoted(
        data, tmp_path, "ClipClassifier", {"lr": 0.01}, epochs=8, global_batch_size=8
    )
    raydata.predict(saved, data["index_paths"], tmp_path / "p.csv")
    errors = pd.read_csv(tmp_path / "p.csv").set_index("id")["prediction"] - rows["red"]
    assert test["r2"] > 0.8
    assert test["mae"] == pytest.approx(errors[rows["part"] == "test"].abs().mean(), 1e-3)


@sweeps
def test_behaviour_cloning_on_a_mix_whose_weights_are_searched(tmp_path):
    path = write_episodes(str(tmp_path / "robot"))
    view = {"type": "rgb", "shape": [24, 24, 3]}
    both = {
        "shape_meta": {"obs": {"top": view}, "action": {"shape": [2]}},
        "clip_len": 3,
        "cache": "raw",
    }
    write_videos(str(tmp_path / "web"), per_class=2)
    robot = {"kind": "episodes", "path": path, "normalize": "mean_std", **both}
    web = {"kind": "video", "index_paths": tmp_path / "web/up", **both}
    data = {
        "kind": "mix",
        "sources": {"robot": robot, "web": web},
        "weights": {"robot": 1, "web": 1},
    }
    grid = {"lr": 0.01, "data.weights.robot": [1e-6, 4]}
    test, saved = promoted(
        data, tmp_path, "BehaviourCloning", grid, epochs=12, global_batch_size=16
    )
    assert saved.facts["params"]["data.weights.robot"] == 4 and test["loss"] < 0.2

    raydata.predict(saved, path, tmp_path / "p.parquet")
    actions_by_step = pd.read_parquet(tmp_path / "p.parquet").set_index(
        ["episode_index", "frame_index"]
    )
    model = served(tmp_path / "out", model_config={"roots": [path]})
    assert len(model.predict(pd.DataFrame({"path": [path]}))) == len(actions_by_step)
    plain = {"kind": "episodes", "path": path, "keys": "action", "offsets": {"action": [0, 1, 2]}}
    (true,) = epoch(ingest(plain | {"test_ratio": 0.2}, tmp_path / "s"), 999, split="test")
    places = zip(true["episode_index"].tolist(), true["frame_index"].tolist(), strict=True)
    predicted = np.array([np.stack(actions_by_step["prediction"][place]) for place in places])
    errors = np.ma.array(
        np.abs(predicted - true["action"].numpy()).mean(2), mask=true["action_is_pad"]
    )
    assert test["mae"] == pytest.approx(errors.mean(1).mean(), 1e-3)


@sweeps
def test_a_model_of_mixed_tables_predicts_the_rows_of_each(tmp_path):
    sources = {}
    for name, start in (("north", 0), ("south", 10)):
        x = np.linspace(start, start + 10, 100)
        pd.DataFrame({"x": x, "y": 2 * x}).to_csv(tmp_path / f"{name}.csv", index=False)
        table = {"kind": "table", "path": tmp_path / f"{name}.csv", "target": "y"}
        sources[name] = table | {"normalize": "standard", "val_size": 0.2, "test_size": 0.2}
    data = {"kind": "mix", "sources": sources}
    test, saved = promoted(data, tmp_path, "MLP", {"lr": 0.02}, epochs=40, global_batch_size=16)
    assert test["mae"] < 1

    pd.DataFrame({"x": [2.5, 17.5]}).to_csv(tmp_path / "new.csv", index=False)
    raydata.predict(saved, tmp_path / "new.csv", tmp_path / "p.parquet")
    predictions = pd.read_parquet(tmp_path / "p.parquet")["prediction"]
    assert predictions.tolist() == pytest.approx([5, 35], abs=2)


def test_the_cloning_model_learns_from_the_datasets_own_keys(tmp_path):
    config = {
        "kind": "episodes",
        "path": write_episodes(str(tmp_path / "robot"), 6),
        "cache": "raw",
    }
    offsets = {"observation.images.top": [-1, 0], "action": [0, 1]}
    data = ingest(
        config | {"offsets": offsets, "size": [16, 16], "normalize": "min_max"}, tmp_path / "s"
    )
    torch.manual_seed(0)
    model = BehaviourCloning(data)
    objective = objective_type("episodes")(data)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    (batch,) = epoch(data, 120)
    before = objective.evaluate([objective.outcomes(model, batch)]).metrics
    for _ in range(40):
        optimizer.zero_grad()
        objective.loss(model(batch), batch).mean().backward()
        optimizer.step()
    assert (
        objective.evaluate([objective.outcomes(model, batch)]).metrics["rmse"] < before["rmse"] / 4
    )


def cycles(users=300, items=40):
    rng = np.random.default_rng(0)
    starts = rng.integers(items, size=users)
    lengths = rng.integers(4, 14, users)
    return [
        {"user": f"u{n}", "items": [f"i{(starts[n] + at) % items}" for at in range(lengths[n])]}
        for n in range(users)
    ]


@sweeps
def test_sequences(tmp_path):
    data = {"kind": "sequences", "data_folder": write_jsonl(tmp_path / "a.jsonl", cycles())}
    data |= {"user_id_field": "user", "min_sequence_length": 3, "sequence_length": 12}
    data |= {"split": "leave_one_out"}
    test, saved = promoted(
        data, tmp_path, "SASRec", {"lr": 0.01, "dim": 16}, epochs=8, metric="ndcg@3"
    )
    assert test["accuracy"] > 0.9
    new = [{"user": "ann", "items": ["i7", "i8", "unheard of"]}, {"user": "bo", "items": ["i38"]}]
    path = write_jsonl(tmp_path / "new.jsonl", new)
    (told,) = raydata.predict(saved, path, tmp_path / "p.csv", top_k=3)["rejected"]
    assert told["reason"] == "1 of its events, whose items the model does not know"
    predicted = pd.read_csv(tmp_path / "p.csv")
    assert predicted.query("rank == 1")[["user", "prediction"]].values.tolist() == [
        ["ann", "i9"],
        ["bo", "i39"],
    ]
    assert len(predicted) == 6
    with pytest.warns(UserWarning, match="whose items the model does not know"):
        answer = served(tmp_path / "out").predict(pd.DataFrame(new), {"top_k": 3})
    pd.testing.assert_frame_equal(answer, predicted, check_dtype=False)
    # New items renumber all of the old ones, and as answers they are misses.
    more = [{"user": f"v{n}", "items": ["i1", "i2", "i3", f"a{n}"]} for n in range(100)]
    later = data | {"data_folder": write_jsonl(tmp_path / "b.jsonl", cycles() + more)}
    again = rescored(saved, later | {"sequence_length": 2}, tmp_path)
    assert again["mrr"] == pytest.approx(test["mrr"] * 300 / 400)


def test_ranking_metrics_are_those_of_a_plain_sort(tmp_path):
    data = {"kind": "sequences", "data_folder": write_jsonl(tmp_path / "a.jsonl", cycles(50))}
    data |= {"user_id_field": "user", "min_sequence_length": 3, "labels": "next_item"}
    store = ingest(data | {"split": "leave_one_out"}, tmp_path / "s")
    ((inputs, targets),) = epoch(store, 50, split="test")
    scores = torch.randn(50, store.vocab_size, generator=torch.Generator().manual_seed(0))
    ranks = []
    for row, answer in enumerate(targets.labels["items"].tolist()):
        barred = {0, store.masking_token, *inputs.transformed_sequences["items"][row].tolist()}
        order = [
            item for item in scores[row].argsort(descending=True).tolist() if item not in barred
        ]
        ranks.append(order.index(answer) + 1)
    objective = objective_type("sequences")(store)
    ranks = np.array(ranks)
    metrics = objective.evaluate([objective.outcomes(lambda _: scores, (inputs, targets))]).metrics
    assert metrics["recall@10"] == np.mean(ranks <= 10) > 0
    assert metrics["ndcg@10"] == pytest.approx(np.mean((ranks <= 10) / np.log2(ranks + 1)))


def test_a_models_window_does_not_decide_which_items_it_is_judged_on(tmp_path):
    data = {"kind": "sequences", "data_folder": write_jsonl(tmp_path / "a.jsonl", cycles(50))}
    data |= {"user_id_field": "user", "min_sequence_length": 3, "labels": "next_item"}
    store = ingest(data | {"test_ratio": 0.5}, tmp_path / "s")
    views = (objective_type("sequences")(store.with_options(sequence_length=n)) for n in (2, 30))
    short, long = (
        epoch(objective.for_evaluation, 50, split="test")[0][1].labels["items"]
        for objective in views
    )
    assert torch.equal(short, long)
    assert len(short) == store.splits["test"]


def test_sasrec_sees_neither_later_items_nor_other_rows(tmp_path):
    from raydata.models import SASRec

    data = {"kind": "sequences", "data_folder": write_jsonl(tmp_path / "a.jsonl", cycles(20))}
    data |= {"user_id_field": "user", "min_sequence_length": 3, "labels": "next_item"}
    store = ingest(data, tmp_path / "s")
    model = SASRec(store).eval()
    (whole,) = epoch(store, 20, shuffle=False)
    together = model(whole)
    torch.testing.assert_close(
        together, torch.cat([model(b) for b in epoch(store, 1, shuffle=False)])
    )
    whole[0].transformed_sequences["items"][:, 2:] = 1
    early = whole[1].label_location["items"][:, 1] < 2
    torch.testing.assert_close(model(whole)[early], together[early])
    assert not torch.allclose(model(whole), together)


@sweeps
def test_graph_nodes(tmp_path):
    rng = np.random.default_rng(0)
    nodes = pd.DataFrame({"id": [f"n{n}" for n in range(300)], "side": ["even", "odd"] * 150})
    nodes["x"] = np.arange(300) % 2 + rng.normal(0, 0.8, 300)
    pairs = [
        (f"n{n}", f"n{(n + 2 * hop) % 300}") for n in range(300) for hop in rng.integers(1, 99, 9)
    ]
    pd.DataFrame(pairs, columns=["source", "target"]).to_csv(tmp_path / "edges.csv", index=False)
    nodes.to_csv(tmp_path / "nodes.csv", index=False)
    table = {"path": tmp_path / "nodes.csv", "feature_columns": "x", "label_column": "side"}
    data = {
        "kind": "graph",
        "edges": tmp_path / "edges.csv",
        "nodes": table,
        "num_neighbors": [-1, -1],
    }
    test, saved = promoted(data, tmp_path, "GraphSAGE", {"lr": 0.02}, epochs=8, num_workers=2)
    assert test["accuracy"] > 0.9
    (tmp_path / "ids.txt").write_text("n11\nn4\nn11\n")
    raydata.predict(saved, tmp_path / "ids.txt", tmp_path / "p.csv")
    predicted = pd.read_csv(tmp_path / "p.csv")[["id", "prediction"]].values.tolist()
    assert predicted == [["n11", "odd"], ["n4", "even"], ["n11", "odd"]]
    with pytest.raises(raydata.InputError, match=r"row 2: the model's graph has no \w+ 'x'"):
        saved.predict(["n1", "x"])
    repeated = saved.predict(["n5", "n5", "n6", "n9"])["probability"].to_pylist()
    alone = [saved.predict([name])["probability"][0].as_py() for name in ("n5", "n5", "n6", "n9")]
    assert repeated == pytest.approx(alone, 1e-5)
    vectors = saved.predict(saved.data.node_ids(), embeddings=True).to_pandas()
    assert vectors["id"].tolist() == nodes["id"].tolist()
    assert np.stack(vectors["embedding"]).shape == (300, 64)
    model = served(tmp_path / "out")
    ids = pd.DataFrame({"id": ["n5", "n5", "n6"]})
    assert_same(model.predict(ids), saved.predict(ids))
    assert_same(model.predict(ids, {"embeddings": True}), saved.predict(ids, embeddings=True))
    nodes[::-1].to_csv(tmp_path / "nodes.csv", index=False)
    assert rescored(saved, data | {"test_ratio": 0.2}, tmp_path) == pytest.approx(test, 1e-4)


@sweeps
def test_graph_edges_of_two_types_without_features(tmp_path):
    rng = np.random.default_rng(0)
    users, films = rng.integers(30, size=(2, 900))
    ratings = {
        "source": [f"u{n}" for n in users],
        "target": films,
        "stars": 1 + films % 5,
        "at": range(900),
    }
    pd.DataFrame(ratings).to_csv(tmp_path / "r.csv", index=False)
    name = ["user", "rates", "film"]
    edges = {"path": tmp_path / "r.csv", "type": name, "label_column": "stars", "time_column": "at"}
    data = {"kind": "graph", "edges": [edges | {"add_reverse": True}], "seed_type": name}
    grid = {"lr": 0.02, "hidden": 16, "dropout": 0, "data.num_neighbors": [[3]]}
    test, saved = promoted(data, tmp_path, "GraphSAGE", grid, epochs=10)
    assert test["rmse"] < 0.5
    predicted = saved.predict({"source": ["u1", "u1"], "target": [0, 4]})["prediction"].to_pylist()
    assert predicted == pytest.approx([1, 5], abs=1)
    pairs = pd.DataFrame({"film": [0, 4], "user": ["u1", "u1"]})
    assert served(tmp_path / "out").predict(pairs)["prediction"].tolist() == predicted


@sweeps
def test_relations(tmp_path):
    triples = [
        (f"n{a}", "same" if (a - b) % 4 == 0 else "next", f"n{b}")
        for a in range(40)
        for b in range(40)
        if (a - b) % 4 < 2
    ]
    frame = pd.DataFrame(triples, columns=["head", "relation", "tail"])
    frame.to_csv(tmp_path / "kg.csv", index=False)
    data = {"kind": "relations", "triples": tmp_path / "kg.csv"}
    grid = {"lr": 0.03, "decoder": "bilinear", "dim": 8}
    test, saved = promoted(
        data, tmp_path, "RelationalModel", grid, epochs=8, num_workers=2, min_test_mrr=0.5
    )
    assert test["auroc"] > 0.95
    (tmp_path / "q.tsv").write_text("n5\tnext\tn4\nn5\tsame\tn4\n")
    raydata.predict(saved, tmp_path / "q.tsv", tmp_path / "p.jsonl")
    predicted = pd.read_json(tmp_path / "p.jsonl", lines=True)
    assert predicted["relation"].tolist() == ["next", "same"]
    assert predicted["probability"][0] > 0.5 > predicted["probability"][1]
    held = frame[(frame["head"] == "n5") & (frame["relation"] == "next")]["tail"]
    others = sorted({f"n{n}" for n in range(40)} - set(held))
    every = saved.predict({"head": ["n5"] * 30, "relation": ["next"] * 30, "tail": others})
    every = every.to_pandas().nlargest(3, "probability")
    (tmp_path / "q.tsv").write_text("n7\tsame\nn5\tnext\n")
    best = saved.predict(tmp_path / "q.tsv", top_k=3).to_pandas()
    assert best["head"].tolist() == ["n7"] * 3 + ["n5"] * 3
    assert best["prediction"][3:].tolist() == every["tail"].tolist()
    assert best["probability"][3:].tolist() == pytest.approx(every["probability"].tolist(), 1e-4)
    moved = {"store": str(shutil.copytree(tmp_path / "out/store", tmp_path / "moved"))}
    model = served(tmp_path / "out", model_config=moved)
    (tmp_path / "out/store").rename(tmp_path / "gone")
    answer = model.predict(best[["relation", "head"]][::3], {"top_k": 3})
    (tmp_path / "gone").rename(tmp_path / "out/store")
    pd.testing.assert_frame_equal(answer, best)
    vector = saved.predict(["n5"], embeddings=True)["embedding"][0].as_py()
    assert vector == saved.model.encode()[0][saved.data.node_ids().index("n5").as_py()].tolist()
    # A node and a relation that sort first renumber all the others.
    pd.concat([frame, pd.DataFrame([("a", "also", "a")], columns=frame.columns)]).to_csv(
        tmp_path / "kg.csv", index=False
    )
    again = rescored(saved, data | {"ratios": [0.64, 0.16, 0.2]}, tmp_path, ["mrr"])
    assert again["mrr"] == pytest.approx(test["mrr"], abs=0.01)
    assert again["auroc"] > 0.93


@sweeps
def test_items(tmp_path):
    data = items_config(tmp_path / "raw")
    with pytest.raises(raydata.ConfigError, match="needs a `loss` method"):
        sweep(data, tmp_path / "no", {"m": family("raydata.models", "MLP")})
    test, saved = promoted(
        data, tmp_path, "Autoencoder", {"lr": 0.05}, "sweep_models", epochs=30, global_batch_size=8
    )
    assert test["loss"] < 0.01
    assert saved.predict(tmp_path / "raw")["id"].to_pylist() == [f"i{n}" for n in range(45)]
    rows = pd.read_json(next((tmp_path / "raw").rglob("*.jsonl")), lines=True)
    assert_same(served(tmp_path / "out").predict(rows), saved.predict(rows))
