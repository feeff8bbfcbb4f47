"""The recurrent state of each sequence that the sampler holds: its convolutions' last inputs, and its matrices.

A decode step works in place on the first rows of these tensors, so the states of the running completions move there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_kernels import Backend
from grpo_kernels.delta_step import delta_step
from grpo_lite.base.hardware import Hardware
from grpo_lite.model.forks import Forks
from grpo_lite.model.spec import ModelSpec, Recurrence

PREFIX_STATE = 0  # of what all prompts begin with
SPARE_STATES = 2  # beside one for each row: that one, and one for the prompt whose completions are being started


class States:
    """Whoever holds a state knows it by a number. Where it lies is known only here."""

    def __init__(self, spec: ModelSpec, count: int, hardware: Hardware) -> None:
        layers = [at for at, layer in enumerate(spec.layers) if isinstance(layer.mixer, Recurrence)]
        (sizes,) = set(spec.recurrences)
        self.number_of = {layer: number for number, layer in enumerate(layers)}
        self.tails = torch.zeros(
            (len(layers), count, sizes.width - 1, sizes.channels), dtype=hardware.dtype, device=hardware.device
        )
        self.matrices = torch.zeros(
            (len(layers), count, sizes.heads, sizes.key_size, sizes.value_size), device=hardware.device
        )
        self.place = list(range(count))

    def clear(self, state: int) -> None:
        for tensor in (self.tails, self.matrices):
            tensor[:, self.place[state]] = 0

    def copy(self, source: int, target: int) -> None:
        for tensor in (self.tails, self.matrices):
            tensor[:, self.place[target]] = tensor[:, self.place[source]]

    def bring_to_front(self, states: Sequence[int]) -> None:
        """Moves the states to the front, in any order, with as few moves as possible."""
        wanted, count = set(states), len(states)
        others = (state for state, place in enumerate(self.place) if place < count and state not in wanted)
        for state, other in zip([state for state in states if self.place[state] >= count], list(others)):
            here, there = self.place[state], self.place[other]
            for tensor in (self.tails, self.matrices):
                displaced = tensor[:, there].clone()
                tensor[:, there] = tensor[:, here]
                tensor[:, here] = displaced
            self.place[state], self.place[other] = there, here


@dataclass(frozen=True)
class StepHistory:
    """The `History` of a decode step."""

    states: States
    live: Tensor  # [N]; a row with 0 leaves its state as it is
    backend: Backend

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        tail = self.states.tails[self.states.number_of[layer], : len(x)]
        window = torch.cat((tail, x[:, None]), dim=1)
        torch.where(self.live[:, None, None] != 0, window[:, 1:], window[:, :-1], out=tail)
        return (window * taps).sum(1)

    def delta_rule(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        matrices = self.states.matrices[self.states.number_of[layer], : len(q)]
        return delta_step(q, k, v, g, beta, matrices, self.live, self.backend)


@dataclass(frozen=True)
class PrefillHistory:
    """The `History` of a prefill pass, whose segments each go on from the state at one of `places`."""

    states: States
    places: Tensor
    forks: Forks

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        tails = self.states.tails[self.states.number_of[layer]]
        out, last = self.forks.convolve_from(tails.index_select(0, self.places), x, taps, final_states=True)
        assert last is not None
        tails.index_copy_(0, self.places, last)
        return out

    def delta_rule(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        matrices = self.states.matrices[self.states.number_of[layer]]
        out, last = self.forks.delta_rule_from(matrices.index_select(0, self.places), (q, k, v, g, beta), True)
        assert last is not None
        matrices.index_copy_(0, self.places, last)
        return out
