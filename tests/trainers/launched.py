"""One rank of a launch in `test_launchers.py`: `launched.py PROGRAM RANK`."""

import json
import os
import sys
from pathlib import Path

import ray
import torch

import raydata

RANK = int(sys.argv[2])
DATA = raydata.from_dataset({"train": range(64), "val": range(9)})


def join_group():
    torch.distributed.init_process_group("gloo", rank=RANK, world_size=2)


def bound():
    cpus = sorted(os.sched_getaffinity(0))
    cpu = cpus[RANK % len(cpus)]
    os.sched_setaffinity(0, [cpu])
    join_group()
    loader = raydata.Loader(DATA, 8, transform=lambda *_: max(os.sched_getaffinity(0)))
    ran_on = torch.cat(list(loader)).unique().tolist()
    torch.distributed.barrier()
    return {"actors": loader.num_actors, "bound_to": cpu, "actors_ran_on": ran_on}


def two_of_many():
    from raydata.core.cluster import launchers

    join_group()
    loader = raydata.Loader(DATA, 64, rank=RANK, world_size=64)
    list(loader)
    counted = launchers.ranks_here(launchers.current_launch().name)
    torch.distributed.barrier()
    return {"actors": loader.num_actors, "counted": counted}


def lightning():
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import ModelParallelStrategy

    trained = []
    validated = []

    class Module(LightningModule):
        def configure_model(self):
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            trained.append(batch.tolist())
            return self.weight**2

        def validation_step(self, batch):
            validated.extend(batch.tolist())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = Trainer(
        accelerator="cpu",
        num_nodes=2,
        devices=1,
        strategy=ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2),
        max_epochs=1,
        barebones=True,
    )
    loader = raydata.Loader(DATA, 16)
    trainer.fit(Module(), loader, raydata.Loader(DATA, 3, split="val", num_actors=0))
    alone = raydata.Loader(DATA, 16, world_size=1, num_actors=0)
    report = {"actors": loader.num_actors, "trained": trained, "validated": validated}
    return report | {"whole_batches": [batch.tolist() for batch in alone]}


if __name__ == "__main__":
    report = globals()[sys.argv[1]]()
    report["ray"] = ray.get_runtime_context().gcs_address
    report["cpus"] = ray.cluster_resources()["CPU"]
    Path(f"report-{RANK}.json").write_text(json.dumps(report))
