"""`report.html`: one file that needs no network and runs no script."""

import base64
import io
import math
from collections.abc import Iterator
from pathlib import Path

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from grpo_lite.recipe import dump_recipe
from grpo_lite.run import gain, health
from grpo_lite.run.files import write_whole
from grpo_lite.run.folder import EVALUATIONS, METRICS, RunFolder
from grpo_lite.run.health import History


def write_report(folder: RunFolder) -> Path:
    recipe, history, evaluations = folder.recipe(), folder.read(METRICS), folder.read(EVALUATIONS)
    result = gain.compare(evaluations) if len(evaluations) > 1 else None
    pairs = []
    if result:
        first, last = evaluations[0], evaluations[-1]
        earlier = {text["row"]: text["completion"] for text in first["texts"]}
        measure = "reward" if result["judged_by"] == "reward" else "accuracy"
        pairs = [
            text | {"before": earlier[row], "scores": (first["rows"][measure][row], last["rows"][measure][row])}
            for text in last["texts"]
            if (row := text["row"]) in earlier
        ]
    template = Path(__file__).with_suffix(".html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        name=folder.path.resolve().name,
        recipe=recipe,
        recipe_text=dump_recipe(recipe),
        steps=len(history),
        minutes=sum(line["step_time"] for line in history) / 60,
        result=result,
        verdict=result and gain.verdict(result),
        warnings=health.all_findings(history, evaluations, recipe.rollout.max_new_tokens).values(),
        charts=list(_charts(history, [gain.means(evaluation) for evaluation in evaluations])),
        pairs=pairs,
    )
    write_whole(path := folder.path / "report.html", page)
    return path


def _charts(history: History, evaluations: History) -> Iterator[tuple[str, str]]:
    labels = health.reward_labels(history) if history else []
    measures = [name for name in (evaluations[-1] if evaluations else ()) if "accuracy" in name or "@" in name]
    charts = {
        "Reward": (history, {"total": "reward"}),
        "Reward by part": (history, {label: f"rewards/{label}/mean" for label in labels}),
        "Held-out accuracy": (evaluations, {name.replace("_", " "): name for name in measures}),
        "Wasted share": (history, {"flat groups": "frac_reward_zero_std", "cut off": "completions/clipped_ratio"}),
        "KL to the reference": (history, {"per token": "kl"}),
        "Entropy": (history, {"per token": "entropy"}),
        "Completion length": (history, {"tokens": "completions/mean_length"}),
        "Gradient norm": (history, {"before clipping": "grad_norm"}),
        "Peak memory (GB)": (history, {"rollout": "memory/rollout_gb", "update": "memory/update_gb"}),
    }
    for title, (lines, series) in charts.items():
        if series := {label: name for label, name in series.items() if not math.isnan(health.mean(lines, name))}:
            yield title, _plot(lines, series)


def _plot(lines: History, series: dict[str, str]) -> str:
    """A base64 SVG. Long series are drawn faintly, under their running mean."""
    figure = Figure(figsize=(4.4, 2.4))
    figure.subplots_adjust(0.13, 0.18, 0.98, 0.97)
    axes, steps, reach = figure.subplots(), [line["step"] for line in lines], len(lines) // 12
    for label, name in series.items():
        smooth = [health.mean(lines[max(0, at - reach) : at + reach + 1], name) for at in range(len(lines))]
        (curve,) = axes.plot(steps, smooth, label=label.lstrip("_"), marker="" if reach else "o", markersize=4)
        if reach:
            axes.plot(steps, [health.mean([line], name) for line in lines], color=curve.get_color(), alpha=0.25, lw=1)
    axes.update_datalim([(steps[0], 0)])
    axes.autoscale_view()
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.legend(frameon=False, fontsize=9)
    figure.savefig(image := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return base64.b64encode(image.getvalue()).decode()
