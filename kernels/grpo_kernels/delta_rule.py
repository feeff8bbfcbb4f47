"""The gated delta rule over sequences of uneven length, each from a state of its own. Differentiable.

A head's state S is a [K,V] matrix. With q and k scaled to unit length, each token does

    S <- exp(g) S;    S <- S + beta k (v - k S);    out = q S / sqrt(K)

The PyTorch backend solves a chunk of tokens at once (Yang et al., arXiv 2412.06464), in fp32. The other backend is
flash-linear-attention, where that is installed.
"""

import functools
import importlib.util
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

DeltaBackend = Literal["fla", "torch"]

CHUNK = 64  # tokens that are solved at once
BLOCK_TOKENS = 512  # whose fp32 tensors exist at once; the backward pass recomputes them
EPSILON = 1e-6  # under the root of a query's or key's length
NEGLIGIBLE = -30.0  # a log-decay under this counts as a decay to 0, since a CPU is very slow on denormal numbers


def has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None


@dataclass(frozen=True)
class _Bundle:
    """A few sequences that advance side by side, the longest first."""

    members: Tensor
    blocks: list[tuple[int, int]]  # how many of them are still going, and the tokens that each takes in this block


class Sequences:
    """Lengths of sequences that lie one after another in a row. Its tensors are made once, for all layers."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = lengths, device
        self.bounds = [0, *itertools.accumulate(lengths)]

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values).to(self.device)

    @functools.cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """On the device, and on the host."""
        return self._tensor(self.bounds), torch.tensor(self.bounds)

    @functools.cached_property
    def padding(self) -> "_Padding":
        longest_first = sorted(range(len(self.lengths)), key=lambda at: -self.lengths[at])
        side_by_side, bundles = BLOCK_TOKENS // CHUNK, []
        tokens: list[int] = []  # for each padded place, its token or -1
        for first in range(0, len(longest_first), side_by_side):
            members, done, blocks = longest_first[first : first + side_by_side], 0, []
            while going := [at for at in members if self.lengths[at] > done]:
                chunks = min(side_by_side // len(going), -(-(self.lengths[going[-1]] - done) // CHUNK))
                span = min(chunks * CHUNK, self.lengths[going[0]] - done) if chunks == 1 else chunks * CHUNK
                for at in going:
                    real = min(span, self.lengths[at] - done)
                    tokens += [*range(self.bounds[at] + done, self.bounds[at] + done + real), *[-1] * (span - real)]
                blocks.append((len(going), span))
                done += span
            bundles.append(_Bundle(self._tensor(members), blocks))
        places = sorted((place for place, token in enumerate(tokens) if token >= 0), key=tokens.__getitem__)
        ranks = sorted(range(len(longest_first)), key=longest_first.__getitem__)
        padded = self._tensor(tokens)
        return _Padding(bundles, padded.clamp(min=0), padded[:, None] >= 0, self._tensor(places), self._tensor(ranks))


@dataclass(frozen=True)
class _Padding:
    bundles: list[_Bundle]
    tokens: Tensor  # that each padded place is filled from
    real: Tensor  # [places, 1]
    places: Tensor  # of each token
    ranks: Tensor  # of each sequence among the bundles' members


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    starts: Tensor,
    sequences: Sequences,
    final_states: bool = True,
    backend: DeltaBackend = "torch",
) -> tuple[Tensor, Tensor | None]:
    """q, k[N,Hk,K], v[N,H,V], fp32 g and beta[N,H] -> out[N,H,V], and on request each sequence's last state.

    Sequence i begins from `states[starts[i]]`, which is fp32 [H,K,V]. Consecutive heads share one of the Hk keys.
    """
    if backend == "fla":
        return _with_fla(q, k, v, g, beta, states.index_select(0, starts), sequences, final_states)

    padding = sequences.padding
    sizes = [count * span for bundle in padding.bundles for count, span in bundle.blocks]
    padded = [x.index_select(0, padding.tokens) for x in (q, k, v)]
    padded += [x.index_select(0, padding.tokens) * padding.real for x in (g, beta)]  # so padding changes no state
    blocks = zip(*(x.split(sizes) for x in padded))
    outs, finals = [], []
    for bundle in padding.bundles:
        state, going = states, starts.index_select(0, bundle.members)
        ended: list[Tensor] = []
        for (count, _), (still_going, _) in itertools.pairwise([*bundle.blocks, (0, 0)]):
            inputs = state, going, *next(blocks)
            if torch.is_grad_enabled():
                out, state = checkpoint(_block, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                out, state = _block(*inputs)
            outs.append(out)
            going = torch.arange(still_going, device=q.device)
            if final_states and still_going < count:
                ended.insert(0, state[still_going:])
        finals += ended
    out = torch.cat(outs).index_select(0, padding.places)
    return out, torch.cat(finals).index_select(0, padding.ranks) if final_states else None


def unit_length(x: Tensor) -> Tensor:
    x = x.float()
    return x * (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt()


def _decay(log: Tensor) -> Tensor:
    return log.masked_fill(log < NEGLIGIBLE, -torch.inf).exp()


def _block(
    states: Tensor, going: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns equally many tokens for each of the `going` states. Returns their outputs, and the states after them."""
    count, heads, dtype = len(going), v.shape[1], v.dtype
    size = min(CHUNK, len(v) // count)

    def in_chunks(x: Tensor) -> Tensor:
        """[tokens, heads, D] -> [chunks, sequences x all heads, tokens of a chunk, D]."""
        x = x.unflatten(0, (count, -1, size)).permute(1, 0, 3, 2, 4)[:, :, :, None]
        return x.expand(-1, -1, -1, heads // x.shape[2], -1, -1).float().contiguous().flatten(1, 3)

    q, k, v = in_chunks(unit_length(q) * q.shape[-1] ** -0.5), in_chunks(unit_length(k)), in_chunks(v)
    beta, so_far = in_chunks(beta[..., None]), in_chunks(g[..., None]).cumsum(2)  # the log-decay since the chunk began
    later = torch.ones((size, size), dtype=torch.bool, device=v.device).triu_(1)
    between = _decay((so_far - so_far.mT).masked_fill(later, -torch.inf))

    # What a token writes depends on what the chunk's earlier tokens wrote: a triangular system.
    identity = torch.eye(size, device=v.device)
    solver = torch.linalg.solve_triangular(k @ k.mT * between * beta, identity, upper=False, unitriangular=True)
    since_start, to_end = _decay(so_far), _decay(so_far[:, :, -1:] - so_far)
    chunks = (
        solver * beta.mT,
        q @ k.mT * between,
        q * since_start,
        k * since_start,
        k * to_end,
        v,
        since_start[:, :, -1:],
    )

    state, outs = states.index_select(0, going).flatten(0, 1), []
    for solve, scores, queries, reading_keys, writing_keys, values, decay in zip(*(x.unbind() for x in chunks)):
        written = solve @ torch.baddbmm(values, reading_keys, state, alpha=-1)
        outs.append(torch.baddbmm(queries @ state, scores, written))
        state = torch.baddbmm(state * decay, writing_keys.mT, written)
    out = torch.stack(outs).unflatten(1, (count, heads)).permute(1, 0, 3, 2, 4)
    return out.to(dtype).flatten(0, 2), state.unflatten(0, (count, heads))


def _with_fla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor, sequences: Sequences, final_states: bool
) -> tuple[Tensor, Tensor | None]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))  # older releases need this
    offsets, offsets_on_host = sequences.offsets
    out, finals = chunk_gated_delta_rule(
        *(x[None] for x in (q, k, v, g, beta.to(v.dtype))),
        initial_state=initial,
        output_final_state=final_states,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=offsets,
        cu_seqlens_cpu=offsets_on_host,
    )
    return out[0], finals
