"""A damaged tar gives its whole samples or a refusal, and never a hang or a bare exception."""

import json
import os
import tarfile

import pytest
from footage import write_video
from helpers import write_tar
from mutations import flipped, reasons_told, with_odd_value

from raydata import InputError
from raydata.media.recordings import list_members

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

BLOCK = tarfile.BLOCKSIZE
CLIPS = {"kind": "video", "size": [8, 8], "clip_len": 2}
ROUNDS = int(os.environ.get("RAYDATA_MUTATIONS", 40))


def header(name, length, kind=tarfile.REGTYPE, form=tarfile.GNU_FORMAT, **records):
    info = tarfile.TarInfo(name)
    info.size = length
    info.type = kind
    info.pax_headers = records
    return info.tobuf(form)


def member(name, form=tarfile.GNU_FORMAT, **records):
    return header(name, 1, form=form, **records) + b"x".ljust(BLOCK, b"\0")


def with_checksum(block):
    blank = block[:148] + b" " * 8 + block[156:]
    return blank[:148] + b"%06o\0 " % sum(blank) + blank[156:]


@pytest.mark.parametrize("size", [-BLOCK, -2 * BLOCK, -1, -(2**80), 2**40, 2**80])
@pytest.mark.parametrize(
    "kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE, tarfile.XGLTYPE, "pax"]
)
def test_a_header_of_an_impossible_size_costs_only_what_follows_it(kind, size, tmp_path):
    bad = header("b.txt", 0, form=tarfile.PAX_FORMAT, size=str(size)) if kind == "pax" else None
    path = tmp_path / "a.tar"
    path.write_bytes(member("a.txt") + (bad or header("b.txt", size, kind)) + bytes(4 * BLOCK))
    members, fault = list_members(str(path))
    assert list(members) == ["a.txt"] and "byte 1,024" in fault


def test_long_names_without_an_end_are_refused(tmp_path):
    long_name = header("@", 1, tarfile.GNUTYPE_LONGNAME) + b"x".ljust(BLOCK, b"\0")
    (path := tmp_path / "a.tar").write_bytes(member("a.txt") + 2000 * long_name + member("b.txt"))
    assert "nothing after a.txt" in list_members(str(path))[1]


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_no_flipped_byte_places_a_member_outside_its_tar(form, tmp_path):
    records = {"size": "1", "mtime": "1.5"}
    whole = b"".join(member(name, form, **records) for name in ("a", "é" * 80, "c"))
    places = [at for at, byte in enumerate(whole) if byte or 124 <= at % BLOCK < 157]
    path = tmp_path / "a.tar"
    faults = 0
    for seed in range(25 * ROUNDS):
        content = flipped(whole, seed, places)
        blocks = [content[at : at + BLOCK] for at in range(0, len(content), BLOCK)]
        blocks = [with_checksum(block) if b"ustar" in block else block for block in blocks]
        path.write_bytes(b"".join(blocks) + bytes(2 * BLOCK))
        try:
            members, fault = list_members(str(path))
        except InputError:
            continue
        faults += fault is not None
        assert all(
            0 <= start <= start + size <= len(whole) + 2 * BLOCK for start, size in members.values()
        )
    assert faults


@pytest.mark.slow
def test_an_odd_value_in_a_samples_json_gives_a_store_or_a_refusal(tmp_path):
    video = write_video(tmp_path / "a.mp4", 8).read_bytes()
    refusals = 0
    facts = json.dumps({"label": "cat", "caption": "a cat", "tags": [1, 2]})
    config = CLIPS | {"index_paths": tmp_path / "a.tar", "label_column": "json.label"}
    config |= {"keep_columns": {"caption": "json.caption", "tags": "json.tags"}}
    for seed in range(ROUNDS):
        members = {"0.mp4": video, "0.json": facts, "1.mp4": video}
        write_tar(tmp_path / "a.tar", members | {"1.json": with_odd_value(facts, seed)})
        refusals += bool(reasons_told(config, tmp_path / "store"))
    assert 0 < refusals < ROUNDS
    half_an_emoji = json.dumps(json.loads(facts) | {"unread": "\ud83d"})
    write_tar(tmp_path / "a.tar", members | {"1.json": half_an_emoji})
    assert reasons_told(config, tmp_path / "store") == []
