"""BPE over a closed alphabet of small integers, matched for a whole batch at once."""

from collections.abc import Iterable, Sequence

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer

from rolltree.actions.chunks import Ints

_LONGEST_PIECE = 24
# The trainer takes text. With no normaliser and no pre-tokenizer, it treats each of these
# private-use characters as one opaque symbol.
_PRIVATE_USE = 0xE000


def learn_pieces(words: Iterable[Ints], alphabet: int, vocab_size: int) -> list[list[int]]:
    """Each symbol as the piece with its own id, then the pieces that BPE merges from the words."""
    tokenizer = Tokenizer(BPE())
    trainer = BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        show_progress=False,
        initial_alphabet=[chr(_PRIVATE_USE + symbol) for symbol in range(alphabet)],
        max_token_length=_LONGEST_PIECE,
    )
    texts = ((word + _PRIVATE_USE).astype("<u2").tobytes().decode("utf-16-le") for word in words)
    tokenizer.train_from_iterator(texts, trainer)
    ids = tokenizer.get_vocab()
    merged = sorted((text for text in ids if len(text) > 1), key=ids.__getitem__)
    pieces = [[ord(character) - _PRIVATE_USE for character in text] for text in merged]
    return [[symbol] for symbol in range(alphabet)] + pieces


class PieceMatcher:
    """Splits symbols into the longest pieces, from the left.

    Replaying the merges in order would give about as many tokens, but one sequence at a time.
    """

    def __init__(self, pieces: Sequence[Sequence[int]], alphabet: int) -> None:
        # Node 0 is the root, and as a child it means that there is none.
        edges: dict[tuple[int, int], int] = {}
        ending = {}
        for token, piece in enumerate(pieces):
            node = 0
            for symbol in piece:
                node = edges.setdefault((node, symbol), len(edges) + 1)
            ending[node] = token
        # A node is known by where its row starts in the table, whose last column stops any match.
        self._stop, width = alphabet, alphabet + 1
        self._children = np.zeros((len(edges) + 1) * width, np.int32)
        # An edge that ends a piece gives its id. Id 0 is a single symbol, so 0 can mean none.
        self._tokens = np.zeros(len(self._children), np.int16)
        for (node, symbol), child in edges.items():
            self._children[node * width + symbol] = child * width
            self._tokens[node * width + symbol] = ending.get(child, 0)
        self._sizes = np.array([len(piece) for piece in pieces], np.uint8)

    def split(self, symbols: Ints) -> Ints:
        padded = np.append(symbols, self._stop)
        longest = symbols.copy()
        starts, nodes, depth = np.arange(len(symbols)), self._children.take(symbols), 1
        while len(starts):
            edges = nodes + padded[depth:].take(starts)
            nodes = self._children.take(edges)
            alive = (nodes != 0).nonzero()[0]
            starts, nodes, depth = starts.take(alive), nodes.take(alive), depth + 1
            tokens = self._tokens.take(edges.take(alive))
            longest[starts] = np.where(tokens, tokens, longest.take(starts))
        sizes = self._sizes.take(longest).tobytes()
        chosen, place, end = bytearray(len(sizes)), 0, len(sizes)
        while place < end:
            chosen[place] = 1
            place += sizes[place]
        return longest.compress(np.frombuffer(chosen, bool))
