"""Giving a robot's environment what belongs to the run: the model's codec, and a reward model."""

from typing import Any

from rolltree.chat.template import Chat
from rolltree.envs.registry import EnvFactory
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
