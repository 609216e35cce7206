"""A remote registry whose answers last for `cache_ttl_seconds`, as those of the others do."""

from datetime import UTC, datetime
from time import monotonic
from typing import Any

from feast.infra.registry.base_registry import BaseRegistry

_LOADED = "clickloom_loaded"


class CachedRemoteRegistry:
    """Feast keeps what it resolves for a request only if the registry says when it was loaded."""

    def __init__(self, registry: BaseRegistry, ttl_seconds: int) -> None:
        self._registry, self.cached_registry_proto_created = registry, datetime.now(UTC)
        self._expires_s = monotonic() + (ttl_seconds or float("inf"))
        # `refresh_registry` empties this cache, which is its only trace in a remote registry.
        self._services = getattr(registry, "_feature_service_cache", {})
        self._services.clear()
        self._services[_LOADED] = []

    def is_current(self, registry: BaseRegistry) -> bool:
        return registry is self._registry and self.is_cache_valid()

    def is_cache_valid(self) -> bool:
        return _LOADED in self._services and monotonic() < self._expires_s

    def __getattr__(self, name: str) -> Any:
        return getattr(self._registry, name)
