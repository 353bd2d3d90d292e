"""Hugging Face's Trainer in one process. `two_ranks.py` runs it in two."""

import json

import pytest
import torch
from changing_data import Episodes, loader_of
from helpers import epoch, ingest, plain
from kind_cases import KINDS

import raydata
from raydata.core.loader import tensors
from raydata.kinds.datasets.store import from_dataset

pytestmark = pytest.mark.slow


def make_trainer(model, train, val, folder, compute_metrics=None, **options):
    from transformers import TrainingArguments

    from raydata.integrations.huggingface import Trainer

    args = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, report_to=[], **options)
    return Trainer(model, args, None, train, val, compute_metrics=compute_metrics)


class AnyBatch(torch.nn.Module):
    """Its loss depends on every tensor of the batch, and on dropout."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))
        self.seen = []

    def forward(self, **inputs):
        self.seen.append(plain(inputs))
        weight = torch.nn.functional.dropout(self.weight, training=self.training)
        return {"loss": (weight.sum() - total(inputs) % 7) ** 2}


def total(batch):
    sums = []

    def add(leaf):
        sums.append(float(leaf.sum() if torch.is_tensor(leaf) else leaf.n_id.sum()))

    tensors.map_leaves(add, batch, lambda item: hasattr(item, "to"))
    return sum(sums)


@pytest.mark.parametrize("name", ["video", "sequences", "items", "graph", "relations", "table"])
def test_every_kind_trains_evaluates_and_resumes_exactly(name, tmp_path):
    (tmp_path / "raw").mkdir()
    data = ingest(KINDS[name].config(tmp_path / "raw"), tmp_path / "store")

    def run(checkpoint=None, seed=0):
        train = raydata.Loader(data, 6, seed=seed, num_actors=0)
        val = raydata.Loader(data, 7, shuffle=False, num_actors=0)
        options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_steps": 1}
        trainer = make_trainer(
            AnyBatch(), train, val, tmp_path, remove_unused_columns=False, **options
        )
        trainer.train(checkpoint and str(tmp_path / f"checkpoint-{checkpoint}"))
        return trainer

    whole = run()
    first_epoch = epoch(data, 6)
    steps = len(first_epoch)
    assert whole.model.seen[:steps] == plain(
        [batch if isinstance(batch, dict) else {"batch": batch} for batch in first_epoch]
    )
    updates = whole.state.global_step // 2
    for checkpoint, done in {1: 2, updates: steps, updates + 1: steps + 2}.items():
        resumed = run(checkpoint)
        assert resumed.model.seen == whole.model.seen[done:]
        assert torch.equal(resumed.model.weight, whole.model.weight)
    with pytest.raises(raydata.StateError, match="seed was 0 and is now 1"):
        run(1, seed=1)

    loss = whole.evaluate()["eval_loss"]
    losses = []
    for batch in (val := raydata.Loader(data, 7, shuffle=False, num_actors=0)):
        losses += [whole.model(batch=batch)["loss"].item()] * val.global_count
    assert loss == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_what_would_give_a_wrong_number_is_refused(tmp_path):
    data = from_dataset([{"x": 1.0}] * 4)

    def loader(**options):
        return raydata.Loader(data, 2, num_actors=0, **options)

    for message, val, options in [
        ("takes raydata.Loader", [1], {}),
        ("drop even_batches", loader(even_batches=True), {}),
        ("over 2 ranks", loader(rank=0, world_size=2), {}),
        ("takes none of x", loader(), {}),
        ("label_names", loader(), {"compute_metrics": dict}),
        ("batch_eval_metrics", loader(), {"batch_eval_metrics": True}),
    ]:
        with pytest.raises(raydata.ConfigError, match=message):
            make_trainer(AnyBatch(), None, val, tmp_path, **options).evaluate()


def test_deepspeeds_sequence_parallelism_is_refused(tmp_path, monkeypatch):
    loader = raydata.Loader(from_dataset([{"x": 1.0}] * 4), 2, num_actors=0)
    trainer = make_trainer(AnyBatch(), loader, None, tmp_path)
    monkeypatch.setattr(trainer, "get_sp_size", lambda: 2)
    with pytest.raises(raydata.ConfigError, match="`cp_size` in place of `sp_size`"):
        trainer.train()


@pytest.mark.parametrize("length", [{"num_train_epochs": 3}, {"max_steps": 9}], ids=str)
def test_checkpoints_go_on_over_changes_as_the_loader_alone_does(length, tmp_path):
    episodes = Episodes(tmp_path).add(*range(5))
    options = {"gradient_accumulation_steps": 2, "save_steps": 1, "remove_unused_columns": False}

    def run(data, checkpoint=None):
        trainer = make_trainer(AnyBatch(), loader_of(data), None, tmp_path, **options, **length)
        trainer.train(checkpoint and str(tmp_path / f"checkpoint-{checkpoint}"))
        return trainer

    run(episodes.ingest())
    for checkpoint, added in {1: (5, 6, 7), 2: (8,), 5: (9, 10), 6: ()}.items():
        data = episodes.add(*added).ingest()
        saved = json.loads((tmp_path / f"checkpoint-{checkpoint}/trainer_state.json").read_text())
        alone = loader_of(data, saved["stateful_callbacks"]["raydata.Loader"])
        expected = plain([batch for _ in range(alone.epoch, 3) for batch in alone])
        resumed = run(data, checkpoint)
        assert resumed.state.global_step == resumed.state.max_steps
        if "max_steps" in length:
            expected = expected[: len(resumed.model.seen)]
        assert resumed.model.seen == expected
