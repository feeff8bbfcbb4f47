"""Curves as SVG images, for the report, `compare` and notebooks."""

import base64
import io
import math
from collections.abc import Iterable, Iterator

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from grpo_lite.report import warning_signs
from grpo_lite.report.warning_signs import History
from grpo_lite.run import results


def run_charts(history: History, evaluations: History, marks: set[int]) -> Iterator[tuple[str, str]]:
    held_out = [results.shown_means(evaluation) | {"step": evaluation["step"]} for evaluation in evaluations]
    names = held_out[-1] if held_out else {}
    accuracies = {
        name.replace("_", " "): name for name in names if "/" not in name and ("accuracy" in name or "@" in name)
    }
    rewards = {"total": "reward", "metric": "score"} | {
        name.removeprefix("rewards/"): name for name in names if "/" in name
    }
    shares = [line | {"idle": 1 - warning_signs.useful_share(line)} for line in history]
    charts = {
        "Reward": (history, {"total": "reward"}),
        "Reward by part": (history, {label: f"rewards/{label}/mean" for label in warning_signs.reward_labels(history)}),
        "Held-out accuracy" if accuracies else "Held-out reward": (held_out, accuracies or rewards),
        "Wasted share": (shares, {"groups that taught nothing": "idle", "cut off": "completions/clipped_ratio"}),
        "Per episode": (
            history,
            {"turns": "episodes/turns", "tool calls": "tools/call_frequency", "tool errors": "tools/errors"},
        ),
        "KL to the reference": (history, {"per token": "kl"}),
        "Entropy": (history, {"per token": "entropy"}),
        "Completion length": (history, {"tokens": "completions/mean_length"}),
        "Gradient norm": (history, {"before clipping": "grad_norm"}),
        "Peak memory (GB)": (history, {"rollout": "memory/rollout_gb", "update": "memory/update_gb"}),
    }
    for title, (lines, series) in charts.items():
        if series := {label: name for label, name in series.items() if not math.isnan(warning_signs.mean(lines, name))}:
            yield title, plot(lines, series, marks)


def plot(lines: History, series: dict[str, str], marks: Iterable[int] = ()) -> str:
    """Plots several metrics of one run."""
    return overlay({label: (lines, name) for label, name in series.items()}, marks)


def overlay(curves: dict[str, tuple[History, str]], marks: Iterable[int] = ()) -> str:
    """Returns a base64 SVG, with a curve for each log and metric.

    Long ones are drawn faintly, under their running mean.
    """
    figure = Figure(figsize=(4.4, 2.4))
    figure.subplots_adjust(0.13, 0.18, 0.98, 0.97)
    axes = figure.subplots()
    for label, (lines, name) in curves.items():
        steps, reach = [line["step"] for line in lines], len(lines) // 12
        smooth = [warning_signs.mean(lines[max(0, at - reach) : at + reach + 1], name) for at in range(len(lines))]
        legend = label.lstrip("_").replace("$", r"\$")  # or matplotlib would hide it, or read it as maths
        (curve,) = axes.plot(steps, smooth, label=legend, marker="" if reach else "o", markersize=4)
        if reach:
            axes.plot(
                steps, [warning_signs.mean([line], name) for line in lines], color=curve.get_color(), alpha=0.25, lw=1
            )
    for step in marks:
        axes.axvline(step + 0.5, color="gray", linestyle="--", lw=1)
    axes.update_datalim([(steps[0], 0)])
    axes.autoscale_view()
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.legend(frameon=False, fontsize=9)
    figure.savefig(image := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return base64.b64encode(image.getvalue()).decode()
