"""A model that judges a trajectory's frames against its task's text. This imports torch."""

from rolltree.preferences.reward_model.evaluation import RewardReport, evaluate_reward_model
from rolltree.preferences.reward_model.model import Prediction, RewardModel

__all__ = ["Prediction", "RewardModel", "RewardReport", "evaluate_reward_model"]
