"""Progress on standard error, and results on standard output."""

import logging
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from itertools import islice
from typing import Any

import rich.progress
from rich import box
from rich.console import Console
from rich.table import Column, Table

from rolltree.episodes import Episode
from rolltree.progress import Decode, Progress
from rolltree.rollout.scores import coverage
from rolltree.training.ranks import launched_rank

_MOST_LOGGED = 20
_STEP_METRICS = {
    "mean_reward": "reward {:6.3f}",
    "success_rate": "success {:4.0%}",
    "cut_share": "cut {:4.0%}",
    "groups_without_variance": "no variance {}/{groups}",
    "loss": "loss {:6.3f}",
    "format_loss": "format {:.3f}",
    "teacher_kl": "teacher KL {:.3f}",
    "entropy": "entropy {:.2f}",
    "logprob_gap": "gap {:.0e}",
    "shared_token_ratio": "shared {:.1f}x",
    "step_seconds": "{:.1f} s",
}
_QUIET_SECONDS = 15


class _Display(Progress, logging.Handler):
    """A bar on a terminal, and plain lines elsewhere."""

    def __init__(self, preview: int, preview_chars: int) -> None:
        super().__init__(logging.INFO)
        self._preview, self._preview_chars = preview, preview_chars
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self.bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=120,
            redirect_stdout=False,
            disable=not self._console.is_terminal or bool(launched_rank()),
        )
        self._spoke = time.monotonic()

    def begin(self, what: str, total: int | None = None) -> None:
        for task in self.bar.task_ids:
            self.bar.remove_task(task)
        self.bar.add_task(what, total=total)
        if self.bar.disable and total:
            self._say(f"{what} ({total})")

    def advance(self) -> None:
        task = self.bar.tasks[0]
        self.bar.advance(task.id)
        if self.bar.disable and time.monotonic() - self._spoke > _QUIET_SECONDS:
            # Episodes of one batch end together, so the first few say nothing of the pace.
            left = self._left(task.completed) if task.completed > 256 else ""
            self._say(f"{task.description}: {task.completed:.0f} of {task.total}{left}")

    def step(self, metrics: Mapping[str, Any], episodes: Sequence[Episode], decode: Decode) -> None:
        known = {k: form for k, form in _STEP_METRICS.items() if metrics.get(k) is not None}
        if "groups" in metrics:  # A policy gradient's loss says nothing of progress.
            known.pop("loss", None)
        figures = "  ".join(
            form.format(metrics[key], groups=metrics.get("groups")) for key, form in known.items()
        )
        if metrics["errors"] or (metrics["skipped"] and metrics["scored"]):
            figures += f"  {metrics['scored']} of {metrics['episodes']} scored"
        left = self._left(self.bar.tasks[0].completed + 1) if self.bar.disable else ""
        self._say(f"step {metrics['step']:3}  {figures}{left}")
        for episode in episodes[: self._preview]:
            for index, session in enumerate(episode.sessions, 1):
                text = decode(session.token_ids)
                if (more := len(text) - self._preview_chars) > 0:
                    text = f"{text[: self._preview_chars]}\n[{more:,} more characters]"
                self._say(
                    f"--- episode {episode.episode_id}, session {index} of {len(episode.sessions)}"
                    f", reward {episode.reward}, {episode.finish_reason}\n{text}"
                )

    def emit(self, record: logging.LogRecord) -> None:
        self._say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    def _left(self, done: float) -> str:
        task = self.bar.tasks[0]
        if not task.total or not task.elapsed:
            return ""
        seconds = round(task.elapsed / done * (task.total - done))
        return f"  ({seconds // 60}:{seconds % 60:02d} left)"

    def _say(self, text: str) -> None:
        self._spoke = time.monotonic()
        self._console.print(printable(text), soft_wrap=True)


@contextmanager
def live_progress(preview: int = 0, preview_chars: int = 0) -> Iterator[Progress]:
    display, logger = _Display(preview, preview_chars), logging.getLogger("rolltree")
    logger.setLevel(logging.WARNING if launched_rank() else logging.INFO)
    logger.addHandler(display)
    # A user's file may call `logging.basicConfig`, whose handler would print every line again.
    propagated, logger.propagate = logger.propagate, False
    try:
        # What an environment prints must not end up among the results.
        with display.bar, redirect_stdout(sys.stderr):
            yield display
    finally:
        logger.removeHandler(display)
        logger.propagate = propagated


def print_metrics(columns: Mapping[str, Mapping[str, Any]]) -> None:
    if not columns:
        return
    names = [name.replace("_sft", " SFT") for name in columns]
    table = _table(Column(no_wrap=True), *(Column(name, justify="right") for name in names))
    rows = [dict(_rows(metrics)) for metrics in columns.values()]
    for label in dict.fromkeys(label for row in reversed(rows) for label in row):
        table.add_row(printable(label), *(row.get(label, "-") for row in rows))
    Console(markup=False, highlight=False, emoji=False).print(table)


def print_change(title: str, change: Mapping[str, Any]) -> None:
    tasks = f"{change['tasks']} of {change.get('played_tasks', change['tasks'])} tasks"
    print(printable(f"{title}, paired on {tasks}: {change.get('verdict', '')}"))
    for key, label, form in (("success_rate", "success", ".1%"), ("mean_reward", "reward", ".3f")):
        figure = change[key]
        ends = " to ".join(f"{end:+{form}}" for end in figure["interval"] or ()) or "unknown"
        print(
            f"  {label} {figure['first']:{form}} -> {figure['second']:{form}}: "
            f"{figure['difference']:+{form}} (95%: {ends}), p = {figure['p_value']:.2g}"
        )


def print_comparison(result: Mapping[str, Any]) -> None:
    print_change(f"From {result['first']} to {result['second']}", result)
    print(f"  failures: {' -> '.join(_counted(side) or 'none' for side in result['failures'])}")
    if "by" in result:
        print_breakdown(result["by"])


def print_breakdown(by: Mapping[str, Any]) -> None:
    is_paired = "change" in by["values"][0]
    figures = ("change", "95% interval") if is_paired else ("95% interval", "reward")
    table = _table(
        Column(printable(by["column"]), overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in ("tasks", "success", *figures)),
        Column("failures of the second" if is_paired else "failures"),
    )
    for row in by["values"]:
        score, cells = row["scores"][-1], ["-"] * 3
        if change := row.get("change"):
            rate, clear = change["success_rate"], change["verdict"] in ("better", "worse")
            cells = [
                f"{rate['first']:.0%} -> {rate['second']:.0%}",
                f"{change['verdict']} " * clear + f"{rate['difference']:+.0%}",
                "{:+.0%} to {:+.0%}".format(*rate["interval"]),
            ]
        elif score["scored"] and not is_paired:
            ends = "{:.0%} to {:.0%}".format(*score["success_rate_ci"])
            cells = [f"{score['success_rate']:.1%}", ends, f"{score['mean_reward']:.3f}"]
        failed = _counted(score["failures"])
        table.add_row(printable(row["value"]), f"{row['tasks']:,}", *cells, failed)
    print()
    Console(markup=False, highlight=False, emoji=False).print(table)


def _counted(failures: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {ending}" for ending, count in failures.items())


def _table(*columns: Column) -> Table:
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False
    )


def _rows(metrics: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    episodes, tasks = coverage(metrics)
    yield (
        "episodes",
        episodes if metrics["errors"] or metrics["skipped"] else str(metrics["episodes"]),
    )
    yield "tasks", tasks
    if not metrics.get("held_out", True):
        yield "held out", "NO: trained on"
    if metrics["mean_reward"] is not None:
        yield "success", f"{metrics['success_rate']:.1%}"
        yield "  95% interval", "{:.0%} to {:.0%}".format(*metrics["success_rate_ci"])
        yield "mean reward", f"{metrics['mean_reward']:.3f}"
        if metrics["mean_reward_ci"]:
            yield "  95% interval ", "{:.2f} to {:.2f}".format(*metrics["mean_reward_ci"])
    yield from ((k, f"{v:.3f}") for k, v in metrics.items() if "@" in k and k != "pass@1")
    for name, part in metrics.get("mixture", {}).items():
        if part["mean_reward"] is not None:
            yield f"{name}: episodes", coverage(part)[0]
            yield f"{name}: success", f"{part['success_rate']:.1%}"
            yield f"{name}: mean reward", f"{part['mean_reward']:.3f}"
    for name, mean in islice(metrics.get("logged", {}).items(), _MOST_LOGGED):
        yield f"{name:.80}", f"{mean:.3f}"
    if (metrics["mean_sessions"] or 1) > 1:
        yield "mean sessions", f"{metrics['mean_sessions']:.1f}"
    reasons = metrics["finish_reasons"].items()
    yield from ((f"ended: {why}", str(count)) for why, count in reasons if why != "terminated")
    if metrics["temperature"] is not None:
        yield "temperature", f"{metrics['temperature']:g}"
    yield from ((key, f"{metrics[key]:g}") for key in ("top_k", "top_p") if key in metrics)
    if metrics.get("legal_actions_only"):
        yield "restricted", "yes"
    if not metrics.get("token_exact", True):
        yield "token-exact", "no"


def printable(text: str) -> str:
    """A model's or a user's text must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda c: repr(c[0])[1:-1], text)
