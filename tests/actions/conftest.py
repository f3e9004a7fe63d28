import numpy as np
import pytest

from rolltree.actions import ActionTokenizer, ResidualFASTActionProcessor


def _motion(count, horizon=12, seed=0):
    """Two smooth joints and a gripper that sometimes closes."""
    rng = np.random.default_rng(seed)
    speed = rng.normal(0, 0.03, (count, 1, 2)) + rng.normal(0, 0.01, (count, horizon, 2)).cumsum(1)
    arm = rng.uniform(-0.7, 0.7, (count, 1, 2)) + speed.cumsum(axis=1)
    closed = np.arange(horizon) > rng.integers(-3 * horizon, 3 * horizon, (count, 1))
    return np.dstack([arm, np.where(closed, 1.0, -1.0)])


@pytest.fixture(scope="session")
def motion():
    return _motion


@pytest.fixture(scope="session")
def tokenizer():
    return ActionTokenizer.fit(_motion(800), vocab_size=256, target_rmse=0.02, normalize=False)


@pytest.fixture(scope="session")
def residual():
    return ResidualFASTActionProcessor.fit(_motion(400), vocab_size=256)
