import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from graph_cases import plain_graph
from helpers import ingest

import raydata
from raydata.kinds.graphs import export


def cut(out, seed):
    config = {"kind": "graph", "data": plain_graph(), "method": "random", "num_parts": 3}
    return ingest(config | {"seed": seed}, out)


@pytest.mark.slow
def test_an_ingest_waits_for_the_export_of_another(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_RENEW_SECONDS", 0.05)
    write, writers, second_arrived = export.write, [], threading.Event()
    has_rivals, first_writes = export.ExportLock._has_rivals, threading.Event()

    def watched_rivals(self):
        if found := has_rivals(self):
            second_arrived.set()
        return found

    def paused_write(root, files):
        """The first ingest stops halfway, until the second has met the lock or has written."""
        writers.append(threading.get_ident())
        if len(writers) == 2:
            first_writes.set()
            assert second_arrived.wait(60)
        elif len(set(writers)) == 2:
            second_arrived.set()
        return write(root, files)

    monkeypatch.setattr(export.ExportLock, "_has_rivals", watched_rivals)
    monkeypatch.setattr(export, "write", paused_write)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(cut, tmp_path, 1)
        assert first_writes.wait(60)
        second = pool.submit(cut, tmp_path, 2)
    assert writers == [writers[0]] * 4 + [writers[-1]] * 4
    assert raydata.open(tmp_path).fingerprint == second.result().fingerprint
    assert first.result().fingerprint != second.result().fingerprint
    assert raydata.verify(tmp_path) == []


def test_the_ticket_of_a_dead_ingest_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_DEAD_SECONDS", 0.1)
    cut(tmp_path, 1)
    (tmp_path / "export-lock/dead").touch()
    cut(tmp_path, 2)
    assert raydata.verify(tmp_path) == []
    assert not list((tmp_path / "export-lock").iterdir())


def test_an_ingest_that_lost_the_lock_publishes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_RENEW_SECONDS", 1000)
    write = export.write

    def write_after_takeover(root, files):
        for ticket in (tmp_path / "export-lock").iterdir():
            ticket.unlink()
        return write(root, files)

    monkeypatch.setattr(export, "write", write_after_takeover)
    with pytest.raises(raydata.RunError, match="took over"):
        cut(tmp_path, 1)
    assert not (tmp_path / "manifest.json").exists()
    assert not (tmp_path / "graph-partitions/META.json").exists()
