"""What every robot's environment has: demonstrations to learn from, and the model's codec."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from rolltree.chat.template import Chat
from rolltree.config import Config
from rolltree.envs.protocol import LearnedReward, ModelHook
from rolltree.envs.registry import EnvFactory
from rolltree.episodes.record import Episode
from rolltree.errors import InputError
from rolltree.progress import Progress
from rolltree.robot.codec import RobotChat, RobotCodec
from rolltree.robot.demonstrations import Demonstrations

Observed = Literal["state", "camera", "both"]


class RobotEnvironment(ModelHook):
    """The base of an environment whose actions are chunks. Before `reset`, it is given `codec`:
    `codec.show(state, frame)` is an observation's content, and `codec.read(reply)` a (T, D) chunk.
    """

    codec: RobotCodec
    judge: Callable[..., float] | None = None
    """With `robot.reward_model`, `judge(task, frames, success)` is the chance of success. The run
    checks the model against some episodes' `success`, which is None where it is not known."""
    judges_last_frame = False
    """The judge looks at the last frame alone, so no other needs to be rendered."""

    def demonstrate(
        self, count: int, horizon: int, noise: float, seed: int, done: Callable[[], None]
    ) -> Demonstrations:
        """What the action tokenizer and the first SFT learn from. Call `done` per episode."""
        raise InputError(f"{type(self).__name__} needs a demonstrate method, to train a new model.")

    def _check_observes(self, observe: Observed) -> None:
        trained = "state" if not self.codec.camera else "both" if self.codec.states else "camera"
        if observe != trained:
            raise InputError(f"env.observe: this model was trained with {trained}.")

    def film(self, episode: Episode, path: Path) -> None:
        raise InputError(f"--video: {type(self).__name__} has no camera to film with.")

    @classmethod
    def adapt_settings(cls, settings: dict[str, Any], overrides: Mapping[str, Any]) -> None:
        # `RobotPolicy` always decodes under the tokenizer's grammar, so that need not be taught.
        train = settings.setdefault("train", {})
        train.setdefault("format_weight", 0.0)
        is_simulator = not settings.get("mixture") and settings["env"]["name"] == "robot"
        if not (is_simulator and isinstance(data := train.get("data"), str)):
            return
        if not (Path(data).is_file() or Path(data, "run.json").exists()):
            # A LeRobot folder takes the place of the simulator and of its scripted policy.
            own = {k: v for k, v in settings["env"].items() if k not in ("execute", "max_steps")}
            settings["env"] = own | {"name": "lerobot", "folder": train.pop("data")}
            rate = train.pop("sft_learning_rate", None)
            if rate and "train.learning_rate" not in overrides:
                train["learning_rate"] = rate
            train |= {"algorithm": overrides.get("train.algorithm", "sft")}
            train |= {"sft_steps": overrides.get("train.sft_steps", 0)}

    @classmethod
    def prepare_model(cls, config: Config, model: Any, folder: Path, progress: Progress) -> Any:
        from rolltree.robot.preparation import prepare_robot

        return prepare_robot(config, model, folder, progress)

    @classmethod
    def learned_reward(cls, config: Config) -> LearnedReward | None:
        if not config.robot.reward_model:
            return None
        from rolltree.robot.reward import CheckedReward

        return CheckedReward(config.robot.reward_model, config.seed)

    @classmethod
    def bind_model(cls, factory: EnvFactory, config: Config, chat: Chat, reward: Any) -> EnvFactory:
        if not isinstance(chat, RobotChat):
            raise InputError(
                f"model.name: {config.model.name} has no action tokens. "
                "Name the model/ folder that `rolltree train robot` wrote."
            )
        parts: dict[str, Any] = {"codec": chat.robot}
        if reward:
            parts |= {"judge": reward, "judges_last_frame": reward.frames == 1}

        def make() -> Any:
            robot = factory()
            vars(robot).update(parts)
            return robot

        return make
