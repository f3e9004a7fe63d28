"""From a model's name to a policy."""

import logging
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto import modeling_auto

from rolltree._util.files import anchored
from rolltree.chat.template import Chat
from rolltree.chat.text import ImageCodec
from rolltree.chat.tool_formats import read_response_template, saved_by_a_run
from rolltree.errors import InputError, describe
from rolltree.models import families, probe, quantized
from rolltree.models.adapters import load_adapter, merge_adapter, merge_refusal
from rolltree.models.config import SCRATCH, ModelConfig
from rolltree.models.cpu import has_fbgemm, tune_for_cpu
from rolltree.models.fingerprint import BASE_RECORD, base_fingerprint, trained_on
from rolltree.models.hardware import choose_hardware, fast_bfloat16
from rolltree.models.hub import ADAPTER_CONFIG, Source, base_of, file_of, folder_of
from rolltree.models.layers import projection
from rolltree.models.lora import add_lora, describe_trained, stacked_experts
from rolltree.models.policy import Policy, longest_context
from rolltree.models.processors import load_processor
from rolltree.models.shrink import shrunken

log = logging.getLogger(__name__)

# A file in a model's folder, and the subclass of Chat that such a model needs.
_CHATS = {"robot.json": "rolltree.robot.codec:RobotChat"}
_MOST_SHRUNKEN = 500_000_000
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def load_chat(config: ModelConfig) -> Chat:
    """The model's template and tokenizer, without its weights."""
    with _loading(config.name):
        base = base_of(config.name)
        architecture = _read(AutoConfig, base, config)
        source = Source(config.name) if file_of(config.name, "tokenizer_config.json") else base
        tokenizer = _read(AutoTokenizer, source, config, config=architecture)
        processor = None
        if _sees(architecture):
            # An adapter may bring a tokenizer, and leave the images' settings to its base model.
            brings = any(file_of(source.name, file, source.revision) for file in _PROCESSOR_FILES)
            processor = load_processor(source if brings else base, architecture, tokenizer, config)
        template = getattr(processor, "chat_template", None)
        if config.chat_template:
            template = _read_template(config.chat_template)
        if not (template or tokenizer.chat_template):
            raise InputError("it has no chat template. Give a Jinja file as model.chat_template.")
        make: Any = Chat
        for file, kind in _CHATS.items():
            if file_of(source.name, file, source.revision):
                make = partial(pkgutil.resolve_name(kind), folder_of(*source))
        return make(
            tokenizer,
            template=template,
            stop_ids=_stop_ids(base, architecture, len(tokenizer)),
            images=processor and ImageCodec(processor),
            options=config.template_options,
            tool_format=config.tool_format,
            response_template=read_response_template(config.response_template),
            trained=saved_by_a_run(config.name),
        )


def model_limit(config: ModelConfig) -> int | None:
    """The most tokens that the model can see at once, if it has a limit."""
    with _loading(config.name):
        architecture = _read(AutoConfig, base_of(config.name), config)
    return longest_context(architecture.get_text_config())


def load_outline(config: ModelConfig) -> Any:
    """The base model on the meta device: the shapes of its weights, which are not fetched."""
    with _loading(config.name):
        architecture = _read(AutoConfig, base_of(config.name), config)
        published, make = architecture.dtype, _auto_class(_sees(architecture)).from_config
        with torch.device("meta"):
            model = make(architecture, trust_remote_code=config.trust_remote_code)
    model.config.dtype = published
    return model


def save_shrunken(config: ModelConfig, folder: Path) -> None:
    """A small random model of the same architecture, with the model's tokenizer and template."""
    chat = load_chat(config)
    trust: dict[str, Any] = {"trust_remote_code": config.trust_remote_code}
    with _loading(config.name):
        architecture = _read(AutoConfig, base_of(config.name), config)
    torch.manual_seed(0)
    try:
        small, make = shrunken(architecture), _auto_class(_sees(architecture)).from_config
        with torch.device("meta"):
            size = make(small, **trust).num_parameters()
        if size > _MOST_SHRUNKEN:
            raise InputError(f"it would still have {size:,} weights")
        make(small, dtype=torch.float32, **trust).save_pretrained(folder)
    except Exception as error:  # A config has rules of its own for the sizes that go together.
        cause = describe(error)[:400]
        raise InputError(
            f"--tiny: cannot shrink {config.name}: {cause}. Check it whole."
        ) from error
    chat.save(folder)


def load_policy(config: ModelConfig, *, seed: int = 0, training: bool = True) -> Policy:
    place(policy := load_on_host(config, seed=seed, training=training))
    if training:
        announce_training(policy, config)
    return policy


def load_on_host(
    config: ModelConfig, *, seed: int, training: bool, dequantize: bool = False
) -> Policy:
    """A policy that cannot run until `place`. Its weights are in the host's memory, unless they
    are in 4 bits. With `dequantize`, those keep their values and get their full width back.
    """
    chat = load_chat(config)
    with _loading(config.name):
        base = base_of(config.name)
        architecture = _read(AutoConfig, base, config)
        quantization = quantized.quantization_of(config, architecture)
    if quantization and training and not config.lora_rank:
        raise InputError("model.lora_rank: weights in 4 bits are frozen, so it cannot be 0.")
    fits_float16 = families.fits_float16(architecture)
    hardware = choose_hardware(config, architecture.dtype, fits_float16=fits_float16)
    device, dtype, compute_dtype = hardware
    if device.type == "cpu":
        tune_for_cpu()
        # On a CPU too, transformers advises installing CUDA kernels for recurrent layers.
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
    with _loading(config.name):
        is_adapter = file_of(config.name, ADAPTER_CONFIG) is not None
        if training or is_adapter or quantization:
            quantized.import_without_remote_kernels()
        base = base._replace(name=anchored(base.name))
        options = families.loading_options(architecture)
        # By default, transformers may fetch kernels from the hub, and run them.
        options |= {"dtype": dtype, "use_safetensors": True, "use_kernels": False}
        if quantization:
            options |= quantized.loading_options(quantization, architecture, device)
        network = _read(_auto_class(_sees(architecture)), base, config, **options)
        if quantization:
            quantized.set_dtypes(network, architecture, hardware)
        if quantization and dequantize:
            log.info(
                f"The base is {base.name} with its 4-bit weights dequantised, as in training. "
                "On the original weights, the adapter would be another model."
            )
            network, quantization = network.dequantize(), None
        elif quantization and stacked_experts(network):
            log.warning("bitsandbytes cannot quantise this model's experts, so they stay whole.")
        fingerprint = base_fingerprint(base) if training and config.lora_rank else None
        embeddings = None
        if is_adapter:
            _check_base(config.name, base)
            tokens = len(chat.tokenizer)
            network, embeddings = load_adapter(
                network, config.name, tokens=tokens, trainable=training
            )
            # Merged into bfloat16 weights, much of a small update would be rounded away.
            is_full = compute_dtype == torch.float32 and not quantization
            merges_exactly = is_full and not merge_refusal(network)
            # Merged weights no longer fit half width, which saves more than a plain LoRA costs.
            halves = architecture.dtype == torch.bfloat16 and device.type == "cpu" and has_fbgemm()
            plain = all(projection(x) for x in network.modules() if hasattr(x, "lora_A"))
            if not config.lora_rank if training else merges_exactly and not (halves and plain):
                network = merge_adapter(network)
    if not is_adapter and training and config.lora_rank:
        network = add_lora(network, config, seed, sees=chat.images is not None)
    elif chat.images and hasattr(network, "peft_config"):
        network.peft_config["default"].task_type = None  # peft has no task for these models.
    policy = Policy(network, chat, device, compute_dtype, train_vision=config.train_vision)
    policy.own_embeddings, policy.base_fingerprint = embeddings, fingerprint
    policy.quantization = quantization
    if not (training or policy.has_adapter) and (quantization or device.type != "cpu"):
        network.requires_grad_(False)  # So its layers take their quick forms without a copy.
    elif not policy.has_adapter:
        network.requires_grad_(config.train_vision or not chat.images)
        policy.decoder.requires_grad_(True)
        policy.head.requires_grad_(True)
    if dtype != torch.float32 and (policy.has_adapter or not training):
        _keep_residuals_in_float32(policy.model)
    return policy


def announce_training(policy: Policy, config: ModelConfig) -> None:
    log.info(describe_trained(policy.model))
    by_default = config.compute_dtype == "auto" and policy.compute_dtype == torch.float32
    if by_default and fast_bfloat16(policy.device):
        log.info("This device multiplies faster in bfloat16. Try model.compute_dtype=bfloat16.")


def place(policy: Policy) -> None:
    """Move what is not on the device yet, and find out what the model can do there."""
    for module in policy.network.modules():
        for weight in module.parameters(recurse=False):
            if weight.device != policy.device:
                weight.data = weight.data.to(policy.device)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(policy.device))
    probe.choose_path(policy)
    if policy.vision:
        policy.vision.refusal = probe.why_no_images(policy)


def _read(kind: Any, source: Source, settings: ModelConfig, /, **options: Any) -> Any:
    return kind.from_pretrained(
        source.name,
        revision=source.revision,
        trust_remote_code=settings.trust_remote_code,
        **options,
    )


def _check_base(adapter: str, base: Source) -> None:
    if (recorded := trained_on(adapter)) and recorded != base_fingerprint(base):
        raise InputError(
            f"its base model's weights have changed since it was trained. Name the old ones in "
            f"its {ADAPTER_CONFIG}, or delete its {BASE_RECORD} to use it on those of {base.name}."
        )


def _auto_class(sees: bool) -> Any:
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def _keep_residuals_in_float32(model: Any) -> None:
    """With weights in 16 bits, sums along the residual stream and the norms would round too."""
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        for weight in own if all(weight.ndim == 1 for weight in own) else ():
            weight.data = weight.data.float()
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.float())


@contextmanager
def _loading(name: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    if name == SCRATCH:
        raise InputError(
            f"model.name: `rolltree train robot` makes the model {SCRATCH}. "
            "Name the model/ folder of such a run."
        )
    try:
        yield
    except Exception as error:  # The hub, transformers and peft each raise kinds of their own.
        raise InputError(f"model.name: cannot load {name}: {_cause(error, name)[:400]}") from error


def _cause(error: BaseException, name: str) -> str:
    """transformers turns most failures to fetch into an OSError, with the real one as its cause."""
    chain = [error]
    while inner := chain[-1].__cause__:
        chain.append(inner)
    text = " ".join(map(describe, chain))
    if any(isinstance(inner, hub.GatedRepoError) for inner in chain):
        return "the model is gated. Accept its terms on the hub, and log in with `hf auth login`."
    if full := re.search("No space left on device|Disk quota exceeded", text):
        return f"{full[0]}. Make room, or set HF_HOME to a folder on another disk."
    if "trust_remote_code" in text:
        return "it runs its own code. To allow that, set model.trust_remote_code=true."
    if not Path(name).exists():
        if any(isinstance(e, hub.RepositoryNotFoundError | hub.HFValidationError) for e in chain):
            return "no such folder, and no model of that name could be fetched from the hub."
        if any(isinstance(inner, hub.LocalEntryNotFoundError) for inner in chain):
            return f"no such folder, and the hub could not be reached: {describe(chain[-1])}"
    return describe(error)


def _read_template(path: str) -> str:
    if not Path(path).is_file():
        raise InputError(f"model.chat_template: no such file: {path}")
    return Path(path).read_text(encoding="utf-8-sig")


def _sees(architecture: Any) -> bool:
    known = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return architecture.model_type in known and hasattr(architecture, "vision_config")


def _stop_ids(base: Source, architecture: Any, vocabulary: int) -> list[int]:
    sources = [architecture.get_text_config()]
    try:
        sources.append(
            GenerationConfig.from_pretrained(base.name, revision=base.revision or "main")
        )
    except OSError:
        log.debug("%s has no generation config", base.name)
    found = [getattr(source, "eos_token_id", None) for source in sources]
    ids = [i for entry in found for i in (entry if isinstance(entry, list) else [entry])]
    return [i for i in ids if i is not None and 0 <= i < vocabulary]
