"""A toy log in which ads are clicked for queries of their own topic. They share no word."""

import numpy as np
import polars as pl

from clickloom_models.text.tokens import AdTexts


def topic_log(rows, seed=0):
    rng = np.random.default_rng(seed)
    asked, offered = rng.integers(4, size=(2, rows))

    def text(letter, topics):
        choices = rng.integers(5, size=(rows, 2))
        pairs = zip(topics, choices, strict=True)
        return [f"{letter}{topic}x{a} {letter}{topic}x{b}" for topic, (a, b) in pairs]

    return pl.DataFrame(
        {
            "query": text("q", asked),
            "title": text("t", offered),
            "description": text("d", offered),
            "position": rng.integers(1, 4, rows, np.int32),
            "relevant": asked == offered,
            "clicked": rng.random(rows) < np.where(asked == offered, 0.7, 0.02),
        }
    )


def batch(log, start_us=1):
    """The arguments of `train`."""
    times_us = start_us + np.arange(len(log))
    return AdTexts.of_frame(log), log["clicked"].to_numpy(), log["position"].to_numpy(), times_us


def texts(*rows):
    return AdTexts.of_frame(pl.DataFrame(rows, ["query", "title", "description"], orient="row"))
