"""`rolltree eval --video`."""

from pathlib import Path
from typing import Any

from rolltree.datasets.video import codec_for, write_video
from rolltree.envs.registry import EnvFactory
from rolltree.episodes.record import Episode, text_of
from rolltree.errors import InputError
from rolltree.recipes.config import Config


def check_can_film(config: Config, path: Path) -> None:
    if config.env.name != "robot":
        raise InputError("--video is for the robot environment.")
    if path.exists():
        raise InputError(f"{path} already exists, and is never overwritten.")
    codec_for(path)


def film(factory: EnvFactory, episode: Episode, path: Path) -> None:
    """Play an episode's actions again from its seed, with the camera on."""
    robot: Any = factory()
    replies = [text_of(m["content"]) for m in episode.messages if m["role"] == "assistant"]
    write_video(path, *robot.film(episode.seed, replies))
