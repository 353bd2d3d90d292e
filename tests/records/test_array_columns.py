import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import epoch, ingest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import raydata
from raydata.core.loader import array_reader
from raydata.core.store import array_columns
from raydata.core.store.array_columns import ArrayWriter, TypedArray, shown
from raydata.core.store.shards import Shards
from raydata.records.batch_columns import BatchColumns
from raydata.records.joined_arrays import table_with_arrays

LATENTS = np.random.default_rng(0).normal(size=(5, 4, 2, 3)).astype(np.float16)


def nested(array, fixed):
    column = pa.array(array.reshape(-1))
    for side in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, side)
        column = column if fixed else column.cast(pa.list_(column.type.value_type))
    return column


def as_ray_wrote_it(array):
    """Ray's type, as a process sees it that has not imported Ray Data."""
    name = {"ARROW:extension:name": "ray.data.arrow_tensor_v2"}
    metadata = name | {"ARROW:extension:metadata": str(list(array.shape[1:]))}
    lists = pa.array(list(array.reshape(len(array), -1)), pa.large_list(pa.float16()))
    return pa.table([lists], schema=pa.schema([pa.field("latent", lists.type, metadata=metadata)]))


TABLES = {
    "tensor": lambda: pa.table({"latent": pa.FixedShapeTensorArray.from_numpy_ndarray(LATENTS)}),
    "permuted": lambda: pa.table(
        {
            "latent": pa.FixedShapeTensorArray.from_numpy_ndarray(
                LATENTS.swapaxes(1, 3).copy().swapaxes(1, 3)
            )
        }
    ),
    "fixed lists": lambda: pa.table({"latent": nested(LATENTS, fixed=True)}),
    "lists": lambda: pa.table({"latent": nested(LATENTS, fixed=False)}),
    "ray": lambda: as_ray_wrote_it(LATENTS),
}
FRAMES = TABLES | {
    "ndarray": lambda: {"latent": LATENTS},
    "torch": lambda: {"latent": torch.from_numpy(LATENTS)},
    "pandas": lambda: pd.DataFrame({"latent": list(LATENTS)}),
}


@pytest.mark.parametrize("form", FRAMES)
def test_joined_arrays_keep_their_shape_type_and_values(form, tmp_path):
    shards = Shards(str(tmp_path))
    table = shards.table(shards.put_table(table_with_arrays(shards, FRAMES[form]())))
    assert shown(table["latent"]).to_pylist() == ["float16 [4, 2, 3]"] * 5
    rows = np.array([4, 0, 4, 2])
    latents = BatchColumns(shards, table).gather(rows, np.zeros(4, np.int64))["latent"]
    assert latents.dtype == np.float16 and np.array_equal(latents, LATENTS[rows])


def test_a_joined_column_of_mixed_types_uneven_lists_or_unclear_axes_is_refused(tmp_path):
    shards = Shards(str(tmp_path))
    with pytest.raises(raydata.InputError, match="float16, and in row 2 one of float32"):
        table_with_arrays(shards, {"latent": [LATENTS[0], np.float32(LATENTS[1])]})
    with pytest.raises(raydata.InputError, match="row 2 differ in length"):
        table_with_arrays(shards, pa.table({"latent": [[[1], [2]], [[1, 2], [3]]]}))
    rolled = LATENTS.transpose(0, 3, 1, 2).copy().transpose(0, 2, 3, 1)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(rolled)
    with pytest.raises(raydata.InputError, match="permutation"):
        table_with_arrays(shards, pa.table({"latent": column}))


_ROW = st.none() | hnp.arrays(np.int16, hnp.array_shapes(min_dims=2, max_dims=3, max_side=2))


@settings(max_examples=30)
@given(parts=st.lists(st.lists(_ROW, min_size=1, max_size=6), min_size=1, max_size=3))
@pytest.mark.parametrize("is_local", [True, False])
def test_any_rows_come_back_whatever_blocks_they_lie_in(tmp_path_factory, is_local, parts):
    shards = Shards(str(tmp_path_factory.mktemp("store")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(array_columns, "BLOCK_BYTES", 12)
        patch.setattr(array_reader, "_MAPPED_BLOCKS", 1)
        columns = []
        for part in parts:
            writer = ArrayWriter(shards)
            for row in part:
                writer.add(None if row is None else TypedArray.of(row))
            columns.append(writer.finish())
        rows = [row for part in parts for row in part][::-1]
        cells = pa.concat_arrays(columns).take(np.arange(len(rows))[::-1])
        reader = array_reader.ArrayReader(shards, cells)
        reader._is_local = is_local
        for number, row in enumerate(rows):
            if row is None:
                assert reader.take(np.array([number]), np.array([0])) is None
                continue
            alike = [n for n, other in enumerate(rows) if np.shape(other)[1:] == row.shape[1:]]
            taken = reader.take(np.array(alike), np.ones(len(alike), np.int64))
            assert np.array_equal(taken, [rows[n][-1] for n in alike])
            assert np.array_equal(reader.one(number, 0), row[0])


def items_of(folder, *tables, **options):
    (folder / "items").mkdir()
    first = 0
    for number, table in enumerate(tables):
        ids = pa.array(range(first, first + len(table)))
        pq.write_table(table.append_column("id", ids), folder / f"items/{number}.parquet")
        first += len(table)
    config = {"kind": "items", "data_folder": folder / "items", "item_id_field": "id"}
    return ingest(config | options, folder / "store")


@pytest.mark.parametrize("form", TABLES)
def test_tensors_of_items_keep_their_shape_and_type(form, tmp_path):
    data = items_of(tmp_path, TABLES[form]())
    (batch,) = epoch(data, 5)
    latents = batch.transformed_features["latent"]
    assert latents.dtype == torch.float16
    assert torch.equal(latents, torch.from_numpy(LATENTS)[batch.item_ids])
    assert np.array_equal(data.head()["latent"].chunk(0).to_numpy_ndarray(), LATENTS)


def test_an_item_without_its_tensor_gets_zeros_and_a_mask(tmp_path):
    column = nested(np.ones((2, 2, 3), np.uint8), fixed=False).take([0, None, 1])
    (batch,) = epoch(items_of(tmp_path, pa.table({"patch": column})), 3, shuffle=False)
    features = batch.transformed_features
    assert features["patch"].dtype == torch.uint8 and features["patch"].shape == (3, 2, 3)
    assert features["patch"].sum(dim=(1, 2)).tolist() == [6, 0, 6]
    assert torch.equal(features["patch_mask"], features["patch"].long())


@pytest.mark.parametrize("per_row", [False, True])
def test_functions_get_and_give_tensors_of_items(tmp_path, per_row):
    def halve(rows):
        return rows | {"half": rows["latent"][..., :1, :]}

    options = {"preprocessing_functions": [halve], "iterate_per_row": per_row}
    (batch,) = epoch(items_of(tmp_path, TABLES["tensor"](), **options), 5, shuffle=False)
    assert torch.equal(batch.transformed_features["half"], torch.from_numpy(LATENTS[:, :, :1]))
    assert batch.transformed_features["latent"].dtype == torch.float16


def test_items_whose_tensors_differ_in_shape_are_refused(tmp_path):
    shapes = ((2, 2, 3), (2, 3, 2))
    tables = [pa.table({"patch": nested(np.ones(shape), fixed=False)}) for shape in shapes]
    with pytest.raises(raydata.InputError, match=r"float64 \[2, 3\] in some rows"):
        items_of(tmp_path, *tables)
