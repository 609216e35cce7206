"""Features for any keys at any past moments, as Feast's historical retrieval gives them."""

from collections.abc import Collection

import numpy as np
import polars as pl

from clickloom_featurestore.feast_plugin.historical import past_values
from clickloom_featurestore.features.selection import KEYS, Selection
from clickloom_featurestore.features.views import feature_views
from clickloom_featurestore.project import Project
from clickloom_featurestore.settings.families import text_fields
from clickloom_featurestore.settings.input import InputSettings
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_workers.events.times import AMBIGUOUS, TimeReader


def history(
    project: Project, rows: pl.DataFrame, views: Collection[str] | None = None
) -> pl.DataFrame:
    """`rows` with the features of these views added, or of all views and the prediction."""
    settings = project.settings
    if "timestamp" not in rows or not set(KEYS) & set(rows.columns):
        raise ClickloomError(
            f"The rows need the column timestamp and at least one of {', '.join(KEYS)}. "
            f"They have: {', '.join(rows.columns)}."
        )
    known = [*feature_views(settings), "prediction"]
    views = known if views is None else [views] if isinstance(views, str) else views
    if unknown := [name for name in views if name not in known]:
        raise ClickloomError(f"{unknown[0]} is not a view. Choose from {', '.join(known)}.")
    selection = Selection.of(settings, views)
    texts = {name: _texts(rows[name]) for name in text_fields(settings.attributes) if name in rows}
    values = past_values(
        project, [(selection, texts)], _times_us(rows["timestamp"], settings.input)
    )
    columns = zip(selection.names, values, strict=True)
    found = rows.with_columns(pl.Series(*column, nan_to_null=True) for column in columns)
    return found.cast({"model_version": pl.Int64}) if "prediction" in views else found


def _texts(column: pl.Series) -> list[str]:
    if column.dtype in (pl.String, pl.Categorical, pl.Enum) or column.dtype.is_integer():
        return column.cast(pl.String).fill_null("").to_list()
    from clickloom_featurestore.feast_plugin.request import to_texts  # Feast takes seconds

    # NumPy's floats keep their precision, which tells whether an id has lost digits.
    values = list(column.to_numpy()) if column.dtype.is_float() else column.to_list()
    return to_texts(column.name, values, optional=True)


def _times_us(column: pl.Series, settings: InputSettings) -> Array:
    """Read as the timestamps of events are."""
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone and not column.has_nulls():
        return column.dt.epoch("us").to_numpy(writable=True)
    times_us = TimeReader(settings.time_zone, settings.date_order).read(column.cast(pl.String))
    if len(unread := np.flatnonzero(times_us <= AMBIGUOUS)):
        row = int(unread[0])
        raise ClickloomError(
            f"rows, row {row + 1}: timestamp is {column[row]!r}, which is not one clear time. "
            'Give datetimes, or text such as "2026-03-01T09:10:28Z".'
        )
    return times_us
