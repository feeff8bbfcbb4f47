"""95% intervals for the difference between two scores on the same rows."""

import math
import statistics
from collections.abc import Sequence

Z = statistics.NormalDist().inv_cdf(0.975)
MIN_CHANGED = 6  # rows. Five that all move the same way do so by chance one time in 16.


def z_for_best_of(candidates: int) -> float:
    """Returns the quantile with which an interval still holds 95% of the time for the best of several (Bonferroni)."""
    return statistics.NormalDist().inv_cdf(1 - 0.025 / candidates)


def paired_accuracy_interval(before: Sequence[float], after: Sequence[float], z: float = Z) -> tuple[float, float]:
    """Returns Bonett and Price's adjusted Wald interval. The plain one has no width when no row changes."""
    n = len(before) + 2
    gained = (sum(a > b for b, a in zip(before, after, strict=True)) + 1) / n
    lost = (sum(a < b for b, a in zip(before, after)) + 1) / n
    margin = z * math.sqrt((gained + lost - (gained - lost) ** 2) / n)
    return max(-1.0, gained - lost - margin), min(1.0, gained - lost + margin)


def paired_mean_interval(before: Sequence[float], after: Sequence[float], z: float = Z) -> tuple[float, float] | None:
    """Returns Student's t interval for the mean difference; None under five rows."""
    differences = [a - b for b, a in zip(before, after, strict=True)]
    if (df := len(differences) - 1) < 4:
        return None
    # The Cornish-Fisher expansion of the t quantile: within 1% from four degrees of freedom.
    t = z + (z**3 + z) / (4 * df) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * df**2)
    margin = t * statistics.stdev(differences) / math.sqrt(df + 1)
    return statistics.fmean(differences) - margin, statistics.fmean(differences) + margin


def reward_interval(before: Sequence[float], after: Sequence[float], z: float = Z) -> tuple[float, float] | None:
    """Returns the 95% interval of the gain in reward.

    A reward with two values is an accuracy in other units, and the t interval is too narrow for one.
    """
    values = {*before, *after}
    if len(values) != 2 or len(before) < 5:
        return paired_mean_interval(before, after, z)
    low, high = paired_accuracy_interval(before, after, z)
    return low * (max(values) - min(values)), high * (max(values) - min(values))
