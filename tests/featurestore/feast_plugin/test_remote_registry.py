from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from feast import FeatureService, ValueType
from feast.protos.feast.registry import RegistryServer_pb2_grpc
from feast.registry_server import RegistryServer

from tests.conftest import wait_until
from tests.featurestore.feast_plugin.test_coexistence import ONLINE, open_repo, own_view
from tests.featurestore.feast_plugin.test_offline_store import at
from tests.trained import impression

ROWS = [{"ad_id": "a"}]


class Calls(grpc.ServerInterceptor):
    count = 0

    def intercept_service(self, continuation, details):
        self.count += 1
        return continuation(details)


@pytest.fixture
def remote(store_of, tmp_path):
    """Feast's registry server. Its own `start_server` would listen on every interface."""
    project, owner = store_of([impression(0, ad_id="a")])
    calls = Calls()
    server = grpc.server(ThreadPoolExecutor(2), interceptors=[calls])
    RegistryServer_pb2_grpc.add_RegistryServerServicer_to_server(
        RegistryServer(owner.registry, store=owner), server
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()

    def connect(**registry):
        inner = {"type": "sqlite", "path": str(project.folder / "data" / "online.db")}
        return open_repo(
            tmp_path / "client",
            project=owner.project,
            registry={"registry_type": "remote", "path": f"127.0.0.1:{port}"} | registry,
            online_store={"type": ONLINE, "folder": str(project.folder), "inner": inner},
        )

    yield owner, connect, calls
    server.stop(None).wait()


def test_repeated_lookups_do_not_call_the_registry(remote, tmp_path):
    owner, connect, calls = remote
    budgets = at(0, ad_id=["a"], budget=[10])
    owner.apply(list(own_view(tmp_path, "budgets", "ad_id", ValueType.STRING, budgets)))
    owner.write_to_online_store("budgets", budgets)
    store = connect()
    service = store.get_feature_service("click_features")
    requests = ["ad_stats:ad_impressions"], service, ["ad_stats:ad_impressions", "budgets:budget"]
    counts = []
    for _ in range(3):
        for features in requests:
            found = store.get_online_features(features, [ROWS[0] | {"query": "", "user_id": ""}])
            assert found.to_dict()["ad_impressions"] == [1]
        assert found.to_dict()["budget"] == [10]
        counts.append(calls.count)
    assert 0 < counts[0] == counts[-1]


def define(store, feature):
    view = store.get_feature_view("ad_stats")[[feature]]
    store.apply([FeatureService(name="own", features=[view])])


@pytest.mark.parametrize("cause", ["refresh", "apply", "ttl"])
def test_a_changed_service_is_planned_again(remote, cause):
    owner, connect, _ = remote
    store = connect(cache_ttl_seconds=1 if cause == "ttl" else 0)
    define(owner, "ad_clicks")

    def served():
        service = store.get_feature_service("own")
        return list(store.get_online_features(service, ROWS).to_dict())[1:]

    assert served() == ["ad_clicks"]
    define(store if cause == "apply" else owner, "ad_impressions")
    if cause == "refresh":
        store.refresh_registry()
    elif cause == "ttl":
        wait_until(lambda: served() != ["ad_clicks"])
    assert served() == ["ad_impressions"]
