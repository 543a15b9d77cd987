"""Additions to pytest-timeout, whose default limit for one test is in pyproject.toml.

The limit is an alarm signal that raises an exception in the test. Fixtures are then torn down as
after any failure, which stops the test's daemons and servers.
"""

import os
import signal

import hypothesis
import pytest
import trio


def no_timeout_with(variable):
    """A mark for a test that runs as long as the environment variable asks, if that is set."""
    return pytest.mark.timeout(0 if variable in os.environ else None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Lifts the limit from property tests under the `fuzz` profile."""
    if hypothesis.settings.get_current_profile_name() == "fuzz":
        for item in items:
            if item.get_closest_marker("hypothesis"):
                item.add_marker(pytest.mark.timeout(0))


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer(item, settings):
    """Makes the alarm repeat, and keeps its first exception out of trio's internals."""
    result = yield
    if not signal.getitimer(signal.ITIMER_REAL)[0]:
        return result  # --timeout-method=thread sets no alarm
    fail_test = signal.getsignal(signal.SIGALRM)
    is_first = True

    def on_alarm(signum, frame):
        nonlocal is_first
        was_first, is_first = is_first, False
        if was_first and trio.lowlevel.in_trio_run() and trio.lowlevel.currently_ki_protected():
            # An exception here would abandon every task. From a callback, it cancels them.
            # trio then raises TrioInternalError, with the timeout as its cause.
            trio.lowlevel.current_trio_token().run_sync_soon(fail_test, signum, frame)
        else:
            fail_test(signum, frame)

    signal.signal(signal.SIGALRM, on_alarm)
    # The test may hang again as it unwinds, for example in a `with` that waits for a process.
    signal.setitimer(signal.ITIMER_REAL, settings.timeout, settings.timeout)
    return result


def pytest_runtest_teardown(item):
    """Ends the run if a repeated alarm has broken out of trio's loop, which cannot start again."""
    if trio.lowlevel.in_trio_run():
        item.session.shouldfail = f"{item.nodeid} timed out and could not be cancelled"
