"""The timestamp of materialized rows. Redis drops a row that is no later than the one it holds."""

import pandas as pd
from feast import FeatureView, RepoConfig
from feast.infra.online_stores.helpers import get_online_store_from_config
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value

_SAMPLED_KEYS = 1000
_SAME_MOMENT_US = 1_000_000


def write_time_us(
    config: RepoConfig, view: FeatureView, keys: pd.DataFrame, as_of_us: int, now_us: int
) -> int:
    """The moment that the values are as of, or just after the stored ones that they must replace.

    Late events and new models change values while that moment stays the same. Stored values stay
    only if they are as of a later moment, and one that the log has reached.
    """
    stored_us = _stored_time_us(config, view, keys)
    if as_of_us <= stored_us - _SAME_MOMENT_US < now_us:
        return as_of_us
    return max(as_of_us, stored_us + 1)


def _stored_time_us(config: RepoConfig, view: FeatureView, keys: pd.DataFrame) -> int:
    """Each run gives all its keys one timestamp, so a sample shows that of the last."""
    if type(config.online_store).__name__ != "RedisOnlineStoreConfig":
        return 0
    sample = keys.sample(min(len(keys), _SAMPLED_KEYS), random_state=0)
    entity_keys = [
        EntityKey(join_keys=list(keys), entity_values=[Value(string_val=text) for text in row])
        for row in sample.itertuples(index=False)
    ]
    store = get_online_store_from_config(config.online_store)
    rows = store.online_read(config, view, entity_keys, [view.features[0].name])
    return max((round(time.timestamp() * 1e6) for time, _ in rows if time), default=0)
