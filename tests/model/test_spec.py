"""The spec against what stock transformers really keeps and computes."""

import pytest
import tiny
import torch

from grpo_lite.model.source import skeleton
from grpo_lite.model.spec import Recurrence, read_spec


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.OTHERS, *tiny.TODAYS])
def test_state_and_sizes_are_those_of_the_stock_model(family):
    model = tiny.model(family)
    spec = read_spec(skeleton(model.config))
    assert spec == read_spec(model)
    assert spec.other + sum(spec.linear_sizes) == sum(parameter.numel() for parameter in model.parameters())
    cache = model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=True).past_key_values
    kept = [
        x
        for layer in cache.layers
        for x in (getattr(layer, name, None) for name in ("keys", "values"))
        if x is not None
    ]
    assert 3 * spec.state_per_token == sum(x.numel() for x in kept)


def test_windows_head_sizes_and_recurrent_layers():
    def layers(config):
        return [layer.mixer for layer in read_spec(skeleton(config)).layers]

    assert [mixer.window for mixer in layers(tiny.config("gemma3_text"))] == [6, None]
    assert [mixer.window for mixer in layers(tiny.config("mistral"))] == [7, 7]
    assert [mixer.window for mixer in layers(tiny.config("llama", sliding_window=7))] == [None, None]
    sliding = tiny.config("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1)
    assert [mixer.window for mixer in layers(sliding)] == [None, 9]
    assert layers(tiny.config("qwen2", hidden_size=512))[0].head_size == 128  # its config has no head_dim
    assert layers(tiny.config("lfm2"))[0] == Recurrence(channels=64, width=3)
    assert layers(tiny.config("qwen3_5_text"))[0] == Recurrence(2 * 2 * 8 + 4 * 16, 4, 4, 2, 8, 16)
    gemma = [(mixer.head_size, mixer.window, mixer.shares) for mixer in layers(tiny.config("gemma4_text"))]
    assert gemma == [(16, 6, None), (16, 6, None), (32, None, None), (16, 6, 1), (32, None, 2)]
