"""Marking a reply against a task's answer."""

from rolltree.envs.grading.graders import Grader, build_grader
from rolltree.envs.grading.words import exact_match, f1

__all__ = ["Grader", "build_grader", "exact_match", "f1"]
