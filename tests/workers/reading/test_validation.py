"""Files that are sound in themselves, and would spoil the state."""

import pytest

from clickloom_models.errors import ClickloomError
from clickloom_workers.jobs.ingest import ingest
from tests.workers.reading.samples import START_S

HEADER = "timestamp,position,ad_id,user_id,clicked\n"


def rows(count, user="u"):
    """Pages of three ads, a second apart."""
    return [
        f"{START_S + n // 3},{1 + n % 3},a{n % 7},{user}{n // 3 % 50},{int(n % 11 == 0)}\n"
        for n in range(count)
    ]


def saved(folder, name, lines):
    (folder / name).write_text(HEADER + "".join(lines))
    return folder / name


ROWS = rows(12_000)
OVERLAPPING = {
    "a line deleted": ROWS[:100] + ROWS[101:8000],
    "a line deleted near the end": ROWS[:7990] + ROWS[7991:8000],
    "a later window": ROWS[6000:],
    "one page again": ROWS[7998:],
    "newest first": ROWS[::-1],
}


@pytest.mark.parametrize("name", OVERLAPPING)
@pytest.mark.parametrize("together", [False, True])
def test_rows_with_no_id_at_other_lines_are_refused(make_project, tmp_path, name, together):
    project, first = make_project(), saved(tmp_path, "first.csv", ROWS[:8000])
    second = saved(tmp_path, "second.csv", OVERLAPPING[name])
    if not together:
        ingest(project, [first])
    with pytest.raises(ClickloomError, match=r"second\.csv has rows with no id.*input\.repeats"):
        ingest(project, [first, second])
    assert project.manifest().event_counts.impressions == (0 if together else 8000)


@pytest.mark.parametrize(
    ("second", "settings", "added"),
    [
        (rows(300, user="other"), {}, 300),  # another server's, over the same seconds
        (ROWS[301:600], {}, 299),  # cut within a page
        ([*ROWS[:50], ROWS[50].replace(",0", ",1"), *ROWS[51:400]], {}, 99),  # mended and grown
        (ROWS[100:300], {"input.repeats": "count"}, 200),
    ],
)
def test_rows_that_are_no_repeats_count(make_project, tmp_path, second, settings, added):
    project = make_project(settings)
    ingest(project, [saved(tmp_path, "first.csv", ROWS[:301])])
    assert ingest(project, [saved(tmp_path, "second.csv", second)]).added.impressions == added


def test_file_that_has_grown_is_judged_by_its_new_lines(make_project, tmp_path):
    project, monday, tuesday = make_project(), ROWS[:3000], ROWS[3000:6000]
    ingest(project, [saved(tmp_path, "mon.csv", monday), saved(tmp_path, "tue.csv", tuesday)])
    with pytest.raises(ClickloomError, match="has rows with no id"):
        ingest(project, [saved(tmp_path, "week.csv", monday + tuesday)])
    assert ingest(project, [saved(tmp_path, "tue.csv", tuesday + tuesday[-1:])]).added.impressions


def test_export_of_one_server_among_several_is_refused_when_it_comes_again(make_project, tmp_path):
    project = make_project()
    ingest(project, [saved(tmp_path, f"{name}.csv", rows(300, name)) for name in "abc"])
    with pytest.raises(ClickloomError, match="has rows with no id"):
        ingest(project, [saved(tmp_path, "again.csv", rows(300, "a")[1:])])


def test_small_overlap_between_the_ends_of_large_files_is_found(make_project, tmp_path):
    many = rows(400_000)
    files = saved(tmp_path, "a.csv", many[:200_600]), saved(tmp_path, "b.csv", many[200_000:])
    with pytest.raises(ClickloomError, match="has rows with no id"):
        ingest(make_project(), files)
