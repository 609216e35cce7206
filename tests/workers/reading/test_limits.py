"""Input far past the limits, in a process whose memory is capped."""

import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from clickloom_models.errors import ClickloomError
from clickloom_workers.events.limits import MAX_COLUMNS
from tests.workers.reading.samples import START_S, impression, lines, read_bytes

# Each thread's stack counts against the cap, so their number must not follow the machine's.
CAPPED = """
import json, os, resource, sys
os.environ.update(POLARS_MAX_THREADS="2", OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="2")
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
from clickloom_workers.reading.check import check
results = [check([path]) for path in sys.argv[1:]]
print(json.dumps([[each.impressions, each.rejected[0].cause] for each in results]))
"""


def write_wide_parquet(path):
    titles = [str(at) + "x" * 10**6 for at in range(10)]
    row = impression(title="short")
    with parquet.ParquetWriter(
        path, pa.Table.from_pylist([row]).schema, compression="zstd"
    ) as file:
        for _ in range(30):
            file.write_table(pa.Table.from_pylist([row | {"title": title} for title in titles]))
        file.write_table(pa.Table.from_pylist([row] * 2))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps mapped memory")
def test_records_past_the_limits_are_rejected_under_a_memory_cap(tmp_path):
    good, request = lines([impression()]), {"request_id": "r", "timestamp": START_S}
    parts = (good + b'{"title": "', b"x" * 10**7, b'"}\n' + good)
    head, middle, tail = (gzip.compress(part, 1) for part in parts)
    header, row = b"timestamp,position,ad_id,clicked\n", b"%d,1,a,0\n" % START_S
    files = [
        (head + middle * 80 + tail, "record too large"),
        (header + row + b"," * 10**7 + b"x\n" + row, "record too large"),
        (good + b'{"a": ' + b"[" * 10**6 + b"]" * 10**6 + b"}\n" + good, "nested too deeply"),
        (good + lines([request | {"ads": [1] * 10**6}]) + good, "too many values"),
        (good + lines([request | {"ads": [1] * 10**5}]) + good, "too many ads"),
    ]
    paths = [tmp_path / str(at) for at in range(len(files) + 1)]
    for path, (data, _) in zip(paths, files, strict=False):
        path.write_bytes(data)
    write_wide_parquet(paths[-1])
    results = json.loads(subprocess.check_output([sys.executable, "-c", CAPPED, *paths]))
    assert results == [*([2, cause] for _, cause in files), [2, "text too long"]]


def test_table_with_too_many_columns_is_refused(tmp_path):
    with pytest.raises(ClickloomError, match=f"limit of {MAX_COLUMNS:,} columns"):
        read_bytes(tmp_path, "a," * 10**6 + "\n1,2\n")


def test_running_out_of_memory_is_not_called_damage(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise pa.ArrowMemoryError

    monkeypatch.setattr(parquet, "ParquetFile", fail)
    with pytest.raises(ClickloomError, match="events: out of memory"):
        read_bytes(tmp_path, b"PAR1")
