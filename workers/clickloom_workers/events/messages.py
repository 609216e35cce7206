"""Messages of a topic to a batch of events."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import polars as pl

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_workers.events.batch import Batch, Kind
from clickloom_workers.events.decoding import Decoder
from clickloom_workers.events.faults import rejects_of, undecodable
from clickloom_workers.events.json_records import JsonRecords
from clickloom_workers.events.layouts import layout_of
from clickloom_workers.events.mapping import Mapper
from clickloom_workers.events.query_records import QueryRecords
from clickloom_workers.events.records import Parsed, Records

type Parse = Callable[[Sequence[int], Sequence[bytes]], Iterable[Parsed]]

_QUERY_RECORDS = 100_000


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodedMessages(Batch):
    """With the index of the message behind each reject and each ignored record."""

    rejected_at: Array
    ignored_at: Array
    count: int  # of the messages that were decoded


class MessageDecoder:
    """Each message is one record, by default in JSON. One decoder serves one thread."""

    def __init__(
        self, settings: Settings, format: str | None = None, parse: Parse | None = None
    ) -> None:
        self._layout = layout = layout_of(settings, format)
        self._parse = parse or JsonRecords(layout.reads).parse
        self._mapper, self._decoder = Mapper(layout), Decoder(settings, layout)
        self._queries = QueryRecords(_QUERY_RECORDS)

    def decode(
        self, values: list[bytes | None], place: Callable[[int], str], default_kind: Kind | None
    ) -> DecodedMessages:
        """The events have one more column, `record`: the index of their message in `values`.

        `place` names a message by that index. `default_kind` is for records with no type.
        Only the first `count` messages are decoded, if more would expand past `BATCH_BYTES`.
        """
        sent = {at: value for at, value in enumerate(values) if value is not None}
        records, count = next(self._records(sent).parts(len(values)))
        events, faults, ignored, queries = self._decoder.decode(
            records, lambda numbers: map(place, numbers.tolist()), default_kind
        )
        if queries is not None:
            self._queries.add(queries)
            events = self._queries.fill(events)
        if len(sent) < len(values):  # tombstones
            ignored = np.append(ignored, np.setdiff1d(np.arange(count), list(sent)))
        events.drop_in_place("ordinal")
        return DecodedMessages(
            events,
            rejects_of(faults, place, lambda at: values[at] or b""),
            len(ignored),
            rejected_at=np.array(sorted(faults), np.int64),
            ignored_at=ignored,
            count=count,
        )

    def _records(self, sent: dict[int, bytes]) -> Records:
        """No message may stop its stream. One on which a library fails is found by bisection."""
        try:
            return self._mapper.map(self._parse(list(sent), list(sent.values())))
        except ConnectionError, ClickloomError, MemoryError:
            raise
        except (Exception, pl.exceptions.PanicException) as error:
            if len(sent) < 2:
                return self._mapper.map([Parsed([], {}, dict.fromkeys(sent, undecodable(error)))])
        halves = (
            self._records(dict(each))
            for each in batched(sent.items(), -(-len(sent) // 2), strict=False)
        )
        rows, ads, (first, second) = zip(*halves, strict=True)
        return Records(
            pl.concat(rows, how="diagonal"), pl.concat(ads, how="diagonal"), first | second
        )

    def warnings(self) -> list[str]:
        """About all the messages so far."""
        unmatched = self._layout.unmatched([self._mapper.paths_read])
        return [*unmatched, *self._decoder.ambiguities.values(), *self._queries.warnings()]
