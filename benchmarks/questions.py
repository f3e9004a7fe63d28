"""Trains the qa or vqa recipe, and measures how much of the gain is more than answer format.

    python benchmarks/questions.py vqa --out runs/vqa [KEY=VALUE ...]

`choice` lets the model write only one of the task's possible answers, so format cannot matter.
`shuffled` gives every task the image of another. All in one process encodes each image once.
"""

import argparse
import asyncio
import json
import time
from dataclasses import replace

from rolltree import load_config
from rolltree.cli.display import live_progress
from rolltree.envs.qa.environment import Questions
from rolltree.envs.qa.generated import shapes
from rolltree.recipes.training import open_run
from rolltree.rollout.actors import ModelActor
from rolltree.rollout.loop import collect
from rolltree.rollout.schedule import evaluation_jobs
from rolltree.rollout.scores import tally


async def measure(run, with_images):
    jobs = evaluation_jobs(None, run.config.seed, run.config.eval.episodes, 1)
    other_seed = {job.seed: jobs[index - 1].seed for index, job in enumerate(jobs)}

    class Shuffled(Questions):
        async def reset(self, seed, task):
            observation = await super().reset(seed, task)
            image, _ = shapes(other_seed[seed]).messages[0]["content"]
            return replace(observation, content=[image, observation.content[1]])

    async def success(stage, *, choice):
        groups = await collect(stage, ModelActor(run.engine, 0.0, choice), jobs)
        run.engine.rest()
        return tally(groups)["success_rate"]

    started = time.perf_counter()
    figures = {"choice_before": await success(run.stage, choice=True)}
    summary = await run.train(None)
    figures |= {name: summary[name]["success_rate"] for name in ("before", "after")}
    figures["minutes"] = (time.perf_counter() - started) / 60
    figures["choice_after"] = await success(run.stage, choice=True)
    if with_images:
        shuffled = replace(run.stage, factory=lambda: Shuffled(generate="shapes"))
        figures["shuffled_after"] = await success(shuffled, choice=False)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=["qa", "vqa"])
    parser.add_argument("--out")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_intermixed_args()
    config = load_config(arguments.recipe, arguments.overrides)
    with (
        live_progress() as progress,
        open_run(config, arguments.out, progress=progress) as (run, _),
    ):
        print(json.dumps(asyncio.run(measure(run, arguments.recipe == "vqa"))))


if __name__ == "__main__":
    main()
