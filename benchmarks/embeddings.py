"""Our embeddings beside fastText and gensim.

Each trainer makes one pass over a text file of simulated impressions, on one thread, at dimension
100. Reading, tokenizing and counting the vocabulary are timed; imports and compiling are not. The
text is already lowered and rid of stop words. For JMV, pages are dealt among dialects, to bring the
vocabulary near the paper's. AUC is of the later, top-position rows. CBOW and skip-gram see clicked
impressions only. gensim draws negatives for each pair of words and skips some frequent words; we
draw them for each centre word, as the paper does, and skip none.
"""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import polars as pl

from benchmarks.benchmark import Benchmark, Cases, Found, Goal
from benchmarks.inputs import SEED, cached
from benchmarks.peers.embedders import DIMENSION, MIN_COUNT, NEGATIVES, WINDOW, Run
from benchmarks.timing import Row, run_peer
from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.embedding.similarity import SIMILARITY_FEATURES
from clickloom_models.metrics import auc
from clickloom_models.text.stop_words import STOP_WORDS
from clickloom_models.text.tokens import AdTexts
from clickloom_workers.simulator.market import Market

BATCH_ROWS = 32_768
PARTS = ("query", "title", "description")
# Each method's name in the docs, its peer, and the goal.
METHODS = {
    "jmv": ("JMV", "fastText", 4),
    "cbow": ("CBOW", "gensim", 2),
    "skipgram": ("Skip-gram", "gensim", 2),
}
_AUC_TOLERANCE = 0.01


def read_rows(path: Path) -> pl.DataFrame:
    return pl.read_csv(path, schema_overrides=dict.fromkeys(PARTS, pl.String))


def train(model: Embedding, rows: pl.DataFrame) -> None:
    labels = (rows[name].to_numpy() for name in ("clicked", "position", "time_us"))
    model.train(AdTexts.of_frame(rows), *labels)


def clickloom(method: str, training: Path, held_out: pl.DataFrame) -> Run:
    options = EmbeddingOptions(
        method=method, dimension=DIMENSION, min_count=MIN_COUNT, window=WINDOW, negatives=NEGATIVES
    )
    train(Embedding(options), held_out.head(1000))  # loads the kernels
    started = time.process_time()
    model = Embedding(options)
    for rows in read_rows(training).iter_slices(BATCH_ROWS):
        train(model, rows)
    cpu_s, feature = (
        time.process_time() - started,
        "sigmoid_sum" if method == "jmv" else "cosine_sum",
    )
    scores = model.similarities(AdTexts.of_frame(held_out))[SIMILARITY_FEATURES.index(feature)]
    return Run(cpu_s, len(model), np.nan_to_num(scores, nan=np.nanmedian(scores)).tolist())


def write_inputs(impressions: int, dialects: int, folder: Path) -> None:
    log = pl.concat(
        chunk.impressions.select(
            *PARTS,
            "position",
            clicked=pl.col("click_timestamp").is_not_null(),
            time_us=pl.col("timestamp").dt.epoch("us"),
            dialect=pl.col("request_id").hash() % dialects,
        )
        for chunk in Market(impressions + impressions // 4, SEED).chunks()
    )
    words = pl.col(*PARTS).fill_null("").str.to_lowercase().str.replace_all(r"\W+", " ") + " "
    words = words.str.replace_all(rf"\b({'|'.join(STOP_WORDS.split())}) ", "").str.strip_chars()
    log = pl.concat(
        rows.with_columns(words.str.replace_all(r"\w+", "${0}" + chr(ord("a") + dialect)))
        for (dialect,), rows in log.group_by("dialect")
    ).sort("time_us", "position")
    line, training = pl.concat_str(*PARTS, separator="\t"), log.head(impressions)
    for name, rows, text in (
        ("fasttext", training, pl.format("__label__{} {}", "clicked", line)),
        ("gensim", training.filter("clicked"), line),
        ("held_out", log.slice(impressions).filter(position=1), line),
    ):
        rows.drop("dialect").write_csv(folder / f"{name}.csv")
        rows.select(text).write_csv(
            folder / f"{name}.txt", include_header=False, quote_style="never"
        )


@dataclass
class Embeddings(Benchmark):
    impressions: int = 1_000_000
    dialects: int = 20  # for JMV; each spells every word its own way

    TRIAL: ClassVar = {"impressions": 20_000}

    def prepare(self) -> None:
        for method in METHODS:
            self._folder(method)

    def cases(self) -> Cases:
        return {method: partial(self._compare, method) for method in METHODS}

    def goals(self, found: Found) -> Iterator[Goal]:
        for method, (row,) in found.items():
            title, peer, target = METHODS[method]
            worse = float(row["AUC"]) < float(row["Peer's AUC"]) - _AUC_TOLERANCE
            work = f"{title} from text, per CPU-second"
            yield Goal(work, peer, target, row["Ratio"], unless="its AUC is higher" * worse)

    def _folder(self, method: str) -> Path:
        dialects = self.dialects if method == "jmv" else 1
        make = partial(write_inputs, self.impressions, dialects)
        return cached(f"texts-{self.impressions}-{dialects}", make)

    def _compare(self, method: str) -> Iterator[Row]:
        (title, peer, _), folder = METHODS[method], self._folder(method)
        training, held_out = folder / f"{peer.lower()}.csv", read_rows(folder / "held_out.csv")
        run_peer("embedders.py", method, folder, answer := self.new_folder() / "answer.json")
        theirs, ours = Run(*json.loads(answer.read_text())), clickloom(method, training, held_out)
        count, clicked = len(read_rows(training)), held_out["clicked"].to_numpy()
        yield {
            "Method": title,
            "Peer": peer,
            "Impressions per CPU-second": count / ours.cpu_s,
            "Peer's": count / theirs.cpu_s,
            "Ratio": theirs.cpu_s / ours.cpu_s,
            "Words": ours.words,
            "Peer's words": theirs.words,
            "AUC": f"{auc(clicked, np.array(ours.scores)):.4f}",
            "Peer's AUC": f"{auc(clicked, np.array(theirs.scores)):.4f}",
        }
