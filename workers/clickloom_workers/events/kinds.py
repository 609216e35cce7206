"""What each record is: by its type, else by its name, else by its source and its fields."""

import numpy as np

from clickloom_featurestore.settings.families import AD_FIELDS
from clickloom_models.jit import Array
from clickloom_workers.events.batch import Kind
from clickloom_workers.events.layouts import NOT_A_CLICK, Layout, normalize_name
from clickloom_workers.events.records import RECORD_TYPE
from clickloom_workers.events.validation import Rows

NO_TYPE = "no type"
REQUEST, IGNORED, _UNTYPED, _NOT_A_CLICK = 3, 4, 5, 6
_CODES = {"ad": Kind.AD, "impression": Kind.IMPRESSION, "click": Kind.CLICK, "request": REQUEST}
_ADVICE = (
    "it has no position, and nothing says that it is a click. If it is one, name its file in "
    "input.click_files or its record in input.types.click, or set input.infer_clicks = true. If it "
    "is an impression, set input.fields.position."
)


def kinds_of(rows: Rows, ads: Array, layout: Layout, default: Kind | None, infer: bool) -> Array:
    """`ads` is the length of each list of ads. `default` is what the topic or the file holds."""

    def code(text: str) -> int:
        if text == NOT_A_CLICK:
            return _NOT_A_CLICK
        name = normalize_name(text)
        return _CODES.get(layout.types.get(name, ""), IGNORED) if name else _UNTYPED

    kinds = rows.coded("type", code, _UNTYPED)
    kinds = np.where(kinds == _UNTYPED, rows.coded(RECORD_TYPE, code, _UNTYPED), kinds)
    # Avro and Protobuf give an empty list to every record that has none.
    is_page = (ads > 0) | (ads == 0) & ~rows.has("ad_id", "impression_id")
    kinds[is_page & ((kinds >= _UNTYPED) | (kinds == Kind.IMPRESSION))] = REQUEST
    if (untyped := kinds >= _UNTYPED).any():
        inferred = np.full(rows.size, IGNORED) if layout.needs_type else _inferred(rows, default)
        guessed = (inferred == Kind.CLICK) & ((kinds == _NOT_A_CLICK) | (default is None))
        rows.reject(untyped & guessed & (not infer), NO_TYPE, _ADVICE)
        kinds = np.where(untyped, inferred, kinds)
    return np.where((kinds == REQUEST) & (ads == 0), IGNORED, kinds)


def _inferred(rows: Rows, default: Kind | None) -> Array:
    labelled = rows.has("impressions") | rows.has("clicked") & ~rows.unset("clicked")
    if default is not None:
        return np.where(labelled, Kind.IMPRESSION, default)
    # An impression that has lost its position must be rejected, not taken for a click.
    bare = ~(labelled | rows.has("query") | rows.has("position") & ~rows.unset("position"))
    described, identified = rows.has(*AD_FIELDS), rows.has("impression_id", "request_id")
    is_ad = described & ~identified & ~rows.has("user_id")
    return np.select(
        [~bare, ~described & identified, is_ad],
        [Kind.IMPRESSION, Kind.CLICK, Kind.AD],
        Kind.IMPRESSION,
    )
