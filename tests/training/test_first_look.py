"""Half a group comes first, and the rest only if none of it is right."""

import dataclasses
import itertools
import json
import random
import statistics
from pathlib import Path

import pytest
import tiny
import torch

import grpo_lite
from grpo_lite.engine.engine import Engine
from grpo_lite.objective import group_advantages, grpo_loss
from grpo_lite.recipe import load_recipe
from grpo_lite.recipe.schema import Loss
from grpo_lite.report.completions import Filters, scores_by_column
from grpo_lite.rewards.catalogue import BUILTINS
from grpo_lite.rewards.first_look import first_look_size
from grpo_lite.rewards.trial import Trial
from grpo_lite.rollout.trajectory import Group, Trajectory
from grpo_lite.run.folder import RunFolder
from grpo_lite.task.scoring import ScoredGroup
from grpo_lite.training.metrics import reward_metrics
from grpo_lite.training.trainer import with_advantages
from grpo_lite.training.tuning import Tuning


def train(out, *sets, resume=False):
    """Returns the run's metrics, and its completions in their groups."""
    run = grpo_lite.train("recipe.yaml", out, overrides=["eval.limit=0", *sets], resume=resume, progress=False)
    groups = itertools.groupby(tiny.lines(run / "completions.jsonl"), key=lambda line: (line["step"], line["group"]))
    return tiny.lines(run / "metrics.jsonl"), [list(group) for _, group in groups]


@pytest.mark.parametrize(
    ("sets", "size"),
    [
        ([], 4),
        (["rollout.group_size=15"], 8),
        (["rollout.group_size=3"], 3),
        (["rewards=[{name: answer_format, weight: 0.1}, math_answer]"], 4),
        (["rollout.first_look=false"], 8),
        (["rollout.selection=uniform"], 8),
        (["rollout.tools=[python]"], 8),
        (["rewards=[numeric_answer, mine.py:letters]"], 8),
        (["rewards=[unit_tests]"], 8),
        (["rewards=[answer_format, {name: numeric_answer, weight: 0.1}]"], 8),
        (["rewards=[{name: numeric_answer, weight: -1}]"], 8),
    ],
)
def test_where_a_first_look_is_taken(project, sets, size):
    recipe = load_recipe("recipe.yaml", ["rewards=[numeric_answer]", "rollout.group_size=8", *sets])
    assert first_look_size(recipe) == size


def test_only_a_group_without_a_right_reply_grows_and_every_token_is_counted_once(project, monkeypatch):
    forward_backward, versions = Engine.forward_backward, []

    def watched(engine, samples, *args):
        versions.extend(sample.policy_version for sample in samples)
        return forward_backward(engine, samples, *args)

    monkeypatch.setattr(Engine, "forward_backward", watched)
    rewards = "rewards=[{name: regex, weight: 0.2, args: {pattern: a}}, numeric_answer]"
    history, groups = train("run", *tiny.first_looks(), rewards, "runtime.dtype=float32", "train.prompts_per_step=8")
    found = {(any(line["rewards"]["numeric_answer"] for line in group[:4]), len(group)) for group in groups}
    assert found == {(True, 4), (False, 8)}
    assert all(line.get("after_first_look", False) == (at >= 4) for group in groups for at, line in enumerate(group))
    scored = sum(line["tokens"] for group in groups for line in group)
    assert sum(line["completion_tokens"] for line in history) == scored + history[-1]["rollout/carried_tokens"]
    assert max(line["logprob_gap"] for line in history) < 1e-4 and None not in versions


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_resume_among_first_looks_is_exact(project, dtype):
    sets = *tiny.first_looks(), "runtime.device=cpu", f"runtime.dtype={dtype}"
    _, whole = train("whole", *sets)
    assert train("parts", *sets, "train.steps=2")[0][-1]["rollout/carried_tokens"]
    assert train("parts", *sets, resume=True)[1] == whole
    assert tiny.adapter_of("parts").equal(tiny.adapter_of("whole"))


def scripted(monkeypatch, chances):
    """Writes rows whose pass rates are the `chances` in turn, and returns the settings to train on them."""

    def reward(prompts, completion_ids, **_):
        draws = (random.Random(f"{prompt} {ids}").random() for prompt, ids in zip(prompts, completion_ids))
        return [float(draw < chances[int(prompt.split()[2]) % len(chances)]) for prompt, draw in zip(prompts, draws)]

    monkeypatch.setitem(BUILTINS, "exact_match", dataclasses.replace(BUILTINS["exact_match"], function=reward))
    monkeypatch.setattr("grpo_lite.task.load.try_rewards", lambda *_: [Trial("exact_match", 1, [], [])])
    rows = ({"question": f"What is {n} + 1?", "answer": n + 1, "topic": "sums"} for n in range(2000))
    tiny.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    sets = "rewards=[exact_match]", "train.save_every=0", "train.learning_rate=1e-9"
    return *sets, "rollout.group_size=8", "rollout.max_new_tokens=3", "train.prompts_per_step=4"


@pytest.mark.parametrize("chances", [[1] * 7 + [0, 0.5, 0.5], [0.25] * 5 + [0] * 5], ids=["easy", "hard"])
def test_the_curve_is_that_of_the_whole_data(project, monkeypatch, chances):
    history, _ = train("run", *scripted(monkeypatch, chances), "train.steps=60")
    assert statistics.fmean(line["reward"] for line in history) == pytest.approx(statistics.fmean(chances), abs=0.04)


def test_a_failed_first_look_counts_in_its_own_step_though_its_group_is_carried_over(project, monkeypatch):
    """The groups that step 1 closes are mostly those that were right, so the curve would open with a false drop."""
    history, groups = train("run", *scripted(monkeypatch, [0.2]), "train.steps=2", "train.prompts_per_step=16")
    closed = statistics.fmean(line["reward"] for group in groups for line in group[:4] if line["step"] == 1)
    assert history[0]["reward"] == pytest.approx(0.2, abs=0.06) and closed > history[0]["reward"] + 0.06


def test_prompts_that_fail_do_not_count_double(project, monkeypatch):
    seen, note_samples = [], Tuning.note_samples

    def watched(tuning, groups):
        seen.extend(groups)
        note_samples(tuning, groups)

    monkeypatch.setattr(Tuning, "note_samples", watched)
    _, groups = train("run", *scripted(monkeypatch, [1, 0]), "train.steps=3")
    assert {len(group) for group in groups} == {4, 8} and {len(group.rewards) for group in seen} == {4}
    by_topic = scores_by_column(RunFolder(Path("run")), "topic", Filters())
    assert by_topic["values"]["sums"]["training"] == pytest.approx(statistics.fmean(x[0]["reward"] for x in groups))


def test_lengths_are_averaged_over_first_looks_and_tokens_are_counted_over_whole_groups():
    def scored(size, reward, length):
        return ScoredGroup([reward] * size, {}, [length] * size, [not reward] * size, {})

    groups, looks = [scored(4, 1, 10), scored(8, 0, 100)], [scored(4, 1, 10), scored(4, 0, 100)]
    metrics = reward_metrics(groups, Loss(), first_looks=looks)
    names = "completions/mean_length", "completions/clipped_ratio", "completion_tokens"
    assert [metrics[name] for name in names] == [55, 0.5, 840]


def test_a_small_group_beside_a_whole_one_gets_its_own_baseline():
    def scored(rewards):
        group = Group([1], [Trajectory.single_turn([2, 3])] * len(rewards))
        return ScoredGroup(rewards, {}, [2] * len(rewards), [False] * len(rewards), {}, group)

    samples = with_advantages([scored([1, 0, 1, 0]), scored([0] * 7 + [1])], load_recipe("card-4gb"))
    assert [sample.advantages[0] for sample in samples] == [1, -1, 1, -1] + [-1] * 7 + [7]
    assert {weight for sample in samples for weight in sample.weights} == {1 / 24}


@pytest.mark.parametrize("seed", range(3))
def test_the_update_is_the_exact_gradient_of_the_pass_rate_times_a_positive_number(seed):
    """Enumerates every group of a policy with four replies, of which two are right: two first, and perhaps two more."""
    logits = torch.randn(4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed), requires_grad=True)
    logp, rewards, total = logits.log_softmax(0), torch.tensor([1.0, 1.0, 0.0, 0.0], dtype=torch.float64), 0
    for first in itertools.product(range(4), repeat=2):
        for rest in [()] if rewards[list(first)].any() else itertools.product(range(4), repeat=2):
            group = [*first, *rest]
            of_group, advantages = logp[group][None, :, None], group_advantages(rewards[group][None], "mean")
            loss = grpo_loss(of_group, of_group, None, advantages, torch.ones_like(of_group), loss_type="cispo")
            total = total + of_group.detach().sum().exp() * loss
    update = -torch.autograd.grad(total, logits, retain_graph=True)[0]
    exact = torch.autograd.grad(logp.exp() @ rewards, logits)[0]
    assert torch.cosine_similarity(update, exact, 0) == pytest.approx(1, abs=1e-9)
