import pytest

from tests.workers.kafka.streams import Stream


@pytest.fixture(params=["worker", "cluster"])
def stream(request, broker, tmp_path):
    return Stream(broker, tmp_path / "project", is_cluster=request.param == "cluster")
