"""Our L1 logistic beside Vowpal Wabbit's FTRL and scikit-learn's SGD, on 110 binned features.

    python -m venv .cache/peers && .cache/peers/bin/pip install -r benchmarks/peers.txt
    .venv/bin/python benchmarks/logistic.py --rows 1000000

Each learner makes one pass over the same synthetic rows, already in its own fastest form (a byte
matrix, a cache file, a sparse matrix). Each tries a grid of settings on validation rows, and the
best is timed and scored on test rows. Only the logistic fit is timed: no binning and no trees.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

FEATURES, BINS = 110, 16
L1_STRENGTHS = (1.0, 8.0)  # Against the summed loss.
PEER_PYTHON = Path(__file__).resolve().parents[1] / ".cache/peers/bin/python"

Array = np.ndarray
# Fits with some settings, and returns CPU-seconds and the held-out rows' log odds.
Fit = Callable[..., tuple[float, Array]]
Learner = tuple[Fit, dict[str, tuple[Any, ...]]]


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
    from clickloom_models.click.ftrl import fit_ftrl

    labels, ones = clicked.astype(np.float32), np.ones(len(clicked), np.float32)
    base = float(np.log(labels.mean() / (1 - labels.mean())))

    def fit(rate: float, l1: float) -> tuple[float, Array]:
        start = time.process_time()
        weights = fit_ftrl(codes, labels, ones, ones * base, rate=rate, l1=l1, passes=1)
        seconds = time.process_time() - start
        return seconds, base + weights[np.arange(FEATURES), held_out].sum(axis=1)

    return fit, {"rate": (0.005, 0.015, 0.05, 0.15), "l1": L1_STRENGTHS}


def vowpal_wabbit(codes: Array, clicked: Array, held_out: Array, folder: Path) -> Learner:
    from vowpalwabbit import Workspace

    def run(*arguments: object) -> None:
        # Naming the passes makes it read its input, which it does while it is constructed.
        workspace = Workspace(arg_list=["--quiet", "--passes=1", *map(str, arguments)])
        workspace.finish()

    for name, rows, labels in (("fit", codes, clicked), ("held", held_out, np.ones(len(held_out)))):
        table = np.column_stack([2 * labels - 1, _indicators(rows)])
        np.savetxt(folder / name, table, "%d |" + " %d" * FEATURES)
        run("-d", folder / name, "--cache_file", folder / f"{name}.cache", "--noop")

    def fit(rate: float, l1: float) -> tuple[float, Array]:
        model, scores = folder / "model", folder / "scores"
        learner = ("--ftrl", "--ftrl_alpha", rate, "--ftrl_beta", 1, "--l1", l1)
        start = time.process_time()
        run("--cache_file", folder / "fit.cache", "--loss_function=logistic", *learner, "-f", model)
        seconds = time.process_time() - start
        run("--cache_file", folder / "held.cache", "-t", "-i", model, "-r", scores)
        return seconds, np.loadtxt(scores)

    return fit, {"rate": (0.005, 0.015, 0.05, 0.15), "l1": L1_STRENGTHS}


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


LEARNERS = {learner.__name__: learner for learner in (clickloom, vowpal_wabbit, scikit_learn)}


def _indicators(codes: Array) -> Array:
    return codes + np.arange(FEATURES, dtype=np.int32) * BINS


def measure(name: str, folder: Path) -> dict[str, Any]:
    with np.load(folder / "rows.npz") as data:
        codes, clicked, held_out, answers = (data[key] for key in data.files)
    fit, grid = LEARNERS[name](codes, clicked, held_out, folder)

    def losses(logits: Array) -> list[float]:
        """On the validation rows, then the test rows."""
        each = np.logaddexp(0, logits) - answers * logits
        return [float(half.mean()) for half in np.array_split(each, 2)]

    trials = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    best = min(trials, key=lambda settings: losses(fit(**settings)[1])[0])
    seconds, logits = sorted((fit(**best) for _ in range(3)), key=lambda run: run[0])[1]
    speed = len(codes) / seconds
    return {"rows_per_cpu_second": speed, "log_loss": losses(logits)[1], "settings": best}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows to fit")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure[0], Path(arguments.measure[1]))))
        return
    if not PEER_PYTHON.exists():
        sys.exit(f"{PEER_PYTHON} is missing. The top of this file says how to make it.")

    count = arguments.rows
    codes, clicked = make_rows(count + count // 2, arguments.seed)
    print(f"{'learner':<15}{'rows/CPU-s':>12}{'log loss':>10}  settings")
    with tempfile.TemporaryDirectory() as folder:
        parts = (codes[:count], clicked[:count], codes[count:], clicked[count:])
        np.savez(Path(folder) / "rows.npz", *parts)
        for name in LEARNERS:
            python = sys.executable if name == "clickloom" else PEER_PYTHON
            command = [python, __file__, "--measure", name, folder]
            result = json.loads(subprocess.check_output(command))
            speed, loss, settings = result.values()
            print(f"{name:<15}{speed:>12,.0f}{loss:>10.5f}  {settings}")


if __name__ == "__main__":
    main()
