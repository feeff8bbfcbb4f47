"""Do the defaults reach a tuned baseline's held-out accuracy, and from how many tokens?

python -m benchmarks.learning                                  # tabulates the recorded trials, and trains nothing
python -m benchmarks.learning --run --models tiny              # runs the trials that are not on record yet
python -m benchmarks.learning --run --models 135M --tasks hard --set train.updates_per_rollout=2

The baseline is `rollout.selection: uniform`, with two steps of warm-up, and with the learning rate and the temperature
that did best on the task: all are tried on one seed, and the best three on two more.
With `--set`, the change is also compared with the defaults, seed by seed.
Each trial is added to `--results` as it ends, so a stopped benchmark goes on.
After a change to the algorithm, delete the lines that it outdates.
"""

import argparse
import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.learning.problems import MIXES
from benchmarks.learning.tiny_model import pretrain
from benchmarks.learning.trial import BUDGETS, Settings, Trial, run

Result = dict[str, Any]

# The baseline's learning rates: those to try at each temperature, and then those to try at the better one.
RATES = {
    "tiny": (("5e-4", "1e-3", "2e-3"), ("1.5e-4",)),
    "135M": (("3e-4", "8e-4"), ("1.5e-4", "5e-4")),
    "135M-long": (("1.5e-4", "3e-4"), ("7e-5", "5e-4")),
    "360M": (("3e-4", "8e-4"), ("1.5e-4", "5e-4")),
}
TEMPERATURES = ("0.7", "1.0")
FINALISTS, TUNING_SEEDS = 3, (0, 1, 2)  # one seed alone may pick a setting by luck
DEFAULTS: Settings = ()
BASELINE = ("rollout.selection=uniform", "train.warmup_steps=2")
HALF, END = -2, -1  # places in a trial's curve
PANELS_IN_A_ROW = 3


class Record:
    def __init__(self, path: Path) -> None:
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        self.path, self.results = path, dict[Trial, Result]()
        for result in map(json.loads, lines):
            self.results[Trial(result["model"], result["task"], tuple(result["settings"]), result["seed"])] = result

    def complete(self, trials: Sequence[Trial], out: Path, dtype: str) -> None:
        for trial in (trial for trial in trials if trial not in self.results):
            self.results[trial] = dataclasses.asdict(trial) | run(trial, out, dtype)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.results[trial]) + "\n")

    def find(self, model: str, task: str, settings: Settings, seeds: Sequence[int]) -> list[Result]:
        return [self.results[trial] for seed in seeds if (trial := Trial(model, task, settings, seed)) in self.results]

    def leads(
        self, model: str, task: str, ours: Settings, theirs: Settings, seeds: Sequence[int], at: int, their_at: int
    ) -> list[float]:
        """Returns, for each seed, our accuracy at the place `at` of the curve, less theirs at `their_at`."""
        return [
            mine["curve"][at]["accuracy"] - other["curve"][their_at]["accuracy"]
            for seed in seeds
            for mine in self.find(model, task, ours, [seed])
            for other in self.find(model, task, theirs, [seed])
        ]

    def ranked(self, trials: Sequence[Trial]) -> list[Settings]:
        """Returns the trials' settings, by their mean final accuracy, best first. Empty until all are on record."""
        if any(trial not in self.results for trial in trials):
            return []
        ends: dict[Settings, list[float]] = {}
        for trial in trials:
            ends.setdefault(trial.settings, []).append(self.results[trial]["curve"][END]["accuracy"])
        return sorted(ends, key=lambda settings: statistics.fmean(ends[settings]), reverse=True)

    def search(self, model: str, task: str) -> list[Trial]:
        """Returns the trials of the round that the baseline's tuning has reached. There are three rounds."""
        rates, more_rates = RATES[model]
        tried_at = {baseline(rate, temperature): temperature for temperature in TEMPERATURES for rate in rates}
        trials = [Trial(model, task, settings, 0) for settings in tried_at]
        if ranked := self.ranked(trials):
            trials += [Trial(model, task, baseline(rate, tried_at[ranked[0]]), 0) for rate in more_rates]
        if ranked := self.ranked(trials):
            trials = [Trial(model, task, settings, seed) for settings in ranked[:FINALISTS] for seed in TUNING_SEEDS]
        return trials

    def tuned(self, model: str, task: str) -> Settings | None:
        """Returns the baseline's settings, or None until its tuning is on record."""
        ranked = self.ranked(self.search(model, task))
        return ranked[0] if ranked else None

    def tune(self, model: str, task: str, out: Path, dtype: str) -> None:
        while not self.tuned(model, task):
            self.complete(self.search(model, task), out, dtype)


def baseline(rate: str, temperature: str) -> Settings:
    return *BASELINE, f"train.learning_rate={rate}", f"rollout.temperature={temperature}"


def table_row(model: str, task: str, name: str, results: Sequence[Result]) -> str:
    def by_seed(point: int) -> str:
        return ", ".join(f"{100 * result['curve'][point]['accuracy']:.0f}" for result in results)

    ends = [result["curve"][END] for result in results]
    counts = (
        statistics.fmean(end[key] for end in ends) for key in ("sampled_tokens", "trained_tokens", "decode_steps")
    )
    cells = [model, task, name, f"{100 * results[0]['curve'][0]['accuracy']:.0f}", by_seed(HALF), by_seed(END)]
    cells += [f"{sum(result['gain'][0] > 0 for result in results)} of {len(results)}"]
    cells += [f"{statistics.fmean(result['useful_groups'] for result in results):.0%}", *(f"{x:,.0f}" for x in counts)]
    return f"| {' | '.join(cells)} | {max(end['cut_off'] for end in ends):.0%} |"


def mean_and_error(leads: Sequence[float]) -> str:
    """Returns the mean over seeds, in points, with its standard error."""
    error = statistics.stdev(leads) / math.sqrt(len(leads))
    return f"{100 * statistics.fmean(leads):+.1f} ± {100 * error:.1f}"


def plot(panels: dict[str, dict[str, list[Result]]], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = math.ceil(len(panels) / PANELS_IN_A_ROW)
    figure = Figure(figsize=(4 * PANELS_IN_A_ROW, 3 * rows), layout="constrained")
    for place, (title, methods) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, PANELS_IN_A_ROW, place)
        for colour, (name, results) in enumerate(methods.items()):
            for at, curve in enumerate(result["curve"] for result in results):
                tokens, accuracy = [x["sampled_tokens"] for x in curve], [100 * x["accuracy"] for x in curve]
                axes.plot(tokens, accuracy, ".-", color=f"C{colour}", alpha=0.5, label=None if at else name)
        axes.set(title=title, xlabel="sampled tokens", ylabel="held-out accuracy, %")
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", action="store_true")
    parser.add_argument("--models", nargs="+", choices=BUDGETS, default=["135M", "360M"])
    parser.add_argument("--tasks", nargs="+", choices=MIXES, default=["hard", "easy", "mixed"])
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(12)))
    parser.add_argument("--set", action="append", default=[], help="Try the defaults with this change.")
    parser.add_argument("--dtype", default="float32", help="As for runtime.dtype; the trials on record use this.")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
    parser.add_argument("--out", type=Path, default=Path("runs/learning"), help="For the trials' run folders.")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    record, ours, panels = Record(args.results), tuple(args.set), {}
    leads: list[float] = []
    over_defaults_at_half: list[float] = []
    over_defaults_at_end: list[float] = []
    summaries: list[str] = []
    if args.run and "tiny" in args.models and not (args.out / "tiny").exists():
        pretrain(args.out / "tiny")
    print(
        "| Model | Task | Settings | Start, % | At half the tokens | At the end | Clear gains | Useful groups ", end=""
    )
    print("| Sampled tokens | Trained tokens | Decode steps | Replies that never end, at most |")
    for model, task in ((model, task) for model in args.models for task in args.tasks):
        if args.run:
            record.tune(model, task, args.out, args.dtype)
        if not (tuned := record.tuned(model, task)):
            continue
        if args.run:
            trials = [Trial(model, task, settings, seed) for settings in (tuned, DEFAULTS, ours) for seed in args.seeds]
            record.complete(trials, args.out, args.dtype)
        named = {
            "tuned: " + ", ".join(x.partition("=")[2] for x in tuned[-2:]): tuned,
            " ".join(ours) or "defaults": ours,
        }
        methods = {name: found for name, x in named.items() if (found := record.find(model, task, x, args.seeds))}
        panels[f"{model}, {task}"] = methods
        at_half, at_end = (record.leads(model, task, ours, tuned, args.seeds, point, END) for point in (HALF, END))
        leads += at_half
        over_defaults_at_half += record.leads(model, task, ours, DEFAULTS, args.seeds, HALF, HALF)
        over_defaults_at_end += record.leads(model, task, ours, DEFAULTS, args.seeds, END, END)
        if len(at_end) > 1:
            summaries.append(f"| {model} | {task} | {mean_and_error(at_half)} | {mean_and_error(at_end)} |")
        print("\n".join(table_row(model, task, name, results) for name, results in methods.items()))
    if summaries:
        print(
            "\n| Model | Task | Lead over the tuned run's end, at half the tokens | At the end |", *summaries, sep="\n"
        )
    if leads:
        print(
            f"\nAt half the tokens, {sum(lead >= 0 for lead in leads)} of {len(leads)} runs have reached the final "
            f"accuracy of their seed's tuned run. The median lead is {100 * statistics.median(leads):+.1f} points."
        )
    if ours and len(over_defaults_at_end) > 1:
        half, end = mean_and_error(over_defaults_at_half), mean_and_error(over_defaults_at_end)
        print(
            f"Over {len(over_defaults_at_end)} pairs of runs, the lead over the defaults is {half} at half the "
            f"tokens, and {end} at the end."
        )
    if args.plot:
        plot(panels, args.plot)


if __name__ == "__main__":
    main()
