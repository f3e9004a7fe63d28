"""`rolltree plan`."""

import json
from typing import Annotated

import typer
from typer import Option

from rolltree.cli.runs import Overrides, Source
from rolltree.errors import InputError


def plan(
    source: Source,
    overrides: Overrides = None,
    gpu_gb: Annotated[
        float | None, Option(help="Calculate the memory on a GPU of this size, and run nothing.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say how long a run will take, and whether it will fit. This plays a few of its episodes.

    Example: rolltree plan qa --set model.name=Qwen/Qwen3-8B --gpu-gb 24
    """
    from rolltree import load_config
    from rolltree.cli.display import live_progress

    if gpu_gb is not None and not 0 < gpu_gb < 1e6:
        raise InputError(f"--gpu-gb: expected a size such as 24, not {gpu_gb:g}.")
    config = load_config(source, overrides or ())
    from rolltree.runs import plan

    with live_progress() as progress:
        found = plan.plan(config, gpu_gb=gpu_gb, progress=progress)
    if as_json:
        typer.echo(json.dumps(found))
        return
    if found["measured"]:
        typer.echo(f"a step   {_duration(found['step_seconds'])}, at the pace of the first ones")
        typer.echo(f"the run  {_duration(found['total_seconds'])}, with its evaluations")
    how = "from a trial" if found["measured"] else "calculated for the longest sessions"
    typer.echo(f"memory   {found['peak_memory_gb']:.1f} GB of {found['memory_gb']:.1f}, {how}")
    typer.echo("It fits." if found["fits"] else f"It does not fit. {found['advice']}")


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
