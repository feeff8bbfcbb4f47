"""The package as installed, and the docs."""

import ast
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from grpo_lite.cli.commands import app
from grpo_lite.recipe import builtin_recipes
from grpo_lite.rewards.catalogue import BUILTINS, options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]


def test_the_recipe_reference_is_current():
    generator = runpy.run_path(ROOT / "docs/make_reference.py")
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["render"](), "run python docs/make_reference.py"


def test_the_docs_cover_every_reward_and_command_and_their_links_work():
    rewards = (ROOT / "docs/rewards.md").read_text(encoding="utf-8")
    assert [word for name in BUILTINS for word in (name, *options(name)) if f"`{word}`" not in rewards] == []
    readme = PAGES[0].read_text(encoding="utf-8")
    assert all(f"`{command.name or command.callback.__name__}" in readme for command in app.registered_commands)
    for page in PAGES:
        links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
        assert [link for link in links if not (page.parent / link).exists()] == []


def test_a_built_wheel_trains_outside_the_checkout(project, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("grpo_lite", "kernels", "recipes"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")
    assert {path.stem for path in site.glob("grpo_recipes/*.yaml")} == set(builtin_recipes())
    packaged = {path.relative_to(site) for path in site.glob("grpo_lite/**/*.*")}
    assert packaged == {path.relative_to(source) for path in source.glob("grpo_lite/**/*.*")}
    assert not (site / "kernels").exists() and not (ROOT / "kernels/__init__.py").exists()
    code = (
        "import grpo_lite as g, grpo_kernels as k; print(g.__file__, k.__file__); g.train(g.load_recipe('recipe.yaml'))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.count(str(site)) == 2, done.stderr
    assert (project / "runs/run/report.html").exists()


def test_no_message_outside_the_commands_spells_out_a_flag():
    """`base.wording` names an option as its reader gave it. A whole command in backticks is right for anyone."""
    flag = re.compile(r"(?<![\w-])--(set|out|resume|checkpoint|force|format|base|dtype|quantize|sample)\b")
    for path in (ROOT / "grpo_lite").rglob("*.py"):
        if path.parent.name != "cli" and path.name != "wording.py":
            texts = (x.value for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.Constant))
            assert not [text for text in map(str, texts) if flag.search(re.sub("`.*?`", "", text))], path
