"""Learning a byte-pair encoding: merge the commonest pair of neighbours, again and again."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

import regex

from minillm.text.tokenizer import END_OF_TEXT, WORDS, Tokenizer

Pair = tuple[bytes, bytes]
LONGEST_WORD = 256  # bytes; the rest of a longer run teaches nothing and would make each merge slow


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """A tokenizer of `size` tokens, or fewer if the texts run out of pairs."""
    frequencies = Counter(
        word.encode()[:LONGEST_WORD]
        for text in texts
        for part in text.split(END_OF_TEXT)
        for word in regex.findall(WORDS, part)
    )
    words = {word: [bytes([byte]) for byte in word] for word in frequencies}
    counts: Counter[Pair] = Counter()
    holders: defaultdict[Pair, set[bytes]] = defaultdict(set)  # so that a merge visits only the words it changes

    def tally(word: bytes, sign: int) -> None:
        for pair in pairwise(words[word]):
            counts[pair] += sign * frequencies[word]
            holders[pair].add(word)

    for word in words:
        tally(word, +1)
    queue = sorted((-count, pair) for pair, count in counts.items())
    merged: list[bytes] = []
    while queue and len(merged) < size - 257:
        negative_count, best = heapq.heappop(queue)
        if counts[best] != -negative_count:  # it fell since it was queued
            if counts[best]:
                heapq.heappush(queue, (-counts[best], best))
            continue
        merged.append(b"".join(best))
        created = set()
        for word in holders.pop(best):
            tally(word, -1)
            words[word] = merge(words[word], best)
            tally(word, +1)
            created |= {pair for pair in pairwise(words[word]) if merged[-1] in pair}
        for pair in created:
            heapq.heappush(queue, (-counts[pair], pair))
    return Tokenizer.from_merged(merged)


def merge(parts: list[bytes], pair: Pair) -> list[bytes]:
    result: list[bytes] = []
    for part in parts:
        if result and (result[-1], part) == pair:
            result[-1] += part
        else:
            result.append(part)
    return result


def recover_merges(tokenizer: Tokenizer) -> list[Pair]:
    """The pair that formed each token, which Hugging Face's format lists: replay the earlier merges on its bytes."""
    ranks = {piece: token for token, piece in enumerate(tokenizer.pieces)}
    merges = []
    for piece in tokenizer.pieces:
        if len(piece) > 1 and piece != END_OF_TEXT.encode():
            parts = [bytes([byte]) for byte in piece]
            while len(parts) > 2:
                parts = merge(parts, min(pairwise(parts), key=lambda pair: ranks.get(b"".join(pair), len(ranks))))
            merges.append((parts[0], parts[-1]))
    return merges
