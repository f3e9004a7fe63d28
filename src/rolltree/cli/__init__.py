"""The `rolltree` command. Each command imports its library code when it runs, to start fast."""

import io
import sys

import typer

from rolltree.cli import actions, check, compare, environments, hosting, pairs, plan, reward, runs
from rolltree.errors import RolltreeError

app = typer.Typer(
    help="Post-train agents on exactly the tokens they saw.\n\nExample: rolltree train qa",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(environments.init)
app.command()(plan.plan)
app.command("train")(runs.train)
app.command("eval")(runs.evaluate)
app.command()(compare.compare)
app.command()(check.check)
app.command()(environments.audit)
app.command()(environments.serve)
app.command()(hosting.host)
app.command()(hosting.chat)
app.command()(runs.view)
app.command("export")(runs.export)
app.add_typer(actions.app, name="actions")
app.command()(pairs.pairs)
app.add_typer(reward.app, name="reward")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rolltree")
    except RolltreeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
