import gc
import logging
import os
import sys

import pytest
import torch

# Triton reads this when it is first imported, and transformers imports it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Tiny models gain nothing from threads, and the test workers already fill the cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A tiny random Llama with a tokenizer and a chat template."""
    import tiny

    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def quick_collections():
    """Every command collects garbage as it ends. Going over all of torch and transformers each time would be slow."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("grpo_lite.rewards.criterion.RETRY_SECONDS", (0.01, 0.02))


@pytest.fixture
def project(tmp_path, model_dir, monkeypatch):
    """A folder with a recipe, its data and a reward that varies on random text; also the working directory."""
    import tiny

    monkeypatch.chdir(tmp_path)
    return tiny.write_project(tmp_path, model_dir)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process. `sets` become --set options."""
    from grpo_lite.cli import main

    logger = logging.getLogger("grpo_lite")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run(*args, sets=(), status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["grpo-lite", *map(str, args), *(x for item in sets for x in ("--set", item))])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        assert "Traceback" not in printed.err and "GRPO_LITE_DEBUG" not in printed.err
        return printed

    return run


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if a model's weights are read."""
    from grpo_lite.training import loading

    monkeypatch.setattr(loading, "read_model", lambda *_: pytest.fail("weights were loaded"))
