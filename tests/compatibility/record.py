"""Records what a release writes and gives, for the tests here to hold later code to.

    PYTHONPATH=RELEASE:RELEASE/tests python tests/compatibility/record.py stores FOLDER
    PYTHONPATH=RELEASE:RELEASE/tests python tests/compatibility/record.py models FOLDER
    PYTHONPATH=RELEASE:RELEASE/tests python tests/compatibility/record.py surface FOLDER

RELEASE is a checkout, and FOLDER is named by its commit. A record is never made with later code: a
new release gets a new folder, and this script grows with what that release can store.
"""

import contextlib
import io
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import observe
import pyarrow as pa
import surface
import zarr
from footage import numbered_frames, write_video
from helpers import write_jsonl, write_tar
from PIL import Image
from pyarrow import parquet
from robots import FRONT, WRIST, state_of, write_hdf5, write_lerobot
from tfrecord_files import write_records

import raydata

#: Every file's time, in whole seconds so that an archive keeps it.
MODIFIED = 1_700_000_000

_VIEW = (
    "shape_meta: {obs: {agentview_image: {type: rgb, shape: [16, 16, 3]}}, action: {shape: [3]}},"
    " clip_len: 2"
)

STORES = {
    "video": "kind: video, index_paths: clips, size: [24, 32], clip_len: 4, clips_per_video: 2,"
    " val_ratio: 0.3",
    "video-index": "kind: video, index_paths: clips.csv, val_index_paths: val.txt, clip_len: 3,"
    " shape_meta: {obs: {a: {type: rgb, shape: [16, 16, 3]}, b: {type: rgb, shape: [16, 16, 3]},"
    " state: {type: low_dim, shape: [2]}}, action: {shape: [3]}}, obs_padding: random",
    "video-raw": "kind: video, index_paths: clips, size: [16, 16], clip_len: 4, cache: raw",
    "video-compact": "kind: video, index_paths: clips, size: [32, 48], clip_len: 4, cache: compact",
    "video-segments": "kind: video, index_paths: segments.jsonl, path_template: '{id}.mp4',"
    " start_column: at.0, end_column: at.1, keep_columns: text, label_column: y, size: [16, 16],"
    " label_type: number, clip_len: 4, fps: 9, clips_per_read: 2, split_column: part,"
    " augment: {random_resized_crop: true, flip: 0.5}, crops_per_clip: 3",
    "video-segments-raw": "kind: video, index_paths: segments.jsonl, path_template: '{id}.mp4',"
    " start_column: at.0, end_column: at.1, drop_columns: [text, y, part], size: [8, 8],"
    " clip_len: 8, frame_spacing: stride, on_short: pad, cache: raw",
    "video-tars": "kind: video, index_paths: tars, label_type: multi, size: [16, 16], clip_len: 4,"
    " frame_spacing: segments",
    "video-tars-compact": "kind: video, index_paths: tars, label_type: multi, size: [16, 16],"
    " clip_len: 4, crop: false, augment: {flip: 0.5}, cache: compact, cache_size: [32, 32]",
    "video-frames": "kind: video, index_paths: frames, size: [8, 8], clip_len: 2, source_fps: 5",
    "episodes": f"kind: episodes, path: lerobot-3, offsets: {{{FRONT}: [-1, 0], action: [0, 1]}},"
    " size: [16, 16], normalize: mean_std, augment: {random_resized_crop: true}, episodes: [0, 2]",
    "episodes-compact": f"kind: episodes, path: lerobot-2, drop_keys: {WRIST}, size: [32, 32],"
    " delta_timestamps: {action: [0, 0.1]}, normalize: quantile, cache: compact, val_ratio: 0.3",
    "episodes-hdf5": f"kind: episodes, path: lift.hdf5, normalize: min_max, {_VIEW}",
    "episodes-zarr": "kind: episodes, path: push.zarr, size: [8, 8], cache: raw, test_ratio: 0.3",
    "episodes-rlds": "kind: episodes, path: rlds, offsets: {action: [0, 1]}",
    "sequences": "kind: sequences, data_folder: histories, user_id_field: user, chunk_rows: 2,"
    " min_sequence_length: 3, sequence_length: 6, keep_user_id: true, labels: random_mask,"
    " val_ratio: 0.2",
    "sequences-text": "kind: sequences, data_folder: histories.txt, user_id_field: user,"
    " min_sequence_length: 3, sequence_length: 5, labels: next_item, subsequences_per_row: 2",
    "sequences-function": "kind: sequences, data_folder: histories, user_id_field: user,"
    " min_sequence_length: 3, sequence_length: 6, labels: next_item, iterate_per_row: true,"
    " preprocessing_functions: ['mine.py:newest_first']",
    "events": "kind: sequences, data_folder: events.csv, user_id_field: user, keep_user_id: true,"
    " events: {item_field: item, time_field: time}, min_sequence_length: 3, sequence_length: 5,"
    " labels: next_item, split: leave_one_out",
    "events-time": "kind: sequences, data_folder: events.csv, user_id_field: user, split: time,"
    " events: {item_field: item, time_field: time}, min_sequence_length: 2, sequence_length: 5,"
    " labels: next_item, val_ratio: 0.2, test_ratio: 0.2",
    "items": "kind: items, data_folder: items.jsonl, item_id_field: id, val_ratio: 0.2",
    "items-semantic": "kind: items, data_folder: items.jsonl, item_id_field: id, keep_ids: true,"
    " semantic_ids: {vectors: v, levels: 2, codes: 3}",
    "events-semantic": "kind: sequences, data_folder: events.csv, user_id_field: user,"
    " events: {item_field: item, time_field: time}, min_sequence_length: 3, sequence_length: 9,"
    " labels: next_item, split: leave_one_out, semantic_id_map: digits.csv, window_stride: 2",
    "events-ratings": "kind: sequences, data_folder: ratings.csv, user_id_field: user,"
    " events: {item_field: item, time_field: time}, min_sequence_length: 3, sequence_length: 4,"
    " labels: next_item, split: leave_one_out, keep_ids: true, num_negatives: 2,"
    " filter: rating > 1",
    "table-clicks": "kind: table, path: ratings.csv, target: rating, task: regression,"
    " id_columns: {user: vocabulary, item: 8}, split: time, time_column: time, test_size: 0.2,"
    " val_size: 0.2",
    "table": "kind: table, path: rows.csv, target: label, drop_columns: [key], chunk_rows: 2,"
    " normalize: standard, test_size: 0.2",
    "table-parquet": "kind: table, path: rows.parquet, target: y, encoding: ordinal, val_size: 0.2",
    "graph": "kind: graph, edges: edges.txt, num_parts: 3, num_neighbors: [2, 2], val_ratio: 0.2,"
    " nodes: {path: nodes.csv, feature_columns: [a, b], label_column: label}",
    "graph-edges": "kind: graph, edges: edges.txt, method: metis, num_neighbors: [2],"
    " seed_type: edges, test_ratio: 0.5, disjoint: true",
    "graph-typed": "kind: graph, num_neighbors: [2, 2], seed_type: user, method: streaming,"
    " edges: [{path: events.csv, type: [user, saw, item], source_column: user,"
    " target_column: item, time_column: time, add_reverse: true}], temporal_strategy: ignore",
    "graph-links": "kind: graph, num_neighbors: [2], num_negatives: 2, locality: parts,"
    " edges: [{path: events.csv, type: [user, saw, item], source_column: user,"
    " target_column: item, drop_columns: [time], add_reverse: true}], keep_ids: true,"
    " method: streaming, val_ratio: 0.2, test_ratio: 0.2",
    "relations-kept": "kind: relations, triples: triples.tsv, keep_ids: true",
    "relations": "kind: relations, triples: triples.tsv, ratios: [0.6, 0.2, 0.2], reverse: true",
    "relations-families": "kind: relations, num_negatives: 2, negative_sampling: degree,"
    " families: [{path: edges.txt, row_type: page, column_type: page, symmetric: true},"
    " {path: events.csv, row_type: user, column_type: item, source_column: user,"
    " target_column: item}]",
    "mix": f"kind: mix, sources: {{robot: {{kind: episodes, path: lift.hdf5, {_VIEW}}},"
    f" web: {{kind: video, index_paths: clips, {_VIEW}}}}}, weights: {{robot: 2, web: 1}},"
    " schedule: {9: {robot: 1, web: 3}}, ramp: true, drop_keys: [label]",
    "mix-classes": "kind: mix, sources: {rows: table.yaml}, by_class: true, epoch_samples: 20",
}

USER_CODE = """\
import os

from torch import nn


def newest_first(row):
    return row | {"items": row["items"][::-1]}


def jitter(sample, rng):
    return sample | {"features": sample["features"] + rng.random(1, dtype="float32")}


def scale(sample, rng, factor):
    return sample | {"features": sample["features"] * factor}


def invert(sample, rng):
    return sample | {"video": 255 - sample["video"]}


class Autoencoder(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.down = nn.Linear(2, 1)
        self.up = nn.Linear(1, 2)

    def forward(self, batch):
        return self.down(batch.transformed_features["v"] / 30)

    def loss(self, batch):
        return (self.up(self(batch)) - batch.transformed_features["v"] / 30).square().sum(1)


class Net(nn.Module):
    def __init__(self, data, activation):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(len(data.feature_names), 4),
            getattr(nn, activation)(),
            nn.Linear(4, len(data.classes)),
        )
        self.steps = 0

    def forward(self, batch):
        self.steps += self.training
        # With `__file__`, the trial's name would depend on where this file is.
        folder = os.path.dirname(self.forward.__code__.co_filename)
        if os.path.exists(folder + "/interrupt") and self.steps > 6:
            raise RuntimeError("interrupted")
        if self.training and os.path.exists(folder + "/steps"):
            with open(folder + "/steps", "a") as file:
                file.write(".")
        return self.layers(batch["features"])
"""


class Sweep(NamedTuple):
    data: str
    #: `package:class`.
    model: str
    grid: str
    #: What its model predicts for.
    inputs: str
    options: tuple[str, ...] = ()


SWEEPS = {
    "own": Sweep(
        "table",
        "mine.py:Net",
        "activation: Tanh, lr: 0.05",
        "rows.csv",
        options=(
            "transform: mine.py:jitter",
            "eval_transform: {function: mine.py:scale, factor: 2}",
            "lr_schedule: cosine",
            "class_weights: balanced",
            "checkpoint_every_steps: 3",
        ),
    ),
    "tree": Sweep(
        "table",
        "sklearn.tree:DecisionTreeClassifier",
        "criterion: entropy, max_depth: 2",
        "rows.csv",
    ),
    "clicks": Sweep("table-clicks", "raydata.models:MLP", "hidden: 4, id_dim: 2", "ratings.csv"),
    "rated": Sweep("events-ratings", "raydata.models:SASRec", "dim: 4", "ratings.csv"),
    "semantic": Sweep("events-semantic", "raydata.models:SemanticSASRec", "dim: 4", "events.csv"),
    "items": Sweep("items", "mine.py:Autoencoder", "lr: 0.05", "items.jsonl"),
    "links": Sweep("relations", "raydata.models:RelationalModel", "dim: 4", "triples.tsv"),
    "nodes": Sweep("graph", "raydata.models:GraphSAGE", "hidden: 4", "node-ids.txt"),
    "pairs": Sweep("graph-links", "raydata.models:GraphSAGE", "hidden: 4", "pairs.csv"),
    "clips": Sweep(
        "video",
        "raydata.models:ClipClassifier",
        "width: 2, blocks: 1",
        "clips",
        options=("eval_transform: mine.py:invert", "test_size: 0.4"),
    ),
    "policy": Sweep(
        "episodes-zarr",
        "raydata.models:BehaviourCloning",
        "width: 4, inputs: [[state]]",
        "push.zarr",
    ),
    "mixed": Sweep("mix-classes", "raydata.models:MLP", "hidden: 4", "rows.csv"),
}


def picture(frame, encoding):
    file = io.BytesIO()
    Image.fromarray(frame[::4, ::4]).save(file, encoding)
    return file.getvalue()


def write_other_footage(folder, clips):
    """Segments of a long video, tars, and folders of frames."""
    write_video(folder / "long.mp4", 80, "-c:v libx264 -pix_fmt yuv420p -g 12 -bf 2 -crf 36")
    segments = [
        {"id": "long", "at": [n / 3, n / 3 + 0.6], "text": f"part {n}", "y": n / 2, "part": split}
        for n, split in enumerate(["train"] * 6 + ["val"] * 2)
    ]
    write_jsonl(folder / "segments.jsonl", segments)

    (folder / "tars").mkdir()
    for shard in range(2):
        members = {}
        for n, clip in enumerate(clips[shard::2]):
            members[f"{n}.mp4"] = (folder / clip).read_bytes()
            members[f"{n}.txt"] = f"clip {shard}.{n}"
            members[f"{n}.cls"] = f"{n} 5"
        write_tar(folder / f"tars/{shard}.tar", members)

    for video in range(6):
        frames = folder / f"frames/{('cat', 'dog')[video % 2]}/{video}"
        frames.mkdir(parents=True)
        for n, frame in enumerate(numbered_frames(30)[5 * video : 5 * video + 5]):
            (frames / f"{n}.png").write_bytes(picture(frame, "PNG"))


def write_episodes(folder):
    write_lerobot(folder / "lerobot-2", "v2.1")
    write_lerobot(folder / "lerobot-3", "v3.0")
    write_hdf5(folder / "lift.hdf5")

    group = zarr.open_group(folder / "push.zarr", mode="w", zarr_format=2)
    states = state_of(0, np.arange(36)).astype(np.float32)
    group["meta/episode_ends"] = np.arange(3, 37, 3)
    group["data/img"] = numbered_frames(36)[:, ::8, ::8]
    group["data/state"] = states
    group["data/action"] = -states[:, :2]

    steps = {
        "action": {"tensor": {"dtype": "float32", "shape": {"dimensions": [3]}}},
        "image": {"image": {"dtype": "uint8", "shape": {"dimensions": [16, 24, 3]}}},
        "language_instruction": {"text": {}},
    }
    sequence = {"sequence": {"feature": {"featuresDict": {"features": steps}}}}
    episodes = [
        {
            "steps/action": state_of(episode, np.arange(4)).ravel().tolist(),
            "steps/image": [picture(frame, "JPEG") for frame in numbered_frames(4, episode)],
            "steps/language_instruction": [f"task {episode}"] * 4,
        }
        for episode in range(3)
    ]
    write_records(folder / "rlds/arm-train.tfrecord-00000-of-00001", episodes)
    features = {"featuresDict": {"features": {"steps": sequence}}}
    (folder / "rlds/features.json").write_text(json.dumps(features))
    info = {"name": "arm", "splits": [{"name": "train", "shardLengths": [3]}]}
    (folder / "rlds/dataset_info.json").write_text(json.dumps(info))


def write_sources(folder):
    def write(name, lines):
        (folder / name).write_text("".join(f"{line}\n" for line in lines))

    rng = np.random.default_rng(0)
    clips = [f"clips/{('cat', 'dog')[n % 2]}/{n}.mp4" for n in range(8)]
    for number, clip in enumerate(clips):
        options = "-c:v libx264 -pix_fmt yuv420p -g 6 -bf 2 -crf 32"
        write_video(folder / clip, 12 + number, options, seed=number)
    write("clips.csv", ["path,label", *(f"{clip},{n % 3}" for n, clip in enumerate(clips[:6]))])
    write("val.txt", (f"{clip} 1" for clip in clips[6:]))
    write_other_footage(folder, clips)
    write_episodes(folder)

    histories = [rng.integers(1, 20, 3 + user % 7).tolist() for user in range(50)]
    rows = [{"user": user, "items": items} for user, items in enumerate(histories)]
    write_records(folder / "histories/0.tfrecord.gz", rows[:25])
    write_records(folder / "histories/1.tfrecord.gz", rows[25:])
    write("histories.txt", (" ".join(map(str, [row["user"], *row["items"]])) for row in rows[:20]))
    events = (f"u{n % 12},i{n * n % 17},2024-01-{1 + n * 5 % 28:02}" for n in range(72))
    write("events.csv", ["user,item,time", *events])
    write("pairs.csv", ["user,item", *(f"u{n},i{n * n % 17}" for n in range(8))])
    write("digits.csv", ["id,first,second", *(f"i{n},{n % 4},{n // 4}" for n in range(17))])
    ratings = (f"u{n % 11},{100 + n * 7 % 23},{1 + n % 5},{1000 + n}" for n in range(88))
    write("ratings.csv", ["user,item,rating,time", *ratings])
    write("items.jsonl", (json.dumps({"id": f"i{n}", "v": [n, n / 2]}) for n in range(30)))

    a, b = rng.normal(50, 10, (2, 60)).round(2)
    colours = rng.choice(["red", "green", "blue"], 60)
    labels = np.where(a > 50, "yes", "no")
    lines = (f"{n},{a[n]},{b[n] if n % 9 else ''},{colours[n]},{labels[n]}" for n in range(60))
    write("rows.csv", ["key,a,b,colour,label", *lines])
    columns = {"a": a, "vector": np.stack([a, b], 1).tolist(), "colour": colours, "y": a - b}
    parquet.write_table(pa.table(columns), folder / "rows.parquet", row_group_size=25)

    write("edges.txt", (f"{n} {(n * step + 1) % 30}" for n in range(30) for step in (2, 7, 11)))
    write("nodes.csv", ["id,a,b,label", *(f"{n},{a[n]},{b[n]},{'xyz'[n % 3]}" for n in range(30))])
    write("node-ids.txt", range(0, 30, 3))
    write("triples.tsv", (f"n{n}\tplus{k}\tn{(n + k) % 15}" for n in range(15) for k in (1, 4)))

    (folder / "mine.py").write_text(USER_CODE)
    for name, config in STORES.items():
        write(f"{name}.yaml", [f"{{{config}}}"])
    for name, sweep in SWEEPS.items():
        package, model = sweep.model.split(":")
        family = f"model_package: {package}, model_class: {model}, search_grid: {{{sweep.grid}}}"
        lines = [f"name: {name}", f"data: {sweep.data}.yaml", *sweep.options]
        lines += [f"model_search_space: {{only: {{{family}}}}}", "search: grid"]
        lines += ["epochs: 3", "global_batch_size: 8", "use_gpu: false", "num_actors: 0"]
        write(f"sweep-{name}.yaml", lines)
    for path in folder.rglob("*"):
        os.utime(path, (MODIFIED, MODIFIED))


def states_and_batches(data):
    recorded = {}
    for title, options in observe.loaders_of(data).items():
        with raydata.Loader(data, num_actors=0, **options) as loader:
            list(observe.take(loader, len(loader) + 2))
            state = loader.state_dict()
            recorded[title] = {"state": state, "batches": observe.following_batches(loader)}
    return recorded


def record_stores(out):
    write_sources(Path("sources"))
    stores = {}
    for name in STORES:
        config = f"{observe.HERE}/sources/{name}.yaml"
        stores[name] = raydata.ingest(config, f"{observe.HERE}/stores/{name}", num_actors=0)
    expected = {
        "codecs": observe.CODECS,
        "stores": {name: states_and_batches(data) for name, data in stores.items()},
        "in memory": {
            name: states_and_batches(make(Path(observe.HERE)))
            for name, make in observe.IN_MEMORY.items()
        },
        "heads": {name: observe.first_rows(data) for name, data in stores.items()},
    }
    Path("expected.json").write_text(json.dumps(expected))
    archive(out / "stores.tar.xz")


def record_models(out):
    write_sources(Path("sources"))
    predictions = {}
    registry = [f"registry_uri=sqlite:///{Path.cwd()}/registry/mlflow.db"]
    for name, sweep in SWEEPS.items():
        raydata.sweep(f"sources/sweep-{name}.yaml", f"runs/{name}", overrides=registry)
        saved = raydata.load_model(f"{name}@staging", "registry")
        table = saved.predict(f"{observe.HERE}/sources/{sweep.inputs}", top_k=2)
        predictions[name] = {"inputs": sweep.inputs, "columns": table.to_pydict()}
        shutil.rmtree(f"runs/{name}/trials")  # they are large, and the version has the weights
    Path("sources/interrupt").touch()
    with contextlib.suppress(raydata.RunError):
        raydata.sweep("sources/sweep-own.yaml", "runs/unfinished", overrides=registry)
    Path("sources/interrupt").unlink()
    forget_traceback(Path("runs/unfinished"))
    forget_origin(Path("registry"))
    expected = {"python": sys.version_info[:2], "codecs": observe.CODECS, "models": predictions}
    Path("expected.json").write_text(json.dumps(expected))
    archive(out / "models.tar.xz")


def record_surface(out):
    """It takes its stores from the record in `out`."""
    with tarfile.open(out / "stores.tar.xz") as file:
        file.extractall(filter="data")
    stores = [raydata.open(folder) for folder in sorted(Path("stores").iterdir())]
    facts = surface.documented(stores, checkout=Path(raydata.__file__).parents[1])
    (out / "surface.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))


def forget_origin(registry):
    """A version's requirements name the folder that raydata was installed from."""
    for path in (*registry.rglob("requirements.txt"), *registry.rglob("conda.yaml")):
        path.write_text(re.sub(r" @ file:\S+", "", path.read_text()))


def forget_traceback(out):
    """It names the folders of the machine that made the record."""
    (out / "report.json").unlink()
    (path,) = out.glob("trials/*/progress.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"error": record["error"].splitlines()[-1]}))


def archive(path):
    def anonymous(member):
        if "__pycache__" in member.name or member.name.endswith("report.html"):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=MODIFIED, deep=False)

    with tarfile.open(path, "w:xz") as file:
        file.add(".", filter=anonymous)


if __name__ == "__main__":
    part = sys.argv[1]
    out = Path(sys.argv[2]).resolve()
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="raydata-") as scratch, contextlib.chdir(scratch):
        {"stores": record_stores, "models": record_models, "surface": record_surface}[part](out)
