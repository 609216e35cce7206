"""Feast's online store: clickloom's views from the live state, and all others from an inner store.

It overrides `get_online_features`, and so leans on Feast's internals. The tests hold it equal to
the path through `online_read`.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from feast import FeatureService, FeatureView, RepoConfig, metrics
from feast.infra.online_stores.helpers import get_online_store_from_config
from feast.infra.online_stores.online_store import OnlineStore
from feast.infra.registry.base_registry import BaseRegistry
from feast.infra.supported_async_methods import SupportedAsyncMethods
from feast.online_response import OnlineResponse
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from feast.repo_config import get_online_config_from_type

from clickloom_featurestore.feast_plugin.passes import Passes
from clickloom_featurestore.feast_plugin.plan import FeatureRefs, Plan, compute
from clickloom_featurestore.feast_plugin.remote_registry import CachedRemoteRegistry
from clickloom_featurestore.feast_plugin.request import EntityRows, to_columns
from clickloom_featurestore.feast_plugin.response import Computed, Vector
from clickloom_featurestore.feast_plugin.source import is_ours
from clickloom_featurestore.feast_plugin.store_config import StoreConfig, with_inner
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_models.units import datetime_of

_MOST_PLANS = 1024
_Rows = list[tuple[datetime | None, dict[str, Value] | None]]


class ClickloomOnlineStoreConfig(StoreConfig):
    inner: dict[str, Any] = {"type": "sqlite", "path": "data/online.db"}  # noqa: RUF012 (copied)

    def model_post_init(self, context: Any) -> None:
        """Feast precomputes a service's vectors only in an instance of its Redis store."""
        if str(self.inner.get("type")).endswith(("redis", "RedisOnlineStore")):
            with suppress(ImportError):  # Feast says what to install once the store is used
                from feast.infra.online_stores.redis import RedisOnlineStore

                RedisOnlineStore.register(ClickloomOnlineStore)


class _Inner(NamedTuple):
    store: OnlineStore
    config: RepoConfig


class _Own(NamedTuple):
    settings: Settings
    reader: OnlineReader


def _delegated(name: str) -> Callable[..., Any]:
    def method(self: ClickloomOnlineStore, config: RepoConfig, *args: Any, **named: Any) -> Any:
        store, config = self._inner(config)
        return getattr(store, name)(config, *args, **named)

    return method


class ClickloomOnlineStore(OnlineStore):
    """Safe across threads and forks. Threads that race to open something each open their own."""

    def __init__(self) -> None:
        self._opened_inner: _Inner | None = None
        self._opened_own: _Own | None = None
        self._plans: dict[object, tuple[datetime, Plan]] = {}
        self._remote: CachedRemoteRegistry | None = None

    @property
    def async_supported(self) -> SupportedAsyncMethods:
        return SupportedAsyncMethods(read=True)

    def get_online_features(
        self,
        config: RepoConfig,
        features: FeatureRefs,
        entity_rows: EntityRows,
        registry: BaseRegistry,
        project: str,
        full_feature_names: bool = False,
        include_feature_view_version_metadata: bool = False,
    ) -> OnlineResponse:
        options = full_feature_names, include_feature_view_version_metadata
        plan = self._plan(config, features, registry, project, full_feature_names)
        if not plan.own:
            store, config = self._inner(config)
            return store.get_online_features(
                config, features, entity_rows, registry, project, *options
            )
        columns = plan.columns(entity_rows)
        computed = self._compute(config, plan, columns)
        if not options[1] and (response := plan.own_response(columns, computed)):
            return response
        begun = plan.begin(columns)
        if plan.others:
            store, config = self._inner(config)
            store._read_features_per_fv(config, *plan.inner_read(begun))
        return plan.finish(begun, computed, options[1])

    async def get_online_features_async(
        self,
        config: RepoConfig,
        features: FeatureRefs,
        entity_rows: EntityRows,
        registry: BaseRegistry,
        project: str,
        full_feature_names: bool = False,
        include_feature_view_version_metadata: bool = False,
    ) -> OnlineResponse:
        """Our views wait for no network, so they are computed in place, with no thread."""
        options = full_feature_names, include_feature_view_version_metadata
        request = features, entity_rows, registry, project, *options
        plan = self._plan(config, features, registry, project, full_feature_names)
        if not plan.others:
            return self.get_online_features(config, *request)
        store, inner_config = self._inner(config)
        if not store.async_supported.read:
            return await asyncio.to_thread(self.get_online_features, config, *request)
        if not plan.own:
            return await store.get_online_features_async(inner_config, *request)
        columns = plan.columns(entity_rows)
        computed, begun = self._compute(config, plan, columns), plan.begin(columns)
        await store._read_features_per_fv_async(inner_config, *plan.inner_read(begun))
        return plan.finish(begun, computed, options[1])

    def online_read(
        self,
        config: RepoConfig,
        table: FeatureView,
        entity_keys: list[EntityKey],
        requested_features: list[str] | None = None,
    ) -> _Rows:
        if not is_ours(table):
            store, config = self._inner(config)
            return store.online_read(config, table, entity_keys, requested_features)
        if not entity_keys:
            return []
        settings, reader = self._own(config)
        names = requested_features or [feature.name for feature in table.features]
        aliases = table.projection.join_key_map
        rows = [
            {aliases.get(name, name): value for name, value in zip(*pair, strict=True)}
            for pair in ((key.join_keys, key.entity_values) for key in entity_keys)
        ]
        computed = compute(reader, Passes.of(settings, [(table, names)], False), to_columns(rows))
        now = datetime_of(computed.now_us)
        values = zip(*(Vector.FromString(each).values for each in computed.vectors()), strict=True)
        return [
            (now, dict(zip(names, row, strict=True))) if found else (None, None)
            for found, row in zip(computed.found(computed.passes.views[0]), values, strict=True)
        ]

    async def online_read_async(
        self,
        config: RepoConfig,
        table: FeatureView,
        entity_keys: list[EntityKey],
        requested_features: list[str] | None = None,
    ) -> _Rows:
        store, inner_config = self._inner(config)
        request = table, entity_keys, requested_features
        if not is_ours(table) and store.async_supported.read:
            return await store.online_read_async(inner_config, *request)
        return await asyncio.to_thread(self.online_read, config, *request)

    def online_write_batch(
        self, config: RepoConfig, table: FeatureView, data: list[Any], progress: Any
    ) -> None:
        if not is_ours(table):
            store, config = self._inner(config)
            store.online_write_batch(config, table, data, progress)
        elif data:
            raise ClickloomError(
                f"The view {table.name} is computed from events, and cannot be written to. "
                "Send events with `clickloom ingest` or `clickloom worker`."
            )

    async def online_write_batch_async(
        self, config: RepoConfig, table: FeatureView, data: list[Any], progress: Any
    ) -> None:
        await asyncio.to_thread(self.online_write_batch, config, table, data, progress)

    def update(
        self,
        config: RepoConfig,
        tables_to_delete: Sequence[FeatureView],
        tables_to_keep: Sequence[FeatureView],
        entities_to_delete: Sequence[Any],
        entities_to_keep: Sequence[Any],
        partial: bool,
    ) -> None:
        self._plans, self._opened_own = {}, None  # the settings may have changed too
        self._remote = None
        delete, keep = _others(tables_to_delete), _others(tables_to_keep)
        if delete or keep:
            store, config = self._inner(config)
            store.update(config, delete, keep, entities_to_delete, entities_to_keep, partial)

    def teardown(
        self, config: RepoConfig, tables: Sequence[FeatureView], entities: Sequence[Any]
    ) -> None:
        """Only the inner store is torn down: clickloom's state is never deleted."""
        store, config = self._inner(config)
        store.teardown(config, _others(tables), entities)

    online_append = _delegated("online_append")
    online_append_async = _delegated("online_append_async")
    read_precomputed_vectors = _delegated("read_precomputed_vectors")
    write_precomputed_vector = _delegated("write_precomputed_vector")
    retrieve_online_documents = _delegated("retrieve_online_documents")
    retrieve_online_documents_v2 = _delegated("retrieve_online_documents_v2")
    update_online_store_async = _delegated("update_online_store_async")  # DynamoDB's own
    initialize = _delegated("initialize")

    async def close(self) -> None:
        if self._opened_inner:
            await self._opened_inner.store.close()

    def _is_versioned_read_supported(self) -> bool:
        return False

    def _get_client(self, settings: ClickloomOnlineStoreConfig) -> Any:
        """The inner Redis, in which Feast lists the keys to precompute."""
        inner = get_online_config_from_type(settings.inner["type"])(**settings.inner)
        store = get_online_store_from_config(inner)
        if not hasattr(store, "_get_client"):
            raise NotImplementedError  # Feast then skips the service, as for that store alone
        return store._get_client(inner)

    def _inner(self, config: RepoConfig) -> _Inner:
        if self._opened_inner is None or self._opened_inner.config.project != config.project:
            inner = with_inner(config, "online")
            self._opened_inner = _Inner(get_online_store_from_config(inner.online_store), inner)
        return self._opened_inner

    def _own(self, config: RepoConfig) -> _Own:
        if (own := self._opened_own) is None:
            project = config.online_store.open_project(config)
            own = self._opened_own = _Own(project.settings, OnlineReader(project))
        return own

    def _plan(
        self,
        config: RepoConfig,
        features: FeatureRefs,
        registry: BaseRegistry,
        project: str,
        full_names: bool,
    ) -> Plan:
        """A plan lasts as long as Feast's own copy of the registry."""
        if config.registry.registry_type == "remote":
            remote = self._remote
            if remote is None or not remote.is_current(registry):
                remote = CachedRemoteRegistry(registry, config.registry.cache_ttl_seconds)
            registry = self._remote = remote
        named = features.name if isinstance(features, FeatureService) else tuple(features or ())
        key = named, project, full_names
        loaded_at = getattr(registry, "cached_registry_proto_created", None)
        if (
            (cached := self._plans.get(key))
            and cached[0] == loaded_at
            and registry.is_cache_valid()
        ):
            return cached[1]
        plan = Plan(lambda: self._own(config).settings, registry, project, features, full_names)
        self._check_versioned_read_support(plan.own)
        if plan.others:
            self._inner(config).store._check_versioned_read_support(plan.others)
        if loaded_at is not None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans = {}
            self._plans[key] = loaded_at, plan
        return plan

    def _compute(self, config: RepoConfig, plan: Plan, columns: dict[str, list[Any]]) -> Computed:
        started = time.monotonic()
        computed = compute(self._own(config).reader, plan.passes, columns)
        if metrics._config.online_features:
            metrics.track_online_store_read(time.monotonic() - started)
            for view in plan.passes.views:
                found, width = computed.found(view), view.wanted.stop - view.wanted.start
                present = width * sum(found)
                metrics.track_feature_statuses(view.name, present, width * len(found) - present, 0)
        return computed


def _others(tables: Sequence[FeatureView]) -> list[FeatureView]:
    return [table for table in tables if not is_ours(table)]
