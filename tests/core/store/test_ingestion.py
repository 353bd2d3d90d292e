import contextlib
import functools
import json
import os
import resource
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from footage import write_video
from helpers import COMMAND, alive, cli, epoch, ingest, plain, wait_for

import raydata


@pytest.fixture
def config(tmp_path):
    for number in range(4):
        write_video(tmp_path / "raw" / f"{number}.mp4", seed=number)
    return {"kind": "video", "index_paths": str(tmp_path / "raw"), "size": [16, 24], "clip_len": 4}


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*.*") if path.is_file()}


@pytest.mark.slow
def test_a_second_run_does_only_what_changed_and_only_prune_deletes(config, tmp_path):
    out = tmp_path / "store"
    first = ingest(config, out)
    assert first.report == json.loads((out / "report.json").read_text())
    assert ingest(config | {"size": [8, 8]}, out).report["tasks"] == {"done": 0, "reused": 4}
    write_video(tmp_path / "raw" / "0.mp4", 50)
    write_video(tmp_path / "raw" / "00.mp4", seed=9)
    shards = files_in(out / "shards")
    second = ingest(config, out)
    assert (second.report["tasks"], second.report["rows"]) == ({"done": 2, "reused": 3}, 5)
    assert shards.keys() <= files_in(out / "shards").keys()
    assert second.fingerprint != first.fingerprint
    ingest(config, out, prune=True)
    assert not shards.keys() <= files_in(out / "shards").keys()
    assert raydata.verify(out) == []
    assert ingest(config, out).report["tasks"]["done"] == 0


@pytest.mark.slow
def test_the_fingerprint_survives_a_move_of_the_data(config, tmp_path):
    moved = shutil.copytree(tmp_path / "raw", tmp_path / "moved", copy_function=shutil.copy)
    other = ingest(config | {"index_paths": moved}, tmp_path / "b")
    assert ingest(config, tmp_path / "a").fingerprint == other.fingerprint


@pytest.mark.slow
def test_verify_finds_damaged_shards_and_changed_sources_and_ingest_mends_them(config, tmp_path):
    data = ingest(config, tmp_path / "store")
    shard = Path(data.shards.uri(data.content["index"][0]["shard"]))
    shard.write_bytes(shard.read_bytes()[::-1])
    assert "does not match its checksum" in raydata.verify(data.uri)[0]
    shard.unlink()
    with pytest.raises(raydata.StoreError, match="is missing"):
        epoch(data, 4)
    assert ingest(config, data.uri).report["tasks"]["done"] == 1
    assert cli("verify", data.uri).returncode == 0
    (tmp_path / "raw" / "1.mp4").unlink()
    write_video(tmp_path / "raw" / "2.mp4", 33)
    result = cli("verify", data.uri)
    assert result.returncode == 1
    assert "1.mp4 is gone" in result.stderr and "2.mp4 has changed" in result.stderr


def test_a_folder_that_is_not_its_own_is_left_alone(config, tmp_path):
    before = files_in(tmp_path / "raw")
    with pytest.raises(raydata.StoreError, match="did not write"):
        ingest(config, tmp_path / "raw")
    assert files_in(tmp_path / "raw") == before
    with pytest.raises(raydata.StoreError, match="no finished store"):
        raydata.open(tmp_path / "raw")


def test_a_store_from_a_later_release_is_refused(config, tmp_path):
    data = ingest(config, tmp_path / "store")
    (tmp_path / "store/manifest.json").write_text(
        json.dumps(data.manifest | {"format_version": 99})
    )
    with pytest.raises(raydata.StoreError, match="Upgrade raydata"):
        raydata.open(data.uri)


@pytest.mark.slow
def test_a_failed_ingest_reports_and_leaves_the_earlier_store(config, tmp_path):
    data = ingest(config, tmp_path / "store")
    with pytest.raises(raydata.RunError, match="None of the 4 inputs"):
        ingest(config | {"clip_len": 500, "on_short": "reject"}, data.uri)
    report = json.loads((tmp_path / "store/report.json").read_text())
    assert (report["status"], len(report["rejected"])) == ("failed", 4)
    assert plain(epoch(raydata.open(data.uri), 2)) == plain(epoch(data, 2))


@pytest.mark.slow
def test_ingests_at_once_leave_one_whole_store(config, tmp_path):
    configs = [config | {"clip_len": length} for length in (2, 3, 4, 5)]
    with ThreadPoolExecutor(4) as threads:
        stores = list(threads.map(lambda c: ingest(c, tmp_path / "store"), configs))
    assert raydata.verify(tmp_path / "store") == []
    assert raydata.open(tmp_path / "store").fingerprint in {data.fingerprint for data in stores}


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
@pytest.mark.slow
def test_a_stopped_ingest_leaves_no_process_and_finishes_without_redoing(config, tmp_path, stop):
    out = tmp_path / "store"
    ingest(config, out)
    slow = write_video(tmp_path / "slow.avi", 250, "-vf scale=640:480 -c:v mpeg4")
    for number in range(60):
        os.link(slow, tmp_path / "raw" / f"slow{number}.avi")
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    command = [*COMMAND, "ingest", tmp_path / "c.yaml", "--out", out]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    wait_for(lambda: len(list(out.glob("receipts/*/*.json"))) >= 7)
    family = psutil.Process(process.pid).children(recursive=True)
    if stop == signal.SIGINT:
        os.killpg(process.pid, stop)
    else:  # as when the machine goes down
        for member in [process, *family]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    errors = process.communicate()[1]
    wait_for(lambda: not alive(family), seconds=30)
    assert process.returncode in (130, -signal.SIGKILL) and "Traceback" not in errors
    assert len(family) > 4

    assert raydata.open(out).report["rows"] == 4
    finished = files_in(out / "receipts")
    report = ingest(config, out).report
    assert (report["rows"], report["tasks"]["reused"]) == (64, len(finished))
    assert report["tasks"]["done"] > 0
    assert finished.items() <= files_in(out / "receipts").items()


@pytest.mark.slow
def test_the_command_is_quiet_and_its_errors_are_short(config, tmp_path):
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    done = cli("ingest", "c.yaml", "clip_len=2", cwd=tmp_path)
    # A stage that is slow on this machine also tells its progress.
    lines = [line for line in (done.stderr + done.stdout).splitlines() if "videos/s" not in line]
    assert done.returncode == 0 and lines[0].startswith("Ingested 4 rows")
    assert len(lines) <= 4
    assert raydata.open(tmp_path / "stores/c").config.clip_len == 2
    too_short = "clip_len=99 on_short=reject"
    for override, status in (("clip_lem=2", 2), ("index_paths=none", 2), (too_short, 1)):
        failed = cli("ingest", "c.yaml", *override.split(), "--num-actors", 0, cwd=tmp_path)
        assert failed.returncode == status
        assert failed.stderr.startswith("error: ") and "Traceback" not in failed.stderr


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_store_whole(tmp_path):
    (tmp_path / "a.yaml").write_text("kind: table\npath: rows.csv\ntarget: y")
    (tmp_path / "rows.csv").write_text("x,y\n1,0\n2,1\n")
    before = plain(epoch(ingest(tmp_path / "a.yaml", tmp_path / "out"), 2))
    (tmp_path / "rows.csv").write_text("x,y\n" + "1,0\n2,1\n" * 20_000)
    # A limit on the size of files fails a write halfway, as a full disk does, for any user.
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    done = cli(
        "ingest", "a.yaml", "--out", "out", "--num-actors", 0, cwd=tmp_path, preexec_fn=limit
    )
    assert done.returncode == 1
    assert "Free some space" in done.stderr
    assert plain(epoch(raydata.open(tmp_path / "out"), 2)) == before
    assert not list(tmp_path.glob("out/**/.raydata-partial-*"))
