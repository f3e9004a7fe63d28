"""`vllm.colocate`: a vLLM server on the trainer's GPU. Each sleeps while the other works."""

import gc
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tenacity
import torch

from rolltree.agents.process import KEPT_BYTES, ProcessTree, ending, last_words
from rolltree.agents.watchdog import watchdog
from rolltree.config import Config
from rolltree.engines.vllm_server import VllmServer
from rolltree.errors import InputError, RunError
from rolltree.models.config import ModelConfig
from rolltree.models.hub import base_of
from rolltree.models.packed import fast_layers
from rolltree.models.policy import Policy
from rolltree.rollout.setup import window_size
from rolltree.serving.client import ServerError

log = logging.getLogger(__name__)

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MOST_SEQUENCES = 256
# vLLM's own CUDA context and graphs, and the kernels that the trainer has yet to load.
_MARGIN_BYTES = 1 << 30
_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # Without it, there is no /sleep.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
# Older versions of sleep mode refuse expandable segments, and vLLM has packages of its own.
_NOT_INHERITED = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTHONPATH", "VLLM_API_KEY")


def vllm_python(colocate: bool | str) -> Path:
    """The interpreter that the key names. Links stay, as they tell a virtual environment."""
    name = sys.executable if colocate is True else str(colocate)
    if not (found := shutil.which(Path(name, "bin", "python")) or shutil.which(name)):
        raise InputError(
            f"vllm.colocate: {name} is no Python, and no folder with bin/python. "
            "Name the environment that has vLLM."
        )
    return Path(found).absolute()


class Colocation:
    """Made before the policy is placed, so the weights that were loaded serve as the host's copy.
    LoRA and its optimizer stay on the GPU. On a CPU, neither side sleeps.
    """

    def __init__(self, config: Config, model: ModelConfig, policy: Policy) -> None:
        self._config, self._model, self._policy = config, model, policy
        self._sleeps = policy.device.type == "cuda"
        self._on_host = {
            weight: weight.data.cpu()
            for weight in policy.network.parameters()
            if self._sleeps and not (policy.has_adapter and weight.requires_grad)
        }
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.server = VllmServer(f"http://127.0.0.1:{self._port}", config.vllm)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The server is awake at first. It ends with the block, or with this process."""
        self._leave_gpu()
        python = vllm_python(self._config.vllm.colocate)
        log.info(f"Starting vLLM from {python}")
        with tempfile.TemporaryFile() as self._output:
            self._process = subprocess.Popen(
                [python, "-m", "vllm.entrypoints.openai.api_server", *self._options()],
                env=self._variables(python),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            tree = ProcessTree(self._process.pid)
            threading.Thread(target=self._end_retries_on_exit, daemon=True).start()
            try:
                self._wait_until_ready()
                yield
            finally:
                tree.find_members()
                tree.kill()
                self._process.wait()
                self._sleeps = False

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """The server stays awake after the block, until the trainer asks for the GPU."""
        with self._explained():
            if self._sleeps and not self._policy.free_sampler:
                self._leave_gpu()
                self.server.service.request("POST", "/wake_up")
            yield

    def _leave_gpu(self) -> None:
        if self._sleeps:
            fast_layers(self._policy).release()
            for weight, on_host in self._on_host.items():
                weight.data = on_host
            gc.collect()  # vLLM cannot wake up beside anything that is left.
            torch.cuda.empty_cache()
            self._policy.free_sampler = self._take_gpu

    def _take_gpu(self) -> None:
        if self._sleeps:
            # Level 2 would drop vLLM's weights, and it has no others to wake up with.
            with self._explained():
                self.server.service.request("POST", "/sleep?level=1")
        for weight, on_host in self._on_host.items():
            weight.data = on_host.to(self._policy.device)
        self._policy.free_sampler = None

    def _options(self) -> list[str]:
        policy, model, base = self._policy, self._model, base_of(self._model.name)
        rank = max(
            (len(w) for name, w in policy.network.named_parameters() if "lora_A" in name), default=0
        )
        options = ["--model", base.name, "--host", "127.0.0.1", "--port", self._port]
        options += ["--dtype", str(policy.compute_dtype).removeprefix("torch.")]
        options += ["--max-model-len", window_size(self._config, policy.max_tokens)]
        options += ["--logprobs-mode", "processed_logprobs", "--enable-lora"]
        options += ["--max-lora-rank", next((most for most in _LORA_RANKS if most >= rank), rank)]
        options += ["--max-num-seqs", min(self._config.rollout.max_concurrent, _MOST_SEQUENCES)]
        options += ["--revision", base.revision] * bool(base.revision)
        options += ["--trust-remote-code"] * model.trust_remote_code
        if policy.vision:
            options += ["--enable-scale-out", "--mm-processor-kwargs"]
            options.append(json.dumps(model.image_options))
        if self._sleeps:
            free, total = torch.cuda.mem_get_info(policy.device)
            # The reference, the gradient and AdamW's moments are still to come.
            free -= _MARGIN_BYTES + 16 * sum(
                w.numel() for w in policy.trainable().values() if w.is_cuda
            )
            options += ["--enable-sleep-mode", "--gpu-memory-utilization", f"{free / total:.3f}"]
        else:  # On a CPU, vLLM crashes where it splits the prompt of a request that has a seed.
            options += ["--no-enable-chunked-prefill", "--enforce-eager"]
        return [*map(str, options)]

    def _variables(self, python: Path) -> dict[str, str]:
        variables = {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
        variables["PATH"] = os.pathsep.join([str(python.parent), *os.get_exec_path()])
        if self._sleeps:
            index, visible = self._policy.device.index, variables.get("CUDA_VISIBLE_DEVICES")
            variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
        return variables | _VARIABLES | watchdog().variables

    def _end_retries_on_exit(self) -> None:
        self._process.wait()
        self.server.service.abandoned.set()

    def _wait_until_ready(self) -> None:
        service, seconds = self.server.service, self._config.vllm.request_seconds
        waiting = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ServerError),
            wait=tenacity.wait_fixed(0.2),
            stop=tenacity.stop_after_delay(seconds)
            | tenacity.stop_when_event_set(service.abandoned),
        )
        with suppress(tenacity.RetryError):
            waiting(service.request_once, "GET", "/health")
            return
        raise InputError(
            self._ending() or f"vllm.request_seconds: vLLM did not start in {seconds:g} s."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            if cause := self._ending():
                raise RunError(cause) from error
            raise

    def _ending(self) -> str | None:
        if (status := self._process.poll()) is None:
            return None
        self._output.seek(0)
        lines = self._output.read().splitlines()
        # The first error is the engine's own. The last only says that the engine failed.
        errors = [line for line in lines if b"Error: " in line]
        cause = last_words(b" ".join(errors[:1] or lines)[-KEPT_BYTES:])
        return f"vllm.colocate: vLLM {ending(status)}: {cause}"
