"""Lightning's Trainer in one process. The page's example runs it in two."""

import contextlib
import importlib
import itertools
import pickle

import pytest
import torch
from changing_data import Episodes, loader_of
from torch.utils._pytree import tree_map_only

import raydata
from raydata.kinds.datasets.store import from_dataset

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

DATA = from_dataset({"train": range(12), "val": range(10)})
STEPS = 4
EPOCHS = 3


def loaders():
    return [raydata.Loader(DATA, 3, split=split, num_actors=0) for split in ("train", "val")]


def plain(batch):
    return tree_map_only(torch.Tensor, torch.Tensor.tolist, batch)


class Crash(Exception):
    pass


def uninterrupted(steps_per_epoch=STEPS):
    loader, _ = loaders()
    return [batch.tolist() for _ in range(EPOCHS + 1) for batch in list(loader)[:steps_per_epoch]]


def fit(folder, checkpoint=None, saving=(), mixin=object, train=None, package=None, **options):
    """Trains to the end, or to a `Crash`. `mixin` overrides the module's methods."""
    lightning = importlib.import_module(package or "lightning.pytorch")

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.trained = []
            self.validations = []

        def training_step(self, batch):
            self.trained.append(plain(batch))
            return self.weight**2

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
        type(name, (lightning.callbacks.ModelCheckpoint,), {})(
            folder, f"{name}-{{step}}", save_top_k=-1, **MOMENTS[name]
        )
        for name in saving
    ]
    if saving:
        callbacks.append(lightning.callbacks.OnExceptionCheckpoint(folder))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        enable_checkpointing=bool(saving),
        **quiet,
        **options,
    )
    model = type("Module", (Recorder,) if mixin is object else (mixin, Recorder), {})()
    default, val = loaders()
    if train is None and mixin is not Reloading:
        train = default
    with contextlib.suppress(Crash):
        trainer.fit(model, train, val, ckpt_path=checkpoint)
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
    trained = []
    checkpoint = None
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


def assert_every_step_resumes(folder, expected, make_train=lambda: None, **options):
    _, model = fit(folder, saving=["step"], train=make_train(), **options)
    assert model.trained == expected
    for done in range(1, len(expected)):
        _, resumed = fit(folder, folder / f"step-step={done}.ckpt", train=make_train(), **options)
        assert resumed.trained == expected[done:], done


class OneCycle:
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_module_that_reads_estimated_stepping_batches_resumes_exactly(package, tmp_path):
    options = {"mixin": OneCycle, "max_epochs": 2, "package": package}
    assert_every_step_resumes(tmp_path, uninterrupted()[: 2 * STEPS], **options)
    other_seed = raydata.Loader(DATA, 3, seed=1, num_actors=0)
    with pytest.raises(raydata.StateError, match="seed was 0 and is now 1"):
        fit(tmp_path, tmp_path / "step-step=2.ckpt", train=other_seed, **options)


def crashing(hook, step):
    """Raises in `hook` of the training step of this number."""

    def method(self, *arguments, **keywords):
        if self.trainer.training and self.global_step == step + (hook == "on_train_batch_end"):
            raise Crash
        return getattr(super(mixin, self), hook)(
            *arguments[: 1 if "step" in hook else None], **keywords
        )

    mixin = type("Crashing", (), {hook: method})
    return mixin


@pytest.mark.parametrize("step", [STEPS, STEPS + 1, 2 * STEPS - 1])
@pytest.mark.parametrize(
    "hook",
    ["on_before_batch_transfer", "on_train_batch_start", "training_step", "on_train_batch_end"],
)
def test_a_checkpoint_of_an_exception_resumes_at_the_first_unfinished_batch(hook, step, tmp_path):
    expected = uninterrupted()[: EPOCHS * STEPS]
    _, before = fit(tmp_path, saving=["epoch"], mixin=crashing(hook, step), max_epochs=EPOCHS)
    assert len(before.trained) == step + (hook == "on_train_batch_end")
    _, after = fit(tmp_path, tmp_path / "on_exception.ckpt", ["step"], max_epochs=EPOCHS)
    assert before.trained + after.trained == expected
    done = 2 * STEPS + 1
    _, again = fit(tmp_path, tmp_path / f"step-step={done}.ckpt", max_epochs=EPOCHS)
    assert (again.trained, len(again.validations)) == (expected[done:], 1)


class Peeking:
    def peek(self, *_):
        next(iter(self.trainer.train_dataloader))

    on_train_start = on_train_epoch_start = on_train_batch_start = on_train_batch_end = peek

    def on_train_epoch_end(self):
        list(self.trainer.train_dataloader)


def test_a_look_at_the_loader_from_a_hook_takes_no_batch_from_training(tmp_path):
    assert_every_step_resumes(tmp_path, uninterrupted()[: 2 * STEPS], mixin=Peeking, max_epochs=2)


def test_every_step_resumes_under_a_limit_on_batches(tmp_path):
    options = {"max_epochs": EPOCHS, "limit_train_batches": 2}
    assert_every_step_resumes(tmp_path, uninterrupted(2)[: EPOCHS * 2], **options)


def test_a_shorter_loader_that_lightning_starts_again_resumes_exactly(tmp_path):
    def both():
        return [raydata.Loader(DATA, size, num_actors=0) for size in (2, 6)]

    _, model = fit(tmp_path, train=both(), max_epochs=2)
    assert_every_step_resumes(tmp_path, model.trained, both, max_epochs=2)


def test_lightnings_read_ahead_beside_an_endless_loader_repeats_and_skips_nothing(tmp_path):
    def both():
        return [loaders()[0], itertools.cycle([0])]

    expected = [[batch, 0] for batch in uninterrupted()[:7]]
    assert_every_step_resumes(tmp_path, expected, both, max_steps=7)
    options = {"train": both(), "mixin": OneCycle, "max_steps": 7, "max_epochs": 1}
    fit(tmp_path / "early", saving=["step"], **options)
    with pytest.raises(raydata.StateError, match="limit_train_batches"):
        fit(tmp_path, tmp_path / "early/step-step=2.ckpt", **options | {"train": both()})


class Fetching:
    def training_step(self, dataloader_iter):
        batch, *_ = next(dataloader_iter)
        return super().training_step(batch)


def test_a_step_that_fetches_its_own_batch_resumes_exactly(tmp_path):
    assert_every_step_resumes(tmp_path, uninterrupted()[: 2 * STEPS], mixin=Fetching, max_epochs=2)


class Reloading:
    def train_dataloader(self):
        return loaders()[0]


def test_loaders_that_are_made_anew_for_each_epoch_resume_exactly(tmp_path):
    options = {"mixin": Reloading, "max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
    assert_every_step_resumes(tmp_path, uninterrupted()[: 2 * STEPS], **options)


def test_a_trainer_can_be_pickled_for_ddp_spawn_with_our_callback():
    from lightning import Trainer

    trainer = pickle.loads(pickle.dumps(Trainer(barebones=True)))
    assert [type(callback).__name__ for callback in trainer.callbacks] == ["RaydataLoaders"]


class Actions:
    def training_step(self, batch):
        self.trained.append(Episodes.given(batch))
        return self.weight**2


@pytest.mark.parametrize("grows", [True, False])
def test_every_checkpoint_goes_on_over_a_change_as_the_loader_alone_does(grows, tmp_path):
    episodes = Episodes(tmp_path).add(*range(5))
    first = loader_of(episodes.ingest())
    first.exclude(1)
    fit(tmp_path / "first", saving=MOMENTS, mixin=Actions, train=first, max_epochs=1)
    data = (episodes.add(5, 6, 7) if grows else episodes.remove(0, 1, 2, 4)).ingest()
    checkpoints = sorted((tmp_path / "first").iterdir())
    assert len(checkpoints) == len(first) + 2
    for checkpoint in checkpoints:
        saved = torch.load(checkpoint, weights_only=True)["loops"]["fit_loop"]["state_dict"]
        alone = loader_of(data, saved["combined_loader"][0])
        epochs = range(alone.epoch, EPOCHS)
        expected = [Episodes.given(batch) for _ in epochs for batch in alone]
        _, model = fit(tmp_path, checkpoint, (), Actions, loader_of(data), max_epochs=EPOCHS)
        assert model.trained == expected, checkpoint.name
        assert len(model.validations) >= len(epochs), checkpoint.name
    with pytest.raises(raydata.StateError, match='on_change="continue"'):
        refusing = loader_of(data, on_change="refuse")
        fit(tmp_path, checkpoints[0], (), Actions, refusing, max_epochs=EPOCHS)
