"""Choosing the validation split: the tenth of each source with the lowest keys. docs/data.md states the rule."""

from collections.abc import Iterable

import numpy as np

from minillm.data.chunks import BLANK, Units, among, distinct
from minillm.data.seen import NO_KEYS, Seen

HOLD_OUT = 10**6  # characters at most, so that validation stays quick on a large corpus
LONGEST_PASSAGE = 16  # units, or about 3,000 characters


def keys_of(sources: Iterable[Units]) -> np.ndarray:
    return distinct(NO_KEYS, *(units.keys for units in sources))


def choose(sources: list[Units], most: int, seen: Seen) -> np.ndarray:
    """The keys to hold out. A key costs the characters of all its copies, in any source, since they go together."""
    keys = keys_of(sources)
    costs = np.zeros(len(keys), np.float32)
    for units in sources:
        np.add.at(costs, keys.searchsorted(units.keys), units.sizes)
    is_free = (keys != BLANK) & ~among(keys, distinct(*(x.keys[seen.was_trained_on(x)] for x in sources)))
    was_held, is_held = among(keys, seen.held_out), np.zeros(len(keys), bool)

    def take(candidates: np.ndarray, quota: float) -> float:
        taken = 0.0
        for number in candidates[is_free[candidates] & (costs[candidates] <= quota)]:
            if not is_held[number] and taken + costs[number] <= quota:
                is_held[number] = True
                taken += float(costs[number])
            if taken >= 0.99 * quota:
                break
        return taken

    # What a small source leaves of its share of `most` goes to the larger ones.
    by_size = sorted(sources, key=lambda units: (units.sizes.sum(), units.digests.sum()))
    for index, units in enumerate(by_size):
        own, size = keys.searchsorted(units.keys).astype(np.uint32), units.sizes.sum()
        share = (most - costs[is_held].sum(dtype=float)) / (len(sources) - index)
        quota = min(size / 10, share)
        ranked = own[_ranking(units, quota)]
        # An earlier run's validation text comes first. Of text that is new to the model, it is a tenth at most.
        quota -= take(ranked[was_held[ranked]], quota)
        take(ranked, min(quota, units.sizes[is_free[own] & ~was_held[own]].sum() / 10))
        if not is_held[own].any() and len(free := np.sort(own[is_free[own]])):  # no unit is as small as that
            smallest = free[costs[free].argmin()]
            is_held[smallest] = costs[smallest] <= size / 4 and (costs[smallest] <= share or len(sources) == 1)
    if len(sources) > 1 and not is_held.any():
        return choose([_as_one(sources)], most, seen)
    return keys[is_held]


def _ranking(units: Units, quota: float) -> np.ndarray:
    """Neighbours go together as a passage, by the key of the first. A small quota takes short ones, to spread them."""
    length = int(np.clip(quota // 6400, 1, LONGEST_PASSAGE))
    numbers, keys = np.arange(len(units.sizes), dtype=np.int32), units.keys
    place = (numbers - units.firsts.astype(np.int32).repeat(np.diff(units.firsts, append=len(keys)))) % length
    return np.lexsort((keys, place, keys[numbers - place]))


def _as_one(sources: list[Units]) -> Units:
    sizes, digests, is_row, _, keys = map(np.concatenate, zip(*(x[:5] for x in sources), strict=True))
    openings = None if sources[0].openings is None else np.concatenate([x.identities[1] for x in sources])
    return Units(sizes, digests, is_row, np.arange(len(sizes)), keys, openings)
