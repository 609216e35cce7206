import itertools
import multiprocessing
import threading
from collections import Counter

import numpy as np
import pytest

from clickloom_featurestore.storage.hash_table import SHARD_BITS, toggle_lock
from clickloom_featurestore.storage.key_filter import read_filter
from clickloom_featurestore.storage.reader import EntryReader
from clickloom_featurestore.storage.rocks import open_writer
from clickloom_featurestore.storage.signals import FILTER
from clickloom_featurestore.storage.store import MIN_TABLE_BYTES, EntryStore
from clickloom_models.errors import ClickloomError
from clickloom_models.jit import kernel

KEYS = np.random.default_rng(0).integers(1, 2**64, 20_000, dtype=np.uint64)


@kernel
def add_to_both(entries, versions, rows):
    for at in rows:
        toggle_lock(versions, at)
        entries[at].first += 1
        entries[at].second += 1
        toggle_lock(versions, at)


def add(store, keys, slots=None):
    rows = store.reserve(keys, np.zeros(len(keys), np.uint8) if slots is None else slots)
    add_to_both(store.table.entries, store.table.versions, rows)


def counts(reader, keys):
    entries, sizes = reader.read(keys, 4)
    found = entries.reshape(-1, 4)[np.arange(4) < sizes[:, None]]
    assert (found["first"] == found["second"]).all()
    return {(int(c["key"]), int(c["slot"])): int(c["first"]) for c in found if c["first"]}


def open_store(folder):
    store = EntryStore(folder / "store", MIN_TABLE_BYTES, shared=folder)
    store.publish()
    return store


def test_counts_survive_eviction_and_restarts_for_a_reader_that_stays_open(tmp_path):
    reader, random, expected = (
        EntryReader(tmp_path / "store", tmp_path),
        np.random.default_rng(1),
        Counter(),
    )
    assert counts(reader, KEYS) == {}
    for run in range(3):
        with open_store(tmp_path) as store:
            for _ in range(60):
                keys = KEYS[(random.random(400) ** 3 * len(KEYS)).astype(int)]
                slots = random.integers(4, size=400, dtype=np.uint8)
                add(store, keys, slots)
                expected.update(zip(keys.tolist(), slots.tolist(), strict=True))
            assert store.evictions > 2 and store.cold_reads > 100
            assert counts(reader, KEYS) == expected
        assert counts(reader, KEYS) == expected
        if run == 1:
            (tmp_path / "store" / FILTER).unlink()  # the next writer builds it again
    assert not list(tmp_path.glob("*.table"))


def test_keys_that_keep_changing_outlast_a_flood_of_new_ones(tmp_path):
    with open_store(tmp_path) as store:
        for _ in range(6):
            add(store, KEYS[:300])
            store.flush()
        for start in range(300, len(KEYS), 500):
            add(store, KEYS[start : start + 500])
        assert store.evictions > 2
        cold_reads = store.cold_reads
        add(store, KEYS[:300])
        assert store.cold_reads == cold_reads
        add(store, KEYS[300:600])
        assert store.cold_reads == cold_reads + 300


def test_eviction_during_a_flush_keeps_the_keys_that_it_has_not_written(tmp_path):
    with open_store(tmp_path) as store:
        add(store, KEYS[:2000])
        store.flush()
        held = threading.Event()
        store._flush_thread.submit(held.wait, 60)
        add(store, KEYS[2000:4500])
        add(store, KEYS[4500:6400])  # starts a flush, and overflows the table
        found = counts(EntryReader(tmp_path / "store", tmp_path), KEYS[:6400])
        held.set()
        assert store.evictions and found == {(int(key), 0): 1 for key in KEYS[:6400]}


def test_large_table_evicts_a_few_shards_at_a_time_and_loses_no_count(tmp_path):
    keys = np.random.default_rng(2).integers(1, 2**64, 1_500_000, dtype=np.uint64)
    with EntryStore(tmp_path / "store", 48 << 20, shared=tmp_path) as store:
        store.publish()
        shrunk = []
        for part in (*np.split(keys, 500), keys[:3000]):
            before = store.table.used.copy()
            add(store, part)
            shrunk.append(np.mean(store.table.used < before))
            if store._flush:  # of more than 2**18 keys, so a child process writes it
                store._flush.result()
        assert store.evictions and 0 < max(shrunk) < 0.2
        found = counts(EntryReader(tmp_path / "store", tmp_path), keys[::100])
    assert found == {(int(key), 0): 1 + (at < 30) for at, key in enumerate(keys[::100])}


def test_filter_grows_to_half_the_table_and_is_kept_across_a_restart(tmp_path):
    keys = np.random.default_rng(3).integers(1, 2**64, 80_000, dtype=np.uint64)
    reader, path, sizes = EntryReader(tmp_path / "store", tmp_path), tmp_path / "store" / FILTER, []
    with open_store(tmp_path) as store:
        for stop in range(1000, len(keys) + 1, 1000):
            add(store, keys[stop - 1000 : stop])
            assert len(counts(reader, keys[:stop:50])) == stop // 50
            sizes.append(read_filter(path).nbytes)
        assert store.cold_reads < len(keys) // 10  # each is a false alarm
    assert (min(sizes), max(sizes)) == (MIN_TABLE_BYTES // 16, MIN_TABLE_BYTES // 2)
    inode = path.stat().st_ino
    with open_store(tmp_path):
        assert path.stat().st_ino == inode and len(counts(reader, keys)) == len(keys)


def test_reopened_database_keeps_its_bloom_filters(tmp_path):
    for _ in range(2):
        open_writer(tmp_path).close()
    assert "filter_policy=bloomfilter" in max(tmp_path.glob("OPTIONS-*")).read_text()


def write_forever(folder, started):
    with open_store(folder) as store:
        add(store, KEYS[:50])
        started.set()
        for start in itertools.cycle(range(0, len(KEYS), 500)):
            add(store, np.concatenate((np.repeat(KEYS[:50], 40), KEYS[start : start + 500])))


def test_reader_sees_whole_rising_counts_while_another_process_writes(tmp_path):
    context = multiprocessing.get_context("spawn")
    started = context.Event()
    writer = context.Process(target=write_forever, args=(tmp_path, started))
    writer.start()
    try:
        assert started.wait(120)
        reader, changes = EntryReader(tmp_path / "store", tmp_path), 0
        before = counts(reader, KEYS[:50])
        while changes < 500:
            assert writer.is_alive()
            now = counts(reader, KEYS[:50])
            assert all(now[key] >= count for key, count in before.items())
            changes, before = changes + (now != before), now
    finally:
        writer.kill()
        writer.join()
    assert len(list(tmp_path.glob("*.table"))) == 1
    with open_store(tmp_path):
        assert len(list(tmp_path.glob("*.table"))) == 1  # the dead writer's is gone


def test_shard_left_locked_is_an_error_and_not_the_older_value_on_disk(tmp_path):
    with open_store(tmp_path) as store:
        add(store, KEYS[:1])
    with open_store(tmp_path) as store:
        add(store, KEYS[:1])
        store.table.versions[store.reserve(KEYS[:1], np.zeros(1, np.uint8)) >> SHARD_BITS] += 1
        reader = EntryReader(tmp_path / "store", tmp_path)
        with pytest.raises(ClickloomError, match="paused in mid-write"):
            counts(reader, KEYS[:1])


def test_failure_flushes_nothing(tmp_path):
    with pytest.raises(OSError, match="disk full"), open_store(tmp_path) as store:
        add(store, KEYS[:10])
        raise OSError("disk full")
    assert counts(EntryReader(tmp_path / "store", tmp_path), KEYS[:10]) == {}


def test_reader_that_cannot_see_a_live_table_refuses_to_serve_stale_counts(tmp_path):
    with open_store(tmp_path), pytest.raises(ClickloomError, match="shared_folder"):
        EntryReader(tmp_path / "store", tmp_path / "elsewhere").read(KEYS[:1], 4)


def test_table_that_cannot_be_reserved_is_refused_at_the_start(tmp_path):
    with pytest.raises(ClickloomError, match="Cannot reserve"):
        EntryStore(tmp_path / "store", MIN_TABLE_BYTES, shared=tmp_path / "absent").publish()


def test_flush_split_over_processes_stores_every_key_and_its_position(tmp_path, monkeypatch):
    monkeypatch.setattr("clickloom_featurestore.storage.store._MANY_KEYS", 100)
    with open_store(tmp_path) as store:
        add(store, KEYS[:1000])
        store.advance({"rows": 7})
        store.flush_in_background(cores=3)
    assert len(list(tmp_path.rglob("*.sst"))) == 3
    with open_store(tmp_path) as store:
        assert store.position["rows"] == 7
        found = store.disk.fetch(KEYS[:1000])
    assert (sorted(found["key"]), set(found["first"])) == (sorted(KEYS[:1000]), {1})
