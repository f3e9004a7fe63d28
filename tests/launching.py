"""Two ranks under the real torchrun."""

import os
import subprocess
import sys
from pathlib import Path

from commands import free_port


def torchrun(*arguments, nodes=1):
    """The launcher of each node. All nodes are on loopback."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    environment |= {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}"]
    command += [f"--nproc-per-node={2 // nodes}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}"]
    return [
        subprocess.Popen(
            [*command, f"--node-rank={node}", *map(str, arguments)],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node in range(nodes)
    ]


def finish(launchers):
    try:
        return "".join(launcher.communicate(timeout=200)[0] for launcher in launchers)
    finally:
        for launcher in launchers:
            launcher.terminate()


def succeed(launchers):
    output = finish(launchers)
    assert [launcher.returncode for launcher in launchers] == [0] * len(launchers), output
    return output
