import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from clickloom_models.click.forest import grow_forest


def test_walking_the_exported_trees_gives_scikit_learns_scores(monkeypatch):
    boosters, fit = [], HistGradientBoostingClassifier.fit

    def remember(self, *arguments, **keywords):
        boosters.append(fit(self, *arguments, **keywords))

    monkeypatch.setattr(HistGradientBoostingClassifier, "fit", remember)
    random = np.random.default_rng(0)
    codes = random.integers(0, 30, (5 + 4, 900), np.uint8)
    clicked = random.random(900) < (codes[1] > 9) * codes[4] / 30
    columns, sample = np.array([1, 2, 4]), np.arange(500)
    forest, values = grow_forest(codes, columns, clicked, np.ones(900), [sample], trees=4, depth=5)
    forest.encode(codes, 5)
    ours = np.take_along_axis(values, codes[5:], axis=1).sum(axis=0)
    theirs = boosters[0].decision_function(codes[columns].T)
    assert np.ptp(theirs) > 1
    assert np.ptp(ours - theirs) < 1e-5
