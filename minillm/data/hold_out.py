"""Choosing the validation split: the 10% of each source with the lowest keys. See docs/data.md for the rule."""

from collections.abc import Iterable

import numpy as np

from minillm.data.chunks import BLANK, Units, among, distinct
from minillm.data.seen import NO_KEYS, Seen

HOLD_OUT = 10**6  # the default limit in characters, which keeps validation fast on a large corpus
LONGEST_PASSAGE = 16  # in chunks; about 3,000 characters


def keys_of(sources: Iterable[Units]) -> np.ndarray:
    return distinct(NO_KEYS, *(units.keys for units in sources))


def choose(sources: list[Units], most: int, seen: Seen) -> np.ndarray:
    """Return the keys of the chunks to hold out, which total about `most` characters or fewer.

    All chunks with the same key are held out together, so a key's cost is their total size across all sources.
    """
    keys = keys_of(sources)
    costs = np.zeros(len(keys), np.float32)
    for units in sources:
        np.add.at(costs, keys.searchsorted(units.keys), units.sizes)
    is_eligible = (keys != BLANK) & ~among(keys, distinct(*(x.keys[seen.was_trained_on(x)] for x in sources)))
    was_held, is_held = among(keys, seen.held_out), np.zeros(len(keys), bool)

    def take(candidates: np.ndarray, quota: float) -> float:
        taken = 0.0
        for number in candidates[is_eligible[candidates] & (costs[candidates] <= quota)]:
            if not is_held[number] and taken + costs[number] <= quota:
                is_held[number] = True
                taken += float(costs[number])
            if taken >= 0.99 * quota:
                break
        return taken

    # Go from the smallest source to the largest, so that larger sources can use any part of `most` that is left over.
    by_size = sorted(sources, key=lambda units: (units.sizes.sum(), units.digests.sum()))
    for index, units in enumerate(by_size):
        own, size = keys.searchsorted(units.keys).astype(np.uint32), units.sizes.sum()
        share = (most - costs[is_held].sum(dtype=float)) / (len(sources) - index)
        quota = min(size / 10, share)
        ranked = own[_ranking(units, quota)]
        # Reuse an earlier run's validation text first. Then hold out at most 10% of the text that is new to the model.
        quota -= take(ranked[was_held[ranked]], quota)
        take(ranked, min(quota, units.sizes[is_eligible[own] & ~was_held[own]].sum() / 10))
        if not is_held[own].any() and len(eligible := np.sort(own[is_eligible[own]])):  # no chunk fits in the quota
            smallest = eligible[costs[eligible].argmin()]
            is_held[smallest] = costs[smallest] <= size / 4 and (costs[smallest] <= share or len(sources) == 1)
    if len(sources) > 1 and not is_held.any():
        return choose([_concatenate(sources)], most, seen)
    return keys[is_held]


def _ranking(units: Units, quota: float) -> np.ndarray:
    """Return the chunk indices in the order in which they should be held out.

    Adjacent chunks are grouped into passages, which are sorted by the key of their first chunk. A small quota uses
    shorter passages, so that the validation text is spread over the source.
    """
    length = int(np.clip(quota // 6400, 1, LONGEST_PASSAGE))
    numbers, keys = np.arange(len(units.sizes), dtype=np.int32), units.keys
    place = (numbers - units.firsts.astype(np.int32).repeat(np.diff(units.firsts, append=len(keys)))) % length
    return np.lexsort((keys, place, keys[numbers - place]))


def _concatenate(sources: list[Units]) -> Units:
    sizes, digests, is_row, _, keys = map(np.concatenate, zip(*(x[:5] for x in sources), strict=True))
    openings = None if sources[0].openings is None else np.concatenate([x.identities[1] for x in sources])
    return Units(sizes, digests, is_row, np.arange(len(sizes)), keys, openings)
