"""The `[embedding]` table. Importing this is quick: no numerical library."""

from pathlib import PurePath
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

TOKENIZER_VERSION = 1  # raise it when word hashes change so much that a matrix must be relearned

Method = Literal["jmv", "jiwv", "cbow", "skipgram", "pretrained"]


class EmbeddingOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    method: Annotated[Method, Meta(description="jmv, jiwv, cbow, skipgram or pretrained")] = "jmv"
    dimension: Annotated[int, Meta(description="Numbers in a word's vector", ge=4, le=1024)] = 100
    min_count: Annotated[
        int, Meta(description="A word gets a vector once seen this often", ge=1, le=1_000_000)
    ] = 5
    capacity: Annotated[
        int, Meta(description="The most words kept; stale ones give way", ge=16, le=1 << 24)
    ] = 262_144
    threads: Annotated[int, Meta(description="Hogwild training threads", ge=1, le=256)] = 1
    optimizer: Annotated[
        Literal["adagrad", "rda"],
        Meta(description="adagrad has a rate for each word; rda has one for each number"),
    ] = "adagrad"
    learning_rate: Annotated[float, Meta(description="AdaGrad's step size", gt=0, le=10)] = 0.3
    negative_weight: Annotated[
        float, Meta(description="The weight of an impression with no click", gt=0, le=1)
    ] = 1.0
    loss: Annotated[
        Literal["calibrated", "paper"],
        Meta(description="calibrated adds biases for positions and words; paper is as printed"),
    ] = "calibrated"
    l1: Annotated[
        float, Meta(description="RDA's pull of a vector toward its start, per update", ge=0, le=1)
    ] = 0.0
    window: Annotated[
        int, Meta(description="cbow and skipgram: the most words on either side", ge=1, le=64)
    ] = 5
    negatives: Annotated[
        int, Meta(description="cbow and skipgram: words drawn against each word", ge=1, le=64)
    ] = 5
    vectors: Annotated[
        str, Meta(description="A word2vec, GloVe or fastText text file that words start from")
    ] = ""

    def __post_init__(self) -> None:
        if self.method == "pretrained" and not self.vectors:
            raise ValueError('method "pretrained" needs vectors, the path of a word vector file')
        if self.l1 and self.optimizer != "rda":
            raise ValueError('l1 needs optimizer = "rda"')

    def fingerprint(self) -> dict[str, Any]:
        """The settings that stored vectors depend on."""
        return {
            "tokenizer": TOKENIZER_VERSION,
            "method": self.method,
            "dimension": self.dimension,
            "capacity": self.capacity,
            "optimizer": self.optimizer,
            "loss": self.loss,
            "vectors": PurePath(self.vectors).name,
        }


PAPER: dict[str, Any] = {
    "min_count": 100,
    "negative_weight": 0.2,
    "loss": "paper",
    "optimizer": "rda",
}
