"""What ingesting some files would read from them, without changing anything."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.units import datetime_of
from clickloom_workers.events.batch import Kind
from clickloom_workers.events.decoding import POSITION_ZERO
from clickloom_workers.events.layouts import field_names, layout_of, normalize_name
from clickloom_workers.reading import suggestions
from clickloom_workers.reading.check_summary import summary
from clickloom_workers.reading.content import Content
from clickloom_workers.reading.file_reader import FileReader
from clickloom_workers.reading.inputs import Input, find_inputs
from clickloom_workers.reading.refusal import refusal_of
from clickloom_workers.reading.sorting import Spool
from clickloom_workers.reading.trial_join import Matches, TrialJoin
from clickloom_workers.reading.unpacking import open_content
from clickloom_workers.runtime.tables import as_plain_text

_QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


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

    def __repr__(self) -> str:
        return as_plain_text(summary(self))


def check(
    paths: Sequence[Path | str | Input],
    settings: Settings | None = None,
    *,
    format: str | None = None,
) -> Check:
    """Read the files as `ingest` would, and say what they hold."""
    inputs, scratch = find_inputs(paths), Path(tempfile.gettempdir())
    with closing(Spool(scratch)) as spool:
        survey = _Survey(settings or Settings(), format, TrialJoin(spool))
        for source in inputs:
            with open_content(source, survey.settings.input.encoding, scratch) as content:
                survey.read(content)
        return survey.result()


class _Survey:
    def __init__(self, settings: Settings, format: str | None, join: TrialJoin) -> None:
        self.settings, self._join = settings, join
        self._layout = layout_of(settings, format)
        self._is_native = (format or settings.input.format) == "clickloom"
        self._files: list[FileCheck] = []
        self._kinds: Counter[int] = Counter()
        self._types: Counter[str] = Counter()
        self._causes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._times: list[int] = []
        self._ignored = 0

    def read(self, content: Content) -> None:
        if content.is_blank():
            self._files.append(FileCheck(content.name, 0, {}, [], None))
            return
        reader, prefix = FileReader(content, self.settings, self._layout), f"{len(self._files)}-"
        for chunk in reader.chunks(0, lambda lines, _: prefix + pl.Series(lines).cast(pl.String)):
            self._join.add(chunk.events)
            if chunk.types is not None:
                self._types.update(dict(chunk.types.drop_nulls().rename("t").value_counts().rows()))
            times = chunk.events["time_us"].filter(chunk.events["kind"] != Kind.AD).to_numpy()
            self._times += [int(times.min()), int(times.max())] if len(times) else []
        self._ignored += reader.ignored
        self._kinds += reader.kinds
        self._causes += reader.causes
        self._examples = reader.examples | self._examples
        self._files.append(
            FileCheck(
                content.name, reader.records, reader.fields(), reader.unused(), refusal_of(reader)
            )
        )

    def result(self) -> Check:
        matches, join = self._join.matches(), self.settings.join
        delays_us = matches.delays_us
        in_window = (delays_us <= join.window.us) & (delays_us >= -join.skew.us)
        clicks_at = Counter(matches.positions.tolist())
        delays_s = {
            name: float(np.quantile(delays_us, share)) / 1e6
            for name, share in (_QUANTILES.items() if len(delays_us) else ())
        }
        unknown = {
            value: count
            for value, count in self._types.most_common()
            if normalize_name(value) and normalize_name(value) not in self._layout.types
        }
        return Check(
            files=self._files,
            impressions=self._kinds[Kind.IMPRESSION],
            clicks=self._kinds[Kind.CLICK],
            ads=self._kinds[Kind.AD],
            ignored=self._ignored,
            ignored_types=dict(list(unknown.items())[:20]),
            rejected=[Rejected(c, n, self._examples[c]) for c, n in self._causes.most_common()],
            first_time=datetime_of(min(self._times)) if self._times else None,
            last_time=datetime_of(max(self._times)) if self._times else None,
            positions=[
                AtPosition(position, shown, clicks_at[position], clicks_at[position] / shown)
                for position, shown in sorted(self._join.impressions_by_position.items())
            ],
            join_rate=_share(len(delays_us), matches),
            in_window_rate=_share(int(in_window.sum()), matches),
            click_delays_s=delays_s,
            suggested_settings=self._suggest(list(unknown), delays_s),
        )

    def _suggest(self, unknown_types: list[str], delays_s: dict[str, float]) -> dict[str, object]:
        names = [name for file in self._files for name in file.unused]
        if self._is_native and (format := suggestions.suggest_format(names)):
            return {"input.format": format}
        found: dict[str, object] = {}
        if self._is_native:
            for field, columns in self._suggest_fields().items():
                key = f'input.fields."{field}"' if "." in field else f"input.fields.{field}"
                found[key] = columns[0] if len(columns) == 1 else columns
            for ours, theirs in suggestions.suggest_types(unknown_types).items():
                found[f"input.types.{ours}"] = theirs
        shown = self._join.impressions_by_position
        if 2 * self._causes[POSITION_ZERO] > shown[1]:
            found["input.first_position"] = 0
        elif self._layout.first_position == 0 and shown[2] and not shown[1]:
            found["input.first_position"] = 1
        if delays_s and not any("clicked" in file.fields for file in self._files):
            found["join.window"] = suggestions.suggest_window(delays_s["p99"])
        return found

    def _suggest_fields(self) -> dict[str, list[str]]:
        """Impressions and clicks may have different names for one field."""
        found: dict[str, list[str]] = {}
        for file in self._files:
            missing = [name for name in field_names(self.settings) if name not in file.fields]
            for field, column in suggestions.suggest_fields(missing, file.unused).items():
                found[field] = list(dict.fromkeys([*found.get(field, ()), column]))
        return found


def _share(count: int, matches: Matches) -> float | None:
    return count / matches.clicks if matches.clicks else None
