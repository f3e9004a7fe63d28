"""What a token takes of a GPU's memory, and so how many go through the model at once."""

from typing import Any, NamedTuple

from rolltree.models.layers import gated_layers

CHUNK_LOGITS = 128 << 20
"""The most logits that exist at one time on a GPU."""
FEWEST_TOKENS, _MOST_TOKENS = 256, 16_384
# A logit is rounded, in float32, and a log-probability, with room for one more copy.
_LOGIT_BYTES = 14


class TokenBytes(NamedTuple):
    activations: int
    """What all the layers keep for the backward pass."""
    cache: int
    """Its keys and values."""
    logits: int

    @classmethod
    def of(cls, decoder: Any, config: Any, size: int, *, fused: bool) -> "TokenBytes":
        """`size` is the bytes of the products' dtype. With `fused`, only LoRA is trained."""

        def given(name: str) -> int:
            """transformers refuses to give a setting that some layers change."""
            value = vars(config).get(config.attribute_map.get(name, name)) or 0
            return max(value) if isinstance(value, list) else value

        layers, hidden = config.num_hidden_layers, config.hidden_size
        wide, heads = given("intermediate_size") or 4 * hidden, given("num_attention_heads") or 1
        head = given("head_dim") or hidden // heads
        queries, keys = head * heads, head * (given("num_key_value_heads") or heads)
        activations = 48 * hidden + 4 * size * wide
        if fused and sum(bool(gated_layers(m)) for m in decoder.modules()) == layers:
            activations = 8 * hidden + size * (2 * wide + 4 * queries + 4 * keys)
        return cls(layers * activations, layers * 2 * keys * size, _LOGIT_BYTES * config.vocab_size)

    @property
    def update(self) -> int:
        """Logits exist for half of a micro-batch's tokens at a time."""
        return self.activations + self.logits // 2

    def batch_tokens(self, spare: int) -> int:
        """Half of the `spare` bytes are left for prefixes, one layer's scratch and fragments."""
        tokens = spare // 2 // self.update // FEWEST_TOKENS * FEWEST_TOKENS
        return min(max(tokens, FEWEST_TOKENS), _MOST_TOKENS)
