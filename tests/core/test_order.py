from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydata.core.order.hashing import hash_text, mix, permute
from raydata.core.order.positions import EpochSpec, LaneShuffle, Stream, rank_slots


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


def lane_order(sizes, spec, epoch, positions):
    """`LaneShuffle` in plain NumPy, as saved states know it."""
    total = sizes.sum()
    order = np.arange(len(sizes))
    if len(sizes) <= 16:
        rows = permute(positions, total, spec.bits(Stream.ORDER, epoch))
    else:
        order = permute(order, len(sizes), spec.bits(Stream.ORDER, epoch))
        batch = spec.global_batch_size
        first_slots = np.arange(min(64, batch) + 1) * batch // min(64, batch)
        lane_starts = total // batch * first_slots + np.minimum(first_slots, total % batch)
        window = 3 * -(-total // len(sizes))
        step, slot = np.divmod(positions, batch)
        lane = np.searchsorted(first_slots, slot, "right") - 1
        along = step * np.diff(first_slots)[lane] + slot - first_slots[lane]
        start = lane_starts[lane] + along // window * window
        size = np.minimum(window, lane_starts[lane + 1] - start)
        rows = start + permute(along % window, size, spec.bits(Stream.WINDOW, epoch, start))
    starts = np.append(0, np.cumsum(sizes[order]))
    place = np.searchsorted(starts, rows, "right") - 1
    return order[place], rows - starts[place]


@pytest.mark.parametrize("most_rows", [2, 40, 50_000, 10**10])
def test_the_compiled_shuffle_of_rows_has_the_values_of_permute(most_rows):
    rng = np.random.default_rng(most_rows)
    for seed in range(60):
        sizes = rng.integers(1, most_rows, rng.choice([1, 3, 16, 17, 500]))
        batch = int(rng.choice([1, 7, 64, 100, 4096]))
        spec = EpochSpec(
            split="train", seed=seed, global_batch_size=batch, shuffle=True, drop_last=False
        )
        positions = np.append(rng.integers(sizes.sum(), size=700), sizes.sum() - 1)
        located = LaneShuffle(sizes, spec).locate(seed % 3, positions)
        assert np.array_equal(located, lane_order(sizes, spec, seed % 3, positions))
