"""Views into a run's completions, for `inspect` and the report. Logs can be large, so they are read line by line."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_lite.base.errors import InputError, suggest
from grpo_lite.base.text import as_text
from grpo_lite.data.messages import transcript
from grpo_lite.data.records import plain_name
from grpo_lite.recipe import Recipe
from grpo_lite.report.warning_signs import reward_labels
from grpo_lite.rewards.catalogue import BUILTINS
from grpo_lite.rewards.trial import is_full
from grpo_lite.run import results
from grpo_lite.run.folder import COMPLETIONS, EVALUATIONS, METRICS, RunFolder

VIEWS = ("best", "worst", "group", "unsolved", "fixed", "broken")

Line = dict[str, Any]  # of `completions.jsonl`, with its prompt and completion as text


@dataclass(frozen=True)
class Filters:
    limit: int = 3  # items in each view
    steps: range | None = None
    group: int | None = None  # its number within its step
    search: str | None = None  # in the prompt, the gold answer or the completion
    reward: str | None = None  # to rank by, in place of the total
    truncated: bool | None = None

    def admits(self, line: Line) -> bool:
        return self.truncated in (None, line["truncated"]) and self.finds(
            line["prompt"], line["answer"], line["completion"]
        )

    def finds(self, *texts: str | None) -> bool:
        return not self.search or any(self.search.casefold() in (text or "").casefold() for text in texts)

    def score(self, line: Line) -> float | None:
        return line["rewards"].get(self.reward) if self.reward else line["reward"]


def inspect_run(run: RunFolder, filters: Filters, views: Sequence[str] = VIEWS) -> dict[str, Any]:
    recipe, history = run.recorded_recipe(), run.read(METRICS)
    labels = reward_labels(history)
    if filters.reward and filters.reward not in labels:
        raise InputError(f"This run has no reward '{filters.reward}'. {suggest(filters.reward, labels)}")
    last = max((line["step"] for line in history), default=0)
    if filters.steps and filters.steps[0] > last:
        raise InputError(f"This run has only reached step {last}. Choose an earlier step.")

    def groups() -> Iterator[list[Line]]:
        return _groups(run, recipe.rollout.group_size, filters)

    makers: dict[str, Callable[[], Any]] = {
        "best": lambda: _extremes(groups(), filters, sign=1),
        "worst": lambda: _extremes(groups(), filters, sign=-1),
        "group": lambda: _one_group(groups(), filters),
        "unsolved": lambda: _unsolved(groups, filters, filters.reward or _metric(recipe, labels), recipe),
        "fixed": lambda: _changed(run, filters, sign=1),
        "broken": lambda: _changed(run, filters, sign=-1),
    }
    return {view: makers[view]() for view in views}


def scores_by_column(run: RunFolder, column: str, filters: Filters) -> dict[str, Any]:
    """Returns the mean training reward and the held-out scores for each value of a column of the data."""
    known: dict[str, None] = {}

    def value_of(line: Line) -> str:
        cells = {plain_name(name): value for name, value in line.get("columns", {}).items()}
        known.update(dict.fromkeys(cells))
        return as_text(cells.get(plain_name(column)))

    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for group in _groups(run, run.recorded_recipe().rollout.group_size, filters):
        for line in filter(filters.admits, group):
            # Only prompts that fail get more than a first look, so the rest would pull the mean down.
            if (score := filters.score(line)) is not None and not line.get("after_first_look"):
                scores[value_of(line)]["training"].append(score)
    alike = _start_and_latest(run, filters) or results.comparable(run.read(EVALUATIONS))[:1]
    for side, evaluation in zip(("before", "after"), alike):
        for text in evaluation.get("texts", ()):
            of_row = [x["rows"][results.deciding(alike[-1])][text["row"]] for x in alike]
            if None not in of_row:
                scores[value_of(text)][side].append(of_row[side == "after"])
    if plain_name(column) not in known:
        hint = suggest(plain_name(column), known) if known else "It kept none: its data has no other short columns."
        raise InputError(f"This run kept no column '{column}'. {hint}")
    values = {
        value: {"completions": len(x["training"]), "held_out_rows": len(x["before"])}
        | {name: results.mean_of(x[name]) for name in ("training", "before", "after")}
        for value, x in sorted(scores.items(), key=lambda pair: pair[0].zfill(20) if pair[0].isdecimal() else pair[0])
    }
    return {"column": column, "measure": results.deciding(alike[-1]) if alike else None, "values": values}


def _as_text(entry: dict[str, Any]) -> Line:
    prompt = entry["prompt"] if isinstance(entry["prompt"], str) else transcript(entry["prompt"])
    completion = transcript(entry["messages"]) if entry.get("messages") else entry["completion"]
    absent: Line = {"answer": None, "reward": None, "rewards": {}, "truncated": False}
    return absent | entry | {"prompt": prompt, "completion": completion}


def _groups(run: RunFolder, size: int, filters: Filters) -> Iterator[list[Line]]:
    entries = (x for x in run.entries(COMPLETIONS) if filters.steps is None or x["step"] in filters.steps)
    for _, of_step in itertools.groupby(entries, key=lambda entry: entry["step"]):
        groups = []
        for _, alike in itertools.groupby(of_step, key=lambda entry: entry.get("group") or entry["prompt"]):
            lines = list(map(_as_text, alike))
            # Formats 1 and 2 do not number their groups, and a step may draw one prompt twice.
            width = size if "group" not in lines[0] and len(lines) % size == 0 else len(lines)
            groups += [lines[at : at + width] for at in range(0, len(lines), width)]
        for number, group in enumerate(groups, 1):
            if filters.group in (None, group[0].get("group", number)):
                yield [{"group": number} | line for line in group]


def _extremes(groups: Iterator[list[Line]], filters: Filters, sign: int) -> list[Line]:
    """Returns the best or worst completions: one per group unless a group was asked for, and of equals the latest."""

    def rank(line: Line) -> tuple[float, int]:
        return sign * (filters.score(line) or 0), line["step"]

    def candidates() -> Iterator[Line]:
        for group in groups:
            lines = [line for line in group if filters.admits(line) and filters.score(line) is not None]
            yield from heapq.nlargest(len(lines) if filters.group else 1, lines, key=rank)

    return heapq.nlargest(filters.limit, candidates(), key=rank)


def _one_group(groups: Iterator[list[Line]], filters: Filters) -> list[Line]:
    """Returns the latest whose rewards differ, or else the latest. Its best completion comes first."""

    def rank(group: list[Line]) -> tuple[bool, int]:
        return len({filters.score(line) for line in group} - {None}) > 1, group[0]["step"]

    chosen = max((group for group in groups if any(map(filters.admits, group))), key=rank, default=[])
    return sorted(chosen, key=lambda line: math.inf if (score := filters.score(line)) is None else -score)


def _metric(recipe: Recipe, labels: Sequence[str]) -> str | None:
    """Returns the training reward that says which completions are right, if there is one."""
    if recipe.eval.metric and (label := recipe.eval.metric.rpartition(":")[2]) in labels:
        return label
    return next((label for label in labels if label in BUILTINS and BUILTINS[label].gold), None)


def _unsolved(
    groups: Callable[[], Iterator[list[Line]]], filters: Filters, label: str | None, recipe: Recipe
) -> dict[str, Any]:
    """Returns the prompts never solved, each with its best try, most tried first.

    An unscored completion is not a try.
    """

    def score(line: Line) -> float | None:
        return line["rewards"].get(label) if label else line["reward"]

    remark = ""
    if label and label == (recipe.eval.metric or "").rpartition(":")[2] and recipe.eval.full_marks is not None:
        full = recipe.eval.full_marks
    elif label in BUILTINS and BUILTINS[str(label)].gold:
        full = 1.0
    else:
        full = max((x for group in groups() for line in group if (x := score(line)) is not None), default=math.nan)
        remark = ", the highest seen; set eval.metric and eval.full_marks to say what is right"
    rule = f"that {label or 'the total reward'} was {full:g}{remark}"
    tries: dict[tuple[str, str | None], Line | None] = {}  # None once it is solved
    matching = set()  # the prompts with a try that the filters admit
    for line in (line for group in groups() for line in group):
        if (found := score(line)) is None:
            continue
        key = line["prompt"], line["answer"]
        if filters.admits(line):
            matching.add(key)
        if (best := tries.get(key, line)) is None:
            continue
        better = line if found >= (score(best) or 0) else best
        tries[key] = None if is_full(found, full) or found > full else better | {"tries": best.get("tries", 0) + 1}
    never = [line for key, line in tries.items() if line and key in matching]
    rows = heapq.nlargest(filters.limit, never, key=lambda line: (line["tries"], line["step"]))
    return {"rule": rule, "prompts": len(matching), "count": len(never), "rows": rows}


def held_out_pairs(evaluations: Sequence[results.Evaluation]) -> list[dict[str, Any]]:
    """Returns the rows whose text was kept, in the first and the last of comparable evaluations."""
    if len(evaluations) < 2 or evaluations[0]["step"]:
        return []
    first, last = evaluations[0], evaluations[-1]
    earlier, pairs = {text["row"]: text for text in first.get("texts", ())}, []
    for text in last.get("texts", ()):
        if (row := text["row"]) in earlier:
            pair = {"row": row, "prompt": text["prompt"], "answer": text["answer"]}
            for name, evaluation, shown in (("before", first, earlier[row]), ("after", last, text)):
                pair[name] = {
                    "completion": _as_text(shown)["completion"],
                    "score": evaluation["rows"][results.deciding(last)][row],
                    "truncated": bool(evaluation["rows"]["truncated"][row]),
                }
            pairs.append(pair)
    return pairs


def forgotten(evaluations: Sequence[results.Evaluation]) -> list[tuple[str, str, str]]:
    """Returns the prompt and both replies for each row of `eval.also` whose score fell from the first to the last."""
    rows = []
    for name, now in evaluations[-1].get("also", {}).items() if evaluations else ():
        was = evaluations[0].get("also", {}).get(name, {})
        if was.get("conditions") == now["conditions"]:
            for before, after, old, new in zip(was["scores"], now["scores"], was["texts"], now["texts"]):
                if before is not None and after is not None and after < before:
                    rows.append((new["prompt"], old["completion"], new["completion"]))
    return rows


def _start_and_latest(run: RunFolder, filters: Filters) -> list[results.Evaluation]:
    """Returns the evaluation of the start and the latest one within the steps, if there are two to compare."""
    evaluations = run.read(EVALUATIONS)
    steps = [x["step"] for x in evaluations if x["step"] and (filters.steps is None or x["step"] in filters.steps)]
    if filters.steps is None and (chosen := results.chosen_step(run.info())) is not None:
        steps = [chosen]
    alike = results.comparable(evaluations, steps[-1]) if steps else []
    return [] if len(alike) < 2 or alike[0]["step"] else [alike[0], alike[-1]]


def _changed(run: RunFolder, filters: Filters, sign: int) -> dict[str, Any]:
    """Returns held-out rows whose score rose, or fell, from the start to the latest evaluation within the steps."""
    if not (alike := _start_and_latest(run, filters)):
        return {"step": None, "measure": None, "count": 0, "rows": []}
    measure = results.deciding(alike[-1])
    changes = {
        row: sign * (after - before)
        for row, (before, after) in enumerate(zip(alike[0]["rows"][measure], alike[-1]["rows"][measure]))
        if before is not None and after is not None and sign * (after - before) > 1e-12
    }
    pairs = [
        x
        for x in held_out_pairs(alike)
        if x["row"] in changes
        and filters.truncated in (None, x["after"]["truncated"])
        and filters.finds(x["prompt"], x["answer"], x["before"]["completion"], x["after"]["completion"])
    ]
    is_filtered = filters.search or filters.truncated is not None
    return {
        "step": alike[-1]["step"],
        "measure": measure,
        "count": len(pairs if is_filtered else changes),  # formats 1 and 2 kept the text of 12 rows
        "rows": heapq.nlargest(filters.limit, pairs, key=lambda pair: changes[pair["row"]]),
    }
