"""What a sweep stores: its models, which name raydata's code, and its trials."""

import json
import math
import threading
from datetime import date

import pytest
from helpers import ingest
from raydata.sweeps.search.trainable import Search
from sklearn.tree import DecisionTreeClassifier
from sweep_cases import tree, write_rows

import raydata
from raydata.core.cluster.pool import SerializedFunction
from raydata.core.config.yaml_text import Located
from raydata.sweeps.registry.pickles import RENAMED, ModelUnpickler
from raydata.sweeps.search.searcher import SearchState
from raydata.sweeps.search.tuning import RaydataTrial
from raydata.sweeps.space import grid_points
from raydata.sweeps.train.trials import Goal, SweepContext

#: Every name that a model's parameters, maps and functions, or a file written against the public
#: API, could put into a pickle of the first release.
RELEASED = {
    "api": "ingest load_model open predict sweep verify",
    "core.config": "Config",
    "core.errors": "ConfigError InputError LoaderTimeoutError RaydataError RunError StateError "
    "StorageError StoreError",
    "core.functions": "Unavailable",
    "core.loader": "Loader",
    "core.shards": "Shards",
    "core.store": "Store",
    "core.yaml_text": "Located",
    "formats.options": "TextOptions",
    "graphs.config": "GraphConfig",
    "graphs.store": "GraphStore",
    "models.clips": "ClipClassifier",
    "models.mlp": "MLP",
    "models.relational": "RelationalModel",
    "models.sage": "GraphSAGE",
    "models.sasrec": "SASRec",
    "relations.batch": "TrainingBatch",
    "relations.config": "RelationsConfig",
    "relations.decoders": "EdgeDecoder",
    "relations.metrics": "auroc average_precision filtered_mrr",
    "relations.store": "RelationStore",
    "sequences.batches": "ItemData ItemTextData LabelFunctionOutput SequentialModelInputData "
    "SequentialModuleLabelData",
    "sequences.config": "EventsConfig ItemsConfig Labels SequencesConfig TokenizerConfig",
    "sequences.store": "ItemStore SequenceStore",
    "sweeps.config": "SweepConfig",
    "sweeps.saved": "SavedModel _OwnShards",
    "tables.config": "TableConfig",
    "tables.preprocessing": "Preprocessing",
    "tables.store": "TableStore",
    "video.config": "VideoConfig",
    "video.store": "VideoStore",
}


def named(module, name):
    return ModelUnpickler(f"c{module}\n{name}\n.".encode()).load()


@pytest.mark.slow
def test_every_name_that_a_released_pickle_can_hold_is_found():
    for module, names in RELEASED.items():
        for name in names.split():
            found = named(f"raydata.{module}", name)
            assert callable(found)
            if name in raydata.__all__:
                assert found is getattr(raydata, name)
    assert named("raydata.core.yaml_text", "Located") is Located


def test_a_module_that_a_function_used_is_found_where_it_is_now():
    for old, new in RENAMED.items():
        if ":" not in old:
            call = f"cray.cloudpickle.cloudpickle\nsubimport\n(V{old}\ntR."
            assert ModelUnpickler(call.encode()).load().__name__ == new


def test_a_model_of_a_later_format_is_refused():
    files = {"model.json": json.dumps({"format_version": 4}).encode()}
    with pytest.raises(raydata.StoreError, match="saved model of format version 4"):
        raydata.SavedModel(files)


def test_a_trial_is_reused_only_if_all_that_it_depends_on_is_known_to_be_the_same(tmp_path):
    data = ingest(write_rows(tmp_path / "rows.csv"), tmp_path / "store")

    def trial_with(value):
        config = raydata.SweepConfig(name="m", data={}, model_search_space={"t": tree(x=[value])})
        context = SweepContext(data, config, Goal("accuracy", "max"), None, str(tmp_path))
        state = SearchState(context, {"t": dict})
        return state.trial_at(next(grid_points(config.space))).id, state.warnings

    first = trial_with(date(2020, 1, 1))
    assert first == trial_with(date(2020, 1, 1)) != trial_with(date(2020, 1, 2))
    assert not first[1]
    local = threading.local()
    (one, (warning,)), (other, _) = trial_with(local), trial_with(local)
    assert one != other
    assert "cannot be fingerprinted" in warning


def test_an_actor_whose_trial_tune_gave_to_another_leaves_that_trial_alone(tmp_path):
    data = ingest(write_rows(tmp_path / "rows.csv") | {"val_size": 0.2}, tmp_path / "store")
    config = raydata.SweepConfig(name="m", data={}, model_search_space={"t": tree()})
    context = SweepContext(data, config, Goal("accuracy", "max"), None, str(tmp_path))
    search = Search(context, {"t": DecisionTreeClassifier}, str(tmp_path / "scratch"), math.inf)
    ticket = json.dumps(["first", "t", {}])
    late, chosen = (RaydataTrial.__new__(RaydataTrial) for _ in range(2))
    late.setup({"trial": ticket}, SerializedFunction(search))
    late.cleanup()
    assert not (tmp_path / "trials").exists()
    chosen.setup({"trial": ticket}, SerializedFunction(search))
    assert chosen.step()["done"] and search.trial_of(ticket).read().status == "done"
