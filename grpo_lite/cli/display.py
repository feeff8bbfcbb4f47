"""Training as it happens: a live panel on a terminal, plain lines anywhere else."""

import datetime
import json
import math
import statistics
from pathlib import Path
from typing import Any, Self

from rich.console import Group
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table

from grpo_lite.base.choices import GB
from grpo_lite.base.errors import brief
from grpo_lite.base.hardware import Hardware
from grpo_lite.cli.output import err, literal, out, say
from grpo_lite.cli.views import show_plan
from grpo_lite.planner.plan import Plan
from grpo_lite.rollout.trajectory import SamplingParams
from grpo_lite.run import gain
from grpo_lite.run.health import WINDOW, History, mean, useful_share
from grpo_lite.run.verdict import in_words, number, verdict
from grpo_lite.run.watcher import Watcher


def sparkline(history: History, name: str, width: int = 30) -> str:
    size = math.ceil(len(history) / width)
    values = [
        value for at in range(0, len(history), size) if not math.isnan(value := mean(history[at : at + size], name))
    ]
    low, high = min(values, default=0), max(values, default=0)
    bars = "_.-=*#" if err.options.ascii_only else "▁▂▃▄▅▆▇█"
    return "".join(bars[round((value - low) / ((high - low) or 1) * (len(bars) - 1))] for value in values)


def _episodes(now: dict[str, Any]) -> str:
    calls = f"{now['tools/call_frequency']:.1f} tool calls, {now['tools/failure_frequency']:.0%} of them failed"
    return f"{now['episodes/turns']:.1f} turns, {calls}"


class Display(Watcher):
    def __init__(self) -> None:
        self.steps, self.predicted = 0, 0.0
        self.live = Live(console=err, auto_refresh=False, redirect_stdout=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def planned(self, plan: Plan, hardware: Hardware) -> None:
        # A card's reading is its allocator's, which leaves out the CUDA context.
        self.predicted = (plan.peak - (plan.context if hardware.cuda else 0)) / GB
        say(f"Training on {hardware.name} with the {hardware.backend} kernels.")
        show_plan(plan, hardware, err)

    def busy(self, activity: str) -> None:
        say(activity, "dim")

    def started(self, folder: Path, step: int, steps: int, sampling: SamplingParams) -> None:
        self.steps = steps
        say(
            f"{f'Resuming {folder} after step {step}' if step else f'Writing to {folder}'}. Sampling at temperature "
            f"{sampling.temperature:g}, top-p {sampling.top_p:g}, top-k {sampling.top_k or 'off'}, "
            f"min-p {sampling.min_p:g}; "
            f"stop ids {list(sampling.stop_ids)}."
        )

    def stepped(self, history: list[dict[str, Any]], sample: dict[str, Any]) -> None:
        now, recent = history[-1], history[-WINDOW:]
        left = datetime.timedelta(seconds=round(mean(recent, "step_time") * (self.steps - now["step"])))
        kl = "off" if now["kl"] is None else f"{now['kl']:.4f}"
        memory = f"{now['memory/peak_gb']:.2f} GB measured, {self.predicted:.2f} predicted"
        if not err.is_terminal or err.is_dumb_terminal:
            say(
                f"step {now['step']}/{self.steps}  reward {now['reward']:.3f}  "
                f"useful groups {useful_share(now):.0%}  kl {kl}  "
                f"length {now['completions/mean_length']:.0f}  memory {memory}  {now['step_time']:.1f} s  {left} left"
            )
            return
        rows = {
            "reward": f"{sparkline(history, 'reward')}  {mean(history[:WINDOW], 'reward'):.2f} at first, "
            f"{mean(recent, 'reward'):.2f} lately",
            "useful groups": f"{statistics.fmean(map(useful_share, recent)):.0%}",
            "length": f"{now['completions/mean_length']:.0f} tokens, {now['completions/clipped_ratio']:.0%} cut off",
            "KL": f"{kl}   entropy {now['entropy']:.2f}   gradient norm {now['grad_norm']:.2f}",
            **({"episodes": _episodes(now)} if "episodes/turns" in now else {}),
            "memory": memory,
            "prompt": brief(
                sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"], 150
            ),
            "completion": f"{brief(sample['completion'], 300)}  (reward {sample['reward']:.2f})",
        }
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="dim", no_wrap=True)
        for name, value in rows.items():
            grid.add_row(name, literal(value))
        title = literal(f"step {now['step']}/{self.steps}, {now['step_time']:.1f} s each, {left} left")
        self.live.start()
        self.live.update(Panel(Group(ProgressBar(self.steps, now["step"]), "", grid), title=title), refresh=True)

    def evaluated(self, evaluation: dict[str, Any], what: str | None = None) -> None:
        means = gain.shown_means(evaluation)
        if len(evaluation["rewards"]) == 1 or gain.has_accuracy(evaluation):
            means = {name: value for name, value in means.items() if not name.startswith("rewards/")}
        scores = [f"{in_words(name.removeprefix('rewards/'))} {number(value)}" for name, value in means.items()]
        if unscored := gain.unscored(evaluation):
            scores.append(f"{unscored} rows not scored")
        what = what or f"step {evaluation['step']}"
        say(f"Held out, {what}: {', '.join(scores)}")

    def finished(self, folder: Path) -> None:
        self.live.stop()
        phases = {"SFT: ": folder / "sft", "GRPO: ": folder} if (folder / "sft").is_dir() else {"": folder}
        for label, phase in phases.items():
            if (result := phase / "eval.json").exists():
                say(label + verdict(json.loads(result.read_bytes())), "bold", out)
        say(f"Adapter: {folder / 'adapter'}\nReport:  {folder / 'report.html'}", console=out)
