"""Environments: the protocol, tools, and the built-in ones."""

from rolltree.chat.replies import Action, ToolCall
from rolltree.datasets import Task
from rolltree.envs.protocol import FIRST_HELD_OUT_SEED, Environment, Observation

__all__ = ["FIRST_HELD_OUT_SEED", "Action", "Environment", "Observation", "Task", "ToolCall"]
