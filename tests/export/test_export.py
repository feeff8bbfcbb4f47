import contextlib
import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from exports import HI, RENDERED, SYSTEM, gaps
from peft import PeftModel
from safetensors.torch import load_file

from grpo_lite.export import exporting, merging, verification

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize("kind", ["adapter", tiny.slow("merged")])
def test_the_cards_snippet_runs_and_carries_the_training_prompt(cli, train, kind):
    train()
    ((gap, effect),) = gaps(cli("export", "run", "--format", kind, "--out", "out").out)
    assert gap < 0.01 and effect > 0.1
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.apply_chat_template(HI, tokenize=False, add_generation_prompt=True) == RENDERED
    manifest = json.loads(Path("out/grpo_lite.json").read_bytes())
    assert (manifest["system"], manifest["stop_ids"], manifest["step"]) == (SYSTEM, [2], 4)
    card = Path("out/README.md").read_text(encoding="utf-8")
    assert "Held-out accuracy went" in card and "group_size: 4" in card
    snippet = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    if kind == "adapter":
        assert all(".lora_" in key for key in load_file("out/adapter_model.safetensors"))
    else:
        snippet = "import sys; sys.modules['peft'] = sys.modules['bitsandbytes'] = None\n" + snippet
        assert "quantization_config" not in json.loads(Path("out/config.json").read_bytes())
        assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.float16}
    done = subprocess.run([sys.executable, "-c", snippet], cwd="out", capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.strip(), done.stderr


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gemma2", "phi3"])
def test_merging_on_either_base(cli, train, family):
    train(family, "data.chat=false")
    ((near, effect),) = gaps(cli("export", "run", "--format", "merged", "--out", "seen").out)
    ((far, _),) = gaps(cli("export", "run", "--format", "merged", "--base", "original", "--out", "original").out)
    assert near < effect / 10 and far > 3 * near
    stock = (
        PeftModel.from_pretrained(tiny.model(family), "run/adapter", torch_device="cpu").merge_and_unload().state_dict()
    )
    for name, tensor in transformers.AutoModelForCausalLM.from_pretrained("original").state_dict().items():
        torch.testing.assert_close(tensor, stock[name].to(tensor.dtype))


def test_a_merge_that_did_nothing_cannot_pass(cli, train, monkeypatch):
    train()
    merge = exporting.Merge
    monkeypatch.setattr(exporting, "Merge", lambda model, lora, *rest: merge(model, {}, *rest))
    assert (
        "does not behave like the trained model"
        in cli("export", "run", "--format", "merged", "--out", "out", status=1).err
    )
    assert not list(Path().glob("*out*"))


def test_checkpoints_refusals_and_overwriting(cli, train, monkeypatch):
    train()
    cli("export", "run", "--checkpoint", "2", "--out", "out")
    weights = Path("out/adapter_model.safetensors")
    assert weights.read_bytes() == Path("run/checkpoints/step-000002", weights.name).read_bytes()
    assert "--force" in cli("export", "run", "--out", "out", status=2).err
    assert "step-000004" in cli("export", "run", "--checkpoint", "3", "--out", "new", status=2).err
    assert "not a run folder" in cli("export", "base", "--out", "new", status=2).err
    for source in ("run", "run/adapter", "base"):
        assert "Choose another --out" in cli("export", "run", "--out", source, "--force", status=2).err

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("out/notes.txt").touch()
    before = sorted(os.listdir("out"))
    with monkeypatch.context() as patch:
        patch.setattr(exporting, "write_tokenizer", full)
        assert "disk space" in cli("export", "run", "--format", "merged", "--out", "out", "--force", status=1).err
    assert sorted(os.listdir("out")) == before
    cli("export", "run", "--format", "merged", "--out", "out", "--force")
    assert Path("out/notes.txt").exists() and Path("out/model.safetensors").exists() and not weights.exists()

    shutil.move("base", "elsewhere")
    assert "base model is missing" in cli("export", "run", "--out", "new", status=2).err
    info = json.loads(Path("run/run.json").read_bytes())
    Path("run/run.json").write_text(json.dumps(info | {"finished": False}), encoding="utf-8")
    assert "unfinished" in cli("export", "run", "--out", "new", status=2).err
    cli("export", "run", "--checkpoint", "last", "--out", "new", sets=["model.name=elsewhere"])


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_exports_carry_the_int8_head_that_was_trained_against(cli, train, family):
    train(family, "model.head=int8", "model.quantization=none")
    expected = tiny.model(family)
    tiny.round_head(expected)
    for kind in ("adapter", "merged"):
        ((gap, effect),) = gaps(cli("export", "run", "--format", kind, "--out", kind).out)
        assert gap <= 0.002 and effect > 0.1
        snippet, names = re.search(r"```python\n(.*?)```", tiny.read(f"{kind}/README.md"), re.DOTALL)[1], {}
        with contextlib.chdir(kind):
            exec(snippet, names)
        head = names["model"].get_output_embeddings().weight.cpu()
        assert head.equal(expected.get_output_embeddings().weight.to(head.dtype))
        assert not head.equal(tiny.model(family).lm_head.weight.to(head.dtype))
    cli("export", "run", "--format", "merged", "--base", "original", "--out", "original")
    head = transformers.AutoModelForCausalLM.from_pretrained("original").lm_head.weight
    assert head.equal(tiny.model(family).lm_head.weight.half())


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("llama", "dense"),
        ("qwen2", "int8"),
        tiny.slow("gemma2", "int8"),
        tiny.slow("gemma4", "dense"),
        tiny.slow("qwen3_5", "dense"),
    ],
)
def test_a_large_model_is_merged_in_shards_and_checked_as_a_stream_to_the_same_result(
    cli, train, family, head, monkeypatch
):
    train(family, f"model.head={head}")

    def export(size):
        found = [cli("export", "run", "--format", kind, "--out", f"{size}-{kind}") for kind in ("adapter", "merged")]
        merged = type(tiny.model(family)).from_pretrained(f"{size}-merged").state_dict()
        return [value for printed in found for value in gaps(printed.out)[0]], merged

    small = export("small")
    monkeypatch.setattr(verification, "LARGE", 0)
    monkeypatch.setattr(merging, "SHARD_BYTES", 50_000)
    with monkeypatch.context() as patch:
        patch.setattr(verification.load, "load_for_inference", None)
        patch.setattr(verification, "checkpoint_class", None)
        large = export("large")
    assert large[0] == pytest.approx(small[0], abs=2e-4) and len(list(Path("large-merged").glob("*.safetensors"))) > 2
    torch.testing.assert_close(large[1], small[1], rtol=0, atol=0)

    merge = exporting.Merge
    monkeypatch.setattr(exporting, "Merge", lambda model, lora, *rest: merge(model, {}, *rest))
    assert "does not behave" in cli("export", "run", "--format", "merged", "--out", "out", status=1).err
