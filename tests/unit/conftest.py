"""Fails a unit test that uses a daemon, a server or a relay."""

import pytest

from tests.support.daemon import Daemon
from tests.support.relay import Relay
from tests.support.servers import Server

# An earlier end-to-end test may have started these, so no constructor would run.
SHARED_FIXTURES = {"shared_daemon", "shared_server"}


def fail(*args, **options):
    pytest.fail("this test needs a daemon or a server, so it belongs in tests/e2e/")


def pytest_runtest_setup(item):
    if SHARED_FIXTURES.intersection(item.fixturenames):
        fail()


@pytest.fixture(autouse=True)
def no_daemon_or_server():
    # Not the `monkeypatch` fixture, which a test may undo.
    with pytest.MonkeyPatch.context() as patch:
        for kind in (Daemon, Server, Relay):
            patch.setattr(kind, "__init__", fail)
        yield
