"""Features for any keys at any past moments, as Feast's historical retrieval gives them."""

from collections.abc import Collection

import numpy as np
import polars as pl

from clickloom_featurestore.catalogue.changes import values_as_of
from clickloom_featurestore.feast_plugin.historical import past_values
from clickloom_featurestore.features.selection import KEYS, Selection
from clickloom_featurestore.features.views import DERIVED_VIEWS, PREDICTION, declared_views
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import CATALOGUE
from clickloom_featurestore.project import Project
from clickloom_featurestore.settings.families import AD_FIELDS, text_fields
from clickloom_featurestore.settings.input import InputSettings
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array
from clickloom_workers.events.times import AMBIGUOUS, TimeReader
from clickloom_workers.jobs.columns import with_our_names


def history(
    project: Project, rows: pl.DataFrame, views: Collection[str] | None = None
) -> pl.DataFrame:
    """`rows` with the features of these views added, by default those of `click_features`."""
    settings = project.settings
    fields = text_fields(settings.attributes)
    given = with_our_names(rows, ("timestamp", *fields), settings)
    if "timestamp" not in given or not set(KEYS) & set(given.columns):
        raise ClickloomError(
            f"The rows need the column timestamp and at least one of {', '.join(KEYS)}. "
            f"They have: {', '.join(rows.columns)}."
        )
    known = declared_views(settings)
    if views is None:
        views = [name for name in known if name not in DERIVED_VIEWS]
    elif isinstance(views, str):
        views = [views]
    if unknown := [name for name in views if name not in known]:
        raise ClickloomError(f"{unknown[0]} is not a view. Choose from {', '.join(known)}.")
    selection = Selection.of(settings, views)
    texts = {name: _column_as_text(given[name]) for name in fields if name in given}
    times_us = _times_us(given["timestamp"], settings.input)
    texts |= _completed_ad_fields(project, texts, times_us)
    values = past_values(project, [(selection, texts)], times_us)
    computed = dict(zip(selection.names, values, strict=True))  # with the views' inputs
    wanted = dict.fromkeys(name for view in views for name in known[view].features)
    found = rows.with_columns(pl.Series(name, computed[name], nan_to_null=True) for name in wanted)
    return found.cast({"model_version": pl.Int64}) if PREDICTION in views else found


def _completed_ad_fields(
    project: Project, texts: dict[str, list[str]], times_us: Array
) -> dict[str, list[str]]:
    """Where a row leaves a given field of its ad empty, the catalogue supplies it, as online."""
    gappy = [name for name in AD_FIELDS if "" in texts.get(name, ())]
    if "ad_id" not in texts or not gappy:
        return {}
    ads = pl.DataFrame({"time_us": times_us, "ad_id": pl.Series(texts["ad_id"]).str.strip_chars()})
    completed = {}
    with open_log(project.log) as log:
        for name in gappy:
            known = values_as_of(log.scan(CATALOGUE), ads.with_columns(field=pl.lit(name)))
            pairs = zip(texts[name], known.fill_null(""), strict=True)
            completed[name] = [given or value for given, value in pairs]
    return completed


def _column_as_text(column: pl.Series) -> list[str]:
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
    times_us = TimeReader(settings).read(column.cast(pl.String))
    if len(unread := np.flatnonzero(times_us <= AMBIGUOUS)):
        row = int(unread[0])
        raise ClickloomError(
            f"rows, row {row + 1}: timestamp is {column[row]!r}, which is not one clear time. "
            'Give datetimes, or text such as "2026-03-01T09:10:28Z".'
        )
    return times_us
