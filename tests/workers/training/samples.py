"""The plain way to draw a sample, which the trainer's checkpoint must equal."""

from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_workers.training.sample import Sample, replay_rows


def draw_sample(history, plan, on_progress=lambda done, total: None):
    settings = history.project.settings
    with history.replay(CounterLayout.of(settings)) as replay:
        return Sample.joined(settings, replay_rows(history, replay, plan, on_progress))
