"""Replacing several parts of the state folder as one.

The new parts are made elsewhere, then renamed together to `incoming`. That is the commit. They are
moved into place one by one, and if that is cut short, whoever next opens the state finishes it.
"""

import os
import shutil
import struct
from contextlib import suppress
from pathlib import Path

from clickloom_featurestore.storage.atomic_files import sync
from clickloom_featurestore.storage.locks import exclusive

_INCOMING, _OUTGOING = "incoming", "outgoing"
_READERS = "log/readers.lock"
_LOCKS = (_READERS, "training/lock", "models/lock")
_SIGNALS = ("counters/signals", "catalogue/signals")


def swap_in(state: Path, parts: Path, *, settings_changed: bool = False) -> None:
    """Each entry of `parts` takes the place of its namesake. The caller holds the writer lock.

    It waits for those who are reading the log. Online readers carry on with the new parts, unless
    those are `settings_changed`: then they fail, since their settings would give wrong values.
    """
    for path in (*parts.rglob("*"), parts):
        sync(path)
    (state / _READERS).parent.mkdir(exist_ok=True)
    with exclusive(state / _READERS):
        for name in _LOCKS if settings_changed else (*_LOCKS, *_SIGNALS):  # others hold these open
            if (state / name).exists() and (parts / name).parent.exists():
                (parts / name).unlink(missing_ok=True)
                os.link(state / name, parts / name)
        parts.rename(state / _INCOMING)
        sync(state)
        finish_swap(state)


def finish_swap(state: Path) -> None:
    incoming = state / _INCOMING
    if not incoming.exists():
        return
    with exclusive(state / "swap.lock"):
        if not incoming.exists():
            return
        (outgoing := incoming / _OUTGOING).mkdir(exist_ok=True)
        for part in sorted(set(incoming.iterdir()) - {outgoing}):
            if (outgoing / part.name).exists():  # then what is in its place was made since the kill
                shutil.rmtree(state / part.name, ignore_errors=True)
            with suppress(FileNotFoundError):
                (state / part.name).rename(outgoing / part.name)
            part.rename(state / part.name)
        sync(state)
        for name in _SIGNALS:
            _announce(outgoing / name)
        shutil.rmtree(incoming)


def _announce(signals: Path) -> None:
    """Tell readers that no table is published, and that the database has changed."""
    with suppress(FileNotFoundError), signals.open("r+b") as file:
        _, changes = struct.unpack("qq", file.read(16).ljust(16, b"\0"))
        os.pwrite(file.fileno(), struct.pack("qq", 0, changes + 1), 0)
