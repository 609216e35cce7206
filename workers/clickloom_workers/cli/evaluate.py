"""The `evaluate` command."""

from math import isnan
from typing import TYPE_CHECKING

import click

from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.options import JSON, flag
from clickloom_workers.cli.output import print_json, print_table, progress, say

if TYPE_CHECKING:
    from clickloom_models.metrics import Interval
    from clickloom_workers.evaluation.comparison import Gain
    from clickloom_workers.evaluation.job import Evaluation, Score

_GAINS = ("AucLoss reduction, %", "Log loss reduction")
_MEASURES = ("Model", "Rows", "AUC", "Log loss", "Normalized entropy", "Calibration", *_GAINS)


@click.command()
@flag("--search-negative-weight", "search", help="Choose it by two-fold cross-validation.")
@click.option("--groups/--no-groups", default=True, help="Refit without each group of features.")
@JSON
def evaluate(search: bool, groups: bool, as_json: bool) -> None:
    """Compare the baseline and each embedding method, on a 2:1:1 split of the log by time."""
    project = open_project()
    from clickloom_workers.evaluation.job import evaluate

    with progress("Evaluating") as report:
        result = evaluate(project, search=search, groups=groups, on_progress=report)
    print_json(result) if as_json else _show(result)


def _show(result: Evaluation) -> None:
    where = "at position 1" if result.positions == "top" else "at all positions"
    say(f"The last quarter of the log, {where}. Brackets hold paired 95% intervals.")
    say("Each method learns from the first half. `logged` is the embedding that kept learning.\n")
    print_table(map(_cells, result.scores), _MEASURES)
    if result.slices:
        say("\nBy the earlier impressions of the query-ad pair:\n")
        rows = ((part.history, *_cells(score)) for part in result.slices for score in part.scores)
        print_table(rows, ("History", *_MEASURES))
    if result.groups:
        say("\nWhat each group of features adds to all the others:\n")
        print_table(((g.group, *_gains(g.gain)) for g in result.groups), ("Group", *_GAINS))
    if trials := result.negative_weight_search:
        say(f"\nThe joint methods used embedding.negative_weight = {result.negative_weight}:\n")
        print_table(((t.negative_weight, t.auc) for t in trials), ("Weight", "AUC"))


def _cells(score: Score) -> tuple[object, ...]:
    found = score.quality
    measures = found.auc, found.log_loss, found.normalized_entropy, found.calibration
    return score.model, found.rows, *map(_known, measures), *_gains(score.gain)


def _gains(gain: Gain | None) -> tuple[str | None, str | None]:
    if gain is None:
        return None, None
    return _interval(gain.auc_loss_reduction_percent, 2), _interval(gain.log_loss_reduction, 5)


def _interval(found: Interval, digits: int) -> str | None:
    text = f"{found.estimate:+.{digits}f} [{found.low:+.{digits}f}, {found.high:+.{digits}f}]"
    return None if isnan(found.low) else text


def _known(value: float) -> float | None:
    return None if isnan(value) else value
