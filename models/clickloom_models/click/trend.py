"""Smooth curves across each feature's bins, for the L1 logistic to start from.

Fitting each bin's weight alone ignores that neighbouring bins are alike, and gives thousands of
noisy estimates. A ridge logistic on a few polynomials for each feature needs far fewer clicks.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.special import expit

from clickloom_models.click.bins import CODES
from clickloom_models.click.conjunctions import LEVELS
from clickloom_models.click.encoder import Encoder
from clickloom_models.click.model import log_odds
from clickloom_models.click.sources import CLOCK
from clickloom_models.jit import Array, kernel

# Prior standard deviations, in log odds. Each is divided by the root of the number of features.
_DEGREES = (0.45, 0.22, 0.11)  # line, parabola, cubic
_MISSING, _CATEGORY, _PRODUCT = 0.7, 0.6, 0.15
_COMMON_SHARE = 0.01  # A rarer category is left to the L1 logistic.
_CURVATURE_ROWS = 10_000
_STEPS = 10
_CODE = np.arange(CODES)


@kernel
def sum_by_code(codes: Array, amounts: Array) -> Array:
    """float64 [column, code]: the amounts of the first rows, summed by code."""
    totals = np.zeros((len(codes), CODES), np.float64)
    # Four columns at once, since a run of one code makes each sum wait for the last.
    grouped = len(codes) // 4 * 4
    for first in range(0, grouped, 4):
        for row in range(len(amounts)):
            amount = amounts[row]
            for offset in range(4):
                totals[first + offset, codes[first + offset, row]] += amount
    for column in range(grouped, len(codes)):
        for row in range(len(amounts)):
            totals[column, codes[column, row]] += amounts[row]
    return totals


class Trend:
    """Each fit starts where the last one ended."""

    def __init__(
        self, encoder: Encoder, codes: Array, selected: Array, clicked: Array, weights: Array
    ) -> None:
        shares = sum_by_code(codes, weights) / weights.sum()
        columns, curves = [0], [np.ones(CODES)]  # The intercept.
        for column in selected:
            for curve in _curves(encoder, column, shares[column]):
                columns.append(column)
                curves.append((curve - shares[column] @ curve) / np.sqrt(len(encoder.names)))
        self._columns, self._curves = np.array(columns), np.array(curves, np.float32)
        self._point = np.zeros(len(columns))

        # The features are correlated. Whitening by the Hessian lets L-BFGS converge in a few steps.
        sample = codes[:, :: len(clicked) // _CURVATURE_ROWS + 1]
        values = np.array([c[sample[at]] for at, c in zip(columns, self._curves, strict=True)])
        clicks = weights @ clicked
        scale = clicks * (1 - clicks / weights.sum()) / sample.shape[1]
        identity = np.eye(len(columns))
        curvature = (values @ values.T).astype(np.float64) * scale + identity
        curvature += identity * 1e-5 * curvature.diagonal()  # Covers the rounding of float32.
        self._whiten = solve_triangular(cholesky(curvature), identity)

    def fit(
        self, codes: Array, clicked: Array, weights: Array, bias: float, steps: int = _STEPS
    ) -> Array:
        """float32 [column, code]: what each code adds to `bias`, fitted to the labelled rows."""

        def loss(point: Array) -> tuple[float, Array]:
            amounts = self._whiten @ point
            logits = log_odds(codes, self._table(amounts, len(codes)), bias)[: len(clicked)]
            errors = (weights * (expit(logits) - clicked)).astype(np.float32)
            slopes = (sum_by_code(codes, errors)[self._columns] * self._curves).sum(axis=1)
            total = weights @ (np.logaddexp(0, logits) - clicked * logits)
            return total + amounts @ amounts / 2, (slopes + amounts) @ self._whiten

        limit = {"maxiter": steps}
        self._point = minimize(loss, self._point, jac=True, method="L-BFGS-B", options=limit).x
        return self._table(self._whiten @ self._point, len(codes))

    def _table(self, amounts: Array, columns: int) -> Array:
        table = np.zeros((columns, CODES), np.float32)
        np.add.at(table, self._columns, self._curves * amounts.astype(np.float32)[:, None])
        return table


def _curves(encoder: Encoder, column: int, shares: Array) -> Iterator[Array]:
    """A column's curves over the codes, each as large as its prior allows."""
    if column >= encoder.first_pair:
        left, right = np.divmod(_CODE, LEVELS)
        both = shares * (left > 0) * (right > 0)
        for lines in zip(_polynomials(left, both, 1), _polynomials(right, both, 1), strict=False):
            yield _PRODUCT * lines[0] * lines[1] * (left > 0) * (right > 0)
        return
    name, is_category = encoder.names[column], column >= len(encoder.bins.names)
    if is_category or name in (*CLOCK, "position"):
        yield from (_CATEGORY * (code == _CODE) for code in np.flatnonzero(shares > _COMMON_SHARE))
    elif shares[0]:
        yield _MISSING * (_CODE == 0)
    if not is_category:
        polynomials = _polynomials(_CODE, shares * (_CODE > 0), len(_DEGREES))
        yield from (size * p * (_CODE > 0) for size, p in zip(_DEGREES, polynomials, strict=False))


def _polynomials(levels: Array, shares: Array, most: int) -> list[Array]:
    """Of degree 1 and up, orthonormal over the rows, and flat beyond the levels that were seen."""
    seen = np.unique(levels[shares > 0])
    found = [np.ones(CODES)]
    for _ in range(min(most, len(seen) - 1)):
        curve = found[-1] * levels.clip(seen[0], seen[-1])
        for lower in found:
            curve -= lower * np.average(lower * curve, weights=shares)
        found.append(curve / np.sqrt(np.average(curve**2, weights=shares)))
    # A feature that is nearly constant would otherwise get huge values in its rare bins.
    return [curve.clip(-8, 8) for curve in found[1:]]
