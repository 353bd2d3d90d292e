"""A release's stores, loader states and documented names keep working, with the same batches."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from compatibility import observe, surface
from compatibility.released import FOLDER, RELEASES, expected, needs_here, recorded_names, unpack
from helpers import ingest

import raydata

pytestmark = [needs_here, pytest.mark.usefixtures("spare_decoder", "no_report_page")]
every_store = pytest.mark.parametrize(("release", "name"), recorded_names("stores", "stores"))

PIXELS = ("batch.video", "batch.obs.a", "batch.obs.b", "image", "img")
#: This release let held-out edges pass messages here, so only the seeds are as they were.
CORRECTED = {
    ("229d825", "graph-edges"): ("batch.input_id", "batch.batch_size", "batch.edge_label_index")
}
#: A new store has another codec for these, and so other pixels. A released store keeps its own.
RECODED = {"video-compact", "video-tars-compact", "episodes-compact"}
#: Releases parted edges from their mirrors here, so only their own stores keep those splits.
HASHED_OTHERWISE = {("relations", "fresh")}
#: What the changelog says to set, for the sources that are refused or read otherwise today.
UPGRADE_STEPS = {"video-segments": ["on_overlap=keep"]}
#: Each has its upgrade step in the changelog.
CHANGED_DEFAULTS = {
    "episodes config.max_bad_fraction",
    "graph config.keep_ids",
    "items config.keep_ids",
    "relations config.keep_ids",
    "sequences config.events.tie_break",
    "sequences config.keep_ids",
    "sequences config.min_sequence_length",
    "video config.max_bad_fraction",
    "video config.max_file_bytes",
    "video config.min_file_bytes",
    "video config.on_short",
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return {
        release: unpack(release, "stores", tmp_path_factory.mktemp(release)) for release in RELEASES
    }


@pytest.fixture(scope="module")
def content_ids(unpacked):
    """As the releases wrote them, before any test ingests into their stores."""
    return {
        (release, manifest.parent.name): json.loads(manifest.read_text())["content_id"]
        for release, folder in unpacked.items()
        for manifest in folder.glob("stores/*/manifest.json")
    }


@pytest.fixture
def here(release, unpacked, monkeypatch):
    monkeypatch.chdir(unpacked[release])
    return Path(observe.HERE)


def comparable(release, name, digests):
    if (release, name) in CORRECTED:
        return {field: digests[field] for field in CORRECTED[release, name]}
    if expected(release, "stores")["codecs"] == observe.CODECS:
        return digests
    return {
        field: digest
        for field, digest in digests.items()
        if not any(marker in field for marker in PIXELS)
    }


def assert_replays(data, release, name, section="stores"):
    loaders = observe.loaders_of(data)
    records = expected(release, "stores")[section][name]
    assert loaders.keys() == records.keys()
    for title, recorded in records.items():
        with raydata.Loader(data, num_actors=0, **loaders[title]) as loader:
            loader.load_state_dict(recorded["state"])
            batches = comparable(release, name, observe.following_batches(loader))
        assert batches == comparable(release, name, recorded["batches"]), title


@every_store
def test_a_released_store_opens_and_its_states_resume(release, name, here):
    assert raydata.verify(here / "stores" / name) == []
    assert_replays(raydata.open(here / "stores" / name), release, name)


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_store_keeps_the_defaults_of_its_day(release, here, tmp_path):
    released = raydata.open(here / "stores/video").config
    assert (released.on_short, released.max_bad_fraction) == ("reject", 0.5)
    today = raydata.open(ingest(here / "sources/video.yaml", tmp_path).uri).config
    assert (today.on_short, today.max_bad_fraction) == ("pad", 0.02)


@pytest.mark.parametrize(("release", "name"), recorded_names("stores", "heads"))
def test_a_released_store_shows_the_same_ids_and_labels(release, name, here):
    columns = observe.first_rows(raydata.open(here / "stores" / name))
    assert columns.items() >= expected(release, "stores")["heads"][name].items()


@pytest.mark.parametrize(("release", "name"), recorded_names("stores", "in memory"))
def test_released_states_of_datasets_and_of_mixes_in_memory_resume(release, name, here):
    assert_replays(observe.IN_MEMORY[name](here), release, name, "in memory")


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["stores", "fresh"])
@every_store
def test_a_new_ingest_has_the_same_content_id_and_released_states_resume(
    release, name, folder, here, content_ids
):
    released = raydata.open(here / "stores" / name).splits
    overrides = UPGRADE_STEPS.get(name, ())
    data = ingest(here / f"sources/{name}.yaml", here / folder / name, overrides=overrides)
    if (name, folder) in HASHED_OTHERWISE:
        assert data.manifest["content_id"] != content_ids[release, name]
        assert (sum(data.splits.values()), raydata.verify(data.uri)) == (sum(released.values()), [])
        return
    assert data.manifest["content_id"] == content_ids[release, name]
    if name in RECODED and folder == "fresh":
        with pytest.raises(raydata.StateError):
            assert_replays(data, release, name)
    else:
        assert_replays(data, release, name)
    assert raydata.verify(data.uri) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(RECODED))
@pytest.mark.parametrize("release", RELEASES[-1:])
def test_a_released_compact_cache_is_built_again_with_the_same_pixels(release, name, here):
    for folder in (here / "stores" / name / "receipts").glob("cache*"):
        shutil.rmtree(folder)
    data = ingest(here / f"sources/{name}.yaml", here / "stores" / name)
    assert data.report["tasks"]["done"]
    assert_replays(data, release, name)


@pytest.mark.parametrize("release", RELEASES[-1:])
def test_every_documented_name_argument_key_default_and_flag_is_kept(release, here):
    stores = [raydata.open(folder) for folder in sorted((here / "stores").iterdir())]
    today = {fact.text for fact in surface.facts(stores)}
    promised = (FOLDER / release / "surface.txt").read_text().splitlines()
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    changed = {fact.partition(" is ")[0] for fact in promised if fact not in today}
    assert changed == CHANGED_DEFAULTS
    assert changed <= {fact.partition(" is ")[0] for fact in today if fact.endswith(" by default")}
    assert [option for option in changed if f"`{option.split('.')[-1]}`" not in changelog] == []


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["table", "table-parquet"])
def test_released_rows_keep_their_splits_when_a_column_is_added(
    release, name, tmp_path, monkeypatch
):
    def rows_by_split(data):
        return {split: data.head(999, split).select(columns).to_pylist() for split in data.splits}

    monkeypatch.chdir(unpack(release, "stores", tmp_path))
    released = raydata.open(Path(observe.HERE) / "stores" / name)
    columns = released.head().column_names
    source = Path(released.config.path)
    rows = pd.read_csv(source) if source.suffix == ".csv" else pd.read_parquet(source)
    rows.assign(new=rows.index / 7).to_parquet("later.parquet")
    data = ingest(
        released.manifest["config"] | {"kind": "table", "path": "later.parquet"}, released.uri
    )
    assert (data.version, data.feature_names[-1]) == (2, "new")
    assert rows_by_split(data) == rows_by_split(released)


@pytest.mark.parametrize("release", RELEASES)
def test_released_edges_keep_their_splits_and_their_new_mirrors_join_them(
    release, tmp_path, monkeypatch
):
    def splits_of(data):
        ids = data.node_ids().to_pylist()
        return {
            (ids[head], relation, ids[tail]): split
            for split in data.splits
            for (_, relation, _), ends in data.positives(split).items()
            for head, tail in ends.T.tolist()
        }

    def with_triples(triples):
        lines = ["\t".join(map(str, triple)) for triple in [("head", "relation", "tail"), *triples]]
        (tmp_path / "later.tsv").write_text("\n".join(lines))
        config = {"kind": "relations", "triples": tmp_path / "later.tsv", "ratios": [0.6, 0.2, 0.2]}
        return splits_of(ingest(config, store))

    monkeypatch.chdir(unpack(release, "stores", tmp_path))
    store = Path(observe.HERE) / "stores/relations"
    released = splits_of(raydata.open(store))
    assert with_triples(list(released)[1:]).items() < released.items()
    later = with_triples([*released, *((tail, "back", head) for head, _, tail in released)])
    assert released.items() < later.items()
    for head, _, tail in released:
        of_pair = {split for edge, split in released.items() if {head, tail} == {*edge[::2]}}
        assert later[tail, "back", head] in of_pair
