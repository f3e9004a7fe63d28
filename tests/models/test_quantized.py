"""Weights in 4 bits, against plain transformers with bitsandbytes."""

import subprocess
import sys

import peft
import pytest
import tiny
import torch
from exactness import Talk, check_gradients, check_logprobs, sample
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rolltree import InputError, export, load_config, train
from rolltree.engines.local import LocalEngine
from rolltree.engines.protocol import Request
from rolltree.models import packed
from rolltree.models.config import ModelConfig
from rolltree.models.loading import load_policy

IDS = torch.arange(20, 60)[None]


def in_4_bits(folder, **options):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # That kernel rounds to bfloat16.
    return model


@pytest.mark.parametrize(
    ("name", "how"), [("qwen2", "packed"), ("qwen3", "large"), ("gpt2", ""), ("llama", "published")]
)
def test_sampling_and_gradients_are_those_of_plain_rows(
    model_folder, tmp_path, monkeypatch, name, how
):
    if how == "large":
        monkeypatch.setattr(packed, "host_bytes", lambda: 0)
    if how == "published":
        in_4_bits(model_folder(name), bnb_4bit_use_double_quant=True).save_pretrained(tmp_path)
        tiny.tokenizer().save_pretrained(tmp_path)
    policy = (
        tiny.load(tmp_path) if how == "published" else tiny.load(model_folder(name), quantize="nf4")
    )
    sessions = sample(policy, Talk, size=2, seeds=(0,), turn=12)
    check_logprobs(policy, sessions)
    check_gradients(policy, sessions, budgets=(10_000,))
    uses = LocalEngine(policy).optimizations
    assert ("whole decoder layers" in uses) == (name != "gpt2")
    frozen = (w for n, w in policy.decoder.named_parameters() if "base_layer.weight" in n)
    assert {weight.dtype for weight in frozen} == {torch.uint8}


def test_a_trained_model_is_the_same_in_peft_when_served_and_when_exported(
    model_folder, tmp_path, caplog
):
    settings = {"model.name": model_folder(), "model.quantize": "nf4", "eval.episodes": 0}
    settings |= {"train.algorithm": "sft", "train.steps": 1, "train.learning_rate": 0.02}
    train(load_config("qa", settings), run := tmp_path / "run")
    with torch.no_grad():
        untrained = (base := in_4_bits(model_folder()))(IDS).logits
        expected = peft.PeftModel.from_pretrained(base, run / "model")(IDS).logits
        assert (expected - untrained).abs().max() > 0.1
        served = load_policy(ModelConfig(name=str(run / "model")), training=False)
        with served.row_by_row():
            torch.testing.assert_close(served.network(IDS).logits, expected, atol=1e-4, rtol=0)
    caplog.set_level("INFO")
    for source in (run, run / "checkpoints/step-00000001"):
        export(source, out := tmp_path / f"from-{source.name}", format="model")
        exported = AutoModelForCausalLM.from_pretrained(out)
        assert not getattr(exported.config, "quantization_config", None)
        torch.testing.assert_close(exported(IDS).logits, expected, atol=1e-4, rtol=0)
        assert "4 bits and dequantised" in (out / "README.md").read_text()
    assert caplog.text.count("4-bit weights dequantised") == 2


def test_a_model_without_an_adapter_is_served_in_4_bits(model_folder):
    policy = load_policy(ModelConfig(name=str(model_folder()), quantize="nf4"), training=False)
    request = Request("a", [tiny.prompt(*IDS[0].tolist())], 0, 0.0, 1)
    (span,) = LocalEngine(policy).generate_now(request)
    logits = in_4_bits(model_folder())(IDS).logits[0, -1, : len(tiny.tokenizer())]
    assert span.logprobs[0] == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-4)


def test_what_cannot_be_quantised_is_refused(model_folder, tmp_path, monkeypatch):
    name = str(model_folder())
    with pytest.raises(InputError, match=r"model\.lora_rank: weights in 4 bits are frozen"):
        load_policy(ModelConfig(name=name, quantize="nf4", lora_rank=0))
    tiny.text_config("llama", quantization_config={"quant_method": "gptq"}).save_pretrained(
        tmp_path
    )
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="in gptq already"):
        load_policy(ModelConfig(name=str(tmp_path), quantize="nf4"))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r"rolltree\[nf4\]"):
        load_policy(ModelConfig(name=name, quantize="nf4"))


ASKS_FOR_KERNELS = """
import sys, kernels
from rolltree.models.config import ModelConfig
from rolltree.models.loading import load_policy

kernels.get_kernel = lambda name, **_: print(name)
load_policy(ModelConfig(name=sys.argv[1]))
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels
"""


def test_training_asks_the_hub_for_no_kernel(model_folder):
    pytest.importorskip("kernels")
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("bitsandbytes asks for no kernel on this CPU")
    command = [sys.executable, "-c", ASKS_FOR_KERNELS, str(model_folder())]
    assert subprocess.check_output(command, text=True, stderr=subprocess.STDOUT) == ""
