import gc
import inspect
import logging
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

# Triton reads this when it is first imported, and transformers imports it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Tiny models gain nothing from threads, and the test workers already fill the cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
torch.set_num_threads(1)

PASSED_CHECKS = set()
BLANK_FIGURE = mock.Mock()
BLANK_FIGURE.subplots.return_value = mock.MagicMock(**{"plot.return_value": [mock.Mock()]})


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A tiny random Llama with a tokenizer and a chat template."""
    import tiny

    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def no_fallback(request, monkeypatch):
    """A test that passed on a slow path would say nothing of the fast one. Child processes inherit this."""
    monkeypatch.setenv("GRPO_LITE_NO_FALLBACK", "" if request.node.get_closest_marker("falls_back") else "1")


def is_quick_tier(request):
    return "not slow" in request.config.option.markexpr


@pytest.fixture(autouse=True)
def shared_checks(request, monkeypatch):
    """Without the slow tier, a model passes the start-up checks once for each setting, not in hundreds of tests.

    A test that patches anything, expects a fallback, or is about the checks themselves always runs them.
    """
    from grpo_lite.checks import startup

    is_special = "monkeypatch" in inspect.signature(request.function).parameters or "falls_back" in request.keywords
    if not is_quick_tier(request) or is_special or request.path.parent.name in ("checks", "planner"):
        return

    def once(check):
        def run(policy, *args, **options):
            formats = [x.stored.dtype for x in policy.adapter.linears.values()], policy.adapter.spec
            key = repr((check, policy.model, policy.spec, policy.hardware, policy.paths, formats, args, options))
            if key not in PASSED_CHECKS:
                assert check(policy, *args, **options) is policy
                PASSED_CHECKS.add(key)
            return policy

        return run

    for name in ("_check_operations", "_check_whole_model"):
        monkeypatch.setattr(startup, name, once(getattr(startup, name)))


@pytest.fixture(autouse=True)
def quick_charts(request, monkeypatch):
    """matplotlib takes half of a tiny run's time. Without the slow tier, it draws only for the tests of reports."""
    if is_quick_tier(request) and request.path.name != "test_reading.py":
        monkeypatch.setattr("grpo_lite.report.charts.Figure", lambda **_: BLANK_FIGURE)
        BLANK_FIGURE.reset_mock()


@pytest.fixture(autouse=True)
def quick_collections():
    """Every command collects garbage as it ends. Going over all of torch and transformers each time would be slow."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("grpo_lite.rewards.reward_function.RETRY_SECONDS", (0.01, 0.02))


@pytest.fixture
def project(tmp_path, model_dir, monkeypatch):
    """A folder with a recipe, its data and a reward that varies on random text; also the working directory."""
    import tiny

    monkeypatch.chdir(tmp_path)
    return tiny.write_project(tmp_path, model_dir)


@pytest.fixture(scope="session")
def shared_run(tmp_path_factory, model_dir):
    import tiny

    import grpo_lite

    folder = tiny.write_project(tmp_path_factory.mktemp("project"), model_dir)
    with mock.patch.dict(os.environ, GRPO_LITE_NO_FALLBACK="1"):
        return grpo_lite.train(folder / "recipe.yaml", folder / "run", overrides=["runtime.device=cpu"], progress=False)


@pytest.fixture
def finished_run(shared_run, project):
    """Puts the project's recipe, trained on the CPU, into a folder. The run is trained once and then copied."""

    def copy(out="run"):
        recipe = Path(shutil.copytree(shared_run, out), "recipe.yaml")
        text = recipe.read_text(encoding="utf-8").replace(str(shared_run.parent), str(project))
        recipe.write_text(text, encoding="utf-8")

    return copy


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
    from grpo_lite.engine import load

    monkeypatch.setattr(load, "read_model", lambda *_: pytest.fail("weights were loaded"))
