"""How well the default model predicts, beside the paper's baseline, its peers and the truth.

    make peers
    .venv/bin/python benchmarks/quality.py ranklens FOLDER
    .venv/bin/python benchmarks/quality.py films FOLDER
    .venv/bin/python benchmarks/quality.py market

FOLDER holds RankLens. Each log is ingested once and replayed once, in a temporary project. Every
model is fitted to the rows that `train` would draw at the split, and scored on later ones.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np
import polars as pl
from films import Films
from quality_oracle import oracles
from timing import PEER_PYTHON, print_rows

from clickloom_featurestore.features.history import open_history
from clickloom_featurestore.labels import read_labels
from clickloom_featurestore.project import Project
from clickloom_featurestore.settings.loading import make_settings
from clickloom_featurestore.settings.train import TrainSettings
from clickloom_models.click.fit import ClickFitter
from clickloom_models.click.fit_encoder import fit_encoder
from clickloom_models.click.options import ModelOptions
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.jit import Array
from clickloom_workers.evaluation.comparison import gain, quality
from clickloom_workers.evaluation.split import Holdout
from clickloom_workers.jobs.ingest import ingest
from clickloom_workers.simulator.market import Market
from clickloom_workers.simulator.traffic import Traffic
from clickloom_workers.training import gate
from clickloom_workers.training.sample import Sample, plan_sample

HERE = Path(__file__).resolve().parent
RANKLENS_SPLIT_US, RANKLENS_CLICK_US = 1636994605_000_000, 5_000_000
MOST_TEST_ROWS = 400_000
ADDED_FAMILIES = ("ad_recent_*", "demographic_bid_term_*", "interests_advertiser_*")
CATEGORIES = ("geo", "device", "age_band", "gender", "marital_status", "interests", "occupation")

DEFAULT = ModelOptions()
PAPER = make_settings({"preset": "paper", "model": {"exclude": ADDED_FAMILIES}}).model
BASELINE, OURS, PEER = "Paper's baseline", "Default model", "LightGBM, baseline's features"
EMBEDDED, PLAIN = "Paper's baseline + our embedding", "Default model, no embedding"


def without_similarities(options: ModelOptions) -> ModelOptions:
    return msgspec.structs.replace(options, exclude=(*options.exclude, *SIMILARITY_FEATURES))


def draw(project: Project, split_us: int, test_every: int = 1) -> tuple[Holdout, pl.Series]:
    """The rows on each side of the split, and the impression ids of the later ones."""
    settings, ids = project.settings, []
    top_only = settings.train.positions == "top"
    labels = msgspec.structs.replace(read_labels(project), closed_us=split_us)
    tested = (pl.col("time_us") >= split_us) & (pl.col("id") % test_every == 0)
    tested &= (pl.col("position") == 1) | (not top_only)
    tests: list[Sample] = []
    with open_history(project) as history:
        plan = plan_sample(history, labels, settings.train.window.us)

        def choose(rows: pl.DataFrame) -> Array:
            return plan.choose(rows) | rows.select(tested).to_series().to_numpy()

        def parts() -> Iterator[Sample]:
            for part in history.logged(choose):
                sample = Sample.of(part)
                tests.append(sample.since(split_us))
                ids.append(part.impressions.filter(tested)["impression_id"])
                yield plan.thin(sample)

        train = Sample.joined(settings, parts())
    return Holdout(train, Sample.joined(settings, tests), top_only), pl.concat(ids)


def as_published(holdout: Holdout, options: ModelOptions) -> Array:
    """The predictions of a model made as `train` makes it: a candidate, and then its refit."""
    train, fitter = holdout.train, ClickFitter(options, top_only=holdout.top_only)
    held = train.since(gate.held_out_from(train))
    candidate = gate.fit_candidate(fitter, train, held)
    refitted = gate.refit(fitter, train, held, TrainSettings().calibration_tolerance)
    return (refitted or candidate).predict(holdout.test.rows)


def with_equation_2(holdout: Holdout) -> Holdout:
    """COEC with no prior, as `counters.prior_clicks = 0` gives it."""

    def changed(sample: Sample) -> Sample:
        rows = replace(sample.rows, values=sample.rows.values.copy())
        named = dict(zip(rows.names, rows.values, strict=True))
        for family in (name.removesuffix("_coec") for name in named if name.endswith("_coec")):
            expected = named[f"{family}_expected_clicks"]
            named[f"{family}_coec"][:] = named[f"{family}_clicks"] / np.where(
                expected > 0, expected, np.nan
            )
        return replace(sample, rows=rows)

    return replace(holdout, train=changed(holdout.train), test=changed(holdout.test))


def peer(name: str, folder: Path, **arrays: Any) -> Array:
    np.savez(folder / "rows.npz", **arrays)
    files = folder / "rows.npz", folder / "predicted.npy"
    subprocess.run([PEER_PYTHON, HERE / "quality_peers.py", name, *files], check=True)
    return np.load(files[1])


def lightgbm(holdout: Holdout, options: ModelOptions, folder: Path) -> Array:
    """On all the numbers that our model has under these options, unbinned, and the context."""
    train, test = holdout.train, holdout.test
    fitted = np.flatnonzero((train.rows.positions == 1) | (not holdout.top_only))
    encoder, past = fit_encoder(train.rows, train.clicked, train.weights, fitted, options)
    measures, train = encoder.measures, train.take(fitted)
    used = np.isin(measures.names, measures.sources.names + encoder.names)
    numbers = np.hstack(
        [measures.numbers(train.rows, past[:, fitted])[used], measures.numbers(test.rows)[used]]
    )
    fields = [train.rows.fields.index(name) for name in CATEGORIES]
    hashes = np.hstack([part.rows.hashes[fields] for part in (train, test)])
    categories = [np.unique(field, return_inverse=True)[1] for field in hashes]
    return peer(
        "lightgbm",
        folder,
        values=np.vstack([*categories, numbers], dtype=np.float32).T,
        categories=np.arange(len(categories)),
        clicked=train.clicked,
        weights=train.weights,
        test=len(train),
    )


def vowpal_wabbit(holdout: Holdout, folder: Path) -> Array:
    parts = holdout.train, holdout.test
    names = ("user_id", "ad_id", "query", "advertiser_id")
    fields = [holdout.test.rows.fields.index(name) for name in names]
    ids = [np.vstack([p.rows.hashes[fields], p.rows.positions.astype(np.uint64)]) for p in parts]
    return peer(
        "vowpal_wabbit",
        folder,
        ids=np.hstack(ids).T,
        clicked=np.concatenate([part.clicked for part in parts]),
        times_us=np.concatenate([part.rows.times_us for part in parts]),
        delay_us=RANKLENS_CLICK_US,
        test=len(holdout.train),
    )


def predict_all(holdout: Holdout, folder: Path) -> dict[str, Array]:
    paper = with_equation_2(holdout)
    return {
        BASELINE: paper.predictions(without_similarities(PAPER)),
        EMBEDDED: paper.predictions(PAPER),
        PEER: lightgbm(paper, without_similarities(PAPER), folder),
        "LightGBM, default model's features": lightgbm(holdout, DEFAULT, folder),
        PLAIN: as_published(holdout, without_similarities(DEFAULT)),
        OURS: as_published(holdout, DEFAULT),
    }


def reduction(test: Sample, predicted: Array, over: Array) -> tuple[float, str]:
    found = gain(test, predicted, over).auc_loss_reduction_percent
    return found.estimate, f"{found.estimate:.2f}% [{found.low:.2f}, {found.high:.2f}]"


def print_scores(holdout: Holdout, predicted: dict[str, Array]) -> None:
    test, rows = holdout.test, []
    print(f"{len(holdout.train):,} rows drawn for training, {len(test):,} for the test\n")
    for name, own in predicted.items():
        found = quality(test, own)
        rows.append(
            {
                "Model": name,
                "AUC": f"{found.auc:.4f}",
                "Log loss": f"{found.log_loss:.4f}",
                "Calibration": f"{found.calibration:.3f}",
                "AucLoss reduction": reduction(test, own, predicted[BASELINE])[1],
            }
        )
    print_rows(rows)


def print_goals(*goals: tuple[str, str, bool]) -> None:
    print()
    print_rows(
        [{"Goal": g, "Found": found, "Met": "yes" if ok else "no"} for g, found, ok in goals]
    )


def ranklens(data: Path, folder: Path) -> None:
    # Every click comes 5 s after its list, and the whole log is shorter than the default window.
    settings = make_settings({"join": {"window": "10s"}, "train": {"positions": "all"}})
    project = Project(folder, settings)
    ingest(project, [data / "events.jsonl.gz"])
    holdout, _ = draw(project, RANKLENS_SPLIT_US)
    predicted = predict_all(holdout, folder)
    predicted["Vowpal Wabbit on ids, online"] = vowpal_wabbit(holdout, folder)
    print_scores(holdout, predicted)
    found = quality(holdout.test, predicted[OURS])
    print_goals(
        ("AUC 0.80 or more", f"{found.auc:.4f}", found.auc >= 0.8),
        ("Log loss under 0.41", f"{found.log_loss:.4f}", found.log_loss < 0.41),
        ("Calibration within 5%", f"{found.calibration:.3f}", abs(found.calibration - 1) <= 0.05),
    )


def ingest_traffic(traffic: Traffic, project: Project) -> pl.DataFrame:
    """Returns the truth of the top impressions, which the project never sees."""
    truths = []
    with TemporaryDirectory(dir=project.folder) as name:
        for number, (shown, clicks) in enumerate(
            (c.impressions, c.clicks) for c in traffic.chunks()
        ):
            truth = shown.filter(position=1).select(
                "impression_id", "timestamp", "true_probability"
            )
            truths.append(truth)
            shown = shown.drop("true_probability", "click_timestamp")
            for kind, table in (("impression", shown), ("click", clicks)):
                path = Path(name, f"{number:05}-{kind}.jsonl")
                table.with_columns(type=pl.lit(kind)).write_ndjson(path)
        ingest(project, sorted(Path(name).iterdir()))
    return pl.concat(truths)


def simulated(traffic: Traffic, folder: Path) -> None:
    project = Project(folder, make_settings({}))
    bounds = oracles(traffic)
    truth = ingest_traffic(traffic, project).hstack(bounds)
    split_us = truth["timestamp"].dt.epoch("us")[len(truth) * 3 // 4]
    holdout, ids = draw(project, split_us, len(truth) // 4 // MOST_TEST_ROWS + 1)
    truth = ids.to_frame().join(truth, on="impression_id", maintain_order="left")
    predicted, test = predict_all(holdout, folder), holdout.test
    predicted |= {name: truth[name].to_numpy() for name in bounds.columns}
    predicted["True probabilities"] = best = truth["true_probability"].to_numpy()
    print_scores(holdout, predicted)

    ours, baseline = predicted[OURS], predicted[BASELINE]
    gap = reduction(test, best, baseline)[0]
    closed = reduction(test, ours, baseline)[0] / gap
    print()
    for name in bounds.columns:
        print(f"{name}: {reduction(test, predicted[name], baseline)[0] / gap:.1%} of the gap")
    goals = [("Half the AUC gap from the baseline to the truth", f"{closed:.1%}", closed >= 0.5)]
    for goal, least, model, over in (
        ("1% less AucLoss than LightGBM on the baseline's features", 1, OURS, PEER),
        ("The embedding takes 4.1% off the baseline's AucLoss", 4.1, EMBEDDED, BASELINE),
        ("The embedding takes 4.1% off the default model's AucLoss", 4.1, OURS, PLAIN),
    ):
        estimate, text = reduction(test, predicted[model], predicted[over])
        goals.append((goal, text, estimate >= least))
    print_goals(*goals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    logs = parser.add_subparsers(dest="log", required=True)
    for name, impressions in (("ranklens", 0), ("films", 500_000), ("market", 10_000_000)):
        log = logs.add_parser(name)
        if name != "market":
            log.add_argument("data", type=Path, metavar="FOLDER")
        if impressions:
            log.add_argument("--impressions", type=int, default=impressions)
            log.add_argument("--seed", type=int, default=100, help="1 to 3 were used for tuning")
    given = parser.parse_args()
    if not PEER_PYTHON.exists():
        sys.exit(f"{PEER_PYTHON} is missing. The top of this file says how to make it.")
    with TemporaryDirectory() as folder:
        if given.log == "ranklens":
            ranklens(given.data, Path(folder))
        elif given.log == "films":
            simulated(Films(given.data, given.impressions, given.seed), Path(folder))
        else:
            simulated(Market(given.impressions, given.seed), Path(folder))


if __name__ == "__main__":
    main()
