"""The numbers that a model starts from: features found by name, the clock and smoothed COECs."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

import numpy as np

from clickloom_models.click.options import ModelOptions
from clickloom_models.coec import STATISTICS
from clickloom_models.feature_rows import FeatureRows
from clickloom_models.jit import Array, inline_kernel, kernel

CLOCK = ("hour", "weekday")  # In UTC; Monday is 0.
_HOUR_US = 3_600_000_000


@lru_cache(maxsize=256)
def locate(wanted: tuple[str, ...], among: tuple[str, ...]) -> Array:
    """Where each wanted name is, or -1."""
    return np.array([among.index(name) if name in among else -1 for name in wanted], np.int64)


@inline_kernel
def last_at_most(keys: Array, at: int, size: int, key: np.uint64) -> int:
    """Binary search of `size` sorted keys from `at`. Returns `at` if all are above `key`."""
    while size > 1:
        half = size >> 1
        at += half * (keys[at + half] <= key)
        size -= half
    return at


def is_excluded(name: str, options: ModelOptions) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in options.exclude)


@kernel
def _gather(values: Array, found: Array, gates: Array, least: float, numbers: Array) -> None:
    for column in range(len(found)):
        out = numbers[column]
        if found[column] < 0:
            for row in range(len(out)):
                out[row] = np.nan
            continue
        given = values[found[column]]
        for row in range(len(out)):
            out[row] = given[row] if abs(given[row]) < np.inf else np.float32(np.nan)
    for gate in range(len(gates)):
        out, impressions = numbers[gates[gate, 0]], numbers[gates[gate, 1]]
        for row in range(len(out)):
            if not impressions[row] >= least:
                out[row] = np.nan


@kernel
def _extend(
    numbers: Array,
    first: int,
    positions: Array,
    times_us: Array,
    chains: Array,
    prior: float,
    ratios: Array,
) -> None:
    for row in range(len(positions)):
        hours = times_us[row] // _HOUR_US
        numbers[first, row] = positions[row]
        numbers[first + 1, row] = hours % 24
        numbers[first + 2, row] = (hours // 24 + 3) % 7
    for link in range(len(chains)):
        clicks, expected = numbers[chains[link, 0]], numbers[chains[link, 1]]
        parents, out = numbers[chains[link, 2]], numbers[first + 3 + link]
        for row in range(len(out)):
            parent = parents[row]
            own = (clicks[row] + prior * (1 if np.isnan(parent) else parent)) / (
                expected[row] + prior
            )
            out[row] = parent if np.isnan(own) else own
    for at in range(len(ratios)):
        expected, impressions = numbers[ratios[at, 0]], numbers[ratios[at, 1]]
        out = numbers[first + 3 + len(chains) + at]
        for row in range(len(out)):
            out[row] = expected[row] / impressions[row]


@dataclass(frozen=True, slots=True)
class Sources:
    """Its columns are the given features, position, hour, weekday, smoothed COECs, exposures.

    Top positions go to good ads, so their CTR is high and COEC understates an ad shown there. The
    ad's exposure, its expected clicks per impression, lets the model correct for that.
    """

    given: tuple[str, ...]
    smoothed: tuple[str, ...]
    gates: Array  # int64 [gate, (a user feature, its family's impressions)]
    least_impressions: float
    chains: Array  # int64 [smoothed, (clicks, expected clicks, the parent's COEC)]
    parent_clicks: float
    exposures: tuple[str, ...]
    ratios: Array  # int64 [exposure, (expected clicks, impressions)]

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.given, "position", *CLOCK, *self.smoothed, *self.exposures)

    def numbers(self, rows: FeatureRows, spare: int) -> Array:
        """float32 [column, row], ending with `spare` columns for the caller to fill."""
        first = len(self.given)
        width = first + 3 + len(self.chains) + len(self.ratios) + spare
        numbers = np.empty((width, len(rows)), np.float32)
        found = locate(self.given, rows.names)
        _gather(rows.values, found, self.gates, self.least_impressions, numbers)
        prior = self.parent_clicks
        _extend(numbers, first, rows.positions, rows.times_us, self.chains, prior, self.ratios)
        return numbers


def fit_sources(sample: FeatureRows, options: ModelOptions) -> Sources:
    present = [np.isfinite(values).any() for values in sample.values]
    given = tuple(
        name
        for name, seen in zip(sample.names, present, strict=True)
        if seen and not is_excluded(name, options)
    )
    chains = _chains(given, options.parents) if options.parent_clicks else {}
    ratios = {
        f"{family}_exposure": found
        for family in options.exposures
        if min(found := locate((f"{family}_expected_clicks", f"{family}_impressions"), given)) >= 0
    }
    return Sources(
        given,
        tuple(chains),
        np.array(_gates(given) if options.user_min_impressions else [], np.int64).reshape(-1, 2),
        float(options.user_min_impressions),
        np.array(list(chains.values()), np.int64).reshape(-1, 3),
        float(options.parent_clicks),
        tuple(ratios),
        np.array(list(ratios.values()), np.int64).reshape(-1, 2),
    )


def _gates(given: tuple[str, ...]) -> list[tuple[int, int]]:
    return [
        (given.index(name), at)
        for at, gate in enumerate(given)
        if gate.startswith("user_") and gate.endswith("_impressions")
        for statistic in STATISTICS
        if (name := gate.removesuffix("impressions") + statistic) in given
    ]


def _chains(given: tuple[str, ...], parents: dict[str, str]) -> dict[str, tuple[int, int, int]]:
    """Each smoothed COEC's inputs, parents first. A family with no counters is passed over."""
    chains: dict[str, tuple[int, int, int]] = {}

    def best_coec(family: str | None) -> int:
        if family is None:
            return -1
        parent = best_coec(parents.get(family))
        wanted = (f"{family}_coec", f"{family}_clicks", f"{family}_expected_clicks")
        coec, clicks, expected = locate(wanted, given)
        if min(coec, clicks, expected) < 0:
            return parent
        if parent < 0:
            return coec
        name = f"{family}_smoothed_coec"
        chains[name] = (clicks, expected, parent)
        return len(given) + 3 + list(chains).index(name)

    for family in parents:
        best_coec(family)
    return chains
