"""Keeps a replica's model registry equal to the others', through the models topic.

The key `listing` says which models exist and which is live. `<id>/<n>` is a part of a model.
"""

import logging
import random
from collections.abc import Mapping
from contextlib import closing
from threading import Event

import msgspec

from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.registry import Listing
from clickloom_models.errors import ClickloomError
from clickloom_workers.cluster.compacted import CompactedTopic
from clickloom_workers.cluster.registry_replica import RegistryReplica
from clickloom_workers.cluster.topics import Names

_LISTING = b"listing"
_PART_BYTES = 900_000
_RETRY_S = 5.0
_log = logging.getLogger(__name__)


class _Exchange:
    def __init__(self, registry: RegistryReplica, topic: CompactedTopic, stop: Event) -> None:
        self._registry, self._topic, self._stop = registry, topic, stop
        self._shared: Listing | None = None
        self._keys: set[bytes] = set()  # of every part in the topic
        self._parts: dict[bytes, bytes] = {}  # those that have come since the last sync

    def step(self) -> None:
        if not self._take(self._topic.read()):
            return
        try:
            if not self._registry.differs(self._shared):
                self._parts.clear()
            elif not self._sync():
                self._topic.rewind()
                self._shared, self._keys, self._parts = None, set(), {}
                self._stop.wait(random.random())  # or two writers could fence each other for ever
        except ClickloomError as error:  # a damaged registry is no reason to stop counting
            _log.warning("Models cannot be shared: %s", error)
            self._stop.wait(_RETRY_S)

    def _sync(self) -> bool:
        if self._registry.has_changes(self._shared) and not self._take(self._topic.claim()):
            return False
        parts: dict[str, list[bytes]] = {}
        for key, part in self._parts.items():
            parts.setdefault(_model_of(key), []).append(part)
        packages = {model: b"".join(each) for model, each in parts.items()}
        return self._registry.sync(self._shared, packages, self._send)

    def _take(self, changes: Mapping[bytes, bytes | None] | None) -> bool:
        for key, value in (changes or {}).items():
            self._parts.pop(key, None)
            if value is None:
                self._keys.discard(key)
            elif key == _LISTING:
                self._shared = msgspec.json.decode(value, type=Listing)
            else:
                self._keys.add(key)
                self._parts[key] = value
        return changes is not None

    def _send(self, listing: Listing, packages: dict[str, bytes]) -> bool:
        kept = set(listing.ids.values())
        pairs: dict[bytes, bytes | None] = {
            f"{model}/{number}".encode(): package[start : start + _PART_BYTES]
            for model, package in packages.items()
            for number, start in enumerate(range(0, len(package), _PART_BYTES))
        }
        pairs[_LISTING] = msgspec.json.encode(listing)
        pairs |= {key: None for key in self._keys if _model_of(key) not in kept}
        return self._topic.write(pairs.items()) and self._take(pairs)


def _model_of(key: bytes) -> str:
    return key.decode().partition("/")[0]


def share_models(project: Project, stop: Event) -> None:
    settings = project.settings
    with closing(CompactedTopic(settings, Names.of(settings).models, stop)) as topic:
        exchange = _Exchange(RegistryReplica(project.models), topic, stop)
        while not stop.is_set():
            exchange.step()
