"""RL after a few demonstrations, from success alone or from a reward model alone.

    python benchmarks/robot_rl.py runs/few --task window-open-v3 [--reward-model] [KEY=VALUE ...]

GRPO has its default settings, and the test has 100 held-out goals. The reward model is trained on
`reward collect` alone. An existing SFT run or reward model is reused.
"""

import argparse
import json
import time
from pathlib import Path

import rolltree
from rolltree.robot.noisy_experts import TABLE, collect_metaworld

MAX_STEPS = {"window-open-v3": 104, "reach-v3": 64, "button-press-topdown-v3": 88}
MAX_STEPS |= {"drawer-open-v3": 104, "door-open-v3": 104}
SFT = ["robot.demonstrations=3", "train.algorithm=sft", "train.steps=150", "eval.episodes=0"]


def reward_model(folder, task):
    """It reads the last frame alone, as rendering six would take most of the run's time."""
    if not (tries := folder / "tries").exists():
        collect_metaworld([task], tries, goals=50, steps=MAX_STEPS[task], frames=2)
    if not (folder / "judge").exists():
        fit = rolltree.train_reward_model(tries / TABLE, frames=1, cache=folder / "features")
        fit.model.save_pretrained(folder / "judge")
    return folder / "judge"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--task", choices=MAX_STEPS, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--reward-model", action="store_true")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    task, folder, grpo = options.task, options.out.resolve() / options.task, ["train.steps=20"]
    if options.reward_model:
        grpo += [f"robot.reward_model={reward_model(folder, task)}", "env.success_bonus=0"]
    for seed in options.seeds:
        started, sft = time.process_time(), folder / f"sft-{seed}"
        common = [f"env.task={task}", f"env.max_steps={MAX_STEPS[task]}"]
        common += [f"seed={seed}", "train.sft_steps=0"]
        if not sft.exists():
            rolltree.train(rolltree.load_config("robot", common + SFT), sft)
        out = folder / f"{'judged' if options.reward_model else 'success'}-{seed}"
        settings = [*common, *grpo, f"model.name={sft / 'model'}", *options.overrides]
        summary = rolltree.train(rolltree.load_config("robot", settings), out)
        steps = [*map(json.loads, (out / "metrics.jsonl").read_text().splitlines())]
        figures = {name: summary[name]["success_rate"] for name in ("before", "after")}
        figures["fresh_episodes"] = sum(step["episodes"] for step in steps)
        figures["checked"] = sum(step["counts"].get("checked", 0) for step in steps)
        figures["core_minutes"] = (time.process_time() - started) / 60
        print(task, f"seed {seed}", json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
