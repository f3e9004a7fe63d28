"""Where a run's turns are sampled: on the trainer's own weights, or on vLLM servers."""

import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch

from rolltree._util.files import atomic, discard
from rolltree._util.interrupts import run_to_end
from rolltree.config import Config
from rolltree.engines.local import LocalEngine
from rolltree.engines.protocol import Engine
from rolltree.engines.vllm import TEMPERATURES, VllmEngine
from rolltree.engines.vllm_check import check_same_model, sample_for_check
from rolltree.engines.vllm_server import VllmServer
from rolltree.episodes import Session
from rolltree.errors import InputError
from rolltree.models.config import ModelConfig
from rolltree.models.hardware import deterministic_kernels, within_memory
from rolltree.models.loading import announce_training, load_on_host, place
from rolltree.models.packed import fast_layers
from rolltree.models.policy import Policy
from rolltree.rollout.setup import window_size
from rolltree.training.colocation import Colocation, vllm_python
from rolltree.training.parallelism import Parallelism
from rolltree.training.ranks import Ranks
from rolltree.training.scoring import Scorer

_TOO_LARGE = "Set model.quantize=nf4, or shard the model with train.parallel=fsdp under torchrun"


class LocalBackend:
    def __init__(self, config: Config, policy: Policy, parallelism: Parallelism) -> None:
        self.policy, self.parallelism, cache_mb = policy, parallelism, config.rollout.cache_mb
        self.engine = LocalEngine(policy, cache_mb=cache_mb, lockstep=config.deterministic)
        self._step: int | None = None
        self._weights: tuple[int, ...] = ()

    @contextmanager
    def current(self, step: int | None = None) -> Iterator[Engine]:
        """An engine on the weights as they are now. Every rank calls this.

        The samplings of one training `step` share their prompts' cache, and keep their products'
        outputs for the update. Nothing outlasts the step, so a resumed run rounds the same way.
        """
        policy, engine, weights = self.policy, self.engine, self.policy.weights_state()
        if step is None or (step, weights) != (self._step, self._weights):
            engine.free_cache()
        if step not in (None, self._step):
            fast_layers(policy).forget()
            self._step = step
        self._weights, engine.runner.for_update = weights, step is not None
        with self.parallelism.unsharded(), ExitStack() as stack:
            stack.callback(engine.free_cache)
            yield engine
            if step is not None and not policy.sharded:
                stack.pop_all()
                policy.free_sampler = engine.free_cache


class VllmBackend:
    """Hands each version of the adapter to the servers as a folder, under a name of its own. So a
    step keeps its weights to the end, and no cached prefix outlives them.
    """

    def __init__(
        self,
        config: Config,
        policy: Policy,
        parallelism: Parallelism,
        folder: Path,
        colocation: Colocation | None = None,
    ) -> None:
        self._config, self.policy, self.parallelism = config, policy, parallelism
        self._folder, self._ranks = folder.absolute() / "adapters", parallelism.ranks
        servers = [VllmServer(url, config.vllm) for url in config.vllm.urls]
        servers += [colocation.server] if colocation else []
        self._awake = colocation.sampling if colocation else nullcontext
        first = self._ranks.rank % len(servers)
        self._servers = servers[first:] + servers[:first]
        self._name = self._ranks.gather(f"rolltree-{uuid.uuid4().hex[:8]}")[0]
        self._adapters: deque[Path] = deque()

    def check(self) -> None:
        self._ranks.on_rank_zero(self._withdraw_all)
        adapter = self._publish()
        policy, config = self.policy, self._config
        window = window_size(config, policy.max_tokens)
        for server in sorted(self._servers, key=lambda server: server.url):
            sessions = self._ranks.on_rank_zero(partial(self._sample, server, adapter, window))
            policy.take_back_memory()
            # Every rank scores them, as sharded layers are gathered one at a time.
            with torch.no_grad(), self._ranks.collective():
                for session in sessions:
                    scorer = Scorer(policy, [session], None, sharded=self.parallelism.sharded)
                    ours = torch.cat([chunk.logprobs for chunk in scorer.chunks()]).cpu().numpy()
                    check_same_model(server, session, ours, config.vllm.tolerance)

    @contextmanager
    def current(self, step: int | None = None) -> Iterator[Engine]:
        with self._awake():
            yield VllmEngine(self._servers, self.policy, self._publish())

    def close(self) -> None:
        for server in self._servers:
            server.service.abandoned.set()
        if self._ranks.is_main:
            self._withdraw_all()

    def _publish(self) -> Path | None:
        if not self.policy.has_adapter:
            return None
        adapter = self._folder / f"{self._name}-{self.policy.revision}"
        if adapter in self._adapters:
            return adapter
        weights = self.parallelism.gathered(self.policy.trainable())
        self._adapters.append(adapter)
        in_use = self._config.vllm.ahead + 1
        unused = self._adapters.popleft() if len(self._adapters) > in_use else None

        def write() -> None:
            if unused:
                self._withdraw(unused)
            with atomic(adapter) as scratch:
                self.policy.save_weights(scratch, weights)

        self._ranks.on_rank_zero(write)
        return adapter

    def _withdraw(self, adapter: Path) -> None:
        for server in self._servers:
            server.unload(adapter)
        discard(adapter)

    def _withdraw_all(self) -> None:
        """Also the adapters of a process that was killed."""
        for adapter in sorted(self._folder.glob("rolltree-*")):
            self._withdraw(adapter)
        discard(self._folder)

    def _sample(self, server: VllmServer, adapter: Path | None, window: int) -> list[Session]:
        return run_to_end(sample_for_check(server, self.policy, adapter, window))


@contextmanager
def open_backend(
    config: Config, model: ModelConfig, ranks: Ranks, folder: Path, *, training: bool
) -> Iterator[LocalBackend | VllmBackend]:
    """Load the model, and put it on its device."""
    with ranks.propagate_errors():
        _refuse_what_vllm_cannot(config, ranks, training=training)
        # For vLLM an adapter has to stay apart from its base, as it does in training.
        policy = load_on_host(model, seed=config.seed, training=training or config.vllm.in_use)
        if training:
            announce_training(policy, model)
        parallel = config.train.parallel if training else "ddp"
        if policy.quantization and parallel == "fsdp" and ranks.size > 1:
            raise InputError("train.parallel: weights in 4 bits cannot be sharded. Set ddp.")
        if policy.quantization and config.vllm.colocate:
            raise InputError(
                "vllm.colocate does not work with model.quantize, or a base in 4 bits."
            )
    colocation = Colocation(config, model, policy) if config.vllm.colocate else None
    with ExitStack() as stack:
        policy.deterministic = config.deterministic
        if config.deterministic and policy.device.type != "cpu":
            stack.enter_context(deterministic_kernels())
        # Layers are sharded on their way to the device, which so never holds the whole model.
        with ranks.collective(), within_memory(_TOO_LARGE):
            parallelism = Parallelism(policy, ranks, parallel)
            place(policy)
        if training:
            fast_layers(policy).keep_outputs(config.train.reuse_mb)
        if not config.vllm.in_use:
            yield LocalBackend(config, policy, parallelism)
            return
        backend = VllmBackend(config, policy, parallelism, folder, colocation)
        stack.callback(backend.close)
        if colocation:
            stack.enter_context(colocation.running())
        backend.check()
        yield backend


def _refuse_what_vllm_cannot(config: Config, ranks: Ranks, *, training: bool) -> None:
    if not config.vllm.in_use:
        return
    if config.vllm.colocate:
        vllm_python(config.vllm.colocate)
        others = {
            "vllm.urls": config.vllm.urls,
            "torchrun": ranks.size > 1,
            "train.teacher_model": training and config.train.build_algorithm().teacher(),
            "context.summary_model": config.context.summary_model,
        }
        if found := [name for name, is_set in others.items() if is_set]:
            raise InputError(f"vllm.colocate does not work with {found[0]}. Leave one of them out.")
    low, high = TEMPERATURES
    temperatures = {"eval.temperature": config.eval.temperature}
    if training and config.train.on_policy:
        temperatures["rollout.temperature"] = config.rollout.temperature
    for key, value in temperatures.items():
        if value and not low <= value <= high:
            raise InputError(f"{key}: vLLM samples at 0, or from {low} to {high:g}; not {value:g}.")
    if training and not config.model.lora_rank:
        raise InputError("model.lora_rank: vLLM is sent LoRA weights only, so it cannot be 0.")
    if config.model.train_vision:
        raise InputError(
            "model.train_vision: vLLM would sample without the vision tower's adapter."
        )
    if config.deterministic:
        raise InputError("deterministic: vLLM's batches depend on timing. Sample without it.")
