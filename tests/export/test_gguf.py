"""GGUF files in the real llama.cpp, and their Modelfile in the real Ollama."""

import json
import os
import re
import shutil
from pathlib import Path

import gguf
import pytest
import real_ollama
import scripts
import tiny
import torch
import transformers
from exports import HI, RENDERED, gaps
from transformers.models.qwen3_5 import tokenization_qwen3_5

import grpo_lite
from grpo_lite.export import gguf_architectures, llama_cpp

pytestmark = pytest.mark.usefixtures("project")

needs_llama_cpp = pytest.mark.skipif(not llama_cpp.find_server(), reason="llama.cpp's llama-server is not on the PATH")
needs_ollama = pytest.mark.skipif(not real_ollama.PROGRAM, reason="Ollama is not on the PATH")
SHORT_RUN = "train.steps=2", "train.prompts_per_step=2", "train.learning_rate=3e-2", "eval.limit=0"
LLAMA_3 = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)


CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]X[\p{Ll}\p{Lm}\p{Lo}\p{M}]Y"
LOWER, UPPER = CASED.replace("X", "*").replace("Y", "+"), CASED.replace("X", "+").replace("Y", "*")
SHORT, REST = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_WORDS = SHORT + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}" + REST.replace("/", "")
# With each family's kind of tokenizer.
MODELS = {
    "llama": (None, {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 32}}),
    "qwen2": (None, {}),
    "qwen3": (None, {}),
    "qwen3_5": (tokenization_qwen3_5.PRETOKENIZE_REGEX, {"linear_key_head_dim": 16}),
    "lfm2": (LLAMA_WORDS, {}),
    "smollm3": (LLAMA_WORDS, {}),
    "granitemoehybrid": (LLAMA_WORDS, {}),
    "mistral3": (rf"{LOWER}|{UPPER}|\p{{N}}{REST}", {}),
    "phi4_mini": (rf"{LOWER}{SHORT}?|{UPPER}{SHORT}?|\p{{N}}{{1,3}}{REST}", {}),
    "gemma3": ("gemma", {}),
    "gemma4": ("gemma", {}),
    "gemma4_unified": ("gemma", {}),
}


def gemma_tokenizer():
    pieces = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("a", "n"), ("t", "h"), ("i", "s"), ("▁", "is")]
    pieces += [*"▁theanis\n", *map("".join, merges)]
    special = dict(
        pad_token=pieces[0], eos_token=pieces[2], bos_token=None, mask_token=None, extra_special_tokens=pieces[1:2]
    )
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    return transformers.GemmaTokenizer(vocabulary, merges, chat_template=tiny.TEMPLATE, **special)


@needs_llama_cpp
@pytest.mark.parametrize("family", tiny.slow_except(MODELS, "llama", "qwen2", "qwen3_5", "granitemoehybrid"))
def test_gguf_matches_in_llama_cpp(cli, train, family):
    words, changes = MODELS[family]
    sets = ["lora.targets=[q_proj, v_proj, up_proj, per_layer_projection]"] if family == "gemma4" else []
    train(
        family, *SHORT_RUN, *sets, tokenizer=gemma_tokenizer() if words == "gemma" else tiny.tokenizer(words), **changes
    )
    f16, q8, lora = gaps(cli("export", "run", "--format", "gguf", "--out", "out").out)
    assert f16[0] < 0.02 and lora[0] < 0.02 and q8[0] < q8[1] / 3
    assert sorted(os.listdir("out")) == [
        "Modelfile",
        "README.md",
        "grpo_lite.json",
        "lora.gguf",
        "model-f16.gguf",
        "model-q8_0.gguf",
    ]
    tokenizer, text = transformers.AutoTokenizer.from_pretrained("base"), "It's  12345 é✓\n\n the answer<|im_end|>"
    with llama_cpp.serving(Path("out/model-f16.gguf"), 256) as server:
        assert server.post("/apply-template", messages=HI)["prompt"] == RENDERED
        assert server.tokenize(text) == tokenizer(text)["input_ids"]


@needs_llama_cpp
def test_unpermuted_llama_weights_are_caught(cli, train, monkeypatch):
    train()
    monkeypatch.setattr(gguf_architectures.Llama, "order", lambda self, name: None)
    assert "does not behave" in cli("export", "run", "--format", "gguf", "--out", "out", status=1).err


def test_gguf_says_when_it_was_not_checked(cli, train, monkeypatch):
    train()
    monkeypatch.setattr(llama_cpp, "find_server", lambda: None)
    assert "were not checked" in cli("export", "run", "--format", "gguf", "--out", "out").out


def test_other_architectures_and_tokenizers_are_pointed_to_merged(cli, train):
    train("gpt2")
    assert "gpt2. Use --format merged" in cli("export", "run", "--format", "gguf", "--out", "out", status=2).err
    shutil.rmtree("run")
    tiny.save_model("base")
    spec = json.loads(Path("base/tokenizer.json").read_bytes()) | {"pre_tokenizer": {"type": "Whitespace"}}
    Path("base/tokenizer.json").write_text(json.dumps(spec), encoding="utf-8")
    cli("train", "recipe.yaml", "--out", "run", sets=["model.name=base", "train.steps=1", "eval.limit=0"])
    assert "another. Use --format merged" in cli("export", "run", "--format", "gguf", "--out", "out", status=2).err


@needs_llama_cpp
def test_gguf_carries_an_int8_head(cli, train):
    train("qwen2", "model.head=int8")
    f16, _, lora = gaps(cli("export", "run", "--format", "gguf", "--out", "out").out)
    assert f16[0] < 0.01 and lora[0] < 0.01


@needs_llama_cpp
def test_q4_k_m_is_made_by_llama_quantize_and_its_gap_is_reported(cli, train, monkeypatch):
    train("qwen3", *SHORT_RUN, hidden_size=256, intermediate_size=256, initializer_range=0.05)
    f16, q8, _, q4 = gaps(cli("export", "run", "--format", "gguf", "--quantize", "q4_k_m", "--out", "out").out)
    assert f16[0] < q8[0] < q4[0] < q4[1]
    assert "Q4_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader("out/model-q4_k_m.gguf").tensors}
    assert tiny.read("out/Modelfile").startswith("FROM ./model-q4_k_m.gguf")
    monkeypatch.setattr(llama_cpp, "find_quantizer", lambda: None)
    assert (
        "Install llama.cpp"
        in cli("export", "run", "--format", "gguf", "--quantize", "q4_k_m", "--out", "b", status=2).err
    )


@needs_llama_cpp
@pytest.mark.parametrize("log_is_lost", [False, True])
def test_a_llama_cpp_that_is_too_old_for_the_family_is_no_failure(cli, train, monkeypatch, log_is_lost):
    train("lfm2", *SHORT_RUN)
    if log_is_lost:  # as when llama-server exits before its logging thread has had a turn
        monkeypatch.setattr(llama_cpp, "find_server", lambda: shutil.which("false"))
    monkeypatch.setitem(gguf.MODEL_ARCH_NAMES, gguf.MODEL_ARCH.LFM2, "lfm99")
    assert "does not know lfm99" in cli("export", "run", "--format", "gguf", "--out", "out").out


@needs_llama_cpp
def test_no_lora_file_is_written_that_llama_cpp_would_apply_in_part(cli, train):
    train("gemma4_text", *SHORT_RUN, tokenizer=gemma_tokenizer())
    printed = cli("export", "run", "--format", "gguf", "--out", "out").out
    assert "no lora.gguf" in printed and "export matches" in printed and not Path("out/lora.gguf").exists()


THINKING = tiny.TEMPLATE + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"


@needs_ollama
@pytest.mark.parametrize("family", ["qwen3"])
def test_ollama_gets_the_training_prompt_and_gives_the_trained_log_probs(cli, train, family, monkeypatch):
    tiny.write("thinking.jinja", THINKING)
    words, changes = MODELS[family]
    sets = (
        "model.chat_template=thinking.jinja",
        "data.chat_template_kwargs={enable_thinking: false}",
        "rollout.stop=</a>",
    )
    tokenizer = gemma_tokenizer() if words == "gemma" else tiny.tokenizer(words)
    train(family, *SHORT_RUN, *sets, "rollout.min_p=0.01", "rollout.max_new_tokens=4", tokenizer=tokenizer, **changes)
    monkeypatch.setattr(llama_cpp, "find_server", lambda: None)
    cli("export", "run", "--format", "gguf", "--out", "out")
    text = tiny.read("out/Modelfile")
    assert "<think></think>" in text and 'stop "</a>"' in text and "min_p 0.01" in text

    questions = [f"What is {n} + 1?" for n in range(4)]
    with grpo_lite.load("run", overrides=["runtime.device=cpu"]) as model:
        prompts = [model._open().from_prompt(question).tokens for question in questions]
    cli("export", "run", "--format", "merged", "--out", "merged")

    def gap(answer, prompt, folder):
        """Compares the likeliest first tokens' log-probs, since a random model's greedy replies turn on near ties."""
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logprobs = stock(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).tolist()
        ours = {tokenizer.decode([token]): logprob for token, logprob in enumerate(logprobs)}
        whole_characters = [x for x in answer["logprobs"][0]["top_logprobs"] if "\ufffd" not in x["token"]]
        return max(abs(x["logprob"] - ours[x["token"]]) for x in whole_characters)

    def same_prompt(answer, prompt):
        """`context` is prompt and reply tokenised together, so the prompt's last token may have joined the reply."""
        return answer["prompt_eval_count"] == len(prompt) and answer["context"][: len(prompt) - 1] == prompt[:-1]

    with real_ollama.serving("out") as ask:
        answers = [ask(question, 4, logprobs=True, top_logprobs=8) for question in questions]
    assert all(map(same_prompt, answers, prompts))
    for answer, prompt in zip(answers, prompts):
        assert gap(answer, prompt, "merged") < 0.2 < gap(answer, prompt, "base")  # Ollama runs the 8-bit file

    tiny.write("out/Modelfile", text.replace("<think></think>", ""))
    with real_ollama.serving("out") as ask:
        assert not same_prompt(ask(questions[0], 4), prompts[0])


@needs_ollama
@pytest.mark.slow
def test_ollama_gives_the_trained_models_whole_replies_and_ends_them(cli, train, monkeypatch):
    """The model learns its replies by heart, so that they turn on no near tie."""
    replies = {"Sky?": "blue, blue", "Grass?": "green", "Crème?": "café"}
    tiny.write("shown.jsonl", "\n".join(json.dumps({"prompt": x, "completion": y}) for x, y in replies.items()))
    sft = "sft={data: shown.jsonl, epochs: 80, learning_rate: 1e-2}"
    train(
        "qwen3",
        sft,
        "lora.rank=16",
        "train.steps=1",
        "train.learning_rate=1e-6",
        "rollout.max_new_tokens=16",
        "eval.limit=0",
    )
    monkeypatch.setattr(llama_cpp, "find_server", lambda: None)
    cli("export", "run", "--format", "gguf", "--out", "out")
    with grpo_lite.load("run", overrides=["runtime.device=cpu"]) as model:
        assert model.generate(list(replies)) == list(replies.values())
    with real_ollama.serving("out") as ask:
        answers = [ask(question, 16) for question in replies]
    assert [(x["response"], x["done_reason"]) for x in answers] == [(reply, "stop") for reply in replies.values()]


@needs_ollama
@pytest.mark.parametrize("template", ["qwen2_5", tiny.slow("smollm2"), tiny.slow("mistral_medium_3_5")])
def test_ollama_renders_calls_and_results_as_training_did(cli, train, template, monkeypatch):
    tiny.write("tools.py", scripts.TOOLS)
    sets = [f"model.chat_template={scripts.TEMPLATES / template}.jinja", "rollout.tools=[tools.py:add]"]
    sets += ["rewards=[numeric_answer]"]
    train("qwen2", *SHORT_RUN, *sets, "train.steps=1", "data.max_prompt_tokens=1900", "rollout.tool_processes=1")
    monkeypatch.setattr(llama_cpp, "find_server", lambda: None)
    cli("export", "run", "--format", "gguf", "--out", "out")
    calls = [
        {"type": "function", "function": {"name": "add", "arguments": {"a": n, "b": 'x < "é" &\n', "Z": 0}}}
        for n in (1, 2)
    ]
    results = [{"role": "tool", "content": text} for text in ("3", "4")]
    messages = [
        *HI,
        {"role": "assistant", "content": "" if "mistral" in template else "Hm.", "tool_calls": calls},
        *results,
    ]
    with grpo_lite.load("run", overrides=["runtime.device=cpu"]) as model:
        prompter = model._open().prompter
    tag = re.search(r"{{ if [^}]*\.ToolCalls }}([^{]*)", tiny.read("out/Modelfile"))[1]  # by which Ollama finds calls
    assert tag.strip() and tag in prompter.render(messages)
    with real_ollama.serving("out") as ask:
        for chat in (messages, [*messages, {"role": "assistant", "content": "7"}, *HI]):
            answer = ask(chat, 1, tools=prompter.tools, _debug_render_only=True)
            assert answer["_debug_info"]["rendered_template"] == prompter.render(chat)
