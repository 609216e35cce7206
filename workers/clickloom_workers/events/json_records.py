"""JSON records to columns, with each bad record set aside."""

import json
import re
from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import accumulate, chain, compress
from typing import Any

import msgspec
import numpy as np

from clickloom_workers.events.faults import NOT_UTF8, TOO_LARGE, Fault
from clickloom_workers.events.limits import MAX_ADS, MAX_DEPTH, MAX_RECORD_BYTES, MAX_VALUES
from clickloom_workers.events.records import SLICE_RECORDS, Parsed, columns_of, parse_each

_MOST_KEYS = 1000  # that the typed decoder learns
_PLAIN_KEY = re.compile(r'[^"\\\x00-\x1f]{1,200}')
_ALL_BUT_MARKS = re.compile(rb'(?:"(?:[^"\\]++|\\.)*+"?|[^"{}\[\],]++)++')
_DEPTH_STEPS = {ord("{"): 1, ord("["): 1, ord("}"): -1, ord("]"): -1, ord(","): 0}
_CONNECT_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_TOO_DEEP = Fault(
    "nested too deeply", f"the record nests past the limit of {MAX_DEPTH} levels. Flatten it."
)
TOO_MANY_VALUES = Fault(
    "too many values",
    f"the record has more than the limit of {MAX_VALUES:,} values. Drop the fields that are not "
    f"needed, and keep a request to {MAX_ADS} ads.",
)
_NO_OBJECT = Fault(
    "not a JSON object", "the record is not a JSON object. Write one {...} for each record."
)
_EMPTY = Fault("empty message", "the message is empty. Send one JSON object in each message.")


class JsonRecords:
    """Decodes into structs with the keys seen so far, which takes half the time of dictionaries."""

    def __init__(self, wanted: Callable[[str], bool]) -> None:
        self._wanted, self._keys = wanted, dict[str, bool]()
        self._learn({})

    def parse(self, numbers: Sequence[int], texts: Sequence[bytes]) -> Iterator[Parsed]:
        for start in range(0, len(texts), SLICE_RECORDS):
            part = slice(start, start + SLICE_RECORDS)
            try:
                if not self._keys:
                    self._learn(_object(texts[start]))
                yield Parsed(numbers[part], self._typed_columns(texts[part]), {})
            except ValueError:  # a new key, or a bad record
                kept, rows, faults = parse_each(_object, _fault_of, numbers[part], texts[part])
                self._learn(dict.fromkeys(chain.from_iterable(rows)))
                yield Parsed(kept, columns_of(rows, self._wanted), faults)

    def _typed_columns(self, texts: Sequence[bytes]) -> dict[str, list[Any]]:
        joined = b"".join(texts)
        if not joined.isascii():
            joined.decode()  # the decoder does not check the values that it skips
        if "schema" in self._keys and _CONNECT_DECIMAL.encode() in joined:
            raise ValueError("decimals need their schema")
        ends = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum()
        brackets = np.flatnonzero(np.frombuffer(joined, np.uint8) | 0x20 == ord("{"))  # or "["
        sizes, opened = np.diff([ends, brackets.searchsorted(ends)], prepend=0)
        for text in compress(texts, ((sizes > MAX_VALUES) | (opened > MAX_DEPTH)).tolist()):
            _check_limits(text)
        values = list(chain.from_iterable(map(msgspec.structs.astuple, map(self._decode, texts))))
        keys = self._keys.items()
        return {key: values[at :: len(keys)] for at, (key, wanted) in enumerate(keys) if wanted}

    def _learn(self, record: dict[str, Any]) -> None:
        new = [key for key in record if key not in self._keys and _PLAIN_KEY.fullmatch(key)]
        self._keys |= {key: self._wanted(key) for key in new[: _MOST_KEYS - len(self._keys)]}
        if record and not new:
            return
        names = {f"f{at}": key for at, key in enumerate(self._keys)}
        fields = [
            (name, Any if self._keys[key] else msgspec.Raw, None) for name, key in names.items()
        ]
        struct = msgspec.defstruct(
            "Row", fields, rename=names, forbid_unknown_fields=True, gc=False
        )
        self._decode = msgspec.json.Decoder(struct).decode


def _check_limits(text: bytes) -> None:
    if len(text) > MAX_RECORD_BYTES:
        raise ValueError(TOO_LARGE)
    if len(text) > MAX_VALUES or text.count(b"{") + text.count(b"[") > MAX_DEPTH:
        marks = _ALL_BUT_MARKS.sub(b"", text)
        if marks.count(b",") >= MAX_VALUES:
            raise ValueError(TOO_MANY_VALUES)
        if max(accumulate(map(_DEPTH_STEPS.__getitem__, marks), initial=0)) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)


def loads(text: bytes) -> Any:
    """Also what lenient writers emit: NaN, raw control characters, and half a surrogate pair."""
    _check_limits(text)
    try:
        return msgspec.json.decode(text)
    except ValueError:
        value = json.loads(text.decode("utf-8-sig"), strict=False)
        halves = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        return json.loads(halves.decode("utf-16", "replace"))


def _object(text: bytes) -> dict[str, Any]:
    if not text.strip():
        raise ValueError(_EMPTY)
    if not isinstance(record := loads(text), dict):
        raise ValueError(_NO_OBJECT)
    if "payload" in record and _CONNECT_DECIMAL.encode() in text:
        record["payload"] = _with_decimals(record["payload"], record.get("schema"))
    return record


def _with_decimals(value: Any, schema: Any) -> Any:
    """Kafka Connect writes a decimal as base64, and its schema in the same record."""
    match value, schema:
        case str(), {"name": name, "parameters": {"scale": scale}} if name == _CONNECT_DECIMAL:
            return Decimal(f"{int.from_bytes(b64decode(value), signed=True)}e{-int(scale)}")
        case list(), {"items": items}:
            return [_with_decimals(item, items) for item in value]
        case dict(), {"fields": list(fields)}:
            schemas = {each.get("field"): each for each in fields}
            return {key: _with_decimals(item, schemas.get(key)) for key, item in value.items()}
    return value


def _fault_of(error: Exception) -> Fault:
    if error.args and isinstance(error.args[0], Fault):
        return error.args[0]
    if isinstance(error, UnicodeError):
        return NOT_UTF8
    return Fault("invalid JSON", f"the record is not valid JSON: {error!s:.200}. Check its writer.")
