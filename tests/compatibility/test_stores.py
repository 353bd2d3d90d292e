"""A release's stores, loader states and public names keep working, with the same batches."""

import contextlib
import platform
from pathlib import Path

import av
import pytest
from compatibility import observe
from compatibility.released import read, unpack
from helpers import ingest

import raydata

STORES = read("stores.tar.xz", "expected.json")
SAME_CODECS = STORES["codecs"] == [av.__version__, platform.machine()]
PIXELS = ("batch.video", "batch.obs.a", "batch.obs.b")
#: The release let held-out edges pass messages here, so only the seeds are as they were.
CORRECTED = {"graph-edges": ("batch.input_id", "batch.batch_size", "batch.edge_label_index")}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    if not Path(observe.HERE).exists():
        pytest.skip(f"the recorded stores find their sources through {observe.HERE}")
    with contextlib.chdir(unpack("stores.tar.xz", tmp_path_factory.mktemp("stores"))):
        yield Path(observe.HERE)


def comparable(store, digests):
    """Another FFmpeg, or another processor, may round pixels differently."""
    if store in CORRECTED:
        return {name: digests[name] for name in CORRECTED[store]}
    return {name: digest for name, digest in digests.items() if SAME_CODECS or name not in PIXELS}


def assert_replays(data, name):
    loaders = observe.loaders_of(data)
    assert loaders.keys() == STORES["stores"][name].keys()
    for title, recorded in STORES["stores"][name].items():
        with raydata.Loader(data, num_actors=0, **loaders[title]) as loader:
            loader.load_state_dict(recorded["state"])
            batches = observe.following_batches(loader)
        assert comparable(name, batches) == comparable(name, recorded["batches"]), title


@pytest.mark.parametrize("name", STORES["stores"])
def test_a_released_store_opens_and_its_states_resume(name, stores):
    assert raydata.verify(stores / "stores" / name) == []
    assert_replays(raydata.open(stores / "stores" / name), name)


@pytest.mark.parametrize("folder", ["stores", "fresh"], ids=["old store", "fresh folder"])
@pytest.mark.parametrize("name", STORES["stores"])
def test_released_states_resume_after_a_new_ingest(name, folder, stores):
    data = ingest(stores / f"sources/{name}.yaml", stores / folder / name)
    assert_replays(data, name)
    assert raydata.verify(data.uri) == []


def test_every_released_name_argument_key_default_and_flag_is_kept(stores):
    opened = [raydata.open(stores / "stores" / name) for name in STORES["stores"]]
    today = observe.surface(observe.instances(opened))
    assert sorted(set(read("stores.tar.xz", "surface.json")) - today) == []
