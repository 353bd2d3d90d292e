"""Trainers on steps that differ in shape and size."""

import pytest
import torch
from bucket_cases import config_of, loader_of, with_batch_sizes, write_footage
from helpers import epoch, ingest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    data = ingest(config_of(write_footage(folder), cache="raw"), folder / "store")
    return with_batch_sizes(data, [4, 6, 2, 2, 4])


def sums_of(data):
    return [batch["video"].sum().item() for batch in epoch(data, 2)]


def mean_brightness(data):
    """Over samples, whatever batches they come in."""
    batches = epoch(data, 2, shuffle=False)
    return torch.cat([batch["video"].float().flatten(1).mean(1) for batch in batches]).mean().item()


def test_hugging_faces_trainer_resumes_exactly_and_weighs_batches_by_their_samples(data, tmp_path):
    from transformers import TrainingArguments

    from raydata.integrations.huggingface import Trainer

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.seen = []

        def forward(self, video, label):
            self.seen.append(video.sum().item())
            return {"loss": video.float().mean() + 0 * self.weight}

    def train(checkpoint=None):
        quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
        args = TrainingArguments(tmp_path, num_train_epochs=1, save_steps=3, **quiet)
        trainer = Trainer(Model(), args, None, loader_of(data), loader_of(data, shuffle=False))
        trainer.train(checkpoint)
        return trainer

    assert train().model.seen == sums_of(data)
    resumed = train(str(tmp_path / "checkpoint-3"))
    assert resumed.model.seen == sums_of(data)[3:]
    assert resumed.evaluate()["eval_loss"] == pytest.approx(mean_brightness(data), rel=1e-4)


def test_lightning_resumes_exactly(data, tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.seen = []

        def training_step(self, batch):
            self.seen.append(batch["video"].sum().item())
            return self.weight**2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[saving], **quiet)
        model = Model()
        trainer.fit(model, loader_of(data), ckpt_path=checkpoint)
        return model.seen

    assert fit() == sums_of(data)
    assert fit(tmp_path / "step=3.ckpt") == sums_of(data)[3:]
