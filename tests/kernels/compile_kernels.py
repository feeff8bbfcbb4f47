"""Compiles every Triton kernel for one compute capability, with no GPU; fails on spills or excess shared memory."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from grpo_kernels import (
    delta_step_triton,
    dither_triton,
    int8_triton,
    k3_triton,
    logprobs_triton,
    loss_triton,
    norm_triton,
    paged_attention_triton,
    rope_triton,
    swiglu_triton,
)

SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # per block
TABLES = "targets prompt_pages own_pages prompt prompt_length own_length page offset live"
SIZES = "n width row_stride page_stride q_stride k_stride v_stride gate_stride up_stride prompt_columns own_columns"
INTEGERS = (
    {f"{name}_ptr": "*i64" for name in TABLES.split()} | dict.fromkeys(SIZES.split(), "i32") | {"mask_ptr": "*i8"}
)
# Heads, key heads, head size, window: Qwen2.5-1.5B, Qwen3-4B, SmolLM2-135M, Phi-3, Gemma 4, and every option on.
ATTENTIONS = [(12, 2, 128, 0), (32, 8, 128, 0), (9, 3, 64, 0), (32, 32, 96, 2047), (8, 1, 512, 0), (8, 4, 256, 4096)]


def pointers(names, kind):
    return {f"{name}_ptr": kind for name in names.split()}


def decode_variants(capability, half):
    attention = paged_attention_triton
    constants = dict(HEADS=32, GROUP=2, KEY_SIZE=128, VALUE_SIZE=128, BLOCK_KEYS=128, COLUMNS=delta_step_triton.COLUMNS)
    yield delta_step_triton.forward_kernel, constants, pointers("q k v out", half), delta_step_triton.WARPS, True
    cases = [(half, *shape) for shape in ATTENTIONS] + [("*fp32", *ATTENTIONS[0]), ("*fp16", *ATTENTIONS[-1])]
    for kind, heads, key_heads, size, window in cases:
        tiles = attention.blocks(heads // key_heads, size, capability >= 80 and kind != "*fp32")
        constants = dict(HEADS=heads, GROUP=heads // key_heads, SIZE=size, VALUE_SIZE=size, PAGE=16, WINDOW=window)
        constants |= tiles | {"HAS_CAP": size == 256}
        warps = attention.warps_for(tiles["BLOCK_SIZE"])
        yield attention.parts_kernel, constants, pointers("q keys values", kind), warps, True
    for size, parts in ((128, 1), (256, attention.MAX_PARTS)):
        constants = dict(VALUE_SIZE=size, PARTS=parts, BLOCK_SIZE=size)
        yield attention.merge_kernel, constants, pointers("out", half), attention.WARPS, True
    for size, normed, kind in ((128, True, half), (96, False, "*fp32")):
        constants = dict(HEADS=32, SIZE=size, ROTATED=size if normed else 72, PAGE=16, HAS_NORM=normed, BLOCK=128)
        types = pointers("q k v cos sin q_norm k_norm out keys values", kind)
        yield rope_triton.forward_kernel, constants, types, rope_triton.WARPS, True
    for width, block in ((64, 64), (576, 1024), (8192, 8192)):
        constants, types = dict(WIDTH=width, HAS_UPDATE=True, BLOCK=block), pointers("hidden update weight out", half)
        yield norm_triton.forward_kernel, constants, types, norm_triton.warps_for(block), True
    yield swiglu_triton.forward_kernel, {"BLOCK": swiglu_triton.BLOCK}, pointers("gate up out", half), 4, True
    yield dither_triton.forward_kernel, {"BLOCK": dither_triton.BLOCK}, pointers("total term", half), 4, True
    heads = [(152_064, 3584, 32, capability >= 80), (50_257, 600, 32, capability >= 80), (151_936, 2560, 1, False)]
    for outputs, inputs, rows, tensor_cores in heads:
        constants = dict(OUTPUTS=outputs, INPUTS=inputs) | int8_triton.blocks(rows, tensor_cores)
        types = {"x_ptr": half, "codes_ptr": "*i8", "rows": "i32"}
        yield int8_triton.forward_kernel, constants, types, int8_triton.WARPS, False


def variants(capability):
    for module in (k3_triton, loss_triton):
        for kernel in (module.forward_kernel, module.backward_kernel):
            yield kernel, {"BLOCK": k3_triton.BLOCK}, {}, 4, True
    half = "*bf16" if capability >= 80 else "*fp16"
    yield from decode_variants(capability, half)
    # Qwen's vocabulary, then an odd one (so unaligned rows) with every option on.
    for size, extras, out in ((151_936, False, half), (50_257, True, "*fp16"), (262_144, True, "*fp32")):
        constants = {"V": size, "HAS_BIAS": extras, "HAS_CAP": extras, "BLOCK": logprobs_triton.BLOCK}
        launch = logprobs_triton.WARPS, size % 16 == 0
        yield logprobs_triton.forward_kernel, constants, {}, *launch
        yield logprobs_triton.backward_kernel, constants | {"HAS_D_ENTROPY": extras}, {"out_ptr": out}, *launch


def main(capability):
    for kernel, constants, types, warps, aligned in variants(capability):
        types = INTEGERS | types | dict.fromkeys(constants, "constexpr")
        signature = {name: types.get(name, "*fp32" if name.endswith("_ptr") else "fp32") for name in kernel.arg_names}
        divisible = [at for at, kind in enumerate(signature.values()) if kind[0] == "*" or (kind == "i32" and aligned)]
        source = ASTSource(kernel, signature, constants, {(at,): [["tt.divisibility", 16]] for at in divisible})
        options = {"num_warps": warps}
        if kernel is paged_attention_triton.parts_kernel:
            options["maxnreg"] = paged_attention_triton.REGISTERS
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.cubin").write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "k.cubin"]
            report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
        usage = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
        print(kernel.fn.__module__, kernel.__name__, constants, usage["REG"], "registers")
        assert usage["STACK"] == usage["LOCAL"] == 0, report  # spilled registers go on the stack
        assert ("mma" in compiled.asm["ptx"]) == constants.get("TENSOR_CORES", False)
        assert compiled.metadata.shared <= SHARED_KB[capability] * 1024


if __name__ == "__main__":
    main(int(sys.argv[1]))
