"""Times rolltree beside TRL and `transformers serve` on this machine's CPU, and prints the table.

    python benchmarks/speed.py [WORKLOAD ...] [--models MODEL ...] [--micro-batches 1 4 8]

Each side runs in a process of its own, one after the other. On a CPU that is faster in bfloat16,
both dtypes are timed. The ratio is against the peer's best in any of the dtypes and settings.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

from speed_servers import serve
from speed_sides import in_rolltree, in_trl
from speed_workloads import GRANITE, SMOL, TABLE, WORKLOADS, prepared

# Imported once, for all the processes.
PRELOAD = ["transformers.modeling_utils", "transformers.trainer", "peft", "rolltree.runs.loop"]


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(quietly, function, *arguments).result()


def quietly(function, *arguments):
    with redirect_stdout(sys.stderr):
        return function(*arguments)


def dtypes_here():
    import torch

    from rolltree.models.hardware import fast_bfloat16

    return ["float32", *["bfloat16"] * fast_bfloat16(torch.device("cpu"))]


def measure(side, workload, model, steps, *settings):
    """The step whose time for each token is the median."""
    with tempfile.TemporaryDirectory() as folder:
        timed = side(workload, model, steps, Path(folder), *settings)
    if not timed:
        raise RuntimeError("No step had varied groups. Give more --steps.")
    middle = statistics.median_high(map(per_token, timed))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found = {"peak_gb": peak / (1e9 if sys.platform == "darwin" else 1e6), "steps": timed}
    return next(step for step in timed if per_token(step) == middle) | found


def per_token(result):
    return result["seconds"] / result["tokens"]


def training_rows(name, model, given):
    workload, ours, theirs = WORKLOADS[name], {}, {}
    model = apart(prepared, workload, model)
    for dtype in given.dtypes:
        ours[dtype] = apart(measure, in_rolltree, workload, model, given.steps, dtype, given.set)
        for size in given.micro_batches or [workload.micro_batch]:
            if not given.no_peer:
                found = apart(measure, in_trl, workload, model, given.peer_steps, dtype, size)
                theirs[f"{dtype}, micro-batch {size}"] = found
    yield name, ours, theirs


def serving_rows(_, model, given):
    ours = {dtype: serve(model, dtype, None, (1, 16)) for dtype in given.dtypes}
    # Without continuous batching it answers one request at a time, so 16 gain nothing there.
    theirs = {
        f"{dtype}, {mode}": serve(model, dtype, mode, loads)
        for dtype in given.dtypes * (not given.no_peer)
        for mode, loads in (("batching", (1, 16)), ("plain", (1,)))
    }
    for load in (1, 16):
        sides = ({k: v[load] for k, v in side.items() if load in v} for side in (ours, theirs))
        yield f"host, {load} at once", *sides


def show(model, name, ours, theirs):
    def cell(result):
        return "{seconds:.1f} s, {tokens:,} tokens".format(**result)

    print(json.dumps([model, name, ours, theirs]), file=sys.stderr, flush=True)
    best = min(theirs, key=lambda settings: per_token(theirs[settings]), default=None)
    for dtype, result in ours.items():
        row = [Path(model).name, name, dtype, cell(result), "", ""]
        if best:
            ratio = per_token(theirs[best]) / per_token(result)
            row[-2:] = f"{cell(theirs[best])} ({best})", f"{ratio:.1f}"
        print("|", " | ".join(row), "|", flush=True)


def main():
    names = [*WORKLOADS, "host"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(names))
    parser.add_argument("--models", nargs="+", default=[SMOL, GRANITE])
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--peer-steps", type=int, default=1)
    parser.add_argument("--micro-batches", nargs="+", type=int, help="TRL's, in place of the usual")
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="ours")
    parser.add_argument("--no-peer", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(names):
        parser.error(f"no workload {min(unknown)}. There are {', '.join(names)}")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    multiprocessing.set_forkserver_preload(PRELOAD)
    given.dtypes = given.dtypes or apart(dtypes_here)
    print("| model | workload | dtype | rolltree | peer | ratio |\n" + "| --- " * 6 + "|")
    for index, model in enumerate(given.models):
        for name in given.workloads or TABLE:
            own = name != "host" and WORKLOADS[name].model
            if not (own and index):
                for row in (serving_rows if name == "host" else training_rows)(name, model, given):
                    show(own or model, *row)


if __name__ == "__main__":
    main()
