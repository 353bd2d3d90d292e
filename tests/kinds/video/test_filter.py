import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from footage import write_video

import raydata
from raydata.core.store.ingestion import Scan
from raydata.kinds.video.inputs import gather

ROWS = [
    {"path": "a.mp4", "label": "cat", "score": 0.9, "day": "2024-01-05"},
    {"path": "b.mp4", "label": "dog", "score": 10.0, "day": "2024-02-05"},
    {"path": "c.mp4", "label": "cat", "score": None, "day": "2024-03-05"},
    {"path": "d.mp4", "label": "emu", "score": 0.2, "day": "2024-04-05"},
]


def write_index(folder, suffix):
    index = folder / f"index.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), index)
    elif suffix == "jsonl":
        index.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    else:
        lines = [ROWS[0], *(row.values() for row in ROWS)]
        index.write_text("\n".join(",".join(str(cell or "NA") for cell in line) for line in lines))
    return index


def read(index, **options):
    scan = Scan()
    config = raydata.VideoConfig(index_paths=index, size=(8, 8), **options)
    return gather(config, scan).entries, scan


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("condition", "names"),
    [
        ("score > 0.5", "ab"),
        ("not score > 2", "ad"),
        ("score is None", "c"),
        ("label in ['dog', 'emu']", "bd"),
        (["day < '2024-03-31'", "label != 'dog'"], "ac"),
    ],
)
def test_an_index_is_filtered_as_a_table_is(tmp_path, suffix, condition, names):
    entries, _ = read(write_index(tmp_path, suffix), filter=condition)
    assert [entry.name for entry in entries] == [f"{name}.mp4" for name in names]


def test_a_compared_column_is_used_and_rows_keep_their_places(tmp_path):
    index = write_index(tmp_path, "csv")
    (entry,), scan = read(index, filter="score < 0.5", drop_columns="day")
    assert entry.place == f"{index}, row 4"
    assert not scan.warnings


def test_a_filter_changes_no_columns_role(tmp_path):
    index = tmp_path / "list.txt"
    index.write_text("a.mp4 ice dancing\nb.mp4 diving\n")
    entries, _ = read(index, filter="column_1 != 'diving'")
    assert [entry.label for entry in entries] == ["ice dancing"]
    index.write_text("path,subset\na.mp4,train\nb.mp4,test\n")
    (entry,), scan = read(index, filter="subset == 'train'")
    assert entry.label is None
    assert not scan.warnings


def test_each_segment_of_a_row_is_filtered_on_its_own(tmp_path):
    index = tmp_path / "index.jsonl"
    index.write_text(json.dumps({"path": "a.mp4", "start": [0, 5], "label": ["sit", "run"]}))
    entries, _ = read(index, start_column="start", filter="label == 'run'")
    assert [entry.segment.start for entry in entries] == [5]


def test_samples_of_a_tar_are_filtered_by_their_fields(tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        for key, score in (("a", 1), ("b", 2.5)):
            for suffix, content in (("mp4", b"video"), ("json", b'{"score": %a}' % score)):
                member = tarfile.TarInfo(f"{key}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    (entry,), scan = read(tmp_path / "shard.tar", filter="json.score > 2")
    assert (entry.name, entry.label) == ("shard.tar/b.mp4", None)
    assert not scan.warnings


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("scor > 1", "has no column 'scor' for `filter`"),
        ("score > 99", "none of the 4 rows passes `filter`"),
        ("label > 1", "'cat' is no number"),
        ("score +", "is no condition"),
    ],
)
def test_a_filter_that_cannot_hold_is_refused(tmp_path, condition, message):
    with pytest.raises(raydata.RaydataError, match=message):
        read(write_index(tmp_path, "csv"), filter=condition)


def test_a_filtered_index_gives_the_store_of_its_remaining_rows(tmp_path):
    for row in ROWS:
        write_video(tmp_path / row["path"])
    (tmp_path / "rest.csv").write_text("path,label\na.mp4,cat\nb.mp4,dog\n")

    def ingest(index, name, **options):
        config = raydata.VideoConfig(index_paths=index, size=(8, 8), clip_len=2, **options)
        return raydata.ingest(config, tmp_path / name, num_actors=0)

    filtered = ingest(write_index(tmp_path, "csv"), "filtered", filter="score > 0.5")
    rest = ingest(tmp_path / "rest.csv", "rest")
    assert filtered.manifest["content_id"] == rest.manifest["content_id"]
    assert filtered.classes == ["cat", "dog"]
    assert filtered.report["counts"]["rows_filtered_out"] == 2
