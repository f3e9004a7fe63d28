"""`rolltree actions`: fit and measure tokenizers of robot actions."""

import json
import sys
import time
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rolltree.errors import InputError

if TYPE_CHECKING:
    from rolltree.datasets.robot import Recording

app = typer.Typer(
    help="Turn chunks of robot actions into tokens and back.\n\n"
    "Example: rolltree actions fit my_lerobot_folder --out tokenizer",
    no_args_is_help=True,
)

Data = Annotated[
    list[Path],
    typer.Argument(help="A LeRobot folder, or NumPy, HDF5, CSV or JSON files, or their folder."),
]
Out = Annotated[
    Path | None, typer.Option(help="The folder to write.", show_default="a new one under runs/")
]
Fields = Annotated[
    list[str] | None,
    typer.Option(
        "--field",
        help="A field or column to read, or a pattern such as 'joint_*'. Repeat to join several.",
        show_default="action",
    ),
]
Horizon = Annotated[int | None, typer.Option(help="Steps in a chunk.", show_default="one second")]
Fps = Annotated[float | None, typer.Option(help="Frames a second, where the files do not say.")]
HeldOut = Annotated[float, typer.Option(help="The share of episodes kept for measuring.")]
Json = Annotated[bool, typer.Option("--json", help="Print the figures as one JSON object.")]


@app.command()
def fit(
    data: Data,
    out: Out = None,
    fields: Fields = None,
    horizon: Horizon = None,
    fps: Fps = None,
    method: Annotated[
        str, typer.Option(help="phrases (ActionTokenizer), residual-fast, intent, fast or bins.")
    ] = "phrases",
    vocab_size: Annotated[
        int | None, typer.Option(help="The number of ids.", show_default="256 or 1024")
    ] = None,
    target_rmse: Annotated[
        float | None,
        typer.Option(help="phrases: the normalised error.", show_default="just under FAST's"),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(help="phrases: the cap on any value's error.", show_default="from the data"),
    ] = None,
    scale: Annotated[
        float | None, typer.Option(help="FAST methods: rounding is to 1/scale.", show_default="10")
    ] = None,
    k_intent: Annotated[
        int | None,
        typer.Option(help="residual-fast, intent: the intent's frequencies.", show_default="5"),
    ] = None,
    normalize: Annotated[
        bool, typer.Option(help="Map each joint's 1st and 99th percentiles to -1 and 1.")
    ] = True,
    held_out: HeldOut = 0.2,
    as_json: Json = False,
) -> None:
    """Fit a tokenizer, save it, and measure it on held-out episodes.

    Example: rolltree actions fit my_lerobot_folder --target-rmse 0.01 --out tokenizer
    """
    from rolltree.actions.report import measure
    from rolltree.actions.split import RECORD, split_episodes
    from rolltree.actions.storage import check_can_save

    out = _folder(out)
    check_can_save(out, RECORD)
    recording = _read(data, fields)
    split = split_episodes(recording, _horizon(horizon, fps or recording.fps), held_out)
    given = {
        "vocab_size": vocab_size,
        "target_rmse": target_rmse,
        "max_error": max_error,
        "scale": scale,
        "k_intent": k_intent,
    }
    options = {name: value for name, value in given.items() if value is not None}
    _say(f"fitting {method} to {len(split.fitting):,} of the episodes")
    tokenizer = split.fit(method, normalize=normalize, **options)
    tokenizer.save_pretrained(out)
    split.save(out)
    _say(f"saved the tokenizer in {out}")
    _show(measure(tokenizer, split), as_json)


@app.command()
def report(
    data: Data,
    tokenizer: Annotated[
        Path | None,
        typer.Option(help="A saved tokenizer, or published FAST files.", show_default="fit one"),
    ] = None,
    out: Out = None,
    fields: Fields = None,
    horizon: Horizon = None,
    fps: Fps = None,
    held_out: HeldOut = 0.2,
    curve: Annotated[
        bool, typer.Option(help="Fit nine more tokenizers for the plot of tokens against error.")
    ] = True,
    as_json: Json = False,
) -> None:
    """Give tokens a chunk and errors, and plot reconstruction and the trade-off.

    Example: rolltree actions report my_lerobot_folder --tokenizer tokenizer --out report
    """
    from rolltree.actions import FASTActionProcessor, load_tokenizer
    from rolltree.actions.report import check_can_report, write_report
    from rolltree.actions.split import fitted_episodes, split_episodes

    out = _folder(out)
    check_can_report(out)
    loaded = load_tokenizer(tokenizer) if tokenizer else None
    recording = _read(data, fields)
    if horizon is None and loaded:
        horizon = loaded.time_horizon
    fitted = fitted_episodes(tokenizer, recording.joints) if tokenizer else None
    split = split_episodes(recording, _horizon(horizon, fps or recording.fps), held_out, fitted)
    if loaded is None:
        _say(f"fitting phrases to {len(split.fitting):,} of the episodes")
        loaded = split.fit("phrases")
    elif fitted is None:
        _say(f"{tokenizer} does not record its episodes, so it may have seen the held-out ones")
        if isinstance(loaded, FASTActionProcessor) and loaded.action_dim is None:
            _say("it has no normalisation, so the actions are normalised for it")
            loaded.normalization = split.normalization()
    figures = write_report(loaded, split, out, curve=curve, progress=_say)
    _say(f"wrote report.json, reconstruction.png and tokens_vs_error.png in {out}")
    _show(figures, as_json)


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _folder(out: Path | None) -> Path:
    if out is None:
        stem = Path("runs") / time.strftime("actions-%Y%m%d-%H%M%S")
        return next(p for n in count() if not (p := Path(f"{stem}{f'-{n}' if n else ''}")).exists())
    if any(path.exists() and not path.is_dir() for path in (out, *out.parents)):
        raise InputError(f"{out}: --out must be a folder, and a file is in its way.")
    return out


def _read(data: list[Path], fields: list[str] | None) -> "Recording":
    from rolltree.datasets.robot import read_actions
    from rolltree.datasets.table import quoted

    recording = read_actions(data, fields or ())
    frames = sum(len(episode.actions) for episode in recording.episodes)
    _say(f"read {frames:,} frames of {quoted(recording.joints, 8)}")
    for note in recording.notes:
        _say(note)
    return recording


def _horizon(horizon: int | None, fps: float | None) -> int:
    if horizon is not None:
        return horizon
    if fps is None or not 0 < fps < 1e6:
        raise InputError(
            "there is no usable frame rate, so the length of a chunk is unknown. "
            "Give --fps for chunks of one second, or --horizon in steps."
        )
    return max(1, round(fps))


def _show(figures: dict[str, Any], as_json: bool) -> None:
    from rolltree.actions.report import as_text

    if figures["short_episodes"]:
        _say(f"episodes left out as shorter than a chunk: {figures['short_episodes']:,}")
    print(json.dumps(figures) if as_json else as_text(figures))
