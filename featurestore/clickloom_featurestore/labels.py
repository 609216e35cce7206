"""Which of the log's labels can be trusted. Reading this loads no numerical library."""

import msgspec

from clickloom_featurestore.durable import read_hint, write_record
from clickloom_featurestore.log.manifest import Manifest
from clickloom_featurestore.project import Project

FORMAT = 1
_FILE = "labels.json"
_LAST_MINUTES_US = 120_000_000  # a stretch takes in the minute before its first


class Stretch(msgspec.Struct, frozen=True):
    """A time in which far fewer clicks came than expected, so that no row's label is known."""

    start_us: int
    stop_us: int
    impressions: int
    clicks: int
    expected_clicks: float  # 0 if there has never been a click to expect from


class Labels(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    closed_us: int = 0  # impressions before this have had their whole window
    unlabelled: tuple[Stretch, ...] = ()

    @property
    def outage(self) -> Stretch | None:
        """The stretch that reaches the newest label. `click_outage` says if it is a real one."""
        return next((each for each in self.unlabelled if each.stop_us >= self.closed_us), None)


def click_outage(labels: Labels, manifest: Manifest) -> Stretch | None:
    """The ongoing stretch, unless the log merely ends before its last minute's clicks have come."""
    if (stretch := labels.outage) is None:
        return None
    shown_us, clicked_us = (
        max((segment.max_us for segment in manifest.table(table).segments), default=0)
        for table in ("impressions", "clicks")
    )
    return None if shown_us - _LAST_MINUTES_US < stretch.start_us <= clicked_us else stretch


def read_labels(project: Project) -> Labels:
    """As the writer last saw them. Read this before opening the log, which is then no older.

    Without a readable file no window counts as closed, until the next writer derives it again.
    """
    return read_hint(project.state / _FILE, Labels, FORMAT) or Labels()


def write_labels(project: Project, labels: Labels) -> None:
    write_record(project.state / _FILE, labels)
