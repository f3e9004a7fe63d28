"""Train an agent that uses the `openai` client, and then run it on the trained model."""

from openai import OpenAI

import rolltree
from rolltree.agents import hosting


def ask(client, text):
    messages = [{"role": "user", "content": text}]
    reply = client.chat.completions.create(model="policy", messages=messages, max_tokens=12)
    return reply.choices[0].message.content


def solve(prompt, base_url, api_key):
    """Drafts an answer, and then extracts the number. Both calls are trained."""
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        draft = ask(client, prompt)
        return ask(client, f"Which number is in this text? {draft}")


def row(cats, dogs):
    return {"prompt": f"I have {cats} cats and {dogs} dogs. How many dogs?", "answer": str(dogs)}


settings = {
    "env.function": solve,
    "env.data": [row(cats, dogs) for cats in range(2, 20) for dogs in range(2, 20)],
    "env.reward": "number",
    "train.steps": 10,
}
summary = rolltree.train(rolltree.load_config("agent", settings), "runs/two-calls")
for stage in ("before", "after"):
    print(f"{stage}: {summary[stage]['success_rate']:.0%} of the held-out answers are right")

with hosting("runs/two-calls/model") as base_url:
    print(solve(row(31, 47)["prompt"], base_url, api_key="none"))
