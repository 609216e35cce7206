"""How `make test` shares the tests among its processes."""

import pytest

# A folder's tests share fixtures, so they stay together. In these, each file stands alone.
_LOOSE = {"tests", *(f"tests/workers/{name}" for name in ("cluster", "jobs", "pipeline"))}
_ALONE = {"tests/workers/maintenance/test_damage.py"}
# The first three start together, and share few kernels to compile. The longest follow.
_FIRST = [
    "tests/models/embedding",
    "tests/models/click",
    "tests/infra",
    "tests/workers/reading",
    "tests/manual",
    "tests/workers/maintenance/test_damage.py",
    "tests/featurestore/feast_plugin",
    "tests/workers/cluster/test_cluster.py",
    "tests/workers/cluster/test_sharing.py",
    "tests/test_ranklens.py",
    "tests/workers/training",
    "tests/workers/maintenance",
    "tests/workers/monitoring",
    "tests/workers/pipeline/test_crashes.py",
    "tests/workers/jobs/test_worker.py",
    "tests/workers/pipeline/test_counting.py",
    "tests/workers/cli",
    "tests/workers",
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
