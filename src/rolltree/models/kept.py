"""The outputs of products, kept from one forward pass for the next at the same weights.

An update's forward pass repeats what sampling has just computed. With the products' outputs at
hand, it is left with norms and attention. A token that did not fit is simply computed again.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from rolltree.models.tree import Row, depth_first

EMPTY_PREFIX = 0
Compute = Callable[[Tensor], Tensor]


def prefix_hash(before: int, key: int) -> int:
    """Names a token after a given prefix, alike in the sampler's cache and in a training tree."""
    return hash((before, key))


def prefix_hashes(rows: Sequence[Row], start: int) -> list[int]:
    """Of the tokens that `Tree.of(rows, start)` packs, in its order."""
    path, packed = [EMPTY_PREFIX], []
    for index, shared in depth_first(rows):
        del path[shared + 1 :]
        for key in rows[index].keys[shared:].tolist():
            path.append(prefix_hash(path[-1], key))
        packed += path[max(shared, start) + 1 :]
    return packed


class KeptOutputs:
    """A ring with a row for each token, in host memory. The newest rows replace the oldest, so what
    a step finds of its own tokens does not depend on what came before it.
    """

    def __init__(self) -> None:
        self.capacity = 0
        self._buffers: dict[Hashable, Tensor] = {}
        self._tokens = self._writes = 0
        self._calls: Counter[Hashable] = Counter()
        self._found: Tensor | None = None
        self._missing: Tensor | None = None
        self.clear()

    def clear(self) -> None:
        """The buffers stay, as new memory costs a page fault for each page."""
        self._rows: dict[int, int] = {}  # by name
        self._names: dict[int, int] = {}  # by row
        self._next = 0
        self._complete: set[Hashable] | None = None

    def resize(self, capacity: int) -> None:
        if capacity != self.capacity:
            self.capacity, self._buffers = capacity, {}
            self.clear()

    @contextmanager
    def tokens(self, names: Sequence[int], *, read: bool, write: bool) -> Iterator[None]:
        """Inside the block, a product whose input has a row for each of `names` is theirs."""
        rows = np.array([self._rows.get(name, -1) if read else -1 for name in names], np.int64)
        missing = np.flatnonzero(rows < 0)
        if len(missing) < len(rows):
            self._found = torch.from_numpy(rows.clip(0))
            self._missing = torch.from_numpy(missing) if len(missing) else None
        self._tokens, self._calls = len(names), Counter()
        self._writes = min(len(missing), self.capacity) if write else 0
        try:
            yield
        except BaseException:
            self.clear()
            raise
        else:
            if self._writes:
                self._register([names[i] for i in missing[-self._writes :]])
        finally:
            self._tokens, self._found, self._missing = 0, None, None

    def nbytes(self, scale: float) -> float:
        """With `scale` times the rows that are in use."""
        rows = min(scale * len(self._names), self.capacity)
        return rows * sum(buffer[0].nbytes for buffer in self._buffers.values())

    def count(self, names: Sequence[int]) -> int:
        return sum(name in self._rows for name in names)

    def recall(self, product: Hashable, tokens: int) -> Tensor | None:
        """The product's output, if it is kept for every token."""
        return self._read(product, tokens) if self._missing is None else None

    def output(self, product: Hashable, compute: Compute, x: Tensor) -> Tensor:
        """`compute(x)`, of which only the rows that are not kept are computed."""
        if x.shape[0] != self._tokens:
            return compute(x)
        output = self._read(product, self._tokens)
        if output is None:
            output = compute(x)
            new = output if self._missing is None else output[self._missing]
        elif self._missing is None:
            return output
        else:
            output.index_copy_(0, self._missing, new := compute(x[self._missing]))
        if self._writes:
            self._write(product, new)
        return output

    def _read(self, product: Hashable, tokens: int) -> Tensor | None:
        if self._found is None or tokens != self._tokens or product not in (self._complete or ()):
            return None
        return self._buffers[product].index_select(0, self._found)

    def _write(self, product: Hashable, new: Tensor) -> None:
        if (buffer := self._buffers.get(product)) is None:
            # numpy never fills new memory, so a page costs nothing until a row is written there.
            memory = np.empty((self.capacity, new[0].nbytes), np.uint8)
            with torch.inference_mode(False):
                buffer = self._buffers[product] = torch.from_numpy(memory).view(new.dtype)
        self._calls[product] += 1
        start, count = self._next, self._writes
        if start + count <= self.capacity and count == new.shape[0]:
            buffer[start : start + count] = new
        else:
            buffer[torch.arange(start, start + count) % self.capacity] = new[-count:]

    def _register(self, names: list[int]) -> None:
        # A layer that a pass skips, or calls twice, has no single output for each token.
        once = {product for product, calls in self._calls.items() if calls == 1}
        self._complete = once if self._complete is None else self._complete & once
        for name in names:
            row, self._next = self._next, (self._next + 1) % self.capacity
            if row in self._names and self._rows.get(self._names[row]) == row:
                del self._rows[self._names[row]]
            self._rows[name], self._names[row] = row, name


class KeptByInput:
    """For the output layer, which gets any choice of hidden states. It knows a row by its bits:
    those come out the same again where all the token's products were kept.
    """

    def __init__(self, kept: KeptOutputs, *, read: bool, write: bool) -> None:
        self._kept, self._read, self._write = kept, read, write

    def recall(self, product: Hashable, tokens: int) -> None:
        return None

    def output(self, product: Hashable, compute: Compute, x: Tensor) -> Tensor:
        names = [hash(row.tobytes()) for row in x.detach().float().numpy()]
        with self._kept.tokens(names, read=self._read, write=self._write):
            return self._kept.output(product, compute, x)
