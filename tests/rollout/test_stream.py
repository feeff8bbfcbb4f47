"""A stream keeps its batch full, and neither carrying a completion over nor a lack of memory changes a sample."""

import dataclasses

import pytest
import tiny
import torch
from rollouts import PREFIX, PREFIXED, STOPS, WIDE, same_samples, sampler_logprobs, tokens, trainer_logprobs

from benchmarks import stream as counted
from grpo_lite.base.choices import RolloutPlan
from grpo_lite.base.distributed import World
from grpo_lite.rollout.decoder import Decoder
from grpo_lite.rollout.sampler import Sampler
from grpo_lite.rollout.stream import OpenGroup, Stream
from grpo_lite.rollout.trajectory import Request, SamplingParams

PARAMS = SamplingParams(3, 50, STOPS[::2], stream_prefix=tuple(PREFIX), longest_prompt=len(PREFIXED[-1]))


class Owner:
    """Wants one batch from each stream. Most of its groups start small, and then grow to their full size."""

    takes_the_rest = False

    def __init__(self):
        self.requests, self.taken = [], []

    def next_group(self):
        self.requests.append(Request(PREFIXED[len(self.requests) % 4], (len(self.requests),)))
        return OpenGroup.new(self.requests[-1], 1 + len(self.requests) % PARAMS.group_size)

    def more_for(self, groups):
        return [PARAMS.group_size - len(group.members) for group in groups]

    def on_whole(self, group, place):
        assert not group.unfinished and place < 2

    def take(self, batch):
        self.taken += batch
        return False


def streamed(policy, plan, streams=3):
    owner, carried = Owner(), []
    for _ in range(streams):
        stream = Stream(owner, carried, 2, PARAMS, World())
        while True:
            try:
                Sampler(policy).sample(stream, PARAMS, plan)
                break
            except torch.OutOfMemoryError:
                continue
        carried = stream.left_open()
    assert sorted(group.request.seed for group in owner.taken + carried) == [x.seed for x in owner.requests]
    return owner.taken


@pytest.mark.parametrize("plan", [WIDE, RolloutPlan(4, 2, 20, 0)], ids=["roomy", "tight"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_carried_completions_end_as_they_would_have_in_one_go(family, plan):
    policy = tiny.policy(tiny.model(family))
    taken = streamed(policy, plan)
    groups = [group.as_group() for group in taken]
    alone = Sampler(policy).sample([x.request for x in taken], dataclasses.replace(PARAMS, stream_prefix=None), WIDE)
    assert same_samples(tokens(groups), tokens(alone.groups))
    assert any(0 < member.stale_tokens < member.length for group in taken for member in group.members)
    assert sampler_logprobs(groups) == pytest.approx(trainer_logprobs(policy, groups), abs=5e-4)


def test_neither_several_steps_at_once_nor_running_out_of_memory_changes_what_a_stream_gives(monkeypatch):
    policy = tiny.policy(graphs=False)

    def outcome():
        return [(x.request.seed, [(y.tokens, y.stale_tokens) for y in x.members]) for x in streamed(policy, WIDE)]

    expected, decode, calls = outcome(), Decoder.decode, []
    monkeypatch.setattr(Decoder, "max_steps", 8)
    assert outcome() == expected

    def failing(*args):
        calls.append(1)
        if len(calls) % 3 == 0:
            raise torch.OutOfMemoryError
        return decode(*args)

    monkeypatch.setattr(Decoder, "decode", failing)
    assert outcome() == expected


def test_by_count_the_batch_of_a_6_gb_gpu_is_nearly_always_full():
    uniform, adaptive = counted.count("uniform", 10), counted.count("adaptive", 5)
    assert adaptive["rows a decode step"] > 24 > 16 > uniform["rows a decode step"]
