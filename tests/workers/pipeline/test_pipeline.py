"""When a commit waits for the embedding to learn."""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from threading import Event

import pytest

from clickloom_featurestore.embedding.matrix import MatrixReader
from clickloom_workers.events.messages import MessageDecoder
from clickloom_workers.pipeline.embed import Embed
from clickloom_workers.pipeline.pipeline import open_pipeline

HOUR_US = 3_600_000_000


@pytest.mark.parametrize("is_live", [True, False])
def test_only_a_replay_waits_and_all_is_learned_by_the_end(make_project, market_file, is_live):
    project, may_learn = make_project(), Event()
    lines, decoder = market_file.read_bytes().splitlines(), MessageDecoder(project.settings)
    batches = [decoder.decode(lines[first : first + 4000], str, None) for first in (0, 4000, 8000)]

    class Slow(Embed):
        def learn(self, log, labels):
            assert may_learn.wait(180)
            super().learn(log, labels)

    def process():
        for batch in batches:
            watermark_us = batch.events["time_us"].max() + HOUR_US
            pipeline.process(replace(batch, is_live=is_live, watermark_us=watermark_us))

    with open_pipeline(project, embed=Slow) as pipeline, ThreadPoolExecutor(1) as thread:
        processing = thread.submit(process)
        finished = wait([processing], 170 if is_live else 3).done
        may_learn.set()
        processing.result()
    assert bool(finished) == is_live
    newest_us = batches[-1].events["time_us"].max()
    assert MatrixReader(project.matrix).trained_until_us > newest_us - HOUR_US
