import threading

import pytest

from raydata.core.io import roots
from raydata.core.threads import in_thread, map_in_threads


@pytest.mark.parametrize("count", [0, 1, 100])
def test_results_come_in_the_order_of_their_items(count):
    assert map_in_threads(str, range(count), 8, "test") == list(map(str, range(count)))


def test_the_error_is_that_of_the_first_item_that_fails_and_nothing_more_is_begun():
    second_has_failed = threading.Event()
    begun = []

    def fail(number):
        begun.append(number)
        if number == 0:
            assert second_has_failed.wait(60)
        second_has_failed.set()
        raise KeyError(number)

    with pytest.raises(KeyError, match="0"):
        map_in_threads(fail, range(100), 2, "test")
    assert sorted(begun) == [0, 1]


def test_a_thread_is_confined_to_its_callers_roots(tmp_path):
    all_have_an_item = threading.Barrier(4)

    def roots_here(_):
        all_have_an_item.wait(60)
        return roots.current()

    with roots.confined([str(tmp_path)]):
        assert in_thread(roots.current, "test").result() == (str(tmp_path),)
        assert map_in_threads(roots_here, range(4), 4, "test") == [(str(tmp_path),)] * 4
