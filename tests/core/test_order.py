from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raydata.core.order.hashing import hash_text, mix, permute
from raydata.core.order.positions import rank_slots


@given(st.integers(1, 3000), st.integers(0, 2**63 - 1))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))


def test_every_order_of_a_small_set_is_about_equally_likely():
    for size, orders in ((3, 6), (4, 24)):
        keys = np.repeat(np.arange(24_000), size)
        drawn = permute(np.tile(np.arange(size), 24_000), size, keys).reshape(-1, size)
        counts = Counter(map(tuple, drawn.tolist()))
        assert len(counts) == orders
        assert max(counts.values()) < 1.35 * min(counts.values())


def test_neighbours_are_scattered_in_a_huge_epoch():
    places = permute(np.arange(10_000), 10**12, 1) / 10**12
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.04
    assert abs(places.mean() - 0.5) < 0.02


def test_hashes_keep_their_values():
    # The first output of SplitMix64 from seed 0, and SHA-256 of "abc", as published.
    assert mix(0)[0] == 0xE220A8397B1DCDAF
    assert hash_text("abc").to_bytes(8, "little").hex() == "ba7816bf8f01cfea"
    # Saved loader states mean this very order.
    assert permute(np.arange(10), 10, 1).tolist() == [5, 4, 0, 1, 8, 9, 3, 6, 2, 7]


@given(st.integers(0, 200), st.integers(1, 50))
def test_rank_slots_split_like_numpy(count, ranks):
    shares = [list(range(*rank_slots(count, rank, ranks))) for rank in range(ranks)]
    assert shares == [part.tolist() for part in np.array_split(np.arange(count), ranks)]
