"""The `broker` fixture, which tests/conftest.py shares with every test."""

import os
from contextlib import ExitStack, contextmanager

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


@pytest.fixture(scope="session")
def broker():
    with or_skip(running_broker()) as started:
        yield started
