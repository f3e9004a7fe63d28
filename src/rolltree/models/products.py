"""Linear layers that read one input, as one product with their LoRA unmerged."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rolltree.models import cpu
from rolltree.models.kept import KeptByInput, KeptOutputs
from rolltree.models.layers import Projection
from rolltree.models.quantized import Matrix4Bit, is_4bit, shape_of_weight


class Product:
    """The weights and biases side by side, in `dtype`. It computes no gradient of its own accord.

    With `in_place`, the layers' weights become views of the joined one, so nothing is held twice.
    """

    def __init__(
        self, parts: Sequence[Projection], dtype: torch.dtype, *, in_place: bool = False
    ) -> None:
        weights = [p.weight for p in parts]
        self.dtype, self.widths = dtype, [shape_of_weight(w)[0] for w in weights]
        joined = weights[0].data
        if len(parts) > 1:
            joined = torch.cat([weight.data for weight in weights])
            views = joined.split([len(weight) for weight in weights])
            for weight, view in zip(weights, views, strict=True) if in_place else ():
                weight.data = view
        self._stored = Matrix4Bit(joined, weights) if is_4bit(weights[0]) else joined.to(dtype)
        biases = [p.bias.detach() for p in parts if p.bias is not None]
        self._bias = torch.cat(biases).to(dtype) if biases else None
        self.packed: cpu.Packed | None = None
        self.kept: KeptOutputs | KeptByInput | None = None
        self.trained: list[Tensor] = []
        """Each LoRA's A and B."""
        self._blocks: list[tuple[slice, slice, float]] = []
        for p, width, end in zip(parts, self.widths, accumulate(self.widths), strict=True):
            if p.lora_a is not None and p.lora_b is not None:
                rank = self._blocks[-1][0].stop if self._blocks else 0
                ranks, outputs = slice(rank, rank + len(p.lora_a)), slice(end - width, end)
                self._blocks.append((ranks, outputs, p.scale))
                self.trained += [p.lora_a, p.lora_b]
        self.read_lora()

    @property
    def _weight(self) -> Tensor:
        stored = self._stored
        return stored.dequantize().to(self.dtype) if isinstance(stored, Matrix4Bit) else stored

    def pack(self, *, forward_only: bool) -> None:
        """Make a copy of the weights in the layout that this CPU multiplies fastest."""
        self.packed = cpu.pack(self._weight, self._bias)
        if self.packed and forward_only:
            self._stored = torch.empty(0)

    @torch.no_grad()
    def read_lora(self) -> None:
        """Take LoRA as it is now: every A in one matrix, and every B on the diagonal of another."""
        if not self.trained:
            return
        self._a = torch.cat(self.trained[::2]).to(self.dtype)  # (ranks, inputs)
        self._b = self._a.new_zeros(len(self._a), sum(self.widths))  # (ranks, outputs)
        for (ranks, outputs, scale), b in zip(self._blocks, self.trained[1::2], strict=True):
            self._b[ranks, outputs] = b.T * scale
        self._a_transposed = self._a.T

    def __call__(self, x: Tensor) -> Tensor:
        """(tokens, inputs) to (tokens, outputs)."""
        if self.kept is None:
            return self.compute(x)
        return self.kept.output(self, self.compute, x)

    def recall(self, tokens: int) -> Tensor | None:
        return None if self.kept is None else self.kept.recall(self, tokens)

    def compute(self, x: Tensor) -> Tensor:
        x = x if x.dtype == self.dtype else x.to(self.dtype)
        if not self.trained or self.dtype == torch.float32:
            output = self.packed(x) if self.packed else cpu.linear(x, self._weight, self._bias)
            return output.addmm_(x.mm(self._a_transposed), self._b) if self.trained else output
        # The update goes in before the product is rounded. Added afterwards, a small one is lost.
        update = x.mm(self._a_transposed).mm(self._b)
        if isinstance(self.packed, cpu.OneDnn):
            return self.packed.plus(x, update)
        output = update.addmm_(x, self._weight.T)
        return output if self._bias is None else output.add_(self._bias)

    def backward(
        self, x: Tensor, grad_output: Tensor, to_input: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradients of the input, and of `trained`."""
        grad_output = grad_output.to(self.dtype)
        grad_input = cpu.linear(grad_output, self._weight.T) if to_input else None
        if not self.trained:
            return grad_input, []
        # BLAS is several times as quick on these thin products with the rank as the first axis.
        x = x.to(self.dtype)
        grad_low_rank = grad_output @ self._b.T
        grad_a, grad_b = grad_low_rank.T @ x, (x @ self._a_transposed).T @ grad_output
        if grad_input is not None:
            grad_input.addmm_(grad_low_rank, self._a)
        grads = []
        for ranks, outputs, scale in self._blocks:
            grads += [grad_a[ranks], grad_b[ranks, outputs].T.float() * scale]
        return grad_input, grads
