from typing import Literal

from pydantic import Field

from rolltree._util.settings import Section


class RobotConfig(Section):
    demonstrations: int = Field(default=500, ge=1, le=100_000)
    """Episodes of the scripted policy that SFT learns from, for each part of a mixture."""
    noise: float = Field(default=0.04, ge=0, le=0.5)
    """The chance at each step that the script is pushed off its path, and shows the way back."""
    horizon: int = Field(default=8, ge=1, le=512)
    """Steps in a chunk."""
    method: Literal["phrases", "residual-fast", "intent", "fast", "bins"] = "phrases"
    """The action tokenizer."""
    vocab_size: int | None = Field(default=None, ge=2, le=65_536)
    """Its number of tokens. By default [the method's own](robot-actions.md#methods)."""
    target_rmse: float | None = Field(default=None, gt=0)
    """For `phrases`: the error to fit to, where a joint's usual range is -1 to 1. By default just
    under FAST's."""
    scale: float = Field(default=10, gt=0)
    """For the kinds of FAST: what coefficients are multiplied by before rounding."""
    state_bins: int = Field(default=128, ge=4, le=1024)
    """Tokens for each column of the state."""
    state_columns: list[int] | None = None
    """The columns that the model sees. By default all that change; of Meta-World's, the places."""
    width: int = Field(default=96, ge=32, le=8192, multiple_of=32)
    """The width of the model `scratch`."""
    layers: int = Field(default=2, ge=1, le=128)
    """Its layers."""
    image_size: int = Field(default=96, ge=32, le=256, multiple_of=32)
    """It squeezes each camera frame to a square with this side, in patches of 32 pixels."""
    reward_model: str | None = None
    """A folder from `rolltree reward train`. Its chance of success is added to the reward."""
