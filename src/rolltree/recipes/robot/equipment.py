"""Giving a robot's environment what belongs to the run: the model's codec, and a reward model."""

from pathlib import Path
from typing import Any

from rolltree.chat.template import Chat
from rolltree.datasets.video import write_video
from rolltree.envs.registry import EnvFactory
from rolltree.episodes.record import Episode, text_of
from rolltree.errors import InputError
from rolltree.recipes.config import Config


def equipped(factory: EnvFactory, config: Config, chat: Chat) -> EnvFactory:
    if not config.is_robot:
        return factory
    if chat.robot is None:
        raise InputError(
            f"model.name: {config.model.name} has no action tokens. "
            "Name the model/ folder that `rolltree train robot` wrote."
        )
    parts: dict[str, Any] = {"codec": chat.robot}
    if config.robot.reward_model:
        from rolltree.preferences.reward_model import RewardModel

        judge = RewardModel.from_pretrained(config.robot.reward_model)
        parts["judge"] = lambda task, frames: judge.predict(task, frames).success

    def make() -> Any:
        robot = factory()
        vars(robot).update(parts)
        return robot

    return make


def check_can_film(config: Config, path: Path) -> None:
    if config.env.name != "robot":
        raise InputError("--video is for the robot environment.")
    if path.exists():
        raise InputError(f"{path} already exists, and is never overwritten.")


def film(factory: EnvFactory, episode: Episode, path: Path) -> None:
    """Play an episode's actions again from its seed, with the camera on."""
    robot: Any = factory()
    replies = [text_of(m["content"]) for m in episode.messages if m["role"] == "assistant"]
    write_video(path, *robot.film(episode.seed, replies))
