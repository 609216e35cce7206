"""`get_historical_features` for all of `click_features`, beside Feast's DuckDB store.

Both answer the same question, by different work. clickloom replays its log, so its time grows with
the log. DuckDB has the features ready made, and making them is not timed: a Parquet file for each
view, and a TTL of a second to keep its join small. Each log gives two cases. In one, DuckDB holds
the same history: a row for each key at each impression. In the other, it holds only the rows that
will be asked for. Each side is warmed up, then the two take turns, and the medians are given.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from feast import FeatureStore

from benchmarks.feast_peer import assert_same, stock_store
from benchmarks.timing import clickloom, print_rows
from clickloom_featurestore.feast_plugin.historical import logged_impressions
from clickloom_featurestore.history import open_history
from clickloom_featurestore.log.reader import END_OF_TIME_US
from clickloom_workers.jobs.init import init_project
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events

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


def measure(folder: Path, impressions: int, asked: int, repeats: int) -> Iterator[dict[str, Any]]:
    project = init_project(folder / "ours")
    write_events(Market(impressions, seed=100), folder / "events.jsonl")
    clickloom(project.folder, "ingest", folder / "events.jsonl")
    clickloom(project.folder, "train")
    with open_history(project) as log:
        logged = logged_impressions(log, 0, END_OF_TIME_US)
    rows = logged.drop_duplicates().sample(asked, random_state=0).reset_index(drop=True)
    store = FeatureStore(str(project.folder))
    stock = stock_store(folder / "stock", store, timedelta(seconds=1), offline_store="duckdb")
    for case, held in (("the asked rows", rows), ("the same history", logged)):
        fill_files(stock, timed(store, held)[0])  # this warms clickloom up
        if held is rows:
            timed(stock, rows.head(100))
        times = []
        for _ in range(repeats):
            (ours, *mine), (theirs, *other) = timed(store, rows), timed(stock, rows)
            times.append(mine + other)
        assert_same(ours, rows.merge(theirs, how="left"), ours.columns.difference(rows.columns))
        wall_s, cpu_s, their_wall_s, their_cpu_s = np.median(times, axis=0).tolist()
        yield {
            "log": impressions,
            "DuckDB holds": case,
            "features": len(ours.columns) - len(rows.columns),
            "clickloom s": wall_s,
            "CPU s": cpu_s,
            "DuckDB s": their_wall_s,
            "DuckDB CPU s": their_cpu_s,
            "ratio": their_wall_s / wall_s,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    logs = [300_000, 1_000_000]
    parser.add_argument("--impressions", type=int, nargs="+", default=logs, help="in each log")
    parser.add_argument("--rows", type=int, default=100_000, help="to retrieve")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    results: list[dict[str, Any]] = []
    for impressions in options.impressions:
        with tempfile.TemporaryDirectory() as name:
            results += measure(Path(name), impressions, options.rows, options.repeats)
    print(json.dumps({**vars(options), "results": results}))
    print_rows(results)


if __name__ == "__main__":
    main()
