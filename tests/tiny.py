"""Tiny random models, and the stock PyTorch references that ours are compared with."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from grpo_lite.base.choices import RolloutPlan, UpdatePlan
from grpo_lite.base.hardware import Hardware
from grpo_lite.checks.startup import verify
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.policy import assemble
from grpo_lite.rollout.sampler import Sampler

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
BACKEND = "triton" if ON_GPU else "torch"
FIXTURES = Path(__file__).with_name("fixtures")
VOCABULARY = 320
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=2048,
    initializer_range=0.15,
    bos_token_id=None,
    eos_token_id=2,
    pad_token_id=0,
)
FAMILIES = {
    "llama": COMMON,
    "qwen2": COMMON | dict(tie_word_embeddings=True),
    "qwen3": COMMON | dict(head_dim=32),
    "mistral": COMMON | dict(sliding_window=7),
    "phi3": COMMON,
    "gemma2": COMMON
    | dict(head_dim=16, sliding_window=6, query_pre_attn_scalar=16, attn_logit_softcapping=1.5)
    | dict(final_logit_softcapping=2.0),
    "gpt2": dict(vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=4, initializer_range=0.15)
    | dict(bos_token_id=2, eos_token_id=2),
}
OTHERS = {
    "cohere": COMMON | dict(logit_scale=0.3),
    "granite": COMMON | dict(logits_scaling=4.0),
    "phi": COMMON,
    "bloom": dict(vocab_size=VOCABULARY, hidden_size=64, n_layer=2, n_head=4, initializer_range=0.15),
    "lfm2_moe": COMMON | dict(layer_types=["conv", "full_attention"], num_dense_layers=2),
}
SLIDING, FULL = "sliding_attention", "full_attention"
TODAYS = {
    "qwen3_5_text": COMMON
    | dict(num_hidden_layers=3, layer_types=["linear_attention", FULL, "linear_attention"], head_dim=32)
    | dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=16)
    | dict(
        rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[2, 1, 1])
    ),
    "lfm2": COMMON | dict(num_hidden_layers=3, layer_types=["conv", FULL, "conv"], block_auto_adjust_ff_dim=False),
    "gemma3_text": COMMON | dict(head_dim=16, query_pre_attn_scalar=16, sliding_window=6, layer_types=[SLIDING, FULL]),
    "gemma4_text": COMMON
    | dict(num_hidden_layers=5, layer_types=[SLIDING, SLIDING, FULL, SLIDING, FULL], num_kv_shared_layers=2)
    | dict(head_dim=16, global_head_dim=32, sliding_window=6, use_double_wide_mlp=True, final_logit_softcapping=4.0)
    | dict(hidden_size_per_layer_input=32, vocab_size_per_layer_input=VOCABULARY, initializer_range=0.08),
    "gemma4_unified_text": COMMON
    | dict(num_hidden_layers=3, layer_types=[SLIDING, SLIDING, FULL], attention_k_eq_v=True, sliding_window=6)
    | dict(head_dim=16, global_head_dim=32, num_global_key_value_heads=1, final_logit_softcapping=4.0)
    | dict(initializer_range=0.08),
    "ministral3": COMMON
    | dict(head_dim=16, max_position_embeddings=512)
    | dict(
        rope_parameters=dict(rope_type="yarn", rope_theta=1e4, factor=16.0, original_max_position_embeddings=32)
        | dict(beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3)
    ),
    "smollm3": COMMON | dict(num_hidden_layers=4),
    "granitemoehybrid": COMMON
    | dict(layer_types=["attention"] * 2, num_local_experts=0, num_experts_per_tok=0, shared_intermediate_size=128)
    | dict(position_embedding_type="rope", tie_word_embeddings=True, attention_multiplier=0.125, mamba_n_heads=8)
    | dict(embedding_multiplier=3.0, residual_multiplier=0.6, logits_scaling=2.0),
    "phi4_mini": COMMON
    | dict(tie_word_embeddings=True, original_max_position_embeddings=512)
    | dict(
        rope_parameters=dict(rope_type="longrope", rope_theta=1e4, partial_rotary_factor=0.75)
        | dict(short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5], long_factor=[4.0] * 6)
    ),
}
TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
WRAPPERS = {  # the family of the text model, and the rest of the config
    "qwen3_5": (
        "qwen3_5_text",
        dict(vision_config=dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64)),
    ),
    "gemma3": ("gemma3_text", dict(vision_config=TOWER | dict(image_size=32), mm_tokens_per_image=4)),
    "gemma4": (
        "gemma4_text",
        dict(
            vision_config=TOWER | dict(num_key_value_heads=2, head_dim=16, position_embedding_size=16),
            audio_config=None,
        ),
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        dict(
            vision_config=dict(patch_size=2, mm_embed_dim=32, mm_posemb_size=16, output_proj_dims=32), audio_config={}
        ),
    ),
    "mistral3": (
        "ministral3",
        dict(vision_config=TOWER | dict(model_type="pixtral", head_dim=16), tie_word_embeddings=False),
    ),
}


def slow(*values):
    """A rarer case of a parametrised test, which only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(cases, *common):
    return [case if case in common else slow(case) for case in cases]


def falling_back(*values):
    return pytest.param(*values, marks=pytest.mark.falls_back)


def config(family="llama", **changes):
    if family in WRAPPERS:
        text, rest = copy.deepcopy(WRAPPERS[family])
        return transformers.AutoConfig.for_model(family, text_config=config(text, **changes), **rest)
    settings = copy.deepcopy((FAMILIES | OTHERS | TODAYS)[family]) | changes
    return transformers.AutoConfig.for_model("phi3" if family == "phi4_mini" else family, **settings)


def model(family="llama", **changes):
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText if family in WRAPPERS else transformers.AutoModelForCausalLM
    made = kind.from_config(config(family, **changes), attn_implementation="eager")
    for name, tensor in made.state_dict().items():
        if tensor.ndim == 1:  # biases and norms: left at 0 and 1, a decoder that ignored them would pass
            tensor += 0.2 * torch.randn_like(tensor)
        if "embed_tokens" in name and tensor.ndim == 2:  # the padding's row begins at 0
            tensor[0] = tensor[-1].flip(0)
        if name.endswith("A_log"):  # from a slow decay to a fast one, so that the state matters
            tensor.copy_(torch.linspace(-5, 2, len(tensor)))
    return made.eval()


def verified(policy):
    return verify(policy, list(range(5, 29)), 64, RolloutPlan(4, 2, 64, 2**30), UpdatePlan(0, 16, 0))


def policy(base=None, nf4=False, dtype=torch.float32, backend=BACKEND, trained=True, graphs=ON_GPU, **placing):
    """Our policy on a copy of `base`, checked as at start-up, with an adapter that has an effect.

    On a GPU it uses Triton and CUDA graphs. fp32 lets a test compare exactly; `test_shipped_setting.py` has 16 bits.
    """
    made = assemble(
        copy.deepcopy(base or model()), Hardware(DEVICE, dtype, backend, graphs), LoraSpec(4, 8), nf4, **placing
    )
    made = verified(made)
    if trained:
        generator = torch.Generator().manual_seed(1)
        for key, view in made.adapter.named(made.adapter.weights).items():
            if "lora_B" in key:
                view.copy_(0.1 * torch.randn(view.shape, generator=generator))
    return made


def round_head(base):
    """To the values of `model.head: int8`, by the formula: 255 even steps over each row's range."""
    head = base.get_output_embeddings().weight.data
    step = head.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    head.copy_((head / step).round() * step)


def sample(policy, requests, params, plan):
    return Sampler(policy).sample(requests, params, plan).groups


def stock(base, ours):
    """`base` under stock PEFT, with the adapter of our policy."""
    lora = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", fan_in_fan_out=base.config.model_type == "gpt2")
    wrapped = get_peft_model(base if hasattr(base, "hf_quantizer") else copy.deepcopy(base).to(DEVICE), lora)
    assert trainable(wrapped).keys() == ours.adapter.trained.keys()
    for key, parameter in trainable(wrapped).items():
        parameter.data.copy_(ours.adapter.trained[key])
    return wrapped.eval()


def in_nf4(folder, dtype):
    """The model in `folder`, as transformers and bitsandbytes quantise and run it."""
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    options = {"attn_implementation": "eager", "device_map": {"": DEVICE}, "dtype": dtype}
    quantised = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4, **options)
    for module in quantised.modules():
        module.support_avx512bf16_for_cpu = False
    return quantised


def trainable(wrapped):
    return {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter
        for name, parameter in wrapped.named_parameters()
        if "lora_" in name
    }


def tokenizer(words=None):
    """`words` is a regular expression to split by."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if words:
        steps = pre_tokenizers.Split(Regex(words), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
        core.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(
        ["What is the answer to this question? The user and the assistant think it over."], trainer
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=TEMPLATE
    )


def save_model(folder, family="llama", **changes):
    model(family, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


# With these, a random model's completions end after very different numbers of tokens.
UNEVEN_LENGTHS = "rollout.max_new_tokens=40", "rollout.stop=[a, b, c, d]"


def first_looks():
    """Writes data on which a random model is sometimes right, and returns settings under which groups grow."""
    rows = ({"question": f"Name a digit, {n}.", "answer": list("0123456789")} for n in range(40))
    write("digits.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    data = "data.train=digits.jsonl", "data.list_answers=any"
    return *UNEVEN_LENGTHS, *data, "rewards=[numeric_answer]", "rollout.group_size=8"


def write_project(folder, model_dir):
    rows = [{"question": f"What is {n} + 1?", "answer": f"Add one.\n#### {n + 1}"} for n in range(30)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    (folder / "mine.py").write_text(
        "def letters(completions, **kwargs):\n"
        "    return [sum(c.isascii() and c.isalpha() for c in text) / 10 for text in completions]\n",
        encoding="utf-8",
    )
    (folder / "recipe.yaml").write_text(
        f"""
model: {{name: {json.dumps(str(model_dir))}}}
lora: {{rank: 4, alpha: 8}}
data: {{train: rows.jsonl, max_prompt_tokens: 64}}
rewards: [numeric_answer, "mine.py:letters"]
rollout: {{group_size: 4, max_new_tokens: 8}}
train: {{steps: 4, prompts_per_step: 3, learning_rate: 1e-2, warmup_steps: 1, save_every: 2}}
eval: {{limit: 4, max_new_tokens: 8, also: {{general: null}}}}
""",
        encoding="utf-8",
    )
    return folder


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def read(path):
    return Path(path).read_text(encoding="utf-8")


def snapshot(folder):
    return {
        path: path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def adapter_of(run):
    return torch.cat([t.flatten() for _, t in sorted(load_file(f"{run}/adapter/adapter_model.safetensors").items())])


def lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


@torch.no_grad()
def stock_logprobs(stock, groups):
    """Of the tokens that the model chose, from one forward over each whole transcript."""
    found = []
    for group in groups:
        for completion in group.completions:
            ids = torch.tensor([[*group.prompt, *completion.tokens]], device=DEVICE)
            logp = stock(input_ids=ids).logits[0, :-1].float().log_softmax(-1).gather(-1, ids[0, 1:, None])
            found += logp[len(group.prompt) - 1 :, 0][completion.mask].tolist()
    return found
