"""A tokenizer's figures on a robot's episodes, as text and as a folder with plots."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rolltree._util.files import write_text
from rolltree._util.outputs import check_output, json_has
from rolltree.actions.calibration import rms
from rolltree.actions.chunks import ActionRangeError, Floats, Ints, apply
from rolltree.actions.fast import FASTActionProcessor
from rolltree.actions.methods import ChunkTokenizer, fit_tokenizer
from rolltree.actions.residual_fast import ResidualFASTActionProcessor
from rolltree.actions.split import Split
from rolltree.actions.tokenizer import ActionTokenizer


@dataclass(frozen=True)
class RoundTrip:
    chunks: Floats  # (B, T, D), in the robot's units
    decoded: Floats
    errors: Floats  # the same shape, normalised
    tokens: Ints  # (B,)
    refused: int  # chunks that were out of the tokenizer's range, and are not among the above


def round_trip(tokenizer: ChunkTokenizer, chunks: Floats) -> RoundTrip:
    encoded = {}
    for index, chunk in enumerate(chunks):
        try:
            encoded[index] = tokenizer.encode(chunk)[0]
        except ActionRangeError as error:
            if not encoded and index == len(chunks) - 1:
                raise ActionRangeError(f"every measured chunk was refused: {error}") from error
    kept, rows = chunks[list(encoded)], list(encoded.values())
    options: dict[str, Any] = {}
    if isinstance(tokenizer, FASTActionProcessor | ResidualFASTActionProcessor):
        options = {"time_horizon": chunks.shape[1], "action_dim": chunks.shape[2]}
    decoded = tokenizer.decode(rows, **options)
    errors = apply(tokenizer.normalization, decoded) - apply(tokenizer.normalization, kept)
    return RoundTrip(kept, decoded, errors, np.array([*map(len, rows)]), len(chunks) - len(kept))


def summarise(tokenizer: ChunkTokenizer, split: Split, trip: RoundTrip) -> dict[str, Any]:
    """The object that `--json` prints. Only the joints' errors are in the robot's units."""
    errors = trip.decoded - trip.chunks
    summary = {
        "method": tokenizer.method,
        "vocab_size": tokenizer.vocab_size,
        "dictionary_entries": tokenizer.dictionary_entries,
        "time_horizon": split.horizon,
        "action_dim": len(split.joints),
        "normalized": tokenizer.normalization is not None,
        "fitting_episodes": len(split.fitting),
        "held_out_episodes": len(split.held_out),
        "short_episodes": split.too_short,
        "measured_chunks": len(trip.tokens),
        "refused_chunks": trip.refused,
        "tokens_per_chunk": float(trip.tokens.mean()),
        "most_tokens": int(trip.tokens.max()),
        "rmse": rms(trip.errors),
        "peak_error": float(np.abs(trip.errors).max()),
    }
    if isinstance(tokenizer, ActionTokenizer):
        summary |= {"target_rmse": tokenizer.target_rmse, "max_error": tokenizer.max_error}
    summary["joints"] = [
        {
            "name": name,
            "low": float(trip.chunks[..., joint].min()),
            "high": float(trip.chunks[..., joint].max()),
            "rmse": rms(errors[..., joint]),
            "peak_error": float(np.abs(errors[..., joint]).max()),
        }
        for joint, name in enumerate(split.joints)
    ]
    return summary


def trade_off(
    tokenizer: ChunkTokenizer, split: Split, rmse: float, progress: Callable[[str], None]
) -> list[dict[str, Any]]:
    """Tokens against error for three methods, each fitted anew at three settings.

    They use the tokenizer's normalisation and vocabulary size, so that all points compare.
    """
    chunks, measured = split.fitting_chunks(), split.measured_chunks()
    centre = getattr(tokenizer, "target_rmse", None) or max(rmse, 1e-3)
    # Scale 10 gives an error near 0.02.
    settings = [("phrases", "target_rmse", centre * factor) for factor in (0.5, 1, 2)]
    for method in ("residual-fast", "fast"):
        settings += [(method, "scale", 0.2 / centre / factor) for factor in (0.5, 1, 2)]
    points = []
    for method, name, value in settings:
        progress(f"fitting {method} at {name} {value:.3g}")
        options: dict[str, Any] = {
            name: value,
            "vocab_size": int(np.clip(tokenizer.vocab_size, 256, 4096)),
            "normalize": tokenizer.normalization or False,
        }
        try:
            trip = round_trip(fit_tokenizer(chunks, method, **options), measured)
        except ActionRangeError as error:
            progress(f"left out of the curve: {error}")
            continue
        figures = {"tokens_per_chunk": float(trip.tokens.mean()), "rmse": rms(trip.errors)}
        points.append({"method": method, name: value, **figures, "refused_chunks": trip.refused})
    return points


def measure(tokenizer: ChunkTokenizer, split: Split) -> dict[str, Any]:
    return summarise(tokenizer, split, round_trip(tokenizer, split.measured_chunks()))


def check_can_report(folder: Path) -> None:
    earlier = json_has(folder / "report.json", "format_version", "tokens_per_chunk")
    for name in ("report.json", "reconstruction.png", "tokens_vs_error.png"):
        check_output(folder / name, lambda _: earlier)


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
    report["curve"] = trade_off(tokenizer, split, report["rmse"], progress) if curve else []
    # Write this first: a later run replaces the plots only if it finds this file.
    write_text(folder / "report.json", json.dumps(report, indent=2) + "\n")
    plot_reconstruction(
        trip.chunks, trip.decoded, trip.errors, split.joints, folder / "reconstruction.png"
    )
    plot_trade_off(report, folder / "tokens_vs_error.png")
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
