"""Stock Feast, with the views that clickloom serves."""

import json
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from feast import Entity, FeatureService, FeatureStore, FeatureView, FileSource, ValueType
from feast.data_format import ParquetFormat


def stock_store(
    folder: Path, ours: FeatureStore, ttl: timedelta = timedelta(0), **stores: object
) -> FeatureStore:
    """A repo with no part of clickloom, and the views of `click_features` over Parquet files."""
    registry = {"path": "registry.db", "cache_ttl_seconds": 0}  # never reloaded
    config = {"project": "stock", "registry": registry, "entity_key_serialization_version": 3}
    (folder / "feature_store.yaml").write_text(json.dumps(config | stores))
    keys = ("user_id", "query", "ad_id")
    entities = {key: Entity(name=key, value_type=ValueType.STRING) for key in keys}
    views = []
    for projection in ours.get_feature_service("click_features").feature_view_projections:
        view = ours.get_feature_view(projection.name)
        path = str(folder / f"{view.name}.parquet")
        source = FileSource(
            path=path, timestamp_field="event_timestamp", file_format=ParquetFormat()
        )
        own = [entities[key] for key in view.join_keys]
        views.append(
            FeatureView(name=view.name, entities=own, schema=view.schema, source=source, ttl=ttl)
        )
    store = FeatureStore(str(folder))
    store.apply([*entities.values(), *views, FeatureService(name="click_features", features=views)])
    return store


def assert_same(ours: Any, theirs: Any, names: Iterable[str]) -> None:
    for name in names:
        mine, other = (np.array(side[name], np.float64) for side in (ours, theirs))
        np.testing.assert_allclose(mine, other, rtol=1e-6, atol=1e-9, err_msg=name)
