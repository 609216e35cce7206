"""What the joint methods learn from, and the part of the logit that words do not explain."""

from typing import NamedTuple

from clickloom_models.embedding.optimizer import move_scalar
from clickloom_models.embedding.state import BIAS, OFFSETS, POSITIONS
from clickloom_models.jit import Array, inline_kernel

OFFSET_RATE = 0.3


class Labels(NamedTuple):
    clicked: Array  # bool [row]
    positions: Array  # int32 [row], from 1


@inline_kernel
def _slot(position: int) -> int:
    return OFFSETS + 2 * (min(max(position, 1), POSITIONS) - 1)


@inline_kernel
def offset_at(shared: Array, position: int) -> float:
    return shared[BIAS] + shared[_slot(position)]


@inline_kernel
def move_offset(shared: Array, position: int, error: float) -> None:
    move_scalar(shared, BIAS, error, OFFSET_RATE)
    move_scalar(shared, _slot(position), error, OFFSET_RATE)
