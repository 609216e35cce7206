"""One file, a chunk of events at a time, with counts of what it held."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.jit import Array
from clickloom_workers.events.batch import Kind
from clickloom_workers.events.decoding import AMBIGUOUS_DATE, Decoded, Decoder
from clickloom_workers.events.faults import rejects_of
from clickloom_workers.events.json_records import JsonRecords
from clickloom_workers.events.layouts import Layout
from clickloom_workers.events.mapping import Mapper
from clickloom_workers.events.records import Records
from clickloom_workers.events.texts import hashes
from clickloom_workers.reading.content import Block, Content
from clickloom_workers.reading.inputs import partition_of
from clickloom_workers.reading.parquet import instants_in, parse_rows, row_as_json
from clickloom_workers.reading.tables import Table

# A file is given up when it starts with this many bad records and no good one.
_HOPELESS_RECORDS = 10_000

# Makes ids for rows that have none, from their lines and the hashes of their timestamps.
type NameRows = Callable[[Array, Array], pl.Series]


class Chunk(NamedTuple):
    """A record's number is the line on which it starts, from 0."""

    decoded: Decoded
    rejects: pl.DataFrame
    unnamed: Array  # the records that had no id, and were given one
    bytes_read: int


class FileReader:
    def __init__(self, content: Content, settings: Settings, layout: Layout) -> None:
        self.content, self.layout, self.input = content, layout, settings.input
        path = PurePath(content.name.lower())
        self.partition = {k: v for k, v in partition_of(content.name).items() if layout.reads(k)}
        patterns = (pattern.lower() for pattern in self.input.click_files if pattern)
        self.holds_clicks = any(fnmatch(path.name, each) or path.match(each) for each in patterns)
        self.decoder = Decoder(settings, layout, takes_counts=True)
        self._mapper = Mapper(layout, has_null_words=content.is_table)
        self.paths_read = self._mapper.paths_read
        self.table = Table(content, layout, self.input) if content.is_table else None
        is_zoned = self.input.time_zone != "UTC"
        self._instants = instants_in(content.parquet) if is_zoned and content.parquet else set()
        self._looked_for_date_order = False
        self.lines = self.records = self.ignored = 0
        self.kinds, self.positions = Counter[int](), Counter[int]()
        self.types, self.causes = Counter[str](), Counter[str]()
        self.examples: dict[str, str] = {}

    def chunks(self, first: int, name_rows: NameRows) -> Iterator[Chunk]:
        """Chunks that end before line `first` are passed over."""
        for block, bytes_read in self._blocks():
            if block.stop <= first:
                self.records = self.lines = block.stop
                continue
            records, self.lines = self._map(block), block.stop
            self.records += len(records.rows) + len(records.faults)
            for part, _ in records.parts(block.stop):
                yield self._chunk(part, partial(self._raw, block), name_rows, bytes_read)
            if self.causes.total() == self.records >= _HOPELESS_RECORDS:
                return

    def _blocks(self) -> Iterator[tuple[Block, int]]:
        content, reads, first = self.content, self.layout.reads, 0
        table, records = self.table and Table(content, self.layout, self.input), JsonRecords(reads)
        for data, bytes_read in content.chunks():
            if table:
                block = table.read(data, first, is_last=bytes_read >= content.size)
            elif content.parquet:
                raw: Any = partial(row_as_json, data, first)
                block = Block(
                    first + len(data), parse_rows(data, first, self.layout, self._instants), raw
                )
            else:
                lines = enumerate(split := data.split(b"\n"), first)
                texts = {at: line for at, line in lines if line and not line.isspace()}
                parsed = records.parse(list(texts), list(texts.values()))
                block = Block(first + len(split) - 1, parsed, texts.__getitem__)
            yield block, bytes_read
            first = block.stop

    def _map(self, block: Block) -> Records:
        return self._mapper.map(
            part._replace(
                columns={k: [v] * len(part.numbers) for k, v in self.partition.items()}
                | dict(part.columns)
            )
            for part in block.parsed
        )

    def _raw(self, block: Block, number: int) -> bytes:
        raw = block.raw(number).rstrip(b"\r")
        if self.partition and raw.startswith(b'{"'):
            return json.dumps(self.partition)[:-1].encode() + b"," + raw[1:]
        return raw

    def _chunk(
        self, records: Records, raw: Callable[[int], bytes], name_rows: NameRows, bytes_read: int
    ) -> Chunk:
        rows, unnamed = records.rows, np.zeros(0, np.int64)

        def identify(numbers: Array) -> pl.Series:
            nonlocal unnamed
            stamps, unnamed = hashes(rows.get_column("timestamp", default=None), len(rows)), numbers
            return name_rows(numbers, stamps[np.searchsorted(rows["record"].to_numpy(), numbers)])

        labelled = "clicked" in rows and bool(self.table or self.content.parquet)
        kind = Kind.IMPRESSION if self.table and "position" in rows else None
        kind = Kind.IMPRESSION if labelled else Kind.CLICK if self.holds_clicks else kind
        decode = partial(self.decoder.decode, records, identify, kind, labelled=labelled)
        decoded = decode()
        if not self._looked_for_date_order and any(
            cause == AMBIGUOUS_DATE for cause, _ in decoded.faults.values()
        ):
            # One 13/04/2026 anywhere in the file says what its 03/04/2026 means.
            self._looked_for_date_order = True
            frames = (self._map(block).rows for block, _ in self._blocks())
            self.decoder.times.learn_order(
                each["timestamp"] for each in frames if "timestamp" in each
            )
            decoded = decode()
        where = f"{self.content.name} {self.content.unit}"
        rejects = rejects_of(decoded.faults, lambda at: f"{where} {at + 1}", raw)
        self.causes.update(rejects["cause"])
        self.examples = dict(rejects["cause", "detail"].reverse().rows()) | self.examples
        self.ignored += len(decoded.ignored)
        if len(decoded.ignored) and "type" in rows:
            self.types.update(
                rows["type"].filter(np.isin(rows["record"], decoded.ignored)).drop_nulls()
            )
        self.kinds.update(dict(decoded.events["kind"].value_counts().rows()))
        self.positions.update(dict(decoded.events["position"].value_counts().rows()))
        return Chunk(decoded, rejects, unnamed, bytes_read)
