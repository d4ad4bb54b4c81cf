"""Tiny models that generate, each captured beside a reference that is not."""

import copy
import functools
import re

import torch
from common import assert_close, assert_equal

import remotetensor as rt
from model import zoo
from remotetensor._torch.tensors import tree_leaves
from remotetensor.model.capture import captured_forwards

WINDOW = 11  # Unlike any other size, and crossed in the midst of a reply.
TOKENS = 14

_SLIDING = zoo.GROUPED | {"sliding_window": WINDOW}
_ALTERNATING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_UNTIED = {"tie_word_embeddings": False}  # Or so shallow a model repeats its last token.
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2, 4, 8]}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
_LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 0}
_LATENT |= {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}

# What each changes in the zoo's architecture, or in a plain decoder if that has none.
FAMILIES = {
    "llama": {},
    "mistral": _SLIDING,
    "gemma2": _SLIDING | _UNTIED,
    "gemma3_text": _SLIDING | _ALTERNATING | _UNTIED,
    "phi3": {
        "sliding_window": WINDOW,
        "rope_parameters": _LONGROPE,
        "original_max_position_embeddings": 32,
        "max_position_embeddings": 64,
    },
    "qwen2": _SLIDING | _ALTERNATING | {"use_sliding_window": True},
    "qwen3": {},
    "gpt2": _UNTIED,
    "gpt_neox": {},
    "gptj": {},
    "opt": _UNTIED,
    "bloom": _UNTIED,
    "falcon": _UNTIED,
    "deepseek_v3": _LATENT | {"moe_intermediate_size": 16},
    "mixtral": {},
    "qwen2_moe": zoo.EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {},
    "gpt_oss": _SLIDING | _ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": _UNTIED,
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "lfm2": _UNTIED
    | {"num_hidden_layers": 2, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "jamba": {"num_hidden_layers": 2, "num_key_value_heads": 2, "num_experts": 4}
    | {"attn_layer_period": 2, "attn_layer_offset": 1},
    "t5": {},
    "bart": _UNTIED | {"forced_eos_token_id": None},
    "whisper": _UNTIED | {"begin_suppress_tokens": None},
}


@functools.cache
def _original(name):
    architecture = zoo.ARCHITECTURES.get(name) or zoo.decoder()
    model = zoo.build(name, architecture, FAMILIES[name] | {"eos_token_id": None})
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 2 if weight.dim() > 1 else 1  # So that the tokens vary.
        if name == "t5":  # Its head is always tied.
            model.shared.weight *= 0.1
    return model


def build(name):
    return copy.deepcopy(_original(name))


def prompt(name, length=5, batch=1):
    """The rows after the first are padded, on the left for a decoder."""
    torch.manual_seed(length)
    if name == "whisper":
        return {"input_features": torch.randn(batch, 8, 24)}
    mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long()
    mask = mask.flip(1) if name in ("t5", "bart") else mask
    return {"input_ids": zoo.text(batch, length, False)["input_ids"], "attention_mask": mask}


def tensors_of(value):
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


class ModelPair:
    """The reference is plain torch, or with `weights` the quantized model without graphs."""

    def __init__(self, name, weights=None, change=lambda model: model):
        self.name, self.reference, self.model = name, change(build(name)), change(build(name))
        if weights:
            rt.accelerate(self.reference, weights=weights)
        rt.accelerate(self.model, weights=weights, compile=True)
        self.tolerance = 0.05 if weights else 1e-3
        self.strays = int(
            "sliding_window" in FAMILIES[name] or self.model.config.is_encoder_decoder
        )
        """How many steps may run eagerly, being like no other: the one in which a window fills, or
        whose cache holds one token."""
        self.steps = []
        """For each call of the model in the latest `generate`, the graph that served it, if any."""
        base = getattr(self.model, "get_base_model", lambda: self.model)()
        self.forward = next(x for x in captured_forwards(self.model).values() if x.module is base)
        before = []

        # Unlike a method, a closure shows a trace nothing of what it holds.
        def note(*_):
            self.steps.append(self.forward.latest if self.forward.replays > before.pop() else None)

        base.register_forward_pre_hook(lambda *_: before.append(self.forward.replays))
        base.register_forward_hook(note)

    def generate(self, inputs=None, ours=None, theirs=None, **options):
        """Compares the tokens and all else that it returns, and gives both outputs."""
        options = (inputs or prompt(self.name)) | {"max_new_tokens": TOKENS} | options
        options |= {"return_dict_in_generate": True, "output_logits": True}
        self.steps, outputs = [], []
        for model, own in ((self.model, ours), (self.reference, theirs)):
            torch.manual_seed(0)
            outputs.append(model.generate(**options, **(own or {})))
        actual, expected = outputs
        assert_equal(actual["sequences"], expected["sequences"])
        assert list(actual) == list(expected)
        close = {"rtol": self.tolerance, "atol": self.tolerance}
        assert_close(*(tensors_of(dict(x)) for x in outputs), **close)
        return actual, expected

    def settle(self, *args, **options):
        """Repeats a call until graphs serve it, which may take a step of each kind before."""
        for _ in range(3):
            outputs = self.generate(*args, **options)
            if self.steps[1:].count(None) <= self.strays:
                break
        self.assert_served()
        return outputs

    def assert_served(self):
        """A graph has served each step after the prompt's."""
        report = rt.explain(self.model)
        served = "".join(".x"[bool(step)] for step in self.steps)
        assert len(served) > 3 and served[1:].count(".") <= self.strays, (served, report)
        assert not report.reasons

    def steps_in_torch(self):
        listings = "\n".join(map(str, set(self.steps[1:])))
        return set(re.findall(r"= (\w+)\(.*# calls torch", listings))
