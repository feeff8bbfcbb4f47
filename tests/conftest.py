import os

import torch

# Triton reads this when it is first imported, and transformers imports it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Tiny models gain nothing from threads, and the test workers already fill the cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
torch.set_num_threads(1)

import pytest


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A tiny random Llama with a tokenizer and a chat template."""
    import tiny

    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(tmp_path, model_dir, monkeypatch):
    """A folder with a recipe, its data and a reward that varies on random text; also the working directory."""
    import tiny

    monkeypatch.chdir(tmp_path)
    return tiny.write_project(tmp_path, model_dir)
