"""`get_historical_features` for all of `click_features`, beside Feast's DuckDB store.

Both answer the same question, by different work. clickloom replays its log, so its time grows with
the log. DuckDB has the features ready made, and making them is not timed: a Parquet file for each
view, and a TTL of a second to keep its join small. Each log gives two cases. In one, DuckDB holds
the same history: a row for each key at each impression. In the other, it holds only the rows that
will be asked for. Each side is warmed up, and then the two take turns.
"""

import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
from feast import FeatureStore

from benchmarks.benchmark import Benchmark, Cases, Found, Goal
from benchmarks.feast_peer import assert_same, stock_store
from benchmarks.inputs import ingested
from benchmarks.timing import Row
from clickloom_featurestore.feast_plugin.historical import logged_impressions
from clickloom_featurestore.log.reader import END_OF_TIME_US
from clickloom_workers.jobs.init import init_project

_ASKED, _SAME = "Only the rows asked for", "The same history"
_ROW_GROUP = 122_880  # DuckDB's own size: it scans one group on one thread


def timed(store: FeatureStore, rows: pd.DataFrame) -> tuple[pd.DataFrame, float, float]:
    service = store.get_feature_service("click_features")
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    found = store.get_historical_features(rows, service).to_df()
    return found, time.perf_counter() - wall_s, time.process_time() - cpu_s


def fill_files(stock: FeatureStore, history: pd.DataFrame) -> None:
    for view in stock.list_feature_views():
        keys = [*view.join_keys, "event_timestamp"]
        table = history[[*keys, *(feature.name for feature in view.features)]].drop_duplicates(keys)
        table.to_parquet(view.batch_source.path, index=False, row_group_size=_ROW_GROUP)


@dataclass
class Retrieval(Benchmark):
    small: int = 300_000  # impressions in the log
    large: int = 1_000_000
    rows: int = 100_000  # to retrieve
    repeats: int = 1

    TRIAL: ClassVar = {"small": 20_000, "large": 20_000, "rows": 500}

    def prepare(self) -> None:
        ingested(self.small), ingested(self.large)

    def cases(self) -> Cases:
        return {size: partial(self._measure, getattr(self, size)) for size in ("small", "large")}

    def goals(self, found: Found) -> Iterator[Goal]:
        for row in found.get("large", ()):
            peer = f"Feast on DuckDB, holding {row['DuckDB holds'].lower()}"
            yield Goal("Historical retrieval", peer, 5, row["Ratio"])

    def _measure(self, impressions: int) -> Iterator[Row]:
        project = init_project(shutil.copytree(ingested(impressions), self.new_folder() / "ours"))
        logged = logged_impressions(project, 0, END_OF_TIME_US, "event_timestamp")
        rows = logged.drop_duplicates().sample(self.rows, random_state=0).reset_index(drop=True)
        store, ttl = FeatureStore(str(project.folder)), timedelta(seconds=1)
        stock = stock_store(self.new_folder(), store, ttl, offline_store="duckdb")
        for case, held in ((_ASKED, rows), (_SAME, logged)):
            fill_files(stock, timed(store, held)[0])  # this warms clickloom up
            if held is rows:
                timed(stock, rows.head(100))
            times = []
            for _ in range(self.repeats):
                (ours, *mine), (theirs, *other) = timed(store, rows), timed(stock, rows)
                times.append(mine + other)
            assert_same(ours, rows.merge(theirs, how="left"), ours.columns.difference(rows.columns))
            wall_s, cpu_s, their_wall_s, their_cpu_s = np.median(times, axis=0).tolist()
            yield {
                "Impressions in the log": impressions,
                "DuckDB holds": case,
                "Features": len(ours.columns) - len(rows.columns),
                "clickloom, s": wall_s,
                "Its CPU, s": cpu_s,
                "DuckDB, s": their_wall_s,
                "DuckDB's CPU, s": their_cpu_s,
                "Ratio": their_wall_s / wall_s,
            }
