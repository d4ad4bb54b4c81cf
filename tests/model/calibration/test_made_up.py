"""Which models get statistics from random tokens, and that those are the right ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from weights.quantized.support import Conv1D

import remotetensor as rt
from model import zoo
from model.calibration.support import (
    VOCABULARY,
    WIDTH,
    Language,
    assert_close,
    int4,
    language,
    mean_square,
    same,
    values,
)


def unknown(moments):
    return {name for name, x in moments.items() if x is None}


def test_int4_weighs_columns_by_their_inputs_and_gains_by_it(moments):
    seen = []
    model = language(lambda _, x: seen.append(x) or x)
    ids = torch.arange(VOCABULARY)
    original, x = model.up.weight.detach().clone(), (model.embed(ids) * model.gain).detach()
    int4(model)
    inputs = torch.cat(seen)
    assert inputs.shape[:-1].numel() == 512 and not unknown(moments)
    assert_close(moments["up.weight"], mean_square(inputs))
    assert model.embed.weight.format == "int8"
    ours, unweighted = (
        F.linear(x, w.to_torch() - original).norm()
        for w in (model.up.weight, rt.quantize(original, "int4"))
    )
    assert ours < 0.9 * unweighted


def test_int8_runs_nothing(moments):
    rt.accelerate(language(lambda *_: pytest.fail("it ran")), weights="int8")
    assert unknown(moments) == moments.keys()


class Constant(nn.Module):
    """Its layer's input is one row again and again, whatever the tokens."""

    def __init__(self, layer, use):
        super().__init__()
        self.embed, self.layer, self.use = nn.Embedding(VOCABULARY, WIDTH), layer, use
        self.embed.weight.data[:] = torch.arange(WIDTH) + 1.0

    def forward(self, ids):
        return self.use(self.layer, self.embed(ids)[0])


USES = {
    "linear": lambda layer, x: F.linear(x, layer.weight),
    "keywords": lambda layer, x: F.linear(input=x, weight=layer.weight),
    "matmul": lambda layer, x: x[None] @ layer.weight.T,
    "from the left": lambda layer, x: layer.weight @ x.T,
    "addmm": lambda layer, x: torch.addmm(layer.bias, x, layer.weight.t()),
    "einsum": lambda layer, x: torch.einsum("ti,oi->to", x, layer.weight),
    "vectors": lambda layer, x: [layer.weight @ row for row in x[:30]],
    "halves": lambda layer, x: [F.linear(x, half) for half in layer.weight.chunk(2)],
    "data": lambda layer, x: F.linear(x, layer.weight.data.to(x.dtype)),
    "after a list": lambda layer, x: layer.weight.tolist() and layer(x),
    "a half type": lambda layer, x: layer(x.bfloat16()),
    "and backwards": lambda layer, x: layer(x) @ layer.weight,
    "twice": lambda layer, x: (layer(x * 0.2), layer(x * 1.4)),
}


@pytest.mark.parametrize("use", USES)
def test_inputs_are_seen_where_the_weight_is_used(moments, use):
    int4(Constant(nn.Linear(WIDTH, WIDTH), USES[use]))
    assert_close(moments["layer.weight"], (torch.arange(WIDTH) + 1.0) ** 2)


def test_transposed_weights_and_attention_are_seen(moments):
    expected = (torch.arange(WIDTH) + 1.0) ** 2
    int4(Constant(Conv1D(WIDTH, WIDTH), lambda layer, x: layer(x)))
    assert_close(moments["layer.weight"], expected)
    fused = nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True).eval()
    int4(Constant(fused, lambda layer, x: layer(x[None])))
    assert_close(moments["layer.self_attn.in_proj_weight"], expected)
    assert unknown(moments) == {"embed.weight"}


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.source, self.target = nn.Embedding(90, WIDTH), nn.Embedding(7, WIDTH)
        self.core = nn.Transformer(WIDTH, 4, 1, 1, 64, batch_first=True)

    def forward(self, source, target, padding_mask):
        return self.core(
            self.source(source), self.target(target), src_key_padding_mask=padding_mask
        )


def with_positions():
    return language(
        lambda self, x: x + self.positions(torch.arange(x.size(1))),
        positions=nn.Embedding(11, WIDTH),
    )


OWN_MODELS = {
    "a short table": with_positions,
    "one length": lambda: language(lambda self, x: x + self.at, at=nn.Parameter(torch.ones(77, 1))),
    "a window": lambda: nn.Sequential(nn.Embedding(9, 8), nn.Flatten(), nn.Linear(40, 64)),
    "two vocabularies": Translator,
    "recurrent": lambda: language(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(WIDTH, WIDTH)),
    "in float16": lambda: language(lambda _, x: x * 1e3).half(),
}


@pytest.mark.parametrize("name", OWN_MODELS)
def test_a_users_own_model_is_given_tokens(moments, name):
    model = int4(OWN_MODELS[name]())
    tables = {f"{x}.weight" for x, m in model.named_modules() if isinstance(m, nn.Embedding)}
    assert moments.keys() - tables and unknown(moments) <= tables


@pytest.mark.parametrize("name", ["roberta", "gpt2", "t5", "mamba", "clip", "llava"])
def test_transformers_models_are_given_tokens(moments, name):
    int4(zoo.build(name))
    others = ("embed", "wpe", "bias", "pooler", "vis", "projection", "projector")
    assert moments.keys() - unknown(moments)
    assert [x for x in unknown(moments) if not any(word in x for word in others)] == []


class Features(nn.Sequential):
    """As sentence-transformers' models take theirs."""

    def forward(self, features):
        return self[0](**features)


def test_wrappers_are_seen_through(moments):
    int4(Features(zoo.build("bert")))
    assert moments["0.encoder.layer.0.output.dense.weight"] is not None
    peft = pytest.importorskip("peft")
    for task in (None, "CAUSAL_LM"):
        moments.clear()
        int4(peft.get_peft_model(zoo.build("llama"), peft.LoraConfig(task_type=task)))
        assert unknown(moments) == {"base_model.model.model.embed_tokens.weight"}


UNUSABLE = {
    "no table": lambda: nn.Sequential(nn.Linear(512, 64), nn.Linear(64, 64)),
    "speech": lambda: zoo.build("whisper").requires_grad_(False),
    "raises": lambda: language(lambda *_: 1 / 0),
    "raises late": lambda: nn.Sequential(Language(), nn.Linear(3, 64)),
    "not finite": lambda: language(lambda _, x: x / 0),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_otherwise_a_model_is_fitted_without_moments(moments, name):
    int4(UNUSABLE[name]())
    assert moments and unknown(moments) == moments.keys()


def test_tokens_are_not_taken_for_features(moments):
    model = Constant(nn.Linear(WIDTH, WIDTH), None)
    model.forward = lambda x: model.layer(x.float().view(-1, WIDTH))
    int4(model)
    assert moments["layer.weight"] is None


def test_layers_that_are_barely_reached_get_none(moments):
    def within(self, x):
        self.rare(x[:, 0])
        return x

    int4(language(within, rare=nn.Linear(WIDTH, 64), unused=nn.Linear(WIDTH, 64)))
    assert unknown(moments) == {"rare.weight", "unused.weight"}


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_each_expert_gets_the_moments_of_its_own_tokens(moments, monkeypatch, implementation):
    model, routed = zoo.build("mixtral"), []
    model.set_experts_implementation(implementation)
    mlp = model.model.layers[0].mlp
    route = type(mlp.gate).forward

    def idling_one(self, x):
        logits, shares, chosen = route(self, x)
        chosen = torch.where(torch.arange(len(chosen))[:, None] < 5, 3, chosen % 3)
        if self is mlp.gate:
            routed.append((x, chosen))
        return logits, shares, chosen

    monkeypatch.setattr(type(mlp.gate), "forward", idling_one)
    up = mlp.experts.gate_up_proj.detach().clone()
    int4(model)
    ((x, chosen),) = routed
    ups, downs = (moments[f"model.layers.0.mlp.experts.{x}_proj"] for x in ("gate_up", "down"))
    for expert in range(3):
        own = x[(chosen == expert).nonzero()[:, 0]]
        gate, value = F.linear(own, up[expert]).chunk(2, -1)
        assert_close(ups[expert], mean_square(own))
        assert_close(downs[expert], mean_square(F.silu(gate) * value))
    assert ups[3] is None and downs[3] is None


@pytest.mark.parametrize("is_last", [True, False])
def test_the_logits_of_a_large_vocabulary_are_computed_only_for_a_later_layer(moments, is_last):
    logits = []

    class Large(nn.Sequential):
        def forward(self, ids):
            x = self[1](self[0](ids[:1]))
            logits.append(self[2](x))
            return x if is_last else self[3](x)

    layers = nn.Embedding(1 << 14, 8), nn.Linear(8, 8), nn.Linear(8, 1 << 14), nn.Linear(8, 8)
    int4(Large(*layers[: 4 - is_last]))
    assert unknown(moments) == {"0.weight"} and bool(logits) != is_last


def test_a_half_type_gives_what_float32_does(moments):
    int4(Language().bfloat16().float())
    expected = dict(moments)
    int4(Language().bfloat16())
    assert same(moments, expected)


@pytest.mark.parametrize(
    "place", [{}, {"device": "npu"}, {"max_memory": 9000}, {"device": "npu", "max_memory": 9000}]
)
@pytest.mark.parametrize("weights", [None, "int8"])
def test_it_does_not_matter_where_the_weights_are(moments, place, weights):
    expected = values(int4(rt.restore(rt.accelerate(Language(), weights=weights))))
    model = int4(rt.accelerate(Language(), weights=weights, **place))
    assert moments["up.weight"] is not None
    assert torch.equal(values(model)["up.weight"], expected["up.weight"])


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_an_empty_table_is_no_embedding(moments):
    int4(nn.Sequential(nn.Embedding(5, 0), nn.Linear(40, 50)))
    assert unknown(moments) == {"1.weight"}
