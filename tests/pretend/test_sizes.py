"""Real shapes without arithmetic: the peak of memory, launches and waits."""

import pytest
import tiny
import torch
import transformers
from commands import SLOW, slow

from rolltree import Learner, Progress, load_config
from rolltree.algorithms import TrainingSample, sft_loss
from rolltree.engines.protocol import Request
from rolltree.engines.turn import Generation
from rolltree.models import loading
from rolltree.runs.plan import plan

pytestmark = pytest.mark.device("cuda")

QWEN3 = dict(vocab_size=151_936, num_hidden_layers=36, num_attention_heads=32, head_dim=128)
QWEN3 |= dict(num_key_value_heads=8, max_position_embeddings=40_960, dtype="bfloat16")
SHAPES = {
    "8B": dict(hidden_size=4096, intermediate_size=12_288),
    "4B": dict(hidden_size=2560, intermediate_size=9728, tie_word_embeddings=True),
}


@pytest.fixture
def config_of(gpu, tmp_path, monkeypatch):
    def read(kind, source, settings, own=loading._read, **options):
        if "use_safetensors" not in options:
            return own(kind, source, settings, **options)
        with torch.device("meta"):
            architecture = transformers.AutoConfig.from_pretrained(source.name)
            model = kind.from_config(architecture, dtype=options["dtype"])
        if quantization := options.get("quantization_config"):
            transformers.integrations.replace_with_bnb_linear(model, ["lm_head"], quantization)
            model.is_loaded_in_4bit = True
        for layer in model.modules():
            for name, x in [*layer.named_parameters(recurse=False), *layer._buffers.items()]:
                dtype = options["dtype"] if name == "weight" else x.dtype
                empty = torch.empty(x.shape, dtype=dtype, device=gpu.real)
                if hasattr(x, "quant_state"):
                    empty = type(x)(empty, requires_grad=False, **vars(x)).to(gpu.shown)
                elif name == "weight":
                    empty = torch.nn.Parameter(empty)
                setattr(layer, name, empty)
        model.tie_weights()
        return model

    monkeypatch.setattr(loading, "_read", read)
    monkeypatch.setattr(loading, "base_fingerprint", lambda _: None)

    def config_of(size, settings=()):
        transformers.Qwen3Config(**QWEN3, **SHAPES[size]).save_pretrained(tmp_path)
        tiny.tokenizer().save_pretrained(tmp_path)
        return load_config("qa", {"model.name": tmp_path, **dict(settings)})

    return config_of


def turns_on(learner, count, prompt):
    """Turns that have read their prompt, and sampled two tokens each."""
    context, policy = [tiny.prompt(*(20 + i % 97 for i in range(prompt)))], learner._policy
    turns = [Generation(Request(f"{i:03}", context, i, 1.0, 64), policy, 0) for i in range(count)]
    engine = learner._backend.engine
    engine._may_draft = False
    while not turns[0].tokens:
        engine._forward(turns[:1])
    for number, turn in enumerate(turns):
        turn.append(20 + number, 0.0)  # Without arithmetic, they would all be alike.
    engine._forward(turns)
    policy.free_sampler = engine.free_cache
    return engine, turns


@pytest.mark.parametrize(
    ("size", "card", "settings", "tokens", "most"),
    [
        ("8B", dict(gigabytes=24), {}, 16_000, 22),
        pytest.param("8B", dict(gigabytes=24), {"model.quantize": "nf4"}, 16_000, 14, marks=slow),
        pytest.param("4B", dict(gigabytes=15.8, major=7), {}, 4000, 14, marks=slow),
    ],
)
def test_an_agents_long_episodes_fit(gpu, config_of, caplog, size, card, settings, tokens, most):
    gpu.become(dry=True, **card)
    before, config = gpu.used, config_of(size, settings | {"context.max_tokens": tokens})
    turn = [tiny.prompt(*[21] * 200), tiny.sampled(*[22] * 200)]
    spans = [*turn * (tokens // 400 - 1), turn[0]]
    batch = [TrainingSample(tiny.episode(0, [*spans, tiny.sampled(*[n] * 200)])) for n in (30, 31)]
    with Learner(config) as learner:
        learner.forward_backward([TrainingSample(tiny.episode(0, turn))], sft_loss)
        learner.optim_step(1e-4)
        if SLOW:
            turns_on(learner, 8, tokens - 100)
        learner.forward_backward(batch, sft_loss)
    peak = (gpu.peak - before) / 1e9
    planned = plan(config, gpu_gb=card["gigabytes"], progress=Progress())
    print(f"{size} {settings}: {peak:.1f} GB, and {planned['peak_memory_gb']:.1f} planned")
    assert peak < most
    assert "out of memory" not in caplog.text
    assert peak < planned["peak_memory_gb"] < card["gigabytes"]


@pytest.mark.parametrize(("count", "prompt"), [(8, 100), pytest.param(128, 14_000, marks=slow)])
def test_decoding_waits_once_and_copies_no_prompt_for_each_turn(gpu, config_of, count, prompt):
    gpu.become(dry=True, gigabytes=24)
    with Learner(config_of("8B")) as learner:
        engine, turns = turns_on(learner, count, prompt)
        gpu.reset()
        held = gpu.used
        engine._forward(turns)
    scratch = (gpu.peak - held) / 1e9
    print(f"{count} turns on {prompt} tokens: {gpu.launches.total()} launches, {scratch:.2f} GB")
    assert gpu.waits.total() == 1
    assert gpu.launches.total() <= 1700
    assert scratch < 0.6
