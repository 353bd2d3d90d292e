"""A sandbox's deadline, and the life of its child."""

import os
from collections import deque

import psutil
import pytest

from raydata.core.cluster import isolation
from raydata.core.cluster.isolation import Sandbox, TimedOut
from raydata.core.errors import StorageError

pytestmark = pytest.mark.slow


def test_the_deadline_counts_work_and_not_reads():
    sandbox, function = Sandbox(), "footage:read_then_work"
    assert sandbox.call(function, 0.5, 1.5, 0) == "done"
    with pytest.raises(TimedOut):
        sandbox.call(function, 0.5, 0.1, 600)
    with pytest.raises(StorageError, match="no answer"):
        sandbox.call(function, 0.5, 600, 0, 0.1)


def test_one_spare_child_outlives_its_sandbox_if_asked_to(monkeypatch):
    child = Sandbox().call("os:getpid", 60)
    assert not psutil.pid_exists(child)
    monkeypatch.setattr(Sandbox, "spares", deque(maxlen=0))
    isolation.keep_spare_child()
    first, second = Sandbox(), Sandbox()
    children = [first.call("os:getpid", 60), second.call("os:getpid", 60)]
    del first, second
    assert [psutil.pid_exists(child) for child in children] == [False, True]
    child = Sandbox().call("os:getpid", 60)
    assert child == children[1]
    monkeypatch.setenv("A_NEW_KEY", "1")
    assert Sandbox().call("os:getenv", 60, "A_NEW_KEY") == "1"


def test_a_fork_has_a_child_of_its_own_and_spares_its_parents():
    sandbox = Sandbox()
    child = sandbox.call("os:getpid", 60)
    if (fork := os.fork()) == 0:
        try:
            os._exit(sandbox.call("os:getppid", 60) != os.getpid())
        finally:
            os._exit(2)
    assert os.waitpid(fork, 0)[1] == 0
    assert sandbox.call("os:getpid", 60) == child
