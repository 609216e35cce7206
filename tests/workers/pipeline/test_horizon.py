import numpy as np
import polars as pl
import pytest

from clickloom_featurestore.log.manifest import Horizon
from clickloom_featurestore.settings.retention import RetentionSettings
from clickloom_featurestore.settings.settings import Settings
from clickloom_models.units import Duration
from clickloom_workers.events.batch import Kind
from clickloom_workers.pipeline.horizon import admit
from tests.workers.maintenance.conftest import DAY_US

SETTINGS = Settings(retention=RetentionSettings(log=Duration("16d")))


def run(days, batch=1 << 16):
    """The horizon at each admitted event, in days."""
    times = {"time_us": (np.asarray(days) * DAY_US).astype(np.int64)}
    events = pl.DataFrame(times).with_columns(
        kind=int(Kind.IMPRESSION), position=1, ad_id=pl.lit("a")
    )
    horizon, found = Horizon(step_us=DAY_US), []
    for part in events.iter_slices(batch):
        _, horizons_us, _, horizon = admit(part, horizon, SETTINGS)
        found += (horizons_us / DAY_US).tolist()
    return found


@pytest.mark.parametrize(
    "wrong",
    [[9000], [9000.5] * 5000, range(5000, 5100), [-9000]],
    ids=str.split("one burst many past"),
)
def test_wrong_clock_never_shortens_retention(wrong):
    days = np.linspace(100, 140, 40_000)
    found = run([*days[:-2000], *wrong, *days[-2000:]])
    assert 140 - 19 < found[-1] < 140 - 16


def test_pause_in_traffic_ages_nothing():
    assert run([*np.linspace(100, 110, 5000), *np.linspace(500, 503, 5000)])[-1] < 100


def test_batches_change_neither_the_horizon_nor_what_is_admitted():
    rng = np.random.default_rng(0)
    days = np.linspace(100, 200, 20_000) - rng.exponential(5, 20_000)
    assert run(days, 97) == run(days, 1 << 16)
    assert 15_000 < len(run(days)) < 20_000
