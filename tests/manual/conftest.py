import numpy as np
import polars as pl
import pytest

from clickloom_workers.simulator.market import Market
from tests.conftest import SMALL
from tests.infra.redis_fixture import redis_address  # noqa: F401
from tests.manual.reader import Reader

QUICK = SMALL | {"embedding.dimension": 16, "model.trees": 4}


@pytest.fixture(scope="package", autouse=True)
def quick_settings():
    with pytest.MonkeyPatch.context() as patch:
        for key, value in QUICK.items():
            patch.setenv(f"CLICKLOOM_{key.upper().replace('.', '__')}", str(value))
        yield


@pytest.fixture(scope="package")
def shown():
    """A month of impressions, in which common keys have the names that the pages use.

    Long queries draw the clicks, so that even this short log passes the gate by a wide margin.
    """
    rows = pl.concat(chunk.impressions for chunk in Market(6000, seed=3).chunks())
    top = rows.drop_nulls("user_id").filter(query=rows["query"].mode().min()).row(0, named=True)
    names = {"user_id": "u1", "query": "metal watch", "ad_id": "a1"}
    swaps = (pl.col(key).replace({top[key]: name, name: top[key]}) for key, name in names.items())
    chance = (0.05 + 0.5 * (pl.col("query").str.len_chars() > 24)) / pl.col("position")
    return rows.with_columns(*swaps).with_columns(
        clicked=chance > np.random.default_rng(0).random(len(rows))
    )


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Opens a page in an empty folder. The test fails unless every step is taken."""
    monkeypatch.chdir(tmp_path)
    readers = []

    def read(page, ours=None):
        readers.append(Reader(page, ours or {}))
        return readers[-1]

    yield read
    for reader in readers:
        reader.stop_services()
        assert not reader.steps
