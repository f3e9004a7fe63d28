"""`rolltree view`."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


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
        threading.Event().wait()
