"""A simulated month of unattended retraining: a shift in what people click, and a day of no clicks.

    python benchmarks/month.py [--impressions N] [--seed S] [--no-cut]

Each day is ingested and `train` runs, as under `--every 1d`. The next day's impressions are then
scored by the model that was live, and by the one frozen when the shift came. Both read the same
live counters. The measure is a model's expected log loss above that of the true probabilities, as
a share of the same for a constant rate by position: 0% is perfect and 100% knows nothing.
"""

import argparse
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.timing import cpu_s
from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.registry import Registry
from clickloom_models.hashing import hash_strings
from clickloom_models.strings import Strings
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.traffic import START, clicks_of
from clickloom_workers.training.job import train

DAYS, SHIFT_DAY, CUT_DAY = 30, 10, 20
_DAY = (pl.col("timestamp") - START).dt.total_days()


def run_month(project: Project, shown: pl.DataFrame, cut: bool) -> list[dict]:
    clicks, days = clicks_of(shown).select("impression_id", "timestamp"), []
    events = shown.drop("true_probability", "click_timestamp")
    for day in range(DAYS):
        records = [events.with_columns(type=pl.lit("impression"))]
        if not (cut and day == CUT_DAY):
            records.append(clicks.with_columns(type=pl.lit("click")))
        today = pl.concat([each.filter(day == _DAY) for each in records], how="diagonal")
        path = project.folder / f"{day}.jsonl"
        today.sort("timestamp", maintain_order=True).write_ndjson(path)
        ingest(project, [path])
        path.unlink()
        live, started_s = Registry(project.models).live_version(), cpu_s()
        result = train(project)
        seconds = cpu_s() - started_s
        days.append({"day": day, "live": live, "night": result.outcome, "CPU s": seconds})
        print(f"day {day}: {result.reason}", flush=True)
    return days


def predictions(project: Project, days: list[dict]) -> pl.DataFrame:
    """For each impression after the first model: from the live model, and from the frozen one."""
    registry, parts = Registry(project.models), []
    models = {version: registry.load(version) for version in registry.versions()}
    live = np.array([day["live"] or 0 for day in days])
    start_us, day_us = START.timestamp() * 1e6, timedelta(days=1) / timedelta(microseconds=1)
    with open_history(project) as history:
        for replayed in history.logged():
            rows = replayed.features.for_model()
            versions = live[np.minimum((rows.times_us - start_us) // day_us, DAYS - 1).astype(int)]
            for version in set(versions.tolist()) - {0}:
                served = np.flatnonzero(versions == version)
                part = rows.take(served)
                columns = {
                    "id": replayed.impressions["id"].gather(served),
                    "scheduled": models[version].predict(part),
                    "frozen": models[min(version, live[SHIFT_DAY])].predict(part),
                }
                parts.append(pl.DataFrame(columns))
    return pl.concat(parts)


def measures() -> list[pl.Expr]:
    truth = pl.col("true_probability")

    def excess(predicted: pl.Expr) -> pl.Expr:
        clicked = truth * (truth / predicted).log()
        return (clicked + (1 - truth) * ((1 - truth) / (1 - predicted)).log()).sum()

    names = ("scheduled", "frozen")
    return [
        *((100 * excess(pl.col(n)) / excess(pl.col("constant"))).alias(f"{n} %") for n in names),
        *((pl.col(n).sum() / truth.sum()).alias(f"{n} calibration") for n in names),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=900_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-cut", action="store_true", help="keep every day's clicks")
    options = parser.parse_args()
    market = Market(options.impressions, options.seed, days=DAYS, shift_at=SHIFT_DAY / DAYS)
    shown = pl.concat(chunk.impressions for chunk in market.chunks())
    with TemporaryDirectory() as folder:
        Path(folder, "clickloom.toml").write_text(f"train.keep = {DAYS}\n")
        project = Project.open(folder)
        days = run_month(project, shown, not options.no_cut)
        for outage in read_labels(project).unlabelled:
            start, stop = (
                timedelta(seconds=round(us / 1e6 - START.timestamp()))
                for us in (outage.start_us, outage.stop_us)
            )
            print(f"unlabelled: from {start} to {stop}")
        scored = shown.select(
            "true_probability",
            id=hash_strings(Strings.of_column(shown["impression_id"])),
            day=_DAY,
            constant=pl.col("true_probability").mean().over("position"),
        ).join(predictions(project, days), on="id")
    periods = pl.DataFrame(
        [
            ("3 days before the shift", SHIFT_DAY - 3, SHIFT_DAY),
            ("3 days after it", SHIFT_DAY, SHIFT_DAY + 3),
            ("3 days before the cut", CUT_DAY - 3, CUT_DAY),
            ("3 days after it", CUT_DAY + 1, CUT_DAY + 4),
            ("the last 3 days", DAYS - 3, DAYS),
        ],
        ["period", "first", "stop"],
        orient="row",
    )
    within = periods.join(scored, how="cross").filter(
        pl.col("day").is_between("first", "stop", closed="left")
    )
    with pl.Config(tbl_rows=-1, tbl_cols=-1, float_precision=2, tbl_width_chars=160):
        print(pl.DataFrame(days).join(scored.group_by("day").agg(measures()), on="day").sort("day"))
        print(within.group_by("first", "period").agg(measures()).sort("first"))


if __name__ == "__main__":
    main()
