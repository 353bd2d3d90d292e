"""A warm start's weights follow their ids, and it is not judged on what they have learned."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sweep_cases import family, sweep, tree, write_rows
from sweeps.test_promotion import relations, save_edges
from sweeps.test_refit import events

import raydata
from raydata.sweeps.train.trials import encode_checkpoint
from raydata.sweeps.train.warm_start import WarmStart, WeightMover
from raydata.tasks.objective import Renumbering

MLP = {"mlp": family("raydata.models", "MLP", hidden=8)}


def frozen(model, **grid):
    return {"m": family("raydata.models", model, lr=0, **grid)}


@st.composite
def renumberings(draw, role):
    count = draw(st.integers(2, 5))
    kept = draw(st.permutations(range(count)))[draw(st.integers(0, 1)) :]
    places = draw(st.permutations([*kept, *[-1] * draw(st.integers(0, 2))]))
    return Renumbering(name=role, role=role, places=np.array(places), earlier_count=count)


@given(renumberings("ids"), renumberings("features"), renumberings("classes"), st.integers(2, 6))
def test_a_moved_model_scores_what_it_knew_as_before(ids, features, classes, hidden):
    """Also where a hidden width, or another numbering, happens to have the same size."""

    def network(size_of):
        layers = {
            "embedding": torch.nn.Embedding(size_of(ids), 3),
            "first": torch.nn.Linear(size_of(features) + 3, hidden),
            "last": torch.nn.Linear(hidden, size_of(classes)),
        }
        return torch.nn.ModuleDict(layers)

    def scores(model, number, values):
        inputs = torch.cat([values, model["embedding"].weight[number]])
        return model["last"](model["first"](inputs).tanh())

    old = network(lambda entry: entry.earlier_count)
    new = network(lambda entry: len(entry.places))
    mover = WeightMover(new, [classes, features, ids], ids_last=False)
    theirs = old.state_dict()
    new.load_state_dict(
        {key: mover.move(key, theirs[key], now) for key, now in new.state_dict().items()}
    )
    is_known = features.places >= 0
    values = torch.randn(len(is_known)) * torch.tensor(is_known)
    values_then = torch.zeros(features.earlier_count)
    values_then[features.places[is_known]] = values[is_known]
    columns = np.flatnonzero(classes.places >= 0)
    for number in np.flatnonzero(ids.places >= 0):
        expected = scores(old, ids.places[number], values_then)[classes.places[columns]]
        torch.testing.assert_close(scores(new, number, values)[columns], expected)


@pytest.mark.slow
def test_one_command_starts_cold_and_says_so_until_its_alias_has_a_torch_model(tmp_path):
    rows = write_rows(tmp_path / "rows.csv")
    out = tmp_path / "out"
    options = {"warm_start": "m@staging", "epochs": 1, "min_gain": -1}
    first = sweep(rows, out, MLP | {"t": tree(max_depth=1)}, **options)
    assert "m@staging does not exist yet, so training starts cold" in first["warnings"]
    assert first["best"]["family"] == "t"
    second = sweep(rows, out, MLP, **options)
    assert second["warnings"] == ["m@staging is an estimator, so training starts cold"]
    third = sweep(rows, out, frozen("MLP", hidden=8), **options)
    assert third["metrics"] == second["metrics"] and not third["warnings"]
    with pytest.raises(raydata.ConfigError, match="has no alias or version '9'"):
        sweep(rows, out, MLP, warm_start="m@9")


@pytest.mark.slow
@pytest.mark.parametrize("store", ["store", "another"])
def test_a_table_s_weights_follow_its_ids_categories_and_classes(store, tmp_path):
    rng = np.random.default_rng(0)

    def day(name, users, colours, labels):
        values = {"user": users, "colour": colours, "label": labels, "shop": range(len(users))}
        frame = pd.DataFrame({key: rng.choice(values[key], 400) for key in values})
        frame.assign(x=rng.normal(size=400)).to_csv(tmp_path / "rows" / name, index=False)
        config = {"kind": "table", "path": tmp_path / "rows", "target": "label", "split": "hash"}
        return config | {"id_columns": ["user", "shop"]}

    (tmp_path / "rows").mkdir()
    out = tmp_path / "out"
    data = day("1.csv", ["u3", "u5", "u7"], ["red", "green"], ["cat", "dog"])
    sweep(data, out, {"m": family("raydata.models", "MLP", lr=0.05)}, epochs=2)
    data = day("2.csv", ["u1", "u4", "u5", "u6"], ["blue", "red"], ["ant", "cat", "dog"])
    sweep(data, out, frozen("MLP"), epochs=1, warm_start="m@1", store=out / store)

    known = pd.read_csv(tmp_path / "rows/1.csv")
    then, now = (raydata.load_model(f"m@{number}", out).predict(known) for number in (1, 2))
    odds = [np.divide(table["probability_cat"], table["probability_dog"]) for table in (then, now)]
    assert np.ptp(odds[0]) > 0.1
    np.testing.assert_allclose(odds[1], odds[0], rtol=1e-4)


@pytest.mark.slow
def test_the_vectors_of_items_follow_them_into_a_store_with_other_numbers(tmp_path):
    out = tmp_path / "out"
    config = events(tmp_path, split="leave_one_out")
    sweep(config, out, {"m": family("raydata.models", "SASRec", dim=8)}, epochs=1)
    log = pd.read_csv(tmp_path / "log.csv")
    log.replace({"item": {7: 0, 8: 50, 99: 51}}).to_csv(tmp_path / "log.csv", index=False)
    sweep(config, out, frozen("SASRec", dim=8), epochs=1, warm_start="m@1", store=out / "other")

    def vectors(number):
        saved = raydata.load_model(f"m@{number}", out)
        ids = [*saved.data.id_map(), "mask"]
        return dict(zip(ids, saved.model.items.weight.tolist(), strict=True))

    then, now = vectors(1), vectors(2)
    assert list(then).index("3") != list(now).index("3")
    assert all(now[item] == then[item] for item in then.keys() & now.keys())
    assert now["0"] not in then.values()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["graph", "relations"])
def test_the_vectors_of_nodes_follow_them_into_a_store_with_other_numbers(kind, tmp_path):
    out = tmp_path / "out"
    if kind == "graph":
        config = {"kind": "graph", "edges": save_edges(tmp_path), "num_negatives": 1}
        path, row, space = config["edges"], "a,n1\n", frozen("GraphSAGE", hidden=4)
    else:
        config = relations(tmp_path)[0]
        path, row, space = config["triples"], "a,n1,likes\n", frozen("RelationalModel", dim=4)
    sweep(config, out, space, epochs=1)
    header, *rows = path.read_text().splitlines(keepends=True)
    path.write_text("".join([header, row, *rows]))
    sweep(config, out, space, epochs=1, seed=1, warm_start="m@1", store=out / "other")

    def vectors(number):
        saved = raydata.load_model(f"m@{number}", out)
        model = saved.model
        weights = model.embeddings["0"].weight[1:] if kind == "graph" else model.nodes
        return dict(zip(saved.data.node_ids().to_pylist(), weights.tolist(), strict=True))

    then, now = vectors(1), vectors(2)
    assert next(iter(now)) == "a" and {node: now[node] for node in then} == then


@pytest.mark.slow
def test_no_gate_counts_the_rows_of_val_that_a_warm_start_has_learned(tmp_path):
    out = tmp_path / "out"
    rows = write_rows(tmp_path / "rows.csv", 1000) | {"drop_columns": []}
    first = sweep(rows, out, MLP, epochs=1)
    learned = set(raydata.open(first["store"]).head(999, "train")["key"].to_pylist())
    for source in ("m@1", "m@2"):  # the second has inherited them
        options = {"warm_start": source, "min_val_accuracy": 0.01, "min_gate_samples": 999}
        report = sweep(rows | {"split_seed": 1}, out, MLP, epochs=1, **options)
        val = set(raydata.open(report["store"]).head(999, "val")["key"].to_pylist())
        assert 0 < report["scored"]["val"] == len(val - learned) < len(val)
        assert f"rests on {len(val - learned)} samples" in report["gates"][0]["reason"]


@pytest.mark.slow
def test_a_warm_start_whose_rows_cannot_be_known_again_is_not_promoted_after_a_new_deal(tmp_path):
    out = tmp_path / "out"
    rows = write_rows(tmp_path / "rows.csv")
    sweep(rows, out, MLP, epochs=1)
    path = tmp_path / "rows.csv"
    path.write_text(path.read_text().replace("key,a,b", "key,a,renamed"))
    report = sweep(rows | {"split_seed": 1}, out, MLP, epochs=1, warm_start="m@1", name="tuned")
    assert not report["promoted"] and "may have trained on `test`" in report["decision"]["reason"]


@pytest.mark.slow
def test_samples_that_were_gone_for_a_day_still_count_as_seen(tmp_path):
    out = tmp_path / "out"
    config = relations(tmp_path)[0]
    space = frozen("RelationalModel", dim=4)
    triples = pd.read_csv(config["triples"])

    def day(rows, number, **options):
        """Returns the report, and the triples of `test` and of the other splits."""
        rows.to_csv(config["triples"], index=False)
        store = out / f"store{number}"
        report = sweep(config | {"seed": number}, out, space, epochs=1, store=store, **options)
        data = raydata.open(store)
        by_split = {
            split: {tuple(row.values()) for row in data.head(999, split).to_pylist()}
            for split in data.splits
        }
        return report, by_split["test"], by_split["train"] | by_split["val"]

    _, _, first = day(triples, 1)
    _, _, second = day(triples[:150], 2, warm_start="m@1")
    report, test, _ = day(triples, 3, warm_start="m@2")
    assert report["scored"]["test"] == len(test - first - second) > 0


class SpareRows(torch.nn.Module):
    """None of its weights for ids has a row for each and no more."""

    def __init__(self):
        super().__init__()
        self.roomy = torch.nn.Embedding(20, 3)
        self.hashed = torch.nn.Embedding(2, 3)
        self.bias = torch.nn.Parameter(torch.randn(7))
        self.hidden = torch.nn.Linear(3, 16)
        self.scores = torch.nn.Linear(16, 20)


@pytest.mark.parametrize("places", [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0]])
def test_no_id_starts_with_another_s_weights_in_a_table_of_another_size(places, tmp_path):
    data = SimpleNamespace(manifest={"content_id": "today"})
    ids = Renumbering(name="the users", role="ids", places=np.array(places), earlier_count=5)
    old = SpareRows().state_dict()
    start = WarmStart("m@1", "weights", ids_last=False)
    start.prepare(str(tmp_path), encode_checkpoint({"model": old}), data, [ids])
    model = SpareRows()
    warnings = start.load_into(model, str(tmp_path), data, "m")
    copied = {key for key, weight in model.state_dict().items() if torch.equal(weight, old[key])}
    if ids.keeps_numbers:
        assert copied == old.keys() and not warnings
    else:
        assert copied == {"hidden.weight", "hidden.bias"}
        assert "start fresh, as they may go with the users" in warnings[0]


def test_a_norm_of_the_inputs_follows_features_that_changed_places():
    def network():
        return torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1)).eval()

    old = network()
    old[0].running_mean += torch.tensor([1.0, 20.0, 300.0])
    places = np.array([2, 0, 1])
    features = Renumbering(name="features", role="features", places=places, earlier_count=3)
    new = network()
    mover = WeightMover(new, [features], ids_last=False)
    theirs = old.state_dict()
    new.load_state_dict(
        {key: mover.move(key, theirs[key], now) for key, now in new.state_dict().items()}
    )
    values = torch.randn(4, 3)
    torch.testing.assert_close(new(values[:, places]), old(values))
