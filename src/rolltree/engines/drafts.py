"""Guesses of what a turn will write next, so that one pass can write many tokens.

An agent repeats itself: most of a tool call is the same in every turn. The model reads the guess,
and each token is then sampled as ever. The guess holds for as long as they agree, so it changes no
token and no probability.
"""

import math
from collections.abc import Sequence

CONTEXT = 4
_SURE = math.log(0.7)
_MOST_ENTRIES = 1 << 18


class Drafts:
    def __init__(self) -> None:
        self._next: dict[tuple[int, ...], int] = {}

    def learn(self, before: Sequence[int], token: int, logprob: float) -> None:
        """Only what the model was sure of is guessed, so that free text wastes no work."""
        key = tuple(before[-CONTEXT:])
        if logprob < _SURE:
            self._next.pop(key, None)
        elif len(self._next) < _MOST_ENTRIES:
            self._next[key] = token

    def guess(self, before: Sequence[int], most: int, stop_ids: Sequence[int]) -> list[int]:
        tokens = list(before[-CONTEXT:])
        known = len(tokens)
        while len(tokens) < known + most:
            token = self._next.get(tuple(tokens[-CONTEXT:]))
            if token is None or token in stop_ids:
                break
            tokens.append(token)
        return tokens[known:]
