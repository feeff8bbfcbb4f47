"""`report.html`: one file that needs no network and runs no script."""

import base64
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from grpo_lite.data.messages import transcript
from grpo_lite.recipe import strict_yaml
from grpo_lite.recipe.sharing import shareable, without_logins
from grpo_lite.run import changes, gain, health
from grpo_lite.run.files import write_whole
from grpo_lite.run.folder import EVALUATIONS, METRICS, RunFolder
from grpo_lite.run.health import History
from grpo_lite.run.verdict import score_table, verdict


def write_report(folder: RunFolder) -> Path:
    """It is made to be shared, so it shows the recipe without secrets or paths."""
    recipe, made = folder.recorded_recipe(), folder.info().get("changes", [])
    history, evaluations = folder.read(METRICS), folder.read(EVALUATIONS)
    result, alike, settings = gain.comparison(evaluations), gain.comparable(evaluations), shareable(recipe)
    cold_start, supervised = gain.comparison(folder.cold_start.read(EVALUATIONS)), folder.cold_start.read(METRICS)
    template = Path(__file__).with_suffix(".html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, finalize=_without_logins).render(
        name=folder.path.resolve().name,
        recipe=settings,
        recipe_text=strict_yaml.dump(settings),
        steps=history[-1]["step"] if history else 0,
        minutes=sum(line["step_time"] for line in history) / 60,
        result=result,
        verdict=result and verdict(result),
        scores=result and score_table(result),
        changes=[changes.in_words(change) for change in made],
        warnings=health.all_findings(history, evaluations, recipe.rollout.max_new_tokens, made).values(),
        cold_verdict=cold_start and verdict(cold_start),
        cold_scores=cold_start and _stages(cold_start, result),
        charts=[
            *([("SFT loss", _plot(supervised, {"per token": "loss"}, set()))] if supervised else []),
            *_charts(history, alike, {change["step"] for change in made}),
        ],
        pairs=list(_pairs(alike[0], alike[-1])) if result else [],
    )
    write_whole(path := folder.path / "report.html", page)
    return path


def _without_logins(value: object) -> object:
    return without_logins(value) if type(value) is str else value


def _stages(cold_start: dict[str, Any], result: dict[str, Any] | None) -> list[list[str]]:
    """A measure's name, and its value for the base, after SFT and after GRPO."""
    at_the_end = {name: after for name, _, after in score_table(result)} if result else {}
    return [[*row, at_the_end.get(row[0], "")] for row in score_table(cold_start)]


def _shown(text: dict[str, Any]) -> str:
    return transcript(text["messages"]) if text.get("messages") else text["completion"]


def _pairs(first: gain.Evaluation, last: gain.Evaluation) -> Iterator[dict[str, Any]]:
    earlier = {text["row"]: _shown(text) for text in first.get("texts", ())}
    measure = "accuracy" if gain.has_accuracy(last) else "reward"
    for text in last.get("texts", ()):
        if (row := text["row"]) in earlier:
            yield text | {
                "completion": _shown(text),
                "before": earlier[row],
                "scores": (first["rows"][measure][row], last["rows"][measure][row]),
            }


def _charts(history: History, evaluations: History, marks: set[int]) -> Iterator[tuple[str, str]]:
    held_out = [gain.shown_means(evaluation) | {"step": evaluation["step"]} for evaluation in evaluations]
    names = held_out[-1] if held_out else {}
    accuracies = {
        name.replace("_", " "): name for name in names if "/" not in name and ("accuracy" in name or "@" in name)
    }
    rewards = {"total": "reward"} | {name.removeprefix("rewards/"): name for name in names if "/" in name}
    shares = [line | {"idle": 1 - health.useful_share(line)} for line in history]
    charts = {
        "Reward": (history, {"total": "reward"}),
        "Reward by part": (history, {label: f"rewards/{label}/mean" for label in health.reward_labels(history)}),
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
        if series := {label: name for label, name in series.items() if not math.isnan(health.mean(lines, name))}:
            yield title, _plot(lines, series, marks)


def _plot(lines: History, series: dict[str, str], marks: set[int]) -> str:
    """A base64 SVG. Long series are drawn faintly, under their running mean."""
    figure = Figure(figsize=(4.4, 2.4))
    figure.subplots_adjust(0.13, 0.18, 0.98, 0.97)
    axes, steps, reach = figure.subplots(), [line["step"] for line in lines], len(lines) // 12
    for label, name in series.items():
        smooth = [health.mean(lines[max(0, at - reach) : at + reach + 1], name) for at in range(len(lines))]
        legend = label.lstrip("_").replace("$", r"\$")  # or matplotlib would hide it, or read it as maths
        (curve,) = axes.plot(steps, smooth, label=legend, marker="" if reach else "o", markersize=4)
        if reach:
            axes.plot(steps, [health.mean([line], name) for line in lines], color=curve.get_color(), alpha=0.25, lw=1)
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
