"""Checks of a project's state against the reference, apart from the code that built it."""

import random
from itertools import compress

import numpy as np

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import IMPRESSIONS
from tests.reference import AD_FIELDS, field_value, identity

KEY_FIELDS = ["query", "user_id", "ad_id", *AD_FIELDS, "age", "gender"]
KEY_FIELDS += ["marital_status", "interests", "occupation"]


def logged_impressions(project):
    with open_log(project.log) as log:
        return log.with_labels(log.scan(IMPRESSIONS).collect())


def assert_log_matches(project, reference):
    """The same impressions, each once, with the same time, position, ad fields and click."""
    columns = ["time_us", "position", "click_us", *AD_FIELDS]
    logged = logged_impressions(project).to_dicts()
    assert len(logged) == len(reference.impressions)
    found = {identity(row): [row[name] for name in columns] for row in logged}
    expected = {identity(row): [row.get(name) for name in columns] for row in reference.impressions}
    assert found == expected


def assert_counters_match(project, reference, sample=300):
    """Live counters, for the keys of a sample of impressions that have every field."""
    rows = [row for row in reference.impressions if _keeps_its_keys(row, reference)]
    rows = random.Random(0).sample(rows, min(sample, len(rows)))
    assert rows
    columns = {name: [field_value(row, name) or "" for row in rows] for name in KEY_FIELDS}
    features = OnlineReader(project).read(columns)
    _assert_same(features, [reference.features(row) for row in rows], range(len(rows)))


def assert_history_matches(project, reference, every=37):
    by_identity, checked = {identity(row): row for row in reference.impressions}, 0
    with open_history(project) as history:
        for impressions, features in history.logged():
            chosen = range(0, len(impressions), every)
            rows = [by_identity[identity(impressions.row(at, named=True))] for at in chosen]
            _assert_same(
                features, [reference.features(row, row["time_us"]) for row in rows], chosen
            )
            checked += len(impressions)
    assert checked == len(by_identity)


def _keeps_its_keys(row, reference):
    """A lookup fills an empty field from the catalogue, so such a row would ask for other keys."""
    if not hasattr(reference, "known"):
        reference.known = {
            (owner, each.get(owner), name)
            for each in reference.impressions
            for owner, names in (("ad_id", AD_FIELDS), ("user_id", KEY_FIELDS[-5:]))
            for name in names
            if each.get(owner) and each.get(name)
        }
    return not any(
        (owner, row.get(owner), name) in reference.known
        for name in KEY_FIELDS
        if not row.get(name)
        for owner in ("ad_id", "user_id")
    )


def _assert_same(features, expected, columns):
    for values, column in zip(expected, columns, strict=True):
        found = dict(
            zip(features.names, np.asarray(features.values)[:, column].tolist(), strict=True)
        )
        pairs = np.array([(found[name], value) for name, value in values.items()])
        same = np.isclose(*pairs.T, rtol=1e-7, atol=1e-12, equal_nan=True)
        assert not {name: (found[name], values[name]) for name in compress(values, ~same)}
