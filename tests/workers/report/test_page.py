import os
import re
import subprocess
from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace
from sklearn.metrics import roc_auc_score

from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.log.reader import open_log
from clickloom_models.errors import ClickloomError
from clickloom_workers.cli.output import printable
from clickloom_workers.report import traffic
from clickloom_workers.report.page import write_report
from clickloom_workers.report.quality import reliability, roc
from clickloom_workers.training.health import read_health, record
from tests.conftest import clickloom
from tests.workers.monitoring.projects import QUERY, TITLE, events, program
from tests.workers.training.conftest import IS_CLICK, copied, days, feed

QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)
        assert not re.search(r"(?<![A-Za-z])(nan|inf|None)(?![A-Za-z ])", text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data.strip())

    def says(self, words):
        return any(words in text for text in self.texts)


def report(project, folder):
    write_report(project, folder / "report.html")
    return Page((folder / "report.html").read_text())


def test_chromium_shows_every_chart_and_html_in_a_query_or_title_as_text(healthy, tmp_path):
    command = [program("chromium"), *QUIET.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    clickloom(healthy.folder, "report", "-o", path := tmp_path / "report.html")
    shown = subprocess.run(
        [*command, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=120
    )
    page = Page(shown.stdout)
    assert printable(QUERY) in page.texts and printable(TITLE) in page.texts
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes and "url(" not in shown.stdout
    titles = "Traffic, Click delays, Position bias, Calibration, ROC, Feature groups, Model history"
    assert set(titles.split(", ")) <= set(page.texts) and page.tags.count("svg") == 7
    assert f"{read_health(healthy).quality[-1].auc:.3f}" in page.texts


def test_cut_click_stream_is_marked_and_live_scores_are_drawn(cut, tmp_path):
    project = copied(cut, tmp_path / "copy")
    score = read_health(project).quality[-1]
    record(project, replace(score, stop_us=score.stop_us + 10**9, auc=0.6))
    page = report(project, tmp_path)
    assert {"Needs attention: clicks", "Clicks are missing here", "Live AUC"} <= set(page.texts)


def test_project_with_no_data_or_no_model_says_what_to_do(make_project, tmp_path):
    project = make_project()
    page = report(project, tmp_path)
    assert page.says("No impressions yet") and "svg" not in page.tags
    feed(project, events().filter(~IS_CLICK).head(1))
    page = report(project, tmp_path)
    assert page.says("No model yet") and "Position bias" in page.texts


def test_output_in_a_missing_folder_is_refused(make_project, tmp_path):
    with pytest.raises(ClickloomError, match="folder that exists"):
        write_report(make_project(), tmp_path / "absent" / "report.html")


def test_traffic_and_tables_count_what_was_ingested(healthy, monkeypatch):
    shown = events().filter(days(0, 10), ~IS_CLICK)
    labels, event_counts = read_labels(healthy), healthy.manifest().event_counts
    with open_log(healthy.log) as log:
        timeline, latest = traffic.read_timeline(log), traffic.read_latest(log, labels)
        monkeypatch.setattr(traffic, "_LATEST_ROWS", 1000)
        assert traffic.read_latest(log, labels).impressions == 1000
    assert timeline.impressions.sum() == latest.impressions == len(shown)
    assert timeline.clicks.sum() == len(latest.delays_s) == event_counts.clicks
    assert latest.queries.row(0)[:2] == (QUERY, len(shown.filter(query=QUERY)))
    by_position = shown.group_by("position").agg(pl.len())
    assert dict(by_position.rows()) == dict(latest.positions.drop("clicks").rows())


def test_curves_agree_with_scikit_learn_and_the_true_rates():
    random = np.random.default_rng(0)
    predicted = random.beta(1, 8, 40_000).round(2) + 0.001
    clicked, weights = random.random(40_000) < predicted / 2, random.choice([1.0, 5.0], 40_000)
    curve, bins = roc(clicked, predicted, weights), reliability(clicked, predicted, weights)
    area = np.trapezoid(curve.true_positives, curve.false_positives)
    assert area == pytest.approx(roc_auc_score(clicked, predicted, sample_weight=weights), abs=1e-3)
    assert len(bins.predicted) == 10
    assert (abs(bins.observed - bins.predicted / 2) < 2 * bins.margins).all()
    assert (abs(bins.observed - bins.predicted) > bins.margins).all()
