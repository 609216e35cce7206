"""Decayed counts by position, and clicks over expected clicks (Lee and Hu, equation 2).

Time is counted in half-lives. An event at time t adds 2**t, so sums commute, and reading at time
`now` divides by 2**now. To stay in range, an entry holds its sums divided by 2**era, where `era` is
the whole part of its newest t. An entry is a record of `impressions`, `clicks`, `era` and `slot`.
"""

import numpy as np

from clickloom_models.jit import Array, inline_kernel

STATISTICS = ("coec", "expected_clicks", "impressions", "clicks")
FLOOR = 2.0**-10  # impressions; below this a key reads as never seen


@inline_kernel
def count(entries: Array, at: int, era: int, weight: float, is_click: bool) -> None:
    """Add an event at time t, given as `era = floor(t)` and `weight = 2**(t - era)`."""
    entry = entries[at]
    if era > entry.era:
        if entry.impressions or entry.clicks:
            scale = np.exp2(float(entry.era - era))
            entry.impressions *= scale
            entry.clicks *= scale
        entry.era = era
    elif era < entry.era:
        weight *= np.exp2(float(era - entry.era))
    if is_click:
        entry.clicks += weight
    else:
        entry.impressions += weight


@inline_kernel
def position_rates(entries: Array, start: int, stop: int, rates: Array, row: int) -> None:
    """CTR_p, from the entries of the key that every impression shares."""
    for slot in range(rates.shape[1]):
        rates[row, slot] = 0.0
    for at in range(start, stop):
        if entries[at].impressions > 0:
            rates[row, entries[at].slot] = entries[at].clicks / entries[at].impressions


@inline_kernel
def describe(
    entries: Array,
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
        entry = entries[at]
        if at == start or entry.era != entries[at - 1].era:
            scale = np.exp2(entry.era - now)
        impressions += entry.impressions * scale
        clicks += entry.clicks * scale
        expected += entry.impressions * scale * rates[row, entry.slot]
        if last - first > len(STATISTICS) and entry.impressions * scale >= FLOOR:
            out[first + len(STATISTICS) + entry.slot, row] = entry.clicks / entry.impressions
    if impressions >= FLOOR:
        if expected + prior_clicks > 0:
            out[first, row] = (clicks + prior_clicks) / (expected + prior_clicks)
        out[first + 1, row] = expected
        out[first + 2, row] = impressions
        out[first + 3, row] = clicks
