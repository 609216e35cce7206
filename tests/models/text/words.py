"""Reading a tokenized column back as words."""

from clickloom_models.text.tokens import FIRST_TOKEN, PLACE


def words_of(column, row):
    text_of, bounds, tokens, letters = column.words
    first, last = bounds[text_of[row] : text_of[row] + 2, FIRST_TOKEN]
    places = (divmod(place, 256) for place in tokens[first:last, PLACE].tolist())
    return [letters[start : start + size].tobytes().decode() for start, size in places]
