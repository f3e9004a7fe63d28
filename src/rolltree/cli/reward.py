"""`rolltree reward`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer

from rolltree.cli import grading_options as options
from rolltree.errors import InputError

if TYPE_CHECKING:
    from rolltree.preferences import JudgeReport

_TASKS_SHOWN = 20

app = typer.Typer(
    help="Score judges of trajectories.\n\nExample: rolltree reward eval rollouts.csv --scores vlm",
    no_args_is_help=True,
)


@app.command("eval")
def evaluate(
    source: options.Source,
    scores: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column with the judge's scores.")
    ] = None,
    judge: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="A function from a trajectory to its score."),
    ] = None,
    mode: options.Mode = None,
    order: options.Order = None,
    margin: options.Margin = 0.0,
    max_score: options.MaxScore = None,
    all_rows: options.AllRows = False,
    columns: options.Columns = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure how often a judge prefers the better of two trajectories.

    Example: rolltree reward eval rollouts.csv --scores vlm_score
    """
    from rolltree.envs.usercode import load_object
    from rolltree.preferences import evaluate_judge

    if bool(scores) == bool(judge):
        raise InputError("Name one judge: --scores COLUMN, or --judge file.py:function.")
    grading = options.grading(mode, order, margin, max_score, all_rows, columns)
    report = evaluate_judge(source, load_object(judge) if judge else str(scores), **grading)
    if as_json:
        print(json.dumps(dataclasses.asdict(report)))
    else:
        _show(report)


def _show(report: "JudgeReport") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    figures = ("pairs", "tied", "accuracy", "95% interval", "tau")
    table = Table(
        Column("", overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        box=None,
        pad_edge=False,
    )
    worst = sorted(report.by_task.items(), key=lambda item: item[1].accuracy)[:_TASKS_SHOWN]
    gaps = [(f"gap {gap}", agreement) for gap, agreement in report.by_gap.items()]
    tasks = [(f"task {task[:80]!r}", agreement) for task, agreement in worst]
    for name, row in [("all", report.overall), *gaps, *tasks]:
        table.add_row(
            name,
            f"{row.pairs:,}",
            f"{row.tied:,}",
            f"{row.accuracy:.1%}",
            "{:.1%} to {:.1%}".format(*row.accuracy_interval),
            "" if row.kendall_tau is None else f"{row.kendall_tau:.3f}",
        )
    print(f"{report.trajectories:,} trajectories, graded by {report.mode}")
    for reason, count in report.skipped.items():
        print(f"skipped {count:,}: {reason}")
    Console(markup=False, emoji=False, highlight=False).print(table)
    if len(report.by_task) > len(worst):
        print(f"These are the worst {len(worst)} of {len(report.by_task):,} tasks; --json has all.")
    if interval := report.overall.kendall_tau_interval:
        print("Kendall's tau-b within tasks has the interval {:.3f} to {:.3f}.".format(*interval))
    print("A tie counts as half correct. Intervals resample trajectories, not pairs.")
