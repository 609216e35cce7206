"""What a worker last said about itself. Reading this loads no numerical library."""

from typing import Literal

import msgspec

from clickloom_featurestore.log.manifest import EventCounts
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.atomic_files import read_hint, write_record
from clickloom_featurestore.storage.locks import is_locked

FORMAT = 1
LOCK = "worker.lock"  # not the writer's: testing that one could make a starting writer give up
_FILE = "worker.json"
_STALLED_S = 300

WorkerState = Literal["starting", "running", "stalled", "stopped", "died"]


class TableUse(msgspec.Struct, frozen=True):
    """Since the worker started."""

    lookups: int
    disk_reads: int
    evictions: int


class Heartbeat(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    time_s: float
    state: WorkerState
    lag: dict[str, int] = {}  # messages not yet committed, by input topic
    has_caught_up: bool = False  # with its input, at some time since it started
    brokers_answer: bool = True
    transactions_s: dict[str, float] = {}  # how long the oldest has been seen open, by topic
    lost: int = 0  # input messages that a cluster's join workers passed on, and that never came
    tables: dict[str, TableUse] = {}
    recent: EventCounts = msgspec.field(
        default_factory=EventCounts
    )  # what the last `recent_s` added
    recent_s: float = 0.0


def last_heartbeat(project: Project) -> Heartbeat | None:
    """As written. None if no worker has run here."""
    return read_hint(project.state / _FILE, Heartbeat, FORMAT)


def read_heartbeat(project: Project, now_s: float) -> Heartbeat | None:
    """With the state that the worker is in now, which it may not have lived to write."""
    is_alive = is_locked(project.state / LOCK)
    beat = last_heartbeat(project)
    if beat is None or beat.state == "stopped":
        return beat
    if not is_alive:
        return msgspec.structs.replace(beat, state="died")
    if beat.state == "running" and now_s > beat.time_s + _STALLED_S:
        return msgspec.structs.replace(beat, state="stalled")
    return beat


def write_heartbeat(project: Project, beat: Heartbeat) -> None:
    write_record(project.state / _FILE, beat)
