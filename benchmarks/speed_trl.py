"""TRL's side of `benchmarks.speed`: reads a job file, trains, and writes each step's tokens and times."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel
from trl.chat_template_utils import qwen3_template

from benchmarks.speed_reward import varied
from grpo_lite.base.hardware import pick_hardware
from grpo_lite.recipe.schema import Runtime
from grpo_recipes.tools import find_room


def main(job_file: str, result_file: str) -> None:
    job = json.loads(Path(job_file).read_bytes())
    options = job["trl"]
    hardware = pick_hardware(Runtime(device=job["device"], dtype=options.get("dtype", "auto"), kernels="torch"))
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=hardware.dtype,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"], quantization_config=nf4, dtype=hardware.dtype, device_map={"": hardware.device}
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # the repacked weights give wrong gradients
    completions = job["prompts_per_step"] * job["group_size"]
    steps = []

    class Timed(trl.GRPOTrainer):
        def _generate(self, *args, **kwargs):
            start = hardware.clock()
            result = super()._generate(*args, **kwargs)
            steps[-1] |= {"rollout": hardware.clock() - start, "tokens": sum(map(len, result[1])), "turns": 1}
            if job["adapter"]:  # only what the model wrote counts
                turns = sum(message["role"] == "assistant" for episode in result[3] for message in episode)
                steps[-1] |= {"tokens": sum(map(sum, result[2])), "turns": turns / len(result[3])}
            return result

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            hardware.reset_peak()
            steps.append({"start": hardware.clock(), "model_tokens": 0})

        def on_step_end(self, *args, **kwargs):
            steps[-1] |= {"step": hardware.clock() - steps[-1].pop("start"), "peak": hardware.peak_bytes()}

    def count(_, args):
        steps[-1]["model_tokens"] += args[0].numel()

    config = trl.GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        use_cpu=not hardware.cuda,
        bf16=hardware.dtype == torch.bfloat16,
        fp16=hardware.dtype == torch.float16,
        gradient_checkpointing=options["checkpointing"],
        use_transformers_continuous_batching=options.get("continuous_batching", False),
        per_device_train_batch_size=options["micro_batch"],
        gradient_accumulation_steps=completions // options["micro_batch"],
        num_generations=job["group_size"],
        max_completion_length=job["max_new_tokens"],
        beta=job["beta"],
        loss_type="grpo",
        use_bias_correction_kl=False,
        learning_rate=job["learning_rate"],
        max_steps=job["steps"],
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora, episodes = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"), {}
    if job["adapter"]:
        model, lora = PeftModel.from_pretrained(model, job["adapter"], is_trainable=True), None
        tokenizer = transformers.AutoTokenizer.from_pretrained(Path(job["adapter"]).with_name("tokenizer"))
        tokenizer.response_template, config.max_tool_calling_iterations = qwen3_template, 3
        episodes = {"processing_class": tokenizer, "tools": [find_room]}
    system = [{"role": "system", "content": job["system"]}] if job["system"] else []
    trainer = Timed(
        model,
        varied,
        config,
        Dataset.from_list([{"prompt": [*system, {"role": "user", "content": prompt}]} for prompt in job["prompts"]]),
        peft_config=lora,
        **episodes,
        callbacks=[Clock()],
    )
    if hardware.dtype == torch.float32:  # TRL turns a 4-bit model's adapter into bf16, which a CPU may have to emulate
        for parameter in trainer.model.parameters():
            if parameter.dtype == torch.bfloat16:
                parameter.data = parameter.data.float()
    model.get_input_embeddings().register_forward_pre_hook(count)
    trainer.train()
    Path(result_file).write_text(json.dumps(steps), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
