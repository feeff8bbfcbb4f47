"""GGUF files for llama.cpp: a whole model, written tensor by tensor, and a LoRA."""

import contextlib
import itertools
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from grpo_lite.export.gguf_architectures import Architecture, architecture_of
from grpo_lite.export.gguf_vocabulary import Vocabulary
from grpo_lite.export.merging import Merge, narrowed

Type = gguf.GGMLQuantizationType


def _storage(name: str, shape: torch.Size, kind: Type) -> Type:
    if len(shape) == 1 or ".ssm_conv1d." in name or ".shortconv.conv." in name:
        return Type.F32
    return kind if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0 else Type.F16


def write_models(paths: dict[Type, Path], merge: Merge, vocabulary: Vocabulary, name: str, min_p: float = 0) -> None:
    """Writes the same model in each of several types, from one pass over its tensors."""
    architecture = architecture_of(merge.model)
    extras = architecture.extra_tensors()
    shapes = {
        part: tensor.shape
        for key, shape in merge.shapes().items()
        for part, tensor in architecture.arranged(key, torch.empty(shape, device="meta")).items()
    } | {key: tensor.shape for key, tensor in extras.items()}
    tensors = (
        part for key, tensor in merge.tensors(torch.float16) for part in architecture.arranged(key, tensor).items()
    )
    with contextlib.ExitStack() as stack:
        writers = {
            kind: stack.enter_context(contextlib.closing(gguf.GGUFWriter(path, architecture.name)))
            for kind, path in paths.items()
        }
        for kind, writer in writers.items():
            writer.add_name(name)
            writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.name}"])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            if min_p:
                writer.add_sampling_min_p(min_p)
            architecture.describe(writer)
            vocabulary.write(writer, architecture.spec.vocabulary)
            for key, shape in shapes.items():
                storage = _storage(key, shape, kind)
                block, size = gguf.GGML_QUANT_SIZES[storage]
                writer.add_tensor_info(key, shape, np.dtype("float32"), shape.numel() // block * size, storage)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        for key, tensor in itertools.chain(tensors, extras.items()):
            for kind, writer in writers.items():
                writer.write_tensor_data(_encode(key, tensor, _storage(key, tensor.shape, kind)))


def _encode(name: str, tensor: Tensor, kind: Type) -> np.ndarray:
    if kind == Type.F16:
        return narrowed(name, tensor, torch.float16).numpy()
    return np.concatenate([gguf.quantize(rows.float().contiguous().numpy(), kind) for rows in tensor.split(4096)])


def write_lora(path: Path, architecture: Architecture, lora: dict[str, Tensor], alpha: float) -> None:
    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, float(alpha))
    for key, tensor in lora.items():
        layer, side, _ = key.rsplit(".", 2)
        order = architecture.order(f"{layer}.weight")
        if order and side == ("lora_B", "lora_A")[order[0]]:  # B has the weight's rows, and A its columns
            tensor = tensor.index_select(*order)
        names = architecture.tensor_names(f"{layer}.weight")
        for name, part in zip(names, tensor.chunk(len(names)) if side == "lora_B" else [tensor] * len(names)):
            writer.add_tensor(f"{name}.{side.lower()}", part.float().contiguous().numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
