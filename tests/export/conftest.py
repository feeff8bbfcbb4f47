import pytest
import tiny
from exports import PROMPTING


@pytest.fixture
def train(cli):
    def run(family="llama", *sets, tokenizer=None, **changes):
        tiny.save_model("base", family, **changes)
        if tokenizer:
            tokenizer.save_pretrained("base")
        cli("train", "recipe.yaml", "--out", "run", sets=["model.name=base", "runtime.device=cpu", *PROMPTING, *sets])

    return run
