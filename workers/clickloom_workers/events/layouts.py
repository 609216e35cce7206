"""Where each of our fields is in the user's records, and what their event types mean."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, lru_cache

from clickloom_featurestore.settings.families import AD_FIELDS, text_fields
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.aggregates import COUNTS
from clickloom_workers.events.faults import quoted
from clickloom_workers.events.records import RECORD_TYPE

# The type of a record whose name could mean anything. Its fields decide, short of a click.
NOT_A_CLICK = "$unknown"

_SPACING = re.compile(r"[\s_.\-\ufeff]+")
_TYPES = ("impression", "request", "click", "ad")
_OF_AN_AD = ("impression_id", "ad_id", "position", "clicked", *AD_FIELDS)
# Record names that do not contradict a topic of clicks, such as AdEvent or ConnectDefault.
_NEUTRAL_NAME = re.compile(
    "(ad|event|record|message|row|log|value|envelope|connect|default|ksql|data|source|schema)*"
)

type Paths = dict[str, tuple[str, ...]]


@lru_cache(4096)
def normalize_name(name: str) -> str:
    """What is left of a name without its case and spacing: `Ad ID` and `adId` match `ad_id`."""
    return _SPACING.sub("", unicodedata.normalize("NFKC", name[:500])).casefold()


@dataclass(frozen=True)
class Layout:
    """A field is read from the first of its dotted paths that has a value."""

    paths: Paths
    # Within each ad of a request.
    ad_paths: Paths
    # From a normalized `type` to ours.
    types: dict[str, str]
    first_position: int = 1
    needs_type: bool = False
    # The paths that the user gave.
    mapped: Paths = field(default_factory=dict)
    # The fields in which a list counts as its sorted items.
    list_fields: tuple[str, ...] = ()

    def reads(self, key: str) -> bool:
        """Whether a path could pass through this key, at any depth."""
        return normalize_name(key) in self._steps

    @cached_property
    def _steps(self) -> set[str]:
        every = (*self.paths.values(), *self.ad_paths.values())
        return {"key", "name", "value"} | {
            normalize_name("".join(parts[start:stop]))
            for parts in (path.split(".") for paths in every for path in paths)
            for stop in range(len(parts) + 1)
            for start in range(stop)
        }

    def field_of(self, key: str) -> str | None:
        """The field whose path ends with this key."""
        return self._ends.get(normalize_name(key))

    @cached_property
    def _ends(self) -> dict[str, str]:
        every = (*self.ad_paths.items(), *self.paths.items())
        ends = (
            (name, end) for name, paths in every for p in paths for end in (p, p.rpartition(".")[2])
        )
        return {normalize_name(end): name for name, end in ends}

    def record_type(self, choices: Iterable[tuple[str, tuple[str, ...]]]) -> str | None:
        """The type that Avro or Protobuf names give a record, or None if they say nothing.

        A choice is the name of the record, or of one in a union that it holds, with all the names
        that could have stood there.
        """
        names: list[str] = []
        for name, others in choices:
            own, *rest = (normalize_name(each.rpartition(".")[2]) for each in (name, *others))
            kinds = {self.types.get(each) for each in rest}
            if kinds & {"impression", "click"} or (not names and own in self.types):
                return own
            names += [own] if not names or len(set(rest) - {"null"}) > 1 else []
        is_neutral = "click" in "".join(names) or all(map(_NEUTRAL_NAME.fullmatch, names))
        return None if is_neutral else NOT_A_CLICK

    def unmatched(self, readings: Collection[Mapping[str, Iterable[str]]]) -> list[str]:
        """A warning for each mapped field whose paths are in none of these `paths_read`."""
        return [
            f"input.fields.{name} = {quoted(paths[0])} matches nothing in the records. Check it."
            for name, paths in self.mapped.items()
            if paths
            and not any(
                normalize_name(found).endswith(tuple(map(normalize_name, paths)))
                for read in readings
                for found in read.get(name.removeprefix("ads."), ())
            )
        ]


def field_names(settings: Settings) -> tuple[str, ...]:
    return ("type", "timestamp", "position", "clicked", "ads", *text_fields(settings.attributes))


def _clickloom(names: tuple[str, ...]) -> Layout:
    paths: Paths = {name: (name,) for name in names}
    return Layout(paths, paths, {name: name for name in _TYPES})


def _metarank(names: tuple[str, ...]) -> Layout:
    fields: Paths = {name: (f"fields.{name}",) for name in names}
    paths = fields | {
        "type": ("type", "event"),
        "timestamp": ("timestamp",),
        "request_id": ("ranking", "id"),
        "user_id": ("user",),
        "ad_id": ("item",),
        "ads": ("items",),
    }
    types = {"item": "ad", "ranking": "request", "click": "click"}
    return Layout(paths, fields | {"ad_id": ("id",)}, types)


def _ubi(names: tuple[str, ...]) -> Layout:
    ordinal = "event_attributes.position.ordinal"
    paths: Paths = dict.fromkeys(names, ()) | {
        "type": ("action_name",),
        "timestamp": ("timestamp",),
        "request_id": ("query_id",),
        "query": ("user_query",),
        "user_id": ("user_id", "client_id"),
        "ad_id": ("event_attributes.object.object_id",),
        "position": (f"{ordinal}.index", ordinal),
    }
    types = {"impression": "impression", "click": "click"}
    return Layout(paths, {}, types, first_position=0, needs_type=True)


_FORMATS = {"clickloom": _clickloom, "metarank": _metarank, "ubi": _ubi}


def layout_of(settings: Settings, format: str | None = None) -> Layout:
    """The format's layout, with the user's names laid over it."""
    format = format or settings.input.format
    if format not in _FORMATS:
        raise ClickloomError(
            f"The format is {quoted(format)}, expected one of {', '.join(_FORMATS)}. "
            "JSON, CSV and Parquet are told apart by their content."
        )
    default = _FORMATS[format](field_names(settings))
    names = (*field_names(settings), *COUNTS)
    mapped = {
        name: tuple(re.sub(r"\[(\d+)\]", r".\1", path) for path in _several(theirs))
        for name, theirs in settings.input.fields.items()
    }
    for name in mapped:
        if name.removeprefix("ads.") not in names:
            nearest = get_close_matches(name, names, n=1, cutoff=0)[0]
            raise ClickloomError(
                f"input.fields has the key {quoted(name)}, which is no field of ours. Did you mean "
                f'{nearest}? Our name goes on the left, as in ad_id = "item.sku".'
            )
    paths = _overlay(default.paths, {name: mapped[name] for name in names if name in mapped})
    ad_paths = _overlay(default.ad_paths, _within_ads(mapped, paths["ads"]))
    types = {
        normalize_name(theirs): ours
        for ours, values in settings.input.types.items()
        for theirs in _several(values)
    }
    first = settings.input.first_position
    return replace(
        default,
        paths=paths | {RECORD_TYPE: (RECORD_TYPE,)},
        ad_paths={k: v for k, v in ad_paths.items() if k not in ("type", "timestamp", "ads")},
        types=default.types | types,
        first_position=default.first_position if first == "format" else first,
        mapped=mapped,
        list_fields=(*settings.attributes, "title", "description", "bid_term"),
    )


def _several(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(None, (names,) if isinstance(names, str) else names))


def _within_ads(mapped: Paths, lists: tuple[str, ...]) -> Paths:
    """The user's mappings that apply inside a request's ads. `request_id = "id"` does not."""
    inner = {name: paths for name, paths in mapped.items() if name in _OF_AN_AD}
    for name, paths in mapped.items():
        for prefix in (f"{ads}." for ads in lists):
            if inside := tuple(p.removeprefix(prefix) for p in paths if p.startswith(prefix)):
                inner[name] = inside
    inner |= {name[4:]: paths for name, paths in mapped.items() if name.startswith("ads.")}
    if inner.get("impression_id") == inner.get("ad_id"):
        inner.pop("impression_id", None)
    return inner


def _overlay(usual: Paths, mapped: Paths) -> Paths:
    """A default path stays as a fallback, unless the user maps its name to another field."""
    taken = {
        normalize_name(name)
        for paths in mapped.values()
        for path in paths
        for name in (path, path.partition(".")[0])
        if name == path or name not in usual.get("ads", ())
    }
    merged = {}
    for name in usual | mapped:
        rest = tuple(path for path in usual.get(name, ()) if normalize_name(path) not in taken)
        merged[name] = () if mapped.get(name) == () else (*mapped.get(name, ()), *rest)
    return merged
