"""Threads that are kept for the next piece of work."""

import sys
import threading
import weakref
from contextvars import ContextVar

import pytest

from kthena.controller.threads import in_thread


def test_work_that_hangs_holds_up_no_other_work():
    release = threading.Event()
    hanging = [in_thread(release.wait, "hang") for _ in range(20)]

    assert in_thread(lambda: 7, "plan").result(30) == 7
    release.set()
    assert all(each.result(30) for each in hanging)


def test_a_thread_is_used_again_and_carries_no_context_over():
    tenant = ContextVar("tenant", default=None)

    def work():
        seen = tenant.get()
        tenant.set("earlier")
        return seen, threading.current_thread()

    seen, threads = zip(*(in_thread(work, "plan").result(30) for _ in range(50)), strict=True)

    assert set(seen) == {None} and len(set(threads)) < 50


def test_a_failure_is_the_callers_and_later_work_still_runs():
    with pytest.raises(SystemExit):
        in_thread(sys.exit, "plan").result(30)

    assert in_thread(lambda: 7, "plan").result(30) == 7


def test_an_idle_thread_keeps_nothing_of_its_last_work():
    freed = threading.Event()

    weakref.finalize(in_thread(threading.Event, "plan").result(30), freed.set)

    assert freed.wait(30)
