"""The tables that say how episodes are played and evaluated."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rolltree._util.settings import MAY_CHANGE, NameOrCode, OnlyWith, Section

_WITH_GRPO = OnlyWith("GRPO", lambda train: train.algorithm not in ("sft", "dpo", "distill"))


def _pattern(pattern: str | None) -> str | None:
    if not pattern:
        return None
    from rolltree.engines.reply_format import check_pattern

    return check_pattern(pattern)


class RolloutConfig(Section):
    adaptive: bool = True
    """GRPO: size groups by what is known of their tasks, keep rare successes, branch from good
    episodes, and explore where all tries fail. Without it, GRPO is as published."""
    group_size: int = Field(default=8, ge=1, le=4096)
    """Episodes for each task."""
    groups_per_step: int = Field(default=8, ge=1, le=65536)
    """New tasks for each step."""
    max_extra_groups: Annotated[int, _WITH_GRPO] = Field(default=0, ge=0, le=65536)
    """GRPO: a step may play this many more tasks, in place of groups without variance."""
    temperature: float = Field(default=1.0, ge=0)
    """The sampling temperature in training."""
    legal_actions_only: bool = False
    """Training samples only among the environment's legal actions, and teaches them."""
    reply_format: Annotated[str | None, AfterValidator(_pattern)] = None
    """A regular expression. Training samples only replies that match it, and teaches it."""
    min_new_tokens: int = Field(default=0, ge=0)
    """A free turn cannot stop before it has this many tokens."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """A turn is cut at this many tokens, and the episode ends. By default the environment's
    `max_new_tokens`, or 256."""
    max_turns: int | None = Field(default=None, ge=1)
    """An episode ends after this many turns. By default the environment's `max_turns`, or 32."""
    max_prompt_tokens: Annotated[int | None, MAY_CHANGE] = Field(default=None, ge=1)
    """The longest first prompt. By default all the room; half, to cut one that has tools."""
    long_prompts: Annotated[Literal["refuse", "skip", "cut"], MAY_CHANGE] = "refuse"
    """Stop the run at a longer prompt, leave the task out, or keep the prompt's end."""
    tool_seconds: Annotated[float, MAY_CHANGE] = Field(default=60, gt=0)
    """The time for each call of the environment, a tool or a grader."""
    max_concurrent: Annotated[int, MAY_CHANGE] = Field(default=128, ge=1)
    """Episodes under way at once."""
    cache_mb: Annotated[float | None, MAY_CHANGE] = Field(default=None, gt=0)
    """The memory for keys and values. By default 2,048, or half of a GPU's free memory, and
    at least what the longest session needs."""

    def reply_limit(self, of_environment: int | None = None) -> int:
        """What `max_new_tokens` comes to."""
        own = of_environment and max(of_environment, self.min_new_tokens)
        return self.max_new_tokens or own or 256

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_new_tokens > self.reply_limit():
            raise ValueError("min_new_tokens is above max_new_tokens")
        return self


class ContextConfig(Section):
    max_tokens: Annotated[int | None, MAY_CHANGE] = Field(default=None, ge=16)
    """The longest session. By default 16,000, or the model's limit if that is lower."""
    history: bool = True
    """Without it, each turn is a session of its own: the task, and the latest observation."""
    condenser: NameOrCode = "last_turns"
    """`last_turns`, `memory`, `summary`, `endpoint`, `file.py:function`, or `none` to stop."""
    keep_turns: int = Field(default=4, ge=1)
    """The most recent turns that a new session keeps, as far as they fit in half of its room."""
    memory_tokens: int = Field(default=512, ge=1)
    """The longest memory. It is also held to half of what the task leaves of the window."""
    summary_model: str | None = None
    """The model that writes a `summary`. By default the policy does, and is trained on it."""


class GroupRewardConfig(Section):
    name: NameOrCode = None
    """`judge`, or `file.py:function`: scores each group's episodes together."""
    weight: float = 1.0
    """A score times this is added to the episode's reward."""
    rubric: str | None = None
    """What the judge, which is `endpoint.model`, is to look for."""
    max_tokens: int = Field(default=2048, ge=1)
    """The longest reply of the judge."""


class EvalConfig(Section):
    episodes: int = Field(default=100, ge=0)
    """Episodes before and after training. 0: no evaluation."""
    every: Annotated[int, MAY_CHANGE] = Field(default=0, ge=0)
    """Also evaluate after this many steps, each time, and after the last. 0: never."""
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """Decides the held-out tasks, and the samples on them. By default the run's `seed`."""
    temperature: float = Field(default=0.0, ge=0)
    """0 is greedy."""
    top_k: int = Field(default=0, ge=0, le=2**31 - 1)
    """The model samples among this many of the likeliest tokens. 0: among all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """And then among the fewest likeliest tokens that hold this share of the probability."""
    samples: int = Field(default=1, ge=1, le=4096)
    """Episodes for each task: the k of pass@k."""
    baselines: list[Literal["random", "scripted", "endpoint"]] = Field(default=[])
    """Policies that `train` evaluates beside the model."""
