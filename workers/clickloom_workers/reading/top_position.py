"""Detects a file whose top position is not the assumed 0 or 1."""

import numpy as np
import polars as pl

from clickloom_featurestore.settings.settings import Settings
from clickloom_workers.events.decoding import POSITION_ZERO
from clickloom_workers.events.layouts import Layout

# With this many impressions at one position, its neighbour must have some too.
_TELLING_IMPRESSIONS = 20


class TopPosition:
    """Setting `input.first_position` turns the check off."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        self._assumed = layout.first_position if settings.input.first_position == "format" else None
        self._zeros = self._at_top = self._below_top = 0

    def observe(self, events: pl.DataFrame, rejects: pl.DataFrame) -> None:
        positions = events["position"].to_numpy()
        self._at_top += int(np.count_nonzero(positions == 1))
        self._below_top += int(np.count_nonzero(positions == 2))
        self._zeros += rejects["cause"].to_list().count(POSITION_ZERO)

    def seems_zero(self) -> bool:
        """Whether positions start at 0 where 1 is assumed, so each ad would be read too high."""
        return self._assumed == 1 and self._zeros > 1 and 2 * self._zeros > self._at_top

    def missing_zero_error(self, source: str) -> str | None:
        """An error if positions start at 1 where 0 is assumed, so each ad would be read too low."""
        if self._assumed != 0 or self._at_top or self._below_top < _TELLING_IMPRESSIONS:
            return None
        return (
            f"{source} has {self._below_top:,} impressions at position 1 and none at "
            "0, which is taken for the top. Set input.first_position to 1 or to 0."
        )
