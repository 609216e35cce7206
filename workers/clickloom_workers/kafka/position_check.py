"""Detects a stream whose top position is not the assumed 0 or 1, before its events are committed.

A replay could not mend an impression counted one position off: it would be dropped as a duplicate.

The test is a CUSUM. A record at position 0 adds 2 to the score, and an impression at position 1
takes 1 away. So the score grows steadily in a stream that starts at 0, and is soon back at 0 after
a few bad records. Events wait while it is above 0.
"""

import time

import numpy as np

from clickloom_featurestore.settings.settings import Settings
from clickloom_models.errors import ClickloomError
from clickloom_workers.events.decoding import POSITION_ZERO
from clickloom_workers.events.layouts import layout_of
from clickloom_workers.events.messages import DecodedMessages

PATIENCE_S = 30.0  # for more evidence
_ZERO_SCORE = 2
_LOWER_SCORE = 1 / 256  # what other positions take away, since a stream may have no ads at 1
_CERTAIN_SCORE = 100
# The score that stops the worker when no more evidence comes, by the assumed top position.
_LIKELY_SCORE = {1: 5, 0: 20}
_COUNTED_IN_RUN = 2  # an unbroken run of zeros is one burst of bad records, however long it is


class PositionCheck:
    """Setting `input.first_position` turns the check off."""

    def __init__(self, settings: Settings, format: str | None) -> None:
        self._topic = settings.kafka.impressions_topic
        self._top = layout_of(settings, format).first_position
        self._is_sure = settings.input.first_position != "format"
        self._score = self._scored_s = 0.0
        self._zeros_in_run = 0

    def observe(self, decoded: DecodedMessages) -> None:
        if self._is_sure:
            return
        before, positions = self._score, decoded.events["position"].to_numpy()
        if self._top == 0:  # unconfirmed until a position 0, decoded as 1, has been seen
            self._is_sure = bool((positions == 1).any())
            self._score = 0 if self._is_sure else before + int(np.count_nonzero(positions == 2))
        elif before or self._zeros_in_run or len(decoded.rejects):
            zeros = decoded.rejected_at[(decoded.rejects["cause"] == POSITION_ZERO).to_numpy()]
            shown = positions > 0
            places = np.concatenate((zeros, decoded.events["record"].to_numpy()[shown]))
            written = np.concatenate((np.zeros_like(zeros), positions[shown]))
            if before or self._zeros_in_run or len(zeros):
                self._add(written[np.argsort(places, kind="stable")].tolist())
        if self._score != before:
            self._scored_s = time.monotonic()

    def must_wait(self, *, can_read_on: bool) -> bool:
        """Whether events must wait for more evidence. Raises if they would be counted wrongly."""
        if not self._score:
            return False
        is_final = not can_read_on or time.monotonic() > self._scored_s + PATIENCE_S
        if self._score >= (_LIKELY_SCORE[self._top] if is_final else _CERTAIN_SCORE):
            raise ClickloomError(self._refusal())
        return not is_final

    def _add(self, positions: list[int]) -> None:
        for position in positions:
            if self._score >= _CERTAIN_SCORE:
                return
            self._zeros_in_run = 0 if position else self._zeros_in_run + 1
            if position == 0 and self._zeros_in_run <= _COUNTED_IN_RUN:
                self._score += _ZERO_SCORE
            elif position:
                self._score = max(self._score - (1 if position == 1 else _LOWER_SCORE), 0)

    def _refusal(self) -> str:
        found = "keeps having impressions at position 0" if self._top else "has no position 0"
        return (
            f"Topic {self._topic} {found}, and {self._top} is taken for the top. Its latest events "
            "have not been counted. Set input.first_position to the number of its top position, 0 "
            "or 1, and start again. If that is 0, then run `clickloom dead-letters --replay`."
        )
