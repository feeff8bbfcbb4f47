"""Reading a checkpoint one tensor at a time, against transformers' own loader."""

import json
import weakref

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from grpo_lite import InputError
from grpo_lite.base.hardware import Hardware
from grpo_lite.model import files
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.files import is_unread, read_model, values_of
from grpo_lite.model.policy import assemble


def assert_reads_as_stock(folder, unread):
    ours, stock = read_model(str(folder), None), transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    assert is_unread(ours) == unread and not ours.training
    read = {name: values_of(parameter) for name, parameter in ours.named_parameters()} | dict(ours.named_buffers())
    expected = dict(stock.named_parameters()) | dict(stock.named_buffers())
    torch.testing.assert_close(read, expected, rtol=0, atol=0)


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.OTHERS])
@pytest.mark.parametrize("shard", ["1GB", "60KB"])
def test_every_family_reads_as_in_transformers(family, shard, tmp_path):
    tiny.model(family).bfloat16().save_pretrained(tmp_path, max_shard_size=shard)
    assert_reads_as_stock(tmp_path, unread=True)


def test_the_config_decides_the_dtype_as_in_transformers(tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {key: 1.001 * tensor.float() for key, tensor in tensors.items()})
    assert_reads_as_stock(tmp_path, unread=True)


def test_a_config_that_ties_what_the_file_keeps_apart_is_left_to_transformers(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    config = json.loads(tiny.read(tmp_path / "config.json")) | {"tie_word_embeddings": True}
    tiny.write(tmp_path / "config.json", json.dumps(config))
    assert_reads_as_stock(tmp_path, unread=False)


def test_other_names_and_other_file_formats_are_left_to_transformers(tmp_path):
    tiny.model("gpt2").save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {key.removeprefix("transformer."): x for key, x in tensors.items()})
    assert_reads_as_stock(tmp_path, unread=False)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_reads_as_stock(tmp_path, unread=False)


def test_a_missing_tensor_or_a_cut_file_is_named(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {key: x for key, x in tensors.items() if key != "model.norm.weight"})
    with pytest.raises(InputError, match="no weights for model.norm.weight"):
        read_model(str(tmp_path), None)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot load the weights"):
        read_model(str(tmp_path), None)


def test_loading_holds_one_linear_layer_at_a_time(tmp_path, monkeypatch):
    tiny.model(num_hidden_layers=4).save_pretrained(tmp_path)
    read, alive, most = files.Stored.read, weakref.WeakSet(), []

    def counted(stored, dtype=None):
        tensor = read(stored, dtype)
        if "proj" in stored.key:
            alive.add(tensor.untyped_storage())
        most.append(len(alive))
        return tensor

    monkeypatch.setattr(files.Stored, "read", counted)
    assemble(read_model(str(tmp_path), None), Hardware(tiny.DEVICE, torch.float32), LoraSpec(), nf4=True)
    assert len(most) == 4 * 9 + 3 and max(most) == 1
