"""Checkpoints: a PEFT adapter folder, plus the optimizer and the trainer's state. Safetensors and JSON, no pickle."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from grpo_lite.migrations.checkpoints import with_present_names
from grpo_lite.model.adapter_files import CONFIG, WEIGHTS, read_tensors, write_adapter
from grpo_lite.model.policy import Policy
from grpo_lite.run.files import digest, discard, to_json, whole_folder
from grpo_lite.run.folder import RunFolder

STATE, TENSORS, SUMS = "state.json", "optimizer.safetensors", "sha256.json"
FILES = (CONFIG, WEIGHTS, STATE, TENSORS)


@dataclass(frozen=True)
class Checkpoint:
    state: dict[str, Any]
    tensors: dict[str, dict[str, Tensor]]  # by kind, then by layer


def write_policy(folder: Path, policy: Policy, base: str, revision: str | None) -> None:
    write_adapter(folder, policy.adapter.trained, policy.adapter.spec, policy.model, base, revision)


def write(run: RunFolder, saved: Checkpoint, policy: Policy, base: str, revision: str | None) -> None:
    """Writes a checkpoint. The adapter's weights come from `policy`."""
    tensors = {f"{kind}/{key}": tensor for kind, named in saved.tensors.items() for key, tensor in named.items()}
    with whole_folder(run.checkpoint_path(saved.state["step"]), run.set_aside) as folder:
        write_policy(folder, policy, base, revision)
        save_file(tensors, folder / TENSORS)
        (folder / STATE).write_text(to_json(saved.state, indent=2), encoding="utf-8")
        sums = {file.name: digest(file) for file in sorted(folder.iterdir())}
        (folder / SUMS).write_text(to_json(sums, indent=2), encoding="utf-8")


def damage(path: Path) -> str | None:
    """Returns what is wrong with the checkpoint's files, if anything."""
    try:
        sums = json.loads((path / SUMS).read_bytes())
        return next((f"{name} has changed" for name in FILES if digest(path / name) != sums[name]), None)
    except OSError as error:
        return f"{Path(error.filename).name} cannot be read"
    except (ValueError, KeyError, TypeError):
        return f"{SUMS} cannot be read"


def read(path: Path) -> Checkpoint:
    tensors = {"weights": read_tensors(path)}
    for name, tensor in load_file(path / TENSORS).items():
        kind, _, key = name.partition("/")
        tensors.setdefault(kind, {})[key] = tensor
    return Checkpoint(with_present_names(json.loads((path / STATE).read_bytes())), tensors)


def prune(run: RunFolder, path: Path) -> None:
    """Deletes a checkpoint or an adapter that is no longer wanted, or sets it aside if someone added files to it."""
    if {file.name for file in path.iterdir()} <= {*FILES, SUMS}:
        discard(path)
    else:
        run.set_aside(path)


def began_with_another(run: RunFolder, adapter: Path) -> bool:
    """Whether the run began with another adapter than this.

    Format 1 kept no hash of its starting adapter, but each checkpoint has a copy of it as the reference.
    """
    path = next((path for path in reversed(run.checkpoints().values()) if not damage(path)), None)
    if path is None or not (adapter / WEIGHTS).is_file():
        return False
    reference, tensors = read(path).tensors.get("reference", {}), read_tensors(adapter)
    return reference.keys() != tensors.keys() or any(not tensors[key].float().equal(reference[key]) for key in tensors)
