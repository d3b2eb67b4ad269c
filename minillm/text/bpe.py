"""Learning a byte-pair encoding: merge the commonest pair of neighbours, again and again."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise

import regex

from minillm.text.tokenizer import END_OF_TEXT, WORDS, Tokenizer

Pair = tuple[bytes, bytes]
LONGEST_WORD = 256  # bytes; the rest of a longer run teaches nothing and would make each merge slow


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """A tokenizer of `size` tokens, or fewer if the texts run out of pairs."""
    found = Counter(chain.from_iterable(regex.findall(WORDS, x) for text in texts for x in text.split(END_OF_TEXT)))
    words, frequencies = [[bytes([b]) for b in word.encode()[:LONGEST_WORD]] for word in found], list(found.values())
    counts: defaultdict[Pair, int] = defaultdict(int)
    holders: defaultdict[Pair, set[int]] = defaultdict(set)  # so that a merge visits only the words it changes
    for word, parts in enumerate(words):
        for pair in pairwise(parts):
            counts[pair] += frequencies[word]
            holders[pair].add(word)
    queue = sorted((-count, pair) for pair, count in counts.items())
    merged: list[bytes] = []
    while queue and len(merged) < size - 257:
        negative_count, best = heapq.heappop(queue)
        if counts[best] != -negative_count:  # it fell since it was queued
            if counts[best]:
                heapq.heappush(queue, (-counts[best], best))
            continue
        merged.append(token := b"".join(best))
        created = set()
        for word in holders.pop(best):
            for pair in pairwise(words[word]):
                counts[pair] -= frequencies[word]
            words[word] = merge(words[word], best)
            for pair in pairwise(words[word]):
                counts[pair] += frequencies[word]
                if token in pair:
                    holders[pair].add(word)
                    created.add(pair)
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
