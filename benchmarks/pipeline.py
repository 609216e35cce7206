"""The whole of `clickloom ingest`, beside a loop that only gets and puts 15 RocksDB counters.

The loop's keys are built before its clock starts. It takes the start of the log, so that its
state stays small. Ours runs from a JSON file, start-up included.
"""

import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import polars as pl
from rocksdict import BlockBasedOptions, Cache, Options, Rdict

from benchmarks.benchmark import Benchmark, Cases
from benchmarks.inputs import SEED, compile_kernels, events, lines_of, write_lines
from benchmarks.timing import Cost, Row, clickloom, require_equal
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_workers.simulator.market import Market

_LEVELS = ("ad_id", "url", "bid_term", "ad_group_id", "campaign_id", "advertiser_id")
FAMILIES = (
    *((field,) for field in ("query", "user_id", *_LEVELS)),
    *(("query", field) for field in ("ad_id", "url", "bid_term", "advertiser_id")),
    *(("user_id", field) for field in ("query", "ad_id", "advertiser_id")),
)
_COUNT = struct.Struct("d")


def plain_loop(rows: pl.DataFrame, folder: Path, ad_id: str) -> tuple[Cost, float]:
    """Its cost, and its count for one ad."""
    options, blocks = Options(raw_mode=True), BlockBasedOptions()
    blocks.set_bloom_filter(10, False)
    blocks.set_block_cache(Cache(512 << 20))
    options.set_block_based_table_factory(blocks)
    database = Rdict(str(folder), options)
    columns = [
        pl.concat_str(pl.lit("+".join(fields)), *fields, separator="|").cast(pl.Binary)
        for fields in FAMILIES
    ]
    keys = rows.select(pl.concat_list(columns).explode().drop_nulls()).to_series().to_list()
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    for key in keys:
        value = database.get(key)
        database[key] = _COUNT.pack(_COUNT.unpack(value)[0] + 1 if value else 1)
    cost = Cost(time.perf_counter() - wall_s, time.process_time() - cpu_s)
    (count,) = _COUNT.unpack(database[f"ad_id|{ad_id}".encode()])
    database.close()
    return cost, count


@dataclass
class Pipeline(Benchmark):
    impressions: int = 1_000_000

    TRIAL: ClassVar = {"impressions": 20_000}

    def prepare(self) -> None:
        compile_kernels()
        events(self.impressions)

    def cases(self) -> Cases:
        return {"ingest": self._compare}

    def _compare(self) -> Iterator[Row]:
        self.prepare()
        folder, start = self.new_folder(), next(Market(self.impressions, SEED).chunks()).impressions
        path = write_lines(lines_of(events(self.impressions)), folder / "events.jsonl")
        ours, ad_id = clickloom(folder, "ingest", path), start["ad_id"].mode().min()
        theirs, count = plain_loop(start, self.new_folder(), ad_id)
        # The loop does not decay, so compare with the impressions that we logged.
        with open_log(Project.open(folder).log) as log:
            logged = log.scan(IMPRESSIONS).filter(pl.col("seq") < len(start), ad_id=ad_id).collect()
        require_equal(f"Impressions of {ad_id}", len(logged), count)
        for work, size, cost in (
            ("`clickloom ingest`", self.impressions, ours),
            ("rocksdict get and put", len(start), theirs),
        ):
            yield {
                "Work": work,
                "Impressions": size,
                "A second": size / cost.wall_s,
                "Per CPU-second": size / cost.cpu_s,
                "Ratio by the clock": size / cost.wall_s * theirs.wall_s / len(start),
            }
