"""The `redis_address` fixture."""

import os
from contextlib import ExitStack

import pytest

from infra.redis_server import NoRedisError, running_redis


@pytest.fixture
def redis_address():
    """An empty server. With none to run, the test is skipped, or fails in CI."""
    with ExitStack() as stack:
        try:
            address = stack.enter_context(running_redis())
        except NoRedisError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
        yield address
