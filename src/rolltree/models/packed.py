"""A model's layers in their quick forms, which sampling and training share.

Decoding multiplies a few rows by every weight. On a CPU, a plain product spends most of that time
on rearranging the weight, so a copy is laid out for it. Under LoRA that copy is made once, and the
products' outputs can be kept. Weights that are trained or sharded are copied for each sampling.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, proxy

import torch
from torch import Tensor
from torch.func import functional_call

from rolltree.models.cpu import release_freed_memory
from rolltree.models.fused import GatedMlp, Linear, RmsNorm, Rotation, fused_forwards, on_rows
from rolltree.models.hardware import host_bytes, round_stochastically
from rolltree.models.kept import KeptByInput, KeptOutputs
from rolltree.models.layers import (
    Forwards,
    can_join,
    gated_layers,
    is_frozen,
    is_rms_norm,
    projections,
    qkv_layers,
)
from rolltree.models.policy import Policy
from rolltree.models.probe import layers_that_agree
from rolltree.models.products import Product
from rolltree.models.whole_layer import WholeLayer, shape_of

# Packed weights are a second copy of the model.
_MOST_PACKED_PARAMETERS = 2_000_000_000
# Each kept token also has entries in two dictionaries.
_MOST_KEPT_TOKENS = 1 << 18
_BY_POLICY: WeakKeyDictionary[Policy, "FastLayers"] = WeakKeyDictionary()


def fast_layers(policy: Policy) -> "FastLayers":
    """A policy's engines and scorers all get the same."""
    if policy not in _BY_POLICY:
        _BY_POLICY[policy] = FastLayers(proxy(policy))
    return _BY_POLICY[policy]


class FastLayers:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._budget = 0
        self.kept, self._kept_logits = KeptOutputs(), KeptOutputs()
        self._shared: _Layers | None = None
        self._unlike: set[torch.nn.Module] | None = None
        self._frozen_state: Any = None
        self._trained_state: Any = None
        self._suspended = False

    def for_sampling(self) -> tuple[Forwards, list[str]]:
        """Forward functions for the weights as they are now, and what they use, in words."""
        policy, dtype = self._policy, self._policy.compute_dtype
        layers = self._current()
        if layers is None and not self._may_copy():
            forwards = fused_forwards(dtype, policy.decoder, policy.head)
            return forwards, ["fused LoRA"] * bool(forwards)
        layers = layers or self._build(shared=False)
        self._pack(layers)
        with torch.no_grad():
            experts = _merged_experts(policy.decoder, dtype) if self._may_copy() else {}
        return {**experts, **layers.forwards}, layers.describe()

    def for_training(self) -> Forwards:
        """Sharded weights are whole only inside their layer's own call, so they are not fused."""
        policy = self._policy
        if layers := self._current():
            if self._budget:
                self._pack(layers)
            else:  # With no memory to spare, the packed copy makes room for the activations.
                layers.unpack()
            return layers.forwards
        roots = [policy.decoder] * (not policy.sharded) + [policy.head] * policy.on_tree
        return fused_forwards(policy.compute_dtype, *roots)

    def keep_outputs(self, megabytes: float | None) -> None:
        """By default, they get a quarter of the memory that the weights and their copy leave."""
        weights = sum(weight.nbytes for weight in self._policy.network.parameters())
        default = max(host_bytes() - 2 * weights, 0) // 4
        self._budget = default if megabytes is None else int(megabytes * 2**20)

    @property
    def keeps(self) -> bool:
        return bool(self.kept.capacity) and not self._suspended

    @contextmanager
    def tokens(self, names: Sequence[int], *, read: bool, write: bool) -> Iterator[None]:
        """Around a pass of the decoder over the tokens with these `prefix_hash`es."""
        with self.kept.tokens(names, read=read and self.keeps, write=write and self.keeps):
            yield

    @contextmanager
    def logits(self, *, read: bool, write: bool) -> Iterator[None]:
        """Around calls of the output layer."""
        if not ((read or write) and self.keeps and self._shared and (head := self._shared.head)):
            yield
            return
        head.kept = KeptByInput(self._kept_logits, read=read, write=write)
        try:
            yield
        finally:
            head.kept = None

    def forget(self) -> None:
        self.kept.clear()
        self._kept_logits.clear()

    def kept_bytes(self, scale: float) -> float:
        """What the kept outputs would take with `scale` times their tokens."""
        return self.kept.nbytes(scale) + self._kept_logits.nbytes(scale)

    def release(self) -> None:
        """Let go of the frozen weights, which are about to move."""
        self._shared = self._frozen_state = None

    @contextmanager
    def other_weights(self) -> Iterator[None]:
        """The block changes the trained weights, and puts them back. What is kept outlasts it."""
        self._current()
        self._suspended = True
        try:
            yield
        finally:
            self._current()
            self._suspended = False

    def _current(self) -> "_Layers | None":
        """The layers that sampling and training share, if there can be any."""
        policy = self._policy
        if policy.sharded or (not policy.has_adapter and policy.head.weight.requires_grad):
            return None
        weights = list(policy.network.parameters())
        frozen = policy.on_tree, [w._version for w in weights if not w.requires_grad]
        trained = policy.revision, frozen, [w._version for w in weights if w.requires_grad]
        if frozen != self._frozen_state:
            self._shared = None
            self.kept.resize(0)
            self._kept_logits.resize(0)
            self._shared = self._build(shared=True) if self._is_frozen() else None
            self._frozen_state = frozen
            release_freed_memory()  # Joining weights leaves holes too small for activations.
        if self._shared is None:
            return None
        if trained != self._trained_state:
            with torch.inference_mode(False):
                for product in self._shared.products:
                    product.read_lora()
            self._trained_state = trained
            if not self._suspended:
                self.forget()
        width = sum(sum(product.widths) for product in self._shared.products)
        tokens = min(
            self._budget // (width * policy.compute_dtype.itemsize or 1), _MOST_KEPT_TOKENS
        )
        for kept in (self.kept, self._kept_logits):
            kept.resize(tokens if policy.on_tree and policy.device.type == "cpu" else 0)
        return self._shared

    def _is_frozen(self) -> bool:
        policy = self._policy
        found = projections(policy.decoder) | projections(policy.head)
        norms: list[Any] = [module for module in policy.decoder.modules() if is_rms_norm(module)]
        frozen = all(is_frozen(p, policy.compute_dtype) for p in found.values())
        return frozen and not any(norm.weight.requires_grad for norm in norms)

    def _may_copy(self) -> bool:
        return bool(self._policy.decoder.num_parameters() <= _MOST_PACKED_PARAMETERS)

    def _build(self, *, shared: bool) -> "_Layers":
        with torch.inference_mode(False), torch.no_grad():
            layers = _Layers(self._policy, self.kept if shared else None, self._unlike)
            self._unlike = layers.unlike
        return layers

    def _pack(self, layers: "_Layers") -> None:
        policy = self._policy
        wanted = policy.device.type == "cpu" and not layers.is_packed and self._may_copy()
        # Weights are in 4 bits to save memory, so only a small model gets them back at full width.
        if wanted and policy.quantization:
            wanted = (
                policy.compute_dtype.itemsize * policy.model.num_parameters() < host_bytes() / 8
            )
        if wanted:
            with torch.inference_mode(False), torch.no_grad():
                layers.pack(forward_only=layers is not self._shared)


class _Layers:
    """A decoder layer is replaced whole if it has Llama's shape and gives its own results that way.
    `unlike` are those that do not, if that has been checked. With `kept`, the weights are frozen.
    """

    def __init__(
        self, policy: Policy, kept: KeptOutputs | None, unlike: set[torch.nn.Module] | None
    ) -> None:
        decoder, dtype = policy.decoder, policy.compute_dtype
        found, rotation = projections(decoder) | projections(policy.head), _LastRotation()
        joined: dict[tuple[Any, ...], Product] = {}

        def product(*layers: Any) -> Product:
            if layers not in joined:
                parts = [found[layer] for layer in layers]
                joined[layers] = Product(parts, dtype, in_place=kept is not None)
            return joined[layers]

        whole, asked = {}, policy.attention_options if policy.on_tree else {}
        for module in decoder.modules():
            options = asked.get(getattr(module, "self_attn", module))
            if options and module not in (unlike or ()) and (shape := shape_of(module, found)):
                products = [product(*layers) for layers in shape.products]
                whole[module] = WholeLayer(shape, products, options, rotation)
        self.unlike = whole.keys() - layers_that_agree(policy, whole) if unlike is None else unlike
        self.forwards: dict[torch.nn.Module, Callable[..., Any]] = {}
        # A function that called itself would keep all of this alive until a garbage collection.
        waiting: list[Any] = [policy.head, decoder]
        while waiting:
            module = waiting.pop()
            gated, qkv = gated_layers(module), qkv_layers(module)
            if module in whole and module not in self.unlike:
                self.forwards[module] = whole[module]
            elif module in found:
                self.forwards[module] = partial(on_rows, Linear(product(module)))
            elif can_join(gated[:-1], found) and gated[-1] in found:
                mlp = GatedMlp(Linear(product(*gated[:-1])), product(gated[-1]))
                self.forwards[module] = partial(on_rows, mlp)
            elif is_rms_norm(module) and module.weight.dtype == torch.float32:
                self.forwards[module] = RmsNorm(module.weight, module.variance_epsilon)
            else:
                if can_join(qkv, found):
                    parts = _Parts(Linear(product(*qkv)))
                    self.forwards |= {layer: partial(parts, n) for n, layer in enumerate(qkv)}
                waiting += [child for child in module.children() if child not in self.forwards]
        self.products, self.head = list(joined.values()), joined.get((policy.head,))
        self.is_packed = False
        # An expert gets some of the tokens, in an order of its own.
        experts = {m for name, m in decoder.named_modules() if "experts" in name.split(".")}
        for layers, each in joined.items():
            each.kept = None if each is self.head or layers[0] in experts else kept

    def pack(self, *, forward_only: bool) -> None:
        for product in self.products:
            product.pack(forward_only=forward_only)
        self.is_packed = True

    def unpack(self) -> None:
        for product in self.products:
            product.packed = None
        self.is_packed = False

    def describe(self) -> list[str]:
        packed = sorted({p.packed.name for p in self.products if p.packed})
        uses = {
            "fused products": self.products,
            f"weights packed for {' and '.join(packed)}": packed,
            "whole decoder layers": any(isinstance(f, WholeLayer) for f in self.forwards.values()),
        }
        return [name for name, used in uses.items() if used]


class _Parts:
    """One product for layers that are called one after another with the same input."""

    def __init__(self, linear: Linear) -> None:
        self._linear = linear
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def __call__(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            parts = on_rows(self._linear, x).split_with_sizes(self._linear.product.widths, -1)
            self._outputs = dict(enumerate(parts))
        self._input = x if len(self._outputs) > 1 else None
        output = self._outputs.pop(index)
        # Autograd lets no caller change one of several views in place.
        return output.clone() if output.requires_grad else output


class _LastRotation:
    """The layers of a pass mostly get the same cosines and sines."""

    _last: Rotation | None = None

    def __call__(self, cos: Tensor, sin: Tensor) -> Rotation:
        if self._last is None or cos is not self._last.source:
            self._last = Rotation(cos, sin)
        return self._last


def _merged_experts(module: Any, dtype: torch.dtype) -> Forwards:
    """peft wraps the experts once for each of their weights, and adds LoRA to all in every call."""
    inner, weights = module, {}
    while name := getattr(inner, "parameter_name", None):
        merged = inner.get_param().float() + inner.get_delta_weight(inner.active_adapters[0])
        weights[name] = round_stochastically(merged, dtype).to(inner.get_param().dtype)
        inner = inner.base_layer
    if weights:
        return {module: lambda *inputs, **more: functional_call(inner, weights, inputs, more)}
    return {k: v for child in module.children() for k, v in _merged_experts(child, dtype).items()}
