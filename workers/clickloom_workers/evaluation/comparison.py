"""One model's predictions beside another's, on the same rows."""

from dataclasses import astuple, dataclass

from clickloom_models import metrics
from clickloom_models.jit import Array
from clickloom_models.metrics import Interval, Quality
from clickloom_workers.training.sample import Sample


@dataclass(frozen=True, slots=True)
class Gain:
    """With paired 95% intervals. Above zero is better. AucLoss is 1 - AUC."""

    auc_loss_reduction_percent: Interval
    log_loss_reduction: Interval


def quality(test: Sample, predicted: Array, rows: Array | slice = slice(None)) -> Quality:
    return metrics.quality(test.clicked[rows], predicted[rows], test.weights[rows])


def gain(test: Sample, predicted: Array, over: Array, rows: Array | slice = slice(None)) -> Gain:
    clicked, weights = test.clicked[rows], test.weights[rows]
    predicted, over = predicted[rows], over[rows]
    auc_loss = (1 - metrics.auc(clicked, over, weights)) or float("nan")
    difference = metrics.auc_difference(clicked, predicted, over, weights)
    return Gain(
        Interval(*(100 * value / auc_loss for value in astuple(difference))),
        metrics.log_loss_difference(clicked, over, predicted, weights),
    )
