import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydata.core.arrays import IntegerIndex, distinct, order_by


def test_any_keys_sort_as_in_numpy():
    rng = np.random.default_rng(0)
    masks = [0, 1, 2**62, 2**63 - 1, -1, 0x3FFFFF_003FFFFF, *rng.integers(2**63, size=20).tolist()]
    for mask in masks:
        for count in (0, 1, 2, 5000):
            keys = rng.integers(-(2**63), 2**63, count) & mask
            np.testing.assert_array_equal(distinct(keys.copy()), np.unique(keys))


@pytest.mark.parametrize("count", [1, 2047, 2048, 9000])
def test_an_order_by_several_columns_is_stable(count):
    first, second = np.random.default_rng(count).integers(-9, [[30], [3000]], (2, count))
    np.testing.assert_array_equal(order_by(first, second), np.lexsort((second, first)))


@given(
    seed=st.integers(0, 99),
    kinds=st.lists(st.sampled_from(["i1", "i4", "i8", "u8"]), min_size=1, max_size=4),
)
def test_columns_of_any_range_are_ordered_as_lexsort_does(seed, kinds):
    rng = np.random.default_rng(seed)
    columns = []
    for kind in kinds:
        limits = np.iinfo(kind)
        values = rng.integers(limits.min, limits.max, 5, kind, endpoint=True)
        columns.append(rng.choice(np.append(values, values ^ 1), 300))
    assert np.array_equal(order_by(*columns), np.lexsort(columns[::-1]))


@pytest.mark.parametrize("step", [1, 13, 2**32, -(2**52)])
def test_an_integer_index_finds_what_a_dict_does(step):
    rng = np.random.default_rng(0)
    keys = rng.integers(-1000, 1000, 1500) * step
    places = np.sort(rng.choice(3000, len(keys), replace=False))
    first = dict(zip(keys[::-1].tolist(), places[::-1].tolist(), strict=True))
    wanted = rng.integers(-1100, 1100, 40_000) * step
    numbers = IntegerIndex(keys, places).find(wanted)
    assert numbers.tolist() == [first.get(key, -1) for key in wanted.tolist()]
