"""Scoring with a model that is too large to hold: each module's weights exist, in fp32, only while it runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from grpo_lite.model.adapter_files import lora_keys
from grpo_lite.model.packing import Tokens
from grpo_lite.model.source import find_linears, per_layer_embeddings
from grpo_lite.model.wrappers import renamed

BATCH_TOKENS = 3000  # a pass reads every weight, so passes are few; their activations still have to be small


def stream(model: Any, values: Callable[[str, Tensor], Tensor]) -> Any:
    """Makes `model` fetch each parameter through `values(name, parameter)` for as long as its module runs."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    stored: dict[Tensor, Tensor] = {}
    for parameter, name in names.items():
        if parameter.ndim == 3 and parameter.shape[1] == 1:  # a short convolution's, which is read without a call
            parameter.data = values(name, parameter).float()

    def fetch(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        for parameter in module.parameters(recurse=False):
            tensor = values(names[parameter], parameter)
            if module is per_layer_embeddings(model):  # in fp32 the whole table can be 11 GB
                rows, places = torch.cat((args[0].flatten(), torch.arange((module.padding_idx or 0) + 1))).unique(
                    return_inverse=True
                )
                tensor, args = tensor[rows], (places[: args[0].numel()].view_as(args[0]),)
            stored[parameter], parameter.data = parameter.data, tensor.float()
        return args

    def put_back(module: nn.Module, *_: object) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = stored.pop(parameter)

    for module in model.modules():
        module.register_forward_pre_hook(fetch)
        module.register_forward_hook(put_back)
    return model


def add_adapter(model: Any, lora: Mapping[str, Tensor], scale: float) -> None:
    """Adds the adapter's output beside each layer's, as the formula has it."""
    lora = renamed(lora, lora_keys(find_linears(model)))
    for layer in {key.rsplit(".", 2)[0] for key in lora}:
        a, b = (lora[f"{layer}.lora_{side}.weight"].float() for side in "AB")

        def add(_: nn.Module, inputs: tuple[Tensor], output: Tensor, a: Tensor = a, b: Tensor = b) -> Tensor:
            return output + scale * inputs[0] @ a.t() @ b.t()

        model.get_submodule(layer).register_forward_hook(add)


def logprobs(model: Any, sequences: Sequence[tuple[Tokens, Tokens]]) -> Tensor:
    """Returns the log-probs of each completion's tokens after its prompt, from transformers' own forward pass."""
    targets = torch.tensor([token for _, completion in sequences for token in completion])
    return _logits(model, sequences).log_softmax(-1).gather(-1, targets[:, None])[:, 0]


@torch.no_grad()
def _logits(model: Any, sequences: Sequence[tuple[Tokens, Tokens]]) -> Tensor:
    size = max(1, BATCH_TOKENS // max(len(prompt) + len(completion) for prompt, completion in sequences))
    return torch.cat([_batch_logits(model, sequences[at : at + size]) for at in range(0, len(sequences), size)])


def _batch_logits(model: Any, batch: Sequence[tuple[Tokens, Tokens]]) -> Tensor:
    """Returns the logits for one padded batch.

    Padding comes last, where no real token sees it. The head gets only the states that predict a completion.
    """
    width = max(len(prompt) + len(completion) for prompt, completion in batch)
    ids = torch.tensor(
        [[*prompt, *completion, *[0] * (width - len(prompt) - len(completion))] for prompt, completion in batch]
    )
    wanted = torch.zeros_like(ids, dtype=torch.bool)
    for row, (prompt, completion) in zip(wanted, batch):
        row[len(prompt) - 1 : len(prompt) - 1 + len(completion)] = True
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][wanted][None]):
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0].float()
