"""Single operations against their plain forms, on random inputs of the model's own sizes."""

import dataclasses

import torch
from torch import Tensor

from grpo_kernels import Backend, grpo_token_loss, k3_kl
from grpo_kernels.delta_rule import DeltaBackend
from grpo_kernels.delta_step import delta_step
from grpo_kernels.dither import add_dithered, dither_noise
from grpo_kernels.norm import add_and_norm
from grpo_kernels.paged_attention import paged_attention
from grpo_kernels.rope import HeadNorms, Slots, rope_and_store
from grpo_kernels.swiglu import swiglu
from grpo_lite.base.hardware import Hardware
from grpo_lite.checks.compare import Problem, disagreement, random_tensor
from grpo_lite.model.attention import PackedAttention
from grpo_lite.model.forks import Forks
from grpo_lite.model.head import Head
from grpo_lite.model.mixers import SelfAttention
from grpo_lite.model.packing import pack_groups
from grpo_lite.model.policy import Policy
from grpo_lite.model.spec import Attention, Recurrence
from grpo_lite.rollout.batch import Batch, DecodeRow, Shape
from grpo_lite.rollout.cache import PAGE, RESERVED_PAGES, pages_for
from grpo_lite.rollout.weights import FUSED_ROWS, DecodingWeights


def _with_few_heads(attention: Attention) -> Attention:
    """Returns attention with the same head size and grouping, in less memory."""
    key_heads = min(attention.key_heads, 2)
    return dataclasses.replace(attention, heads=attention.heads // attention.key_heads * key_heads, key_heads=key_heads)


def fused_attention_problem(hardware: Hardware, attention: Attention) -> Problem:
    """Compares values and gradients of the fused and the tiled attention, over uneven segments of several key tiles."""
    attention = dataclasses.replace(_with_few_heads(attention), softcap=None, window=None)
    prefix = [0] * 70
    packed = pack_groups([(prefix + [1] * 140, [[0] * 150, [0]]), (prefix + [2] * 6, [[0] * 37])])
    heads, key_heads, size, value_size = dataclasses.astuple(attention)[:4]
    shapes = (heads, size), (key_heads, size), (key_heads, value_size), (heads, value_size)
    *inputs, upstream = (random_tensor(hardware, len(packed.ids), *shape, seed=at) for at, shape in enumerate(shapes))

    def run(fused: bool) -> list[Tensor]:
        q, k, v = (x.clone().requires_grad_() for x in inputs)
        attender = PackedAttention(packed.blocks, packed.positions, hardware.device, fused)
        out = attender.attend(0, q, k, v, attention)
        return [out, *torch.autograd.grad(out, (q, k, v), upstream)]

    return disagreement(run(True), run(False), hardware.dtype)


def loss_kernel_problem(hardware: Hardware, head: Head) -> Problem:
    """Compares values and gradients of Triton's kernels and PyTorch's, from hidden states to the loss."""
    targets = torch.tensor([0, 1, len(head.weight) - 1], device=hardware.device)
    advantages, shifts = (torch.tensor(x, device=hardware.device) for x in ([1.0, -1.0, 0.5], [0.5, -0.5, 0.01]))

    def run(backend: Backend) -> list[Tensor]:
        hidden = random_tensor(hardware, 3, head.weight.shape[1]).requires_grad_()
        logp, entropy = head.logprobs(hidden, targets, 0.8, backend, 2)
        other = logp.detach() + shifts
        loss, _, _ = grpo_token_loss(logp, other, other, advantages, targets >= 0, backend=backend)
        return [logp, entropy, loss, *torch.autograd.grad((loss + k3_kl(logp, other, backend)).sum(), hidden)]

    return disagreement(run("triton"), run("torch"), hardware.dtype)


def decode_attention_problem(hardware: Hardware, attention: Attention) -> Problem:
    """Compares the fused kernel with PyTorch, on rows that share a prompt, span several tiles and pass the window."""
    attention = _with_few_heads(attention)
    prompt_length = 150 + min(attention.window or 0, 4096)
    pages = list(range(RESERVED_PAGES, RESERVED_PAGES + pages_for(prompt_length) + 16))[::-1]
    rows = [
        DecodeRow(0, 0, pages[16:], prompt_length, pages[:13], 200, ()),
        DecodeRow(0, 1, pages[13:14], 5, pages[14:15], 1, ()),
        DecodeRow(0, 0, pages[16:], prompt_length, pages[15:16], PAGE, ()),
    ]
    batch = Batch(Shape(len(rows), 2, 2, len(pages) - 16, 13), hardware.device)
    batch.load(rows)
    size = max(attention.head_size, attention.value_size)
    cache = random_tensor(hardware, 2, RESERVED_PAGES + len(pages), attention.key_heads * PAGE * size)
    keys, values = (
        part[:, : attention.key_heads * PAGE * width].unflatten(1, (attention.key_heads, PAGE, width))
        for part, width in zip(cache, (attention.head_size, attention.value_size))
    )
    q = random_tensor(hardware, len(rows), attention.heads, attention.head_size, seed=1)

    def run(backend: Backend) -> list[Tensor]:
        scoring = attention.head_size**-0.5, attention.softcap, attention.window
        return list(paged_attention(q, keys, values, batch.tables(), *scoring, backend))

    return disagreement(run("triton"), run("torch"), hardware.dtype)


def _delta_inputs(hardware: Hardware, mixer: Recurrence, tokens: int) -> list[Tensor]:
    """Returns q, k, v, g and beta, with a decay slow enough for a state to matter."""
    shapes = (mixer.key_heads, mixer.key_size), (mixer.key_heads, mixer.key_size), (mixer.heads, mixer.value_size)
    q, k, v = (random_tensor(hardware, tokens, *shape, seed=at) for at, shape in enumerate(shapes))
    g, beta = random_tensor(hardware, 2, tokens, mixer.heads, seed=3).float().sigmoid()
    return [q, k, v, -0.02 * g, beta]


def delta_rule_problem(hardware: Hardware, mixer: Recurrence) -> Problem:
    """Compares values, states and gradients of flash-linear-attention's kernels and PyTorch's, through two forks."""
    lengths, starts = [70, 5, 1, 66], [0, 1, 2, 2]
    inputs = _delta_inputs(hardware, mixer, sum(lengths))
    given = random_tensor(hardware, 1, mixer.heads, mixer.key_size, mixer.value_size).float()

    def run(backend: DeltaBackend) -> list[Tensor]:
        leaves = [x.clone().requires_grad_() for x in inputs]
        out, states = Forks(lengths, starts, 1, hardware.device, backend).delta_rule_from(given, leaves, True)
        assert states is not None
        upstream = random_tensor(hardware, *out.shape, seed=4)
        return [out.detach(), states.detach(), *torch.autograd.grad(out, leaves, upstream)]

    return disagreement(run("fla"), run("torch"), torch.bfloat16)  # it multiplies in TF32 even where all is fp32


def delta_step_problem(hardware: Hardware, mixer: Recurrence) -> Problem:
    q, k, v, g, beta = _delta_inputs(hardware, mixer, 3)

    def run(backend: Backend) -> list[Tensor]:
        states = random_tensor(hardware, 3, mixer.heads, mixer.key_size, mixer.value_size).float()
        live = torch.tensor([1, 0, 1]).to(hardware.device)
        return [delta_step(q, k, v, g, beta, states, live, backend), states]

    return disagreement(run("triton"), run("torch"), hardware.dtype)


def layer_kernel_problem(policy: Policy) -> Problem:
    """Checks the fused RoPE, norm, activation, dithered sum and int8 head against PyTorch's."""
    hardware, spec = policy.hardware, policy.spec
    slots = Slots(policy.tensor([1, 0, 1]), policy.tensor([3, 0, PAGE - 1]))

    def random(*shape: int, seed: int) -> Tensor:
        return random_tensor(hardware, *shape, seed=seed)

    def run(backend: Backend) -> list[Tensor]:
        hidden, update, results = random(3, spec.hidden, seed=0), random(3, spec.hidden, seed=1), []
        if hardware.dtype.itemsize == 2:
            results.append(add_dithered(hidden.clone(), update, dither_noise(spec.hidden, hardware.device), backend))
        if policy.head and policy.head.weight_scales is not None:
            results.append(policy.head.logits(random(3, policy.head.weight.shape[1], seed=0), backend))
        if policy.fused:
            mixer = next(layer.mixer for layer in policy.fused.layers if isinstance(layer.mixer, SelfAttention))
            attention, size, norm = mixer.attention, mixer.attention.head_size, policy.fused.final_norm.weight
            rotated = policy.fused.angles(slots.page, hardware.dtype).cos.shape[-1]
            qkv = random(3, attention.heads + 2 * attention.key_heads, size, seed=2)
            q, k, v = qkv.split([attention.heads, attention.key_heads, attention.key_heads], dim=1)
            (cos, sin), (keys, values) = random(2, 3, 1, rotated, seed=3), qkv.new_zeros((2, 2, k.shape[1], PAGE, size))
            norms = mixer.head_norms and HeadNorms(
                random(size, seed=4).to(norm.dtype), random(size, seed=5).to(norm.dtype), 1e-6
            )
            results += [rope_and_store(q, k, v, cos, sin, keys, values, slots, norms, backend), keys, values]
            results += [add_and_norm(hidden, update, random(spec.hidden, seed=6).to(norm.dtype), 1e-6, backend), hidden]
            gate, up = random(3, 2 * spec.layers[0].mlp, seed=7).chunk(2, dim=1)
            results.append(swiglu(gate, up, backend))
        return results

    expected = run("torch")
    return disagreement(run("triton"), expected, hardware.dtype) if expected else None


def lora_problem(policy: Policy) -> Problem:
    """Checks our layer's output and its three gradients against autograd on the formula, for each shape of layer."""
    hardware, got, expected = policy.hardware, [], []
    by_shape = {
        (layer.out_features, layer.in_features): layer for layer in policy.adapter.pairs(policy.adapter.trained)
    }
    for (outputs, inputs), layer in by_shape.items():
        assert layer.pair
        x, upstream = random_tensor(hardware, 5, inputs).requires_grad_(), random_tensor(hardware, 5, outputs, seed=1)
        a, b = layer.pair
        formula = (
            torch.nn.functional.linear(x, layer.base_weight(), layer.bias) + layer.scale * x.float() @ a.t() @ b.t()
        )
        expected += [formula.detach(), *torch.autograd.grad(formula, (x, a, b), upstream.float())]
        with policy.adapter.cast_once(hardware.dtype):
            ours = layer.rows(x)
            got += [ours.detach(), *torch.autograd.grad(ours, (x, a, b), upstream)]
    return disagreement(got, expected, hardware.dtype)


@torch.no_grad()
def decoding_weights_problem(policy: Policy, cache_bytes: int, split_products: bool = False) -> Problem:
    """Checks the sampler's products against the trainer's, from dequantised weights if `cache_bytes` allows."""
    hardware, got, expected = policy.hardware, [], []
    memory = torch.empty(cache_bytes // hardware.dtype.itemsize, dtype=hardware.dtype, device=hardware.device)
    projections = DecodingWeights(policy, memory, split_products).projections.values()
    for projection in {(x.elements, *x.widths): x for x in projections}.values():
        if projection.mergeable and projection.elements <= len(memory):
            projection.merge_into(memory[: projection.elements])
        for rows in (1, 8, 32, FUSED_ROWS + 1):  # bitsandbytes' kernel depends on them, and so does ours
            x = random_tensor(hardware, rows, projection.layers[0].in_features)
            got += [out[-8:].clone() for out in projection(x)]
            expected += [layer.rows(x[-8:]) for layer in projection.layers]
    return disagreement(got, expected, hardware.dtype)


def optimizer_problem(hardware: Hardware) -> Problem:
    def run(fused: bool) -> Tensor:
        weights = torch.zeros(5000, device=hardware.device)
        optimizer = torch.optim.AdamW([weights], lr=0.01, weight_decay=0.1, fused=fused)
        for seed in range(2):
            weights.grad = random_tensor(hardware, len(weights), seed=seed).float()
            optimizer.step()
        return weights

    return disagreement([run(True)], [run(False)], torch.float32)
