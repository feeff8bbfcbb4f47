"""Compiles every Triton kernel for one compute capability, with no GPU; fails on spills or excess shared memory."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from grpo_kernels import k3_triton, logprobs_triton, loss_triton

SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # per block
INTEGERS = {"n": "i32", "row_stride": "i32", "targets_ptr": "*i64", "mask_ptr": "*i8"}


def variants(capability):
    for module in (k3_triton, loss_triton):
        for kernel in (module.forward_kernel, module.backward_kernel):
            yield kernel, {"BLOCK": k3_triton.BLOCK}, {}, 4, True
    half = "*bf16" if capability >= 80 else "*fp16"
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
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": warps})
        ptx = compiled.asm["ptx"]
        tool = get_ptxas(capability).path
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.ptx").write_text(ptx, encoding="utf-8")
            command = [tool, "-v", "--gpu-name", re.search(r"\.target (\w+)", ptx)[1], "k.ptx"]
            report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        spills, registers = re.findall(r"(\d+) bytes spill", report), re.search(r"(\d+) registers", report)[0]
        print(kernel.fn.__module__, kernel.__name__, constants, registers, compiled.metadata.shared, "bytes shared")
        assert spills == ["0", "0"], report
        assert compiled.metadata.shared <= SHARED_KB[capability] * 1024


if __name__ == "__main__":
    main(int(sys.argv[1]))
