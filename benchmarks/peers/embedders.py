"""fastText and gensim on the texts of embeddings.py: METHOD FOLDER ANSWER."""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

DIMENSION, MIN_COUNT, WINDOW, NEGATIVES = 100, 5, 5, 5


class Run(NamedTuple):
    cpu_s: float
    words: int
    scores: list[float]  # of the held-out rows


def fasttext(folder: Path) -> Run:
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


if __name__ == "__main__":
    method, folder, answer = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    answer.write_text(json.dumps(fasttext(folder) if method == "jmv" else gensim(method, folder)))
