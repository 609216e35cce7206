"""Where each of our fields is in the user's records, and what their event types mean."""

import re
import unicodedata
from dataclasses import dataclass, replace
from difflib import get_close_matches

from clickloom_featurestore.settings.families import AD_FIELDS, text_fields
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.faults import quoted

_SPACING = re.compile(r"[\s_.\-\ufeff]+")
_TYPES = ("impression", "request", "click", "ad")
_OF_AN_AD = ("impression_id", "ad_id", "position", "clicked", *AD_FIELDS)

Paths = dict[str, tuple[str, ...]]


def normalize_name(name: str) -> str:
    """What is left of a name without its case and spacing: `Ad ID` and `adId` match `ad_id`."""
    return _SPACING.sub("", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(frozen=True, slots=True)
class Layout:
    """A field is read from the first of its dotted paths that has a value."""

    paths: Paths
    # Within each ad of a request.
    ad_paths: Paths
    # From a normalized `type` to ours.
    types: dict[str, str]
    first_position: int = 1
    # A key that holds a list of {"name": ..., "value": ...}, which a path enters by name.
    named_values: str | None = None
    needs_type: bool = False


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
    return Layout(paths, fields | {"ad_id": ("id",)}, types, named_values="fields")


def _ubi(names: tuple[str, ...]) -> Layout:
    paths: Paths = dict.fromkeys(names, ()) | {
        "type": ("action_name",),
        "timestamp": ("timestamp",),
        "request_id": ("query_id",),
        "query": ("user_query",),
        "user_id": ("user_id", "client_id"),
        "ad_id": ("event_attributes.object.object_id",),
        "position": ("event_attributes.position.ordinal",),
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
    names = field_names(settings)
    default = _FORMATS[format](names)
    mapped = {name: _several(theirs) for name, theirs in settings.input.fields.items()}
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
        paths=paths,
        ad_paths={k: v for k, v in ad_paths.items() if k not in ("type", "timestamp", "ads")},
        types=default.types | types,
        first_position=default.first_position if first == "format" else first,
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
    }
    merged = {}
    for name in usual | mapped:
        rest = tuple(path for path in usual.get(name, ()) if normalize_name(path) not in taken)
        merged[name] = () if mapped.get(name) == () else (*mapped.get(name, ()), *rest)
    return merged
