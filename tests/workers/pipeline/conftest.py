from tests.workers.maintenance.conftest import month, month_file, retained, whole  # noqa: F401
