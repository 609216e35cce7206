"""What the runner asks of a benchmark."""

import operator
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, ClassVar, NamedTuple

from benchmarks.timing import Row, cell
from infra.broker import Broker, running_broker

Cases = dict[str, Callable[[], Iterable[Row]]]
Found = dict[str, list[Row]]  # by case; a case that has not run is absent
_COMPARISONS = {"at least": operator.ge, "under": operator.lt}
_STARTED_S = time.monotonic()


def progress(message: str) -> None:
    print(f"[{time.monotonic() - _STARTED_S:5.0f} s] {message}", file=sys.stderr, flush=True)


class Goal(NamedTuple):
    work: str
    against: str
    target: float
    found: float
    comparison: str = "at least"
    unit: str = "x"
    unless: str = ""  # a condition that was missed

    def row(self) -> Row:
        met = _COMPARISONS[self.comparison](self.found, self.target) and not self.unless
        return {
            "Work": self.work,
            "Against": self.against,
            "Goal": f"{self.comparison} {self.target:g}{self.unit}",
            "Found": f"{cell(self.found)}{self.unit}",
            "Met": "Yes" if met else f"No{self.unless and ': '}{self.unless}",
        }


class Benchmark:
    """A subclass is a dataclass, whose fields are its sizes. Each becomes an option."""

    TRIAL: ClassVar[dict[str, Any]]  # toy sizes

    def prepare(self) -> None:
        """Make the cached inputs. It times nothing, so the machine need not be quiet."""

    def cases(self) -> Cases:
        """Each can run alone."""
        raise NotImplementedError

    def tables(self, found: Found) -> dict[str, list[Row]]:
        """By the name of their region in the docs."""
        return {type(self).__name__.lower(): [row for rows in found.values() for row in rows]}

    def goals(self, found: Found) -> Iterable[Goal]:
        return ()

    @cached_property
    def resources(self) -> ExitStack:
        """The runner closes it."""
        return ExitStack()

    @cached_property
    def broker(self) -> Broker:
        progress("starting Kafka")
        return self.resources.enter_context(running_broker())

    def new_folder(self) -> Path:
        return Path(mkdtemp(dir=self._scratch))

    @cached_property
    def _scratch(self) -> str:
        return self.resources.enter_context(TemporaryDirectory(prefix="clickloom-bench-"))
