import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

from clickloom_models.click.factorization import Clicks, factorize

USERS, ADS, ROWS = 100, 200, 20_000


def factors(users, ads, logits, sides):
    clicked = np.random.default_rng(1).random(ROWS) < expit(logits)
    return factorize(Clicks(users, ads, np.zeros(ROWS), clicked, np.ones(ROWS)), USERS, sides, 2)


def test_quality_allows_for_who_saw_an_ad_and_random_clickers_are_found():
    random = np.random.default_rng(0)
    quality, level = random.normal(0, 1, ADS), np.linspace(-2, 2, USERS)
    discerns = np.arange(USERS) % 4 > 0
    ads = random.integers(ADS, size=ROWS)
    users = (ads // 2 + random.integers(-25, 26, ROWS)).clip(0, USERS - 1)
    logits = level[users] + discerns[users] * quality[ads]
    of_users, of_ads = factors(users, ads, logits, csr_array((ADS, 1)))
    plain = np.bincount(ads, expit(logits)) / np.bincount(ads)
    assert np.corrcoef(plain, quality)[0, 1] < 0.7 < 0.85 < np.corrcoef(of_ads[:, 1], quality)[0, 1]
    assert of_users[~discerns, 1].mean() < of_users[discerns, 1].mean() / 2


def test_ad_never_shown_takes_after_those_that_share_its_side():
    random = np.random.default_rng(0)
    users, ads = random.integers(USERS, size=ROWS), random.integers(2, ADS, ROWS)
    sides = csr_array(np.eye(2)[np.arange(ADS) % 2])
    _, of_ads = factors(users, ads, 2.0 * (ads % 2) - 1, sides)
    assert of_ads[0, 1] < -0.5 and of_ads[1, 1] > 0.5
