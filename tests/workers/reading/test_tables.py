import csv
import io
import random

import pytest

from clickloom_models.errors import ClickloomError
from clickloom_workers.events.batch import Kind
from clickloom_workers.reading import tables
from tests.workers.reading.samples import START_S, START_US, decode, read, read_bytes

NAMES = ["timestamp", "impression_id", "position", "ad_id", "query", "clicked"]
ROWS = [
    [str(START_S), "i1", "1", "007", 'café, 5" wide', "1"],
    [str(START_S + 1), "i2", "2", "12345678901234567890", "null", "0"],
    [str(START_S + 2), "i3", "3", "a", "", "0"],
]
HEADER = ",".join(NAMES) + "\n"


def table(rows=ROWS, names=NAMES, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([names, *rows])
    return text.getvalue()


def as_events(rows):
    return decode([dict(zip(NAMES, row, strict=True)) for row in rows]).unordered()


def plain(number, query="q", position=1, timestamp=START_S):
    return f"{timestamp},i{number},{position},a,{query},0\n"


VARIATIONS = {
    "clean": table(),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "bars": table(delimiter="|"),
    "byte-order mark": "\ufeff" + table(quoting=csv.QUOTE_ALL),
    "UTF-16": table(delimiter="\t").encode("utf-16"),
    "CRLF": table(lineterminator="\r\n"),
    "CR": table(lineterminator="\r"),
    "blank rows": table().replace("\n", "\n\n,,,,,\n  \n"),
    "no last newline": table().rstrip(),
    "title": "Clicks, by position; March\n\n" + table(),
    "header case and spacing": table(names=[f" {n.replace('_', ' ').title()}" for n in NAMES]),
    "delimiter after each row": HEADER + table().replace("\n", ",\n").partition("\n")[2],
    "delimiter after the header": table().replace("\n", ",\n", 1),
    "space after delimiters": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "repeated header": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "spreadsheet numbers": table().replace(",2,", ",2.0,").replace(",3,", ",3E+00,"),
    "TRUE and no": table().replace(",1\n", ",TRUE\n").replace(",0\n", ",no\n"),
    "yes and empty": table().replace(",1\n", ",yes\n").replace(",0\n", ",\n"),
    "1.0 and NULL": table().replace(",1\n", ",1.0\n").replace(",0\n", ",NULL\n"),
}


@pytest.mark.parametrize("name", VARIATIONS)
def test_variation_reads_like_the_same_records_in_json(tmp_path, name):
    assert read_bytes(tmp_path, VARIATIONS[name]).unordered() == as_events(ROWS)


@pytest.mark.parametrize("seed", range(2))
def test_quoted_cells_survive_any_chunk_boundary(tmp_path, small_buffers, seed):
    rng = random.Random(seed)
    texts = (
        "".join(rng.choices(["a", "é", ",", '"', "\n", "\r\n", " b"], k=40)) for _ in range(150)
    )
    rows = [[START_S, f"i{at}", 1, "a", text, 0] for at, text in enumerate(texts)]
    assert read_bytes(tmp_path, table(rows)).unordered() == as_events(rows)


def test_quote_left_open_swallows_no_row(tmp_path):
    queries = ['"metal watch', "plain", '5" and "6', '"last']
    outcome = read_bytes(tmp_path, HEADER + "".join(map(plain, range(4), queries, strict=False)))
    assert outcome.column("query") == queries


@pytest.mark.parametrize("query", ["one line", '"two\nlines"'])
def test_bad_rows_have_their_line_and_a_record_that_can_be_replayed(tmp_path, query):
    good = "".join(map(plain, range(10, 20)))
    text = "Title\n" + HEADER + plain(1, query) + plain(2, "a,b") + plain(3, position=0) + good
    cut, zero = read_bytes(tmp_path, text).rejects
    first = 4 + query.count("\n")
    assert (cut["cause"], cut["place"]) == (
        "wrong number of cells",
        f"{tmp_path}/events line {first}",
    )
    assert zero["place"].endswith(f"line {first + 1}")
    assert decode([zero["record"]], first_position=0).column("impression_id") == ["i3"]


def test_missing_users_are_anonymous_and_namibia_is_a_country(tmp_path):
    rows = [[START_S, 1, "a", 0, user, "NA"] for user in ("NULL", "\\N", "nan", "u")]
    outcome = read_bytes(
        tmp_path, table(rows, ["timestamp", "position", "ad_id", "clicked", "user_id", "geo"])
    )
    assert (outcome.column("user_id"), outcome.column("geo")) == ([None] * 3 + ["u"], ["NA"] * 4)


def test_legacy_encoding_is_refused_until_it_is_named(tmp_path):
    with pytest.raises(ClickloomError, match=r"line 2.*input\.encoding"):
        read_bytes(tmp_path, table().encode("cp1252"))
    assert read(tmp_path, "events", encoding="cp1252").unordered() == as_events(ROWS)


def test_one_damaged_row_in_utf8_is_a_reject(tmp_path):
    outcome = read_bytes(tmp_path, table().encode().replace(b"null", b"n\xffll"))
    assert (len(outcome.impressions), outcome.causes) == (2, ["invalid UTF-8"])


def dated(*dates):
    return HEADER + "".join(plain(at, timestamp=date) for at, date in enumerate(dates))


def test_one_date_at_the_end_settles_the_order_of_the_rest(tmp_path, small_buffers):
    outcome = read_bytes(tmp_path, dated(*["01/03/2026 10:00"] * 300, "13/03/2026 10:00"))
    assert outcome.column("time_us")[:300] == [START_US] * 300


@pytest.mark.parametrize("others", [["03/03/2026"] * 3, ["13/03/2026", "03/13/2026"]])
def test_dates_that_nothing_settles_are_refused(tmp_path, others):
    with pytest.raises(ClickloomError, match=r'"03/04/2026".*input\.date_order'):
        read_bytes(tmp_path, dated("03/04/2026", "03/04/2026", *others))


def test_positions_that_count_from_zero_are_refused_until_the_setting_says(tmp_path):
    with pytest.raises(ClickloomError, match=r"input\.first_position = 0"):
        read_bytes(tmp_path, HEADER + "".join(plain(at, position=at % 5) for at in range(10)))
    assert read(tmp_path, "events", first_position=0).column("position") == [1, 2, 3, 4, 5] * 2


@pytest.mark.parametrize(
    ("name", "patterns", "kind"),
    [
        ("Clicks_March.csv", {}, Kind.CLICK),
        ("taps.csv", {}, Kind.IMPRESSION),
        ("taps.csv", {"click_files": ["tap*"]}, Kind.CLICK),
    ],
)
def test_table_with_positions_holds_clicks_if_its_name_says_so(tmp_path, name, patterns, kind):
    text = table([row[:4] for row in ROWS], NAMES[:4])
    assert read_bytes(tmp_path, text, name, **patterns).column("kind") == [kind] * 3


def test_labelled_table_holds_impressions_whatever_its_name(tmp_path):
    text = VARIATIONS["yes and empty"]
    assert read_bytes(tmp_path, text, "clicks.csv").unordered() == as_events(ROWS)


def test_tsv_that_never_quotes_keeps_the_rows_between_two_quotes(tmp_path):
    queries = ['"metal watch', "plain", 'tv 55"', "last"]
    text = HEADER + "".join(map(plain, range(4), queries, strict=False))
    assert read_bytes(tmp_path, text.replace(",", "\t")).column("query") == queries


def test_tsv_that_quotes_keeps_its_line_breaks_and_tabs(tmp_path):
    rows = [[START_S, f"i{at}", 1, "a", text, 0] for at, text in enumerate(["a\nb", "a\tb\nc"])]
    assert read_bytes(tmp_path, table(rows, delimiter="\t")).unordered() == as_events(rows)


def test_missing_user_after_a_space_is_anonymous(tmp_path):
    text = f"timestamp, position, ad_id, clicked, user_id\n{START_S}, 1, a, 0, NULL\n"
    assert read_bytes(tmp_path, text).column("user_id") == [None]


def test_files_joined_with_their_columns_in_another_order_are_refused(tmp_path):
    swapped = ["timestamp", "ad_id", "position", "impression_id", "query", "clicked"]
    with pytest.raises(ClickloomError, match=r"line 5: the header comes again"):
        read_bytes(tmp_path, table() + table(names=swapped))


@pytest.mark.parametrize("rounded", ["1.23457E+18", "1,23457E+18", "1e+16", "-1.23457E+18"])
def test_id_that_a_spreadsheet_rounded_is_rejected(tmp_path, rounded):
    outcome = read_bytes(tmp_path, table().replace("12345678901234567890", f'"{rounded}"'))
    assert outcome.causes == ["id has lost digits"]


def test_dates_with_dots_and_the_month_first_are_refused_until_the_setting_says(tmp_path):
    with pytest.raises(ClickloomError, match=r"input\.date_order"):
        read_bytes(tmp_path, dated(*["03.01.2026 10:00"] * 3, "03.14.2026", "03.15.2026"))
    assert read(tmp_path, "events", date_order="mdy").column("time_us")[0] == START_US


def test_date_written_as_digits_is_not_read_as_unix_time(tmp_path):
    with pytest.raises(ClickloomError, match="before 1990"):
        read_bytes(tmp_path, dated("202603011000"))


@pytest.mark.parametrize("delimiter", ",\t")
def test_regular_rows_read_as_they_would_one_by_one(tmp_path, monkeypatch, delimiter):
    rng = random.Random(0)

    def cell():
        text = "".join(rng.choices(f'aaaé#\0"\r\n{delimiter}', k=rng.randrange(4)))
        return text if rng.random() < 0.3 else '"{}"'.format(text.replace('"', '""'))

    rows = [NAMES, *([str(START_S), f"i{at}", "1", "a", cell(), "0"] for at in range(400))]
    text = "".join(delimiter.join(row) + rng.choice(["\n", "\r\n"]) for row in rows)
    outcome = read_bytes(tmp_path, text)
    monkeypatch.setattr(tables.Table, "_read_sound", lambda *_: None)
    one_by_one = read_bytes(tmp_path, text)
    assert (outcome.events, outcome.rejects) == (one_by_one.events, one_by_one.rejects)
    assert len(outcome.events) > 300 and outcome.rejects
