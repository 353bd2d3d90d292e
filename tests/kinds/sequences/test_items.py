import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import epoch, ingest, write_jsonl
from tfrecord_files import write_records

import raydata

MODELS = Path(__file__).parents[3] / ".models"
ROWS = [
    {"id": 2, "title": "A red kettle, with a very long spout", "tags": ["a", "z"], "v": [1.0, 2.0]},
    {"id": 0, "title": "Crème brûlée", "tags": ["b"], "v": [3.0, 4.0], "price": 9.5},
]


def first_batch(tmp_path, path=None, **options):
    config = {"kind": "items", "item_id_field": "id"}
    config |= {"data_folder": path or write_jsonl(tmp_path / "items", ROWS)} | options
    ingest(config, tmp_path / "store")
    return epoch(raydata.open(tmp_path / "store"), 1000, shuffle=False)[0]


@pytest.fixture
def tokenizer():
    def load(name):
        if not (MODELS / name).exists():
            pytest.skip("`make test` downloads the tokenizers")
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(MODELS / name)

    return load


@pytest.mark.parametrize("write", [write_jsonl, write_records])
def test_features_categories_and_embeddings(tmp_path, write):
    (tmp_path / "tags.json").write_text(json.dumps({"a": 1, "b": 2}))
    np.save(tmp_path / "e.npy", np.arange(6.0).reshape(3, 2))
    maps = {
        "category_maps": {"tags": tmp_path / "tags.json"},
        "embedding_map": {"id": tmp_path / "e.npy"},
    }
    batch = first_batch(
        tmp_path, write(tmp_path / "raw", ROWS), num_placeholder_tokens_map={"tags": 1}, **maps
    )
    features = batch.transformed_features
    assert type(batch) is raydata.ItemData and batch.item_ids.tolist() == [2, 0]
    assert features.pop("title") == [row["title"] for row in ROWS]
    assert features.pop("price").nan_to_num(-1).tolist() == [-1, 9.5]
    assert {name: tensor.tolist() for name, tensor in features.items()} == {
        "tags": [[2, 1], [3, 0]],
        "tags_mask": [[1, 1], [1, 0]],
        "v": [[1, 2], [3, 4]],
        "embedding": [[4, 5], [0, 1]],
    }


def test_functions_get_rows_and_ids_can_be_left_out(tmp_path):
    def norm(row):
        return {"id": row["id"], "sum": torch.tensor(row["v"]).sum()} if row["id"] else None

    batch = first_batch(tmp_path, preprocessing_functions=[norm], keep_item_id=False)
    assert (batch.item_ids, batch.transformed_features["sum"].tolist()) == (None, [3])


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 8, "padding": "max_length", "truncation": True},
        {"max_length": 64, "padding": "longest", "truncation": False, "add_special_tokens": False},
    ],
)
@pytest.mark.slow
def test_tokens_are_those_of_transformers(tmp_path, tokenizer, options):
    bert = tokenizer("all-MiniLM-L6-v2")
    config = {"tokenizer": str(MODELS / "all-MiniLM-L6-v2"), **options}
    batch = first_batch(tmp_path, tokenizer_config=config, text_fields=["title", "tags"])
    expected = bert([" ".join([row["title"], *row["tags"]]) for row in ROWS], **options)
    assert type(batch) is raydata.ItemTextData
    assert batch.text_tokens.tolist() == expected["input_ids"]
    assert batch.text_masks.tolist() == expected["attention_mask"]


@pytest.mark.slow
def test_special_tokens_and_an_end_token_leave_the_callers_tokenizer_alone(tmp_path, tokenizer):
    gpt = tokenizer("gpt2")
    config = {"tokenizer": gpt, "max_length": 9, "postprocess_eos_token": True}
    with pytest.raises(raydata.ConfigError, match="no pad_token"):
        first_batch(tmp_path, tokenizer_config=config)
    config |= {"special_tokens": {"pad_token": "[PAD]"}}
    batch = first_batch(
        tmp_path, tokenizer_config=raydata.TokenizerConfig(**config), text_fields="title"
    )
    for tokens, row in zip(batch.text_tokens.tolist(), ROWS, strict=True):
        text = [*gpt(row["title"])["input_ids"][:8], gpt.eos_token_id]
        assert tokens == text + [len(gpt)] * (9 - len(text))
    assert gpt.pad_token is None
    with pytest.raises(raydata.InputError, match=r"item 2 has .* past max_length=9"):
        first_batch(tmp_path, tokenizer_config=config | {"truncation": False})


def test_a_map_file_is_never_unpickled(tmp_path):
    np.save(tmp_path / "e.npy", np.array([print], object))
    torch.save(Path("x"), tmp_path / "e.pt")
    for name in ("e.npy", "e.pt"):
        with pytest.raises(raydata.InputError, match="not a plain array"):
            first_batch(tmp_path, embedding_map={"id": tmp_path / name})


def test_movies_and_taxis(public, tmp_path):
    movies = first_batch(
        tmp_path, public / "interactions/ml-latest-small/movies.csv", item_id_field="movieId"
    )
    assert movies.transformed_features["title"][10] == "American President, The (1995)"
    config = {"kind": "items", "data_folder": public / "tfrecord/taxi"}
    data = ingest(config | {"item_id_field": "trip_start_timestamp"}, tmp_path / "taxi")
    assert sum(len(batch.item_ids) for batch in epoch(data, 500, shuffle=False)) == 3 * 826
