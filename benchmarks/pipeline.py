"""The whole of `clickloom ingest`, beside a loop that only gets and puts 15 RocksDB counters.

The loop's keys are built before its clock starts. Ours runs from a JSON file, start-up included.
"""

import argparse
import struct
import tempfile
import time
from pathlib import Path

import polars as pl
from rocksdict import BlockBasedOptions, Cache, Options, Rdict

from benchmarks.timing import Cost, clickloom, print_rows
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.output import write_events

_LEVELS = ("ad_id", "url", "bid_term", "ad_group_id", "campaign_id", "advertiser_id")
FAMILIES = (
    *((field,) for field in ("query", "user_id", *_LEVELS)),
    *(("query", field) for field in ("ad_id", "url", "bid_term", "advertiser_id")),
    *(("user_id", field) for field in ("query", "ad_id", "advertiser_id")),
)
_COUNT = struct.Struct("d")


def plain_loop(market: Market, folder: Path, ad_id: str) -> tuple[Cost, float]:
    """Its cost, and its count for one ad."""
    options, blocks = Options(raw_mode=True), BlockBasedOptions()
    blocks.set_bloom_filter(10, False)
    blocks.set_block_cache(Cache(512 << 20))
    options.set_block_based_table_factory(blocks)
    database, wall_s, cpu_s = Rdict(str(folder), options), 0.0, 0.0
    columns = [
        pl.concat_str(pl.lit("+".join(fields)), *fields, separator="|").cast(pl.Binary)
        for fields in FAMILIES
    ]
    for chunk in market.chunks():
        keys = chunk.impressions.select(pl.concat_list(columns).explode().drop_nulls()).to_series()
        pending = keys.to_list()
        wall_s, cpu_s = wall_s - time.perf_counter(), cpu_s - time.process_time()
        for key in pending:
            value = database.get(key)
            database[key] = _COUNT.pack(_COUNT.unpack(value)[0] + 1 if value else 1)
        wall_s, cpu_s = wall_s + time.perf_counter(), cpu_s + time.process_time()
    (count,) = _COUNT.unpack(database[f"ad_id|{ad_id}".encode()])
    database.close()
    return Cost(wall_s, cpu_s, 0), count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=1_000_000)
    size = parser.parse_args().impressions
    market = Market(size, seed=100)
    ad_id = next(market.chunks()).impressions["ad_id"].mode().min()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_events(Market(20_000), folder / "warm.jsonl")
        clickloom(folder / "warm", "ingest", folder / "warm.jsonl")  # compiles the kernels
        write_events(market, folder / "events.jsonl")
        ours = clickloom(folder / "ours", "ingest", folder / "events.jsonl")
        theirs, count = plain_loop(market, folder / "plain", ad_id)
        # The loop does not decay, so compare with the impressions that we logged.
        with open_log(Project.open(folder / "ours").log) as log:
            assert len(log.scan(IMPRESSIONS).filter(ad_id=ad_id).collect()) == count
    print_rows(
        [
            {
                "Work": work,
                "Impressions a second": size / cost.wall_s,
                "Per CPU-second": size / cost.cpu_s,
                "Ratio by the clock": theirs.wall_s / cost.wall_s,
            }
            for work, cost in (("clickloom ingest", ours), ("rocksdict get and put", theirs))
        ]
    )


if __name__ == "__main__":
    main()
