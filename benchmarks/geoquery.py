"""Trains examples/sql_agent on GeoQuery, and scores it on all the test questions.

    python benchmarks/geoquery.py DATA --out DIR [--logs 32] [KEY=VALUE ...]

DATA has geography.sqlite, and train.jsonl and test.jsonl with the columns `question` and `sql`.
A log is a training question with its gold query as the agent's call.
"""

import argparse
import json
import os
import random
import runpy
import tempfile
from pathlib import Path

from rolltree import load_config, train
from rolltree.cli.display import live_progress

EXAMPLE = Path(__file__).parents[1] / "examples/sql_agent"
SFT_STEPS = 8


def write_logs(rows, path):
    agent = runpy.run_path(str(EXAMPLE / "agent.py"))
    with path.open("w") as file:
        for row in rows:
            call = {"name": "run_sql", "arguments": {"query": row["sql"]}}
            messages = [
                {"role": "system", "content": agent["instructions"]()},
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
            ]
            print(json.dumps({"messages": messages, "tools": [agent["TOOL"]]}), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--logs", type=int, default=0, help="for SFT, before GRPO")
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_intermixed_args()
    os.environ["DATABASE"] = str(given.data / "geography.sqlite")
    tasks, test = given.data / "train.jsonl", given.data / "test.jsonl"
    settings = [f"env.data={tasks}", f"env.eval_data={test}"]
    settings += [f"eval.episodes={len(test.read_text().splitlines())}"]
    with tempfile.TemporaryDirectory() as folder, live_progress() as progress:
        if given.logs:
            rows = [*map(json.loads, tasks.read_text().splitlines())]
            write_logs(
                random.Random(0).sample(rows, given.logs), logs := Path(folder, "logs.jsonl")
            )
            settings += [f"train.data={logs}", f"train.sft_steps={SFT_STEPS}"]
        config = load_config(EXAMPLE / "config.toml", settings + given.overrides)
        summary = train(config, given.out, progress=progress)
    stages = [stage for stage in ("before", "after_sft", "after") if summary.get(stage)]
    print(json.dumps({stage: summary[stage]["success_rate"] for stage in stages}))


if __name__ == "__main__":
    main()
