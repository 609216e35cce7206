import pytest

from clickloom_models.embedding.model import Embedding
from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.embedding.vector_file import read_vectors
from clickloom_models.errors import ClickloomError

GLOVE = "watch 1 0 0.5 -2\ncafé 0 1 0 0\n"


@pytest.mark.parametrize(
    "content",
    [
        GLOVE,
        "2 4\n" + GLOVE,
        "2 4\n" + GLOVE.replace("\n", " \n"),
        "\ufeff2 4\r\n\r\n" + GLOVE.replace("\n", "\r\n"),
        GLOVE.replace(" ", "\t").replace("0.5", "5e-1").rstrip(),
    ],
)
def test_each_tools_form_reads_the_same(tmp_path, content):
    (tmp_path / "v").write_bytes(content.encode())
    (batch,) = read_vectors(tmp_path / "v", 4)
    assert batch.words == ["watch", "café"]
    assert batch.vectors.tolist() == [[1, 0, 0.5, -2], [0, 1, 0, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "ends early"),
        (b"3 4\n" + GLOVE.encode(), "ends early, after 2"),
        (b"2 300\n", "300 numbers a word"),
        (b"x 1 2 3 4\ny 1 2 3\n", "line 2"),
        (b"x 1 2 3 4\n1 2 3 4\n", "line 2"),
        (b"x 1 2 3 4\ny 1 2 3 4 5\n", "line 2 has over 4"),
        (b"x 1 2 3 nan\n", "line 1 has a value"),
        (b"x 1 2 3 1e99\n", "line 1 has a value"),
        (b"1 4\nx \x00\x00\x80\x3f", "text form"),
        (b"x" * 100_000, "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_fault(tmp_path, content, message):
    (tmp_path / "v").write_bytes(content)
    with pytest.raises(ClickloomError, match=message):
        list(read_vectors(tmp_path / "v", 4))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ClickloomError, match=r"absent\.vec"):
        list(read_vectors(tmp_path / "absent.vec", 4))


def test_the_first_spelling_of_each_real_word_is_kept_up_to_capacity(tmp_path):
    words = ["the", ". . .", "Watch", "watch", "new_york", "東京", *(f"w{n}" for n in range(30))]
    lines = (f"{word} {n / 4} 0 0 0\n" for n, word in enumerate(words))
    (tmp_path / "v").write_text("".join(lines), "utf-8")
    options = {"method": "pretrained", "dimension": 4, "capacity": 16}
    model = Embedding(EmbeddingOptions(**options, vectors=str(tmp_path / "v")))
    model.export(tmp_path / "out")
    (batch,) = read_vectors(tmp_path / "out", 4)
    assert batch.words == ["watch", "東京", *(f"w{n}" for n in range(14))]
    assert batch.vectors[:2, 0].tolist() == [0.5, 1.25]
