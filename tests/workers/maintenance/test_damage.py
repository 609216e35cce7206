"""Each kind of stored file is damaged in turn. Every job is then right, or names the damage."""

import json
import random
import shutil
from contextlib import ExitStack, closing, suppress

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from clickloom_featurestore.embedding.matrix import MatrixWriter
from clickloom_featurestore.features.online import OnlineReader
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.storage.damage import REBUILD, RESTORE, DamageError
from clickloom_featurestore.storage.signals import UnrecoveredError
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.messages import MessageDecoder
from clickloom_workers.jobs.export import export
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.jobs.lookup import lookup
from clickloom_workers.jobs.status import status
from clickloom_workers.maintenance.backup import backup, restore, verify_backup
from clickloom_workers.maintenance.backup_store import FILES, INDEX
from clickloom_workers.maintenance.forget import forget
from clickloom_workers.maintenance.rebuild import rebuild
from clickloom_workers.maintenance.verify import verify
from clickloom_workers.pipeline.pipeline import open_pipeline
from clickloom_workers.training.job import train
from tests.conftest import clickloom, new_project, write_lines
from tests.harm import HARMS, harm
from tests.reference import Reference
from tests.verify import assert_counters_match, assert_log_matches
from tests.workers.maintenance.conftest import TIGHT, copy_of

SETTINGS = TIGHT | {"retention.log": "16d", "train.min_clicks": 60, "train.positions": "all"}
SETTINGS |= {"counters.memory": "4MiB", "train.calibration_tolerance": 0.9}
STORES = ("counters/rocksdb", "ledger/rocksdb", "catalogue/rocksdb", "catalogue/texts")
KINDS = [
    *(f"log/{table}-*" for table in ("impressions", "clicks", "catalogue", "dead_letters")),
    *("log/unjoined-*", "log/forgotten-*", "log/manifest.json"),
    *("log/base-*/rocksdb/*.sst", "log/base-*/owners/rocksdb/MANIFEST-*"),
    *(f"{store}/{name}" for store in STORES for name in ("*.sst", "MANIFEST-*")),
    *(
        "counters/rocksdb/CURRENT",
        "counters/key-filter",
        "ledger/key-filter",
    ),
    *("matrix/*.snapshot", "matrix/snapshots.json", "training/health.json"),
    *("models/index.json", "models/*/card.json", "models/*/model.npz"),
    # No value depends on these.
    *("counters/signals", "counters/rocksdb/OPTIONS-*", "counters/rocksdb/IDENTITY"),
]


class Case:
    """Sound state, its backup, events that it has yet to read, and what each job gives."""

    def __init__(self, folder, month):
        shown = [event for event in month if event["type"] == "impression"]
        clicks = {event["impression_id"]: event for event in month if event["type"] == "click"}
        awaited = [event for event in shown if event["impression_id"] in clicks][-3:]
        first = [event for event in month if event not in awaited]  # so their clicks are orphans
        self.project, self.target = new_project(folder / "sound", SETTINGS), folder / "vault"
        ingest(self.project, [write_lines(folder / "first.jsonl", [*first, {"type": "click"}])])
        forget(self.project, ["nobody"])
        assert train(self.project).published
        backup(self.project, self.target)
        bare = {name: shown[-1][name] for name in ("type", "timestamp", "position", "ad_id")}
        more = [*awaited, *first[-200:], bare | {"impression_id": "completed by the catalogue"}]
        self.more = write_lines(folder / "more.jsonl", more)
        self.asked = [
            {k: e.get(k) or "" for k in ("query", "ad_id", "user_id")} for e in shown[::40]
        ]
        self.right = {name: job(self.copy(folder / name)) for name, job in self.jobs().items()}

    def copy(self, folder):
        return copy_of(self.project, folder, SETTINGS)

    def jobs(self):
        names = "lookups", "exported", "backed_up", "ingested"  # the last changes the state
        return {name: getattr(self, name) for name in names}

    def lookups(self, project):
        features = OnlineReader(project).read(pl.DataFrame(self.asked).to_dict(as_series=False))
        return pl.DataFrame(dict(zip(features.names, features.values, strict=True)))

    def exported(self, project):
        export(project, project.folder / "rows.parquet")
        return pl.read_parquet(project.folder / "rows.parquet")

    def backed_up(self, project):
        shutil.rmtree(place := project.folder / "vault", ignore_errors=True)
        backup(project, shutil.copytree(self.target, place))
        shutil.rmtree(project.folder / "restored", ignore_errors=True)
        restore(restored := new_project(project.folder / "restored", SETTINGS), place)
        return self.lookups(restored)

    def ingested(self, project):
        ingest(project, [self.more])
        counted = self.lookups(project).select(pl.col("^.*_(impressions|clicks|coec)$"))
        return counted.with_columns(event_counts=pl.lit(str(project.manifest().event_counts)))


@pytest.fixture(scope="module")
def case(month, tmp_path_factory):
    return Case(tmp_path_factory.mktemp("damage"), month)


def names(error, path):
    return path.is_relative_to(error.path) and str(error.path) in str(error)


@pytest.mark.parametrize("how", HARMS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_job_is_right_or_names_the_damage_and_its_remedy_works(case, kind, how, tmp_path):
    project = case.copy(tmp_path / "damaged")
    path = max(project.state.glob(kind), key=lambda each: (each.stat().st_size, each.name))
    harm(path, how, random.Random(kind + how))
    faults, has_failed = verify(project), False
    assert all(names(fault, path) for fault in faults)
    with suppress(DamageError):
        assert (status(project)["checks"][0].level == "problem") == bool(faults)
    shutil.copytree(project.state, untouched := tmp_path / "untouched")
    for name, job in case.jobs().items():
        try:
            assert_frame_equal(job(project), case.right[name], rel_tol=1e-9)
        except (DamageError, UnrecoveredError) as error:
            assert names(error, path) and faults, name
            has_failed = True
    if not (faults or has_failed):
        return
    shutil.rmtree(project.state)
    untouched.rename(project.state)
    if RESTORE in str(faults[0]):
        with pytest.raises(DamageError):
            rebuild(project)
        project.state.rename(tmp_path / "moved away")
        restore(project, case.target)
    else:
        assert "clickloom rebuild" in str(faults[0])
        rebuild(project)
    assert not verify(project)
    assert lookup(project, case.asked[0]).model_version
    for name in ("lookups", "ingested"):
        found, right = case.jobs()[name](project), case.right[name]
        if kind == "matrix/*.snapshot":  # it is learned again, to other but like values
            assert_frame_equal(found.select(pl.all().is_null()), right.select(pl.all().is_null()))
            found, right = (each.select(pl.col("^.*_impressions$")) for each in (found, right))
        assert_frame_equal(found, right, rel_tol=1e-9)


@pytest.mark.parametrize("how", HARMS)
@pytest.mark.parametrize("kind", [INDEX, f"{FILES}/*"])
def test_next_backup_mends_a_damaged_one(case, kind, how, tmp_path):
    project = case.copy(tmp_path)
    backup(project, target := tmp_path / "vault")
    assert not verify_backup(target)
    harm(
        path := max(target.glob(kind), key=lambda each: each.stat().st_size), how, random.Random(1)
    )
    found = clickloom(tmp_path, "verify", target, check=False)
    assert found.returncode == 1 and (str(path) in found.stderr or not path.exists())
    backup(project, target)
    assert not verify_backup(target)
    restore(restored := new_project(tmp_path / "restored", SETTINGS), target)
    assert_frame_equal(case.exported(restored), case.right["exported"])


def test_backup_of_a_truncated_log_is_refused_and_the_good_copy_stands(case, tmp_path):
    project, target = case.copy(tmp_path), shutil.copytree(case.target, tmp_path / "vault")
    harm(path := max(project.log.glob("impressions-*")), "truncated", random.Random(1))
    for command in (["backup", target], ["verify"], ["export", "-o", tmp_path / "rows.parquet"]):
        found = clickloom(project.folder, *command, check=False)
        assert found.returncode == 1 and str(path) in found.stderr
    restore(restored := new_project(tmp_path / "restored", SETTINGS), target)
    assert_frame_equal(case.exported(restored), case.right["exported"])


def test_status_shows_damage_that_another_command_met_in_a_large_store(case, tmp_path):
    project = case.copy(tmp_path)
    harm(path := max(project.log.glob("impressions-*")), "one bit", random.Random(1))
    assert not verify(project, most_bytes=1)
    with pytest.raises(DamageError):
        case.exported(project)
    assert [fault.path for fault in verify(project, most_bytes=1)] == [path]
    shutil.copyfile(case.project.log / path.name, path)
    assert not verify(project) and not verify(project, most_bytes=1)


def test_reader_beside_a_writer_names_a_truncated_file(case, tmp_path):
    project = case.copy(tmp_path)
    with project.writer_lock(), open_pipeline(project):
        harm(path := max(project.counters.glob("rocksdb/*.sst")), "truncated", random.Random(1))
        with pytest.raises(DamageError, match=path.name):
            case.lookups(project)


@pytest.mark.parametrize("table", ["ledger_redo", "catalogue_redo"])
def test_damaged_redo_file_of_a_killed_writer_loses_nothing(month, make_project, table, tmp_path):
    project = make_project(TIGHT | {"join.memory": "48MiB"})
    lines = [json.dumps(event).encode() for event in month[:2000]]
    with (
        pytest.raises(KeyboardInterrupt),
        project.writer_lock(),
        open_pipeline(project) as pipeline,
    ):
        pipeline.process(MessageDecoder(project.settings).decode(lines, str, None))
        raise KeyboardInterrupt
    harm(path := max(project.log.glob(f"{table}-*")), "one bit", random.Random(1))
    events = write_lines(tmp_path / "month.jsonl", month)
    with pytest.raises(DamageError, match=path.name) as caught:
        ingest(project, [events])
    assert caught.value.remedy == REBUILD and rebuild(project).repaired == [str(path)]
    ingest(project, [events])
    assert_log_matches(project, reference := Reference(month, project.settings))
    assert_counters_match(project, reference)


@pytest.mark.parametrize("table", ["impressions", "clicks"])
def test_with_no_backup_the_lost_rows_can_be_ingested_again(
    whole, month, month_file, table, tmp_path
):
    project = copy_of(whole, tmp_path, TIGHT)
    min(project.log.glob(f"{table}-*")).unlink()
    rebuild(project, allow_loss=True)
    before, left = whole.manifest().event_counts, project.manifest().event_counts
    assert not verify(project) and left.clicks < before.clicks
    ingest(project, [month_file])
    after = project.manifest().event_counts
    assert (after.impressions, after.clicks) == (before.impressions, before.clicks)
    assert_log_matches(project, reference := Reference(month, project.settings))
    assert_counters_match(project, reference)


def test_rebuilt_catalogue_still_takes_undated_changes(make_project, tmp_path):
    def ingest_title(number, title):
        shown = {"type": "impression", "impression_id": str(number), "ad_id": "a", "position": 1}
        ad, stamp = {"type": "ad", "ad_id": "a", "title": title}, f"2026-03-01T10:0{number}:00Z"
        ingest(project, [write_lines(tmp_path / f"ad{number}.jsonl", [ad])])
        ingest(project, [write_lines(tmp_path / f"{number}.jsonl", [shown | {"timestamp": stamp}])])

    project = make_project()
    ingest_title(1, "first")
    ingest_title(2, "second")
    shutil.rmtree(project.catalogue)
    rebuild(project)
    ingest_title(3, "third")
    export(project, tmp_path / "rows.parquet")
    assert list(pl.read_parquet(tmp_path / "rows.parquet")["title"]) == ["first", "second", "third"]


def test_missing_registry_is_damage_that_no_backup_takes_in(case, tmp_path):
    shutil.rmtree((project := case.copy(tmp_path)).models)
    with pytest.raises(DamageError, match="models is damaged"):
        backup(project, tmp_path / "vault")
    rebuild(project)
    assert not verify(project) and lookup(project, case.asked[0]).model_version


def test_restore_is_refused_while_the_writer_of_the_moved_state_runs(case, tmp_path):
    with (project := case.copy(tmp_path)).writer_lock():
        project.state.rename(tmp_path / "moved away")
        with pytest.raises(ClickloomError, match="still running"):
            restore(project, case.target)


def test_damaged_index_does_not_let_another_project_replace_the_backup(case, month, tmp_path):
    harm(
        (target := shutil.copytree(case.target, tmp_path / "t")) / INDEX, "zeroed", random.Random()
    )
    ingest(other := new_project(tmp_path / "other"), [write_lines(tmp_path / "few", month[:9])])
    with pytest.raises(ClickloomError, match="no file in common"):
        backup(other, target)


def test_lost_changes_to_ads_are_logged_again_from_the_impressions(whole, tmp_path):
    def changes(project):
        with open_log(project.log) as log:
            return set(log.scan("catalogue").select("ad_id", "field", "value").collect().rows())

    min((project := copy_of(whole, tmp_path, TIGHT)).log.glob("catalogue-*")).unlink()
    rebuild(project, allow_loss=True)
    assert changes(project) == changes(whole) and not verify(project)


def test_blanked_live_matrix_is_never_saved(case, tmp_path):
    project = case.copy(tmp_path)
    with pytest.raises(DamageError, match=r"live\.matrix"), ExitStack() as resources:
        writer = resources.enter_context(
            closing(MatrixWriter(project.matrix, project.settings.embedding))
        )
        writer.model.state.words[:] = 0
        writer.snapshot()
    assert_frame_equal(case.lookups(project), case.right["lookups"])
