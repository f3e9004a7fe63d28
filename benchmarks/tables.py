"""Time and memory to open a million text tasks, split them and read a first batch.

python benchmarks/tables.py [--rows N]
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from rolltree.datasets import load_tasks

FORMATS = ("jsonl", "csv", "parquet")


def write(table: pa.Table, path: Path) -> None:
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    else:
        with path.open("w") as file:
            for batch in table.to_batches(10_000):
                file.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that the peak memory is this call's alone, with the interpreter and its imports."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def timed(function: Callable[[Path], object], path: Path) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    function(path)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    size = path.stat().st_size / 2**20
    return f"{path.suffix:9}{size:5.0f} MB file {wall:6.2f} s ({cpu:.2f} s CPU) {peak:5.0f} MB peak"


def write_all(make: Callable[..., pa.Table], folder: Path, *arguments: Any) -> None:
    table = make(*arguments)
    for suffix in FORMATS:
        write(table, folder / f"rows.{suffix}")


def measure(
    function: Callable[[Path], object], make: Callable[..., pa.Table], *arguments: Any
) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_all, make, Path(folder), *arguments)
        for suffix in FORMATS:
            yield in_fresh_process(timed, function, Path(folder) / f"rows.{suffix}")


def word_problems(rows: int) -> pa.Table:
    """About 520 characters a task, as in GSM8K, with a line break in each answer."""
    story = "A baker sells rolls, loaves and cakes at the market, and counts them each day. " * 3
    steps = "She adds what she sold in the morning to what she sold after noon.\n" * 4
    questions = [f"{story}How many on day {n}?" for n in range(rows)]
    return pa.table({"question": questions, "answer": [f"{steps}#### {n}" for n in range(rows)]})


def start_training(path: Path) -> object:
    train, _ = load_tasks(path).split(0.01, seed=0)
    return train.fingerprint, [train[i] for i in range(0, len(train), len(train) // 64)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    for line in measure(start_training, word_problems, parser.parse_args().rows):
        print(line, flush=True)
