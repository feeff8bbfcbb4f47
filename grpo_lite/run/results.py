"""Whether a run learned: the gain on the same held-out rows, with a paired 95% interval."""

import itertools
import math
import statistics
from collections.abc import Container, Sequence
from typing import Any

Z = statistics.NormalDist().inv_cdf(0.975)
MAX_UNSCORED = 0.1  # of the rows. They may be the hardest or the longest, so with more there is no verdict.

Evaluation = dict[str, Any]  # a line of `evaluations.jsonl`


def paired_accuracy_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """Returns Bonett and Price's adjusted Wald interval. The plain one has no width when no row changes."""
    n = len(before) + 2
    gained = (sum(a > b for b, a in zip(before, after, strict=True)) + 1) / n
    lost = (sum(a < b for b, a in zip(before, after)) + 1) / n
    margin = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / n)
    return max(-1.0, gained - lost - margin), min(1.0, gained - lost + margin)


def paired_mean_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """Returns Student's t interval for the mean difference; None under five rows."""
    differences = [a - b for b, a in zip(before, after, strict=True)]
    if (df := len(differences) - 1) < 4:
        return None
    # The Cornish-Fisher expansion of the t quantile: within 1% from four degrees of freedom.
    t = Z + (Z**3 + Z) / (4 * df) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * df**2)
    margin = t * statistics.stdev(differences) / math.sqrt(df + 1)
    return statistics.fmean(differences) - margin, statistics.fmean(differences) + margin


def has_accuracy(evaluation: Evaluation) -> bool:
    return evaluation["judged_by"] != "reward"


def meaningful(evaluation: Evaluation) -> list[str]:
    """Returns the measures to show. The others are in the files only because programs may read them."""
    if "measures" in evaluation:
        return evaluation["measures"]
    return [name for name in evaluation["rows"] if has_accuracy(evaluation) or name in ("reward", "truncated")]


def _mean(values: Sequence[float | None]) -> float | None:
    scored = [value for value in values if value is not None]
    return statistics.fmean(scored) if scored else None


def means(evaluation: Evaluation) -> dict[str, Any]:
    """Returns each measure's mean over the rows that it scored."""
    return {"step": evaluation["step"], **{name: _mean(rows) for name, rows in evaluation["rows"].items()}}


def reward_means(evaluation: Evaluation) -> dict[str, float | None]:
    return {label: _mean(scores) for label, scores in evaluation.get("rewards", {}).items()}


def shown_means(evaluation: Evaluation) -> dict[str, float | None]:
    found = means(evaluation)
    shown = {name: found[name] for name in meaningful(evaluation)}
    return shown | {f"rewards/{label}": value for label, value in reward_means(evaluation).items()}


def deciding(evaluation: Evaluation) -> str:
    return "accuracy" if has_accuracy(evaluation) else "reward"


def unscored(evaluation: Evaluation) -> int:
    return evaluation["rows"][deciding(evaluation)].count(None)


def headline(evaluation: Evaluation) -> float | None:
    """Returns what makes one checkpoint better than another; None if too few rows were scored to say."""
    enough = unscored(evaluation) <= MAX_UNSCORED * len(evaluation["rows"]["reward"])
    return means(evaluation)[deciding(evaluation)] if enough else None


def comparable(evaluations: Sequence[Evaluation], step: int | None = None) -> list[Evaluation]:
    """Returns the latest evaluation, or that of `step`, after the earlier ones made under the same conditions."""
    if not (ends := [entry for entry in evaluations if entry["step"] == step or (step is None and entry["step"])]):
        return list(evaluations[-1:]) if step is None else []
    same = [entry for entry in evaluations if entry.get("conditions") == ends[-1].get("conditions")]
    alike = {entry["step"]: entry for entry in same}
    # The starting model is measured again after a resume. Each evaluation goes with the last one before it.
    for entry in itertools.takewhile(lambda entry: entry is not ends[-1], same):
        if entry["step"] == 0 != ends[-1]["step"]:
            alike[0] = entry
    return [alike[at] for at in sorted(alike) if at <= ends[-1]["step"]]


def best_step(evaluations: Sequence[Evaluation], among: Container[int]) -> int | None:
    """Returns the one with the best held-out score; of equals, the latest."""
    scores = {entry["step"]: headline(entry) for entry in comparable(evaluations) if entry["step"] in among}
    scored = [(score, step) for step, score in scores.items() if score is not None]
    return max(scored)[1] if scored else None


def comparison(evaluations: Sequence[Evaluation], step: int | None = None) -> dict[str, Any] | None:
    """Compares a run's start with a later evaluation, if its log has both under the same conditions."""
    alike = comparable(evaluations, step)
    return compare(alike) if len(alike) > 1 and alike[0]["step"] == 0 else None


def _paired(before: Sequence[float | None], after: Sequence[float | None]) -> tuple[list[float], list[float]]:
    pairs = [(b, a) for b, a in zip(before, after, strict=True) if b is not None and a is not None]
    return [b for b, _ in pairs], [a for _, a in pairs]


def compare(evaluations: Sequence[Evaluation]) -> dict[str, Any]:
    """Returns the contents of `eval.json`: the first evaluation against the last, on the rows scored in both."""
    first, last = evaluations[0], evaluations[-1]
    rows, parts = len(last["rows"]["reward"]), last.get("rewards", {})
    # A total cannot be compared with one that lacks a part.
    same_parts = [all((first["rewards"][x][at] is None) == (parts[x][at] is None) for x in parts) for at in range(rows)]
    earlier = first["rows"] | {"reward": [x if same else None for x, same in zip(first["rows"]["reward"], same_parts)]}
    pairs = {name: _paired(earlier[name], values) for name, values in last["rows"].items() if name in earlier}
    before: dict[str, Any] = means(first) | {name: _mean(pair[0]) for name, pair in pairs.items()}
    after: dict[str, Any] = means(last) | {name: _mean(pair[1]) for name, pair in pairs.items()}

    def enough(name: str) -> bool:
        return rows - len(pairs[name][0]) <= MAX_UNSCORED * rows

    gain: dict[str, float | None] = dict.fromkeys(("accuracy", "strict_accuracy", "reward"))
    gain |= {name: after[name] - before[name] for name in gain if enough(name)}
    gain["low"], gain["high"] = paired_accuracy_interval(*pairs["accuracy"]) if enough("accuracy") else (None, None)
    gain["reward_low"], gain["reward_high"] = (enough("reward") and reward_interval(*pairs["reward"])) or (None, None)
    reward_pairs = {label: _paired(first["rewards"][label], scores) for label, scores in parts.items()}
    was, now = pairs[deciding(last)]
    return {
        "rows": rows,
        "judged_by": last["judged_by"],
        "before": before,
        "after": after,
        "gain": gain,
        "history": [means(evaluation) for evaluation in evaluations],
        "measures": meaningful(last),
        "rewards": {label: {"before": _mean(b), "after": _mean(a)} for label, (b, a) in reward_pairs.items()},
        "unscored": rows - len(was) if "rewards" in last else None,  # format 1 counted them as 0
        "scheduled": last.get("scheduled", []),
        "changed": sum(not math.isclose(b, a, abs_tol=1e-12) for b, a in zip(was, now)),
    }


def reward_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """Returns the 95% interval of the gain in reward.

    A reward with two values is an accuracy in other units, and the t interval is too narrow for one.
    """
    values = {*before, *after}
    if len(values) != 2 or len(before) < 5:
        return paired_mean_interval(before, after)
    low, high = paired_accuracy_interval(before, after)
    return low * (max(values) - min(values)), high * (max(values) - min(values))
