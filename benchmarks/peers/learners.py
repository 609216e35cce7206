"""Vowpal Wabbit and scikit-learn on the rows of logistic.py: NAME FOLDER [ANSWER].

With no ANSWER it chooses settings and leaves them in FOLDER. With one, it times those settings.
"""

import json
import sys
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

FEATURES, BINS = 110, 16
L1_STRENGTHS = (1.0, 8.0, 32.0)  # Against the summed loss.
FTRL_GRID = {"rate": (0.005, 0.015, 0.05, 0.15), "l1": L1_STRENGTHS}

Array = np.ndarray
# Fits with some settings, and returns CPU-seconds and the held-out rows' log odds.
Fit = Callable[..., tuple[float, Array]]
Learner = tuple[Fit, dict[str, tuple[Any, ...]]]


def vowpal_wabbit(codes: Array, clicked: Array, held_out: Array, folder: Path) -> Learner:
    from vowpalwabbit import Workspace

    def run(*arguments: object) -> None:
        # Naming the passes makes it read its input, which it does while it is constructed.
        workspace = Workspace(arg_list=["--quiet", "--passes=1", *map(str, arguments)])
        workspace.finish()

    for name, rows, labels in (("fit", codes, clicked), ("held", held_out, np.ones(len(held_out)))):
        if not (cache := folder / f"{name}.cache").exists():
            table = np.column_stack([2 * labels - 1, _indicators(rows)])
            np.savetxt(folder / name, table, "%d |" + " %d" * FEATURES)
            run("-d", folder / name, "--cache_file", cache, "--noop")
            (folder / name).unlink()

    def fit(rate: float, l1: float) -> tuple[float, Array]:
        model, scores = folder / "model", folder / "scores"
        learner = ("--ftrl", "--ftrl_alpha", rate, "--ftrl_beta", 1, "--l1", l1)
        start = time.process_time()
        run("--cache_file", folder / "fit.cache", "--loss_function=logistic", *learner, "-f", model)
        seconds = time.process_time() - start
        run("--cache_file", folder / "held.cache", "-t", "-i", model, "-r", scores)
        return seconds, np.loadtxt(scores)

    return fit, FTRL_GRID


def scikit_learn(codes: Array, clicked: Array, held_out: Array, folder: Path) -> Learner:
    from scipy.sparse import csr_matrix
    from sklearn.linear_model import SGDClassifier

    def sparse(rows: Array) -> Any:
        parts = np.ones(rows.size, np.float32), _indicators(rows).ravel()
        starts = np.arange(0, rows.size + 1, FEATURES, np.int32)
        return csr_matrix((*parts, starts), (len(rows), FEATURES * BINS))

    matrix, held_matrix = sparse(codes), sparse(held_out)

    def fit(rate: float, l1: float, average: bool) -> tuple[float, Array]:
        learner = SGDClassifier(
            "log_loss",
            penalty="l1",
            alpha=l1 / len(codes),
            learning_rate="constant",
            eta0=rate,
            average=average and len(codes) // 2,
            max_iter=1,
            tol=None,
            shuffle=False,
        )
        start = time.process_time()
        learner.fit(matrix, clicked)
        return time.process_time() - start, learner.decision_function(held_matrix)

    return fit, {"rate": (0.0003, 0.001, 0.003, 0.01), "l1": L1_STRENGTHS, "average": (False, True)}


def _indicators(codes: Array) -> Array:
    return codes + np.arange(FEATURES, dtype=np.int32) * BINS


class Contest:
    """One learner on the rows. The first half of the held-out rows tunes, and the second tests."""

    def __init__(self, learner: Callable[..., Learner], folder: Path) -> None:
        with np.load(folder / "rows.npz") as data:
            codes, clicked, held_out, self._answers = (data[key] for key in data.files)
        self._fit, self._grid = learner(codes, clicked, held_out, folder)

    def best_settings(self) -> dict[str, Any]:
        grid = self._grid
        trials = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
        return min(trials, key=lambda settings: self._losses(self._fit(**settings)[1])[0])

    def timed(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The median of three."""
        cpu_s, logits = sorted((self._fit(**settings) for _ in range(3)), key=lambda run: run[0])[1]
        return {"cpu_s": cpu_s, "log_loss": self._losses(logits)[1], "settings": settings}

    def _losses(self, logits: Array) -> list[float]:
        each = np.logaddexp(0, logits) - self._answers * logits
        return [float(half.mean()) for half in np.array_split(each, 2)]


if __name__ == "__main__":
    name, folder, *answer = sys.argv[1:]
    learner = {"vowpal_wabbit": vowpal_wabbit, "scikit_learn": scikit_learn}[name]
    contest, chosen = Contest(learner, Path(folder)), Path(folder, f"{name}.json")
    if answer:
        Path(*answer).write_text(json.dumps(contest.timed(json.loads(chosen.read_text()))))
    else:
        chosen.write_text(json.dumps(contest.best_settings()))
