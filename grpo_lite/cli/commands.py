"""The commands and their options. Each imports its work late, so that `--help` answers at once."""

import enum
import json
from pathlib import Path
from typing import Annotated

import typer

from grpo_lite.base.errors import InputError, suggest
from grpo_lite.base.streams import forgiving_output
from grpo_lite.base.version import __version__
from grpo_lite.cli.output import out as stdout
from grpo_lite.cli.output import say, table

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe file, a built-in name or a run folder.")]
RunOrRecipe = Annotated[
    str, typer.Argument(metavar="RUN_OR_RECIPE", help="A run folder, or a recipe for its base model.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe key; repeatable.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Checkpoint = Annotated[str | None, typer.Option(help="last, best or a step. Default: the finished adapter.")]

Format = enum.StrEnum("Format", ["adapter", "merged", "gguf"])
Base = enum.StrEnum("Base", ["dequantized", "original"])
Quantize = enum.StrEnum("Quantize", ["q4_k_m"])
Dtype = enum.StrEnum("Dtype", ["auto", "float16", "bfloat16"])


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """GRPO reinforcement fine-tuning on one consumer GPU. Start with: grpo-lite train quickstart"""


@app.command()
def train(
    recipe: RecipeName,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: runs/RECIPE, numbered if taken.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the run's last checkpoint.")] = False,
    overrides: Overrides = None,
) -> None:
    """Train an adapter."""
    from grpo_lite.recipe import load_recipe
    from grpo_lite.run.folder import RunFolder, default_folder

    loaded = load_recipe(recipe, overrides)
    if out is None:
        out = Path(recipe) if resume and RunFolder(Path(recipe)).is_run else default_folder(Path(recipe).stem, resume)

    from grpo_lite.cli.display import Display
    from grpo_lite.run.signals import Interrupted
    from grpo_lite.training import trainer

    with forgiving_output():  # the run folder is the result, so a terminal or pipe that closes must not stop the run
        try:
            with Display() as display:
                trainer.train(loaded, out, resume=resume, _watcher=display)
        except Interrupted as stop:
            say(stop, "yellow")
            raise typer.Exit(128 + stop.signal) from None


@app.command()
def plan(recipe: RecipeName, as_json: AsJson = False, overrides: Overrides = None) -> None:
    """Predict where memory goes, from the model's config.json alone."""
    from grpo_lite.recipe import load_recipe

    loaded = load_recipe(recipe, overrides)

    from grpo_lite.cli.views import show_plan
    from grpo_lite.model.source import load_config
    from grpo_lite.planner.advice import advice, require_fit, warn_of_caveats
    from grpo_lite.planner.for_recipe import hardware_to_plan_for, plan_recipe

    hardware = hardware_to_plan_for(loaded)
    made = plan_recipe(loaded, load_config(loaded.model.name, loaded.model.revision), hardware)
    if as_json:
        print(json.dumps(made.as_json() | {"advice": [] if made.fits else advice(made)}, indent=2))
    else:
        show_plan(made, hardware, stdout)
    warn_of_caveats(made)
    require_fit(made)


@app.command()
def check(
    recipe: RecipeName,
    rows: Annotated[bool, typer.Option("--rows", help="Print each row of data.train as read, as JSON lines.")] = False,
    sample: Annotated[int, typer.Option(min=0, metavar="N", help="Load the model and sample N groups.")] = 0,
    overrides: Overrides = None,
) -> None:
    """Validate the data and try each reward, without loading weights."""
    from grpo_lite.cli.checking import run_check
    from grpo_lite.recipe import load_recipe

    run_check(load_recipe(recipe, overrides), rows, sample)


@app.command("eval")
def evaluate(
    run_or_recipe: RunOrRecipe,
    as_json: AsJson = False,
    checkpoint: Checkpoint = None,
    samples: Annotated[int | None, typer.Option(metavar="K", help="Also report pass@K and majority vote.")] = None,
    overrides: Overrides = None,
) -> None:
    """Measure held-out accuracy; for a run, before and after training."""
    from grpo_lite.cli.views import show_scores
    from grpo_lite.training import inference

    overrides = [*(overrides or ()), *[f"eval.samples={samples}"] * (samples is not None)]
    with inference.open_saved_policy(run_or_recipe, overrides, checkpoint) as saved:
        scores = inference.evaluate_saved_policy(saved)
    if as_json:
        print(json.dumps(scores, indent=2))
    else:
        show_scores(scores, picked_best=checkpoint == "best")


@app.command()
def generate(
    run_or_recipe: RunOrRecipe,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="Gets the recipe's system prompt and template.")],
    checkpoint: Checkpoint = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, help="For sampling.")] = 0,
    overrides: Overrides = None,
) -> None:
    """Answer a prompt with the trained (or base) model."""
    from grpo_lite.training import inference

    with inference.open_saved_policy(run_or_recipe, overrides or (), checkpoint) as saved:
        reply = inference.generate(saved, prompt, temperature, seed)
    if stdout.is_terminal:
        say(reply, console=stdout)
    else:
        print(reply)


@app.command()
def report(run: Run) -> None:
    """Write report.html for a run, finished or not."""
    from grpo_lite.run.folder import RunFolder
    from grpo_lite.run.report import write_report

    print(write_report(RunFolder(run)))


@app.command()
def export(
    run: Run,
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    kind: Annotated[Format, typer.Option("--format", help="A PEFT adapter, a merged model, or GGUF.")] = Format.adapter,
    checkpoint: Checkpoint = None,
    base: Annotated[
        Base, typer.Option(help="Merge into the weights that training saw, or the original ones.")
    ] = Base.dequantized,
    dtype: Annotated[
        Dtype, typer.Option(help="Of a merged model. auto is float16, or bfloat16 for Gemma.")
    ] = Dtype.auto,
    quantize: Annotated[Quantize | None, typer.Option(help="A smaller GGUF file too, made by llama-quantize.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Write into a folder that is not empty, replacing an earlier export there.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Export a run for inference, and compare the result with the trained model."""
    from grpo_lite.export.exporting import export_run

    for line in export_run(
        run,
        out,
        kind.value,
        checkpoint,
        base == Base.original,
        dtype.value,
        force,
        overrides or (),
        quantize.value if quantize else None,
    ):
        say(line, console=stdout)


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Print this recipe.")] = None) -> None:
    """List the built-in recipes, or print one to start from."""
    from grpo_lite.recipe import builtin_recipes

    texts = {key: path.read_text(encoding="utf-8") for key, path in builtin_recipes().items()}
    if name is None:
        rows = [[key, text.partition("\n")[0].removeprefix("# ")] for key, text in texts.items()]
        stdout.print(table(["Recipe", "What it is"], rows, numbers=False))
    elif name in texts:
        print(texts[name], end="")
    else:
        raise InputError(f"There is no built-in recipe '{name}'. {suggest(name, texts)}")


@app.command()
def doctor(
    as_json: AsJson = False,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="Also run worst-case steps on random weights.")
    ] = False,
    shape: Annotated[
        str | None, typer.Option(help="For --benchmark: a name such as Qwen3-4B, or a model's folder.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Say what runs on this machine, by running it. Offline; --set takes runtime keys, and sizes for --benchmark."""
    from grpo_lite.cli.doctoring import run_doctor

    if shape and not benchmark:
        raise InputError("--shape is for --benchmark. Add that.")
    if not run_doctor(as_json, benchmark, shape, overrides or []):
        raise typer.Exit(1)
