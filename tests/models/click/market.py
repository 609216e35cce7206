"""Feature rows with known click probabilities."""

import numpy as np

from clickloom_models.feature_rows import FeatureRows

EXAMINATION = np.array([1.0, 0.6, 0.3])
FAMILIES = ("query", "ad", "advertiser", "query_ad", "user", "user_ad")


def market(count, seed=0, families=FAMILIES, interaction=0.0):
    """Rows, labels and true probabilities. Better ads stand higher, as in an auction."""
    random = np.random.default_rng(seed)
    columns, logits = {}, np.full(count, -1.5)
    for at, family in enumerate(families):
        effect = random.normal(0, 0.5 if at < len(FAMILIES) else 0.05, count)
        impressions = np.ceil(random.lognormal(4, 1.5, count))
        expected = impressions * 0.15
        clicks = random.poisson(expected * np.exp(effect))
        unseen = np.where(random.random(count) < 0.15, np.nan, 1)
        columns[f"{family}_coec"] = (clicks + 1) / (expected + 1) * unseen
        columns[f"{family}_expected_clicks"] = expected * unseen
        columns[f"{family}_impressions"] = impressions * unseen
        columns[f"{family}_clicks"] = clicks * unseen
        logits += effect
    cosine, overlap = random.uniform(-1, 1, (2, count))
    columns |= {"cosine_title": cosine, "title_overlap": overlap}
    columns |= {"never": np.full(count, np.nan), "always": np.ones(count)}
    logits += 0.5 * cosine + interaction * ((cosine > 0.3) & (overlap > 0))
    positions = 1 + np.digitize(random.normal(-1.5, 1.5, count) - logits, [-0.7, 0.7])
    users, devices = random.integers(1, 200, count), random.integers(0, 3, count)
    truth = EXAMINATION[positions - 1] / (1 + np.exp(-logits - 0.5 * (devices == 2)))
    rows = FeatureRows(
        tuple(columns),
        np.array(list(columns.values()), np.float32),
        ("user_id", "device"),
        np.array([users, devices], np.uint64),
        1_772_000_000_000_000 + np.arange(count) // 3 * 60_000_000,
        positions.astype(np.int32),
    )
    return rows, random.random(count) < truth, truth
