"""Whether a run learned: the gain on the same held-out rows, with a paired 95% interval."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

Z = statistics.NormalDist().inv_cdf(0.975)


def paired_accuracy_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """Bonett and Price's adjusted Wald interval. The plain one has no width when no row changes."""
    n = len(before) + 2
    gained = (sum(a > b for b, a in zip(before, after, strict=True)) + 1) / n
    lost = (sum(a < b for b, a in zip(before, after)) + 1) / n
    margin = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / n)
    return max(-1.0, gained - lost - margin), min(1.0, gained - lost + margin)


def paired_mean_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """Student's t interval for the mean difference; None under five rows."""
    differences = [a - b for b, a in zip(before, after, strict=True)]
    if (df := len(differences) - 1) < 4:
        return None
    # The Cornish-Fisher expansion of the t quantile: within 1% from four degrees of freedom.
    t = Z + (Z**3 + Z) / (4 * df) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * df**2)
    margin = t * statistics.stdev(differences) / math.sqrt(df + 1)
    return statistics.fmean(differences) - margin, statistics.fmean(differences) + margin


def means(evaluation: dict[str, Any]) -> dict[str, Any]:
    return {"step": evaluation["step"], **{name: statistics.fmean(rows) for name, rows in evaluation["rows"].items()}}


def headline(evaluation: dict[str, Any]) -> float:
    """What makes one checkpoint better than another."""
    return means(evaluation)["reward" if evaluation["judged_by"] == "reward" else "accuracy"]


def compare(evaluations: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The contents of `eval.json`: the first evaluation against the last."""
    first, last = evaluations[0], evaluations[-1]
    before, after = means(first), means(last)
    gain = {name: after[name] - before[name] for name in ("accuracy", "strict_accuracy", "reward")}
    gain["low"], gain["high"] = paired_accuracy_interval(first["rows"]["accuracy"], last["rows"]["accuracy"])
    interval = paired_mean_interval(first["rows"]["reward"], last["rows"]["reward"])
    gain["reward_low"], gain["reward_high"] = interval or (None, None)
    rows, history = len(first["rows"]["accuracy"]), [means(evaluation) for evaluation in evaluations]
    return dict(rows=rows, judged_by=last["judged_by"], before=before, after=after, gain=gain, history=history)


def verdict(result: dict[str, Any]) -> str:
    """The comparison in plain words."""
    before, after, gain = result["before"], result["after"], result["gain"]
    if result["judged_by"] == "reward":
        low, high = gain["reward_low"], gain["reward_high"]
        text = f"Held-out reward went from {before['reward']:.3f} to {after['reward']:.3f} on {result['rows']} rows"
        if low is None:
            return f"{text}, too few to tell a gain from noise."
        text += f": {gain['reward']:+.3f} (95% interval {low:+.3f} to {high:+.3f})."
    else:
        low, high = gain["low"], gain["high"]
        text = (
            f"Held-out accuracy went from {before['accuracy']:.1%} to {after['accuracy']:.1%} "
            f"on {result['rows']} rows: {100 * gain['accuracy']:+.1f} points "
            f"(95% interval {100 * low:+.1f} to {100 * high:+.1f})."
        )
    if low > 0:
        text += " The gain is clear of noise."
    elif high < 0:
        text += " The model got worse, by more than noise."
    else:
        text += " That is within noise: train longer, or evaluate on more rows (eval.limit)."
    if result["judged_by"] != "reward":
        strict = f"{before['strict_accuracy']:.1%} to {after['strict_accuracy']:.1%}"
        text += f" Counting only marked answers, it went from {strict}."
        if gain["strict_accuracy"] > max(2 * gain["accuracy"], 0.05):
            text += " Most of that is format."
        if gain["accuracy"] > 0 and before["truncated"] - after["truncated"] > max(gain["accuracy"] / 2, 0.05):
            cut = f"{before['truncated']:.0%} to {after['truncated']:.0%}"
            text += f" Replies cut off at the cap fell from {cut}, so part of the change is learning to finish in time."
    return text
