"""The paged cache: who holds pages, who gives way, and that none of it changes a sample."""

import random

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rollouts import PREFIXED, PROMPTS, STOPS, WIDE, requests, same_samples, sampler_logprobs, tokens, trainer_logprobs

from benchmarks.count import STOP, ScriptedDecoder
from grpo_lite.base.choices import RolloutPlan
from grpo_lite.rollout.cache import PAGE, RESERVED_PAGES, cache_bytes_for
from grpo_lite.rollout.decoder import Decoder
from grpo_lite.rollout.drivers import SingleTurns
from grpo_lite.rollout.graphs import GraphChecks
from grpo_lite.rollout.sampler import Sampler
from grpo_lite.rollout.scheduler import Scheduler
from grpo_lite.rollout.states import PREFIX_STATE
from grpo_lite.rollout.trajectory import Group, Request, SamplingParams


@pytest.fixture(scope="module")
def policy():
    return tiny.policy(graphs=False)  # a replayed graph runs no hooks, and takes several steps at once


@pytest.fixture
def passes(policy):
    """The number of tokens in each pass through the model."""
    seen = []
    with policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0].numel())):
        yield seen


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2"])
@pytest.mark.parametrize("stops", [(), (5, 50)], ids=["all at the cap", "uneven"])
def test_completions_that_give_way_are_recomputed_and_sample_the_same(family, stops):
    policy, params = tiny.policy(tiny.model(family), nf4=True), SamplingParams(3, 70, stops)
    roomy = Sampler(policy).sample(requests(PREFIXED), params, WIDE)
    plan = RolloutPlan(12, 4, 20, cache_bytes_for(policy.spec, 4, [300]))
    tight = Sampler(policy).sample(requests(PREFIXED), params, plan)
    assert roomy.recomputed_tokens == 0 and tight.recomputed_tokens > 100 and tight.decode_steps > roomy.decode_steps
    assert same_samples(tokens(tight.groups), tokens(roomy.groups))
    assert sampler_logprobs(tight.groups) == pytest.approx(trainer_logprobs(policy, tight.groups), abs=2e-4)


def test_work_done_is_one_prefix_one_prefill_per_group_and_no_idle_rows(policy, passes, monkeypatch):
    running, decode = [], Decoder.decode
    monkeypatch.setattr(
        Decoder, "decode", lambda self, rows, steps: running.append(len(rows)) or decode(self, rows, steps)
    )
    rollout = Sampler(policy).sample(requests(PREFIXED), SamplingParams(6, 30, STOPS), WIDE)
    prefills, steps = passes[:2], passes[2:]
    assert prefills == [PAGE, sum(len(prompt) - 1 - PAGE for prompt in PREFIXED)]
    assert sum(running) == sum(len(row) for group in tokens(rollout.groups) for row in group)
    assert len(steps) == rollout.decode_steps
    assert steps == running


def test_waiting_completions_keep_the_batch_full(policy, passes):
    Sampler(policy).sample(requests([[7]] * 4), SamplingParams(8, 30, STOPS), RolloutPlan(4, 4, 100, 2**22))
    assert passes == sorted(passes, reverse=True) and passes.count(4) > len(passes) - 30


def test_a_cap_that_is_never_reached_costs_no_step_and_no_dense_copy(policy):
    lengths, plan = random.Random(0).choices(range(20, 60), k=32), RolloutPlan(32, 4, 100, 3 * 2**19)

    def run(cap):
        decoder = ScriptedDecoder(policy, SamplingParams(8, cap, (STOP,)), plan, lengths)
        with torch.no_grad():
            return decoder.run(requests(PROMPTS)).decode_steps, len(decoder.weights.copied)

    assert cache_bytes_for(policy.spec, 4, [1280] * 3) > plan.cache_bytes
    assert run(64) == run(1280) == (max(lengths), 8)


def test_dequantised_weights_give_way_before_any_completion(policy):
    plan = RolloutPlan(4, 1, 100, cache_bytes_for(policy.spec, 4, [200] * 4))
    decoder = Decoder(policy, SamplingParams(4, 200, ()), plan, GraphChecks())
    with torch.no_grad():
        scheduler = Scheduler(decoder, [Request([7])])
        at_first = len(decoder.weights.copied)
        SingleTurns([Request([7])]).drive(scheduler)
    assert at_first > 0 and not decoder.weights.copied and scheduler.recomputed_tokens == 0
    groups = [Group([7], [completion.trajectory() for completion in scheduler.completions])]
    assert sampler_logprobs(groups) == pytest.approx(trainer_logprobs(policy, groups), abs=2e-4)


def play(policy, plan, delay):
    """Three turns each. An observation arrives `delay` rounds after its completion paused."""
    decoder = Decoder(policy, SamplingParams(2, 90, STOPS), plan, GraphChecks())
    scheduler, due, clock = Scheduler(decoder, requests(PREFIXED)), [], 0
    while due or not scheduler.idle:
        clock += 1
        due += [(clock + delay, completion) for completion in ([] if scheduler.idle else scheduler.advance())]
        while due and due[0][0] <= clock:
            _, completion = due.pop(0)
            if completion.truncated or completion.mask.count(False) == 2 * 19:
                scheduler.finish(completion)
            else:
                scheduler.extend(completion, [100 + completion.index] * 18 + [STOPS[1]])
    trajectories = [completion.trajectory() for completion in scheduler.completions]
    return scheduler, [Group(prompt, trajectories[2 * at : 2 * at + 2]) for at, prompt in enumerate(PREFIXED)]


@torch.no_grad()
def test_a_paused_completion_goes_on_after_its_observation(policy, passes, monkeypatch):
    _, groups = play(policy, WIDE, delay=3)
    completions = [completion for group in groups for completion in group.completions]
    prompts = PAGE + sum(len(prompt) - 1 - PAGE for prompt in PREFIXED)
    assert sum(passes) == prompts + sum(len(completion.tokens) for completion in completions)  # nothing twice
    assert sum(completion.mask.count(False) == 38 for completion in completions) >= 6
    assert all(completion.length == sum(completion.mask) < len(completion.tokens) <= 90 for completion in completions)

    stock, expected = tiny.stock(tiny.model(), policy), []
    for group in groups:
        for completion in group.completions:
            ids = torch.tensor([[*group.prompt, *completion.tokens]], device=tiny.DEVICE)
            logp = (
                stock(input_ids=ids)
                .logits[0, :-1]
                .log_softmax(-1)
                .gather(-1, ids[0, 1:, None])[len(group.prompt) - 1 :, 0]
            )
            expected += logp[completion.mask].tolist()
    assert sampler_logprobs(groups) == pytest.approx(expected, abs=2e-4)
    assert trainer_logprobs(policy, groups) == pytest.approx(expected, abs=2e-4)

    scheduler, tight = play(policy, RolloutPlan(8, 4, 10, cache_bytes_for(policy.spec, 4, [42, 90])), delay=20)
    assert scheduler.recomputed_tokens > 0 and same_samples(tokens(tight), tokens(groups))


@torch.no_grad()
def test_an_observation_that_reaches_the_cap_ends_the_completion(policy):
    decoder = Decoder(policy, SamplingParams(1, 10, tuple(range(tiny.VOCABULARY))), WIDE, GraphChecks())
    scheduler = Scheduler(decoder, [Request([7])])
    (completion,) = scheduler.advance()
    scheduler.extend(completion, [9] * 9)
    assert scheduler.idle and not scheduler.paused and completion.truncated and completion.mask == [True]


class Ledger(ScriptedDecoder):
    """Tracks which token lies in each slot, and checks that every row would read exactly its own history."""

    def prepare(self, pool, stages):
        super().prepare(pool, stages)
        self.slots = getattr(self, "slots", {})
        for page in pool.take_fresh():
            self.slots |= dict.fromkeys(range(page * PAGE, (page + 1) * PAGE))
        self.histories = getattr(self, "histories", {PREFIX_STATE: ()})  # that each recurrent state has seen
        for chunks in stages:
            for chunk in chunks:
                if chunk.fork_of is not None:
                    self.histories[chunk.state] = self.histories[chunk.fork_of]
            for chunk in chunks:
                (slots,) = chunk.slots.tolist()
                history = self.slots[slots[chunk.known - 1]] if chunk.known else ()
                assert [self.slots[slot] for slot in slots[: chunk.known]] == [
                    history[: at + 1] for at in range(chunk.known)
                ]
                assert not self.states or self.histories[chunk.state] == history
                for slot, token in zip(slots[chunk.known :], chunk.tokens, strict=True):
                    history = self.slots[slot] = (*history, token)
                self.histories[chunk.state] = history

    def decode(self, rows, steps):
        sampled, logprobs = super().decode(rows, steps)
        assert len(rows) <= self.plan.width and len({row.prompt for row in rows}) <= self.plan.prompts
        for row, completion, new in zip(rows, self.scheduler.running, sampled):
            new[:] = [token or 2 + completion.index for token in new]
            history = (*completion.prompt.tokens, *completion.inputs, *new)
            slots = [row.prompt_pages[at // PAGE] * PAGE + at % PAGE for at in range(row.prompt_length)]
            slots += [row.pages[at // PAGE] * PAGE + at % PAGE for at in range(row.length + steps)]
            assert all(RESERVED_PAGES * PAGE <= slot < self.pool.size * PAGE for slot in slots)
            known = row.prompt_length + row.length
            assert [self.slots[slot] for slot in slots[:known]] == [history[: at + 1] for at in range(known)]
            self.slots |= {slots[at]: history[: at + 1] for at in range(known, known + steps)}
            assert not self.states or self.histories[row.state] == history[:known]
            self.histories[row.state] = history[: known + steps]
        return sampled, logprobs


@pytest.fixture(scope="module")
def policies(policy):
    return policy, tiny.policy(tiny.model("lfm2"))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False), st.booleans(), st.booleans())
def test_whatever_the_lengths_and_the_room_every_row_reads_its_own_history_and_all_finish(
    policies, rng, graphs, hybrid
):
    policy = policies[hybrid]
    prefix, size, cap = [9] * rng.choice([0, 15, 40]), rng.randint(1, 4), rng.randint(1, 70)
    prompts = [prefix + [at] * rng.randint(1, 35) for at in range(rng.randint(1, 4))]
    lengths = [rng.randint(1, cap + 9) for _ in range(size * len(prompts))]
    memory = cache_bytes_for(policy.spec, 4, [max(map(len, prompts)) - 1, cap, rng.choice([0, 20, 100, 1000])])
    plan = RolloutPlan(rng.randint(1, 12), rng.randint(1, 4), 64, memory)
    decoder = Ledger(
        policy.taking(graphs=graphs, dequantised_weights=False), SamplingParams(size, cap, (STOP,)), plan, lengths
    )
    scheduler = decoder.run(requests(prompts))
    assert [completion.length for completion in scheduler.completions] == [min(length, cap) for length in lengths]
    assert [completion.truncated for completion in scheduler.completions] == [length > cap for length in lengths]
    assert scheduler.pool.available == scheduler.pool.limit - RESERVED_PAGES - len(scheduler.prefix_pages)
