"""The `broker` fixture, which tests/conftest.py shares with every test."""

import os
from contextlib import ExitStack, contextmanager, suppress

import pytest

from infra.broker import NoBrokerError, running_broker


@contextmanager
def or_skip(starting_broker):
    """Enter a broker's context. With no means to run one, skip the test, or fail it in CI."""
    with ExitStack() as stack:
        try:
            started = stack.enter_context(starting_broker)
        except NoBrokerError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
        yield started


def pytest_xdist_setupnodes(config):
    """Parallel runs share one broker. If there can be none, each test that needs it says why."""
    stack = ExitStack()
    config.add_cleanup(stack.close)
    with suppress(NoBrokerError):
        os.environ["CLICKLOOM_TEST_KAFKA"] = stack.enter_context(running_broker()).bootstrap_servers


@pytest.fixture(scope="session")
def broker():
    with or_skip(running_broker()) as started:
        yield started
