import numpy as np
import pytest

from clickloom_models.click.boosting import Rows, boost


def rows(seed, effect):
    random = np.random.default_rng(seed)
    codes = random.integers(0, 30, (6, 20_000), np.uint8)
    chances = 0.2 + effect * ((codes[1] > 9) & (codes[4] > 19))
    clicked = (random.random(20_000) < chances).astype(np.float32)
    start = np.full(20_000, np.log(chances.mean() / (1 - chances.mean())))
    return Rows(codes, clicked, np.ones(20_000, np.float32), start)


def test_first_tree_finds_the_planted_conjunction_and_takes_a_newton_step():
    grown = rows(0, 0.5)
    gradients, curvatures = grown.slopes()
    forest, values = boost(grown, rows(1, 0.5), np.arange(5), 1, 2)
    assert (forest.features[0, [1, 3]].tolist(), forest.thresholds[0, [1, 3]].tolist()) == (
        [4, 1],
        [19, 9],
    )
    inside = (grown.codes[1] > 9) & (grown.codes[4] > 19)
    step = gradients[inside].sum() / (curvatures[inside].sum() + 100)
    assert values[0, 7] == pytest.approx(0.15 * step, rel=1e-4)


def test_walking_the_trees_gives_the_log_odds_that_boosting_reached():
    grown, start = rows(0, 0.5), rows(0, 0.5).logits
    forest, values = boost(grown, rows(1, 0.5), np.arange(5), 4, 5)
    codes = np.concatenate([grown.codes, np.zeros((4, 20_000), np.uint8)])
    forest.encode(codes, 6)
    added = np.take_along_axis(values, codes[6:], axis=1).sum(axis=0)
    np.testing.assert_allclose(start + added, grown.logits, atol=1e-5)


def test_trees_that_do_not_help_on_held_out_rows_are_dropped():
    assert not len(boost(rows(0, 0.5), rows(1, 0), np.arange(5), 20, 3)[0])
