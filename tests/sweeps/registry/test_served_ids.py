"""For each kind that takes ids, a row is answered as if it had come alone."""

import numpy as np
import pandas as pd
import pytest
from helpers import write_jsonl
from serving_cases import assert_independent, assert_lasting_names, assert_same_records, serving
from sweep_cases import family, served, sweep

import raydata

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Left out")]
LONG = 2**53 + 1

MODELS = """
import torch

class Sum(torch.nn.Module):
    def __init__(self, data):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, batch):
        fields = batch.transformed_features
        tags = (fields["tags"] * fields["tags_mask"]).sum(1, keepdim=True)
        parts = [fields["v"], fields["price"].nan_to_num(-1)[:, None], tags]
        return self.layer(torch.cat(parts, 1).tanh()) + fields["count"][:, None]

    def loss(self, batch):
        return self(batch).square().sum(1)

class Rated(torch.nn.Module):
    def __init__(self, data):
        super().__init__()
        self.scores = torch.nn.Embedding(data.vocab_size, data.vocab_size)

    def forward(self, batch):
        fields = batch[0].transformed_sequences
        rows, columns = batch[1].label_location["item"].T
        weight = fields["stars"][rows, columns - 1].tanh()
        return self.scores(fields["item"][rows, columns - 1].long()) * weight[:, None]
"""


def train(data, folder, name, **grid):
    """Returns the sweep's output folder."""
    (folder / "mine.py").write_text(MODELS)
    package = str(folder / "mine.py") if f"class {name}" in MODELS else "raydata.models"
    sweep(data, folder / "out", {"one": family(package, name, **grid)}, epochs=1, num_actors=0)
    return folder / "out"


def events():
    rng = np.random.default_rng(0)
    return [
        {"user": user, "item": (user + at) % 20 + 1, "stars": float(rng.random()), "at": at}
        for user in range(40)
        for at in range(6)
    ]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    ids = [LONG, LONG + 2, 7] * 40
    frame = pd.DataFrame({"user": ids, "ad": ids, "x": range(120), "label": ["a", "b"] * 60})
    frame.to_csv(folder / "rows.csv", index=False)
    data = {"kind": "table", "path": folder / "rows.csv", "target": "label"}
    data |= {"id_columns": {"user": "vocabulary", "ad": 1000}, "split": "hash"}
    return train(data, folder, "MLP")


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    ids = [LONG, LONG + 2, *range(58)]
    nodes = pd.DataFrame({"id": ids, "x": np.arange(60) / 60, "side": ["a", "b"] * 30})
    nodes.to_csv(folder / "nodes.csv", index=False)
    pd.DataFrame({"source": ids, "target": ids[::-1]}).to_csv(folder / "edges.csv", index=False)
    table = {"path": folder / "nodes.csv", "feature_columns": "x", "label_column": "side"}
    data = {"kind": "graph", "edges": folder / "edges.csv", "nodes": table, "num_neighbors": [2]}
    return train(data, folder, "GraphSAGE")


@pytest.fixture(scope="module")
def relations(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relations")
    ids = [LONG, "n", *range(18)]
    triples = [(a, at % 2, b) for at, a in enumerate(ids) for b in ids[at % 3 :: 3]]
    pd.DataFrame(triples, columns=["h", "r", "t"]).to_csv(folder / "kg.csv", index=False)
    data = {"kind": "relations", "triples": folder / "kg.csv"}
    data |= {"head_column": "h", "relation_column": "r", "tail_column": "t"}
    data["text"] = {"types": {"h": "text", "t": "text"}}
    return train(data, folder, "RelationalModel", dim=4)


@pytest.fixture(scope="module")
def histories(tmp_path_factory):
    folder = tmp_path_factory.mktemp("histories")
    users = pd.DataFrame(events()).groupby("user")[["item", "stars"]].agg(list).reset_index()
    path = write_jsonl(folder / "a.jsonl", users.to_dict("records"))
    data = {"kind": "sequences", "data_folder": path, "user_id_field": "user"}
    data |= {"min_sequence_length": 3, "split": "leave_one_out"}
    return train(data, folder, "Rated")


@pytest.fixture(scope="module")
def event_log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("event_log")
    path = write_jsonl(folder / "a.jsonl", events())
    data = {"kind": "sequences", "data_folder": path, "user_id_field": "user"}
    data |= {"events": {"item_field": "item", "time_field": "at"}}
    data |= {"min_sequence_length": 3, "split": "leave_one_out"}
    return train(data, folder, "Rated")


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    folder = tmp_path_factory.mktemp("items")
    rows = [
        {"id": n, "v": [n / 9, 1], "price": n / 7 if n % 4 else None, "tags": [1] * (1 + n % 3)}
        | {"count": n, "unused": n}
        for n in range(60)
    ]
    path = write_jsonl(folder / "items.jsonl", rows)
    data = {"kind": "items", "data_folder": path, "item_id_field": "id"}
    return train(data, folder, "Sum")


@pytest.mark.parametrize("kind", ["table", "graph", "relations", "histories", "event_log", "items"])
def test_a_saved_model_names_nothing_by_its_module(kind, request):
    assert_lasting_names(raydata.load_model("m@staging", request.getfixturevalue(kind)))


def as_csv(rows):
    return pd.DataFrame(rows, dtype=object).to_csv(index=False)


def repeated(alone, name):
    return [repr(records[0][name]) for records in alone]


def test_id_columns_of_a_table(table):
    with serving(served(table)) as client:
        cells = [7, 7.0, "7", "7.0", LONG, str(LONG), LONG + 2, None, "new", 0.5]
        rows = [{"user": cell, "ad": cell, "x": 0} for cell in cells]
        alone = assert_independent(client, rows)
        assert repeated(alone, "user") == list(map(repr, cells))
        chances = [records[0]["probability"] for records in alone]
        assert [chances.index(chance) for chance in chances[:8]] == [0, 0, 0, 0, 4, 4, 6, 7]


def test_nodes_of_a_graph(graph):
    with serving(served(graph)) as client:
        rows = [{"id": node} for node in (LONG, 7.0, "7", 7, str(LONG + 2))]
        alone = assert_independent(client, rows)
        assert repeated(alone, "id") == [repr(row["id"]) for row in rows]
        assert_independent(client, rows[:2])
        assert_same_records(client.answer(f"id\n{LONG}\n7\n", "text/csv"), alone[0] + alone[3])


def test_triples_under_the_configs_own_names(relations):
    with serving(served(relations)) as client:
        rows = [{"h": head, "r": 0} for head in (LONG, "n", "7", 7)] + [{"h": 7.0, "r": "1"}]
        alone = assert_independent(client, rows, top_k=2)
        assert repeated(alone, "head") == [repr(row["h"]) for row in rows]
        assert_independent(client, [row | {"t": row["h"]} for row in rows])


def test_histories(histories):
    with serving(served(histories)) as client:
        rows = [
            {"user": LONG, "item": [3, 4], "stars": [0.5, 1]},
            {"user": "7", "item": ["3", "new", "5"], "stars": [1, 1, 2]},
            {"user": 7, "item": [9], "stars": [0.25]},
            {"user": 1.5, "item": "3 4", "stars": "0.5 1"},
            {"user": "ann", "item": [3.0, 4.0], "stars": ["0.5", "1"]},
        ]
        alone = assert_independent(client, rows, top_k=2)
        assert repeated(alone, "user") == [repr(row["user"]) for row in rows]
        for records in alone[3:]:
            assert_same_records([record | {"user": LONG} for record in records], alone[0])
        answer = client.answer(f'user,item,stars\n{LONG},"[3, 4]",0.5 1\n7,9,0.25\n', "text/csv")
        assert_same_records(answer, client.answer([rows[0], rows[2]]))
        for stars in (np.inf, 1e39):
            assert "float32" in client.refusal([rows[2] | {"stars": [stars]}])


def test_events_of_several_users(event_log):
    with serving(served(event_log)) as client:
        logs = {
            LONG: [(4, 1, 10), (3, 0.5, 9)],
            "7": [("5", "2", "3"), ("new", 1, 2.5)],
            "ann": [(9, 0.25, 1)],
        }
        rows = {
            user: [
                {"user": user, "item": item, "stars": stars, "at": at} for item, stars, at in log
            ]
            for user, log in logs.items()
        }
        together = client.answer([row for log in rows.values() for row in log])
        for user, log in rows.items():
            wanted = client.answer(log)
            assert {record["user"] for record in wanted} == {user}
            assert_same_records([record for record in together if record["user"] == user], wanted)
        answer = client.answer(as_csv(rows[LONG]), "text/csv")
        assert_same_records(answer, client.answer(rows[LONG]))


def test_items(items):
    with serving(served(items)) as client:
        row = {"id": LONG, "v": [1, 0], "price": 1, "tags": [1], "count": 2, "unused": 1}
        rows = [
            row,
            row | {"id": "7", "v": [0.5, 0.1], "price": None, "tags": [1, 1, 1], "count": 3.0},
            row | {"id": 7, "price": "0.5", "unused": None},
            {"id": "x", "v": [0, 0], "tags": [], "count": 0},
        ]
        alone = assert_independent(client, rows)
        assert repeated(alone, "id") == [repr(row["id"]) for row in rows]
        assert_same_records(client.answer(as_csv(rows[::2]), "text/csv"), alone[0] + alone[2])
        problems = {"v": [1], "count": 0.5, "price": 1e39, "tags": ["many"]}
        for name, value in problems.items():
            assert f"The model reads '{name}'" in client.refusal([row, row | {name: value}])
    saved = raydata.load_model("m@staging", items)
    with pytest.raises(raydata.InputError, match=r"'v'.*float32"):
        saved.predict({name: [value] for name, value in (row | {"v": [np.inf, 0]}).items()})
