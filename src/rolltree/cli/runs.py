"""`rolltree train`, `eval`, `export` and `view`."""

import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from rolltree._util.interrupts import wait_for_interrupt
from rolltree.errors import InputError, RunError, crashed, left_out

Source = Annotated[
    str,
    Argument(
        metavar="CONFIG",
        help="A TOML file, or a recipe: agent, demo, dispatch, qa, vqa, research, "
        "robot, mt10, reasoning-gym, gem.",
    ),
]
Out = Annotated[Path | None, Option(help="A new folder. By default, one under runs/.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a key of the config.")
]
By = Annotated[
    str | None, Option(metavar="COLUMN", help="Also score each value of this column of the tasks.")
]


def train(
    source: Source,
    out: Out = None,
    overrides: Overrides = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    preview: Annotated[int, Option(min=0, help="Print this many episodes a step.")] = 0,
    preview_chars: Annotated[int, Option(min=1, help="The most to print of a session.")] = 4000,
) -> None:
    """Train a model, and evaluate it before and after.

    Example: rolltree train qa --set env.data=tasks.csv --out runs/mine
    """
    from rolltree import load_config, train
    from rolltree.cli.display import live_progress, print_change, print_metrics
    from rolltree.runs.folder import RunFolder
    from rolltree.training.ranks import launched_rank

    config = load_config(source, overrides or ())
    out = out if resume else RunFolder.named(out, "train").path
    with live_progress(preview, preview_chars) as progress:
        summary = train(config, out, resume=resume, progress=progress)
    if launched_rank():
        return
    columns = ("random", "scripted", "endpoint", "before", "after_sft", "after")
    print_metrics({name: summary[name] for name in columns if summary.get(name)})
    for key, title in (("change", "From before to after"), ("change_after_sft", "From after SFT")):
        if summary.get(key):
            print_change(title, summary[key])
    if best := summary.get("best"):
        kept = f", and its weights are in {out}/best" if config.train.keep_best else ""
        typer.echo(f"The best evaluation was that of step {best['step']}{kept}")
    typer.echo(f"Trained {summary['steps']} steps in {summary['seconds']:.0f} s. Saved in {out}")


def evaluate(
    source: Annotated[
        str,
        Argument(
            metavar="CONFIG|RUN",
            help="A config or a recipe, as for train. Or a run, its best/ or a checkpoint, to "
            "score that model on the run's held-out tasks.",
        ),
    ],
    out: Out = None,
    overrides: Overrides = None,
    episodes: Annotated[
        int | None, Option(min=1, help="By default, a file once through, or eval.episodes.")
    ] = None,
    policy: Annotated[
        Literal["model", "random", "scripted", "endpoint"], Option(help="Who acts.")
    ] = "model",
    url: Annotated[
        str | None,
        Option(help="Score the model of this OpenAI-compatible server. A key: ROLLTREE_TOKEN."),
    ] = None,
    model: Annotated[str | None, Option(help="Its name, if the server has several.")] = None,
    by: By = None,
    video: Annotated[Path | None, Option(help="Film a robot's first episode, as FILE.mp4.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Play episodes without training, and report how they went.

    Example: rolltree eval runs/mine --url http://127.0.0.1:11434/v1 --by kind
    """
    from rolltree import compare, evaluate
    from rolltree.cli.display import live_progress, print_breakdown, print_comparison, print_metrics
    from rolltree.runs.evaluation import load_evaluated
    from rolltree.runs.folder import RunFolder
    from rolltree.training.ranks import launched_rank

    config, run = load_evaluated(source, overrides or ())
    other_tasks = any(key.startswith(("eval.", "env.", "mixture.")) for key in overrides or ())
    if run and not other_tasks and (last := run.evaluation("after").summary()):
        episodes = episodes or last["episodes"]
    out = RunFolder.named(out, "eval").path
    with live_progress() as progress:
        who: dict[str, Any] = {"policy": policy, "url": url, "model": model}
        metrics = evaluate(
            config, out, episodes=episodes, by=by, video=video, progress=progress, **who
        )
    if launched_rank():
        return
    if as_json:
        typer.echo(json.dumps(metrics))
    else:
        print_metrics({"server" if url else policy: metrics})
        if by:
            print_breakdown(metrics["by"])
        if run and url:
            with suppress(InputError):  # The run has no final evaluation, or none of these tasks.
                print_comparison(compare(run.path, out))
        typer.echo(f"Saved in {out}")
    if metrics["mean_reward"] is None:
        cause = metrics.get("first_error", "every prompt was too long, and was skipped")
        raise RunError(f"no episode could be scored: {cause}")
    if metrics["crashes"]:
        typer.echo(f"{crashed(metrics['crashes'])}. One: {metrics['first_crash']}", err=True)
    if metrics["errors"]:
        failed = left_out(metrics["errors"])
        typer.echo(f"warning: {failed}. One: {metrics['first_error']}", err=True)


def export(
    run: Annotated[Path, Argument(metavar="DIR", help="A folder that train or eval wrote.")],
    out: Annotated[Path, Option(help="The file to write, or for a model a new folder.")],
    form: Annotated[
        Literal["jsonl", "verl", "trl-sft", "trl-dpo", "model", "ollama"],
        Option("--format", help="Who will read it."),
    ] = "jsonl",
    min_reward: Annotated[float | None, Option(help="Leave out episodes below this.")] = None,
    prompt_length: Annotated[int | None, Option(min=1, help="verl: the prompts' width.")] = None,
    response_length: Annotated[int | None, Option(min=1, help="verl: the responses'.")] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        Option(help="model: its weights. float32 by default."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file.")] = False,
) -> None:
    """Write a run's episodes for other tools, or its model for other servers.

    For a model, DIR may also be a run's best/ or one of its checkpoints.

    Example: rolltree export runs/mine --format model --out my-model
    """
    from rolltree import export
    from rolltree.cli.display import live_progress

    with live_progress():
        widths = {"prompt_length": prompt_length, "response_length": response_length}
        rows = export(
            run, out, format=form, min_reward=min_reward, dtype=dtype, overwrite=overwrite, **widths
        )
    what = "the model" if form in ("model", "ollama") else f"{rows:,} rows"
    typer.echo(f"Wrote {what} to {out}")
    if form == "ollama":
        modelfile, source = shlex.quote(str(out / "Modelfile")), shlex.quote(str(run))
        typer.echo(f"Next:\n  ollama create my-model --file {modelfile} --quantize q8_0")
        typer.echo(f"  rolltree eval {source} --url http://127.0.0.1:11434/v1 --model my-model")


def view(
    runs: Annotated[
        list[Path], Argument(metavar="DIR...", help="Folders that train or eval wrote.")
    ],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8765,
    html: Annotated[Path | None, Option(help="Write one file, and serve nothing.")] = None,
    episodes: Annotated[int, Option(min=1, help="With --html: how many of each run.")] = 200,
) -> None:
    """Show runs in a browser: curves, episodes token by token, and each group's tree.

    Example: rolltree view runs/mine runs/other
    """
    from rolltree import viewer

    if html:
        count = viewer.write_html(runs, html, episodes=episodes)
        typer.echo(f"Wrote the curves and {count:,} episodes to {html}")
        return
    with viewer.serving(runs, port=port) as url, suppress(KeyboardInterrupt):
        typer.echo(f"Open {url} (Ctrl-C stops)")
        wait_for_interrupt()
