"""The frozen model that scores a student's samples, for distillation."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch

from rolltree.episodes import Episode
from rolltree.errors import InputError
from rolltree.models.config import ModelConfig
from rolltree.models.loading import load_chat, load_policy, model_limit
from rolltree.training.ranks import Ranks
from rolltree.training.scoring import Scorer, budget_of, halving


class Teacher:
    """Each rank has a whole copy, and scores its share of the groups."""

    def __init__(self, name: str, student: ModelConfig, window: int, ranks: Ranks) -> None:
        config = student.model_copy(update={"name": name, "train_vision": False})
        try:
            ours, theirs = (load_chat(each).tokenizer.get_vocab() for each in (student, config))
            if differing := {token for token, _ in ours.items() ^ theirs.items()}:
                raise InputError(
                    f"{name} has another vocabulary than {student.name}: {len(differing):,} "
                    f"tokens differ, such as {min(differing)!r}. Choose a model of the same family."
                )
            if (limit := model_limit(config)) and limit < window:
                raise InputError(
                    f"{name} reads up to {limit} tokens. Set context.max_tokens={limit}."
                )
            self._policy, self._ranks = load_policy(config, training=False), ranks
        except InputError as error:
            cause = str(error).removeprefix("model.name: ")
            raise InputError(f"train.teacher_model: {cause}") from error

    @torch.no_grad()
    def logprobs(
        self, episodes: Sequence[Episode], micro_batch_tokens: int | None
    ) -> list[np.ndarray]:
        groups = [list(group) for _, group in groupby(episodes, lambda e: e.group_id)]
        own = self._ranks.shard(groups)
        sessions = [s for group in own for e in group for s in e.sessions if s.trained_tokens]
        values = np.zeros(sum(session.trained_tokens for session in sessions), np.float32)

        def score(budget: int) -> None:
            for chunk in Scorer(self._policy, sessions, budget).chunks():
                values[chunk.indices] = chunk.logprobs.cpu().numpy()

        with self._ranks.propagate_errors():
            halving(self._policy, budget_of(self._policy, micro_batch_tokens), score)
        ends = np.cumsum([e.trained_tokens for group in own for e in group], dtype=int)
        parts = iter(np.split(values, ends))
        scored = self._ranks.unshard([[next(parts) for _ in group] for group in own])
        return [logprobs for group in scored for logprobs in group]
