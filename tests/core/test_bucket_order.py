"""The order of steps among buckets, and the joining of small ones. No video is needed."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from raydata.core.order.buckets import BucketSchedule, BucketShape, joined
from raydata.core.order.hashing import mix

SIZES = st.sampled_from([(16, 32), (32, 16), (24, 24), (32, 64)])
SHAPES = st.builds(BucketShape, SIZES, st.sampled_from([1, 4, 8]), st.integers(1, 9))


@settings(max_examples=40)
@given(st.lists(st.integers(0, 90), min_size=1, max_size=6), st.none() | st.integers(0, 99))
def test_each_bucket_gives_all_of_its_steps_in_order(steps, seed):
    bits = None if seed is None else mix(seed)
    schedule = BucketSchedule(steps, bits)
    taken = [0] * len(steps)
    for step in range(sum(steps)):
        assert schedule.before(step) == taken
        bucket, ordinal = schedule.at(step)
        assert ordinal == taken[bucket]
        taken[bucket] += 1
    assert taken == steps == schedule.before(sum(steps))


def test_a_late_step_is_found_without_the_earlier_ones():
    steps = [6 * 10**14, 3 * 10**14, 10**14]
    schedule = BucketSchedule(steps, mix(1))
    middle = sum(steps) // 2
    assert np.allclose(schedule.before(middle), np.divide(steps, 2), rtol=0, atol=64)
    buckets = Counter(schedule.at(middle + step)[0] for step in range(1000))
    assert np.allclose([buckets[0], buckets[1], buckets[2]], [600, 300, 100], atol=30)


def test_a_bucket_of_one_step_may_come_anywhere():
    places = set()
    for seed in range(60):
        schedule = BucketSchedule([299, 1], mix(seed))
        places |= {step // 100 for step in range(300) if schedule.at(step)[0] == 1}
    assert places == {0, 1, 2}


@settings(max_examples=100)
@given(st.lists(st.tuples(SHAPES, st.integers(0, 12)), min_size=1, max_size=6))
def test_joined_buckets_keep_every_sample_and_fill_a_batch(buckets):
    shapes, samples = zip(*buckets, strict=True)
    groups = joined(shapes, samples, [shape.batch_size for shape in shapes], pads_clips=True)
    assert sorted(bucket for group in groups for bucket in group) == list(range(len(shapes)))
    filled = {group[0]: sum(samples[bucket] for bucket in group) for group in groups}
    filled = {host: count for host, count in filled.items() if count}
    moving = [host for host in filled if shapes[host].clip_len > 1]
    for host, count in filled.items():
        assert count >= shapes[host].batch_size or [host] in (moving, list(filled))
    for host, *guests in groups:
        assert shapes[host].clip_len > 1 or all(shapes[guest].clip_len == 1 for guest in guests)
    large = [bucket for bucket, (shape, count) in enumerate(buckets) if count >= shape.batch_size]
    assert set(large) <= filled.keys()


def test_a_small_bucket_joins_one_whose_length_it_fills():
    shapes = [
        BucketShape((16, 32), 8, 4),
        BucketShape((16, 32), 16, 4),
        BucketShape((16, 32), 1, 4),
        BucketShape((32, 16), 4, 4),
        BucketShape((24, 32), 4, 4),
    ]
    assert joined(shapes, [2, 9, 9, 9, 9], [4] * 5, pads_clips=True) == [(1,), (2,), (3,), (4, 0)]


@settings(max_examples=200)
@given(st.lists(st.tuples(SHAPES, st.integers(0, 12)), min_size=1, max_size=6))
def test_a_join_pads_clips_only_if_that_is_allowed_and_no_other_join_will_do(buckets):
    shapes, samples = zip(*buckets, strict=True)
    sizes = [shape.batch_size for shape in shapes]
    groups = joined(shapes, samples, sizes, pads_clips=False)
    for host, *guests in groups:
        assert all(shapes[guest].clip_len >= shapes[host].clip_len for guest in guests)
    counts = {group[0]: sum(samples[bucket] for bucket in group) for group in groups}
    if all(count >= sizes[host] for host, count in counts.items() if count):
        assert joined(shapes, samples, sizes, pads_clips=True) == groups


def test_a_short_bucket_takes_in_a_longer_one_rather_than_be_padded():
    shapes = [BucketShape((16, 32), 4, 4), BucketShape((16, 32), 8, 4)]
    assert joined(shapes, [1, 3], [4, 4], pads_clips=True) == [(0, 1)]
