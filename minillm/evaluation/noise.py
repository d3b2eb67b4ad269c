"""How far a figure would move on other text of the same kind.

Neighbouring tokens are not independent, so the units are whole documents, or large blocks of a long one.
"""

import math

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
