"""Any map-style dataset, against torch's own DataLoader."""

import collections
import pickle
import random

import numpy as np
import pytest
import torch
from helpers import epoch, plain
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import raydata
from raydata.kinds.datasets.store import from_dataset

Pair = collections.namedtuple("Pair", "left right")

ITEMS = {
    "dict": lambda n: {"x": torch.full((2,), n / 2), "in": {"n": n, "even": n % 2 == 0}, "s": "a"},
    "tuple": lambda n: (np.full((2, 3), n, np.uint8).T, n / 3, f"text {n}", np.float32(n)),
    "named tuple": lambda n: Pair(torch.tensor(n), [n, n + 1]),
    "tensor": lambda n: torch.arange(3) + n,
}


def noisy(count=20, bad=()):
    """The class is local, so that actors get it by value."""

    class Noisy:
        def __len__(self):
            return count

        def __getitem__(self, index):
            if index in bad:
                raise OSError(f"cannot identify image {index}")
            draws = [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]
            return {"index": index, "draws": np.array(draws)}

    return Noisy()


def joined(batches, key="index"):
    return torch.cat([batch[key] for batch in batches])


@pytest.mark.parametrize("form", ITEMS)
def test_items_are_batched_as_torch_batches_them(form):
    items = [ITEMS[form](number) for number in range(7)]
    ours = epoch(from_dataset(items), 3, shuffle=False)
    theirs = list(DataLoader(items, 3))
    assert plain(ours) == plain(theirs)
    assert type(ours[0]) is type(theirs[0])


def test_an_empty_batch_keeps_its_shapes_and_types():
    data = from_dataset([(torch.ones(2, dtype=torch.bfloat16), 1.5, np.ones(3, np.int8), "a")])
    (batch,) = epoch(data, 2, shuffle=False, rank=1, world_size=2)
    forms = [(tuple(value.shape), value.dtype) for value in batch[:3]]
    assert forms == [((0, 2), torch.bfloat16), ((0,), torch.float64), ((0, 3), torch.int8)]
    assert len(batch[3]) == 0


def test_random_items_resume_exactly_on_other_ranks():
    data = from_dataset(noisy(), name="noisy")
    with raydata.Loader(data, 6, num_actors=0) as loader:
        first = next(iter(loader))
        state = loader.state_dict()
        rest = list(loader)
        later = list(loader)
    assert len(joined([first, *rest, *later], "draws").unique()) == 2 * 18 * 3
    ranks = [raydata.Loader(data, 6, num_actors=0, rank=rank, world_size=3) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(state)
    for whole, *parts in zip(rest, *ranks, strict=True):
        assert torch.equal(whole["draws"], joined(parts, "draws"))


def test_a_transform_gets_the_item_and_cannot_write_into_the_dataset():
    def shift(item, rng):
        return item[0].add_(1), item[1]

    values = torch.zeros(4, 2)
    ((shifted, _),) = epoch(
        from_dataset(TensorDataset(values, torch.arange(4))), 4, transform=shift
    )
    assert (shifted.sum(), values.sum()) == (8, 0)


def test_only_the_errors_that_are_named_mean_a_bad_item():
    with pytest.raises(raydata.RunError, match=r"(?s)mine\[3\].*skip_errors=OSError.*identify"):
        epoch(from_dataset(noisy(bad={3}), name="mine"), 4)
    data = from_dataset(noisy(bad={0, 3}), name="mine", skip_errors=OSError, max_bad_fraction=0.1)
    with raydata.Loader(data, 4, num_actors=0) as loader:
        batches = list(loader)
    assert len(joined(batches)) == 20
    assert not {0, 3} & set(joined(batches).tolist())
    assert {failure["source"] for failure in loader.skipped} == {"mine[0]", "mine[3]"}
    assert plain(batches) == plain(epoch(data, 4))
    assert joined(epoch(data, 4, shuffle=False)).tolist() == [1, 2, *range(4, 20)]
    strict = from_dataset(noisy(bad={0, 3}), skip_errors=OSError, max_bad_fraction=0.05)
    with pytest.raises(raydata.RunError, match="2 of 20 items have failed"):
        epoch(strict, 4)


def test_a_state_names_the_dataset_and_its_length():
    state = raydata.Loader(from_dataset(range(8), name="a"), 2).state_dict()
    again = pickle.loads(pickle.dumps(from_dataset(list(range(8)), name="a")))
    raydata.Loader(again, 2).load_state_dict(state)
    for other in (from_dataset(range(8), name="b"), from_dataset(range(9), name="a")):
        with pytest.raises(raydata.StateError, match="saved on other data"):
            raydata.Loader(other, 2).load_state_dict(state)


def test_a_dict_of_datasets_gives_the_splits():
    data = from_dataset({"train": range(8), "validation": range(10, 13)})
    assert data.splits == {"train": 8, "val": 3}
    assert torch.cat(epoch(data, 2, split="val")).tolist() == [10, 11, 12]
    with pytest.raises(raydata.ConfigError, match=r"from_dataset\(\{'test': dataset\}\)"):
        raydata.Loader(data, 2, split="test")


class Streamed(IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Streamed(), {}, "`__len__` and `__getitem__`"),
        ("data/train", {}, "use raydata.ingest"),
        ([], {}, "no items"),
        ({"trian": [1]}, {}, "did you mean 'train'"),
        ({"val": [1], "dev": [1]}, {}, "val split twice"),
        ([1], {"skip_errors": "OSError"}, "exception types"),
        ([1], {"max_bad_fraction": 2}, "max_bad_fraction"),
    ],
)
def test_what_is_no_dataset_is_refused(dataset, options, message):
    with pytest.raises(raydata.ConfigError, match=message):
        from_dataset(dataset, **options)


def test_items_that_cannot_be_batched_and_a_changed_length_are_told():
    with pytest.raises(raydata.RunError, match=r"shapes \[\(1,\), \(2,\)\]"):
        epoch(from_dataset([torch.ones(1), torch.ones(2)]), 2)
    with pytest.raises(raydata.RunError, match=r"list\[0\] is None"):
        epoch(from_dataset([None]), 1)
    items = [1, 2]
    data = from_dataset(items)
    items.append(3)
    with pytest.raises(raydata.ConfigError, match="had 2 items and now has 3"):
        epoch(data, 1)


@pytest.mark.slow
def test_actors_and_ray_data_give_the_same_items(cluster):
    data = from_dataset(noisy(bad={3}), skip_errors=OSError, max_bad_fraction=0.1)
    assert plain(epoch(data, 4, num_actors=2)) == plain(epoch(data, 4))
    rows = sorted(data.to_dataset().take_all(), key=lambda row: row["index"])
    draws = joined(epoch(data, 4, shuffle=False), "draws")
    assert np.array_equal([row["draws"] for row in rows], draws)


def test_an_item_in_two_splits_is_refused():
    items = list(range(10))
    subset = torch.utils.data.Subset
    with pytest.raises(raydata.ConfigError, match="item 0 in both train and val"):
        from_dataset({"train": items, "val": items})
    nested = subset(subset(items, [4, 5, 6]), [2])
    with pytest.raises(raydata.ConfigError, match="item 6 in both train and test"):
        from_dataset({"train": subset(items, range(7)), "test": nested})
    assert from_dataset({"train": subset(items, range(6)), "test": nested}).splits["test"] == 1


@pytest.mark.slow
def test_folders_that_share_a_file_or_number_classes_otherwise_are_refused(tmp_path):
    from torchvision.datasets import ImageFolder

    for name in ("train/cat", "train/dog", "val/dog"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.png").touch()
    train = ImageFolder(tmp_path / "train")
    with pytest.raises(raydata.ConfigError, match=r"cat/a\.png in both train and val"):
        from_dataset({"train": train, "val": ImageFolder(tmp_path / "train")})
    with pytest.raises(raydata.ConfigError, match="0 is 'cat' and 'dog'"):
        from_dataset({"train": train, "val": ImageFolder(tmp_path / "val")})
    (tmp_path / "val/cat").mkdir()
    val = ImageFolder(tmp_path / "val", allow_empty=True)
    assert from_dataset({"train": train, "val": val}).splits == {"train": 2, "val": 1}


def test_rows_are_not_left_out_past_the_limit():
    data = from_dataset(noisy(bad={0, 1}), skip_errors=OSError)
    with pytest.raises(raydata.RunError, match="past max_bad_fraction"):
        data.head(5)
