"""Trying a Modelfile in the real Ollama: a private one, which leaves the user's own server and models alone."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from grpo_lite.base.errors import RunError, brief
from grpo_lite.data.prompts import Prompter
from grpo_lite.export import loopback
from grpo_lite.export.prompting import adds_bos
from grpo_lite.export.proof import Expected, Probe

MODEL = "export"


def find_ollama() -> str | None:
    return shutil.which("ollama")


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[loopback.Client]:
    """With the model that the Modelfile in `folder` describes."""
    client, program = loopback.Client("Ollama", loopback.free_port()), str(find_ollama())
    with tempfile.TemporaryDirectory(dir=folder.absolute()) as home:  # it copies the model, and /tmp may be small
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
        environment |= {"HOME": home, "USERPROFILE": home, "OLLAMA_MODELS": os.path.join(home, "models")}
        environment |= {"OLLAMA_HOST": f"{loopback.HOST}:{client.port}", "OLLAMA_NO_CLOUD": "1", "NO_PROXY": "*"}

        def ask() -> object:
            return client.request("GET", "/api/version")

        with loopback.running([program, "serve"], folder, environment, ask, "Ollama did not start"):
            command = [program, "create", MODEL, "-f", "Modelfile"]
            done = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
            if done.returncode:
                raise RunError(
                    f"Ollama refused it: {brief(done.stderr.decode(errors='replace').rpartition('Error')[2])}"
                )
            yield client


def check(folder: Path, expected: Expected, prompter: Prompter) -> str:
    """A line for the user. The GGUF files may be sound whatever it says, so this never stops an export."""
    try:
        with serving(folder) as client:
            answers = [_ask(client, probe, expected.reply_tokens, prompter) for probe in expected.probes]
    except (RunError, OSError) as error:
        return f"The Modelfile did NOT work in the installed Ollama, which may be too old for this family. {error}"
    same_prompts, count = sum(same for same, _ in answers), len(answers)
    if same_prompts < count:
        return (
            f"The Modelfile in Ollama does NOT give the training prompt's tokens, for {count - same_prompts} of "
            f"{count} prompts. For some families, such as Gemma 4, it puts a template of its own in place of "
            "ours. Use llama-server, which reads the real chat template."
        )
    same_replies = sum(
        _plain(reply, prompter) == _plain(ours, prompter) for (_, reply), ours in zip(answers, expected.replies)
    )
    line = (
        f"The Modelfile in Ollama: all {count} prompts have the same tokens as in training, and {same_replies} greedy "
        f"replies begin with the same {expected.reply_tokens} tokens."
    )
    return line if 2 * same_replies >= count else f"{line} That is few: measure its accuracy before relying on it."


def _ask(client: loopback.Client, probe: Probe, tokens: int, prompter: Prompter) -> tuple[bool, str]:
    """Whether Ollama's prompt is the training prompt, and its reply."""
    request = {"model": MODEL, "stream": False, "options": {"num_predict": tokens}}
    if [message["role"] for message in probe.messages] != ["user"]:  # this route tells only how many tokens there were
        answer = client.post("/api/chat", messages=probe.messages, **request)
        return answer.get("prompt_eval_count") == len(probe.prompt), answer["message"]["content"]
    answer = client.post("/api/generate", prompt=probe.messages[0]["content"], **request)
    # `context` is prompt and reply tokenised together, so the prompt's last token may have joined the reply's first.
    seen, wanted = answer.get("context", []), probe.prompt[adds_bos(prompter) : -1]
    same = wanted in (seen[: len(wanted)], seen[1 : len(wanted) + 1])
    return same and answer.get("prompt_eval_count") == len(probe.prompt), answer["response"]


def _plain(reply: str, prompter: Prompter) -> str:
    """Ollama leaves out the stop text, control tokens, and bytes that are no whole character."""
    for stop in prompter.stop_texts:
        reply = reply.partition(stop)[0]
    reply = re.sub(r"\[PAD\d+\]", "", reply)  # ids that the head has and the tokenizer has not
    for text in ("\ufffd", *prompter.tokenizer.all_special_tokens):
        reply = reply.replace(text, "")
    return reply.strip()
