"""The default selection: where tokens go, what the curve says, and what the update estimates."""

import itertools
import json
import random
import statistics
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch

import grpo_lite
from grpo_lite.data.dataset import Dataset, Example
from grpo_lite.data.rows import Row
from grpo_lite.engine.engine import Engine
from grpo_lite.objective import group_advantages, grpo_loss
from grpo_lite.recipe import load_recipe
from grpo_lite.task.scoring import ScoredGroup
from grpo_lite.training.likeness import Likeness
from grpo_lite.training.prompt_picker import Outcome, PromptPicker
from grpo_lite.training.tuning import HIGHEST_RATE, Tuning
from grpo_lite.training.usefulness import Usefulness

SCRIPTED = """
def right(prompts, completion_ids, **_):
    kinds = [int(prompt.split()[2]) % 10 for prompt in prompts]
    return [float(kind < 7 or (kind > 7 and sum(ids) % 2)) for kind, ids in zip(kinds, completion_ids)]

def bonus(completion_ids, **_):
    return [float(sum(ids[:1]) % 2) for ids in completion_ids]
"""


def train(out, *sets, resume=False):
    return tiny.lines(
        grpo_lite.train("recipe.yaml", out, overrides=sets, resume=resume, progress=False) / "metrics.jsonl"
    )


def groups_of(run):
    lines = tiny.lines(f"{run}/completions.jsonl")
    return [list(group) for _, group in itertools.groupby(lines, key=lambda line: (line["step"], line["group"]))]


@pytest.mark.parametrize(("rows", "bonus"), [(200, False), (5000, True)])
def test_tokens_go_to_groups_that_teach_and_the_curve_is_that_of_the_whole_data(project, rows, bonus):
    tiny.write("scripted.py", SCRIPTED)
    tiny.write("rows.jsonl", "".join(json.dumps({"question": f"What is {n} + 1?"}) + "\n" for n in range(rows)))
    rewards = "rewards=[scripted.py:right" + (", {name: scripted.py:bonus, weight: 0.2}]" if bonus else "]")
    sets = rewards, "eval.limit=0", "train.steps=40", "train.save_every=0", "train.learning_rate=1e-9"
    history = train("run", *sets, "rollout.group_size=8", "rollout.max_new_tokens=3", "train.prompts_per_step=4")
    taught = [x for x in groups_of("run") if len({line["rewards"]["right"] for line in x}) > 1]
    assert sum(line["tokens"] for x in taught for line in x) > 0.4 * sum(line["completion_tokens"] for line in history)
    assert round(sum(line["useful_groups"] * line["groups_sampled"] for line in history)) == len(taught)
    assert statistics.fmean(line["rewards/right/mean"] for line in history) == pytest.approx(0.8, abs=0.06)
    assert statistics.fmean(line["rewards"]["right"] for x in groups_of("run") for line in x) < 0.72
    assert all(round(line["useful_groups"] * line["groups_sampled"]) >= 4 for line in history[30:])


def test_unfinished_completions_are_carried_over_and_every_token_is_counted_once(project, monkeypatch):
    forward_backward, seen = Engine.forward_backward, []

    def watched(engine, samples, *args):
        gradient = forward_backward(engine, samples, *args)
        seen.extend(zip(samples, gradient.logprobs))
        return gradient

    monkeypatch.setattr(Engine, "forward_backward", watched)
    history = train("run", *tiny.UNEVEN_LENGTHS, "train.steps=6", "eval.limit=0", "runtime.dtype=float32")
    scored = sum(line["tokens"] for line in tiny.lines("run/completions.jsonl"))
    assert sum(line["completion_tokens"] for line in history) == scored + history[-1]["rollout/carried_tokens"]
    assert {len(group) for group in groups_of("run")} == {4} and max(line["logprob_gap"] for line in history) < 1e-4
    mixed = [(sample, logp) for sample, logp in seen if 0 < sample.stale_tokens < sample.length]
    assert len(mixed) > 3
    for sample, present in mixed:
        gaps, stale = (torch.tensor(sample.logp_sampler) - present.cpu()).abs(), sample.stale_tokens
        assert gaps[stale:].max() < 1e-3 < gaps[:stale].max()
        assert sample.old_logprobs(present).tolist() == pytest.approx(sample.logp_sampler, abs=1e-3)


def test_a_resume_with_a_lower_cap_starts_its_carried_groups_again(project):
    assert train("run", *tiny.UNEVEN_LENGTHS, "train.steps=2", "eval.limit=0")[-1]["rollout/carried_tokens"]
    train("run", *tiny.UNEVEN_LENGTHS, "rollout.max_new_tokens=2", "rollout.group_size=3", "eval.limit=0", resume=True)
    later = [group for group in groups_of("run") if group[0]["step"] > 2]
    assert {len(group) for group in later} == {3} and max(line["tokens"] for x in later for line in x) == 2


def test_a_step_stops_sampling_at_its_bound(project):
    history = train("run", "rewards=[valid_json]", "rollout.max_resamples=2", "train.steps=2", "eval.limit=0")
    assert [line["groups_sampled"] for line in history] == [9, 9]


def picker_of(sizes, weights=None):
    rows = [Row("", f"{label} {n}", None, {}, source=label) for label, size in sizes.items() for n in range(size)]
    return PromptPicker(Dataset([Example(row, [1]) for row in rows], [], weights=weights or {}), seed=0)


def play(picker, chance_of, steps, seed=0):
    """Returns each pick with whether its group of eight taught."""
    rng, played = random.Random(seed), []
    for _ in range(steps):
        picks = [picker.next() for _ in range(8)]
        means = [statistics.fmean(rng.random() < chance_of(pick) for _ in range(8)) for pick in picks]
        picker.observe([(pick, Outcome(0 < mean < 1, mean, 8)) for pick, mean in zip(picks, means)])
        picker.update_estimate([(pick, {"reward": mean}) for pick, mean in zip(picks, means)])
        played += [(pick, 0 < mean < 1) for pick, mean in zip(picks, means)]
    return played


def test_a_prompt_that_never_taught_is_tried_again_and_found_when_it_can_teach():
    picker = picker_of({"": 50})
    early = Counter(pick.row for pick, _ in play(picker, lambda pick: 0.5 * (pick.row < 5), 200)[400:])
    assert len(early) == 50 and early[0] > 10 * early[40]
    late = Counter(pick.row for pick, _ in play(picker, lambda pick: 0.5 * (pick.row >= 45), 100)[400:])
    assert min(late[row] for row in range(45, 50)) > 5 * late[0]


def test_new_prompts_are_judged_by_their_wording_and_an_untried_kind_is_not_shut_out():
    rng, instruction = random.Random(0), "Think it over, and give the result alone on the last line of your reply: "

    def ask(sign):
        return f"{instruction}{rng.randint(10, 99)} {sign} {rng.randint(10, 99)} ="

    typical = [ask(sign) for sign in "+*/" * 10]
    learnt = Likeness([(ask(sign), 0.6 * (sign == "+")) for sign in "+*" * 8], typical)
    assert learnt.promise(ask("+")) == 1 and learnt.promise(ask("/")) > 0.8 and learnt.promise(ask("*")) < 0.4
    assert Likeness([(ask("+"), 0.9), (ask("*"), 0)], typical).promise(ask("*")) > 0.5  # one miss is not enough


def test_where_the_wording_says_nothing_prompts_are_taken_as_they_come():
    rng, words = random.Random(0), ["".join(letters) for letters in itertools.product("abcdefgh", repeat=3)]
    prompts = [" ".join(["How many", *rng.sample(words[:30], 8), *rng.sample(words, 20)]) for _ in range(300)]
    likeness = Likeness([(prompt, 0.5 * (rng.random() < 0.2)) for prompt in prompts[:200]], prompts[200:232])
    assert min(map(likeness.promise, prompts[232:])) > 0.9


def test_kinds_that_are_nearly_solved_give_way_to_those_with_more_to_teach():
    rows = [Row("", f"{('Repeat', 'Double')[n % 2]} {n}", None, {}) for n in range(1000, 5000)]
    picker = PromptPicker(Dataset([Example(row, [1]) for row in rows], []), seed=0)
    played = play(picker, lambda pick: (0.85, 0.4)[pick.row % 2], 50)
    assert statistics.fmean(pick.row % 2 for pick, _ in played if pick.in_turn) > 0.8
    estimates = []
    for seed in range(100):
        play(picker, lambda pick: (0.85, 0.4)[pick.row % 2], 1, seed)
        estimates.append(picker.estimate()["reward"])
    assert statistics.fmean(estimates) == pytest.approx(0.625, abs=0.03)


def test_rare_successes_get_more_groups_than_hopeless_prompts():
    played = play(picker_of({"": 200}), lambda pick: 0.03 * (pick.row < 50), 200)
    assert statistics.fmean(pick.row < 50 for pick, _ in played) > 0.4  # a quarter of the rows


def test_a_prompt_comes_back_only_a_few_times_and_not_once_it_is_nearly_solved():
    played = play(picker_of({"": 5000}), lambda pick: {0: 0.3, 1: 0.95}.get(pick.row % 10, 0), 100)
    counts = Counter(pick.row for pick, _ in played)
    assert max(counts.values()) == 5 and statistics.fmean(n for row, n in counts.items() if row % 10 == 1) < 1.1


def test_where_every_prompt_teaches_few_come_back():
    assert statistics.fmean(pick.in_turn for pick, _ in play(picker_of({"": 5000}), lambda _: 0.5, 100)) > 0.95


def test_sources_keep_their_weights_in_the_picks_and_in_the_estimate():
    picker = picker_of({"solved": 300, "learnable": 30}, {"solved": 3.0, "learnable": 1.0})
    played = play(picker, lambda pick: 1.0 if pick.source == "solved" else 0.5, 50)
    assert Counter(pick.source for pick, _ in played) == {"solved": 300, "learnable": 100}
    assert picker.estimate()["reward"] == pytest.approx(0.875, abs=0.07)


def usefulness_of(**weights):
    functions = [SimpleNamespace(label=label, reward=SimpleNamespace(weight=x)) for label, x in weights.items()]
    usefulness = Usefulness(load_recipe("card-4gb"), SimpleNamespace(functions=functions))

    def teaches(source="", **parts):
        totals = [sum(weights[label] * part[at] for label, part in parts.items()) for at in range(2)]
        group = ScoredGroup(totals, parts, [1, 1], [False, False], {})
        usefulness.note(source, group)
        return usefulness.teaches(source, group)

    return teaches


def test_a_bonus_does_not_pass_for_learning():
    apart = usefulness_of(right=1.0, layout=0.2)
    assert not apart(right=[0, 0], layout=[0, 1]) and apart(right=[0, 1], layout=[1, 0])
    summed = usefulness_of(both=1.0)
    assert summed(both=[0, 1.1]) and summed(both=[0.1, 1]) and not summed(both=[1, 1.1])


def test_continuous_rewards_teach_on_any_scale_despite_an_outlier_or_another_source():
    teaches = usefulness_of(score=1.0)
    assert teaches(score=[0.50, 0.51]) and teaches(score=[-1000, 0.5]) and teaches(score=[0.7, 0.708])
    assert all(teaches("other", score=[0, 100]) for _ in range(3)) and teaches(score=[0.2, 0.21])


def expected_update(logits, writers, rewards, picked, corrected=True, scale="none", size=2):
    """Enumerates every group of completions, of two tokens from three, and averages the real loss's gradient.

    `logits[prompt, 0]` gives the first token, and `logits[prompt, 1 + first]` the second. `writers` wrote the first.
    """
    total, replies = 0, list(itertools.product(range(3), repeat=2))
    for prompt, group in itertools.product(range(2), itertools.product(replies, repeat=size)):
        now, then = logits[prompt].log_softmax(-1), writers[prompt].log_softmax(-1)
        logp = torch.stack([torch.stack([now[0, a], now[1 + a, b]]) for a, b in group])[None]
        old = torch.stack([torch.stack([then[0, a], now[1 + a, b]]) for a, b in group])[None].detach()
        advantages = group_advantages(torch.stack([rewards[prompt, a, b] for a, b in group])[None], scale)
        loss = grpo_loss(logp, old if corrected else logp, None, advantages, torch.ones(1, size, 2), loss_type="cispo")
        total = total + picked[prompt] * old.sum().exp() * loss
    return -torch.autograd.grad(total, logits)[0].flatten()


def test_the_update_follows_the_exact_gradient_of_the_reward_with_each_prompt_weighted_by_its_picks():
    torch.manual_seed(0)
    logits = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    rewards, picked = (torch.rand(2, 3, 3) < 0.4).double(), torch.tensor([0.8, 0.2])
    chances = logits.softmax(-1)
    objective = (picked[:, None, None] * chances[:, 0, :, None] * chances[:, 1:] * rewards).sum()
    exact = torch.autograd.grad(objective, logits)[0].flatten()
    # The group's mean includes the completion itself, which gives (G - 1) / G; and the loss is a mean over two tokens.
    torch.testing.assert_close(expected_update(logits, logits, rewards, picked), exact / 4)

    older = logits.detach() + 0.5 * torch.randn_like(logits)
    cosines = [
        torch.cosine_similarity(expected_update(logits, older, rewards, picked, corrected), exact, 0)
        for corrected in (True, False)
    ]
    assert cosines[0] > 0.95 and cosines[0] > cosines[1]


def test_by_default_the_update_follows_the_exact_gradient_of_pass_at_k_over_k():
    torch.manual_seed(1)
    logits = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    rewards, picked = (torch.rand(2, 3, 3) < 0.4).double(), torch.tensor([0.8, 0.2])
    chances = logits.softmax(-1)
    pass_rates = (chances[:, 0, :, None] * chances[:, 1:] * rewards).sum((1, 2))
    objective = sum((picked * (1 - (1 - pass_rates) ** k) / k).sum() for k in (1, 2))  # k is below the group's size
    update = expected_update(logits, logits, rewards, picked, scale=load_recipe("card-4gb").reward_scaling, size=3)
    torch.testing.assert_close(update, torch.autograd.grad(objective, logits)[0].flatten() / 2)


@pytest.mark.parametrize(("sets", "beta1"), [((), 0.5), (("train.adam_beta1=0.7",), 0.7)])
def test_the_momentum_reaches_the_optimizer(project, monkeypatch, sets, beta1):
    optim_step, shares = Engine.optim_step, []

    def measure(engine, *args):
        optim_step(engine, *args)
        shares.append(engine.optimizer.state["exp_avg"].norm() / engine.policy.adapter.grad.norm())

    monkeypatch.setattr(Engine, "optim_step", measure)
    train("run", "train.steps=1", "eval.limit=0", *sets)
    assert shares == [pytest.approx(1 - beta1, rel=1e-3)]


def test_sensitivity_predicts_how_far_adams_first_step_moves_the_completions(project, monkeypatch):
    forward_backward, optim_step, found = Engine.forward_backward, Engine.optim_step, {}

    def remember(engine, samples, objective, temperature):
        found.update(samples=samples, temperature=temperature)
        return forward_backward(engine, samples, objective, temperature)

    def measure(engine, gradient, lr, beta1):
        optim_step(engine, gradient, lr, beta1)
        after, advantages = (
            engine.logprobs(found["samples"], found["temperature"]),
            [x.advantages[0] for x in found["samples"]],
        )
        moved = sum(a * (new - old).sum() for a, new, old in zip(advantages, after, gradient.logprobs))
        found.update(moved=moved.item() / sum(map(abs, advantages)), predicted=lr * gradient.sensitivity)

    monkeypatch.setattr(Engine, "forward_backward", remember)
    monkeypatch.setattr(Engine, "optim_step", measure)
    train("run", "train.steps=1", "train.learning_rate=2e-5", "eval.limit=0", "runtime.dtype=float32")
    assert found["moved"] == pytest.approx(found["predicted"], rel=0.05)


def test_the_automatic_rate_falls_with_sensitivity_and_with_time_and_a_set_one_is_obeyed():
    recipe = load_recipe("card-4gb")
    first, sharper, later = (Tuning().learning_rate(recipe, *x) for x in ((1, 5e3), (1, 5e4), (1000, 5e3)))
    assert first == pytest.approx(10 * sharper) and later < first / 5
    assert Tuning().learning_rate(recipe, 1, 1.0) <= HIGHEST_RATE and Tuning().learning_rate(recipe, 1, 0.0) == 0
    fixed = load_recipe("card-4gb", ["train.learning_rate=1e-4", "rollout.temperature=0.3"])
    assert Tuning().learning_rate(fixed, 10, 5e4) == 1e-4 and Tuning(warmings=5).temperature(fixed) == 0.3


def test_the_automatic_temperature_rises_only_where_samples_are_too_alike_to_teach_and_stops_at_1():
    recipe, tuning, temperatures = load_recipe("card-4gb"), Tuning(), []
    for surprisal, right in ((90, 5), (10, 4), (10, 3), (10, 0), (10, 5), (10, 5), (90, 2)):
        rewards = [1] * right + [0] * (5 - right)
        tuning.note_samples([ScoredGroup(rewards, {}, [20] * 5, [False] * 5, {}, surprisal=surprisal)])
        temperatures.append(tuning.temperature(recipe))
    assert temperatures == [0.7, 0.8, 0.8, 0.9, 1, 1, 1]


def test_without_a_kl_term_the_drift_is_measured_on_a_sample(project):
    sets = "train.steps=3", "eval.limit=0", "runtime.dtype=float32"
    off, on = train("off", *sets), train("on", *sets, "loss.beta=1e-9")
    assert off[0]["kl"] < 1e-9 and 0.2 < off[-1]["kl"] / on[-1]["kl"] < 5


def test_uniform_brings_the_old_defaults_and_recipes_named_after_papers_keep_them():
    def algorithm(recipe):
        rollout, loss, train = recipe.rollout, recipe.loss, recipe.train
        optimizer = train.learning_rate, train.warmup, train.adam_beta1
        return rollout.selection, rollout.temperature, loss.type, recipe.reward_scaling, loss.beta, *optimizer

    old = "uniform", 1.0, "grpo", "group", 0.04, 3e-5, 10, 0.9
    assert algorithm(load_recipe("card-4gb")) == ("adaptive", "auto", "cispo", "mean", 0, "auto", 0, 0.5)
    assert algorithm(load_recipe("card-4gb", ["rollout.selection=uniform"])) == old
    assert algorithm(load_recipe("gsm8k")) == algorithm(load_recipe("deepseekmath")) == old
    assert {load_recipe(name).rollout.selection for name in ("dapo", "dr-grpo", "r1-zero")} == {"uniform"}


def test_a_run_keeps_its_algorithm_when_it_is_resumed_by_a_recipe_that_does_not_name_one(project):
    whole = train("whole", "rollout.selection=uniform", "runtime.device=cpu")
    train("parts", "rollout.selection=uniform", "runtime.device=cpu", "train.steps=2")
    assert train("parts", "runtime.device=cpu", resume=True)[-1]["kl"] == whole[-1]["kl"]
    assert tiny.adapter_of("parts").equal(tiny.adapter_of("whole"))
    assert not json.loads(Path("parts/run.json").read_bytes())["changes"]


@pytest.mark.parametrize("setting", ["rollout.temperature=0", "train.learning_rate=fast", "train.learning_rate=true"])
def test_a_value_that_is_neither_auto_nor_positive_is_named_once(setting):
    with pytest.raises(grpo_lite.InputError, match=f"^{setting.partition('=')[0]}: should be [^\n]*$"):
        load_recipe("card-4gb", [setting])
