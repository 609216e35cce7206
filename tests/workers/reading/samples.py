"""Records to read, and the outcome of reading them in plain Python values."""

import json
import random
from dataclasses import dataclass, field

import msgspec

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.units import Duration
from clickloom_workers.events.batch import Kind
from clickloom_workers.events.messages import MessageDecoder
from clickloom_workers.reading.files import FileSource

START_S = 1_772_359_200
START_US = START_S * 1_000_000


def settings_with(**input_settings):
    return msgspec.convert(
        {"input": input_settings}, Settings, dec_hook=lambda _, text: Duration(text)
    )


def impression(number=1, **changes):
    record = {
        "type": "impression",
        "impression_id": f"i{number}",
        "timestamp": START_S + number,
        "ad_id": "a1",
        "position": 1,
    }
    return {name: value for name, value in (record | changes).items() if value is not None}


def encoded(record):
    return json.dumps(record).encode() if isinstance(record, dict | list) else record


def lines(records):
    return b"".join(encoded(record) + b"\n" for record in records)


def mixed_records(seed, count):
    """Every kind of record, good and bad, with many equal timestamps."""
    rng = random.Random(seed)
    records = []
    for number in range(count):
        when = START_S + rng.randrange(count // 4)
        ads = [rng.choice([{"ad_id": f"a{at}"}, f"a{at}"]) for at in range(rng.randint(1, 4))]
        choices = [
            impression(number, timestamp=when, query=f" q{number % 7}", interests=["b", "a"]),
            impression(number, timestamp="2026-03-01T10:00:05Z", type=None, **{"User ID": 7}),
            impression(number, timestamp=when * 1000, title="half \ud83d", age=float("nan")),
            {"type": "request", "request_id": f"r{number}", "timestamp": when, "ads": ads},
            {
                "type": "click",
                "impression_id": f"i{rng.randrange(count)}",
                "timestamp": "2026-03-01 10:00:09",
            },
            {"type": "ad", "ad_id": f"a{number % 5}", "title": f"t{number}", "timestamp": when},
            {"type": "conversion", "value": 10**50},
            impression(number, position="top"),
            rng.choice([b'{"type": "click", "impr', b'{"a" 1}', b'{"query": "\xff"}', b"7"]),
        ]
        records.append(rng.choices(choices, [4, 4, 1, 4, 4, 1, 1, 1, 1])[0])
    return records


@dataclass
class Outcome:
    events: list = field(default_factory=list)
    rejects: list = field(default_factory=list)
    ignored: int = 0
    sources: dict = field(default_factory=dict)
    skipped: list = field(default_factory=list)
    warnings: list = field(default_factory=list)

    def commit(self, batch):
        for row in batch.events.drop("record", strict=False).iter_rows(named=True):
            self.events.append({name: value for name, value in row.items() if value is not None})
        self.rejects += batch.rejects.to_dicts()
        self.ignored += batch.ignored
        self.sources = json.loads(json.dumps(self.sources | batch.progress))
        return self

    @property
    def causes(self):
        return [reject["cause"] for reject in self.rejects]

    @property
    def impressions(self):
        return [event for event in self.events if event["kind"] == Kind.IMPRESSION]

    def column(self, name):
        return [event.get(name) for event in self.events]

    def unordered(self):
        return sorted(map(repr, self.events)), sorted(self.causes), self.ignored


def decode(records, *, format=None, default_kind=None, **input_settings):
    decoder = MessageDecoder(settings_with(**input_settings), format)
    batch = decoder.decode(list(map(encoded, records)), "offset {}".format, default_kind)
    return Outcome(warnings=decoder.warnings()).commit(batch)


def read(folder, *paths, after=None, batches=None, format=None, **input_settings):
    """Carries on from `after`. With `batches`, stops there as a killed run would."""
    outcome = after or Outcome()
    names = [path if path == "-" or "://" in str(path) else str(folder / path) for path in paths]
    settings = settings_with(**input_settings)
    with FileSource(names, settings, outcome.sources, folder / ".scratch", format=format) as source:
        outcome.skipped = source.run.skipped
        for count, batch in enumerate(source):
            if count == batches:
                break
            outcome.commit(batch)
        outcome.warnings = source.run.warnings()
    return outcome


def read_bytes(folder, data, name="events", **input_settings):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read(folder, name, **input_settings)
