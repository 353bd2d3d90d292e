"""A trained model gets derived columns as they were made for its training."""

import pytest
import torch
from helpers import epoch, ingest, plain

from raydata.cli.demo.data import write_episodes
from raydata.core.findings import Progress
from raydata.core.store.ingestion import Ingestion
from raydata.records.curation.trained import with_columns_of

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

STATE = "observation.state"


def state(batch):
    return batch[STATE]


def test_a_column_of_scaled_values_follows_the_statistics_of_training(tmp_path):
    config = {"kind": "episodes", "path": write_episodes(str(tmp_path / "robot"), 2)}
    config |= {"normalize": "mean_std", "keys": [STATE, "copy"]}
    config |= {"derive": {"copy": {"function": state, "options": {"keys": [STATE]}}}}
    trained = ingest(config | {"episodes": [0]}, tmp_path / "earlier")
    today = ingest(config, tmp_path / "today")
    assert today.fitted() != trained.fitted()
    run = Ingestion(today.uri, 0, Progress(False))
    data = with_columns_of(today.with_fitted(trained.fitted()), trained, {}, run)
    for batch in epoch(data, 16):
        assert torch.equal(batch["copy"], batch[STATE])


@pytest.mark.parametrize("options", [{}, {"normalize": "min_max"}], ids=["same", "own scaling"])
def test_a_column_keeps_the_statistics_from_before_a_filter_fitted_them_again(options, tmp_path):
    config = {"kind": "episodes", "path": write_episodes(str(tmp_path / "robot"), 3)}
    config |= {"normalize": "mean_std", "keys": [STATE, "copy"]}
    function = {"function": state, "options": {"keys": [STATE], **options}}
    trained = ingest(config | {"derive": {"copy": function}}, tmp_path / "earlier")
    trained = trained.where("episode_index == 0")
    new = ingest(config | {"episodes": [0], "keys": [STATE]}, tmp_path / "new")
    run = Ingestion(new.uri, 0, Progress(False))
    data = with_columns_of(new, trained, {"keys": [STATE, "copy"]}, run)
    assert plain(epoch(data, 16, shuffle=False)) == plain(epoch(trained, 16, shuffle=False))
