"""Mathematical equivalence, by math-verify in a process that is ended when it takes too long."""

import contextlib
import json
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

from rolltree.envs.grading.final_answer import marked_answer
from rolltree.errors import InputError, RunError

SECONDS = 5.0
_DELIMITED = re.compile(r"\$[^$]+\$|\\\(|\\\[")
_PROSE = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{3,}")
_TEXT_COMMAND = re.compile(r"\\\w+\{[A-Za-z ]*\}")


class Equivalence:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[str] | None = None

    def __call__(self, reply: str, answers: Sequence[str]) -> float:
        question = json.dumps([_as_latex(reply), [_as_latex(a, answer=True) for a in answers]])
        with self._lock:
            if self._worker is None or self._worker.poll() is not None:
                self._worker = self._start()
            assert self._worker.stdin
            assert self._worker.stdout
            with contextlib.suppress(BrokenPipeError):
                print(question, file=self._worker.stdin, flush=True)
            verdict = self._worker.stdout.readline()
            if not verdict:
                _stop(self._worker)
                raise RunError(f"math: could not compare the reply within {SECONDS:g} s.")
        if json.loads(verdict) is None:
            raise InputError(f"math: found no mathematics in the answer {answers[0][-60:]!r}.")
        return float(json.loads(verdict))

    def _start(self) -> "subprocess.Popen[str]":
        script = Path(__file__).with_name("math_worker.py")
        worker = subprocess.Popen(
            [sys.executable, "-P", str(script), str(SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        weakref.finalize(self, _stop, worker)
        if not (worker.stdout and worker.stdout.readline()):
            raise RunError("math: math-verify does not start. Try: python -c 'import math_verify'")
        return worker


def _stop(worker: "subprocess.Popen[str]") -> None:
    worker.kill()
    worker.wait()
    for pipe in filter(None, (worker.stdin, worker.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()


def _as_latex(text: str, *, answer: bool = False) -> str:
    """math-verify reads bare "2x+1" as the number 1, so a lone formula goes in a box."""
    marked = marked_answer(text)
    text = (marked or text).strip()
    prose = _PROSE.search(_TEXT_COMMAND.sub("", text))
    if _DELIMITED.search(text) or (prose and (re.search(r"\d", text) or not answer)):
        return text
    return text if "\n" in text and not marked else f"\\boxed{{{text.removesuffix('.')}}}"
