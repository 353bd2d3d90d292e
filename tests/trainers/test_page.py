"""The examples of the trainers' page, as typed, on two ranks with real actors."""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import manual
import pytest
import ray
import torch
from bucket_cases import BUCKETS, config_of, write_footage
from footage import write_video
from helpers import ingest, plain

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/trainers.md"

RECORDING = """

import os

class Recorded(raydata.Loader):
    def __iter__(self):
        for batch in super().__iter__():
            name = f"{os.environ.get('EXAMPLE', 'any')}-{self.state_dict()['split']}-{self.rank}"
            torch.save(batch, os.path.join(FOLDER, f"{name}-{self.stats['batches']:02}.pt"))
            yield batch

FOLDER = os.path.dirname(os.path.abspath(__file__))
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for split, count in {"train": 8, "val": 9}.items():
        for number in range(count):
            path = folder / split / f"class{number % 2}" / f"{number}.mp4"
            write_video(path, 8, seed=100 * count + number)
    paths = {"index_paths": folder / "train", "val_index_paths": folder / "val"}
    return ingest({"kind": "video", "size": [32, 48], "clip_len": 2, **paths}, folder / "store")


@pytest.fixture
def common(store, tmp_path, monkeypatch):
    """Writes the page's files, with loaders that save their batches. Gives `common.py`'s names."""
    monkeypatch.chdir(tmp_path)
    Path("stores").mkdir()
    Path("stores/videos").symlink_to(store.uri)
    for text in manual.texts_of(PAGE, "python"):
        Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
    names = runpy.run_path("common.py")
    typed = Path("common.py").read_text()
    Path("common.py").write_text(typed.replace("raydata.Loader(", "Recorded(") + RECORDING)
    return names


def run(*arguments, **environment):
    environment = (
        os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""} | environment
    )
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


def seen(example, split, rank):
    return [torch.load(path) for path in sorted(Path().glob(f"{example}-{split}-{rank}-*.pt"))]


def assert_trained_as_one_process_would(common, example):
    loader = common["make_loader"](num_actors=0)
    expected = [batch["video"] for _ in range(2) for batch in loader]
    steps = zip(seen(example, "train", 0), seen(example, "train", 1), strict=True)
    assert plain([torch.cat([half["video"] for half in step]) for step in steps]) == plain(expected)


def torchrun(*script, ranks=2):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run("-m", "torch.distributed.run", *launch, *script)


def test_torchrun_with_a_loader_made_before_the_process_group(common):
    torchrun("with_torchrun.py")
    assert_trained_as_one_process_would(common, "any")


def test_accelerate_and_hugging_face(common, tmp_path):
    sizes = [4, 6, 2, 4, 4]
    buckets = [bucket | {"batch_size": size} for bucket, size in zip(BUCKETS, sizes, strict=True)]
    config = config_of(write_footage(tmp_path), buckets=buckets, cache="raw")
    ingest(config, tmp_path / "stores/buckets")
    torchrun(Path(__file__).with_name("two_ranks.py"))
    for example in ("accelerate", "transformers"):
        assert_trained_as_one_process_would(common, example)
    first, second = (json.loads(Path(f"report-{rank}.json").read_text()) for rank in (0, 1))
    assert first["ray"] == second["ray"]
    assert first["actors"] + second["actors"] == max(first["cpus"], 2)
    assert first["weights"] == second["weights"]
    assert first["restored"] == second["restored"] == [2, 0]


def test_a_tensor_parallel_model_trains_and_scores_as_in_one_process(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8}
    torch.manual_seed(0)
    config = LlamaConfig(num_hidden_layers=4, num_attention_heads=2, use_cache=False, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    torchrun(Path(__file__).with_name("tensor_parallel.py"), tmp_path, ranks=4)


def test_lightning_starts_its_ranks_after_the_loaders_are_made(common, cluster):
    printed = run("with_lightning.py", RAY_ADDRESS=ray.get_runtime_context().gcs_address)
    assert_trained_as_one_process_would(common, "any")
    assert len(seen("any", "val", 1)) == 2 + 2 * 3  # the sanity check, and two whole passes

    (checkpoint,) = Path().glob("lightning_logs/*/checkpoints/*.ckpt")
    weights = torch.load(checkpoint)["state_dict"]
    model = common["Model"]()
    model.load_state_dict({name: weights[f"model.{name}"] for name in ("weight", "bias")})
    batches = list(common["make_loader"]("val", num_actors=0))
    loss = model(*(torch.cat([batch[key] for batch in batches]) for key in ("video", "label")))
    logged = re.search(r"Validation loss: (\d\.\d+)", printed)[1]
    assert float(logged) == pytest.approx(loss["loss"].item(), rel=1e-5)


def test_ray_train_gets_a_pickled_loader(common, cluster):
    run("with_ray_train.py", RAY_ADDRESS=ray.get_runtime_context().gcs_address)
    assert_trained_as_one_process_would(common, "any")
