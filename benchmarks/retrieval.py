"""`get_historical_features` for all of `click_features`, beside Feast's DuckDB store.

Both hold the same history. clickloom replays its log. DuckDB has the features ready made: a Parquet
file for each view, with a row for each key at each impression, and a TTL of a second to keep its
join small. With --asked-only its files hold just the rows that will be asked for.
"""

import argparse
import json
import tempfile
import time
from datetime import timedelta
from pathlib import Path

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


def timed(store: FeatureStore, rows: pd.DataFrame) -> tuple[pd.DataFrame, float, float]:
    service = store.get_feature_service("click_features")
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    found = store.get_historical_features(rows, service).to_df()
    return found, time.perf_counter() - wall_s, time.process_time() - cpu_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=300_000, help="in the log")
    parser.add_argument("--rows", type=int, default=100_000, help="to retrieve")
    parser.add_argument("--asked-only", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        project = init_project(folder / "ours")
        write_events(Market(options.impressions, seed=100), folder / "events.jsonl")
        clickloom(project.folder, "ingest", folder / "events.jsonl")
        clickloom(project.folder, "train")
        with open_history(project) as log:
            logged = logged_impressions(log, 0, END_OF_TIME_US)
        rows = logged.drop_duplicates().sample(options.rows, random_state=0).reset_index(drop=True)
        store = FeatureStore(str(project.folder))
        timed(store, rows.head(1000))  # loads the kernels
        ours, wall_s, cpu_s = timed(store, rows)
        stock = stock_store(folder / "stock", store, timedelta(seconds=1), offline_store="duckdb")
        history = ours if options.asked_only else timed(store, logged)[0]
        for view in stock.list_feature_views():
            keys = [*view.join_keys, "event_timestamp"]
            table = history[[*keys, *(feature.name for feature in view.features)]]
            table.drop_duplicates(keys).to_parquet(view.batch_source.path, index=False)
        theirs, their_wall_s, their_cpu_s = timed(stock, rows)
        assert_same(ours, rows.merge(theirs, how="left"), ours.columns.difference(rows.columns))
    result = {
        "rows": options.rows,
        "log": options.impressions,
        "DuckDB holds": len(history),
        "features": len(ours.columns) - len(rows.columns),
        "clickloom s": wall_s,
        "CPU s": cpu_s,
        "DuckDB s": their_wall_s,
        "DuckDB CPU s": their_cpu_s,
        "ratio": their_wall_s / wall_s,
    }
    print(json.dumps(result))
    print_rows([result])


if __name__ == "__main__":
    main()
