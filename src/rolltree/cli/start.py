"""`rolltree init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write.")]) -> None:
    """Write a small environment and its config, to edit into your own.

    Example: rolltree init my_agent
    """
    from rolltree.recipes.starter import init

    config = shlex.quote(str(init(folder)))
    typer.echo(f"Wrote env.py and config.toml in {folder}. Next:")
    typer.echo(f"  rolltree audit {config}\n  rolltree train {config}")
