"""Run by torchrun in the folder of the page's examples, so that one launch serves many checks."""

import json
import os
import runpy
import sys
from pathlib import Path

import ray
import torch
from transformers import TrainingArguments

import raydata
from raydata.integrations.huggingface import Trainer
from raydata.kinds.datasets.store import from_dataset

# 9 samples in steps of 4 leave the second rank none, and 7 leave it fewer than the first.
ITEMS = [{"x": torch.tensor([n / 5, 1]), "labels": n % 2} for n in range(9)]


class MeanLoss(torch.nn.Linear):
    def forward(self, x, labels):
        assert len(x)
        logits = super().forward(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


class SummedLoss(torch.nn.Linear):
    """Divides by the items of all ranks, as language models do."""

    def forward(self, x, labels, **kwargs):
        logits = super().forward(x)
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        return {"loss": loss / kwargs["num_items_in_batch"], "logits": logits}


def as_items(batch):
    """Clips of any shape, as two numbers each."""
    colours = batch["video"].float().mean(dim=(1, 2, 3)) / 255
    return {"x": colours[:, :2], "labels": batch["label"] % 2}


def check_against_one_process(model_type, data, collate_fn=None):
    def loader(**options):
        return raydata.Loader(
            data, 4, drop_last=False, num_actors=0, collate_fn=collate_fn, **options
        )

    def trained(checkpoint=None):
        torch.manual_seed(0)
        plain_sgd = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
        args = TrainingArguments(
            "runs/exact", use_cpu=True, learning_rate=0.5, max_steps=5, save_steps=1, **plain_sgd
        )
        trainer = Trainer(model_type(2, 2), args, train_dataset=loader())
        trainer.train(checkpoint)
        torch.distributed.barrier()
        return trainer

    torch.manual_seed(0)
    alone = MeanLoss(2, 2)
    batches = loader(world_size=1)
    optimizer = torch.optim.SGD(alone.parameters(), 0.5)
    for _ in range(5):
        optimizer.zero_grad()
        alone(**next(iter(batches)))["loss"].backward()
        optimizer.step()
    trainer = trained()
    torch.testing.assert_close(trainer.model.weight, alone.weight)
    assert torch.equal(trained("runs/exact/checkpoint-1").model.weight, trainer.model.weight)

    in_order = list(loader(world_size=1, shuffle=False))
    everything = {key: torch.cat([batch[key] for batch in in_order]) for key in ("x", "labels")}
    expected = alone(**everything)
    predicted = trainer.predict(loader(shuffle=False))
    torch.testing.assert_close(torch.from_numpy(predicted.predictions), expected["logits"])
    assert predicted.label_ids.tolist() == everything["labels"].tolist()
    loss = trainer.evaluate(loader(shuffle=False))["eval_loss"]
    torch.testing.assert_close(torch.tensor(loss), expected["loss"])


if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())
    report = {}
    for example in ("accelerate", "transformers"):  # the first must make the process group
        os.environ["EXAMPLE"] = example
        names = runpy.run_path(f"with_{example}.py")
        if example == "accelerate":
            report["actors"] = names["loader"].num_actors
            report["weights"] = next(names["model"].parameters()).tolist()
            names["loader"].seek(0, 1)
            torch.distributed.barrier()
            names["accelerator"].load_state("runs/accelerate")
            report["restored"] = [names["loader"].epoch, names["loader"].step]
    for model_type in (MeanLoss, SummedLoss):
        for count in (9, 7):
            check_against_one_process(model_type, from_dataset(ITEMS[:count]))
    bucketed = raydata.open("stores/buckets")
    check_against_one_process(MeanLoss, bucketed, as_items)
    report["ray"] = ray.get_runtime_context().gcs_address
    report["cpus"] = ray.cluster_resources()["CPU"]
    Path(f"report-{os.environ['RANK']}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()
