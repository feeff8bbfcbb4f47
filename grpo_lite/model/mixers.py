"""The part of a layer that lets tokens see earlier ones. Each takes what its `inputs` project, and feeds its `out`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from grpo_kernels.norm import rms_normed
from grpo_kernels.rope import HeadNorms, rotate
from grpo_lite.model.attention import Attender
from grpo_lite.model.families import Parts
from grpo_lite.model.forks import History
from grpo_lite.model.linear import AdaptedLinear
from grpo_lite.model.spec import Attention, Recurrence


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    epsilon: float

    @classmethod
    def of(cls, stock: Any, zero_centred: bool = False) -> "Norm":
        """In 16 bits, 1 + weight would lose most of the weight's digits."""
        weight = 1 + stock.weight.float() if zero_centred else stock.weight
        return cls(weight, stock.eps if hasattr(stock, "eps") else stock.variance_epsilon)

    def __call__(self, x: Tensor) -> Tensor:
        return rms_normed(x, self.weight, self.epsilon)


@dataclass(frozen=True)
class Angles:
    """The encoding of N positions. cos and sin are [N,1,R], as `rotate` takes them."""

    cos: Tensor
    sin: Tensor
    query_scale: Tensor | None = None  # [N,1,1]; Ministral 3 sharpens its attention far into a text


@dataclass(frozen=True)
class Context:
    """All that the trainer's layers know about their tokens, besides the hidden states."""

    angles: Angles
    attender: Attender
    history: History | None


class SelfAttention:
    def __init__(self, stock: Any, parts: Parts, index: int, attention: Attention) -> None:
        self.index, self.attention, self.gated = index, attention, parts.gated_attention
        self.inputs: tuple[AdaptedLinear, ...] = tuple(getattr(stock, name) for name in parts.qkv)
        self.out: AdaptedLinear = getattr(stock, parts.attention_out)
        self.rotates = bool(getattr(stock, "use_rope", True))  # every fourth layer of SmolLM3 does not
        self.head_norms = None
        if parts.head_norms:
            query, key = (Norm.of(getattr(stock, name), parts.zero_centred_norms) for name in parts.head_norms)
            self.head_norms = HeadNorms(query.weight, key.weight, query.epsilon)

    def heads(self, projected: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Returns q, k and v, and the output's gate if there is one: [N, heads, D] each."""
        sizes = self.attention
        if len(projected) == 1:
            projected = projected[0].split(
                [n * sizes.head_size for n in (sizes.heads, sizes.key_heads, sizes.key_heads)], 1
            )
        q, k, v = (x.unflatten(1, (-1, sizes.head_size)) for x in projected)
        if not self.gated:
            return q, k, v, None
        q, gate = q.unflatten(1, (-1, 2)).unbind(2)
        return q, k, v, gate

    def mix(self, projected: Sequence[Tensor], context: Context) -> Tensor:
        (q, k, v, gate), angles = self.heads(projected), context.angles
        if norms := self.head_norms:
            q, k = Norm(norms.query, norms.epsilon)(q), Norm(norms.key, norms.epsilon)(k)
        if self.rotates:
            q, k = _Rotation.apply(q, angles.cos, angles.sin), _Rotation.apply(k, angles.cos, angles.sin)
        if angles.query_scale is not None:
            q = q * angles.query_scale
        out = context.attender.attend(self.index, q, k, v, self.attention)
        return (out if gate is None else out * gate.sigmoid()).flatten(1)


class _Rotation(torch.autograd.Function):
    """Its gradient is the opposite rotation, which takes fewer operators than autograd would."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return rotate(heads, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        if cos.shape[-1] < d_out.shape[-1]:
            return rotate(d_out, cos, -sin), None, None
        return (d_out * cos).addcmul_(d_out.roll(d_out.shape[-1] // 2, -1), sin, value=-1), None, None


def _taps(convolution: Any) -> Tensor:
    return convolution.weight[:, 0].t().float().contiguous()


class ShortConvolution:
    """LFM2's: a convolution over the last few tokens, with a gate before it and one after."""

    def __init__(self, stock: Any, index: int) -> None:
        self.index, self.taps, self.bias = index, _taps(stock.conv), stock.conv.bias
        self.inputs: tuple[AdaptedLinear, ...] = (stock.in_proj,)
        self.out: AdaptedLinear = stock.out_proj

    def recur(self, projected: Sequence[Tensor], history: History) -> Tensor:
        before, after, x = projected[0].chunk(3, dim=1)
        mixed = history.convolve(self.index, before * x, self.taps)
        return after * (mixed if self.bias is None else mixed + self.bias).to(x.dtype)


class GatedDelta:
    """Qwen3.5's: a short convolution, the gated delta rule, and a gated norm on each head."""

    def __init__(self, stock: Any, index: int, sizes: Recurrence) -> None:
        self.index, self.sizes, self.taps, self.norm = index, sizes, _taps(stock.conv1d), Norm.of(stock.norm)
        self.inputs: tuple[AdaptedLinear, ...] = stock.in_proj_qkv, stock.in_proj_z, stock.in_proj_b, stock.in_proj_a
        self.out: AdaptedLinear = stock.out_proj
        self.rate, self.step_bias = -stock.A_log.float().exp(), stock.dt_bias.float()

    def recur(self, projected: Sequence[Tensor], history: History) -> Tensor:
        (qkv, gate, strength, step), sizes = projected, self.sizes
        keys = sizes.key_heads * sizes.key_size
        qkv = silu(history.convolve(self.index, qkv, self.taps).to(qkv.dtype))
        q, k, v = qkv.split([keys, keys, sizes.heads * sizes.value_size], dim=1)
        q, k, v = (
            q.unflatten(1, (sizes.key_heads, -1)),
            k.unflatten(1, (sizes.key_heads, -1)),
            v.unflatten(1, (sizes.heads, -1)),
        )
        log_decay = self.rate * softplus(step + self.step_bias)
        out = history.delta_rule(self.index, q, k, v, log_decay, strength.float().sigmoid())
        return self.norm(out).flatten(1) * silu(gate)


Mixer = SelfAttention | ShortConvolution | GatedDelta


def read_mixer(layer: Any, parts: Parts, index: int, described: Attention | Recurrence) -> Mixer:
    if isinstance(described, Attention):
        return SelfAttention(layer.self_attn, parts, index, described)
    stock = getattr(layer, str(parts.recurrent))
    return GatedDelta(stock, index, described) if described.heads else ShortConvolution(stock, index)
