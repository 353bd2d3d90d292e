"""Pickles of the first release name raydata's code by where it was then."""

import pytest

import raydata
from raydata.core.config.yaml_text import Located
from raydata.sweeps.registry.unpickling import MOVED, unpickle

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
    return unpickle(f"c{module}\n{name}\n.".encode())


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
    for old, new in MOVED.items():
        if ":" not in old:
            call = f"cray.cloudpickle.cloudpickle\nsubimport\n(V{old}\ntR."
            assert unpickle(call.encode()).__name__ == new
