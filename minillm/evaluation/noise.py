"""Standard errors and confidence intervals: how much a metric would vary on other text, or with other seeds.

Neighboring tokens are not independent. So the statistical units are whole documents, or large blocks of a long
document.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

BLOCKS, SMALLEST_BLOCK = 32, 200  # the target number of blocks in all the text, and their minimum size in bytes


def blocks_in(document_bytes: int, total_bytes: int) -> int:
    """Return the number of blocks to split a document into.

    The number depends only on bytes, so models with different tokenizers are measured on the same blocks.
    """
    return max(1, round(document_bytes / max(SMALLEST_BLOCK, total_bytes / BLOCKS)))


def stderr_of_ratio(sums: np.ndarray, sizes: np.ndarray) -> float | None:
    """Return the standard error of Σ sums / Σ sizes over independent units, or None with fewer than two units."""
    if (units := np.count_nonzero(sizes)) < 2:
        return None
    residuals = sums - sums.sum() / sizes.sum() * sizes
    return math.sqrt(units / (units - 1) * np.square(residuals).sum()) / float(sizes.sum())


def margin(stderr: float, degrees: float) -> float:
    """Return the half-width of a 95% confidence interval: about 2 · stderr, or more with few degrees of freedom."""
    from scipy.special import stdtrit  # the quantile function of Student's t distribution; slow to import

    return float(stdtrit(degrees, 0.975)) * stderr


@dataclass(frozen=True)
class Difference:
    """The difference from the best model or group in the ranking metric, with a 95% confidence interval."""

    value: float
    low: float
    high: float
    noise: str  # the source of variance that the interval covers: "text", "seeds" or "both"

    @property
    def within_noise(self) -> bool:
        return self.low <= 0 <= self.high


class Estimate(NamedTuple):
    value: float
    units: np.ndarray | None  # two rows, with each independent unit's sum and size; None if they were not stored
    seed: int | None = None


def difference(group: list[Estimate], best: list[Estimate]) -> Difference | None:
    """Return the difference between the means of two groups of runs, or None if its variance cannot be estimated.

    Both groups were scored on the same text, so the differences are paired by unit, and the difficulty of each passage
    cancels out. If one group has all the seeds of the other, the runs are also paired by seed, and the effect of a
    lucky seed cancels out.
    """
    seeds = [{figure.seed: figure for figure in figures} for figures in (group, best)]
    shared = [seed for seed in seeds[0] if seed is not None and seed in seeds[1]]
    if paired := len(shared) == min(len(group), len(best)) > 1:
        group, best = ([runs[seed] for seed in shared] for runs in seeds)
    values = [np.array([figure.value for figure in figures]) for figures in (group, best)]
    variances: dict[str, tuple[float, float]] = {}  # each source's variance of the difference, and degrees of freedom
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
