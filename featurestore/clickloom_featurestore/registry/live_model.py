"""The model to serve now: it follows the registry, and outlasts a damaged file."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clickloom_featurestore.registry.registry import Index, Registry
from clickloom_models.click.model import ClickModel
from clickloom_models.errors import ClickloomError

_CHECK_EVERY_S = 0.25
_RETRY_EVERY_S = 5.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class VersionedModel:
    version: int
    model: ClickModel
    unseen_us: int  # it was fitted to nothing from here on; 0 if its card is damaged


def load_version(registry: Registry, version: int) -> VersionedModel:
    model = registry.load_stored(version)
    try:
        return VersionedModel(version, model, registry.stored_card(version).data.last_us + 1)
    except ClickloomError as error:  # it can still serve
        _log.warning("%s", error)
        return VersionedModel(version, model, 0)


class LiveModel:
    """For any number of threads."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._registry = Registry(folder)
        self._clock = clock
        self._lock = threading.Lock()
        self._current: VersionedModel | None = None
        self._inode = 0  # of the current model's file
        self._check_at = float("-inf")
        self._retry_at: dict[int, float] = {}

    def current(self) -> VersionedModel | None:
        # While one thread loads a new model, the others go on with the old one.
        if self._clock() >= self._check_at and self._lock.acquire(blocking=self._current is None):
            try:
                if self._clock() >= self._check_at:
                    self._refresh()
                    self._check_at = self._clock() + _CHECK_EVERY_S
            finally:
                self._lock.release()
        return self._current

    def _refresh(self) -> None:
        index = self._index()
        for version in reversed(index.served):
            path, inode = self._registry.model_file(version), self._inode
            with suppress(OSError):
                inode = path.stat().st_ino
            is_current = self._current and self._current.version == version
            if is_current and inode == self._inode:
                return
            if self._may_try(version):
                try:
                    self._current = load_version(self._registry, version)
                    self._inode = inode
                    return
                except ClickloomError as error:
                    self._failed(version, error)
            if is_current:
                return
        # An empty index withdraws nothing: the folder is away for a moment in a swap.
        if self._current and self._current.version <= index.withdrawn:
            self._current = None

    def _index(self) -> Index:
        try:
            return self._registry.index()
        except ClickloomError as error:
            if self._may_try(0):
                self._failed(0, error)
            return Index() if self._current else self._registry.index_from_cards()

    def _may_try(self, version: int) -> bool:
        return self._clock() >= self._retry_at.get(version, float("-inf"))

    def _failed(self, version: int, error: ClickloomError) -> None:
        """Warn, and leave this version alone for a while. Version 0 stands for the index."""
        _log.warning("%s", error)
        self._retry_at[version] = self._clock() + _RETRY_EVERY_S
