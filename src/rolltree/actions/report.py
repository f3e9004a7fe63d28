"""A tokenizer's figures on a robot's episodes, as text and as a folder with plots."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rolltree.actions.measurement import round_trip, summarise, trade_off
from rolltree.actions.methods import ChunkTokenizer
from rolltree.actions.split import Split
from rolltree.files import write_text


def measure(tokenizer: ChunkTokenizer, split: Split) -> dict[str, Any]:
    return summarise(tokenizer, split, round_trip(tokenizer, split.measured_chunks()))


def write_report(
    tokenizer: ChunkTokenizer,
    split: Split,
    folder: Path,
    *,
    curve: bool = True,
    progress: Callable[[str], None] = lambda message: None,
) -> dict[str, Any]:
    """Write report.json, reconstruction.png and tokens_vs_error.png, and return the first."""
    from rolltree.actions.plots import plot_reconstruction, plot_trade_off

    trip = round_trip(tokenizer, split.measured_chunks())
    report = {"format_version": 1, **summarise(tokenizer, split, trip)}
    plot_reconstruction(trip, split.joints, folder / "reconstruction.png")
    report["curve"] = trade_off(tokenizer, split, report["rmse"], progress) if curve else []
    plot_trade_off(report, folder / "tokens_vs_error.png")
    write_text(folder / "report.json", json.dumps(report, indent=2) + "\n")
    return report


def as_text(report: dict[str, Any]) -> str:
    r = report
    units = "normalised" if r["normalized"] else "not normalised"
    episodes = f"{r['held_out_episodes']:,} held-out"
    if not r["held_out_episodes"]:
        episodes = f"{r['fitting_episodes']:,} fitted (none is held out)"
    lines = [
        f"method      {r['method']}, {r['vocab_size']:,} ids, "
        f"{r['dictionary_entries']:,} dictionary entries",
        f"chunks      {r['measured_chunks']:,} of {r['time_horizon']} steps and "
        f"{r['action_dim']} joints",
        f"episodes    {episodes}",
        f"tokens      {r['tokens_per_chunk']:.1f} a chunk, at most {r['most_tokens']}",
        f"error       RMSE {r['rmse']:.3g}, peak {r['peak_error']:.3g} ({units})",
    ]
    if "target_rmse" in r:
        lines.append(f"fitted to   RMSE {r['target_rmse']:.3g}, peak {r['max_error']:.3g}")
    if r["refused_chunks"]:
        lines.append(f"refused     {r['refused_chunks']:,} more chunks, as out of range")
    # A name from a user's file must not reach the terminal as a control sequence.
    names = [
        "".join(c if c.isprintable() else ascii(c)[1:-1] for c in joint["name"])
        for joint in r["joints"]
    ]
    title = "in the robot's units"
    width = max(map(len, [title, *names]))
    lines += ["", f"{title:<{width}}{'low':>11}{'high':>11}{'RMSE':>11}{'peak':>11}"]
    for name, joint in zip(names, r["joints"], strict=True):
        figures = (f"{joint[key]:>11.4g}" for key in ("low", "high", "rmse", "peak_error"))
        lines.append(f"{name:<{width}}{''.join(figures)}")
    return "\n".join(lines)
