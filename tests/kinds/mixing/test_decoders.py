"""However many sources there are, whoever decodes them has one decoder's process."""

import psutil
import pytest
from footage import write_video
from helpers import descendants, epoch, ingest, plain

import raydata
from raydata.core.cluster import dispatcher

DECODER = "raydata.core.cluster.isolation"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")
    for seed in range(2):
        write_video(folder / f"raw/{seed}.mp4", seed=seed)
    config = {"kind": "video", "index_paths": folder / "raw", "size": [16, 16], "clip_len": 2}
    store = ingest(config, folder / "store")
    return {f"skip {skip}": store.with_options(frame_skip=skip) for skip in range(1, 5)}


def test_the_sources_of_a_mix_share_a_decoder_and_keep_their_own_pixels(sources):
    before = set(descendants(DECODER))
    with raydata.Loader(raydata.mix(sources), 8, shuffle=False, num_actors=0) as loader:
        (batch,) = loader
        assert len(set(descendants(DECODER)) - before) == 1
    alone = [
        clip for store in sources.values() for clip in epoch(store, 2, shuffle=False)[0]["video"]
    ]
    assert plain(list(batch["video"])) == plain(alone)


@pytest.mark.slow
def test_an_actor_has_one_decoder_for_all_of_its_loaders(sources, cluster):
    def count_decoders(sample, rng):
        return sample | {"decoders": len(psutil.Process().children())}

    stores = [raydata.mix(sources), sources["skip 1"]]
    dispatcher.stop()
    options = {"transform": count_decoders, "num_actors": 1}
    with (
        raydata.Loader(stores[0], 2, **options) as mixed,
        raydata.Loader(stores[1], 2, **options) as single,
    ):
        for _ in range(3):
            batches = [*mixed, *single]
    assert {count for batch in batches for count in batch["decoders"].tolist()} == {1}
    with raydata.Loader(stores[0], 2, num_actors=0) as loader:
        loader.set_epoch(2)
        assert [plain(batch["video"]) for batch in loader] == [
            plain(batch["video"]) for batch in batches[:4]
        ]
