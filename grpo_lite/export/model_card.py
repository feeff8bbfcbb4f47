"""An export's model card. Cards get published, so it holds no secret and no path of this machine."""

import os
import re
from pathlib import Path
from typing import Any

import jinja2

from grpo_lite.base.redaction import redact
from grpo_lite.recipe import Recipe, strict_yaml
from grpo_lite.recipe.sharing import shareable
from grpo_lite.report.verdict import verdict
from grpo_lite.run import recipe_changes, results
from grpo_lite.run.folder import EVALUATIONS, RunFolder


def base_reference(name: str, out: Path) -> str:
    """Returns how an export names its base: a Hub name, a path within the working folder as seen from `out`, or a bare
    name.
    """
    if not os.path.isdir(name):
        return name
    base, out, project = Path(name).resolve(), out.resolve(), Path.cwd().resolve()
    # From above the home folder, a path would spell out its owner's name.
    if base.is_relative_to(project) and out.is_relative_to(project) and project not in Path.home().resolve().parents:
        return Path(os.path.relpath(base, out)).as_posix()
    return Path(name).name


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>#|&!~$])", r"\\\1", " ".join(text.split()))


def write_model_card(
    path: Path, run: RunFolder, recipe: Recipe, kind: str, step: int, base: str, picked: bool, **details: Any
) -> None:
    name, local = run.path.resolve().name, os.path.isdir(recipe.model.name)
    stages = {
        "SFT": results.comparison(run.cold_start.read(EVALUATIONS)),
        "GRPO": results.comparison(run.read(EVALUATIONS), step, picked) if step else None,
    }
    front_matter: dict[str, Any] = {"tags": ["grpo", "grpo-lite"], "pipeline_tag": "text-generation"}
    front_matter["library_name"] = {"adapter": "peft", "merged": "transformers", "gguf": "gguf"}[kind]
    if not local:
        front_matter["base_model"] = base
    settings = strict_yaml.dump(shareable(run.recorded_recipe()))
    template = Path(__file__).with_suffix(".md.jinja").read_text(encoding="utf-8")
    text = jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        front_matter=strict_yaml.dump(front_matter),
        name=name,
        ollama_name=re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:80] or "model",
        kind=kind,
        cold_start=recipe.sft is not None,
        step=step,
        base=base,
        base_title=Path(recipe.model.name).name if local else base,
        local=local,
        revision=recipe.model.revision,
        verdicts=[f"{stage}: " * bool(recipe.sft) + verdict(x).replace("`", "") for stage, x in stages.items() if x],
        is_evaluated=bool(stages["GRPO" if step else "SFT"]),
        changed_later=any(change["step"] >= step for change in run.info().get("changes", ())),
        changes=[recipe_changes.in_words(change) for change in run.info().get("changes", ())],
        recipe=settings,
        fence="`" * max(4, *(len(ticks) + 1 for ticks in re.findall("`*", settings))),
        literal=ascii,
        markdown=_markdown,
        **details,
    )
    path.write_text(redact(text), encoding="utf-8")
