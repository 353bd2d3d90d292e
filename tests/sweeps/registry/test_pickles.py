"""How saved models name raydata's code, and how those of earlier releases find it."""

import json
import pickle
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from serving_cases import names_in
from sweep_models import Pretrained

import raydata
from raydata import ext, models
from raydata.core.config.parameters import Filled
from raydata.core.config.yaml_text import Located
from raydata.sweeps.registry import pickles
from raydata.sweeps.registry.pickles import ModelUnpickler

#: Every name that a model's parameters, maps and functions, or a file written against the public
#: API, could put into a pickle of 229d825.
FIRST_RELEASED = {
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
#: The same for c71c693, where it had a name in another module or a new name.
SECOND_RELEASED = {
    "api": "list_versions promote roll_back",
    "core.config.base": "Config",
    "core.config.functions": "Unavailable",
    "core.config.yaml_text": "Located",
    "core.errors": "BadSample",
    "core.io.listing": "expand",
    "core.io.storage": "File read_bytes",
    "core.kind": "Kind",
    "core.loader.cursor": "Loader",
    "core.loader.recovery": "load_or_replace",
    "core.loader.tensors": "stack to_torch",
    "core.order.hashing": "digest",
    "core.order.positions": "BatchSlice EpochSpec Shuffle Stream positions_of",
    "core.source": "BatchSource LoadStats SampleSource Source",
    "core.store.base": "Built Store",
    "core.store.figures": "Bars HeatMap Pictures",
    "core.store.ingestion": "Ingestion Task",
    "core.store.shards": "Shard Shards",
    "datasets.store": "from_dataset",
    "episodes.config": "EpisodesConfig",
    "episodes.store": "EpisodeStore",
    "mixing.config": "MixConfig",
    "mixing.store": "MixStore mix",
    "models.policy": "BehaviourCloning",
    "models.semantic": "SemanticSASRec",
    "objectives.base": "Incomparable Objective",
    "objectives.jobs": "Column Job TrainedModel",
    "objectives.supervised": "Supervised",
    "starter": "Evidence Line Preview Proposal Starter",
    "sweeps.registry.saved": "SavedModel _OwnShards",
}
PUBLIC = {name: package for package in (models, ext, raydata) for name in package.__all__}


def loads(content):
    return ModelUnpickler(content).load()


def named(module, name):
    return loads(f"c{module}\n{name}\n.".encode())


def module_named(module):
    return loads(f"cray.cloudpickle.cloudpickle\nsubimport\n(V{module}\ntR.".encode())


@pytest.mark.parametrize("released", [FIRST_RELEASED, SECOND_RELEASED], ids=["229d825", "c71c693"])
def test_every_name_that_a_released_pickle_can_hold_is_found(released):
    for module, names in released.items():
        for name in names.split():
            definition = named(f"raydata.{module}", name)
            assert callable(definition)
            if name in PUBLIC:
                assert definition is getattr(PUBLIC[name], name)
    assert named("raydata.core.yaml_text", "Located") is Located


def test_a_name_is_enough_to_find_a_class():
    sources = (path.read_text() for path in Path(raydata.__file__).parent.rglob("*.py"))
    names = Counter(name for text in sources for name in re.findall(r"(?m)^class (\w+)", text))
    assert [name for name, count in names.items() if count > 1] == []
    assert names.keys() >= set(pickles.RENAMED.values())
    assert names.keys().isdisjoint(pickles.RENAMED)


def test_a_module_that_a_function_used_still_has_its_members():
    assert module_named("raydata.models") is models
    assert module_named("raydata.core.storage").read_bytes is ext.read_bytes
    assert module_named("raydata.core.yaml_text").Located is Located
    assert module_named("raydata.sequences").ItemData is raydata.ItemData
    assert not hasattr(module_named("raydata.sequences"), "absent")
    with pytest.raises(ModuleNotFoundError):
        module_named("no_such_package")


def test_a_public_class_or_function_is_written_as_users_import_it():
    for name, package in PUBLIC.items():
        definition = getattr(package, name)
        if getattr(definition, "__name__", None) != name:  # an alias of a type
            continue
        content = pickles.dumps(definition, {})
        assert names_in(content) == {f"{package.__name__}:{name}"}
        assert pickle.loads(content) is definition


def test_text_from_a_config_is_plain_unless_it_names_a_variable(monkeypatch):
    monkeypatch.setenv("PLACE", "here")
    content = pickles.dumps([Located("gini"), Filled("${PLACE}", "place", False)], {})
    assert names_in(content) == {"raydata:Filled"}
    monkeypatch.setenv("PLACE", "there")
    assert [(type(text), text) for text in loads(content)] == [(str, "gini"), (Filled, "there")]


def test_a_users_subclass_and_an_object_are_written_without_their_modules():
    class Wider(models.MLP):
        pass

    content = pickles.dumps([Wider, ext.Line("path", "a")], {})
    assert names_in(content) == {"raydata.models:MLP", "raydata.ext:Line"}
    subclass, line = loads(content)
    assert issubclass(subclass, models.MLP)
    assert line == ext.Line("path", "a")


def test_a_model_that_cannot_be_pickled_has_no_skeleton(tmp_path):
    file = tmp_path / "initial.pt"
    torch.save(torch.nn.Linear(4, 4).state_dict(), file)
    assert pickles.dump_skeleton(Pretrained(None, file), object())
    assert pickles.dump_skeleton(Pretrained(None, file, lock=True), object()) is None


def test_a_model_of_a_later_format_is_refused():
    files = {"model.json": json.dumps({"format_version": 4}).encode()}
    with pytest.raises(raydata.StoreError, match="saved model of format version 4"):
        raydata.SavedModel(files)
