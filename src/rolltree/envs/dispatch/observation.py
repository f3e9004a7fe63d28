from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rolltree.envs import Observation

HIDDEN_FIELDS = ("prep_remaining", "ready_at", "traffic", "seed")


@dataclass(frozen=True)
class DispatchObservation(Observation):
    verifier_status: str = "in_progress"
    """in_progress, delivered, partial (out of time, with something picked up) or timed_out."""
    action_mask: tuple[bool, ...] = ()
    """For each tool in order, whether some call of it is legal."""
    state: Mapping[str, Any] = field(default_factory=dict)

    @property
    def summary_text(self) -> str:
        return self.content
