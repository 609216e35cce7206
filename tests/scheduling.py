"""How `make test` shares the tests among its processes."""

import pytest

# A folder's tests share fixtures, so they stay together. In these, each file stands alone.
_LOOSE = {"tests", "tests/featurestore", "tests/workers", "tests/workers/cluster"}
_ALONE = {"tests/workers/upkeep/test_damage.py"}
# The first three start together, and share few kernels to compile. The longest follow.
_FIRST = [
    "tests/models/embedding",
    "tests/models/click",
    "tests/infra",
    "tests/workers/reading",
    "tests/manual",
    "tests/workers/upkeep/test_damage.py",
    "tests/featurestore/feast_plugin",
    "tests/workers/cluster/test_cluster.py",
    "tests/workers/cluster/test_sharing.py",
    "tests/workers/test_ranklens.py",
    "tests/workers/training",
    "tests/workers/upkeep",
    "tests/workers/monitoring",
    "tests/workers/test_crashes.py",
    "tests/workers/test_worker.py",
    "tests/workers/test_counting.py",
    "tests/workers/test_cli.py",
    "tests/workers/test_faust_app.py",
    "tests/workers/kafka",
]


def _group(item):
    file = item.path.relative_to(item.config.rootpath)
    is_loose = file.parent.as_posix() in _LOOSE or file.as_posix() in _ALONE
    return (file if is_loose else file.parent).as_posix()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    places = {group: place for place, group in enumerate(_FIRST)}
    items.sort(key=lambda item: places.get(_group(item), len(places)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
