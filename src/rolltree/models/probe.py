"""Checks, on the loaded weights, that our forward pass gives the model's own results."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from rolltree.chat.transcript import Transcript
from rolltree.episodes.record import Image
from rolltree.errors import InputError, describe
from rolltree.models.layers import Forwards
from rolltree.models.padded import PaddedBatch
from rolltree.models.policy import Policy
from rolltree.models.recurrence import has_unknown_mixer
from rolltree.models.tree import Branch, Row

log = logging.getLogger(__name__)

_TEXT = "One stem, and then two branches that differ from each other."
_TREE_LAYERS = {"full_attention", "sliding_attention", "mlp", "moe"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "mamba", "hybrid"}


@torch.no_grad()
def choose_path(policy: Policy) -> None:
    """Use tree attention if, on a small tree, it gives the logits of one forward pass a row."""
    if policy.compute_dtype == torch.float16:
        row = Row.of_text(policy.chat.codec.encode(_TEXT), 0, policy.axes)
        if not policy.plain(row, np.arange(len(row))).isfinite().all():
            raise InputError("model.compute_dtype: this model overflows in float16. Set float32.")
    reason = _why_no_tree(policy)
    if reason and policy.flash:
        policy.flash = False
        if _why_no_tree(policy) is None:
            log.warning(f"FlashAttention cannot be used ({reason}), so attention is slower.")
            reason = None
    policy.use_tree(reason is None)
    policy.tree_unsupported_reason = reason
    if reason:
        policy.supports_left_padding = _padding_is_exact(policy)
        log.warning(
            f"{type(policy.model).__name__} cannot run on a prefix tree ({reason}). "
            "It is trained row by row, and sampled in batches: as exact, but slower."
        )


@torch.no_grad()
def why_no_images(policy: Policy) -> str | None:
    """Why images cannot be used, if the model does more than embed their features as tokens."""
    assert policy.chat.images is not None
    noise = np.random.default_rng(0).integers(0, 256, (56, 84, 3), dtype=np.uint8)
    image = Image.from_rgb(PIL.Image.fromarray(noise))
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]
    try:
        transcript = Transcript.start(policy.chat, [{"role": "user", "content": content}])
        inputs = policy.chat.images.processor(
            text=[transcript.text],
            images=[image.pixels()],
            add_special_tokens=False,
            return_tensors="pt",
        ).to(policy.device)
        with policy.row_by_row(), policy.autocast():
            expected = policy.model(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1:]
        row = policy.row(transcript.session.spans)
        found = policy.logits(policy.states([row], [np.array([len(row) - 1])])[0])
        cause = None if _agree(policy, found, expected) else "its logits differ from its own"
    except Exception as error:
        cause = describe(error)
    if cause:
        return (
            f"{type(policy.model).__name__}: rolltree cannot show images to this architecture "
            f"exactly ({cause}). docs/models.md lists those that are known to work."
        )
    return None


@torch.no_grad()
def layers_that_agree(policy: Policy, forwards: Forwards) -> set[torch.nn.Module]:
    """The decoder layers to which these forward functions give their own results."""
    agreeing, full = set(), policy.compute_dtype == torch.float32

    def compare(layer: Any, arguments: Any, options: Any, expected: Any) -> None:
        with suppress(Exception):  # A layer may take and give other things than Llama's does.
            x, found = arguments[0], forwards[layer](*arguments, **options)
            # Measured against what the layer adds, which may be little beside its input.
            allowed = (1e-4 if full else 5e-2) * (expected - x).norm(dim=-1)
            allowed += 4 * torch.finfo(x.dtype).eps * x.norm(dim=-1)
            if found.shape == expected.shape and ((found - expected).norm(dim=-1) <= allowed).all():
                agreeing.add(layer)

    row = Row.of_text(policy.chat.codec.encode(_TEXT), 0, policy.axes)
    # Some layers treat far positions in a way of their own.
    row = replace(row, positions=row.positions * max((policy.max_tokens or 0) // len(row), 1))
    with ExitStack() as hooks:
        for layer in forwards:
            hooks.enter_context(layer.register_forward_hook(compare, with_kwargs=True))
        if forwards:
            policy.hidden(row, policy.attention([Branch(np.arange(len(row)), len(row))]))
    return agreeing


def _padding_is_exact(policy: Policy) -> bool:
    ids = policy.chat.codec.encode(_TEXT)
    rows = [Row.of_text(part, 0, policy.axes) for part in (ids[:9], ids[9:12])]
    expected = torch.cat([policy.plain(row, np.array([len(row) - 1])) for row in rows])
    with suppress(Exception):  # Some architectures take no mask.
        batch = PaddedBatch(policy, [row[:-1] for row in rows])
        batch.advance([0, 1], [row[-1:] for row in rows])
        return _agree(policy, batch.logits, expected)
    return False


def _why_no_tree(policy: Policy) -> str | None:
    policy.use_tree(False)
    try:
        return _compare_tree(policy)
    except Exception as error:  # An architecture that cannot take a tree may raise anything.
        return describe(error)


def _compare_tree(policy: Policy) -> str | None:
    kinds = set(getattr(policy.config, "layer_types", None) or ())
    if others := kinds - _TREE_LAYERS - (_RECURRENT_LAYERS if policy.recurrent_layers else set()):
        return f"it has {', '.join(sorted(others))} layers"
    if not (policy.takes_positions or policy.recurrent_layers):
        return "it takes no positions"
    ids = policy.chat.codec.encode(_TEXT)
    axes = policy.axes
    rows = [Row.of_text(ids[:3] + tail, 0, axes) for tail in (ids[3:9], ids[:-7:-1])]
    indices = [np.arange(len(row)) for row in rows]
    states, _ = policy.states(rows, indices)
    expected = policy.logits(states)

    policy.use_tree(True)
    watched = policy.attention([Branch(np.arange(2), 2)])
    policy.hidden(rows[0][:2], watched)
    if watched.recurrence and any(
        has_unknown_mixer(x, watched.recurrence) for x in policy.recurrent_layers
    ):
        return "its recurrent layers are none of gated DeltaNet, Mamba 2 and a short convolution"
    states, index = policy.states(rows, indices)
    if not _agree(policy, policy.logits(states)[index], expected):
        return "a tree changes its logits"
    if policy.device.type != "cpu" and not _agree(
        policy, _decoded(policy, rows[0]), expected[: len(rows[0])]
    ):
        return "the kernel for decoding changes its logits"
    # These rows are shorter than a sliding window, so check the windows that the layers pass.
    windowed = getattr(policy.config, "sliding_window", None) and (
        not kinds or "sliding_attention" in kinds
    )
    policy.attention_options = asked = watched.options
    if (policy.takes_positions and not asked) or (
        windowed and not any(o.window for o in asked.values())
    ):
        return "its layers do not hand over their attention"
    return None


def _decoded(policy: Policy, row: Row) -> Tensor:
    """The row's logits, with each token as a branch of its own, as the engine would pass it."""
    slots = np.arange(len(row))
    branches = [Branch(slots[: end + 1], 1) for end in slots]
    paths = policy.tensor(np.tile(slots, (len(row), 1)))
    return policy.logits(policy.hidden(row, policy.attention(branches, paths=lambda: paths)))


def _agree(policy: Policy, found: Tensor, expected: Tensor) -> bool:
    kept = ~found.isneginf().all(0)
    found, expected = found[:, kept], expected[:, kept].float()
    if policy.compute_dtype == torch.float32:
        return bool((found - expected).norm() <= 1e-4 * expected.norm())
    # Rounding sends the odd token to another expert, so a few may differ by much more.
    return bool(((found - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.75) <= 5e-2)
