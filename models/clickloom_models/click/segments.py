"""Groups of users, queries and ads, and the keys under which their click history is kept.

A row's groups follow from its counter features, so a new user, query or ad has a group too.
"""

from dataclasses import dataclass

import numpy as np

from clickloom_models.click.options import ModelOptions
from clickloom_models.click.sources import locate
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.hashing import combine
from clickloom_models.jit import Array, kernel

# What users, queries and ads are clustered on.
_TRAITS = (
    ("user_coec", "user_impressions", "demographic_coec"),
    ("query_coec", "query_impressions"),
    ("ad_coec", "ad_impressions", "campaign_coec", "advertiser_coec"),
)
_LOG_FLOOR = 0.1

# A key is made of two of these parts.
_USERS, _QUERIES, _ADS, _USER_ID, _ADS_SEEN = range(5)
UCOEC = "user_ucoec"
_TABLES = {
    UCOEC: (_ADS_SEEN, _ADS_SEEN),
    "segment_user": (_USERS, _USERS),
    "segment_query": (_QUERIES, _QUERIES),
    "segment_ad": (_ADS, _ADS),
    "segment_user_query": (_USERS, _QUERIES),
    "segment_user_ad": (_USERS, _ADS),
    "segment_query_ad": (_QUERIES, _ADS),
    "user_query_segment": (_USER_ID, _QUERIES),
}


@kernel
def _assign(numbers: Array, traits: Array, scaling: Array, centres: Array, parts: Array) -> None:
    """Write each row's nearest centre, from 1, for each of the three kinds of group."""
    distances = np.empty(centres.shape[2], np.float32)
    for kind in range(len(traits)):
        for row in range(numbers.shape[1]):
            for group in range(len(distances)):
                distances[group] = 0
            for trait in range(traits.shape[1]):
                if traits[kind, trait] < 0:
                    continue
                value = numbers[traits[kind, trait], row]
                value = value if value >= 0 else scaling[kind, trait, 0]
                value = np.log(value + np.float32(_LOG_FLOOR)) * scaling[kind, trait, 1]
                for group in range(len(distances)):
                    gap = value - centres[kind, trait, group]
                    distances[group] += gap * gap
            nearest = 0
            for group in range(1, len(distances)):
                nearest = group if distances[group] < distances[nearest] else nearest
            parts[kind, row] = nearest + 1


@kernel
def _keys(
    numbers: Array, seen: int, hashes: Array, user: int, parts: Array, tables: Array
) -> Array:
    keys = np.empty((len(tables), numbers.shape[1]), np.uint64)
    for row in range(numbers.shape[1]):
        parts[_USER_ID, row] = hashes[user, row] if user >= 0 else np.uint64(0)
        parts[_ADS_SEEN, row] = 0
        if seen >= 0 and numbers[seen, row] > 0:
            parts[_ADS_SEEN, row] = 1 + int(np.log2(1 + numbers[seen, row]))
        for table in range(len(tables)):
            keys[table, row] = combine(parts[tables[table, 0], row], parts[tables[table, 1], row])
    return keys


@dataclass(frozen=True, slots=True)
class Segments:
    tables: tuple[str, ...]
    parts: Array  # int64 [table, 2]
    traits: Array  # int64 [kind, trait]: a column of the numbers, or -1
    scaling: Array  # float32 [kind, trait, (the value that stands for missing, 1 / spread)]
    centres: Array  # float32 [kind, trait, group]
    user_impressions: int  # A column of the numbers, or -1.

    def keys(self, numbers: Array, rows: FeatureRows) -> Array:
        """uint64 [table, row]; 0 is missing."""
        parts = np.empty((5, len(rows)), np.uint64)
        _assign(numbers, self.traits, self.scaling, self.centres, parts)
        user = rows.fields.index("user_id") if "user_id" in rows.fields else -1
        return _keys(numbers, self.user_impressions, rows.hashes, user, parts, self.parts)


def fit_segments(numbers: Array, names: tuple[str, ...], options: ModelOptions) -> Segments:
    width = max(map(len, _TRAITS))
    traits = np.full((len(_TRAITS), width), -1, np.int64)
    scaling = np.zeros((len(_TRAITS), width, 2), np.float32)
    centres = np.full((len(_TRAITS), width, options.segments), np.inf, np.float32)
    usable = {_USER_ID}
    for kind, wanted in enumerate(_TRAITS):
        found = tuple(name for name in wanted if name in names)
        if not found or not options.segments:
            continue
        columns = locate(found, names)
        unseen = np.array([name.endswith("_coec") for name in found], np.float32)
        points = numbers[columns].T
        points = np.log(np.where(points >= 0, points, unseen) + _LOG_FLOOR)
        scale = 1 / np.maximum(points.std(axis=0), 1e-3)
        fitted = _k_means(points * scale, options.segments)
        traits[kind, : len(found)] = columns
        scaling[kind, : len(found)] = np.column_stack([unseen, scale])
        centres[kind, : len(found), : len(fitted)] = fitted.T
        usable.add(kind)
    impressions, clicks = locate(("user_impressions", "user_clicks"), names)
    if options.ucoec and min(impressions, clicks) >= 0:
        usable.add(_ADS_SEEN)
    tables = {name: parts for name, parts in _TABLES.items() if usable.issuperset(parts)}
    parts = np.array(list(tables.values()), np.int64).reshape(-1, 2)
    return Segments(tuple(tables), parts, traits, scaling, centres, int(impressions))


def _k_means(points: Array, groups: int) -> Array:
    from sklearn.cluster import KMeans

    distinct, counts = np.unique(points.astype(np.float64).round(2), axis=0, return_counts=True)
    means = KMeans(min(groups, len(distinct)), n_init=1, random_state=0)
    return means.fit(distinct, sample_weight=counts).cluster_centers_
