import pytest

import clickloom
from tests.trained import trained  # noqa: F401


@pytest.fixture(scope="package")
def frame():
    return clickloom.simulate(300, seed=1)


@pytest.fixture
def new(make_project):
    """Opens an empty project that has no Feast repo."""
    return lambda settings=None: clickloom.open(make_project(settings).folder)


@pytest.fixture(scope="package")
def project(trained):  # noqa: F811
    return clickloom.open(trained.folder)
