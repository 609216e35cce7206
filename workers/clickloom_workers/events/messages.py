"""Messages of a topic to a batch of events."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.jit import Array
from clickloom_workers.events.batch import Batch, Kind
from clickloom_workers.events.decoding import Decoder, rejects_of
from clickloom_workers.events.faults import Fault
from clickloom_workers.events.json_lines import JsonLines
from clickloom_workers.events.layouts import layout_of
from clickloom_workers.events.limits import MAX_RECORD_BYTES

_EMPTY = Fault("empty message", "the message is empty. Send one JSON object in each message.")


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodedMessages(Batch):
    """With the index of the message behind each reject and each ignored record."""

    rejected_at: Array
    ignored_at: Array
    count: int  # of the messages that were decoded


class MessageDecoder:
    """Each message is one JSON object. One decoder serves one thread."""

    def __init__(self, settings: Settings, format: str | None = None) -> None:
        layout = layout_of(settings, format)
        self._reader = JsonLines(layout)
        self._decoder = Decoder(settings, layout)

    def decode(
        self, values: list[bytes | None], place: Callable[[int], str], default_kind: Kind | None
    ) -> DecodedMessages:
        """The events have one more column, `record`: the index of their message in `values`.

        `place` names a message by that index. `default_kind` is for records with no type.
        Only the first `count` messages are decoded, if more would expand past `BATCH_BYTES`.
        """
        lines = [value.replace(b"\n", b" ") if value else b"" for value in values]
        records = next(self._reader.read(b"\n".join([*lines, b""])).parts())
        values = values[: records.span]
        decoded = self._decoder.decode(
            records, lambda numbers: [place(number) for number in numbers.tolist()], default_kind
        )
        faults, ignored = decoded.faults, decoded.ignored.tolist()
        if len(records.numbers) + len(records.faults) < len(values):
            for number in np.setdiff1d(np.arange(len(values)), records.numbers).tolist():
                if values[number] is None:
                    ignored.append(number)
                else:
                    faults.setdefault(number, _EMPTY)
        rejects = rejects_of(faults, place, lambda at: (values[at] or b"")[:MAX_RECORD_BYTES])
        decoded.events.drop_in_place("ordinal")
        return DecodedMessages(
            decoded.events,
            rejects,
            len(ignored),
            rejected_at=np.array(sorted(faults), np.int64),
            ignored_at=np.array(ignored, np.int64),
            count=len(values),
        )
