"""Train on your own prompts, with a reward function in TRL's form."""

import rolltree

ANIMALS = ["cat", "dog", "hen", "fox", "bee", "cow", "pig", "bat", "rat", "yak", "frog", "duck"]
QUESTIONS = ["What does a {} eat?", "Where does a {} live?", "Describe a {}.", "Is a {} a pet?"]


def brief(completions, **columns):
    """Pays for a whole sentence of three to eight words."""
    return [float(text.endswith(".") and 3 <= len(text.split()) <= 8) for text in completions]


settings = {
    "env.data": [{"prompt": text.format(name)} for text in QUESTIONS for name in ANIMALS],
    "env.reward": brief,
    "env.system_prompt": "Be brief.",
    "rollout.max_new_tokens": 16,
    "train.steps": 15,
}
summary = rolltree.train(rolltree.load_config("qa", settings), "runs/brief")
for stage in ("before", "after"):
    print(f"{stage}: {summary[stage]['success_rate']:.0%} of the held-out replies are brief")
