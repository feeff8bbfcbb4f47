"""Whether a run learned: a comparison from `run/results.py`, in plain words."""

from typing import Any

from grpo_lite.run.results import has_accuracy

MIN_CHANGED = 6  # rows. Five that all move the same way do so by chance one time in 16.


def verdict(result: dict[str, Any]) -> str:
    measure, unscored = "accuracy" if has_accuracy(result) else "reward", result.get("unscored")
    before, after, gain = (result[side][measure] for side in ("before", "after", "gain"))
    if gain is None:
        causes = "a reward timed out or returned None. Fix it or raise its timeout"
        if has_accuracy(result):
            causes = "the metric timed out, returned None, or gave more than eval.full_marks. Fix that"
        return (
            f"No verdict: {unscored} of {result['rows']} held-out rows were not scored both before and after, "
            f"because {causes}, then run `grpo-lite eval` on this run."
        )
    rows = result["rows"] - (unscored or 0)
    if has_accuracy(result):
        low, high = result["gain"]["low"], result["gain"]["high"]
        text = f"Held-out accuracy went from {before:.1%} to {after:.1%} on {rows} rows: {100 * gain:+.1f} points"
        text += f" (95% interval {100 * low:+.1f} to {100 * high:+.1f})."
    else:
        low, high = result["gain"]["reward_low"], result["gain"]["reward_high"]
        text = f"Held-out reward went from {before:.3f} to {after:.3f} on {rows} rows"
        if low is None:
            text += ", too few to tell a gain from noise."
        else:
            text += f": {gain:+.3f} (95% interval {low:+.3f} to {high:+.3f})."
    sentences = [text] if low is None else [text, _conclusion(low, high, result["changed"])]
    if scheduled := ", ".join(result["scheduled"]):
        sentences.append(
            f"But {scheduled} reads the training step, so the change may be its schedule's and not the model's."
        )
    if unscored:
        sentences.append(f"Another {unscored} could not be scored both times, and are left out.")
    sentences += _causes(result) if has_accuracy(result) else _each_reward(result)
    return " ".join([*sentences, *_each_source(result, measure)])


def _conclusion(low: float, high: float, changed: int) -> str:
    more = "train longer, or evaluate on more rows (`grpo-lite eval` with a higher eval.limit, or with data.eval)."
    if low <= 0 <= high:
        return f"That is within noise: {more}"
    if changed < MIN_CHANGED:
        return f"Too few rows changed ({changed}) to tell that from noise: {more}"
    return "The gain is clear of noise." if low > 0 else "The model got worse, by more than noise."


def _causes(result: dict[str, Any]) -> list[str]:
    before, after, gain, sentences = result["before"], result["after"], result["gain"], []
    if "strict_accuracy" in result["measures"]:
        strict = f"{before['strict_accuracy']:.1%} to {after['strict_accuracy']:.1%}"
        sentences.append(f"Counting only marked answers, it went from {strict}.")
        if gain["strict_accuracy"] > max(2 * gain["accuracy"], 0.05):
            sentences.append("Most of that is format.")
    if gain["accuracy"] > 0 and before["truncated"] - after["truncated"] > max(gain["accuracy"] / 2, 0.05):
        cut = f"{before['truncated']:.0%} to {after['truncated']:.0%}"
        sentences.append(
            f"Replies cut off at the cap fell from {cut}, so part of the change is learning to finish in time."
        )
    return sentences


def _each_source(result: dict[str, Any], measure: str) -> list[str]:
    names = [name for name in result["measures"] if name.startswith(f"{measure} on ")]
    parts = [
        f"{x.partition(' on ')[2]} {number(result['before'].get(x))} to {number(result['after'][x])}" for x in names
    ]
    return [f"By source: {', '.join(parts)}."] if parts else []


def _each_reward(result: dict[str, Any]) -> list[str]:
    if result["unscored"] is None:
        return ["An earlier version measured this, and counted unscored rows as 0: confirm it with `grpo-lite eval`."]
    parts = [f"{label} {number(x['before'])} to {number(x['after'])}" for label, x in result["rewards"].items()]
    return [f"By reward: {', '.join(parts)}."] if len(parts) > 1 else []


def in_words(measure: str) -> str:
    return measure.replace("strict_", "strict ")


def number(value: float | None) -> str:
    return "not scored" if value is None else f"{value:.3f}"


def score_table(result: dict[str, Any]) -> list[list[str]]:
    """Returns a measure's name, and its value before and after."""
    rows = [(in_words(name), result["before"].get(name), result["after"][name]) for name in result["measures"]]
    rows += [(f"reward {label}", sides["before"], sides["after"]) for label, sides in result["rewards"].items()]
    return [[name, number(before), number(after)] for name, before, after in rows]


BEST_CAVEAT = "This checkpoint was picked as the best on held-out rows, so its score on them is somewhat too high."
