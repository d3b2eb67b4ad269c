"""How far a figure would move on other text of the same kind.

Neighbouring tokens are not independent, so the units are whole documents, or large blocks of a long one.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

BLOCKS, SMALLEST_BLOCK = 32, 200  # about this many in all the text, each of at least this many bytes


def blocks_in(document_bytes: int, total_bytes: int) -> int:
    """It depends on bytes alone, so models with different tokenizers are measured on the same blocks."""
    return max(1, round(document_bytes / max(SMALLEST_BLOCK, total_bytes / BLOCKS)))


def stderr_of_ratio(sums: np.ndarray, sizes: np.ndarray) -> float | None:
    """Of Σ sums / Σ sizes, over independent units. None if there is only one."""
    if (units := np.count_nonzero(sizes)) < 2:
        return None
    residuals = sums - sums.sum() / sizes.sum() * sizes
    return math.sqrt(units / (units - 1) * np.square(residuals).sum()) / float(sizes.sum())


def margin(stderr: float, degrees: float) -> float:
    """Half of a 95% interval, by Student's t: about twice the error, and more when there are few units."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(degrees, 0.975)) * stderr


@dataclass(frozen=True)
class Difference:
    """From the best, in the figure that ranks, with a 95% interval."""

    value: float
    low: float
    high: float
    noise: str  # what the interval covers: "text", "seeds" or "both"

    @property
    def within_noise(self) -> bool:
        return self.low <= 0 <= self.high


class Estimate(NamedTuple):
    value: float
    units: np.ndarray | None  # each independent unit's part of the value, then its size; None if they were not kept
    seed: int | None = None


def difference(group: list[Estimate], best: list[Estimate]) -> Difference | None:
    """Between the means of two groups of runs. None if no noise can be measured.

    Both met the same text, so what makes a passage hard cancels, unit by unit. If one group has all the other's seeds,
    runs are paired by seed too, so what makes a seed lucky cancels.
    """
    seeds = [{figure.seed: figure for figure in figures} for figures in (group, best)]
    shared = [seed for seed in seeds[0] if seed is not None and seed in seeds[1]]
    if paired := len(shared) == min(len(group), len(best)) > 1:
        group, best = ([runs[seed] for seed in shared] for runs in seeds)
    values = [np.array([figure.value for figure in figures]) for figures in (group, best)]
    variances: dict[str, tuple[float, float]] = {}  # of the difference, with degrees of freedom
    if all(figure.units is not None for figure in group + best):
        ours, theirs = (np.mean([np.asarray(figure.units) for figure in figures], axis=0) for figures in (group, best))
        if (stderr := stderr_of_ratio(ours[0] - theirs[0], ours[1])) is not None:
            variances["text"] = stderr**2, int(np.count_nonzero(ours[1])) - 1
    if paired:
        variances["seeds"] = (values[0] - values[1]).var(ddof=1) / len(shared), len(shared) - 1
    elif min(map(len, values)) > 1:
        variances["seeds"] = sum(x.var(ddof=1) / len(x) for x in values), sum(len(x) - 1 for x in values)
    if not variances:
        return None
    value, variance = float(values[0].mean() - values[1].mean()), sum(part for part, _ in variances.values())
    degrees = variance**2 / sum(part**2 / free for part, free in variances.values()) if variance else 1  # Satterthwaite
    half = margin(math.sqrt(variance), degrees)
    return Difference(value, value - half, value + half, "both" if len(variances) > 1 else next(iter(variances)))
