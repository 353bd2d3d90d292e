"""raydata at work on generated data."""

import contextlib
import itertools
import shlex
from typing import Any

import numpy as np
import torch

import raydata
from raydata.cli.demo.data import DIRECTIONS
from raydata.core.errors import RunError
from raydata.core.io import storage
from raydata.core.store.base import AnyStore


def run_demo(out: str, configs: dict[str, dict[str, Any]]) -> None:
    """On the sample files in `out`, given a config for each kind of them."""
    print("1. Ingest every kind", flush=True)
    configs["mix"] = {"sources": {"clips": storage.join(out, "stores", "video")}, "by_class": True}
    stores = {}
    for kind, config in configs.items():
        data = raydata.ingest(
            {"kind": kind, **config}, storage.join(out, "stores", kind), progress=False
        )
        print(
            f"   {kind}: {data.report['rows']:,} rows in {data.report['seconds']['total']:.1f} s",
            flush=True,
        )
        stores[kind] = data
    print("2. Train on clips as they are decoded", flush=True)
    _train(stores["video"])
    print("3. Stop on 2 ranks, resume on 3", flush=True)
    _resume(stores["video"])
    print("4. Sweep: Ray Tune runs trials of 2 Ray Train workers each", flush=True)
    _sweep({"kind": "table", **configs["table"]}, storage.join(out, "sweep"))
    print("5. Train one policy on two robots and on videos, from robots.yaml", flush=True)
    _train_robots(storage.join(out, "robots.yaml"), storage.join(out, "robots"))


def _train_robots(config: str, out: str) -> None:
    raydata.sweep(config, out, progress=False)
    observation = {
        "observation.images.top": np.zeros((48, 48, 3), np.uint8),
        "observation.images.wrist": np.zeros((48, 48, 3), np.uint8),
        "observation.state": np.array([8, -8, 1], np.float32),
    }
    actions = raydata.load_model("robots@staging", out).act(observation, source="arm")
    steps, width = np.asarray(actions).shape
    print(f"   robots@staging gives the arm {steps} actions of {width} numbers")


def _sweep(data: dict[str, Any], out: str) -> None:
    mlp = {
        "model_package": "raydata.models",
        "model_class": "MLP",
        "search_grid": {"lr": [1e-4, 3e-2]},
    }
    config = {"name": "circle", "data": data, "model_search_space": {"mlp": mlp}}
    training = {"num_workers": 2, "epochs": 12, "lr_schedule": "cosine", "warmup_epochs": 1}
    gates = {"min_test_accuracy": 0.9, "fail_on_quality_gates": True}
    raydata.sweep(config | training | gates, out)
    answer = raydata.load_model("circle@staging", out).predict({"x": [0.1, 0.9], "y": [0.2, -0.9]})
    print("   circle@staging puts (0.1, 0.2) {} and (0.9, -0.9) {}".format(*answer["prediction"]))
    registry = shlex.quote(f"sqlite:///{out}/mlflow.db")
    print(
        f"To serve it: MLFLOW_TRACKING_URI={registry} "
        "mlflow models serve -m models:/circle@staging --env-manager local"
    )


def _train(data: AnyStore) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv3d(3, 16, (3, 5, 5), stride=(1, 2, 2)),
        torch.nn.ReLU(),
        torch.nn.AdaptiveMaxPool3d(1),
        torch.nn.Flatten(),
        torch.nn.Linear(16, len(DIRECTIONS)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with raydata.Loader(data, global_batch_size=8) as loader:
        for epoch in range(1, 13):
            correct = 0
            for batch in loader:
                scores = model(batch["video"].permute(0, 4, 1, 2, 3) / 255 - 0.2)
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(scores, batch["label"]).backward()
                optimizer.step()
                correct += int((scores.argmax(1) == batch["label"]).sum())
            if epoch % 4 == 0:
                print(f"   epoch {epoch}: training accuracy {correct / (8 * len(loader)):.2f}")


def _resume(data: AnyStore) -> None:
    def run(ranks: int, steps: int, state: Any = None) -> tuple[list[torch.Tensor], Any]:
        with contextlib.ExitStack() as stack:
            loaders = [
                stack.enter_context(
                    raydata.Loader(data, 6, rank=rank, world_size=ranks, num_actors=0)
                )
                for rank in range(ranks)
            ]
            if state:
                for loader in loaders:
                    loader.load_state_dict(state)
            taken = itertools.islice(zip(*loaders, strict=True), steps)
            batches = [torch.cat([batch["video"] for batch in step]) for step in taken]
            return batches, loaders[0].state_dict()

    undisturbed, _ = run(ranks=1, steps=6)
    before, state = run(ranks=2, steps=3)
    after, _ = run(ranks=3, steps=3, state=state)
    if not torch.equal(torch.cat(before + after), torch.cat(undisturbed)):
        raise RunError("The resumed batches differ from an undisturbed run's. Please report this.")
    print(f"   resumed at step {state['step']}: the same bytes as an undisturbed run on 1 rank")
