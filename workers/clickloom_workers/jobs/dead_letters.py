"""Reading back the records that were rejected."""

import logging
from collections.abc import Iterator
from pathlib import Path

import msgspec
import polars as pl
from confluent_kafka import KafkaError, Producer

from clickloom_featurestore.log.reader import Log, open_log
from clickloom_featurestore.log.tables import DEAD_LETTERS
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.atomic_files import read_record, replacing, write_record
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.limits import MAX_RECORD_BYTES
from clickloom_workers.kafka.client import open_producer
from clickloom_workers.kafka.dead_letters import PLACE, replay_message
from clickloom_workers.kafka.outgoing import UNFIT, send_each

_REPLAYED_AT_ONCE = 2000
# The producer refuses no size. The broker checks it after compression, as it did the first time.
_ANY_RECORD = {"message.max.bytes": 4 * MAX_RECORD_BYTES, "compression.type": "gzip"}
_log = logging.getLogger(__name__)


class _Replayed(msgspec.Struct):
    format: int = 1
    stop: int = 0  # the first dead letter that has not been tried
    unsent: list[int] = []  # earlier ones that are to be tried again


def newest_dead_letters(project: Project, count: int) -> pl.DataFrame:
    with open_log(project.log) as log:
        stop = log.manifest.table(DEAD_LETTERS).stop
        letters = log.numbered(DEAD_LETTERS, stop - count, stop).collect()
    records = [(record or b"").decode(errors="replace") for record in letters["record"]]
    return letters.select("place", "cause", "detail", record=pl.Series(records, dtype=pl.String))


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
    """Send those that came from Kafka back to their topics, and return how many went.

    Each is sent once. One that is rejected again is a new letter. One that its topic can never
    take is passed over with a warning. After any other failure, the next call sends what is left.
    """
    path, sent, failure = project.state / "replayed.json", 0, ""
    replayed = _read_replayed(path)
    producer = open_producer(project.settings.kafka, _ANY_RECORD)
    with open_log(project.log) as log:
        for letters in _unsent(log, replayed):
            numbers, refusals = letters["seq"].to_list(), _send_back(producer, letters)
            unsent = set(replayed.unsent) - set(numbers)
            for at, error in refusals.items():
                cause = f"Kafka did not take the record from {letters['place'][at]}: {error.str()}."
                if error.code() in UNFIT:
                    _log.warning("%s To ingest it, use `clickloom dead-letters -o FILE`.", cause)
                else:
                    unsent.add(numbers[at])
                    failure = failure or cause
            replayed = _Replayed(stop=max(replayed.stop, numbers[-1] + 1), unsent=sorted(unsent))
            write_record(path, replayed)
            sent += len(letters) - len(refusals)
    if failure:
        raise ClickloomError(f"{failure} {sent:,} were sent. Run this again to send the rest.")
    return sent


def _read_replayed(path: Path) -> _Replayed:
    remedy = "Run `clickloom rebuild`, which discards it. The next replay then sends every letter."
    return read_record(path, _Replayed, _Replayed().format, remedy) or _Replayed()


def _unsent(log: Log, replayed: _Replayed) -> Iterator[pl.DataFrame]:
    """The dead letters to replay. A message that was rejected twice appears once."""
    first, stop = min([replayed.stop, *replayed.unsent]), log.manifest.table(DEAD_LETTERS).stop
    wanted = (
        log.numbered(DEAD_LETTERS, first, stop)
        .filter((pl.col("seq") >= replayed.stop) | pl.col("seq").is_in(replayed.unsent))
        .filter(pl.col("place").str.contains(PLACE.pattern))
        .select("seq", "place")
        .unique("place", keep="last", maintain_order=True)
        .collect()
    )
    for part in wanted.iter_slices(_REPLAYED_AT_ONCE):
        letters = log.numbered(DEAD_LETTERS, part["seq"][0], part["seq"][-1] + 1)
        yield letters.filter(pl.col("seq").is_in(part["seq"].implode())).collect()


def _send_back(producer: Producer, letters: pl.DataFrame) -> dict[int, KafkaError]:
    messages = [replay_message(*row) for row in letters.select("place", "record", "key").rows()]
    refusals = send_each(producer, messages)
    # A compacted topic refuses a message with no key, and 0.2.0 kept none.
    keyless = [at for at, error in refusals.items() if error.code() == KafkaError.INVALID_RECORD]
    keyless = [at for at in keyless if messages[at].key is None]
    keyed = [messages[at]._replace(key=letters["place"][at].encode()) for at in keyless]
    for at in keyless:
        del refusals[at]
    return refusals | {keyless[at]: error for at, error in send_each(producer, keyed).items()}
