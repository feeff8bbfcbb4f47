"""Peak host memory while a large model is loaded and exported. It needs no GPU and no download.

python -m benchmarks.host --shape 7B --formats merged gguf

It writes a random model, 15 GB for this shape, and exports it with a random adapter in a process for each format.
The meta device stands in for the GPU. Quantising on a CPU is slow: --layers or --quantization none shorten the run.
Only a model of over two billion parameters is streamed, which for this shape takes four layers.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from grpo_lite.base.choices import GB
from grpo_lite.doctor.shapes import shape_config
from grpo_lite.export.merging import write_shards
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.adapter_files import write_adapter
from grpo_lite.model.source import find_linears, skeleton

STORED_RUN = Path(__file__).parents[1] / "tests/fixtures/format-1"  # lends its tokenizer, prompts and completions
LOAD = """
import torch
from grpo_lite.base.hardware import Hardware
from grpo_lite.model.files import read_model
from grpo_lite.model.weights import place
place(read_model("model", None), Hardware(torch.device("meta"), torch.bfloat16), True, True, host_embeddings=True)
"""


def write_run(folder: Path, config: Any, quantization: str) -> None:
    shutil.copytree(STORED_RUN, folder, dirs_exist_ok=True)
    recipe, settings = folder / "run/recipe.yaml", f"quantization: {quantization}\n  head: int8"
    recipe.write_text(recipe.read_text(encoding="utf-8").replace("quantization: nf4", settings), encoding="utf-8")
    (folder / "model/model.safetensors").unlink()
    model, noise = skeleton(config), torch.randn(2**20).bfloat16() / 50

    def weights(shape: torch.Size) -> torch.Tensor:
        return noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape) + (len(shape) == 1)

    write_shards(folder / "model", ((name, weights(x.shape)) for name, x in model.named_parameters()))
    config.dtype, config.eos_token_id = torch.bfloat16, 2
    config.save_pretrained(folder / "model")
    lora, linears = {}, find_linears(model)
    for name, layer in linears.items():
        lora[f"{name}.lora_A.weight"] = torch.randn(2, layer.in_features) / 100
        lora[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, 2) / 100
    write_adapter(folder / "run/adapter", lora, LoraSpec(2, 8), list(linears), "model", None)


def show_peak(label: str, arguments: list[str], folder: Path) -> None:
    process, peak, start = psutil.Popen([sys.executable, *arguments], cwd=folder), 0, time.perf_counter()
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    outcome = "FAILED" if process.returncode else f"{peak / GB:.1f} GB resident at the peak"
    print(f"{label}: {outcome}, {time.perf_counter() - start:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", default="7B")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--quantization", choices=["nf4", "none"], default="nf4")
    parser.add_argument("--formats", nargs="*", default=["adapter", "merged", "gguf"])
    args = parser.parse_args()
    config = shape_config(args.shape, **({"num_hidden_layers": args.layers} if args.layers else {}))
    with tempfile.TemporaryDirectory() as scratch:
        write_run(folder := Path(scratch), config, args.quantization)
        show_peak("Loading", ["-c", LOAD], folder)
        for kind in args.formats:
            export = ["-m", "grpo_lite", "export", "run", "--format", kind, "--out", "out"]
            show_peak(f"Exporting {kind}", export, folder)
            shutil.rmtree(folder / "out", ignore_errors=True)


if __name__ == "__main__":
    main()
