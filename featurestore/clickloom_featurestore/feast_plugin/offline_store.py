"""Feast's offline store: clickloom's views by replaying the log, all others from an inner store."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from feast import FeatureView, OnDemandFeatureView, RepoConfig, utils
from feast.data_source import DataSource
from feast.infra.offline_stores import offline_utils
from feast.infra.offline_stores.offline_store import OfflineStore, RetrievalJob, RetrievalMetadata
from feast.infra.registry.base_registry import BaseRegistry

from clickloom_featurestore.feast_plugin.entity_times import (
    as_given,
    is_naive,
    to_microseconds,
    to_utc,
)
from clickloom_featurestore.feast_plugin.historical import (
    logged_impressions,
    logged_keys,
    past_values,
)
from clickloom_featurestore.feast_plugin.passes import Passes, Requested
from clickloom_featurestore.feast_plugin.redis_timestamps import write_time_us
from clickloom_featurestore.feast_plugin.request import to_texts
from clickloom_featurestore.feast_plugin.retrieval_job import TableJob, joined
from clickloom_featurestore.feast_plugin.source import TIMESTAMP, LogSource, is_ours
from clickloom_featurestore.feast_plugin.store_config import StoreConfig, with_inner
from clickloom_featurestore.feast_plugin.views import TEXT_VIEW, feast_objects, project_views
from clickloom_featurestore.log.reader import END_OF_TIME_US
from clickloom_featurestore.project import Project
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import Array

_ROW = "clickloom_row"


def _drop_dask_pools() -> None:
    """Feast's file store runs on Dask, which would wait for threads that a fork does not copy."""
    if threaded := sys.modules.get("dask.threaded"):
        vars(threaded)["default_pool"] = None
        threaded.pools.clear()


os.register_at_fork(after_in_child=_drop_dask_pools)


class ClickloomOfflineStoreConfig(StoreConfig):
    inner: dict[str, Any] = {"type": "file"}  # noqa: RUF012 (copied)


def _inner(config: RepoConfig) -> tuple[OfflineStore, RepoConfig]:
    inner = with_inner(config, "offline")
    return offline_utils.get_offline_store_from_config(inner.offline_store), inner


def _delegated(name: str) -> Any:
    def method(config: RepoConfig, *args: Any, **named: Any) -> Any:
        store, config = _inner(config)
        return getattr(store, name)(config, *args, **named)

    return staticmethod(method)


def _pull(name: str) -> Any:
    signature = inspect.signature(getattr(OfflineStore, name))

    def method(
        config: RepoConfig, data_source: DataSource, *args: Any, **named: Any
    ) -> RetrievalJob:
        if isinstance(data_source, LogSource):
            given = signature.bind(config, data_source, *args, **named).arguments
            features, end = given["feature_name_columns"], given.get("end_date")
            return TableJob(lambda: _latest(config, features, end), config.repo_path)
        store, inner = _inner(config)
        return getattr(store, name)(inner, data_source, *args, **named)

    return staticmethod(method)


class ClickloomOfflineStore(OfflineStore):
    supports_filter_by_created_timestamp = True  # if the inner store does; our views have none

    @staticmethod
    def get_historical_features(
        config: RepoConfig,
        feature_views: list[FeatureView],
        feature_refs: list[str],
        entity_df: pd.DataFrame | str | None,
        registry: BaseRegistry,
        project: str,
        full_feature_names: bool = False,
        **options: Any,
    ) -> RetrievalJob:
        def ask_inner(views: list[FeatureView], refs: list[str], rows: Any) -> RetrievalJob:
            store, inner = _inner(config)
            if options.get("filter_by_created_timestamp"):
                store.ensure_filter_by_created_timestamp_supported()
            request = inner, views, refs, rows, registry, project, full_feature_names
            return store.get_historical_features(*request, **options)

        if not any(map(is_ours, feature_views)):
            return ask_inner(feature_views, feature_refs, entity_df)
        source = config.offline_store.open_project(config)
        zone = source.settings.input.time_zone
        if entity_df is None:
            start_us = _to_us(options.pop("start_date", None), zone, -END_OF_TIME_US)
            stop_us = _to_us(options.pop("end_date", None), zone, END_OF_TIME_US) + 1
            entity_df = logged_impressions(source, start_us, stop_us, TIMESTAMP)
        entities, time_column = _with_utc_times(entity_df, zone, feature_views)
        times_us = to_microseconds(entities[time_column])
        keyed = _with_join_keys(entities, registry, project, feature_views)
        requested = [(view, _wanted(view, feature_refs)) for view in feature_views]
        own = [each for each in requested if is_ours(each[0])]
        passes = Passes.of(source.settings, own, full_feature_names)
        passes.require_keys(list(keyed.columns))

        def compute() -> pa.Table:
            columns = _own_columns(source, passes, keyed, times_us)
            columns |= _other_columns(requested, keyed, time_column, ask_inner)
            return joined(entities, columns)

        times = entities[time_column]
        keys = [name for name in entities.columns if name != time_column]
        on_demand = OnDemandFeatureView.get_requested_odfvs(feature_refs, project, registry)
        metadata = RetrievalMetadata(feature_refs, keys, times.min(), times.max())
        return TableJob(compute, config.repo_path, full_feature_names, on_demand, metadata)

    pull_all_from_table_or_query = _pull("pull_all_from_table_or_query")
    pull_latest_from_table_or_query = _pull("pull_latest_from_table_or_query")
    write_logged_features = _delegated("write_logged_features")
    offline_write_batch = _delegated("offline_write_batch")
    get_table_column_names_and_types_from_data_source = _delegated(
        "get_table_column_names_and_types_from_data_source"
    )
    compute_monitoring_metrics = _delegated("compute_monitoring_metrics")
    get_monitoring_max_timestamp = _delegated("get_monitoring_max_timestamp")
    ensure_monitoring_tables = _delegated("ensure_monitoring_tables")
    save_monitoring_metrics = _delegated("save_monitoring_metrics")
    query_monitoring_metrics = _delegated("query_monitoring_metrics")
    clear_monitoring_baseline = _delegated("clear_monitoring_baseline")

    def validate_data_source(self, config: RepoConfig, data_source: DataSource) -> None:
        if not isinstance(data_source, LogSource):
            store, config = _inner(config)
            store.validate_data_source(config, data_source)


def _to_us(moment: datetime | None, time_zone: str, default: int) -> int:
    if moment is None:
        return default
    return int(to_microseconds(to_utc(pd.Series([moment]), time_zone))[0])


def _with_utc_times(
    entity_df: object, time_zone: str, views: list[FeatureView]
) -> tuple[pd.DataFrame, str]:
    if not isinstance(entity_df, pd.DataFrame):
        raise ClickloomError(
            "clickloom's views need entity_df as a pandas DataFrame. Run the query first."
        )
    name = offline_utils.infer_event_timestamp_from_entity_df(dict(entity_df.dtypes))
    entities, given = entity_df.reset_index(drop=True), as_given(entity_df, name)
    entities[name] = to_utc(given, time_zone)
    other = next((view.name for view in views if not is_ours(view)), None)
    if other and time_zone != "UTC" and is_naive(given).any():
        raise ClickloomError(
            f"{name} has times with no zone. clickloom's views would read them as {time_zone} "
            f"(input.time_zone), and the view {other} as UTC. Give them a zone with tz_localize."
        )
    return entities, name


def _with_join_keys(
    entities: pd.DataFrame, registry: BaseRegistry, project: str, views: list[FeatureView]
) -> pd.DataFrame:
    """As online, an entity's name may stand for its join key."""
    key_of_entity, _, join_keys = utils._get_entity_maps(registry, project, views)
    named = {
        key: entities[name]
        for name, key in key_of_entity.items()
        if name in entities and name not in join_keys and key not in entities
    }
    return entities.assign(**named) if named else entities


def _own_columns(
    project: Project, passes: Passes, entities: pd.DataFrame, times_us: Array
) -> dict[str, pa.Array]:
    requests = [
        (selection, {field: _texts(entities[n]) for field, n in names.items() if n in entities})
        for names, selection in passes.passes
    ]
    computed = past_values(project, requests, times_us)
    columns = [pa.array(computed[row], from_pandas=True) for row in passes.rows]
    for at in passes.whole_numbers:
        columns[at] = columns[at].cast(pa.int64())
    return dict(zip(passes.outputs, columns, strict=True))


def _texts(column: pd.Series) -> list[str]:
    if pd.api.types.is_float_dtype(column):  # NumPy's own floats, which know their precision
        values = list(column.to_numpy(na_value=np.nan))
    else:
        values = column.astype(object).where(column.notna(), "").tolist()
    return to_texts(str(column.name), values, optional=True)


def _wanted(view: FeatureView, refs: list[str]) -> list[str]:
    prefix = f"{view.projection.name_to_use()}:"
    return [ref.removeprefix(prefix) for ref in refs if ref.startswith(prefix)]


def _other_columns(
    requested: Requested,
    entities: pd.DataFrame,
    time_column: str,
    ask_inner: Callable[..., RetrievalJob],
) -> Iterator[tuple[str, pa.Array]]:
    """Stock stores reorder rows and drop those that share keys and time, so each is asked once."""
    groups: dict[tuple[str, ...], list[Any]] = {}
    for view, names in requested:
        if not is_ours(view):
            aliases = view.projection.join_key_map
            keys = sorted(aliases.get(key.name, key.name) for key in view.entity_columns)
            groups.setdefault(tuple(filter(entities.__contains__, keys)), []).append((view, names))
    for group, members in groups.items():
        asked = entities[[*group, time_column]]
        numbers = asked.groupby(list(asked), sort=False, dropna=False, observed=True).ngroup()
        distinct = asked.assign(**{_ROW: numbers}).drop_duplicates(_ROW).reset_index(drop=True)
        refs = [f"{v.projection.name_to_use()}:{name}" for v, names in members for name in names]
        table = ask_inner([view for view, _ in members], refs, distinct).to_arrow()
        rows = pc.index_in(pa.array(numbers), table[_ROW].cast(pa.int64()).combine_chunks())
        for name in table.column_names:
            if name not in (*group, time_column, _ROW) and not name.startswith("__index"):
                yield name, table[name].take(rows)


def _latest(config: RepoConfig, features: list[str], end: datetime | None) -> pa.Table:
    """For materializing: one row for each key that was logged before the end.

    Every value moves with decay, the position rates and the counts of an ad's owners, so keys with
    no event since the start are written too. Time stops at the newest event, as it does online.
    """
    project = config.offline_store.open_project(config)
    views = project_views(project.settings)
    name = next((name for name, view in views.items() if features[0] in view.features), None)
    if name is None:
        raise ClickloomError(f"clickloom.toml gives no feature {features[0]}. Run `feast apply`.")
    if name == TEXT_VIEW or isinstance(config.online_store, StoreConfig):
        columns = [*views[name].keys, TIMESTAMP, *features]  # no keys to list, or live already
        return pa.table({column: pa.nulls(0) for column in columns})
    view = feast_objects(project.settings)[name]
    now_us = project.manifest().newest_us + 1
    end_us = _to_us(end, "UTC", END_OF_TIME_US)
    keys, as_of_us = logged_keys(project, list(views[name].keys), end_us), min(end_us, now_us)
    passes = Passes.of(project.settings, [(view, features)], False)
    values = _own_columns(project, passes, keys, np.full(len(keys), as_of_us))
    time_us = write_time_us(config, view, keys, as_of_us, now_us)
    times = pa.array(np.full(len(keys), time_us), pa.timestamp("us", "UTC"))
    return pa.table(
        {key: pa.array(keys[key], pa.string()) for key in keys} | {TIMESTAMP: times} | values
    )
