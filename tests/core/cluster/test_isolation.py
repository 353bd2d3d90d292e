"""A sandbox's deadline, and the life of its child."""

import os
import sys

import psutil
import pytest

from raydata.core.cluster.isolation import Sandbox, TimedOut, sharing_child
from raydata.core.errors import RunError, StorageError

pytestmark = pytest.mark.slow


def test_the_deadline_counts_work_and_not_reads():
    sandbox = Sandbox()
    function = "footage:read_then_work"
    assert sandbox.call(function, 0.5, 1.5, 0) == "done"
    with pytest.raises(TimedOut):
        sandbox.call(function, 0.5, 0.1, 600)
    with pytest.raises(StorageError, match="no answer"):
        sandbox.call(function, 0.5, 600, 0, 0.1)


def test_a_shared_child_lasts_as_long_as_its_slot_and_sees_new_credentials(monkeypatch):
    child = Sandbox().call("os:getpid", 60)
    assert not psutil.pid_exists(child)
    with sharing_child():
        assert Sandbox().call("os:getpid", 60) == Sandbox().call("os:getpid", 60)
        monkeypatch.setenv("A_NEW_KEY", "1")
        assert Sandbox().call("os:getenv", 60, "A_NEW_KEY") == "1"
        child = Sandbox().call("os:getpid", 60)
    assert not psutil.pid_exists(child)


def test_shared_memory_is_used_again_only_when_every_sandbox_has_released_it():
    with sharing_child():
        first = Sandbox()
        second = Sandbox()
    ones = first.call("numpy:full", 60, 8, 1)
    second.release()
    second.call("numpy:full", 60, 8, 2)
    assert ones.tolist() == [1] * 8
    first.release()
    second.release()
    second.call("numpy:full", 60, 8, 3)
    assert ones.tolist() == [3] * 8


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


def call_in_sandbox(sandbox, seconds, statements):
    program = f"import time, numpy; from raydata.core.cluster.isolation import allow; {statements}"
    return sandbox.call("builtins:exec", seconds, program)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's memory")
def test_a_call_can_ask_for_time_and_cap_its_own_memory():
    sandbox = Sandbox()
    large = "numpy.empty(1 << 30, 'u1')"
    with pytest.raises(RunError, match="Unable to allocate"):
        call_in_sandbox(sandbox, 60, f"allow(0, 1 << 28); {large}")
    call_in_sandbox(sandbox, 60, large)
    call_in_sandbox(sandbox, 1, "allow(60, 1 << 28); time.sleep(1.5)")
