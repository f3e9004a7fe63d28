"""The recommended tokenizer: few tokens at an error that the user names."""

import warnings
from collections.abc import Sequence
from dataclasses import fields
from itertools import chain, islice
from typing import Literal, Self, overload

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from rolltree.actions import storage
from rolltree.actions.basis import Basis, fit_basis
from rolltree.actions.calibration import (
    default_rmse,
    estimate_steps,
    plain_rounding,
    refine_step,
    rms,
)
from rolltree.actions.chunks import (
    ActionDecodeError,
    ActionRangeError,
    Actions,
    Floats,
    IncompleteChunkWarning,
    Ints,
    Normalization,
    TokenIds,
    apply,
    blocks,
    check_count,
    check_positive,
    check_range,
    flat_ids,
    id_lists,
    invert,
    range_advice,
)
from rolltree.actions.dictionary import Dictionary, Mixture, build_dictionary
from rolltree.actions.grammar import END, FIRST_PHRASE, LARGEST_NUMBER, PATCH, Grammar, Reading
from rolltree.actions.sample import draw_sample
from rolltree.actions.search import Search
from rolltree.errors import InputError

_VOCAB_SIZES = (32, 4096)
# In a chunk of so few values, more ids save a token or two, and a policy learns them more slowly.
_SMALL_CHUNK = 64
_CALIBRATION_CHUNKS = 600


class ActionTokenizer:
    """Chunks of one shape to ids and back, coarse motion first. Make one with `fit`.

    `target_rmse` and `max_error` are in normalised units, in which a joint's usual range is -1
    to 1; without normalisation they are in the units of the data.
    """

    method = "phrases"

    def __init__(
        self,
        basis: Basis,
        dictionary: Dictionary,
        normalization: Normalization | None,
        *,
        vocab_size: int,
        step: float,
        target_rmse: float,
        max_error: float,
    ) -> None:
        self.normalization = normalization
        self.vocab_size = check_count("vocab_size", vocab_size, *_VOCAB_SIZES)
        self.target_rmse = float(target_rmse)
        self.max_error = float(max_error)
        self.action_dim: int = basis.time.shape[0]
        self.time_horizon: int = basis.time.shape[1]
        self.dictionary_entries = len(dictionary.ends)
        self._step = float(step)
        self._basis = basis
        self._grammar = Grammar(dictionary, self.vocab_size)
        self._search = Search(self._grammar)

    @classmethod
    def fit(
        cls,
        chunks: Actions,
        *,
        vocab_size: int | None = None,
        target_rmse: float | None = None,
        max_error: float | None = None,
        normalize: bool | Normalization = True,
        basis: Literal["learned", "dct"] = "learned",
    ) -> Self:
        """Fit to (N, T, D) chunks, so that their root mean square error is `target_rmse` or less.
        By default that is just under FAST's on the same chunks.

        No value of any chunk, seen or not, comes back further off than `max_error`. By default
        that is 1.5 times the peak error of plain DCT rounding at the same `target_rmse`.
        """
        if vocab_size is not None:
            vocab_size = check_count("vocab_size", vocab_size, *_VOCAB_SIZES)
        if target_rmse is not None:
            target_rmse = check_positive("target_rmse", target_rmse)
        if max_error is not None:
            max_error = check_positive("max_error", max_error)
        if basis not in ("learned", "dct"):
            raise InputError(f"basis must be learned or dct, not {basis!r}")
        sample = draw_sample(chunks, normalize)
        data = sample.one_horizon()
        probe, target_rmse = data[:_CALIBRATION_CHUNKS], target_rmse or default_rmse(data)
        vocab_size = vocab_size or (256 if data[0].size <= _SMALL_CHUNK else 1024)
        # Fitting is thousands of small products, and threads would wait for each other at each.
        with threadpool_limits(1, user_api="blas"):
            plain_step, plain_peak = plain_rounding(data[:2000], target_rmse)
            max_error = max_error or max(1.5 * plain_peak, 4 * target_rmse)
            axes = fit_basis(data, min(plain_step, max_error), learn=basis == "learned")
            step, ceiling = estimate_steps(probe, axes, target_rmse, max_error)
            coefficients = axes.analyse(data) / step
            if np.abs(coefficients).max() > LARGEST_NUMBER:
                raise ActionRangeError(
                    f"values up to {np.abs(data).max():.3g} are out of range for so small an "
                    f"error. Raise target_rmse and max_error. {range_advice(sample.normalization)}"
                )
            tokenizer = cls(
                axes,
                build_dictionary(Mixture.fit(coefficients), vocab_size - FIRST_PHRASE),
                sample.normalization,
                vocab_size=vocab_size,
                step=step,
                target_rmse=target_rmse,
                max_error=max_error,
            )

            def error_at(step: float) -> float:
                tokenizer._step = step
                readings = [tokenizer._grammar.read(ids) for ids in tokenizer._encode(probe, 0)]
                return rms(tokenizer._normalized(readings) - probe)

            tokenizer._step = refine_step(error_at, step, ceiling, target_rmse)
        return tokenizer

    def encode(self, actions: Actions) -> list[list[int]]:
        """A list of ids for each chunk of (B, T, D). One (T, D) chunk is a batch of one."""
        return [
            ids
            for first, block in blocks(actions, self.time_horizon, self.action_dim)
            for ids in self._encode(apply(self.normalization, block), first)
        ]

    __call__ = encode

    def _encode(self, chunks: Floats, first: int) -> list[list[int]]:
        coefficients = self._basis.analyse(chunks) / self._step
        check_range(coefficients, LARGEST_NUMBER, first, self._step, self.normalization)
        parses = [self._search.parse(row) for row in coefficients]
        readings = [self._grammar.read(list(chain(*items))) for items in parses]
        errors = (self._normalized(readings) - chunks).reshape(len(chunks), -1)
        # The margin keeps the cap true after the result is rounded to float32.
        moves = np.floor(np.abs(errors) / self.max_error + 1e-3)
        for chunk, index in np.argwhere(moves).tolist():
            patch = [PATCH, *self._grammar.spell(2 * index + int(errors[chunk, index] > 0))]
            # The last item completes the chunk, so patches go just before it.
            parses[chunk].insert(-1, patch * int(moves[chunk, index]))
        return [list(chain(*items)) for items in parses]

    @overload
    def decode(self, tokens: TokenIds, *, return_complete: Literal[False] = False) -> Floats: ...

    @overload
    def decode(
        self, tokens: TokenIds, *, return_complete: Literal[True]
    ) -> tuple[Floats, NDArray[np.bool_]]: ...

    def decode(
        self, tokens: TokenIds, *, return_complete: bool = False
    ) -> Floats | tuple[Floats, NDArray[np.bool_]]:
        """Finite (B, T, D) actions for any ids of the vocabulary.

        Ids that stop early give a coarser motion, and those from the first one that is not
        allowed are left out. `return_complete` adds a flag for each chunk, true where neither
        happened. Without it, such chunks raise an `IncompleteChunkWarning`.
        """
        rows = id_lists(tokens)
        ids = iter(flat_ids(rows, self.vocab_size).tolist())
        readings = [self._grammar.read(list(islice(ids, len(row)))) for row in rows]
        actions = invert(self.normalization, self._normalized(readings))
        complete = [self._grammar.is_complete(reading) for reading in readings]
        if return_complete:
            return actions, np.array(complete, bool)
        if not all(complete):
            warnings.warn(
                f"{complete.count(False)} of {len(complete)} chunks are incomplete or invalid, "
                f"first chunk {complete.index(False)}. Pass return_complete=True to see which",
                IncompleteChunkWarning,
                stacklevel=2,
            )
        return actions

    def _normalized(self, readings: Sequence[Reading]) -> Floats:
        chunks = self._basis.synthesise(self._grammar.integers(readings) * self._step)
        for chunk, reading in enumerate(readings):
            for patch in reading.patches:
                step, joint = divmod(patch // 2, self.action_dim)
                chunks[chunk, step, joint] += -self.max_error if patch % 2 else self.max_error
        return chunks

    def allowed_next(self, prefix: Sequence[int]) -> Ints:
        """The ids that may follow, in order. There are none once the chunk is complete."""
        reading = self._grammar.read(flat_ids([prefix], self.vocab_size).tolist())
        if reading.invalid:
            raise ActionDecodeError("no chunk starts with these ids")
        return self._grammar.allowed(reading)

    def position_after(self, prefix: Sequence[int]) -> int | None:
        """The position whose dictionary the next id is read in, or None inside a number."""
        reading = self._grammar.read(prefix)
        return None if reading.in_number else reading.position

    def meanings(self, position: int) -> Floats:
        """(vocab_size, T * D): the coefficients that each id sets at this position, from coarse to
        fine and in quantiser steps. Those that it does not set are NaN.
        """
        grammar = self._grammar
        rows = range(*grammar.first_rows[position : position + 2])
        ends = np.array(grammar.ends[rows.start : rows.stop])
        meanings = np.full((self.vocab_size, grammar.length), np.nan)
        meanings[END] = 0
        meanings[FIRST_PHRASE : FIRST_PHRASE + len(rows)] = np.where(
            np.arange(grammar.length) < ends[:, None],
            grammar.integers([Reading([row]) for row in rows]),
            np.nan,
        )
        meanings[:, :position] = np.nan
        return meanings

    def save_pretrained(self, folder: storage.Folder) -> None:
        settings = {n: getattr(self, n) for n in ("vocab_size", "target_rmse", "max_error")}
        tables = vars(self._basis) | vars(self._grammar.dictionary)
        storage.save(folder, self, tables, **settings, step=self._step)

    @classmethod
    def from_pretrained(cls, folder: storage.Folder) -> Self:
        with storage.reading(folder):
            tables, normalization, settings = storage.load(folder, cls.method)
            dictionary = Dictionary(*(tables[field.name] for field in fields(Dictionary)))
            if dictionary.counts.max() + FIRST_PHRASE > settings["vocab_size"]:
                raise InputError("its dictionary is larger than its vocab_size")
            return cls(
                Basis(*(tables[field.name] for field in fields(Basis))),
                dictionary,
                normalization,
                vocab_size=settings["vocab_size"],
                step=check_positive("step", settings["step"]),
                target_rmse=check_positive("target_rmse", settings["target_rmse"]),
                max_error=check_positive("max_error", settings["max_error"]),
            )
