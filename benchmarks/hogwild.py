"""Two Hogwild processes beside one, on the path that `worker --cluster --processes N` takes.

The time covers reading the log, tokenizing, the vocabulary and learning, from an empty matrix. It
leaves out the first rows, during which the processes start, and publishing to Kafka. AUC is that of
the similarity alone, on later impressions at the top position.
"""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import median
from threading import Event
from typing import ClassVar

import numpy as np
import polars as pl
import psutil

from benchmarks.benchmark import Benchmark, Cases
from benchmarks.inputs import ingested
from benchmarks.timing import Row
from clickloom_featurestore.embedding.matrix import MatrixWriter
from clickloom_featurestore.log.reader import open_log
from clickloom_featurestore.log.tables import IMPRESSIONS
from clickloom_featurestore.project import Project
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.metrics import auc
from clickloom_models.text.tokens import AdTexts
from clickloom_workers.cluster import hogwild

_WARM_STEPS, _WARM_ROWS = 8, 4096
_START_S = 0.5


def cpu_s() -> float:
    family = (psutil.Process(), *psutil.Process().children())
    return sum(sum(process.cpu_times()[:2]) for process in family)


def measure(
    project: Project, processes: int, rows: int, held_out: pl.DataFrame
) -> tuple[float, float, float]:
    """Impressions a second, cores in use, and AUC."""
    shutil.rmtree(project.matrix)
    with ExitStack() as resources:
        writer = MatrixWriter(project.matrix, project.settings.embedding)
        matrix = resources.enter_context(closing(writer))
        trainer = hogwild.Hogwild(project, matrix, processes, Event(), resources)
        for _ in range(_WARM_STEPS):
            trainer.train(matrix.cursor + _WARM_ROWS, ())
            time.sleep(_START_S)
        first, started_s, started_cpu_s = matrix.cursor, time.perf_counter(), cpu_s()
        while matrix.cursor < rows:
            trainer.train(rows, ())
        wall_s, used_s = time.perf_counter() - started_s, cpu_s() - started_cpu_s
        values = matrix.similarities(AdTexts.of_frame(held_out))
    scores = values[SIMILARITY_FEATURES.index("sigmoid_sum")]
    scores = np.nan_to_num(scores, nan=np.nanmedian(scores))
    clicked = held_out["click_us"].is_not_null().to_numpy()
    return (rows - first) / wall_s, used_s / wall_s, auc(clicked, scores)


@dataclass
class Hogwild(Benchmark):
    impressions: int = 2_400_000  # the last sixth is held out
    repeats: int = 3

    TRIAL: ClassVar = {"impressions": 60_000, "repeats": 1}

    def prepare(self) -> None:
        ingested(self.impressions)

    def cases(self) -> Cases:
        return {"processes": self._compare}

    def _compare(self) -> Iterator[Row]:
        folder = shutil.copytree(ingested(self.impressions), self.new_folder() / "project")
        project, rows = Project.open(folder), self.impressions * 5 // 6
        with open_log(project.log) as log:
            later = log.scan(IMPRESSIONS).filter(pl.col("seq") >= rows, position=1)
            held_out = log.with_labels(later.collect())
        turns = [
            [measure(project, processes, rows, held_out) for processes in (1, 2)]
            for _ in range(self.repeats)
        ]
        medians = [
            [median(each) for each in zip(*runs, strict=True)] for runs in zip(*turns, strict=True)
        ]
        for processes, (rate, cores, area) in enumerate(medians, 1):
            yield {
                "Processes": processes,
                "Impressions a second": rate,
                "Against one": rate / medians[0][0],
                "Cores in use": cores,
                "AUC of the similarity": f"{area:.4f}",
            }
