"""Which of the log's labels can be trusted. Reading this loads no numerical library."""

import msgspec

from clickloom_featurestore.log.manifest import CLICKS, IMPRESSIONS, Manifest, read_manifest
from clickloom_featurestore.project import Project
from clickloom_featurestore.storage.atomic_files import read_hint, read_record, write_record
from clickloom_featurestore.storage.damage import REBUILD, DamageError
from clickloom_featurestore.storage.swap import finish_swap

FORMAT = 1
_FILE = "labels.json"
_LAST_MINUTES_US = 120_000_000  # a click outage takes in the minute before its first


class ClickOutage(msgspec.Struct, frozen=True):
    """A time in which far fewer clicks came than expected, so that no row's label is known."""

    start_us: int
    stop_us: int
    impressions: int
    clicks: int
    expected_clicks: float  # 0 if there has never been a click to expect from


class Labels(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    closed_us: int = 0  # impressions before this have had their whole window
    unlabelled: tuple[ClickOutage, ...] = ()

    @property
    def outage(self) -> ClickOutage | None:
        """The one that reaches the newest label. `click_outage` says if it is a real one."""
        return next((each for each in self.unlabelled if each.stop_us >= self.closed_us), None)


def click_outage(labels: Labels, manifest: Manifest) -> ClickOutage | None:
    """The ongoing one, unless the log merely ends before its last minute's clicks have come."""
    if (outage := labels.outage) is None:
        return None
    shown_us, clicked_us = (
        max((min(s.max_us, manifest.newest_us) for s in manifest.table(table).segments), default=0)
        for table in (IMPRESSIONS, CLICKS)
    )
    return None if shown_us - _LAST_MINUTES_US < outage.start_us <= clicked_us else outage


def read_labels(project: Project) -> Labels:
    """As the writer last saw them. Read this before opening the log, which is then no older."""
    path = project.state / _FILE
    if labels := read_record(path, Labels, FORMAT, REBUILD):
        return labels
    finish_swap(project.state)
    manifest = read_manifest(project.log)  # from format 2 on, the file precedes the first commit
    if manifest.format > 1 and manifest.tables and not path.exists():
        raise DamageError(path, "it is missing", REBUILD)
    return read_record(path, Labels, FORMAT, REBUILD) or Labels()


def ensure_labels(project: Project) -> None:
    """A writer derives them all again, so it replaces a file that is missing or damaged."""
    if read_hint(project.state / _FILE, Labels, FORMAT) is None:
        write_labels(project, Labels())


def write_labels(project: Project, labels: Labels) -> None:
    write_record(project.state / _FILE, labels)
