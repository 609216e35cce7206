import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from clickloom_featurestore.settings.families import ATTRIBUTES, hashed_fields
from clickloom_featurestore.storage import keys

FIELDS = hashed_fields(ATTRIBUTES)
# 32,000 rows share 16 queries of 28 kB.
PEAK_GROWTH_KIB = """
import resource, polars as pl
from clickloom_featurestore.storage.keys import hash_fields
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
hash_fields(pl.DataFrame({"query": ["warm up"]}), ("query",))
texts = pl.Series([f"Word{n} " * 4000 for n in range(16)])
rows = pl.DataFrame({"query": texts.gather([n % 16 for n in range(32_000)])})
before = peak()
assert len(set(hash_fields(rows, ("query",))[0])) == 16
print(peak() - before)
"""


@pytest.mark.parametrize("copied_bytes", [0, 1 << 20])
def test_a_request_is_hashed_as_the_logged_rows_are(monkeypatch, copied_bytes):
    monkeypatch.setattr(keys, "_COPIED_BYTES", copied_bytes)
    columns = {
        "query": ["Straße  Café", "", "strasse café", "Straße  Café"],
        "ad_id": ["A", "a", "A", ""],
        "user_id": ["u"] * 4,
        "age": ["25", "34.5", "25-34", ""],
    }
    logged = keys.hash_fields(pl.DataFrame(columns).select(pl.all().replace("", None)), FIELDS)
    padded = {name: [f" {text} " for text in texts] for name, texts in columns.items()}
    np.testing.assert_array_equal(keys.hash_request(padded, FIELDS), logged)
    query, ad, age = (logged[FIELDS.index(name)] for name in ("query", "ad_id", "age_band"))
    assert query[0] == query[2] != query[1] == 0 and ad[0] != ad[1]
    assert age[0] == age[1] == age[2] != age[3] == 0


def test_a_gigabyte_of_rows_that_share_long_queries_is_hashed_without_copying_them():
    found = subprocess.run([sys.executable, "-c", PEAK_GROWTH_KIB], capture_output=True, check=True)
    assert int(found.stdout) < 200 << 10
