"""From a policy to a folder."""

from pathlib import Path
from typing import Any

from rolltree.chat.template import Chat
from rolltree.files import atomic
from rolltree.models.policy import Policy


def save_policy(policy: Policy, folder: Path, weights: dict[str, Any] | None = None) -> None:
    """Write safetensors that plain transformers, or peft for an adapter, loads.

    `weights` stand in for the network's own state, where that is sharded.
    """
    with atomic(folder) as scratch:
        adapter = {"save_embedding_layers": False} if policy.network is not policy.model else {}
        policy.network.save_pretrained(scratch, state_dict=weights, **adapter)
        save_chat(policy.chat, scratch)
        (scratch / "README.md").unlink(missing_ok=True)


def save_chat(chat: Chat, folder: Path) -> None:
    (chat.images.processor if chat.images else chat.tokenizer).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(chat.template, encoding="utf-8")
    if chat.robot:
        chat.robot.save(folder)
