"""A new ingest only adds numbers, unless `keep_ids` is false."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import epoch, ingest, write_jsonl

import raydata
from raydata.core.io import storage
from raydata.core.store.shards import shards_in


def add_day(folder, day, suffix="csv"):
    """Each day brings items that sort before, between and after the known ones."""
    rng = np.random.default_rng(day)
    items = rng.choice(np.arange(50 - 10 * day, 70 + 10 * day, 2 - day % 2), 200)
    frame = pd.DataFrame({"user": rng.integers(9, size=200), "item": items})
    folder.mkdir(exist_ok=True)
    getattr(frame.assign(at=1000 * day + np.arange(200)), f"to_{suffix}")(
        folder / f"day{day}.{suffix}", index=False
    )


def log(folder, **options):
    config = {"kind": "sequences", "data_folder": folder, "user_id_field": "user"}
    return config | {"events": {"item_field": "item", "time_field": "at"}} | options


def test_a_new_day_adds_numbers_and_keeps_the_masking_token(tmp_path):
    config = log(tmp_path / "log", labels="random_mask", num_negatives=9)
    maps = []
    tokens = []
    for day in range(4):
        add_day(tmp_path / "log", day)
        data = ingest(config, tmp_path / "store", prune=True)
        maps.append(data.id_map())
        tokens.append((data.masking_token, data.vocab_size))
        assert data.report["warnings"] == []
        assert data.head(9) == ingest(log(tmp_path / "log"), tmp_path / f"fresh{day}").head(9)
        assert ingest(config, tmp_path / "store").fingerprint == data.fingerprint
    assert all(maps[-1][: len(earlier)] == earlier for earlier in maps)
    assert {token for token, _ in tokens} == {len(maps[0])} and maps[-1][len(maps[0])] is None
    assert tokens[-1][1] == len(maps[-1])
    ((_, targets),) = epoch(data, 9)
    assert data.masking_token not in torch.cat(
        [targets.labels["item"], targets.negatives.flatten()]
    )
    for day in range(1, 4):  # items that are gone keep their numbers too
        (tmp_path / f"log/day{day}.csv").unlink()
    shrunk = ingest(config, tmp_path / "store")
    assert (shrunk.id_map(), shrunk.vocab_size) == (maps[-1], data.vocab_size)
    with pytest.raises(raydata.ConfigError, match="cannot stay"):
        ingest(config | {"num_placeholder_tokens_map": {"item": 5}}, tmp_path / "store")


def test_without_it_the_ids_are_numbered_as_in_a_new_store(tmp_path):
    config = log(tmp_path / "log", keep_ids=False)
    add_day(tmp_path / "log", 0)
    before = ingest(config, tmp_path / "store").id_map()
    add_day(tmp_path / "log", 1)
    after = ingest(config, tmp_path / "store").id_map()
    assert after == ingest(config, tmp_path / "new").id_map() and after[1] != before[1]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_new_day_opens_no_old_file(suffix, tmp_path, monkeypatch, capsys):
    config = log(tmp_path / "log", task_bytes=6000, split="time", test_ratio=0.1)
    config["task_bytes"] = 6000 if suffix == "csv" else 24_000  # the buckets double meanwhile
    opened = set()
    plain_open = storage._open
    monkeypatch.setattr(storage, "_open", lambda uri: opened.add(uri) or plain_open(uri))
    for day in range(7):
        add_day(tmp_path / "log", day, suffix)
        opened.clear()
        ingest(config, tmp_path / "store", progress=True, prune=True)
        assert {uri for uri in opened if "/log/" in uri} == {f"{tmp_path}/log/day{day}.{suffix}"}
    assert "source files: 1 read, 6 reused" in capsys.readouterr().err


@pytest.mark.parametrize("later", [[7, 2, 3], ["7", "2.00", "3"]])
def test_an_item_keeps_its_number_when_a_later_file_spells_it_otherwise(later, tmp_path):
    ingest(sequences_of(["2.0", "7.0"]), tmp_path)
    data = ingest(sequences_of(later), tmp_path)
    ((inputs, _),) = epoch(data, 1)
    tokens = inputs.transformed_sequences["item"][inputs.mask == 1]
    assert [data.id_map()[token] for token in tokens] == ["7", "2", "3"]


def test_own_ids_that_reach_the_masking_token_are_told_of(tmp_path):
    config = {"kind": "sequences", "data_folder": tmp_path / "h.jsonl", "user_id_field": "user"}

    def with_items(*items):
        write_jsonl(tmp_path / "h.jsonl", [{"user": 1, "items": items}])
        return ingest(config | {"min_sequence_length": 1}, tmp_path / "store")

    assert with_items(1, 2, 9).masking_token == with_items(1, 2).masking_token == 10
    assert "moved from 10 to 13" in with_items(1, 2, 12).report["warnings"][0]


@pytest.mark.parametrize("keep", [True, False])
def test_relations(keep, tmp_path):
    config = {"kind": "relations", "triples": tmp_path / "kg.csv", "keep_ids": keep}
    (tmp_path / "kg.csv").write_text("head,relation,tail\nm,q,n\nn,r,o\n")
    ingest(config, tmp_path / "store")
    (tmp_path / "kg.csv").write_text("head,relation,tail\nm,q,n\na,p,m\n")
    data = ingest(config, tmp_path / "store")
    assert data.node_ids().to_pylist() == list("mnoa" if keep else "amn")
    assert data.families[0].relation_types == tuple("qrp" if keep else "pq")
    assert data.report["warnings"] == []
    assert sorted(data.head().to_pydict()["head"]) == ["a", "m"]
    assert sum(int(batch.targets.sum()) for batch in epoch(data, 4)) == 2


@pytest.mark.parametrize("keep", [True, False])
def test_graphs_keep_each_nodes_row_with_its_number(keep, tmp_path):
    def with_nodes(names):
        nodes = pd.DataFrame({"id": list(names), "x": map(ord, names), "y": list(names.upper())})
        edges = pd.DataFrame({"source": list(names), "target": list(names[1:] + names[0])})
        table = {"path": nodes, "feature_columns": "x", "label_column": "y"}
        table["train"] = np.array([name != "n" for name in names])
        config = {"kind": "graph", "edges": edges, "nodes": table, "method": "random"}
        return ingest(config | {"keep_ids": keep}, tmp_path / "store")

    with_nodes("mno")
    data = with_nodes("aonm")
    ids = data.node_ids().to_pylist()
    assert (ids, data.classes) == (
        (list("mnoa"), list("MNOA")) if keep else (list("aonm"), list("AMNO"))
    )
    assert data.report["warnings"] == []
    (batch,) = epoch(data, 3)
    names = [ids[node] for node in batch.n_id]
    assert set(names[:3]) == set("aom") and batch.x[:, 0].tolist() == list(map(ord, names))
    assert [data.classes[label].lower() for label in batch.y] == names
    assert raydata.verify(data.uri) == []
    if keep:
        shrunk = with_nodes("anm")
        assert (shrunk.node_ids().to_pylist(), shrunk.splits) == (list("mnoa"), {"train": 2})


def sequences_of(ids):
    events = pd.DataFrame({"user": 1, "item": ids, "at": range(len(ids))})
    return log(events, min_sequence_length=1)


def items_of(ids):
    vectors = [np.random.default_rng(ord(name)).normal(size=4) for name in ids]
    frame = pd.DataFrame({"id": ids, "v": vectors})
    config = {"kind": "items", "data_folder": frame, "item_id_field": "id"}
    return config | {"semantic_ids": {"vectors": "v", "levels": 1, "codes": 2}}


def relations_of(ids):
    triples = pd.DataFrame({"head": ids, "relation": "r", "tail": ids[1:] + ids[:1]})
    return {"kind": "relations", "triples": triples}


def graph_of(ids):
    edges = pd.DataFrame({"source": ids, "target": ids[1:] + ids[:1]})
    return {"kind": "graph", "edges": edges, "method": "random"}


def digits_by_id(data):
    return {row["id"]: row["semantic_id"] for row in data.head(99).to_pylist()}


def numbers_by_id(ids):
    return {name: number for number, name in enumerate(ids) if name is not None}


#: A kind's config for some ids, the number of each id, and the shards that hold those.
NUMBERED = {
    "sequences": (sequences_of, lambda data: numbers_by_id(data.id_map()), "id_maps"),
    "items": (items_of, digits_by_id, "codebooks"),
    "relations": (relations_of, lambda data: numbers_by_id(data.node_ids().to_pylist()), "nodes"),
    "graph": (graph_of, lambda data: numbers_by_id(data.node_ids().to_pylist()), "graph"),
}


class Remembering:
    """A store of two ingests, whose numbers no ingest into a new folder would give."""

    def __init__(self, kind, uri):
        self._config, self.numbers_of, key = NUMBERED[kind]
        self.uri = uri
        self.ingest("mnop")
        data = self.ingest("abmnop")
        self.numbers = self.numbers_of(data)
        holder = data.content["graph"]["nodes"] if kind == "graph" else data.content[key]
        self.map_uri = data.shards.uri(next(iter(shards_in(holder))))

    def ingest(self, ids, **options):
        return ingest(self._config(list(ids)), self.uri, prune=True, **options)


@pytest.fixture(params=NUMBERED)
def store(request, tmp_path, monkeypatch, place):
    monkeypatch.setenv("RAYDATA_CACHE_BYTES", "0")
    return Remembering(request.param, f"{place}{tmp_path}/store")


@pytest.mark.parametrize("place", ["", "memory://bucket"], ids=["local", "remote"])
def test_ids_keep_their_numbers_when_every_shard_is_damaged_or_lost(store):
    shards = storage.join(store.uri, "shards")
    for file in storage.list_files(shards):
        storage.write_bytes(file.uri, b"?" * file.size)
    assert raydata.verify(store.uri)
    assert store.numbers_of(store.ingest("abmnop")) == store.numbers
    assert raydata.verify(store.uri) == []
    storage.delete_folder(shards)
    assert store.numbers.items() < store.numbers_of(store.ingest("Aabmnop")).items()


@pytest.mark.parametrize("place", [""], ids=["local"])
def test_a_damaged_id_map_with_no_copy_stays_and_both_remedies_work(store):
    def damage():
        storage.delete_folder(storage.join(store.uri, "ids"))
        storage.write_bytes(store.map_uri, backup[::-1])
        assert raydata.verify(store.uri)
        for _ in range(2):
            with pytest.raises(
                raydata.StoreError, match=r"from a backup, or ingest with `--fresh`"
            ):
                store.ingest("abmnop")
        assert storage.read_bytes(store.map_uri) == backup[::-1]

    backup = storage.read_bytes(store.map_uri)
    damage()
    storage.write_bytes(store.map_uri, backup)
    assert store.numbers_of(store.ingest("abmnop")) == store.numbers
    damage()
    assert store.numbers_of(store.ingest("abmnop", fresh=True)).keys() == store.numbers.keys()
    assert raydata.verify(store.uri) == []
