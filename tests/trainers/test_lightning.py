"""Lightning's Trainer in one process. The page's example runs it in two."""

import pytest
import torch

import raydata
from raydata.datasets.store import from_dataset

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

DATA = from_dataset({"train": range(12), "val": range(10)})
STEPS, EPOCHS = 4, 3


def loaders():
    return [raydata.Loader(DATA, 3, split=split, num_actors=0) for split in ("train", "val")]


def uninterrupted(steps_per_epoch=STEPS):
    loader, _ = loaders()
    return [batch.tolist() for _ in range(EPOCHS + 1) for batch in list(loader)[:steps_per_epoch]]


def fit(folder, checkpoint=None, saving=(), **options):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.trained, self.validations = [], []

        def training_step(self, batch):
            self.trained.append(batch.tolist())
            return self.weight * batch.sum()

        def on_validation_start(self):
            if not self.trainer.sanity_checking:
                self.validations.append([])

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                self.validations[-1] += batch.tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    # Lightning tells callbacks apart by the names of their classes.
    callbacks = [
        type(name, (ModelCheckpoint,), {})(
            folder, f"{name}-{{step}}", save_top_k=-1, **MOMENTS[name]
        )
        for name in saving
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        enable_checkpointing=bool(saving),
        **quiet,
        **options,
    )
    model = Recorder()
    trainer.fit(model, *loaders(), ckpt_path=checkpoint)
    return trainer, model


MOMENTS = {
    "step": {"every_n_train_steps": 1},
    "validation": {"save_on_train_epoch_end": False},
    "epoch": {"save_on_train_epoch_end": True},
}


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": EPOCHS},
        {"max_steps": EPOCHS * STEPS},
        {"max_epochs": EPOCHS, "val_check_interval": 2},
    ],
    ids=str,
)
def test_every_checkpoint_resumes_at_the_next_batch_and_validations_are_whole(options, tmp_path):
    expected = uninterrupted()[: EPOCHS * STEPS]
    _, model = fit(tmp_path, saving=MOMENTS, **options)
    assert model.trained == expected
    times = EPOCHS * STEPS // options.get("val_check_interval", STEPS)
    assert model.validations == [list(range(10))] * times
    saved = {path: int(path.stem.split("=")[1]) for path in sorted(tmp_path.glob("*.ckpt"))}
    assert len(saved) == EPOCHS * STEPS + times + EPOCHS
    for path, done in saved.items():
        if done <= 2 * STEPS:
            _, resumed = fit(tmp_path, path, **options)
            assert resumed.trained == expected[done:], path.name
            assert all(seen == list(range(10)) for seen in resumed.validations), path.name


def test_a_run_that_max_steps_stopped_goes_on_again_and_again(tmp_path):
    trained, checkpoint = [], None
    for steps in (2, 7, 8, 14):
        trainer, model = fit(tmp_path, checkpoint, max_steps=steps)
        trained += model.trained
        checkpoint = tmp_path / f"{steps}.ckpt"
        trainer.save_checkpoint(checkpoint)
    assert trained == uninterrupted()[:14]


def test_limits_on_batches_start_each_pass_again(tmp_path):
    options = {"max_epochs": EPOCHS, "limit_train_batches": 2, "limit_val_batches": 1}
    expected = uninterrupted(2)[: EPOCHS * 2]
    _, model = fit(tmp_path, saving=["epoch"], **options)
    assert (model.trained, model.validations) == (expected, [[0, 1, 2]] * EPOCHS)
    assert fit(tmp_path, tmp_path / "epoch-step=2.ckpt", **options)[1].trained == expected[2:]
