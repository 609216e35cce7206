"""What ingesting some files would read from them, without changing anything."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.units import datetime_of
from clickloom_workers.events.aggregates import expanded
from clickloom_workers.events.batch import Kind
from clickloom_workers.reading.check_summary import summary
from clickloom_workers.reading.content import Content
from clickloom_workers.reading.inputs import Input, find_inputs
from clickloom_workers.reading.run import Run
from clickloom_workers.reading.sorting import Spool
from clickloom_workers.reading.suggestions import sample_of, suggest, unused_columns
from clickloom_workers.reading.trial_join import TrialJoin
from clickloom_workers.reading.unpacking import open_content
from clickloom_workers.runtime.tables import as_plain_text

_MOST_SAMPLES = 4
_QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
_WINDOWS_S = {"5m": 300, "10m": 600, "30m": 1800} | {
    f"{h}h": 3600 * h for h in (1, 2, 6, 12, 24, 72, 168)
}


@dataclass(frozen=True, slots=True)
class FileCheck:
    name: str
    records: int
    # Our field, and the columns that it is read from.
    fields: dict[str, list[str]]
    unused: list[str]
    # Why `ingest` would stop at this file.
    refusal: str | None


@dataclass(frozen=True, slots=True)
class Rejected:
    cause: str
    records: int
    example: str


@dataclass(frozen=True, slots=True)
class AtPosition:
    position: int
    impressions: int
    clicks: int
    click_rate: float


@dataclass(frozen=True, slots=True)
class Check:
    """Counts are of what the files hold, before duplicates are dropped."""

    files: list[FileCheck]
    impressions: int
    clicks: int
    ads: int
    ignored: int
    ignored_types: dict[str, int]
    rejected: list[Rejected]
    first_time: datetime | None
    last_time: datetime | None
    positions: list[AtPosition]
    # The shares of distinct clicks whose impression is in the files, and in join.window too.
    join_rate: float | None
    in_window_rate: float | None
    click_delays_s: dict[str, float]
    # By dotted key, as they would be written in clickloom.toml.
    suggested_settings: dict[str, object]
    warnings: list[str]

    def __repr__(self) -> str:
        return as_plain_text(summary(self))


def check(
    paths: Sequence[Path | str | Input],
    settings: Settings | None = None,
    *,
    format: str | None = None,
    log: Log | None = None,
) -> Check:
    """Read the files as `ingest` would into this log, and say what they hold."""
    settings, scratch = settings or Settings(), Path(tempfile.gettempdir())
    sources = log.manifest.sources if log else {}
    # Files are described whole, and judged by what is new in them.
    whole = Run(settings, format, {}, log)
    new = Run(settings, format, sources, log) if sources.get("files") else whole
    files, times = list[FileCheck](), list[int]()
    causes, examples = Counter[str](), dict[str, str]()
    samples: dict[tuple[str, ...], Content] = {}  # by their columns
    with closing(Spool(scratch)) as spool:
        join = TrialJoin(spool)
        for source in find_inputs(paths):
            with open_content(source, settings.input.encoding, scratch) as content:
                for events, _, _ in whole.read(file := whole.reader(content)):
                    for part in expanded(events, 1 << 18):
                        join.add(part)
                    stamps = events["time_us"].filter(events["kind"] != Kind.AD).to_numpy()
                    times += [int(stamps.min()), int(stamps.max())] if len(stamps) else []
                for _ in new.read(new.reader(content)) if new is not whole else ():
                    pass
                unused = unused_columns(file)
                fields = {
                    name: list(found)
                    for name in whole.layout.paths
                    if (found := file.paths_read.get(name))
                }
                files.append(FileCheck(content.name, file.records, fields, unused, new.refusal))
                if len(samples) < _MOST_SAMPLES and (*fields, *unused) not in samples:
                    samples[*fields, *unused] = sample_of(content)
            causes, examples = causes + file.causes, file.examples | examples
        clicks = join.matches()
    if error := new.all_ignored_error():
        files[0] = replace(files[0], refusal=files[0].refusal or error)

    delays, clicks_at = clicks["delay_s"].drop_nulls().to_numpy(), Counter(clicks["position"])
    in_window = (delays >= -settings.join.skew.us / 1e6) & (delays <= settings.join.window.us / 1e6)
    delays_s = {
        name: float(np.quantile(delays, q)) for name, q in _QUANTILES.items() if len(delays)
    }
    suggested: dict[str, object] = {
        ".".join(filter(None, ("input", table, f'"{key}"' if "." in key else key))): value
        for (table, key), value in suggest(list(samples.values()), settings, format).items()
    }
    if delays_s and not any({"clicked", "clicks"} & set(file.fields) for file in files):
        fitting = (name for name, window_s in _WINDOWS_S.items() if window_s >= 2 * delays_s["p99"])
        suggested["join.window"] = next(fitting, "168h")
    return Check(
        files=files,
        impressions=join.kinds[Kind.IMPRESSION],
        clicks=join.kinds[Kind.CLICK],
        ads=join.kinds[Kind.AD],
        ignored=whole.ignored,
        ignored_types=dict(whole.ignored_types.most_common(20)),
        rejected=[Rejected(cause, count, examples[cause]) for cause, count in causes.most_common()],
        first_time=datetime_of(min(times)) if times else None,
        last_time=datetime_of(max(times)) if times else None,
        positions=[
            AtPosition(position, shown, clicks_at[position], clicks_at[position] / shown)
            for position, shown in sorted(join.positions.items())
        ],
        join_rate=len(delays) / len(clicks) if len(clicks) else None,
        in_window_rate=int(in_window.sum()) / len(clicks) if len(clicks) else None,
        click_delays_s=delays_s,
        suggested_settings=suggested,
        warnings=whole.warnings(),
    )
