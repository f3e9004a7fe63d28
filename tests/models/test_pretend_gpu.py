"""Runs tests/pretend, each device in a process of its own. `make test-slow` runs all of it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it needs torch 2.13")
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_on_a_pretend_device(kind):
    command = [sys.executable, "-m", "pytest", "-q", "tests/pretend"]
    variables = os.environ | {"ROLLTREE_PRETEND": kind, "CUDA_VISIBLE_DEVICES": ""}
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
