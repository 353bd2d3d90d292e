"""The kind of docs/extending.md, in a sweep."""

import dataclasses

import pandas as pd
import pytest
from kind_cases import documented_kind_installed

import raydata
from raydata.kinds import registry

MODEL = """
import torch

class Bigram(torch.nn.Embedding):
    def __init__(self, data):
        super().__init__(256, 256)

    def forward(self, batch):
        return super().forward(batch["tokens"][:, -2].long())
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bigram.py").write_text(MODEL)
    (tmp_path / "text.rst").write_text("abcdefg" * 100)
    family = {"model_package": "bigram.py", "model_class": "Bigram"}
    family["search_grid"] = {"lr": 1.0, "global_batch_size": 8}
    with documented_kind_installed(tmp_path):
        yield {
            "name": "bytes",
            "data": {"kind": "windows", "path": "text.rst", "length": 4},
            "model_search_space": {"bigram": family},
            "num_workers": 0,
            "num_trials": 1,
            "target_env": "staging",
        }


@pytest.mark.slow
def test_it_is_swept_and_predicts(config):
    raydata.sweep(config)
    raydata.predict("bytes@staging", "text.rst", "out.csv", num_actors=0)
    assert bytes(pd.read_csv("out.csv")["prediction"].tolist()) == (b"abcdefg" * 100)[3::4]


def test_a_kind_that_cannot_hold_out_data_is_told_what_it_lacks(config, monkeypatch):
    import byte_windows

    byte_windows.WindowConfig.model_rebuild()  # or it would be built, for good, without the field
    fields = dict(byte_windows.WindowConfig.model_fields)
    del fields["test_ratio"]
    monkeypatch.setattr(byte_windows.WindowConfig, "__pydantic_fields__", fields)
    with pytest.raises(raydata.ConfigError, match="`test_ratio`, which WindowConfig lacks"):
        raydata.sweep(config)


def test_a_kind_without_an_objective_is_not_swept(config, monkeypatch):
    import byte_windows

    monkeypatch.setattr(
        byte_windows, "KIND", dataclasses.replace(byte_windows.KIND, objective=None)
    )
    with pytest.raises(raydata.ConfigError, match="has no objective"):
        registry.objective_type("windows")
