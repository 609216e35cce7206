from tests.workers.monitoring.projects import cut, healthy  # noqa: F401
