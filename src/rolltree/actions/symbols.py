"""Residual FAST's alphabet, in which any integer up to a billion can be written.

Each symbol adds a value to the current coefficient, and then advances by some positions:

    markers    add nothing, and stay
    zeros      advance by 1 to 7, by 8 to 56 in eights, or by 64
    carries    add ± reach times a power of 4, and stay
    values     add ±1 to ± reach, and advance by 1
"""

from dataclasses import dataclass

import numpy as np

from rolltree.actions.chunks import Ints, ragged_range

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
        values = flat.take(places)
        magnitudes, negative = np.abs(values) - 1, values < 0
        large = np.flatnonzero(magnitudes >= self.reach)
        carries, magnitudes[large] = np.divmod(magnitudes[large], self.reach)
        own = FIRST_VALUE + 2 * magnitudes + negative
        starts = np.arange(count) * (length + 2)
        own[places.searchsorted(starts)] = INTENT
        own[places.searchsorted(starts + intent_size + 1)] = RESIDUAL

        # Before each value come its sixty-fours, eights and single zeros, and then its carries.
        zeros = np.zeros(len(places), np.int32)
        zeros[1:] = places[1:] - places[:-1] - 1
        eights, ones = zeros >> 3 & 7, zeros & 7
        digits = carries[:, None] // _POWERS % 4
        carried = digits.sum(axis=1)
        sizes = (zeros >> 6) + (eights > 0) + (ones > 0) + 1
        sizes[large] += carried
        lasts = sizes.cumsum() - 1
        written = np.full(lasts[-1] + 1, _FIRST_CARRY - 1)
        before = lasts - 1
        before[large] -= carried
        some = np.flatnonzero(eights > 0)
        written[before[some] - (ones[some] > 0)] = _FIRST_RUN + 6 + eights[some]
        some = np.flatnonzero(ones > 0)
        written[before[some]] = _FIRST_RUN - 1 + ones[some]
        if len(large):
            carry = _FIRST_CARRY + 2 * np.arange(len(_POWERS)) + negative[large, None]
            highest_first = carry[:, ::-1].ravel().repeat(digits[:, ::-1].ravel())
            written[ragged_range(before[large] + 1, carried)] = highest_first
        written[lasts] = own
        return written[:-1]
