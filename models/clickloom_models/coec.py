"""Decayed counts by position, and clicks over expected clicks (Lee and Hu, equation 2).

Time is counted in half-lives. An event at time t adds 2**t, so sums commute, and reading at time
`now` divides by 2**now. To stay in range, a cell holds its sums divided by 2**era, where `era` is
the whole part of its newest t. A cell is a record of `impressions`, `clicks`, `era` and `slot`.
"""

import numpy as np

from clickloom_models.jit import Array, step

STATISTICS = ("coec", "expected_clicks", "impressions", "clicks")
FLOOR = 2.0**-10  # impressions; below this a key reads as never seen


@step
def count(cells: Array, at: int, era: int, weight: float, is_click: bool) -> None:
    """Add an event at time t, given as `era = floor(t)` and `weight = 2**(t - era)`."""
    cell = cells[at]
    if era > cell.era:
        if cell.impressions or cell.clicks:
            scale = np.exp2(float(cell.era - era))
            cell.impressions *= scale
            cell.clicks *= scale
        cell.era = era
    elif era < cell.era:
        weight *= np.exp2(float(era - cell.era))
    if is_click:
        cell.clicks += weight
    else:
        cell.impressions += weight


@step
def position_rates(cells: Array, start: int, stop: int, rates: Array, row: int) -> None:
    """CTR_p, from the cells of the key that every impression shares."""
    for slot in range(rates.shape[1]):
        rates[row, slot] = 0.0
    for at in range(start, stop):
        if cells[at].impressions > 0:
            rates[row, cells[at].slot] = cells[at].clicks / cells[at].impressions


@step
def describe(
    cells: Array,
    start: int,
    stop: int,
    now: float,
    rates: Array,
    prior_clicks: float,
    out: Array,
    first: int,
    last: int,
    row: int,
) -> None:
    """Fill `out[first:last, row]`: one key's STATISTICS, then each slot's CTR if there is room."""
    for feature in range(first, last):
        out[feature, row] = np.nan
    impressions = clicks = expected = scale = 0.0
    for at in range(start, stop):
        cell = cells[at]
        if at == start or cell.era != cells[at - 1].era:
            scale = np.exp2(cell.era - now)
        impressions += cell.impressions * scale
        clicks += cell.clicks * scale
        expected += cell.impressions * scale * rates[row, cell.slot]
        if last - first > len(STATISTICS) and cell.impressions * scale >= FLOOR:
            out[first + len(STATISTICS) + cell.slot, row] = cell.clicks / cell.impressions
    if impressions >= FLOOR:
        if expected + prior_clicks > 0:
            out[first, row] = (clicks + prior_clicks) / (expected + prior_clicks)
        out[first + 1, row] = expected
        out[first + 2, row] = impressions
        out[first + 3, row] = clicks
