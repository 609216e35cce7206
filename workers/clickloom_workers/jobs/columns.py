"""Finding our fields among the columns of a caller's frame."""

from collections.abc import Iterable

import polars as pl

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.layouts import layout_of, normalize_name


def with_our_names(frame: pl.DataFrame, fields: Iterable[str], settings: Settings) -> pl.DataFrame:
    """Rename the columns that `ingest` would read as these fields. The others stay as they are.

    A field's own name serves too, unless it is mapped to another field. Of several columns for one
    field, each row takes the first that has a value.
    """
    paths = layout_of(settings).paths
    taken = {normalize_name(path) for each in paths.values() for path in each}
    found, used = [], set[str]()
    for field in fields:
        own = () if normalize_name(field) in taken else (field,)
        if columns := _columns_at(frame, field, (*paths[field], *own)):
            found.append(_first_values(frame[columns], field))
            used.update(columns)
        elif field in frame:  # it is mapped to another field
            used.add(field)
    return frame.with_columns(found).drop(used - {column.name for column in found})


def _columns_at(frame: pl.DataFrame, field: str, paths: Iterable[str]) -> list[str]:
    columns = []
    for path in paths:
        for name, dtype in frame.schema.items():
            if normalize_name(name) == normalize_name(path):
                columns.append(name)
            elif dtype.is_nested() and normalize_name(name) == normalize_name(path.split(".")[0]):
                raise ClickloomError(
                    f"{field} is read from {path}, but the column {name} is nested. Unnest it, "
                    f"and give the value as the column {field}."
                )
    return list(dict.fromkeys(columns))


def _first_values(columns: pl.DataFrame, field: str) -> pl.Series:
    if len(set(columns.dtypes)) > 1:
        raise ClickloomError(
            f"The columns {' and '.join(columns.columns)} all give {field}, and differ in type. "
            "Keep one, or cast them to one type."
        )
    values = columns.with_columns(pl.col(pl.String).replace("", None))
    return values.select(pl.coalesce(pl.all())).to_series().alias(field)
