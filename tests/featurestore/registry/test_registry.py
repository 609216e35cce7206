import itertools
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from clickloom_featurestore.registry.live_model import LiveModel
from clickloom_featurestore.registry.registry import DataRange, Registry
from clickloom_models.click.options import ModelOptions
from clickloom_models.errors import ClickloomError
from clickloom_models.units import Duration
from clickloom_workers.cluster.registry_replica import RegistryReplica
from tests.models.click.fitting import fit_click_model
from tests.models.click.market import market

DATA = DataRange(first_us=1, last_us=2, rows=300, clicks=60)
TRAINER = """
import sys, pathlib
from clickloom_featurestore.registry.registry import Registry
registry = Registry(pathlib.Path(sys.argv[1]))
model, data = registry.load(1), registry.card(1).data
while True:
    print(registry.publish(model, data=data, metrics={}, settings={}), flush=True)
"""


@pytest.fixture(scope="module")
def model():
    return fit_click_model(*market(300)[:2], ModelOptions(), top_only=False)


@pytest.fixture
def registry(tmp_path):
    return Registry(tmp_path / "models")


@pytest.fixture
def publish(registry, model):
    """Publishes models whose bias is their version."""
    versions = itertools.count(1)

    def publish(count=1):
        for version in itertools.islice(versions, count):
            metrics = {"auc": np.float64(0.7), "calibration": float("nan")}
            marked, settings = replace(model, bias=float(version)), {"window": Duration("30m")}
            assert (
                registry.publish(marked, data=DATA, metrics=metrics, settings=settings) == version
            )

    return publish


def reader(registry):
    """One for which a second passes between any two looks at the clock."""
    return LiveModel(registry.folder, itertools.count().__next__)


def test_an_empty_registry_serves_nothing_and_says_what_to_do(registry):
    assert (registry.live_version(), registry.versions()) == (None, [])
    assert reader(registry).current() is None
    for action in (registry.rollback, registry.pin, lambda: registry.card(3)):
        with pytest.raises(ClickloomError, match="`clickloom "):
            action()


def test_a_published_version_is_live_and_has_its_card(registry, publish):
    publish(2)
    card = registry.card(2)
    assert (registry.live_version(), registry.versions()) == (2, [1, 2])
    assert (card.version, card.data, card.settings) == (2, DATA, {"window": "30m"})
    assert card.metrics == {"auc": 0.7, "calibration": None}


def test_rollback_skips_a_version_that_was_itself_rolled_back(registry, publish):
    publish(2)
    assert registry.rollback() == 1
    publish()
    assert registry.rollback() == registry.live_version() == 1
    assert registry.rollback(2) == registry.live_version() == 2


def test_while_pinned_new_versions_are_stored_and_pruning_spares_the_live_one(registry, publish):
    publish(2)
    registry.pin(1)
    publish(3)
    assert registry.prune(keep=2) == [2, 3]
    assert (registry.live_version(), registry.versions()) == (1, [1, 4, 5])
    assert not (registry.folder / "2").exists()
    registry.prune(keep=0)
    registry.unpin()
    publish()
    assert registry.live_version() == 6


def test_a_reader_sees_a_publish_within_a_second(registry, publish):
    now = [0]
    live = LiveModel(registry.folder, lambda: now[0])
    for version in (1, 2):
        publish()
        now[0] += 1
        assert live.current().version == version


@pytest.mark.parametrize("file", ["2/model.npz", "index.json"])
def test_a_damaged_file_leaves_the_last_good_model_serving(registry, publish, file, caplog):
    publish()
    running = reader(registry)
    running.current()
    publish()
    for damaged in {file, "2/model.npz"}:
        (registry.folder / damaged).write_bytes(b"\xff damaged")
    assert running.current().version == reader(registry).current().version == 1
    assert f"{file} is damaged" in caplog.text


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[0 if path.suffix == ".json" else 10] ^= 1  # in a zip file, a time that no CRC covers
    path.write_bytes(content)


HARMS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:30]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "one bit": flip_a_bit,
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    ("file", "left"), [("index.json", [1, 2]), ("2/card.json", [1]), ("2/model.npz", [1])]
)
def test_damage_is_named_and_repaired(registry, publish, file, left, harm):
    publish(2)
    registry.pin()
    HARMS[harm](registry.folder / file)
    with pytest.raises(ClickloomError, match=f"{file} is damaged .*`clickloom rebuild`"):
        registry.card(2), registry.load(2)
    assert [each.path for each in registry.damage()] == [registry.folder / file]
    registry.repair()
    assert registry.damage() == [] and registry.versions() == registry.stored_versions() == left
    assert reader(registry).current().version == left[-1]
    publish()
    assert registry.live_version() == 3


def test_missing_index_does_not_drop_a_pin_unannounced(registry, publish, caplog):
    publish(2)
    registry.pin(1)
    running = reader(registry)
    running.current()
    (registry.folder / "index.json").unlink()
    assert running.current().version == 1 and "index.json is damaged (it is missing)" in caplog.text
    for action in (registry.live_version, registry.unpin, publish):
        with pytest.raises(ClickloomError, match="repeat any `clickloom models pin`"):
            action()


def test_repair_keeps_a_pin_on_a_sound_version_and_leaves_no_folder_of_its_own(registry, publish):
    registry.repair()
    assert registry.damage() == [] and not registry.folder.exists()
    publish(3)
    registry.pin(1)
    shutil.rmtree(registry.folder / "2")
    registry.repair()
    assert (registry.live_version(), registry.pinned(), registry.versions()) == (1, True, [1, 3])


def test_losing_the_index_does_not_bring_a_withdrawn_model_back(registry, publish):
    publish()
    registry.withdraw()
    (registry.folder / "index.json").unlink()
    assert reader(registry).current() is None
    registry.repair()
    assert (registry.live_version(), registry.versions()) == (None, [1])


def test_withdrawn_model_stops_serving_and_cannot_come_back(registry, publish):
    publish(2)
    running = reader(registry)
    assert running.current().version == 2
    registry.withdraw()
    assert running.current() is None
    publish()
    for action in (registry.rollback, registry.pin):
        with pytest.raises(ClickloomError, match="before `clickloom rebuild`"):
            action(2)
    assert running.current().version == registry.rollback(3) == 3


def test_model_keeps_serving_while_its_folder_is_away_in_a_swap(registry, publish, tmp_path):
    publish()
    running = reader(registry)
    running.current()
    registry.folder.rename(tmp_path / "outgoing")
    assert running.current().version == 1


def test_index_of_a_newer_format_is_not_called_damaged(registry, publish):
    publish()
    (registry.folder / "index.json").write_text('{"format": 2, "served": "other"}')
    for action in (registry.live_version, registry.damage, registry.repair):
        with pytest.raises(ClickloomError, match="Upgrade clickloom"):
            action()


@pytest.fixture
def sync():
    """Syncs a folder with a cluster's listing, and returns the new listing."""
    packages = {}

    def sync(folder, shared):
        sent = []
        RegistryReplica(folder).sync(shared, packages, lambda *each: not sent.append(each))
        packages.update(sent[0][1] if sent else {})
        return sent[0][0] if sent else shared

    return sync


@pytest.mark.parametrize("order", [1, -1])
def test_rollback_holds_against_a_replica_that_published_unaware_of_it(
    registry, publish, sync, tmp_path, order
):
    publish(2)
    shared = sync(registry.folder, None)
    other = Registry(shutil.copytree(registry.folder, tmp_path / "other"))
    other.rollback()
    publish()
    for each in [other, registry][::order] * 2:
        shared = sync(each.folder, shared)
    for each in (registry, other):
        assert (each.live_version(), each.versions()) == (1, [1, 2, 3])
        assert each.index().rollback_us == DATA.last_us + 1


def test_repaired_replica_gets_its_model_and_its_pin_back(registry, publish, sync):
    publish(2)
    registry.pin()
    shared = sync(registry.folder, None)
    (registry.folder / "2/model.npz").unlink()
    registry.repair()
    assert sync(registry.folder, shared) == shared
    assert (reader(registry).current().version, registry.pinned()) == (2, True)


def test_copy_from_before_a_new_cluster_does_not_roll_its_model_back(
    registry, publish, sync, tmp_path
):
    publish()
    sync(registry.folder, None)
    registry.withdraw()  # a rebuild, before the cluster takes a new name
    publish()
    restored = shutil.copytree(registry.folder, tmp_path / "restored")
    publish()
    assert sync(restored, sync(registry.folder, None)).served == (2, 3)
    assert Registry(restored).live_version() == 3


def test_rolling_back_to_a_damaged_model_is_refused(registry, publish):
    publish(2)
    (registry.folder / "1/model.npz").write_bytes(b"")
    with pytest.raises(ClickloomError, match="damaged"):
        registry.rollback()
    assert registry.live_version() == 2


def test_constant_lookups_through_100_switches_never_mix_versions(registry, publish):
    publish()
    live, done = reader(registry), threading.Event()

    def look_up():
        seen = set()
        while not done.wait(0.001):
            current = live.current()
            version, model = current.version, current.model
            assert model.bias == version
            seen.add(version)
        return seen

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(look_up) for _ in range(2)]
        try:
            for _ in range(34):
                publish(2)
                registry.rollback()
                registry.prune(keep=1)
        finally:
            done.set()
    assert len(set.union(*(each.result() for each in readers))) > 10
    assert live.current().version == registry.live_version()


def test_two_trainers_killed_at_random_leave_every_version_whole(registry, publish):
    publish()
    told = []
    for delay in (0.013, 0.047, 0.11):
        command = [sys.executable, "-c", TRAINER, registry.folder]
        trainers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
        try:
            told += [int(trainer.stdout.readline()) for trainer in trainers]
            time.sleep(delay)
        finally:
            for trainer in trainers:
                trainer.kill()
        told += [int(line) for trainer in trainers for line in trainer.communicate()[0].split()]
    versions = registry.versions()
    assert len(set(told)) == len(told) and set(told) <= set(versions)
    assert versions == list(range(1, registry.live_version() + 1))
    for version in versions:
        assert (registry.card(version).version, registry.load(version).bias) == (version, 1)


def test_reading_cards_imports_no_numerical_library(registry, publish):
    publish()
    script = """
import sys, pathlib
from clickloom_featurestore.registry.registry import Registry
registry = Registry(pathlib.Path(sys.argv[1]))
assert registry.card(registry.live_version()).version == 1 and not registry.damage()
assert not {"numpy", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, registry.folder], check=True)
