"""Logs on standard error: lines for a person on a terminal, else one JSON object a line."""

import faulthandler
import json
import logging
import sys
from datetime import UTC, datetime

from clickloom_workers.runtime.display import printable

_log = logging.getLogger("clickloom")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


class _Readable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def configure_logs() -> None:
    """Once in each process. Libraries are heard only when they warn."""
    faulthandler.enable(2)  # or a crash in a native library would end it without a word
    handler = logging.StreamHandler()
    readable = _Readable("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")
    handler.setFormatter(readable if sys.stderr.isatty() else _Json())
    logging.basicConfig(
        level=logging.WARNING, handlers=[handler], force=True
    )  # over a library's own
    logging.captureWarnings(True)
    for name in ("clickloom", "clickloom_workers"):
        logging.getLogger(name).setLevel(logging.INFO)


def log_event(event: str, message: str, level: int = logging.INFO, /, **fields: object) -> None:
    """`event` is a fixed word to search for, and `message` says the same to a person."""
    _log.log(level, message, extra={"fields": {"event": event, **fields}})
