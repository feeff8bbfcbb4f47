"""An export's model card."""

import os
from pathlib import Path
from typing import Any

import jinja2

from grpo_lite.recipe import Recipe, strict_yaml
from grpo_lite.run import gain
from grpo_lite.run.folder import EVALUATIONS, RunFolder


def _without_folders(value: Any) -> Any:
    """Cards get published, and paths name their owner's machine."""
    if isinstance(value, dict):
        return {key: _without_folders(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_folders(inner) for inner in value]
    is_path = isinstance(value, str) and os.path.isabs(value) and os.path.exists(os.path.dirname(value))
    return os.path.basename(value) if is_path and os.path.dirname(value) != os.sep else value


def write_card(path: Path, run: RunFolder, recipe: Recipe, kind: str, step: int, **details: Any) -> None:
    evaluations = [entry for entry in run.read(EVALUATIONS) if entry["step"] in (0, step)]
    front_matter: dict[str, Any] = {"tags": ["grpo", "grpo-lite"], "pipeline_tag": "text-generation"}
    front_matter["library_name"] = {"adapter": "peft", "merged": "transformers", "gguf": "gguf"}[kind]
    if not os.path.isdir(recipe.model.name):
        front_matter["base_model"] = recipe.model.name
    template = Path(__file__).with_suffix(".md.jinja").read_text(encoding="utf-8")
    text = jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        front_matter=strict_yaml.dump(front_matter),
        name=run.path.resolve().name,
        kind=kind,
        step=step,
        base=recipe.model.name,
        revision=recipe.model.revision,
        max_new_tokens=recipe.rollout.max_new_tokens,
        verdict=gain.verdict(gain.compare(evaluations)) if len(evaluations) == 2 else None,
        recipe=strict_yaml.dump(_without_folders(recipe.model_dump(mode="json", exclude_none=True))),
        literal=ascii,
        **details,
    )
    path.write_text(text, encoding="utf-8")
