"""Which word owns which row. One process writes; any number read beside it, without locks.

A word without a row is counted in a bounded table of candidates, across batches, until it reaches
`min_count`. When the rows run out, that of a word long unseen is reassigned.
"""

import numpy as np

from clickloom_models.embedding.state import BATCHES, USED, VECTOR, State
from clickloom_models.hashing import combine_each, mix
from clickloom_models.jit import Array, inline_kernel, kernel, prefetch, store_ordered
from clickloom_models.text.tokens import FIRST_TOKEN, HASH, MAX_WORD_BYTES, PLACE, Words

CANDIDATES_PER_ROW = 4
_WAYS = 8  # candidates that compete for one place: a cache line of them
_COUNT_MASK = (1 << 24) - 1  # a candidate is its hash, with the count in these bits
_VICTIMS = 16  # rows sampled to find a stale one
_PREFETCH_TOKENS = 8  # looking up this many takes about as long as a read from memory
_MAX_CHAIN = 64  # a reader that races with the writer gives up here


@inline_kernel
def find_row(buckets: Array, links: Array, words: Array, word: int) -> int:
    """The word's row, or -1."""
    row = buckets[word & (len(buckets) - 1)] - 1
    for _ in range(_MAX_CHAIN):
        if row < 0 or words[row] == word:
            return row
        row = links[row] - 1
    return -1


@inline_kernel
def prefetch_tokens(buckets: Array, links: Array, words: Array, tokens: Array, token: int) -> None:
    """Start loading what `find_row` will read for the tokens to come."""
    if token + 2 * _PREFETCH_TOKENS < len(tokens):
        prefetch(buckets, tokens[token + 2 * _PREFETCH_TOKENS, HASH] & (len(buckets) - 1))
        row = buckets[tokens[token + _PREFETCH_TOKENS, HASH] & (len(buckets) - 1)] - 1
        prefetch(words, row)
        prefetch(links, row)


@inline_kernel
def _random(first: int, second: int) -> int:
    return int(np.int64(mix(np.uint64(first) + mix(np.uint64(second))) >> np.uint64(1)))


@inline_kernel
def _count_candidate(candidates: Array, word: int, uses: int, least: int, batch: int) -> bool:
    """Add to a word's count. True when that takes it to `least`; it then leaves the table."""
    first, tag = word & (len(candidates) - _WAYS), word & ~_COUNT_MASK
    rarest = first
    for slot in range(first, first + _WAYS):
        if candidates[slot] & ~_COUNT_MASK == tag:
            count = (candidates[slot] & _COUNT_MASK) + uses
            candidates[slot] = 0 if count >= least else tag | count
            return bool(count >= least)
        if candidates[slot] & _COUNT_MASK < candidates[rarest] & _COUNT_MASK:
            rarest = slot
    # Displacing by chance lets a recurring word outlast a flood of words seen once.
    if uses < least and _random(word, batch) % ((candidates[rarest] & _COUNT_MASK) + uses) < uses:
        candidates[rarest] = tag | uses
    return uses >= least


@kernel
def count_words(state: State, candidates: Array, column: Words, min_count: int) -> Array:
    """Count a column's words. Returns the tokens of those that have reached `min_count`."""
    uses = np.empty(len(column.bounds) - 1, np.int64)
    for text in range(len(uses)):
        uses[text] = 0
    for text in column.text_of:
        uses[text] += 1
    earned, count = np.empty(len(column.tokens), np.int64), 0
    buckets, links, words, counts, last_seen = state[2:7]
    bounds, tokens, batch = column.bounds, column.tokens, state.header[BATCHES]
    for text in range(len(uses)):
        if uses[text] == 0:
            continue
        for token in range(bounds[text, FIRST_TOKEN], bounds[text + 1, FIRST_TOKEN]):
            prefetch_tokens(buckets, links, words, tokens, token)
            word = tokens[token, HASH]
            row = find_row(buckets, links, words, word)
            if row >= 0:
                counts[row] += uses[text]
                last_seen[row] = batch
            elif _count_candidate(candidates, word, uses[text], min_count, batch):
                earned[count] = token
                count += 1
    return earned[:count]


@inline_kernel
def _link(buckets: Array, links: Array, word: int, row: int) -> None:
    bucket = word & (len(buckets) - 1)
    links[row], buckets[bucket] = buckets[bucket], row + 1


@inline_kernel
def _occupy(state: State, row: int, word: int) -> None:
    store_ordered(state.words, row, word)
    _link(state.buckets, state.links, word, row)


@inline_kernel
def _vacate(state: State, row: int) -> None:
    chain, at = state.buckets, state.words[row] & (len(state.buckets) - 1)
    while chain[at] != 0 and chain[at] != row + 1:
        chain, at = state.links, chain[at] - 1
    if chain[at] != 0:
        chain[at] = state.links[row]
    store_ordered(state.words, row, 0)


@kernel
def link_all(buckets: Array, links: Array, words: Array) -> None:
    """Index rows that were loaded without their chains."""
    for row in range(len(words)):
        _link(buckets, links, words[row], row)


@kernel
def vacate_rows(state: State, rows: Array) -> None:
    """Unassign the rows, so that readers skip them while they are rewritten."""
    for row in rows:
        _vacate(state, row)


@kernel
def occupy_rows(state: State, rows: Array, words: Array) -> None:
    for at in range(len(rows)):
        _occupy(state, rows[at], words[at])


@inline_kernel
def _free_stale_row(state: State, word: int) -> int:
    """Take a row from a word that this batch has not used; -1 if none turns up."""
    row, oldest = -1, state.header[BATCHES]
    for attempt in range(_VICTIMS):
        victim = _random(word, state.header[BATCHES] * _VICTIMS + attempt) % len(state.words)
        if state.last_seen[victim] < oldest:
            row, oldest = victim, state.last_seen[victim]
    if row >= 0:
        _vacate(state, row)
    return row


@kernel
def admit_words(state: State, column: Words, tokens: Array, starts: Array, count: int) -> None:
    """Give each token's word a row that starts as `starts[i]`, unless it has one."""
    for new in range(len(tokens)):
        word, place = column.tokens[tokens[new], HASH], column.tokens[tokens[new], PLACE]
        if find_row(state.buckets, state.links, state.words, word) >= 0:
            continue
        row = state.header[USED]
        if row == len(state.words):
            row = _free_stale_row(state, word)
            if row < 0:
                continue
        for at in range(state.vectors.shape[1]):
            inside = VECTOR <= at < VECTOR + starts.shape[1]
            state.vectors[row, at] = starts[new, at - VECTOR] if inside else 0
        for at in range(state.duals.shape[2]):
            state.duals[row, 0, at] = state.vectors[row, VECTOR + at]
            state.duals[row, 1, at] = state.duals[row, 2, at] = 0
        for at in range(MAX_WORD_BYTES):
            state.spellings[row, at] = column.letters[(place >> 8) + at] if at < place & 255 else 0
        state.counts[row], state.last_seen[row] = count, state.header[BATCHES]
        _occupy(state, row, word)
        store_ordered(state.header, USED, max(state.header[USED], row + 1))


def random_starts(words: Array, dimension: int, length: float) -> Array:
    """A vector of the given length for each word hash, the same on every host."""
    places = np.arange(1, -(-dimension // 64) + 1, dtype=np.uint64)
    pairs = np.repeat(words.view(np.uint64), len(places)), np.tile(places, len(words))
    bits = np.unpackbits(combine_each(*pairs).view(np.uint8)).reshape(len(words), -1)
    return (bits[:, :dimension] * np.float32(2) - 1) * np.float32(length / np.sqrt(dimension))
