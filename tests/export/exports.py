"""What the export's tests share."""

import re

SYSTEM = 'Say "é" {{ x }}\nbriefly'
PROMPTING = [f"data.system={SYSTEM}", "data.template=Q: {prompt}!", "data.max_prompt_tokens=128"]
RENDERED = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\nQ: Hi!<|im_end|>\n<|im_start|>assistant\n"
HI = [{"role": "user", "content": "Hi"}]


def gaps(text):
    return [tuple(map(float, pair)) for pair in re.findall(r"policy ([\d.]+); .*? effect is (\d+\.\d+)", text)]
