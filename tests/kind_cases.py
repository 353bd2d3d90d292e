"""A small store of each kind, for the tests that every kind must pass."""

import contextlib
import dataclasses
import os
import random
import tomllib
from collections.abc import Callable
from pathlib import Path

import manual
import numpy as np
import pytest
from footage import write_video
from helpers import plain, write_jsonl, write_tar
from robots import FRONT, WRIST, write_hdf5, write_lerobot
from tfrecord_files import write_records


@dataclasses.dataclass
class Kind:
    #: Writes source files into a folder and returns the config.
    config: Callable
    #: A batch as a list of comparable samples. The first member of each says which sample it is.
    samples: Callable


def video_config(folder):
    for number in range(10):
        write_video(folder / f"class{number % 2}" / f"{number:02}.mp4", 30 + number, seed=number)
    options = {"size": [32, 48], "clip_len": 4, "clips_per_video": 2}
    return {"kind": "video", "index_paths": [folder], **options}


def video_samples(batch):
    return [
        plain([(path, int(batch["clip_index"][i])), batch["video"][i], batch["label"][i]])
        for i, path in enumerate(batch["path"])
    ]


def sequences_config(folder):
    for part in range(2):
        users = range(25 * part, 25 * part + 25)
        rows = [{"user": user, "items": list(range(1, 4 + user % 7))} for user in users]
        write_records(folder / f"{part}.tfrecord.gz", rows)
    options = {"min_sequence_length": 3, "sequence_length": 6, "keep_user_id": True}
    options |= {"labels": "random_mask", "chunk_rows": 2}
    return {"kind": "sequences", "data_folder": folder, "user_id_field": "user", **options}


def sequences_samples(batch):
    inputs, targets = batch
    rows, columns = targets.label_location["items"].T
    items = inputs.transformed_sequences["items"]
    labels = targets.labels["items"]
    return [
        plain([int(user), items[i], inputs.mask[i], labels[rows == i], columns[rows == i]])
        for i, user in enumerate(inputs.user_id_list)
    ]


def items_config(folder):
    write_jsonl(folder / "items.jsonl", [{"id": f"i{n}", "v": [n, n / 2]} for n in range(45)])
    return {"kind": "items", "data_folder": folder, "item_id_field": "id", "chunk_rows": 2}


def items_samples(batch):
    return plain(list(zip(batch.item_ids, batch.transformed_features["v"], strict=True)))


def table_config(folder):
    lines = (f"{n},{'abc'[n % 3]},{n % 2}\n" for n in range(45))
    (folder / "rows.csv").write_text("n,letter,label\n" + "".join(lines))
    return {"kind": "table", "path": folder / "rows.csv", "target": "label", "chunk_rows": 2}


def table_samples(batch):
    return plain(list(zip(batch["features"], batch["target"], strict=True)))


def graph_config(folder):
    lines = (f"{n} {(n * step + 1) % 45}\n" for n in range(45) for step in (2, 4, 7, 11, 13))
    (folder / "edges.txt").write_text("".join(lines))
    return {"kind": "graph", "edges": folder / "edges.txt", "num_parts": 3, "num_neighbors": [2, 2]}


def graph_samples(batch):
    """Each seed and its first hop."""
    sources, targets = batch.edge_index
    return [
        plain([int(batch.n_id[seed]), batch.n_id[sources[targets == seed]]])
        for seed in range(batch.batch_size)
    ]


def relations_config(folder):
    lines = (f"n{n % 11},{'pqq'[n % 3]},n{n * n % 13}\n" for n in range(20))
    (folder / "kg.csv").write_text("head,relation,tail\n" + "".join(lines))
    return {"kind": "relations", "triples": folder / "kg.csv", "reverse": True}


def relations_samples(batch):
    """Negatives are drawn anew, so they are no sample in particular."""
    lane = [batch.relation_type_index, batch.back]
    return [
        [lane + edge if target else None, lane, edge]
        for edge, target in zip(batch.edges.tolist(), batch.targets.tolist(), strict=True)
    ]


KINDS = {
    "video": Kind(video_config, video_samples),
    "raw clips": Kind(lambda folder: video_config(folder) | {"cache": "raw"}, video_samples),
    "sequences": Kind(sequences_config, sequences_samples),
    "items": Kind(items_config, items_samples),
    "graph": Kind(graph_config, graph_samples),
    "relations": Kind(relations_config, relations_samples),
    "table": Kind(table_config, table_samples),
}


def segments_config(folder):
    write_video(folder / "long.mp4", 120)
    rows = [{"id": "long", "at": [n, n + 1.5], "text": f"part {n}", "y": n / 2} for n in range(4)]
    config = {"kind": "video", "index_paths": write_jsonl(folder / "index.jsonl", rows)}
    config |= {"path_template": "{id}.mp4", "start_column": "at.0", "end_column": "at.1"}
    config |= {"keep_columns": "text", "label_column": "y", "label_type": "number"}
    config |= {"size": [32, 32], "clip_len": 4, "fps": 9, "clips_per_video": 4, "clips_per_read": 4}
    return config | {"augment": {"random_resized_crop": True, "flip": 0.5}}


def tars_config(folder):
    for shard in range(2):
        video = write_video(folder / "a.mp4", seed=shard).read_bytes()
        members = {}
        for n in range(7):
            members |= {f"{n}.mp4": video, f"{n}.txt": f"{shard}.{n}", f"{n}.cls": f"{n} 7"}
        write_tar(folder / f"{shard}.tar", members)
    config = {"kind": "video", "index_paths": folder / "*.tar", "label_type": "multi"}
    config |= {"size": [32, 32], "clip_len": 4, "frame_spacing": "segments", "crop": False}
    return config | {"augment": {"flip": 0.5}, "cache": "compact"}


def captioned_samples(batch):
    texts = batch["text"] if "text" in batch else batch["txt"]
    return [
        [(text, sample[0][1]), *sample]
        for text, sample in zip(texts, video_samples(batch), strict=True)
    ]


#: Between them, the other sources of video and the other ways to take clips.
VIDEO_RECIPES = {
    "segments": Kind(segments_config, captioned_samples),
    "tars": Kind(tars_config, captioned_samples),
}


def local_graph_config(folder):
    """The parts differ in size."""
    nodes = {"features": np.arange(45, dtype=np.float32)}
    return graph_config(folder) | {
        "nodes": nodes,
        "locality": "parts",
        "assignment": np.arange(45) ** 2 % 3,
    }


def links_config(folder):
    lines = (f"u{n % 9},{n * n % 23}\n" for n in range(45))
    (folder / "likes.csv").write_text("source,target\n" + "".join(lines))
    edges = {"path": folder / "likes.csv", "type": ["user", "likes", "film"], "add_reverse": True}
    config = {"kind": "graph", "edges": edges, "num_neighbors": [2], "locality": "parts"}
    return config | {"num_negatives": 2}


def links_samples(batch):
    """Each seed, its negatives, and its source's first hop."""
    seeds = batch["likes"]
    films, users = batch["rev_likes"].edge_index
    sources, targets = seeds.edge_label_index.view(2, 3, seeds.batch_size)
    ids = batch["film"].n_id
    return [
        plain([int(seed), ids[targets[:, at]], ids[films[users == sources[0, at]]]])
        for at, seed in enumerate(seeds.input_id)
    ]


LOCAL_GRAPHS = {
    "local graph": Kind(local_graph_config, graph_samples),
    "links": Kind(links_config, links_samples),
}


def windowed_config(folder):
    write_records(folder / "2.tfrecord.gz", [{"user": 50, "items": [20, 21, 22]}])
    options = {"labels": "next_item", "sequence_length": 3, "window_stride": 2, "num_negatives": 2}
    return sequences_config(folder) | options


def windowed_samples(batch):
    rows = batch[1].label_location["items"][:, 0]
    return [
        [[user, *seen], plain(batch[1].negatives[rows == at])]
        for at, (user, *seen) in enumerate(sequences_samples(batch))
    ]


def clicks_config(folder):
    return table_config(folder) | {"id_columns": "letter"}


def clicks_samples(batch):
    return plain(list(zip(batch["features"], batch["ids"], batch["target"], strict=True)))


RECOMMENDERS = {
    "windowed": Kind(windowed_config, windowed_samples),
    "clicks": Kind(clicks_config, clicks_samples),
}


def episodes_config(folder):
    config = {
        "kind": "episodes",
        "path": write_lerobot(folder / "robot", "v3.0"),
        "episodes": [0, 2],
    }
    config |= {"offsets": {FRONT: [-1, 0], "action": [0, 1]}, "size": [32, 32], "drop_keys": WRIST}
    return config | {"normalize": "mean_std", "augment": {"random_resized_crop": True}}


def episodes_samples(batch):
    places = zip(batch["episode_index"].tolist(), batch["frame_index"].tolist(), strict=True)
    return [[place, plain([batch[FRONT][i], batch["action"][i]])] for i, place in enumerate(places)]


def mix_config(folder):
    view = {"type": "rgb", "shape": [32, 32, 3]}
    both = {
        "shape_meta": {"obs": {"agentview_image": view}, "action": {"shape": [3]}},
        "clip_len": 2,
    }
    for number in range(6):
        write_video(folder / f"{number}.mp4", seed=number)
    sources = {
        "robot": {"kind": "episodes", "path": write_hdf5(folder / "lift.hdf5"), **both},
        "web": {"kind": "video", "index_paths": folder / "*.mp4", **both},
    }
    return {"kind": "mix", "sources": sources, "weights": {"robot": 2, "web": 1}}


def mix_samples(batch):
    keys = ("episode_index", "frame_index")
    places = zip(batch["path"], *(batch[key].tolist() for key in keys), strict=True)
    frames = batch["obs"]["agentview_image"]
    mask = batch["action_mask"]
    return [
        [place, batch["source"][i], plain([frames[i], mask[i]])] for i, place in enumerate(places)
    ]


ROBOTS = {"episodes": Kind(episodes_config, episodes_samples), "mix": Kind(mix_config, mix_samples)}


def windows_config(folder):
    for number in range(3):
        (folder / f"{number}.rst").write_text("".join(f"{number}.{n:02}" for n in range(15)))
    return {"kind": "windows", "path": folder, "length": 4}


def windows_samples(batch):
    return plain(list(zip(batch["row"].tolist(), batch["tokens"], strict=True)))


#: The kind that docs/extending.md writes. It needs `documented_kind_installed`.
WINDOWS = Kind(windows_config, windows_samples)


@contextlib.contextmanager
def documented_kind_installed(folder):
    """The page's code and entry point, laid out as pip would install them."""
    blocks = manual.blocks_of(Path(__file__).parent.parent / "docs/extending.md")
    code = {block.language: block.text for block in blocks}
    (folder / "byte_windows.py").write_text(code["python"])
    ((group, entries),) = tomllib.loads(code["toml"])["project"]["entry-points"].items()
    info = folder / "byte_windows-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: byte-windows\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield info


class NoisyDataset:
    def __len__(self):
        return 45

    def __getitem__(self, index):
        return {"index": index, "noise": np.random.random(2) + random.random()}


def dataset_samples(batch):
    return plain(list(zip(batch["index"].tolist(), batch["noise"], strict=True)))
