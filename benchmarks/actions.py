"""The action tokenizers beside FAST: tokens and error, speed, and memory.

python benchmarks/actions.py tokens DATA    DATA holds the robots' folders named below
python benchmarks/actions.py speed DATA
python benchmarks/actions.py memory
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from scipy.fft import dct, idct
from tokenizers import ByteLevelBPETokenizer
from tokenizers.trainers import BpeTrainer

from rolltree.actions import (
    ActionTokenizer,
    Normalization,
    ResidualFASTActionProcessor,
    cut_chunks,
    fit_tokenizer,
)
from rolltree.datasets.robot import read_actions

DROID = ["action.joint_velocity", "action.gripper_position"]
# name: folder, fields, steps in a second, whether to clip to -1..1
ROBOTS = {
    "g1": ("g1_bimanual_v21", [], 30, False),
    "cr5": ("cr5_banana_v21", [], 10, True),
    "so101": ("so101_v30", [], 30, False),
    "droid": ("droid_json", DROID, 15, False),
    "cr5-unclipped": ("cr5_banana_v21", [], 10, False),
}


class PublishedFAST:
    """FAST's recipe, on `tokenizers` directly, which is faster than through transformers."""

    def __init__(self, chunks, lowest):
        self.shape, self.lowest = chunks.shape[1:], lowest
        self.bpe = ByteLevelBPETokenizer()
        span = int(self.rounded(chunks).max() - lowest)
        trainer = BpeTrainer(
            vocab_size=1024,
            min_frequency=2,
            show_progress=False,
            initial_alphabet=[chr(code) for code in range(min(span, 255) + 1)],
            max_token_length=10000,
        )
        self.bpe._tokenizer.train_from_iterator(self.texts(chunks), trainer)

    @staticmethod
    def rounded(chunks):
        return np.around(dct(chunks, axis=1, norm="ortho") * 10)

    def texts(self, chunks):
        codes = (self.rounded(chunks) - self.lowest).astype(int).reshape(len(chunks), -1)
        return ["".join(map(chr, row)) for row in codes.tolist()]

    def encode(self, chunks):
        return [encoding.ids for encoding in self.bpe.encode_batch(self.texts(chunks))]

    def decode(self, rows):
        chunks = []
        for ids in rows:
            codes = np.array(list(map(ord, self.bpe.decode(ids)))) + self.lowest
            if codes.size != np.prod(self.shape):
                codes = np.zeros(self.shape)
            chunks.append(idct(codes.reshape(self.shape) / 10, axis=0, norm="ortho"))
        return np.stack(chunks)


def prepare(data, robot):
    """Normalised chunks to fit to, those of every fifth episode, and FAST fitted to the first."""
    folder, fields, horizon, clip = ROBOTS[robot]
    episodes = [episode.actions for episode in read_actions(data / folder, fields).episodes]
    fitting = [episode for index, episode in enumerate(episodes) if index % 5 != 4]
    scaling = Normalization.fit(np.concatenate(fitting))
    train, test = (scaling.apply(cut_chunks(part, horizon)) for part in (fitting, episodes[4::5]))
    if clip:
        train, test = train.clip(-1, 1), test.clip(-1, 1)
    lowest = min(PublishedFAST.rounded(part).min() for part in (train, test))
    return train, test, PublishedFAST(train, lowest)


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def mean_length(rows):
    return np.mean([len(ids) for ids in rows])


def compared(train, test, fast):
    """For FAST and for the default tokenizer: tokens a chunk, RMSE and peak error on `test`."""
    ours = ActionTokenizer.fit(train, normalize=False)
    rows, rounded = ours.encode(test), idct(fast.rounded(test) / 10, axis=1, norm="ortho")
    sides = (fast.encode(test), rounded - test), (rows, ours.decode(rows) - test)
    return [(mean_length(ids), rms(errors), np.abs(errors).max()) for ids, errors in sides]


def tokens(data, robots):
    print("robot | FAST: tokens, RMSE, peak | the default: the same | fewer | Residual FAST")
    for robot in robots:
        train, test, fast = prepare(data, robot)
        theirs, ours = compared(train, test, fast)
        cells = ("{:.1f}, {:.4f}, {:.3f}".format(*side) for side in (theirs, ours))
        residual = mean_length(ResidualFASTActionProcessor.fit(train)(test))
        print(robot, *cells, f"{1 - ours[0] / theirs[0]:.1%}", f"{residual:.1f}", sep=" | ")


def seconds(function, argument, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function(argument)
        times.append(time.perf_counter() - start)
    return min(times)


def speed(data, robots):
    print("robot | method | microseconds a chunk in batches of 256: encode, decode | one at a time")
    for robot in robots:
        train, test, fast = prepare(data, robot)
        batch = test[np.linspace(0, len(test) - 1, 256).astype(int)]
        for name, tokenizer in {
            "FAST": fast,
            "Residual FAST": ResidualFASTActionProcessor.fit(train),
            "ActionTokenizer": ActionTokenizer.fit(train, normalize=False),
        }.items():
            rows = tokenizer.encode(batch)
            together = np.array([seconds(tokenizer.encode, batch), seconds(tokenizer.decode, rows)])
            encode = 1e6 * np.array([seconds(tokenizer.encode, c[None], 3) for c in batch])
            decode = 1e6 * np.array([seconds(tokenizer.decode, [ids], 3) for ids in rows])
            together *= 1e6 / len(batch)
            print(
                f"{robot} | {name} | {together[0]:.1f}, {together[1]:.1f} | "
                f"{encode.mean():.0f} (slowest {encode.max():.0f}), {decode.mean():.0f}",
                flush=True,
            )


def memory(method):
    """Each method in its own process, on a million distinct (30, 7) chunks held as float32."""
    if method is None:
        for name in ("phrases", "residual-fast"):
            subprocess.run([sys.executable, __file__, "memory", "--method", name], check=True)
        return
    rng = np.random.default_rng(0)
    chunks = np.empty((1_000_000, 30, 7), np.float32)
    for block in np.split(chunks, 100):
        block[:] = rng.normal(0, 0.02, block.shape).cumsum(axis=1) + rng.normal(size=(10_000, 1, 7))
    elapsed = seconds(lambda data: fit_tokenizer(data, method), chunks, 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{method}: {elapsed:.0f} s, {peak:.2f} GB with the chunks' {chunks.nbytes / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["tokens", "speed", "memory"])
    parser.add_argument("data", type=Path, nargs="?", default=Path("../shared/data"))
    parser.add_argument("--robots", nargs="+", choices=ROBOTS, default=list(ROBOTS)[:4])
    parser.add_argument("--method")
    arguments = parser.parse_args()
    if arguments.what == "memory":
        memory(arguments.method)
    else:
        {"tokens": tokens, "speed": speed}[arguments.what](arguments.data, arguments.robots)
