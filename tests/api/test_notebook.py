"""The example notebook, in a real kernel."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest
import tiny

EXAMPLE = Path(__file__).parents[2] / "examples/first_run.ipynb"
# All that the test changes in it.
SMALL = {
    "%pip install": "# %pip install",
    '"steps": 60': '"steps": 3',
    '"max_new_tokens": 128': '"max_new_tokens": 8',
    '"max_prompt_tokens": 96': '"max_prompt_tokens": 200',
    '"limit": 100': '"limit": 4',
}


@pytest.mark.slow
def test_the_example_runs_from_its_data_to_its_export_with_a_live_curve(model_dir, tmp_path):
    notebook = nbformat.read(EXAMPLE, as_version=4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for old, new in (SMALL | {"Qwen/Qwen2.5-0.5B-Instruct": model_dir.as_posix()}).items():
        (cell,) = [cell for cell in code if old in cell.source]
        cell.source = cell.source.replace(old, new)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    (training,) = [cell for cell in code if "grpo_lite.train(" in cell.source]
    shown = [output["data"]["text/html"] for output in training.outputs if output.output_type == "display_data"]
    (panel,) = [page for page in shown if "Reward by step" in page]  # redrawn in its place, not once a step
    assert "step 3/3" in panel
    text = "".join(output.get("text", "") for cell in code for output in cell.outputs)
    assert re.search("Held out, step 3", text) and "The best completions" in text
    assert tiny.adapter_of(tmp_path / "runs/run").std() > 0
    assert (tmp_path / "my-adapter/adapter_model.safetensors").exists()
