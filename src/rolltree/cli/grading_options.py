"""The options that say how trajectories are graded, shared by `pairs` and `reward`."""

from typing import Annotated, Any

import typer

from rolltree.errors import InputError

_PANEL = "How trajectories are graded"

Source = Annotated[
    str,
    typer.Argument(
        metavar="FILE|DIR",
        help="Trajectories: JSON Lines, JSON, CSV, TSV, Parquet, hf:NAME, or a run folder.",
    ),
]
Mode = Annotated[
    str | None,
    typer.Option(
        help="quality_label, partial_success or reward. By default, what the rows have.",
        rich_help_panel=_PANEL,
    ),
]
Order = Annotated[
    str | None,
    typer.Option(help="Your own labels, worst first: bad,fair,good.", rich_help_panel=_PANEL),
]
Margin = Annotated[
    float,
    typer.Option(help="The least difference in quality that makes a pair.", rich_help_panel=_PANEL),
]
MaxScore = Annotated[
    float | None,
    typer.Option(help="The top of partial_success's scale, such as 100.", rich_help_panel=_PANEL),
]
AllRows = Annotated[
    bool,
    typer.Option(
        "--all-rows", help="Also use rows where is_robot is false.", rich_help_panel=_PANEL
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="ROLE=NAME",
        help="Your name for task, quality_label, partial_success, reward or is_robot; "
        "for a reward model, also frames or success.",
        rich_help_panel=_PANEL,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def grading(
    mode: str | None,
    order: str | None,
    margin: float,
    max_score: float | None,
    all_rows: bool,
    columns: list[str] | None,
) -> dict[str, Any]:
    """The options as the library's keyword arguments."""
    for column in columns or []:
        if "=" not in column:
            raise InputError(f"--column {column}: write ROLE=NAME, as in --column task=instruction")
    return {
        "mode": mode,
        "order": None if order is None else order.replace("<", ",").split(","),
        "margin": margin,
        "max_score": max_score,
        "robot_only": not all_rows,
        "columns": dict(column.split("=", 1) for column in columns or []),
    }


def amount(held_out: float) -> float:
    """The library takes an int as a number of rows, and a float as a share."""
    return int(held_out) if float(held_out).is_integer() else held_out
