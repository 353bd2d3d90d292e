import gzip
import random
import zlib

import pytest
from google.protobuf.message import DecodeError
from helpers import read_files
from hypothesis import given, settings
from hypothesis import strategies as st
from tfrecord_files import RECORD, framed, parse, serialise, unframed, write_records

import raydata
from raydata.formats.tfrecord import TFRecordReader

VALUES = {
    "i": st.integers(-(2**63), 2**63 - 1),
    "f": st.floats(width=32, allow_nan=False),
    "bé": st.binary(max_size=200),
}
FEATURES = {name: st.none() | st.lists(value, max_size=5) for name, value in VALUES.items()}
STEPS = {f"steps_{name}": st.lists(feature, max_size=3) for name, feature in FEATURES.items()}
RECORDS = st.builds(
    serialise,
    st.fixed_dictionaries({}, optional=FEATURES),
    st.fixed_dictionaries({}, optional=STEPS),
    st.booleans(),
)
ROWS = [{"n": [number, -number], "text": f"row {number}"} for number in range(300)]


def present(rows):
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def read(path):
    return present(row for table in TFRecordReader(str(path), None) for row in table.to_pylist())


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("records") / "data"


@settings(max_examples=150)
@given(st.lists(RECORDS, min_size=1, max_size=6))
def test_records_parse_as_protobuf_parses_them(path, records):
    path.write_bytes(framed(records))
    assert read(path) == list(map(parse, records))


@given(RECORDS, RECORDS)
def test_joined_messages_merge_as_in_protobuf(path, first, second):
    path.write_bytes(framed([first + second]))
    assert read(path) == [parse(first + second)]


def test_mutated_records_are_read_as_protobuf_reads_them_or_refused(path):
    rng = random.Random(0)
    outcomes = []
    features = {"ids": [1, -2, 300], "w": [0.5, 2.0], "t": ["ab", ""], "none": None}
    for _ in range(4000):
        record = bytearray(serialise(features, {"s": [[1], None, [2, 3]]}, rng.random() < 0.5))
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.randrange(len(record))
            record[at : at + rng.choice([0, 1, 1, 1, 3])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
        record = bytes(record)
        path.write_bytes(framed([record]))
        try:
            ours = read(path)
        except raydata.InputError as error:
            assert "offset 0" in str(error)
            outcomes.append("refused")
            try:
                known = RECORD[True].FromString(record)
            except DecodeError:
                continue
            # What protobuf keeps as unknown fields, or as odd names, marks another message.
            size = known.ByteSize()
            known.DiscardUnknownFields()
            odd = any(min(name, default=" ") < " " or "\ufffd" in name for name in parse(record))
            outcomes[-1] = "refused" if known.ByteSize() < size or odd else "stricter"
        else:
            outcomes.append("read")
            assert repr(sorted(ours[0].items())) == repr(sorted(parse(record).items()))
    assert outcomes.count("read") > 300 and outcomes.count("refused") > 1000
    assert outcomes.count("stricter") < 0.02 * len(outcomes)


@pytest.mark.parametrize("task_bytes", [None, 7, 900])
@pytest.mark.parametrize(
    "pack",
    [
        bytes,
        gzip.compress,
        zlib.compress,
        lambda data: gzip.compress(data[:1001]) + gzip.compress(data[1001:]) + bytes(9),
    ],
    ids=["plain", "gzip", "zlib", "multi-member"],
)
def test_compression_is_recognised_by_content_and_any_cut_reads_each_record_once(
    tmp_path, pack, task_bytes
):
    records = list(map(serialise, ROWS[: 30 if task_bytes == 7 else 300]))
    (tmp_path / "data.csv").write_bytes(pack(framed(records)))
    rows, reading = read_files(tmp_path / "data.csv", tmp_path / "store", task_bytes)
    assert rows == list(map(parse, records))
    assert (len(reading.parts()) > 1) == bool(task_bytes)


def test_records_larger_than_a_block_and_lengths_that_look_like_gzip(tmp_path):
    padding = next(
        n for n in range(559_850, 559_903) if len(serialise({"b": bytes(n)})) == 0x088B1F
    )
    records = [serialise({"b": bytes(size)}) for size in (padding, 9 << 20, 3)]
    (tmp_path / "data").write_bytes(framed(records))
    assert (tmp_path / "data").read_bytes().startswith(b"\x1f\x8b\x08")
    assert read_files(tmp_path / "data", tmp_path / "store")[0] == list(map(parse, records))


@pytest.mark.parametrize("task_bytes", [None, 500])
@pytest.mark.parametrize(
    ("place", "message"),
    [(2, "bad checksum"), (9, "bad checksum"), (20, "bad checksum in a record")],
)
def test_a_flipped_bit_is_an_error_with_file_and_offset(tmp_path, place, message, task_bytes):
    records = list(map(serialise, ROWS[:40]))
    for victim in range(1, 40, 3):
        data = bytearray(framed(records))
        offset = len(framed(records[:victim]))
        data[offset + place] ^= 1
        (tmp_path / "data").write_bytes(data)
        with pytest.raises(raydata.InputError, match=f"data, offset {offset}: {message}"):
            read_files(tmp_path / "data", tmp_path / "store", task_bytes)


def test_truncation_anywhere_is_an_error(tmp_path):
    records = list(map(serialise, ROWS[:3]))
    data = framed(records)
    offset = len(framed(records[:2]))
    for size in range(offset + 1, len(data)):
        (tmp_path / "data").write_bytes(data[:size])
        with pytest.raises(raydata.InputError, match=f"offset {offset}: the file is truncated"):
            read(tmp_path / "data")
    packed = gzip.compress(data)
    for damaged in (packed[:-1], packed[:-9], packed[:40], packed[:-6] + b"\xff" + packed[-5:]):
        (tmp_path / "data").write_bytes(damaged)
        with pytest.raises(raydata.InputError, match=r"data, .*offset.*(truncated|damaged)"):
            read_files(tmp_path / "data", tmp_path / "store")


def test_a_features_type_is_that_of_all_files(tmp_path):
    write_records(tmp_path / "raw/a", [{"x": None, "y": []}] * 3)
    write_records(tmp_path / "raw/b", [{"x": 1.5}, {"late": 2, "y": "text"}])
    types = read_files(tmp_path / "raw", tmp_path / "store")[1].types
    value_types = {name: str(kind.value_type) for name, kind in types.items()}
    assert value_types == {"x": "float", "y": "large_binary", "late": "int64"}
    write_records(tmp_path / "raw/c", [{"x": 1}])
    with pytest.raises(raydata.InputError, match=r"'x' is .* in .*raw/b and .* in .*raw/c"):
        read_files(tmp_path / "raw", tmp_path / "store")
    write_records(tmp_path / "d", [{"x": 1}, {"x": "one"}])
    with pytest.raises(raydata.InputError, match=r"offset \d+: 'x' holds integers"):
        read(tmp_path / "d")


def test_public_files_match_protobuf(public, tmp_path):
    paths = [path for path in (public / "tfrecord").rglob("*") if path.is_file()]
    assert len(paths) >= 7
    for path in paths:
        if "elwc" in path.name:
            with pytest.raises(raydata.InputError, match="offset 0: the record is not an Example"):
                read_files(path, tmp_path)
            continue
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        rows = present(read_files(path, tmp_path)[0])
        assert rows == list(map(parse, unframed(data)))
        assert len(rows) == 826 or path.parent.name != "taxi"
