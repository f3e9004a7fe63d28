"""The action tokenizers in closed loop, with the cost of their error apart from that of learning.

    python benchmarks/robot.py runs/methods [--recipe robot] [--method NAME ...] [KEY=VALUE ...]

Each gets the same demonstrations and steps of SFT, and the same held-out goals. `scripted` is the
success of the scripted expert when its chunks pass through the tokenizer, with no model.
"""

import argparse
import json
import time
from pathlib import Path
from unittest import mock

import rolltree
from rolltree.episodes import EpisodeStore
from rolltree.robot import preparation

METHODS = {"phrases": [], "coarse-phrases": ["robot.target_rmse=0.08"]}
# FAST's first 256 ids are bytes, so it gets as many again for its merges.
IDS = {"residual-fast": 256, "intent": 256, "fast": 512, "bins": 256}
METHODS |= {name: [f"robot.method={name}", f"robot.vocab_size={n}"] for name, n in IDS.items()}
SFT = ["train.algorithm=sft", "train.sft_steps=0"]


def measure(recipe, settings, out, policies):
    started = time.process_time()
    rolltree.train(rolltree.load_config(recipe, [*settings, "eval.episodes=0"]), out / "run")
    figures = {"core_minutes": (time.process_time() - started) / 60}
    config = rolltree.load_config(recipe, [*settings, f"model.name={out / 'run/model'}"])
    for policy in policies:
        scores = rolltree.evaluate(config, out / policy, policy=policy)
        sessions = [s for episode in EpisodeStore.of_run(out / policy) for s in episode.sessions]
        written = sum(len(span.tokens) for s in sessions for span in s.spans if span.written)
        figures[policy] = {
            "success": scores["success_rate"],
            "tokens_a_chunk": written / len(sessions) - 1,
            "tasks": {k: part["success_rate"] for k, part in scores.get("mixture", {}).items()},
        }
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--recipe", default="mt10")
    parser.add_argument("--method", action="append", choices=METHODS)
    parser.add_argument("--policy", action="append", choices=["model", "scripted"])
    parser.add_argument("overrides", nargs="*")
    options, collect, collected = parser.parse_intermixed_args(), preparation.collect, {}

    def collect_once(*arguments):
        collected.update(collected or collect(*arguments))
        return collected

    with mock.patch.object(preparation, "collect", collect_once):
        for method in options.method or METHODS:
            settings = [*SFT, *METHODS[method], *options.overrides]
            policies = options.policy or ["scripted", "model"]
            figures = measure(options.recipe, settings, options.out / method, policies)
            print(method, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
