"""A mock of vLLM's server that samples with plain transformers."""

import threading

import llguidance
import peft
import tiny
import torch
import transformers

LOADING = threading.Lock()


class MockVllm:
    def __init__(self, folder, *, raw=False, words=None, longest=4096):
        self.folder, self.raw, self.longest = folder, raw, longest
        self.words = words or tiny.tokenizer()
        self.models = {"base": self.base()}
        self.prompts, self.down, self.asked = set(), False, threading.Event()

    def base(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder)

    def __call__(self, path, body, headers):
        if self.down:
            return 503, {"error": {"message": "down"}}
        if path == "/v1/models":
            return 200, {"data": [{"id": "base", "parent": None, "max_model_len": self.longest}]}
        if path == "/tokenize":
            return 200, {"tokens": self.words.encode(body["prompt"], add_special_tokens=False)}
        if path == "/v1/load_lora_adapter":
            with LOADING:
                adapted = peft.PeftModel.from_pretrained(
                    self.base(), body["lora_path"], torch_device="cpu"
                )
            self.models[body["lora_name"]] = adapted
            return 200, "Success"
        if path == "/v1/unload_lora_adapter":
            return (200 if self.models.pop(body["lora_name"], None) else 404), ""
        if body["model"] not in self.models:
            return 404, {"error": {"message": "no such model"}}
        self.prompts.add(tuple(body["prompt"]))
        self.asked.set()
        return 200, {"choices": [self.complete(self.models[body["model"]], body)]}

    @torch.no_grad()
    def complete(self, model, body):
        chance, ids, logprobs = torch.Generator().manual_seed(body.get("seed", 0)), [], []
        if grammar := body.get("structured_outputs", {}).get("grammar"):
            words = tiny.guidance_tokenizer(self.words, model.config.vocab_size)
            matcher = llguidance.LLMatcher(words, grammar)
        while len(ids) < body["max_tokens"] and not {*ids} & {*body.get("stop_token_ids", ())}:
            raw = model(torch.tensor([body["prompt"] + ids])).logits[0, -1]
            bias = torch.full_like(raw, -torch.inf if "allowed_token_ids" in body else 0)
            bias[body.get("allowed_token_ids", [])] = 0
            for token, value in body.get("logit_bias", {}).items():
                bias[int(token)] = value
            if grammar:
                matcher.consume_tokens(ids[-1:])
                bias[torch.tensor(list(matcher.compute_logit_bias())) == 0] = -torch.inf
            processed = ((raw + bias) / body["temperature"]).log_softmax(0)
            ids.append(torch.multinomial(processed.exp(), 1, generator=chance).item())
            logprobs.append((raw.log_softmax(0) if self.raw else processed)[ids[-1]].item())
        reply = {"token_ids": ids, "prompt_token_ids": body["prompt"]}
        return reply | {"logprobs": {"token_logprobs": logprobs}}
