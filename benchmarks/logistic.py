"""Our L1 logistic beside Vowpal Wabbit's FTRL and scikit-learn's SGD, on 110 binned features.

Each learner makes one pass over the same synthetic rows, already in its own fastest form (a byte
matrix, a cache file, a sparse matrix). Each tries a grid of settings on validation rows, and the
best is timed and scored on test rows. Only the logistic fit is timed: no binning and no trees.
"""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from benchmarks.benchmark import Benchmark, Cases, Found, Goal, progress
from benchmarks.inputs import cached
from benchmarks.peers.learners import BINS, FEATURES, FTRL_GRID, Array, Contest, Learner
from benchmarks.timing import Row, run_peer
from clickloom_models.click.ftrl import fit_ftrl

_PEERS = {"vowpal_wabbit": ("Vowpal Wabbit FTRL", 10), "scikit_learn": ("scikit-learn SGD", 5)}
_SPEED = "Rows per CPU-second"


def make_rows(count: int, seed: int) -> tuple[Array, Array]:
    """Noisy, correlated views of 12 hidden causes of a click, binned, with a tenth missing."""
    random = np.random.default_rng(seed)
    causes = random.standard_normal((12, count), np.float32)
    logits = -3 + random.normal(0, 0.3, len(causes)) @ causes
    codes = np.empty((count, FEATURES), np.uint8)
    for feature in range(FEATURES):
        view = causes[feature % len(causes)] + random.normal(0, random.uniform(0.3, 3), count)
        bins = 1 + np.digitize(view / view.std(), np.linspace(-2.5, 2.5, BINS - 2))
        codes[:, feature] = bins * (random.random(count) > 0.1)
    return codes, random.random(count) < 1 / (1 + np.exp(-logits))


def clickloom(codes: Array, clicked: Array, held_out: Array, folder: Path) -> Learner:
    labels, ones = clicked.astype(np.float32), np.ones(len(clicked), np.float32)
    base = float(np.log(labels.mean() / (1 - labels.mean())))

    def fit(rate: float, l1: float) -> tuple[float, Array]:
        start = time.process_time()
        weights = fit_ftrl(codes, labels, ones, ones * base, rate=rate, l1=l1, passes=1)
        seconds = time.process_time() - start
        return seconds, base + weights[np.arange(FEATURES), held_out].sum(axis=1)

    return fit, FTRL_GRID


@dataclass
class Logistic(Benchmark):
    rows: int = 1_000_000

    TRIAL: ClassVar = {"rows": 10_000}

    def prepare(self) -> None:
        self._folder()

    def cases(self) -> Cases:
        return {"clickloom": self._ours} | {name: partial(self._peer, name) for name in _PEERS}

    def goals(self, found: Found) -> Iterator[Goal]:
        for name, (title, target) in _PEERS.items():
            if name in found and "clickloom" in found:
                (ours,), (theirs,) = found["clickloom"], found[name]
                worse = float(ours["Log loss"]) > float(theirs["Log loss"])
                work, ratio = "L1 logistic fit", ours[_SPEED] / theirs[_SPEED]
                yield Goal(work, title, target, ratio, unless="its log loss is lower" * worse)

    def _folder(self) -> Path:
        def make(folder: Path) -> None:
            codes, clicked = make_rows(self.rows * 3 // 2, seed=0)
            fitted, held = slice(self.rows), slice(self.rows, None)
            np.savez(
                folder / "rows.npz", codes[fitted], clicked[fitted], codes[held], clicked[held]
            )
            for name in _PEERS:
                progress(f"  tuning {name}")
                run_peer("learners.py", name, folder)

        return cached(f"binned-{self.rows}", make)

    def _ours(self) -> Iterator[Row]:
        contest = Contest(clickloom, self._folder())
        yield self._row("clickloom", **contest.timed(contest.best_settings()))

    def _peer(self, name: str) -> Iterator[Row]:
        answer = self.new_folder() / "answer.json"
        run_peer("learners.py", name, self._folder(), answer)
        yield self._row(_PEERS[name][0], **json.loads(answer.read_text()))

    def _row(self, learner: str, cpu_s: float, log_loss: float, settings: dict[str, Any]) -> Row:
        return {
            "Learner": learner,
            _SPEED: self.rows / cpu_s,
            "Log loss": f"{log_loss:.5f}",
            "Its best settings": ", ".join(f"{key} {value}" for key, value in settings.items()),
        }
