"""The result of a training run. Importing this loads no numerical library."""

from typing import Literal

import msgspec

Outcome = Literal["published", "kept", "unfit"]


class TrainResult(msgspec.Struct, frozen=True, kw_only=True):
    """The measures are the candidate's, on held-out rows of all positions."""

    outcome: Outcome
    published: bool = False
    version: int | None  # the one published, or else the live one
    reason: str
    rows: int = 0  # that the candidate was fitted to
    held_out_rows: int = 0
    auc: float | None = None
    log_loss: float | None = None
    normalized_entropy: float | None = None
    calibration: float | None = None

    @property
    def exit_code(self) -> int:
        return 3 if self.outcome == "unfit" else 0
