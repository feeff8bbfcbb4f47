"""Running known tokens through the model to fill their places in the cache.

They are prompts, observations, and completions that had to give way.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from grpo_kernels.rope import Slots
from grpo_lite.model.attention import PackedAttention
from grpo_lite.model.forks import Forks
from grpo_lite.model.packing import Block, Tokens, bounds
from grpo_lite.model.policy import Policy
from grpo_lite.model.spec import Attention
from grpo_lite.rollout.cache import PAGE, RING_SLACK, PagedCache
from grpo_lite.rollout.layers import CacheAccess, hidden_states
from grpo_lite.rollout.states import PrefillHistory, States
from grpo_lite.rollout.weights import DecodingWeights


def slots_of(tables: np.ndarray, length: int) -> np.ndarray:
    """Pages [tables, columns] -> slots [tables, length]. A slot is a page's number times `PAGE`, plus a place in it."""
    return (tables[:, :, None] * PAGE + np.arange(PAGE)).reshape(len(tables), -1)[:, :length]


@dataclass(frozen=True, eq=False)
class Chunk:
    """Tokens that continue what is cached already."""

    tokens: Tokens
    slots: np.ndarray  # [tables, length]: of all earlier tokens, and then of these
    state: int = 0  # the recurrent state that they advance
    fork_of: int | None = None  # the state that it is first made a copy of
    wraps: bool = False  # whether some of its slots are in a ring that is being written over

    @property
    def known(self) -> int:
        return self.slots.shape[1] - len(self.tokens)

    def pieces(self, limit: int) -> Iterator["Chunk"]:
        size = min(limit, RING_SLACK) if self.wraps else limit
        for at in range(0, len(self.tokens), size):
            yield dataclasses.replace(
                self, tokens=self.tokens[at : at + size], slots=self.slots[:, : self.known + at + size]
            )


@dataclass(frozen=True)
class Prefill:
    policy: Policy
    weights: DecodingWeights
    cache: PagedCache
    states: States | None
    limit: int  # of the tokens in one pass

    def run(self, chunks: Sequence[Chunk]) -> None:
        """None of `chunks` may continue another. Neighbours with the same earlier tokens share a pass."""
        for chunk in chunks:
            if self.states and chunk.fork_of is not None:
                self.states.copy(chunk.fork_of, chunk.state)
        pieces = (piece for chunk in chunks for piece in chunk.pieces(self.limit))
        for _, alike in itertools.groupby(pieces, key=lambda piece: piece.slots[:, : piece.known].tobytes()):
            batch: list[Chunk] = []
            for piece in alike:
                if sum(len(chunk.tokens) for chunk in batch) + len(piece.tokens) > self.limit:
                    self._run_pass(batch)
                    batch = []
                batch.append(piece)
            self._run_pass(batch)

    def _run_pass(self, batch: Sequence[Chunk]) -> None:
        policy, cache, device = self.policy, self.cache, self.policy.hardware.device
        known, lengths = batch[0].known, [len(chunk.tokens) for chunk in batch]
        blocks = [Block(bounds(lengths), bounds(lengths, known), causal=True)]
        if known:
            blocks.append(Block([0, sum(lengths)], [0, known], causal=False))
        positions = [*range(known), *(known + at for length in lengths for at in range(length))]
        packed = PackedAttention(blocks, positions, device, policy.paths.fused_attention)
        slots = policy.tensor(np.hstack([batch[0].slots[:, :known], *(chunk.slots[:, known:] for chunk in batch)]))
        pages, offset = torch.div(slots, PAGE, rounding_mode="floor"), slots[0] % PAGE

        def read(layer: int, q: Tensor, attention: Attention) -> Tensor:
            page = pages[cache.table_of(layer)]
            return packed.attend(
                layer, q, cache.keys[layer][page, :, offset], cache.values[layer][page, :, offset], attention
            )

        history = None
        if self.states:
            places = policy.tensor([self.states.place[chunk.state] for chunk in batch])
            forks = Forks(lengths, range(len(batch)), len(batch), device, policy.paths.delta_kernels)
            history = PrefillHistory(self.states, places, forks)
        ids = policy.tensor([token for chunk in batch for token in chunk.tokens])
        access = CacheAccess(cache, [Slots(page[known:], offset[known:]) for page in pages], read, history)
        with self.weights.for_prefill():
            hidden_states(policy, self.weights, ids, packed.query_positions, access)
