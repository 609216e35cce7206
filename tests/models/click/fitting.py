"""Apart from market.py, which a test imports to show that predicting loads no scikit-learn."""

from clickloom_models.click.fit import ClickFitter


def fit_click_model(rows, clicked, options, *, top_only, weights=None):
    return ClickFitter(options, top_only=top_only).fit(rows, clicked, weights)
