"""Recurrent mixers over a packed row. Each segment goes on from the state that another left, or from a given one.

So a prompt is computed once, its completions fork from its state, and their gradients flow back through the fork.
"""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from grpo_kernels.delta_rule import DeltaBackend, Sequences, delta_rule


class History(Protocol):
    """What came before a pass's N tokens, as recurrent mixers see it."""

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        """x[N,C] -> fp32 [N,C]. `taps`[width,C] are fp32, and the last is for the token itself."""

    def delta_rule(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """See `grpo_kernels.delta_rule`."""


class Forks:
    """States are numbered: first the `given` ones, then the one that each segment ends with.

    As a `History`, it has one given state, which is zero.
    """

    def __init__(
        self, lengths: Sequence[int], starts: Sequence[int], given: int, device: torch.device, backend: DeltaBackend
    ) -> None:
        self.lengths, self.starts, self.given, self.device, self.backend = lengths, starts, given, device, backend
        self._indices: dict[int, tuple[Tensor, Tensor]] = {}
        # A generation is a run of segments that wait for none among themselves.
        firsts = [0]
        for at, start in enumerate(starts):
            if start >= given + firsts[-1]:
                firsts.append(at)
        self.generations = [
            (Sequences(lengths[first:last], device), torch.tensor(starts[first:last]).to(device))
            for first, last in itertools.pairwise([*firsts, len(lengths)])
        ]

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        return self.convolve_from(x.new_zeros((1, len(taps) - 1, x.shape[1])), x, taps, final_states=False)[0]

    def delta_rule(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        zero = g.new_zeros((1, v.shape[1], k.shape[2], v.shape[2]))
        return self.delta_rule_from(zero, (q, k, v, g, beta), final_states=False)[0]

    def convolve_from(self, tails: Tensor, x: Tensor, taps: Tensor, final_states: bool) -> tuple[Tensor, Tensor | None]:
        """A state is a tail: the last width - 1 inputs."""
        earlier, last = self._earlier_rows(len(taps) - 1)
        rows, out = torch.cat((tails.flatten(0, 1), x)), x * taps[-1]
        for indices, tap in zip(earlier, taps):
            out.addcmul_(rows.index_select(0, indices), tap)
        return out, rows[last] if final_states else None

    def _earlier_rows(self, reach: int) -> tuple[Tensor, Tensor]:
        """Returns indices into the tails and tokens: the rows before each token [reach,N] and each segment's tail."""
        if reach not in self._indices:
            offset = self.given * reach
            ends = np.cumsum([*[reach] * self.given, *self.lengths]) - 1  # each state's last row
            before = np.arange(-1, ends[-1])
            before[ends[self.given - 1 : -1] + 1] = ends[list(self.starts)]
            chain = [np.arange(offset, len(before))]
            for _ in range(reach):
                chain.insert(0, before[chain[0]])
            tails = np.stack(chain[1:])[:, ends[self.given :] - offset].T
            self._indices[reach] = (
                torch.tensor(np.stack(chain[:-1])).to(self.device),
                torch.tensor(tails).to(self.device),
            )
        return self._indices[reach]

    def delta_rule_from(
        self, states: Tensor, inputs: Sequence[Tensor], final_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        sizes, outs = [sum(sequences.lengths) for sequences, _ in self.generations], []
        for (sequences, starts), (q, k, v, g, beta) in zip(self.generations, zip(*(x.split(sizes) for x in inputs))):
            needed = final_states or sequences is not self.generations[-1][0]
            out, finals = delta_rule(q, k, v, g, beta, states, starts, sequences, needed, self.backend)
            outs.append(out)
            if finals is not None:
                states = torch.cat((states, finals))
        return torch.cat(outs), states[self.given :] if final_states else None
