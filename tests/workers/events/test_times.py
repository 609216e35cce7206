from datetime import datetime

import polars as pl
import pytest

from clickloom_featurestore.settings.input import InputSettings
from clickloom_workers.events.times import AMBIGUOUS, UNREADABLE, TimeReader

MOMENT_US = int(datetime.fromisoformat("2026-03-14T15:04:05Z").timestamp()) * 10**6
UNIX = ["1773500645", "1773500645000", "1773500645000000", "1773500645000000000", "1773500645.0"]
UNIX += ["1773500645000.0", "1.773500645E+12", "1773500645,0"]
ZONED = ["2026-03-14T15:04:05Z", "2026-03-14 20:34:05+05:30", "2026-03-14T08:04:05.000-0700"]
ZONED += ["2026-03-14 15:04:05 UTC", "2026-03-14 16:04:05+01", "20260314T150405Z"]
ZONED += ["Sat, 14 Mar 2026 15:04:05 GMT", "14/Mar/2026:16:04:05 +0100"]
ZONED += ["2026-03-14T16:04:05+01:00[Europe/Paris]"]
ZONED += ["2026-03-14 16:04:05.000 Europe/Paris", "2026-03-14 16:04:05 +0100 CET"]
ZONED += ["Sat Mar 14 2026 16:04:05 GMT+0100 (Central European Standard Time)"]
ZONED += ["Sat Mar 14 15:04:05 UTC 2026"]
LOCAL = ["2026-03-14T16:04:05", "2026-03-14 16:04:05.000000000", "2026/03/14 16:04:05"]
LOCAL += ["14.03.2026 16:04:05", "3/14/26 4:04:05 PM", "March 14, 2026 at 4:04:05 pm"]
LOCAL += ["20260314160405", "Mar 14, 2026 @ 16:04:05.000", "14-MAR-26 04:04:05 PM"]


def read(texts, zone="Europe/Paris", order="unknown"):
    return (
        TimeReader(InputSettings(time_zone=zone, date_order=order))
        .read(pl.Series(texts, dtype=pl.String))
        .tolist()
    )


def test_every_form_of_one_moment_reads_alike_alone_and_together():
    texts = UNIX + ZONED + LOCAL
    assert {text: read([text]) for text in texts} == {text: [MOMENT_US] for text in texts}
    assert read([*texts, None]) == [MOMENT_US] * len(texts) + [UNREADABLE]


def test_fractions_keep_their_microseconds():
    texts = ["1773500645.123457", "1773500645123.457", "1773500645123457999"]
    assert read([*texts, "2026-03-14T15:04:05.123457Z"]) == [MOMENT_US + 123457] * 4


@pytest.mark.parametrize(
    "text",
    ["1.7735E+12", "2026-02-30", "15:04:05", "2026-03-14 15:04:05 CST", "true", "14/14/2026"],
)
def test_what_is_no_exact_moment_is_unreadable(text):
    assert read([text]) == [UNREADABLE]


def test_day_and_month_that_could_swap_need_the_setting():
    assert read(["03/04/2026"]) == [AMBIGUOUS]
    assert read(["03/04/2026"], order="dmy") == read(["2026-04-03"])
    assert read(["03/04/2026"], order="mdy") == read(["2026-03-04"])


def test_two_digit_year_that_could_come_first_needs_the_setting():
    assert read(["26/03/14", "14-03-26 16:04:05"]) == [AMBIGUOUS] * 2
    assert (
        read(["26/03/14"], order="ymd") == read(["14-03-26"], order="dmy") == read(["2026-03-14"])
    )


def test_hours_that_a_clock_change_repeats_or_skips_take_the_earlier_offset():
    local = ["2026-10-25 02:30:00", "25.10.2026 02:30", "2026-03-29 02:30:00"]
    zoned = ["2026-10-25T02:30:00+02:00"] * 2 + ["2026-03-29T02:30:00+01:00"]
    assert read(local) == read(zoned)


def test_java_double_that_drops_its_last_zeros_is_exact():
    assert read(["1.77348241E9", "1.7734E12"]) == [1773482410 * 10**6, 1773400000 * 10**6]


def test_format_of_the_settings_comes_before_the_usual_forms():
    reader = TimeReader(
        InputSettings(time_zone="Europe/Paris", time_format=("%Y-%d-%m %H:%M:%S", "%y%m%d%H%M%S"))
    )
    texts = ["2026-04-03 16:04:05", "260314160405", "1773500645", "2026-03-14T15:04:05Z"]
    assert reader.read(pl.Series(texts)).tolist() == [
        *read(["2026-03-04 16:04:05"]),
        *[MOMENT_US] * 3,
    ]


def test_midnight_and_september_as_some_write_them():
    texts = ["2026/03/14 24:00:00", "3/15/26 00:00 AM", "3/15/26 12:00 am", "Sept 14 2025"]
    assert read(texts) == read(["2026-03-15"] * 3 + ["2025-09-14"])
