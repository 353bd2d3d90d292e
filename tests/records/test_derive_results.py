"""What a function returns is taken for the samples' values only if it follows the batch's size."""

import pytest
import torch
from curation_cases import numbers_in, store_of

import raydata

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

HERE = {"num_actors": 0, "progress": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Twelve videos, so that all batches of 2, 3 or 4 are full."""
    return store_of(tmp_path_factory.mktemp("results"), range(12), clip_len=4)[0]


def means(batch):
    """`[samples, frames]`."""
    return batch["video"].float().mean(dim=(2, 3, 4))


@pytest.mark.parametrize(
    ("function", "batch_size"),
    [
        pytest.param(lambda batch: [means(batch), -means(batch)], 2, id="list of outputs"),
        pytest.param(lambda batch: torch.stack([means(batch)] * 3), 3, id="stacked outputs"),
        pytest.param(lambda batch: means(batch).T, 4, id="time first"),
        pytest.param(lambda batch: means(batch).T.tolist(), 4, id="nested lists"),
        pytest.param(lambda batch: means(batch).mean(dim=0), 4, id="mean over the samples"),
    ],
)
def test_a_length_that_is_the_batch_size_by_chance_is_refused(data, function, batch_size):
    for _ in range(2):
        with pytest.raises(raydata.RunError, match=r"for a batch of [12].*first axis"):
            data.derive("value", function, batch_size=batch_size, **HERE)


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_square_values_of_a_function_that_changes_its_batch_are_each_samples_own(data, batch_size):
    def squares(batch):
        batch.pop("video").zero_()
        return [torch.full((batch_size, batch_size), number) for number in numbers_in(batch)]

    view = data.derive("square", squares, batch_size=batch_size, **HERE)
    (batch,) = raydata.Loader(view.with_options(keys=["square", "path"]), 12)
    assert batch["square"].shape == (12, batch_size, batch_size)
    assert batch["square"][:, 0, -1].tolist() == numbers_in(batch)


def test_the_check_costs_one_small_call(data, capsys):
    def sizes(batch):
        print(len(batch["path"]), end=" ")
        return batch["path"]

    data.derive("copy", sizes, batch_size=4, **HERE)
    assert capsys.readouterr().out == "4 2 4 4 "


def test_a_squeezed_batch_of_one_is_explained(data):
    with pytest.raises(raydata.RunError, match=r"(?s)batch of 1.*squeeze.*extra call with 1 of"):
        data.derive("value", lambda batch: means(batch)[:, :1].squeeze(), batch_size=2, **HERE)


def test_a_column_that_keys_leave_out_is_pointed_out(data, capfd):
    data.with_options(keys=["video"]).derive("brightness", num_actors=0)
    assert "brightness: not in batches until" in capfd.readouterr().err
    data.derive("brightness", num_actors=0)
    assert "not in batches" not in capfd.readouterr().err


def test_a_function_gets_one_size_where_its_options_turn_buckets_off(tmp_path):
    data, _ = store_of(tmp_path, range(4), buckets=[{"size": [8, 16]}, {"size": [8, 8]}])
    options = {"size": [4, 6], "buckets": []}
    view = data.derive("pixels", lambda batch: batch["video"], options=options, **HERE)
    assert set(view.samples()["pixels"].to_pylist()) == {"uint8 [1, 4, 6, 3]"}
