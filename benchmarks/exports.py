"""Held-out accuracy of every export of a run, each in the software that its users run, given the bare question.

python -m benchmarks.exports runs/quickstart
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from grpo_lite import load
from grpo_lite.export import llama_cpp
from grpo_lite.export.verification import load_with_peft
from grpo_lite.rewards import numeric_answer
from grpo_lite.run.folder import RunFolder
from grpo_lite.task.load import open_task


def stock_replies(model, folder: Path, chats: list, new_tokens: int) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    settings = transformers.GenerationConfig.from_pretrained(folder, max_new_tokens=new_tokens)
    output = model.generate(**inputs, generation_config=settings)
    return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main(run: Path) -> None:
    recipe = RunFolder(run).recipe()
    with open_task(recipe) as checked:
        examples, new_tokens = checked.dataset.eval, recipe.rollout.max_new_tokens
    chats = [[{"role": "user", "content": example.row.prompt}] for example in examples]

    def show(name: str, replies: list[str]) -> None:
        print(
            f"{name}: {sum(numeric_answer(replies, [e.row.answer for e in examples])) / len(examples):.0%}", flush=True
        )

    scores = json.loads((run / "eval.json").read_bytes())["after"]
    trained = scores.get("accuracy_within_cap", scores["accuracy"])
    print(f"trained policy: {trained:.0%} of {len(examples)} rows")
    for kind, original in (("adapter", False), ("merged", False), ("merged", True), ("gguf", False)):
        with tempfile.TemporaryDirectory() as scratch:
            out = load(run).export(Path(scratch, "out"), kind, base="original" if original else "dequantized")
            if kind == "adapter":
                show(kind, stock_replies(load_with_peft(out, recipe, checked.config), out, chats, new_tokens))
            elif kind == "merged":
                model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
                show(kind + ", original base" * original, stock_replies(model, out, chats, new_tokens))
            for file in sorted(out.glob("model-*.gguf")):
                with llama_cpp.serving(file, 512) as server:
                    prompts = [server.post("/apply-template", messages=chat)["prompt"] for chat in chats]
                    same = sum(server.tokenize(text) == list(e.tokens) for text, e in zip(prompts, examples))
                    options = {"n_predict": new_tokens, "temperature": 0}
                    replies = [server.post("/completion", prompt=text, **options)["content"] for text in prompts]
                show(f"{file.name} ({same} prompts tokenised as in training)", replies)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
