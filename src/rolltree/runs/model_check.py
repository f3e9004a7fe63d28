"""`rolltree check`: what a model gets on this device, found by running it."""

import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rolltree.chat.template import Chat
from rolltree.chat.transcript import Transcript
from rolltree.engines.local import LocalEngine
from rolltree.engines.protocol import Request
from rolltree.episodes.record import Origin, Session, Span
from rolltree.errors import RolltreeError, RunError, describe
from rolltree.models.config import ModelConfig
from rolltree.models.loading import load_policy, save_shrunken
from rolltree.models.policy import Policy
from rolltree.models.tree import distinct_tokens
from rolltree.training.scoring import Scorer

_SAMPLES, _TURN_TOKENS = 3, 5
_LOGPROBS, _GRADIENTS = 1e-3, 1e-4
_HALF_LOGPROBS, _HALF_GRADIENTS = 0.1, 0.3


class Finding(NamedTuple):
    passed: bool | None
    """None where there is nothing to pass."""
    detail: str


def check_model(config: ModelConfig, *, tiny: bool = False) -> dict[str, Finding]:
    """With `tiny`, no weights are read: a shrunken copy has random ones."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            if not tiny:
                return _findings(load_policy(config), "with its own weights")
            save_shrunken(config, Path(folder))
            small = config.model_copy(update={"name": folder})
            return _findings(load_policy(small), "shrunken and random")
        except RolltreeError:
            raise
        except Exception as error:  # An architecture that is new to us can raise anything.
            what = "its shrunken copy" if tiny else "it"
            raise RunError(f"{config.name}: {what} does not run: {describe(error)}") from error


def _findings(policy: Policy, kind: str) -> dict[str, Finding]:
    dtype = str(policy.compute_dtype).removeprefix("torch.")
    dtype += ", from weights in 4 bits" * bool(policy.quantization)
    model = f"{type(policy.model).__name__}, {kind}, on {policy.device} in {dtype}"
    batches = (
        "in batches" if policy.supports_left_padding else "in batches of prompts of one length"
    )
    off_tree = (
        f"{policy.tree_unsupported_reason}, so it is trained row by row, and sampled {batches}"
    )
    return {
        "model": Finding(None, model),
        "tree": Finding(policy.on_tree, _layers(policy) if policy.on_tree else off_tree),
        "images": _images(policy),
        **_formats(policy.chat),
        **_exactness(policy),
    }


def _layers(policy: Policy) -> str:
    options = policy.attention_options.values()
    kinds = {
        "attention": options,
        "sliding windows": any(each.window for each in options),
        "attention sinks": any(each.sink for each in options),
        "recurrent or convolutional layers": policy.recurrent_layers,
    }
    return "shared prefixes go once through " + ", ".join(k for k, has in kinds.items() if has)


def _images(policy: Policy) -> Finding:
    if not policy.vision:
        return Finding(False, "it reads only text")
    refusal = policy.vision.refusal
    return Finding(not refusal, refusal or "an image gives the logits of its own forward pass")


def _formats(chat: Chat) -> dict[str, Finding]:
    tools = f"the {chat.tool_format} format"
    if not chat.has_own_tool_format:
        shown = "tools" in str(chat.tokenizer.chat_template)
        cause = "its own is turned off or cannot be read" if shown else "its template has none"
        tools = f"{cause}, so it gets {tools}"
    reasoning = f"after {chat.reasoning.open}" if chat.has_reasoning else "its template has none"
    return {
        "tools": Finding(chat.has_own_tool_format, tools),
        "reasoning": Finding(chat.has_reasoning, reasoning),
    }


def _exactness(policy: Policy) -> dict[str, Finding]:
    """Samples and trains as a run does, and then asks plain transformers, a row at a time."""
    torch.manual_seed(0)
    for name, weight in policy.trainable().items():
        if "lora_B" in name and not weight.any():
            torch.nn.init.normal_(weight, std=0.002)  # A new adapter would change nothing.
    engine = LocalEngine(policy, lockstep=True)
    sessions = asyncio.run(_sample(engine, policy.chat))
    tuned = engine.optimizations
    engine.free_cache()
    recorded = policy.tensor([x for s in sessions for x in s.logprobs if x is not None])

    # One token less than the tree has, so that its prefix is shared between micro-batches too.
    budget = distinct_tokens([policy.row(session.spans)[:-1] for session in sessions]) - 1
    scored = torch.zeros_like(recorded)
    for chunk in Scorer(policy, sessions, budget).chunks():
        scored[chunk.indices] = chunk.logprobs.detach()
        chunk.logprobs.sum().backward()
    ours = {
        weight: weight.grad for weight in policy.trainable().values() if weight.grad is not None
    }
    policy.network.zero_grad()

    expected = torch.cat([_plain_logprobs(policy, session) for session in sessions])
    pairs = [(ours.get(w, 0), w.grad) for w in policy.trainable().values() if w.grad is not None]
    error = _norm([theirs - found for found, theirs in pairs]) / _norm([g for _, g in pairs])
    full = policy.compute_dtype == torch.float32
    gaps = [(found - expected).abs() for found in (recorded, scored)]
    sampling, training = (float(gap.max() if full else gap.mean()) for gap in gaps)
    most, most_error = (_LOGPROBS, _GRADIENTS) if full else (_HALF_LOGPROBS, _HALF_GRADIENTS)
    logprobs = (
        f"{sampling:.0e} from plain transformers in sampling and {training:.0e} in training, "
        f"{'at most' if full else 'on average'} (limit {most:.0e})"
    )
    if policy.on_tree and policy.device.type == "cuda" and not policy.flash:
        tuned.append("but no FlashAttention")
    return {
        "tuned code": Finding(bool(tuned), ", ".join(tuned) or "none of its layers has any"),
        "log-probabilities": Finding(sampling <= most and training <= most, logprobs),
        "gradients": Finding(
            error <= most_error, f"{error:.0e} of their norm (limit {most_error:.0e})"
        ),
    }


async def _sample(engine: LocalEngine, chat: Chat) -> list[Session]:
    """A group of two turns each, on one prompt."""
    prompt = Transcript.start(chat, [{"role": "user", "content": "Tell me about a river."}])
    between = Span(Origin.OBSERVATION, chat.codec.encode("\nGo on.\n"))

    async def episode(number: int) -> Session:
        spans = prompt.session.spans
        with engine.keep_cache(str(number)):
            for turn, after in enumerate([(between,), ()]):
                seed = 2 * number + turn
                request = Request(str(number), spans, seed, 1.0, _TURN_TOKENS)
                spans = (*spans, *await engine.generate(request), *after)
        return Session(spans)

    return await asyncio.gather(*map(episode, range(_SAMPLES)))


def _plain_logprobs(policy: Policy, session: Session) -> Tensor:
    """Adds their gradient to the weights' too."""
    ids, trained = (
        policy.tensor(session.token_ids),
        policy.tensor(np.flatnonzero(session.loss_mask)),
    )
    with policy.row_by_row(), policy.autocast():
        output: Any = policy.network(input_ids=ids[None], use_cache=False)
    logits = output.logits[0, trained - 1].float().index_fill(1, policy.unsampleable, -torch.inf)
    logprobs = logits.log_softmax(1).gather(1, ids[trained, None])[:, 0]
    logprobs.sum().backward()
    return logprobs.detach()


def _norm(tensors: Sequence[Tensor]) -> float:
    return float(torch.stack([tensor.float().norm() for tensor in tensors]).norm())
