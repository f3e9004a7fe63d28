"""Residual FAST's alphabet, in which any integer up to a billion can be written.

Each symbol adds a value to the current coefficient, and then advances by some positions:

    markers    add nothing, and stay
    zeros      advance by 1 to 7, by 8 to 56 in eights, or by 64
    carries    add ± reach times a power of 4, and stay
    values     add ±1 to ± reach, and advance by 1
"""

from dataclasses import dataclass

import numpy as np

from rolltree.actions.chunks import Ints

LARGEST_INTEGER = 10**9
INTENT, RESIDUAL = 0, 1

_RUNS = [*range(1, 8), *range(8, 65, 8)]
_POWERS = 4 ** np.arange(15)
_FIRST_RUN = 2
_FIRST_CARRY = _FIRST_RUN + len(_RUNS)
FIRST_VALUE = _FIRST_CARRY + 2 * len(_POWERS)


@dataclass(frozen=True)
class Alphabet:
    reach: int

    def __len__(self) -> int:
        return FIRST_VALUE + 2 * self.reach

    def meanings(self) -> tuple[Ints, Ints]:
        """What each symbol adds, and how far it advances."""
        sizes = np.append(self.reach * _POWERS, np.arange(1, self.reach + 1))
        adds = np.append(np.zeros(_FIRST_CARRY, np.int64), np.outer(sizes, [1, -1]))
        return adds, np.array([0, 0, *_RUNS, *[0] * 2 * len(_POWERS), *[1] * 2 * self.reach])

    def write(self, integers: Ints, intent_size: int) -> Ints:
        """The symbols of (B, N) integers, one chunk after the other."""
        count, length = integers.shape
        # Markers enter as non-zero values, which ends the runs of zeros before them. One more
        # after the last chunk ends its run.
        flat = np.ones(count * (length + 2) + 1, np.int32)
        marked = flat[:-1].reshape(count, length + 2)
        marked[:, 1 : intent_size + 1] = integers[:, :intent_size]
        marked[:, intent_size + 2 :] = integers[:, intent_size:]
        places = np.flatnonzero(flat != 0)
        values = flat[places]
        carries, rest = np.divmod(np.abs(values) - 1, self.reach)
        negative = values < 0
        own = FIRST_VALUE + 2 * rest + negative
        starts = np.arange(count) * (length + 2)
        own[np.searchsorted(places, starts)] = INTENT
        own[np.searchsorted(places, starts + intent_size + 1)] = RESIDUAL

        zeros = np.diff(places, prepend=-1) - 1
        gaps, large = np.flatnonzero(zeros), np.flatnonzero(carries)
        sixty_fours, eights, ones = zeros[gaps] >> 6, zeros[gaps] >> 3 & 7, zeros[gaps] & 7
        digits = carries[large, None] // _POWERS % 4
        carry = _FIRST_CARRY + 2 * np.arange(len(_POWERS)) + negative[large, None]
        # Symbols inserted at one place keep this order: zeros, and then carries.
        extras = [
            (gaps, np.full(len(gaps), _FIRST_CARRY - 1), sixty_fours),
            (gaps, _FIRST_RUN + 6 + eights, eights > 0),
            (gaps, _FIRST_RUN - 1 + ones, ones > 0),
            (large.repeat(len(_POWERS)), carry[:, ::-1].ravel(), digits[:, ::-1].ravel()),
        ]
        before, symbols, times = (np.concatenate(column) for column in zip(*extras, strict=True))
        written = np.insert(own, before.repeat(times), symbols.repeat(times))
        return written[:-1].astype(np.int64)
