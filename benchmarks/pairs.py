"""Time and memory to write 10,000 pairs, as the rows and the number of possible pairs grow.

python benchmarks/pairs.py
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
from tables import measure

from rolltree.preferences import QualityPreferenceSampler


def trajectories(rows: int, tasks: int, mode: str) -> pa.Table:
    rng = np.random.default_rng(0)
    labels = rng.choice(["failure", "suboptimal", "successful"], rows)
    return pa.table(
        {
            "video": [f"videos/episode_{n:08d}.mp4" for n in range(rows)],
            "task": [f"put the block in bin {n}" for n in rng.integers(tasks, size=rows).tolist()],
            "is_robot": rng.random(rows) < 0.95,
            mode: labels if mode == "quality_label" else rng.random(rows),
        }
    )


def write_pairs(path: Path) -> None:
    QualityPreferenceSampler(path, max_comparisons=10_000).save(path.with_name("pairs.jsonl"))


if __name__ == "__main__":
    for rows, tasks, mode in [
        (100_000, 1, "quality_label"),
        (1_000_000, 1, "quality_label"),
        (1_000_000, 100_000, "quality_label"),
        (1_000_000, 1_000, "partial_success"),
    ]:
        print(f"{rows:,} rows, {tasks:,} tasks, by {mode}")
        for line in measure(write_pairs, trajectories, rows, tasks, mode):
            print(f"  {line}", flush=True)
