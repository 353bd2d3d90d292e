"""Records what a release writes and gives, for the tests here to hold later code to.

    PYTHONPATH=RELEASE:RELEASE/tests python tests/compatibility/record.py stores FOLDER
    PYTHONPATH=RELEASE:RELEASE/tests python tests/compatibility/record.py models FOLDER

RELEASE is a checkout: for `0.1.0`, of commit 229d825. A record is never made with later code: a new
release gets a new folder.
"""

import contextlib
import json
import os
import platform
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import av
import numpy as np
import observe
import pyarrow as pa
from footage import write_video
from pyarrow import parquet
from records import write_records

import raydata

#: Every file's time, in whole seconds so that an archive keeps it.
MODIFIED = 1_700_000_000

STORES = {
    "video": "kind: video, index_paths: clips, size: [24, 32], clip_len: 4, clips_per_video: 2,"
    " val_ratio: 0.3",
    "video-index": "kind: video, index_paths: clips.csv, val_index_paths: val.txt, clip_len: 3,"
    " shape_meta: {obs: {a: {type: rgb, shape: [16, 16, 3]}, b: {type: rgb, shape: [16, 16, 3]},"
    " state: {type: low_dim, shape: [2]}}, action: {shape: [3]}}, obs_padding: random",
    "video-raw": "kind: video, index_paths: clips, size: [16, 16], clip_len: 4, cache: raw",
    "video-compact": "kind: video, index_paths: clips, size: [32, 48], clip_len: 4, cache: compact",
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
    "relations": "kind: relations, triples: triples.tsv, ratios: [0.6, 0.2, 0.2], reverse: true",
    "relations-families": "kind: relations, num_negatives: 2, negative_sampling: degree,"
    " families: [{path: edges.txt, row_type: page, column_type: page, symmetric: true},"
    " {path: events.csv, row_type: user, column_type: item, source_column: user,"
    " target_column: item}]",
}

USER_CODE = """\
import os

from torch import nn


def newest_first(row):
    return row | {"items": row["items"][::-1]}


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
        return self.layers(batch["features"])
"""

_NET = "{model_package: mine.py, model_class: Net, search_grid: {activation: Tanh, lr: 0.05}}"

#: For each sweep: its data, its model, and the file that it predicts for.
SWEEPS = {
    "own": ("table", _NET, "rows.csv"),
    "tree": (
        "table",
        "{model_package: sklearn.tree, model_class: DecisionTreeClassifier,"
        " search_grid: {criterion: entropy, max_depth: 2}}",
        "rows.csv",
    ),
    "next": (
        "sequences-function",
        "{model_package: raydata.models, model_class: SASRec, search_grid: {dim: 4}}",
        "histories",
    ),
    "links": (
        "relations",
        "{model_package: raydata.models, model_class: RelationalModel, search_grid: {dim: 4}}",
        "triples.tsv",
    ),
}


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

    histories = [rng.integers(1, 20, 3 + user % 7).tolist() for user in range(50)]
    rows = [{"user": user, "items": items} for user, items in enumerate(histories)]
    write_records(folder / "histories/0.tfrecord.gz", rows[:25])
    write_records(folder / "histories/1.tfrecord.gz", rows[25:])
    write("histories.txt", (" ".join(map(str, [row["user"], *row["items"]])) for row in rows[:20]))
    events = (f"u{n % 12},i{n * n % 17},2024-01-{1 + n * 5 % 28:02}" for n in range(72))
    write("events.csv", ["user,item,time", *events])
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
    write("triples.tsv", (f"n{n}\tplus{k}\tn{(n + k) % 15}" for n in range(15) for k in (1, 4)))

    (folder / "mine.py").write_text(USER_CODE)
    for name, config in STORES.items():
        write(f"{name}.yaml", [f"{{{config}}}"])
    for name, (data, model, _) in SWEEPS.items():
        space = f"model_search_space: {{only: {model}}}"
        options = ["epochs: 3", "global_batch_size: 8", "search: grid", "use_gpu: false"]
        write(f"sweep-{name}.yaml", [f"name: {name}", f"data: {data}.yaml", space, *options])
    for path in folder.rglob("*"):
        os.utime(path, (MODIFIED, MODIFIED))


def record_stores(out):
    write_sources(Path("sources"))
    stores, expected = [], {}
    for name in STORES:
        config, uri = f"{observe.HERE}/sources/{name}.yaml", f"{observe.HERE}/stores/{name}"
        data = raydata.ingest(config, uri, num_actors=0)
        Path(uri, "report.html").unlink()
        stores.append(data)
        expected[name] = {}
        for title, options in observe.loaders_of(data).items():
            with raydata.Loader(data, num_actors=0, **options) as loader:
                list(observe.take(loader, len(loader) + 2))
                state = loader.state_dict()
                batches = observe.following_batches(loader)
            expected[name][title] = {"state": state, "batches": batches}
    codecs = [av.__version__, platform.machine()]
    Path("expected.json").write_text(json.dumps({"codecs": codecs, "stores": expected}))
    facts = sorted(observe.surface(observe.instances(stores)))
    Path("surface.json").write_text(json.dumps(facts))
    archive(out / "stores.tar.xz")


def record_models(out):
    write_sources(Path("sources"))
    predictions = {}
    registry = [f"registry_uri=sqlite:///{Path.cwd()}/registry/mlflow.db"]
    for name, (_, _, inputs) in SWEEPS.items():
        raydata.sweep(f"sources/sweep-{name}.yaml", f"runs/{name}", overrides=registry)
        saved = raydata.load_model(f"{name}@staging", "registry")
        predictions[name] = {
            "inputs": inputs,
            "columns": saved.predict(f"sources/{inputs}", top_k=2).to_pydict(),
        }
    Path("sources/interrupt").touch()
    with contextlib.suppress(raydata.RunError):
        raydata.sweep("sources/sweep-own.yaml", "runs/unfinished", overrides=registry)
    Path("sources/interrupt").unlink()
    forget_traceback(Path("runs/unfinished"))
    expected = {"python": sys.version_info[:2], "models": predictions}
    Path("expected.json").write_text(json.dumps(expected))
    shutil.rmtree("sources/clips")
    for report in Path("runs").rglob("report.html"):
        report.unlink()
    archive(out / "models.tar.xz")


def forget_traceback(out):
    """It names the folders of the machine that made the record."""
    (out / "report.json").unlink()
    (path,) = out.glob("trials/*/progress.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"error": record["error"].splitlines()[-1]}))


def archive(path):
    def anonymous(member):
        if "__pycache__" in member.name:
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=MODIFIED, deep=False)

    with tarfile.open(path, "w:xz") as file:
        file.add(".", filter=anonymous)


if __name__ == "__main__":
    part, out = sys.argv[1], Path(sys.argv[2]).resolve()
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="raydata-") as scratch, contextlib.chdir(scratch):
        {"stores": record_stores, "models": record_models}[part](out)
