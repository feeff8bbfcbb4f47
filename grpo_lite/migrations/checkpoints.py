"""A checkpoint's `state.json` from formats 1 to 3, brought to the present form."""

from typing import Any

from grpo_lite.data.dataset import Dataset


def with_present_names(state: dict[str, Any]) -> dict[str, Any]:
    """Renames two keys, at any depth."""
    renamed = {"slab_bytes": "cache_bytes", "dense_copies": "dequantised_weights"}
    return {
        renamed.get(key, key): with_present_names(value) if isinstance(value, dict) else value
        for key, value in state.items()
    }


def prompt_sampler_state(state: dict[str, Any], dataset: Dataset, seed: int) -> dict[str, Any]:
    """Returns the prompt sampler's state, which formats 1 to 3 did not store whole.

    Those formats stored only a position. Their order was always the uniform one, so it tells the rows drawn.
    """
    if "prompt_sampler" in state:
        return state["prompt_sampler"]
    drawn = dataset.order(seed).take(0, state["position"])
    return {"position": state["position"], "drawn": [example.question for example in drawn]}
