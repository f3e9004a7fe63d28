"""The robot recipe, given `train.data`."""

from pathlib import Path
from typing import Any


def use_recording(settings: dict[str, Any], changes: dict[str, Any]) -> None:
    """Turn the recipe to SFT on a LeRobot folder, unless the data are stored episodes or a file."""
    path = Path(str(changes["train.data"])).expanduser()
    if path.is_file() or (path / "run.json").exists():
        return
    settings["env"] = {"name": "lerobot"}
    changes["env.folder"] = str(changes.pop("train.data"))
    train = settings["train"]
    rate = changes.pop("train.sft_learning_rate", train.pop("sft_learning_rate"))
    train |= {"algorithm": "sft", "learning_rate": rate}
