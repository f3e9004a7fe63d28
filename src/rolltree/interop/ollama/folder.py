"""A folder that `ollama create` takes, in which the model is prompted as it was in training."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rolltree._util.files import atomic
from rolltree._util.outputs import check_new_folder
from rolltree.chat.replies import ToolSchema
from rolltree.chat.template import Chat
from rolltree.config import Config
from rolltree.config.stored import stored_config
from rolltree.errors import InputError
from rolltree.interop.card import write_card
from rolltree.interop.model import load_trained, merged, weights_in
from rolltree.interop.ollama.layout import Layout, difference, read_layout, trained_prompt
from rolltree.interop.ollama.modelfile import modelfile
from rolltree.interop.ollama.weights import check_convertible, write_gguf
from rolltree.interop.prompts import Prompt, sample_prompts, tools_shown
from rolltree.rollout.setup import DEFAULT_WINDOW

log = logging.getLogger(__name__)

MOST_TOOLS = 256
_WEIGHTS = "model.gguf"


def export_ollama(source: Path, out: Path) -> None:
    check_new_folder(out)
    policy, run = load_trained(source, dequantize=True)
    chat, config = policy.chat, stored_config(run) if run else Config()
    prompts, tools = (sample_prompts(run), tools_shown(run)) if run else ([], [])
    try:
        check_convertible(policy.config, chat)
        layout = _layout(chat, tools, prompts, needs_tools=bool(tools) or not prompts)
    except InputError as error:
        raise InputError(
            f"{source} cannot be exported for Ollama: {str(error).rstrip('.')}. "
            "`--format model` writes it for llama.cpp, vLLM and transformers."
        ) from error
    _warn_of_other_prompts(layout, chat, prompts)
    parameters = {
        "num_ctx": min(config.context.max_tokens or DEFAULT_WINDOW, policy.max_tokens or 1 << 30),
        # Ollama's own defaults cut the distribution, and penalise copying from the prompt.
        **config.eval.model_dump(include={"temperature", "top_k", "top_p"}),
        "repeat_penalty": 1,
    }
    with atomic(out) as scratch, tempfile.TemporaryDirectory() as other:
        scratch.mkdir()
        chat.save_for_servers(Path(other))
        jinja = Path(other, "chat_template.jinja").read_text(encoding="utf-8")
        write_gguf(merged(policy), chat, jinja, scratch / _WEIGHTS)
        text = modelfile(layout, chat, _WEIGHTS, parameters)
        (scratch / "Modelfile").write_text(text, encoding="utf-8", newline="\n")
        write_card(scratch, weights_in(source), run, "gguf")


def _layout(
    chat: Chat, tools: Sequence[ToolSchema], prompts: Sequence[Prompt], *, needs_tools: bool
) -> Layout:
    """A model that was trained without tools need not be able to call any."""
    try:
        layout = read_layout(chat, tools[:MOST_TOOLS])
    except InputError:
        if needs_tools:
            raise
        return read_layout(chat, None)
    calls = [c["function"] for p in prompts for m in p.messages for c in m.get("tool_calls", ())]
    for function in (tool["function"] for tool in tools[:MOST_TOOLS]):
        own = (call["arguments"] for call in calls if call["name"] == function["name"])
        names = [
            *max(own, key=len, default=()),
            *function.get("parameters", {}).get("properties", ()),
        ]
        layout.argument_order[function["name"]] = list(dict.fromkeys(names))
    return layout


def _warn_of_other_prompts(layout: Layout, chat: Chat, prompts: Sequence[Prompt]) -> None:
    differing = []
    for prompt in prompts:
        with suppress(InputError):  # A turn that no template can write was the model's own mistake.
            trained = trained_prompt(chat, prompt.messages, prompt.tools)
            if trained != (built := layout.render(prompt.messages, prompt.tools)):
                differing.append(difference(trained, built))
    if differing:
        log.warning(
            f"Ollama would change {len(differing)} of {len(prompts)} of the run's prompts. In one, "
            f"{differing[0]}. `rolltree eval RUN --url` shows what that costs."
        )
