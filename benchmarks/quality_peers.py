"""The peers of quality.py, run by the peers' own Python: NAME ROWS.npz PREDICTIONS.npy.

The rows are in time order. Those from `test` on are predicted, and the fifth before them tunes.
"""

import sys
from itertools import product
from typing import Any

import numpy as np

Array = np.ndarray


def lightgbm(rows: Any) -> Array:
    """The number of trees is chosen by early stopping, and they are then grown on all rows."""
    import lightgbm

    values, clicked, weights, test = (rows[key] for key in ("values", "clicked", "weights", "test"))
    settings = {
        "objective": "binary",
        "learning_rate": 0.05,
        "num_leaves": 31,
        "min_data_in_leaf": 200,
        "feature_fraction": 0.4,
        "lambda_l2": 20,
        "num_threads": 1,
        "force_col_wise": True,
        "verbose": -1,
    }
    whole = lightgbm.Dataset(
        values[:test],
        clicked[:test],
        weight=weights[:test],
        categorical_feature=rows["categories"].tolist(),
        params=settings,
    )
    early, late = (whole.subset(part) for part in np.split(np.arange(test), [test * 4 // 5]))
    stop = lightgbm.early_stopping(30, verbose=False)
    trees = lightgbm.train(settings, early, 2000, [late], callbacks=[stop]).best_iteration
    return lightgbm.train(settings, whole, trees).predict(values[test:], num_threads=1)


def vowpal_wabbit(rows: Any) -> Array:
    """On ids, learning through the test rows too, from each label as soon as it is known."""
    from vowpalwabbit import Workspace

    clicked, times_us, test = rows["clicked"], rows["times_us"], int(rows["test"])
    lines = [f"|u u{u} |a a{a} |q q{q} |v v{v} |p p{p}" for u, a, q, v, p in rows["ids"].tolist()]
    labelled = [f"{2 * int(label) - 1} {line}" for label, line in zip(clicked, lines, strict=True)]
    known = np.searchsorted(times_us, times_us - rows["delay_us"]).tolist()

    def run(settings: str, first: int, stop: int) -> Array:
        model = Workspace(f"--quiet -b 22 --loss_function logistic --link logistic {settings}")
        learned, predicted = 0, []
        for row in range(first, stop):
            for line in labelled[learned : known[row]]:
                model.learn(line)
            learned = known[row]
            predicted.append(model.predict(lines[row]))
        model.finish()
        return np.array(predicted)

    def loss(settings: str) -> float:
        predicted = run(settings, test * 4 // 5, test).clip(1e-6, 1 - 1e-6)
        return -np.log(np.where(clicked[test * 4 // 5 : test], predicted, 1 - predicted)).mean()

    grid = product(("-l 0.25", "-l 0.5", "-l 1"), ("", "-q qa -q uv", "--lrq ua4"))
    best = min(map(" ".join, grid), key=loss)
    print(f"Vowpal Wabbit chose {best}", file=sys.stderr)
    return run(best, test, len(lines))


if __name__ == "__main__":
    name, source, target = sys.argv[1:]
    np.save(target, {"lightgbm": lightgbm, "vowpal_wabbit": vowpal_wabbit}[name](np.load(source)))
