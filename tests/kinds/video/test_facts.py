"""What an ingest learns of each video, and the tensors of its index."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from footage import H264, HEIGHT, WIDTH, ffmpeg, write_video
from helpers import epoch, ingest
from pyarrow import parquet

import raydata
from raydata.kinds.video.catalog import VideoCatalog

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

VIDEO = {"kind": "video", "size": [16, 16], "clip_len": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("facts")
    first = write_video(root / "a.mp4", 20)
    ffmpeg("-i", first, "-c", "copy", root / "b.mov")
    ffmpeg("-display_rotation", "90", "-i", first, "-c", "copy", root / "c.mp4")
    write_video(root / "d.mp4", 10, f"{H264} -vf setsar=2")
    write_video(root / "e.mp4", 5, "-c:v libaom-av1 -cpu-used 8")
    return root


def test_facts_are_those_of_the_picture_as_it_is_shown(folder, tmp_path):
    facts = ingest(VIDEO | {"index_paths": folder}, tmp_path).samples().to_pydict()
    assert facts["height"] == [HEIGHT, HEIGHT, WIDTH, HEIGHT, HEIGHT]
    assert facts["width"] == [WIDTH, WIDTH, HEIGHT, 2 * WIDTH, WIDTH]
    assert facts["duration"] == [0.8, 0.8, 0.8, 0.4, 0.2]
    assert (facts["rate"], facts["codec"]) == ([25] * 5, [*["h264"] * 4, "av1"])
    hashes = facts["content_hash"]
    assert list(map(hashes.index, hashes)) == [0, 0, 2, 3, 4]


def test_a_catalog_without_facts_gives_the_same_from_its_indexes(folder, tmp_path):
    (tmp_path / "index.csv").write_text("path,start,end\na.mp4,0,0.4\na.mp4,0.4,0.6\nc.mp4,0,0.8\n")
    columns = {"start_column": "start", "end_column": "end", "video_root": folder}
    data = ingest(VIDEO | columns | {"index_paths": tmp_path / "index.csv"}, tmp_path / "store")
    catalog = VideoCatalog(data, "train")
    released = catalog.table.select(range(catalog.table.column_names.index("still")))
    older = data.with_split("train", 3, catalogs={"train": data.shards.put_table(released)})
    assert VideoCatalog(older, "train").facts.to_pydict() == catalog.facts.to_pydict()
    assert catalog.facts["duration"].to_pylist() == pytest.approx([0.4, 0.2, 0.8])
    assert len(catalog.facts["content_hash"].unique()) == 3


def test_a_filter_may_name_facts_beside_the_columns_of_an_index(folder, tmp_path):
    data = ingest(VIDEO | {"index_paths": folder, "filter": "duration < 0.5"}, tmp_path / "a")
    assert data.samples()["frames"].to_pylist() == [10, 5]
    (tmp_path / "index.csv").write_text("path,label,score\na.mp4,0,1\nc.mp4,0,1\nd.mp4,0,0\n")
    config = VIDEO | {"index_paths": tmp_path / "index.csv", "video_root": folder}
    data = ingest(config | {"filter": "score > 0 and width > 64"}, tmp_path / "b")
    assert data.samples()["path"].to_pylist() == [f"{folder}/a.mp4"]
    with pytest.raises(raydata.ConfigError, match="`filter` needs columns for `score > 0`"):
        ingest(VIDEO | {"index_paths": folder, "filter": "score > 0"}, tmp_path / "c")


def test_tensor_columns_keep_their_shape_and_type(folder, tmp_path):
    latents = np.random.default_rng(0).normal(size=(4, 4, 2, 8, 8)).astype(np.float16)
    masks = np.arange(4 * 12, dtype=np.uint8).reshape(4, 2, 3, 2)
    boxes = [[[0.5, 1]], [], [[0, 1], [2, 3]], []]

    def ingested():
        columns = {
            "path": ["a.mp4", "gone.mp4", "d.mp4", "e.mp4"],
            "latent": pa.FixedShapeTensorArray.from_numpy_ndarray(latents),
            "mask": pa.array(masks.tolist(), pa.list_(pa.list_(pa.list_(pa.uint8())))),
            "boxes": boxes,
        }
        parquet.write_table(pa.table(columns), tmp_path / "index.parquet")
        config = VIDEO | {"index_paths": tmp_path / "index.parquet", "video_root": folder}
        config |= {"keep_columns": list(columns)[1:], "max_bad_fraction": 0.5}
        return ingest(config, tmp_path / "store", prune=True)

    data = ingested()
    (batch,) = epoch(data, 3, shuffle=False)
    assert (batch["latent"].dtype, batch["mask"].dtype) == (torch.float16, torch.uint8)
    assert np.array_equal(batch["latent"], latents[[0, 2, 3]])
    assert np.array_equal(batch["mask"], masks[[0, 2, 3]])
    assert batch["boxes"] == [boxes[0], boxes[2], boxes[3]]
    assert data.samples()["latent"].to_pylist() == ["float16 [4, 2, 8, 8]"] * 3
    latents[2, 1, 1, 4, 4] += 1
    changed = ingested()
    assert changed.manifest["content_id"] != data.manifest["content_id"]
    (batch,) = epoch(changed.with_options(keys=["latent"]), 3, shuffle=False)
    assert np.array_equal(batch["latent"], latents[[0, 2, 3]])
    assert raydata.verify(tmp_path / "store") == []
