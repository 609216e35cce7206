"""Finding rows that have no id, and that another export holds at other lines.

They would count twice. Files are compared at a sample of their timestamps, which is denser towards
their ends. A timestamp is sampled by its hash, so files that overlap sample the same ones.
"""

from collections import deque

import numpy as np
import polars as pl

from clickloom_featurestore.log.reader import Log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_models.hashing import combine_each
from clickloom_models.units import datetime_of

_FIELDS = ["time_us", "ad_id", "position", "user_id", "query"]
_SAMPLE_ROWS, _CHANCE_ROWS = 2048, 40
_MOST_ROWS = 1 << 16  # where timestamps are so coarse that a few moments hold more
_FILES_KEPT = 256


def _fingerprints(rows: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([rows["time_us"], rows["id"], rows[_FIELDS].hash_rows().alias("content")])


def _sampled(rows: pl.DataFrame) -> pl.DataFrame:
    times_us, wanted = rows["time_us"].to_numpy(), np.zeros(len(rows), bool)
    luck = combine_each(times_us.astype(np.uint64), np.ones(len(rows), np.uint64)).astype(float)
    for distance in (1, times_us - times_us.min(), times_us.max() - times_us):
        rank, last = luck * distance, min(_SAMPLE_ROWS, len(rows)) - 1
        wanted[np.flatnonzero(rank <= np.partition(rank, last)[last])[:_MOST_ROWS]] = True
    return rows.filter(wanted)


class Overlaps:
    def __init__(self, log: Log | None) -> None:
        self._log = log
        self._earlier: deque[tuple[object, pl.DataFrame]] = deque(maxlen=_FILES_KEPT)
        self._sample: pl.DataFrame | None = None

    def add(self, impressions: pl.DataFrame) -> None:
        """Some of the present file's rows that had no id."""
        if len(impressions):
            more = _fingerprints(_sampled(impressions))
            self._sample = more if self._sample is None else _sampled(self._sample.vstack(more))

    def end_file(self, name: str, partition: object, *, has_grown: bool) -> str | None:
        """An error, if most rows repeat where the files overlap."""
        own, self._sample = self._sample, None
        if own is None:
            return None
        if has_grown:  # its earlier lines may hold equal rows of the moment where these start
            own = own.filter(pl.col("time_us") > pl.min("time_us"))
        earlier = (rows for folder, rows in self._earlier if folder == partition)
        others = pl.concat([own.clear(), *earlier, *self._logged(own["time_us"])])
        self._earlier.append((partition, own))
        others = others.filter(pl.col("time_us").is_in(own["time_us"].implode())).unique()
        # A row with the same id on both sides is a known duplicate, and says nothing.
        gone = others.join(own, ["content", "id"], "anti")
        new = own.join(others, ["content", "id"], "anti").join(gone, "time_us", "semi")
        repeats_us = new.join(gone, "content", "semi")["time_us"].to_numpy()
        # A few rows, such as corrected dead letters, may match by chance. Require more than that.
        least = max(len(new), min(len(gone.join(new, "time_us", "semi")), _CHANCE_ROWS))
        if 2 * len(repeats_us) <= least:
            return None
        until = datetime_of(int(repeats_us.max()))
        return (
            f"{name} has rows with no id, up to about {until:%F %T} UTC, "
            "that have the time, ad, position, user and query of rows in another file, at other "
            'lines. If they are other impressions, set input.repeats = "count". If not, cut the '
            "overlap; to mend a file that was ingested, keep each row on its line."
        )

    def _logged(self, times_us: pl.Series) -> list[pl.DataFrame]:
        if (
            self._log is None
            or not self._log.manifest.event_counts.impressions
            or times_us.is_empty()
        ):
            return []
        first_us, last_us = np.percentile(times_us, [0, 100], method="nearest").tolist()
        rows = self._log.between(IMPRESSIONS, first_us, last_us + 1).select("id", *_FIELDS)
        rows = rows.filter(pl.col("time_us").is_in(times_us.implode())).head(16 * _MOST_ROWS)
        return [_fingerprints(rows.collect(engine="streaming"))]
