"""Our embeddings beside fastText and gensim.

    python -m venv .cache/peers && .cache/peers/bin/pip install -r benchmarks/peers.txt
    .venv/bin/python benchmarks/embeddings.py --impressions 2000000

Each trainer makes one pass over a text file of simulated impressions, on one thread, at dimension
100. Reading, tokenizing and counting the vocabulary are timed; imports and compiling are not. The
peers' files are already lowered and rid of stop words. AUC is of the later, top-position rows.
CBOW and skip-gram see clicked impressions only. gensim draws negatives for each pair of words and
skips some frequent words; we draw them for each centre word, as the paper does, and skip none.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

PEER_PYTHON = Path(__file__).resolve().parents[1] / ".cache/peers/bin/python"
DIMENSION, MIN_COUNT, WINDOW, NEGATIVES = 100, 5, 5, 5
BATCH_ROWS = 32_768
REPEATS = 3
PARTS = ("query", "title", "description")
PEER_OF = {"jmv": "fasttext", "cbow": "gensim", "skipgram": "gensim"}


class Run(NamedTuple):
    cpu_s: float
    words: int
    scores: list[float]  # of the held-out rows


def read_rows(path: Path) -> Any:
    import polars as pl

    return pl.read_csv(path, schema_overrides=dict.fromkeys(PARTS, pl.String))


def train(trainer: Any, rows: Any) -> None:
    from clickloom_models.text.tokens import AdTexts

    labels = (rows[name].to_numpy() for name in ("clicked", "position", "time_us"))
    trainer.train(AdTexts.of_frame(rows), *labels)


def held_out_scores(model: Any, folder: Path) -> list[float]:
    from clickloom_models.text.tokens import AdTexts

    values = model.similarities(AdTexts.of_frame(read_rows(folder / "held_out.csv")))
    scores = values[5 if model.options.method == "jmv" else 2]  # sigmoid_sum or cosine_sum
    return np.nan_to_num(scores, nan=np.nanmedian(scores)).tolist()


def clickloom(method: str, folder: Path) -> Run:
    from clickloom_models.embedding.model import Embedding
    from clickloom_models.embedding.options import EmbeddingOptions

    options = EmbeddingOptions(
        method=method, dimension=DIMENSION, min_count=MIN_COUNT, window=WINDOW, negatives=NEGATIVES
    )
    train(Embedding(options), read_rows(folder / "held_out.csv")[:1000])  # loads the kernels
    started = time.process_time()
    model = Embedding(options)
    for rows in read_rows(folder / f"{PEER_OF[method]}.csv").iter_slices(BATCH_ROWS):
        train(model, rows)
    return Run(time.process_time() - started, len(model), held_out_scores(model, folder))


def fasttext(method: str, folder: Path) -> Run:
    from fasttext import train_supervised

    started = time.process_time()
    model = train_supervised(
        str(folder / "fasttext.txt"),
        dim=DIMENSION,
        minCount=MIN_COUNT,
        epoch=1,
        thread=1,
        verbose=0,
    )
    cpu_s = time.process_time() - started
    labels, chances = model.predict((folder / "held_out.txt").read_text().splitlines())
    pairs = zip(labels, chances, strict=True)
    scores = [float(p[0] if label[0] == "__label__true" else 1 - p[0]) for label, p in pairs]
    return Run(cpu_s, len(model.words), scores)


def gensim(method: str, folder: Path) -> Run:
    from gensim.models import Word2Vec

    started = time.process_time()
    vectors = Word2Vec(
        corpus_file=str(folder / "gensim.txt"),
        sg=method == "skipgram",
        vector_size=DIMENSION,
        min_count=MIN_COUNT,
        window=WINDOW,
        negative=NEGATIVES,
        epochs=1,
        workers=1,
    ).wv
    cpu_s = time.process_time() - started
    scores = []
    for line in (folder / "held_out.txt").read_text().splitlines():
        query, title, description = (
            vectors.get_mean_vector(part.split() or [""], pre_normalize=False, post_normalize=True)
            for part in line.split("\t")
        )
        scores.append(float(query @ (title + description)))
    return Run(cpu_s, len(vectors), scores)


TRAINERS = {trainer.__name__: trainer for trainer in (clickloom, fasttext, gensim)}


def write_inputs(folder: Path, impressions: int, seed: int) -> None:
    import polars as pl

    from clickloom_models.text.stop_words import STOP_WORDS
    from clickloom_workers.simulator.market import Market

    log = pl.concat(
        chunk.impressions.select(
            *PARTS,
            "position",
            clicked=pl.col("click_timestamp").is_not_null(),
            time_us=pl.col("timestamp").dt.epoch("us"),
        )
        for chunk in Market(impressions + impressions // 4, seed).chunks()
    )
    line = pl.concat_str(pl.col(*PARTS).fill_null(""), separator="\t").str.to_lowercase()
    line = line.str.replace_all(rf"\b({'|'.join(STOP_WORDS.split())}) |\.\B", "")
    taught = log.head(impressions)
    for name, rows, text in (
        ("fasttext", taught, pl.format("__label__{} {}", "clicked", line)),
        ("gensim", taught.filter("clicked"), line),
        ("held_out", log.slice(impressions).filter(position=1), line),
    ):
        rows.write_csv(folder / f"{name}.csv")
        rows.select(text).write_csv(
            folder / f"{name}.txt", include_header=False, quote_style="never"
        )


def auc(scores: list[float], folder: Path) -> str:
    from sklearn.metrics import roc_auc_score

    return f"{roc_auc_score(read_rows(folder / 'held_out.csv')['clicked'], scores):.4f}"


def compare(method: str, folder: Path) -> list[dict[str, Any]]:
    peer, rows = PEER_OF[method], []
    count = len(read_rows(folder / f"{peer}.csv"))
    for name, python in ((peer, PEER_PYTHON), ("clickloom", sys.executable)):
        command = [python, __file__, "--measure", name, method, folder]
        runs = sorted(Run(*json.loads(subprocess.check_output(command))) for _ in range(REPEATS))
        run = runs[REPEATS // 2]
        speed = count / run.cpu_s
        rows.append(
            {
                "method": method,
                "trainer": name,
                "impressions per CPU-second": speed,
                "times the peer": speed / rows[0]["impressions per CPU-second"] if rows else 1.0,
                "words": run.words,
                "AUC": auc(run.scores, folder),
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--impressions", type=int, default=2_000_000)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        name, method, place = arguments.measure
        print(json.dumps(TRAINERS[name](method, Path(place))))
        return
    if not PEER_PYTHON.exists():
        sys.exit(f"{PEER_PYTHON} is missing. The top of this file says how to make it.")
    from timing import print_rows

    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        write_inputs(folder, arguments.impressions, arguments.seed)
        print_rows([row for method in PEER_OF for row in compare(method, folder)])


if __name__ == "__main__":
    main()
