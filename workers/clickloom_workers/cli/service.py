"""What long-running commands share: a metrics endpoint, and logging the error that ends them."""

import errno
import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from clickloom_models.errors import ClickloomError
from clickloom_workers.runtime.logs import log_event

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from clickloom_featurestore.project import Project
    from clickloom_workers.monitoring.endpoint import Exporter


def explained(error: Exception) -> str | None:
    """What to tell the user, unless the error is our own bug."""
    if os.strerror(errno.ENOSPC) in str(error):  # RocksDB and Polars raise their own types
        return f"the disk is full ({error}). Free some space and run this again."
    return str(error) if isinstance(error, ClickloomError | OSError) else None


@contextmanager
def service(
    project: Project, exporter: Exporter, host: str, port: int | None
) -> Iterator[CollectorRegistry | None]:
    """Gives the registry of metrics, if a port asks for them."""
    try:
        if port is None:
            yield None
        else:
            from clickloom_workers.monitoring.endpoint import exporting

            with exporting(project, exporter, host, port) as registry:
                yield registry
    except Exception as error:
        log_event("failed", explained(error) or traceback.format_exc(), logging.ERROR)
        raise SystemExit(1) from error
