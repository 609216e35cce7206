"""Reading back the records that were rejected."""

from pathlib import Path
from typing import Any

import msgspec

from clickloom_featurestore.durable import read_hint, replacing, write_record
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import DEAD_LETTERS
from clickloom_featurestore.project import Project
from clickloom_workers.kafka.client import open_producer
from clickloom_workers.kafka.dead_letters import replay_messages
from clickloom_workers.kafka.outgoing import deliver


class _Replayed(msgspec.Struct):
    format: int = 1
    stop: int = 0  # the first letter that has not been sent back


def newest_dead_letters(project: Project, count: int) -> list[dict[str, Any]]:
    with open_log(project.log) as log:
        stop = log.manifest.table(DEAD_LETTERS).stop
        letters = log.numbered(DEAD_LETTERS, stop - count, stop).collect()
    rows = letters.select("place", "cause", "detail", "record").to_dicts()
    return [row | {"record": (row["record"] or b"").decode(errors="replace")} for row in rows]


def write_dead_letters(project: Project, path: Path) -> int:
    """Write each record as it came, one a line, and return how many there are."""
    written = 0
    with open_log(project.log) as log, replacing(path) as draft, draft.open("wb") as file:
        for letters in log.batches(DEAD_LETTERS, 0, 1 << 16):
            records = letters["record"].drop_nulls()
            file.writelines(record.replace(b"\n", b" ") + b"\n" for record in records)
            written += len(records)
    return written


def replay_dead_letters(project: Project) -> int:
    """Send those that came from Kafka back to their topics, and return how many there are.

    Each is sent once. One that is rejected again is a new letter.
    """
    path = project.state / "replayed.json"
    first = (read_hint(path, _Replayed, _Replayed().format) or _Replayed()).stop
    with open_log(project.log) as log:
        stop = log.manifest.table(DEAD_LETTERS).stop
        unsent = log.numbered(DEAD_LETTERS, first, stop)
        letters = unsent.unique("place", maintain_order=True).collect()
    sent = deliver(open_producer(project.settings.kafka), replay_messages(letters))
    if sent:
        write_record(path, _Replayed(stop=stop))
    return sent
