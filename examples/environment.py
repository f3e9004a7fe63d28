"""Train on an environment of your own, with several turns and credit for each."""

import random

import rolltree
from rolltree.envs import Observation


class Thermostat:
    system_prompt = "Bring the room to a good temperature. Reply heat or cool."
    reply_format = "heat|cool"  # Training samples only such replies, and teaches them.

    async def reset(self, seed, task):
        self.offset = random.Random(seed).choice([-3, -2, -1, 1, 2, 3])
        return self.observe(reward=0)

    async def step(self, action):
        before = abs(self.offset)
        self.offset += {"heat": 1, "cool": -1}.get(action, 0)
        return self.observe(reward=before - abs(self.offset))

    def observe(self, reward):
        text = "The guests shiver." if self.offset < 0 else "The guests sweat."
        done = self.offset == 0
        return Observation(text, {"closer": reward}, terminated=done, success=done)


settings = {
    "env.name": Thermostat,
    "rollout.legal_actions_only": True,
    "rollout.max_turns": 4,
    "rollout.max_new_tokens": 4,
    "train.advantage": "turn",
    "train.steps": 25,
}
summary = rolltree.train(rolltree.load_config("qa", settings), "runs/thermostat")
for stage in ("before", "after"):
    print(f"{stage}: {summary[stage]['success_rate']:.0%} of the rooms are put right")
