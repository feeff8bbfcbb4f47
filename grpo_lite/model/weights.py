"""Bringing frozen weights onto the device one tensor at a time, so that loading stays inside the budget."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from grpo_lite.base.errors import InputError
from grpo_lite.base.hardware import Hardware
from grpo_lite.model.files import UnreadParameter, values_of
from grpo_lite.model.int8 import Int8Embedding, Int8Head, quantize_rows
from grpo_lite.model.linear import AdaptedLinear, quantize
from grpo_lite.model.source import find_linears, left_unquantised, per_layer_embeddings


class HostEmbedding(nn.Module):
    """Input embeddings that stay in host memory: only the rows looked up travel to the device."""

    def __init__(self, inner: Any, device: torch.device) -> None:
        super().__init__()
        self.inner, self.device, self.width = inner, device, inner.embedding_dim
        self.fed: Tensor | None = None

    def look_up(self, ids: Tensor) -> Tensor:
        return self.inner(ids.cpu())

    def forward(self, ids: Tensor) -> Tensor:
        if self.fed is not None:
            return self.fed.view(*ids.shape, -1).clone()
        return self.look_up(ids).to(self.device)

    @contextlib.contextmanager
    def feeding(self, rows: Tensor) -> Iterator[None]:
        """A CUDA graph cannot wait for the host. It reads `rows`, which the caller fills between replays."""
        try:
            self.fed = rows
            yield
        finally:
            self.fed = None


def _moved(parameter: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not parameter.is_meta:
        # What transformers has mapped is copied even on a CPU: one tensor left would keep the whole file resident.
        return values_of(parameter).to(dtype).to(device, copy=not isinstance(parameter, UnreadParameter))
    blank = torch.empty(parameter.shape, dtype=dtype, device=device)
    return blank.normal_(std=0.02) if parameter.ndim > 1 else blank.normal_(mean=1.0, std=0.1)


def place(
    model: Any, hardware: Hardware, nf4: bool, int8_head: bool = False, host_embeddings: bool = False
) -> dict[str, AdaptedLinear]:
    """Freezes `model`, moves it and swaps its linear layers. Parameters on the meta device get random values.

    The model is left in eval mode for good, which turns every kind of dropout off; checkpointing is ours and does not
    depend on the mode.
    """
    linears = _place_linears(model, hardware, nf4)
    placed = _place_int8_head(model, hardware) if int8_head else set()
    embeddings = model.get_input_embeddings()
    on_host, per_layer = set(embeddings.modules()) if host_embeddings else set(), per_layer_embeddings(model)
    if per_layer:
        on_host.add(per_layer)
    replacements: dict[Tensor, nn.Parameter] = {}  # keeps tied weights tied
    for module in model.modules():
        device = torch.device("cpu") if module in on_host else hardware.device
        for name, old in [] if module in placed else list(module.named_parameters(recurse=False)):
            if old not in replacements:
                dtype = torch.float32 if name == "A_log" else hardware.dtype  # rates of decay, which compound
                replacements[old] = nn.Parameter(_moved(old, dtype, device), requires_grad=False)
            setattr(module, name, replacements[old])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
    if host_embeddings:
        model.set_input_embeddings(HostEmbedding(embeddings, hardware.device))
    if per_layer:
        model.get_decoder().embed_tokens_per_layer = HostEmbedding(per_layer, hardware.device)
    model.eval()
    return linears


def _place_linears(model: Any, hardware: Hardware, nf4: bool) -> dict[str, AdaptedLinear]:
    originals: dict[str, Any] = find_linears(model)
    unquantised = left_unquantised(model, originals)
    # One allocation for all codes. Apart, each would be cut from a freed 16-bit weight, and pin the rest of it.
    plain = {
        name: module.weight.numel() for name, module in originals.items() if not hasattr(module.weight, "quant_state")
    }
    sizes = {name: -(-count // 1024) * 512 for name, count in plain.items() if name not in unquantised} if nf4 else {}
    arena = torch.empty(sum(sizes.values()), dtype=torch.uint8, device=hardware.device)
    room = dict(zip(sizes, arena.split(list(sizes.values()))))

    linears: dict[str, AdaptedLinear] = {}
    for name in list(originals):
        old = originals.pop(name)
        if state := getattr(old.weight, "quant_state", None):  # a checkpoint that was saved in 4 bits
            state.to(hardware.device)
            stored = old.weight.data.to(hardware.device)
        else:
            stored = _moved(old.weight, hardware.dtype, hardware.device)
            stored = stored.t() if isinstance(old, Conv1D) else stored
            if name in room:
                stored, state = quantize(stored)
                stored = room[name][: len(stored)].view(-1, 1).copy_(stored)
        bias = None if old.bias is None else _moved(old.bias, hardware.dtype, hardware.device)
        linears[name] = AdaptedLinear(stored, state, bias, hardware.dtype)
        model.set_submodule(name, linears[name])
    return linears


def _place_int8_head(model: Any, hardware: Hardware) -> set[nn.Module]:
    """Returns the modules whose parameters it has dealt with."""
    stock, embeddings, device = model.get_output_embeddings(), model.get_input_embeddings(), hardware.device
    if type(stock) is not nn.Linear:
        raise InputError("model.head: this model's head is not a plain linear layer. Set model.head=dense.")
    if stock.weight.is_meta:
        codes = torch.empty(stock.weight.shape, dtype=torch.int8, device=device).random_(-127, 128)
        scales = torch.full((len(codes),), 0.0003, device=device)
    else:  # on the host, so that every machine gets the same codes
        codes, scales = (part.to(device) for part in quantize_rows(values_of(stock.weight)))
    head = Int8Head(
        codes, scales, None if stock.bias is None else _moved(stock.bias, hardware.dtype, device), hardware.dtype
    )
    model.set_output_embeddings(head)
    if embeddings.weight is not stock.weight:
        return set()
    model.set_input_embeddings(Int8Embedding(embeddings, head))
    return {embeddings}
