"""The rest of a pass after its samples change, against lists that are built in full."""

import numpy as np
import pytest

from raydata.core.order.changes import KEY_STRIDE, ChangedPass, Inventory
from raydata.core.order.hashing import mix, permute, unpermute


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1000, 10**12])
def test_unpermute_undoes_permute(size):
    indices = np.unique(np.linspace(0, size - 1, 500).astype(np.int64))
    assert np.array_equal(unpermute(permute(indices, size, 5), size, 5), indices)


def keys_of(sizes):
    return [number * KEY_STRIDE + at for number, size in sizes.items() for at in range(size)]


@pytest.mark.parametrize("seed", range(60))
def test_the_rest_has_each_sample_once_the_old_in_order_and_the_new_spread(seed):
    rng = np.random.default_rng(seed)
    together = int(rng.choice([1, 1, 2, 3]))
    spacing = int(rng.choice([1, 1000]))
    bits = mix(seed) if seed % 5 else None

    def version():
        numbers = rng.permutation(24)[: rng.integers(1, 24)] * spacing
        varying = together == 1 and seed % 2
        sizes = {n: int(rng.integers(1, 5)) if varying else 2 * together for n in numbers.tolist()}
        return sizes, Inventory(np.array([*sizes]), np.array([*sizes.values()]), together)

    sizes, first = version()
    order = ChangedPass(first, bits, []).keys(np.arange(first.total)).tolist()
    assert sorted(order) == sorted(keys_of(sizes))
    changes = []
    position = 0
    for _ in range(5):
        position = int(rng.integers(position, (position + len(order)) // 2 + 1))
        sizes, inventory = version()
        changes.append((position, inventory))
        changed = ChangedPass(first, bits, changes)
        indices = changed.indices(np.arange(position, changed.total))
        present = keys_of(sizes)
        rest = [present[index] for index in indices]
        given, waiting = order[:position], order[position:]
        assert sorted(rest) == sorted(set(present) - set(given))
        assert [key for key in rest if key in waiting] == [k for k in waiting if k in present]
        is_new = np.array([key not in waiting for key in rest])
        if len(rest) and (together == 1 or len(changes) == 1):
            even = is_new.mean() * np.arange(1, len(rest) + 1)
            assert np.abs(np.cumsum(is_new) - even).max() <= 2 * together
        if len(changes) == 1:
            reads = np.array(rest) - np.array(rest) % KEY_STRIDE % together
            assert (np.diff(reads) != 0).sum() == max(len(set(reads)) - 1, 0)
        order = given + rest
