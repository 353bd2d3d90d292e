"""An option that would wrap round or exhaust memory is refused at once, with its limit."""

import pytest
from helpers import epoch, ingest
from kind_cases import table_config

import raydata
from raydata.cli.demo.data import write_episodes

HUGE = 2**63 - 1
VIEW = {"type": "rgb", "shape": [48, 48, 3]}
META = {"obs": {"top": VIEW}, "action": {"shape": [2]}}
#: No file is read before a config is checked, so none of these exists.
CONFIGS = {
    "video": {"index_paths": "none", "size": [8, 8]},
    "episodes": {"path": "none"},
    "mix": {"sources": {"a": "none"}},
    "graph": {"edges": "none"},
    "relations": {"triples": "none"},
    "table": {"path": "none", "target": "y"},
    "sequences": {"data_folder": "none", "user_id_field": "user"},
    "items": {"data_folder": "none", "item_id_field": "id"},
}


@pytest.mark.parametrize(
    ("kind", "options", "limit"),
    [
        ("video", {"size": [10**6, 8]}, "16384"),
        ("video", {"cache_size": [8, HUGE]}, "16384"),
        ("video", {"clip_len": 10**12}, "1048576"),
        ("video", {"frame_skip": HUGE}, "1048576"),
        ("video", {"clips_per_video": HUGE}, "1048576"),
        ("video", {"fps": 1e-320}, "0.000001"),
        ("video", {"source_fps": 1e300}, "1000000000"),
        ("video", {"size": [16000, 16000]}, "4 GiB. Lower `clip_len` or `size`"),
        ("video", {"size": [224, 224], "clip_len": 10**6}, "4 GiB"),
        ("video", {"size": [224, 224], "crops_per_clip": 10**6}, "4 GiB. Lower `crops_per_clip`"),
        ("video", {"size": [224, 224], "clips_per_read": 10**6}, "4 GiB. Lower `clips_per_read`"),
        ("video", {"size": None, "shape_meta": META | {"action": {"shape": [HUGE]}}}, "4 GiB"),
        ("episodes", {"offsets": {"action": [0, HUGE]}}, "1000000000"),
        ("episodes", {"offsets": {"action": [-HUGE]}}, "-1000000000"),
        ("episodes", {"size": [10**6, 10**6]}, "16384"),
        ("episodes", {"shape_meta": META, "clip_len": 10**12}, "1048576"),
        ("episodes", {"shape_meta": META, "frame_skip": HUGE}, "1048576"),
        ("episodes", {"shape_meta": META | {"obs": {"a": VIEW | {"shape": [1, 10**6]}}}}, "16,384"),
        ("mix", {"epoch_samples": HUGE}, "1000000000000"),
        ("mix", {"schedule": {10**400: {"a": 1}}}, "1000000000000"),
        ("graph", {"num_negatives": 10**12}, "1048576"),
        ("graph", {"num_negatives": 1, "num_eval_negatives": 10**12}, "1048576"),
        ("graph", {"num_neighbors": [10**30]}, str(HUGE)),
        ("graph", {"nodes": {"count": 10**12}}, "4294967296"),
        ("graph", {"threads": 10**6}, "4096"),
        ("relations", {"num_negatives": 10**12}, "1048576"),
        ("sequences", {"sequence_length": 10**12}, "1048576"),
        ("sequences", {"num_negatives": 10**12}, "1048576"),
        ("sequences", {"num_negatives": 10**6, "sequence_length": 10**4}, "4 GiB"),
        ("sequences", {"subsequences_per_row": HUGE}, "1048576"),
        ("sequences", {"window_stride": 10**30}, "1048576"),
        ("sequences", {"beam_width": HUGE}, "1048576"),
        ("sequences", {"num_placeholder_tokens_map": {"items": HUGE}}, "4294967296"),
        ("sequences", {"events": {"item_field": "item", "k_core": 10**30}}, "1000000000000"),
        ("items", {"oov_token": 10**30}, str(HUGE)),
        ("items", {"tokenizer_config": {"tokenizer": "none", "max_length": HUGE}}, "1048576"),
        ("items", {"semantic_ids": {"levels": 1, "codes": 2**60}}, "1048576"),
        ("video", {"augment": {"random_resized_crop": True, "ratio": [1, 1e300]}}, "16384"),
        ("table", {"id_columns": {"a": 10**30}}, str(HUGE)),
        ("table", {"text": {"skip_rows": 10**12}}, "10000000"),
    ],
)
def test_a_huge_option_is_refused_before_anything_is_read(kind, options, limit, tmp_path):
    with pytest.raises(raydata.ConfigError, match=limit):
        ingest({"kind": kind} | CONFIGS[kind] | options, tmp_path / "store")


def test_steps_far_away_are_the_last_one_or_are_refused(tmp_path, no_report_page):
    config = {"kind": "episodes", "path": write_episodes(str(tmp_path / "raw"), 1)}
    data = ingest(config, tmp_path / "store")
    (batch,) = epoch(data.with_options(offsets={"action": [0, 10**9]}), 20, shuffle=False)
    assert batch["action"][:, 1].tolist() == [batch["action"][-1, 0].tolist()] * 20
    for options, limit in (
        ({"delta_timestamps": {"action": [0, 1e300]}}, "1,000,000,000 steps"),
        ({"size": [16000, 16000], "offsets": {data.cameras[0]: list(range(6))}}, "4 GiB"),
        ({"shape_meta": META, "clip_len": 10**6}, "4 GiB"),
    ):
        with pytest.raises(raydata.ConfigError, match=limit):
            data.with_options(**options)


def test_a_batch_size_far_above_the_data_costs_nothing(tmp_path, no_report_page):
    data = ingest(table_config(tmp_path), tmp_path / "store")
    (batch,) = epoch(data, 10**12, drop_last=False)
    assert len(batch["target"]) == 45
    with pytest.raises(raydata.ConfigError, match="4,096"):
        ingest(table_config(tmp_path), tmp_path / "store", num_actors=10**6)


def test_a_mix_refuses_to_replay_for_hours():
    data = raydata.mix({"a": raydata.from_dataset([1, 2])}, epoch_samples=10**12)
    with raydata.Loader(data, 2, num_actors=0) as loader:
        assert sorted(next(iter(loader))[0].tolist()) == [1, 2]
        loader.set_epoch(1)
        with pytest.raises(raydata.ConfigError, match="at most 1,000,000,000"):
            next(iter(loader))


@pytest.mark.parametrize(
    ("option", "limit"),
    [
        ("global_batch_size", 10**12),
        ("world_size", 1 << 20),
        ("num_actors", 4096),
        ("cpus_per_actor", 4096),
        ("prefetch_batches", 4096),
        ("timeout", 10**9),
    ],
)
def test_a_huge_option_of_the_loader_is_refused(option, limit):
    options = {"global_batch_size": 1, "drop_last": False, option: HUGE}
    with pytest.raises(
        raydata.ConfigError, match=f"{option}: should be less than or equal to {limit}"
    ):
        raydata.Loader(raydata.from_dataset([1, 2]), **options)


def test_the_last_epoch_loads_and_a_later_one_is_refused():
    with raydata.Loader(raydata.from_dataset([1, 2]), 2, num_actors=0) as loader:
        loader.seek(2**62)
        assert sorted(next(iter(loader)).tolist()) == [1, 2]
        for move in (loader.seek, loader.set_epoch):
            with pytest.raises(raydata.ConfigError, match="past the limit"):
                move(2**64)
