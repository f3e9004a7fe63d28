"""What an environment is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rolltree.chat.replies import Action
from rolltree.datasets import Task
from rolltree.episodes import Episode

FIRST_HELD_OUT_SEED = 2**30
"""Training uses the seeds below this one, and evaluation those from it on."""


@dataclass(frozen=True)
class Observation:
    content: Any = ""
    """All that the model reads: text, an image, or a list of both."""
    reward_breakdown: Mapping[str, float] = field(default_factory=dict)
    """This step's reward, in named parts."""
    terminated: bool = False
    """The task is over, won or lost."""
    truncated: bool = False
    """The environment's own time ran out."""
    success: bool | None = None
    legal_actions: Sequence[Action] | None = None
    """What is possible now, where that is a short list."""
    info: Mapping[str, Any] = field(default_factory=dict)

    @property
    def reward(self) -> float:
        return math.fsum(self.reward_breakdown.values())

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class Environment(Protocol):
    """One episode's world. The keys of `[env]` in a config are its constructor's arguments.

    It may also have:

    - `system_prompt`: text.
    - `tools`: typed functions or JSON schemas, read after `reset`. Calls are checked against
      them before they reach `step`.
    - `reply_format`: a regular expression for its replies, where it lists no legal actions.
    - `max_turns`, `max_new_tokens`: the defaults for those keys of `[rollout]`.
    - `abandon()`: the reward parts due when a limit of the run ends the episode.
    - `expert()`: the scripted policy's next action.
    - `close()`.
    - `hidden_fields` and `lookalikes`, for `rolltree audit`.
    """

    async def reset(self, seed: int, task: Task | None) -> Observation:
        """Start over. The content is the prompt, or is added to the prompt of the `task`."""

    async def step(self, action: Action) -> Observation:
        """Take one tool call, or the text of a turn that called none."""


EnvFactory = Callable[[], Environment]


class LearnedReward(Protocol):
    """A reward that is fitted to the policy's own episodes as the run goes on."""

    def review(self, groups: list[list[Episode]], step: int | None) -> list[list[Episode]]:
        """The groups with their final rewards. Every rank is shown all that were played, and
        `step` is None for those that the model is not trained on.
        """

    def save(self, checkpoint: Path, step: int) -> None: ...

    def load(self, checkpoint: Path) -> None: ...


class ModelHook(ABC):
    """An environment whose actions need a model made for them, as a robot's need action tokens.
    The trainer reaches all that is particular to robots through this.
    """

    @classmethod
    @abstractmethod
    def adapt_settings(cls, settings: dict[str, Any], overrides: Mapping[str, Any]) -> None:
        """Change the settings of a config that names it, before they are checked."""

    @classmethod
    @abstractmethod
    def prepare_model(cls, config: Any, model: Any, folder: Path, progress: Any) -> tuple[Any, Any]:
        """The `[model]` to train, which may be saved in the run's folder, and examples for SFT."""

    @classmethod
    @abstractmethod
    def learned_reward(cls, config: Any) -> LearnedReward | None: ...

    @classmethod
    @abstractmethod
    def bind_model(cls, factory: EnvFactory, config: Any, chat: Any, reward: Any) -> EnvFactory:
        """The factory of its instances, given the loaded model's chat and the learned reward."""

    @abstractmethod
    def film(self, episode: Episode, path: Path) -> None: ...


class SelfPlaying(ABC):
    """What `env.name` names where it calls the model itself, and is not stepped: an agent."""

    @staticmethod
    @abstractmethod
    async def play(setup: Any, sampler: Any, rollout: Any) -> None:
        """Takes the place of `rolltree.rollout.runner.play_environment`."""
