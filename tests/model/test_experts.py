"""Which parameters are stacks of experts, and transformers' mixtures once those are quantized."""

import functools

import pytest
import torch
import torch.nn.functional as F
from common import assert_equal, relative_error
from torch import nn
from weights.quantized.support import assert_near, dequantized, formats
from weights.quantized.test_experts import assert_near_on, on_packed_bytes

import remotetensor as rt
from model import generators, zoo
from remotetensor.model.experts import find_experts

COUNT, WIDTH, HIDDEN = 4, 32, 48
UP, DOWN, SQUARE = (COUNT, HIDDEN, WIDTH), (COUNT, WIDTH, HIDDEN), (COUNT, WIDTH, WIDTH)


def by_linear(self, x):
    return F.linear(x, self.w[0])


def by_matmul(self, x):
    return x @ self.w[0]


def by_adding(self, x):
    return x + self.w[0]


def by_convolution(self, x):
    return F.conv1d(x, self.w), x @ x


def module(forward=None, router=True, attributes=None, **shapes):
    made = type("Block", (nn.Module,), {"forward": forward} if forward else {})()
    vars(made).update(attributes or {})
    for name, shape in shapes.items():
        setattr(made, name, nn.Parameter(torch.randn(shape)))
    if router:
        made.scores = nn.Linear(WIDTH, COUNT)
    return made


def layouts(model):
    found = find_experts(model).transposed
    return {name: found[id(p)] for name, p in model.named_parameters() if id(p) in found}


COUNTED = {"router": False, "attributes": {"n_experts": COUNT}}


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (module(a=UP, b=DOWN), {"a": False, "b": False}),
        (module(a=DOWN, b=UP, c=DOWN), {"a": True, "b": True, "c": True}),
        (module(**COUNTED, a=(COUNT, WIDTH, 2 * HIDDEN), b=UP), {"a": True, "b": True}),
        (module(**COUNTED, b=DOWN, a=(COUNT, 2 * HIDDEN, WIDTH)), {"a": False, "b": False}),
        (module(by_linear, a=SQUARE, b=SQUARE), {"a": False, "b": False}),
        (module(by_matmul, a=SQUARE, b=SQUARE), {"a": True, "b": True}),
        (module(by_matmul, w1=UP, w2=UP), {"w1": False, "w2": True}),
        (module(by_matmul, w=DOWN), {"w": True}),
        (module(by_linear, w=DOWN), {"w": False}),
        (
            module(a=UP, b=DOWN, bias=(COUNT, 1, WIDTH), table=(COUNT, 9, WIDTH)),
            {"a": False, "b": False},
        ),
        (
            module(lambda self, x, expert: x @ self.a[expert], False, a=DOWN, b=UP),
            {"a": True, "b": True},
        ),
        (module(by_matmul, router=False, a=UP, b=DOWN), {}),
        (module(by_matmul, router=False, w=UP), {}),
        (module(by_matmul, w=(COUNT + 1, HIDDEN, WIDTH)), {}),
        (module(by_adding, w=UP), {}),
        (module(by_convolution, w=UP), {}),
        (
            nn.ModuleDict(
                {"experts": nn.Conv1d(WIDTH, COUNT, 16), "gate": nn.Linear(WIDTH, COUNT)}
            ),
            {},
        ),
    ],
)
def test_the_signs_of_experts(made, expected):
    assert layouts(made) == expected


@pytest.mark.parametrize("name", ["classifier", "aggregate"])
def test_a_layer_with_as_many_outputs_is_no_router(name):
    model = module(lambda self, x: (x + self.positions) @ x.mT, False, positions=UP)
    setattr(model, name, nn.Linear(WIDTH, COUNT))
    assert not layouts(nn.ModuleDict({"vision_expert": model}))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_code_that_cannot_be_read_is_passed_over():
    model = module(by_matmul, w=DOWN)
    type(model).product = functools.wraps(torch.matmul)(lambda *_: None)
    assert layouts(model) == {"w": True}
    model = module(lambda self, x: self.scores(x @ self.w[0].T @ self.w[1]), w=UP)
    assert not layouts(torch.jit.trace(model, torch.ones(WIDTH)))


def test_a_router_stays_fine_however_many_experts_it_has():
    model = module(router=False, a=(64, HIDDEN, WIDTH), b=(64, WIDTH, HIDDEN))
    model.gate, model.other = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, 65)
    found = formats(rt.accelerate(model, weights="int4"))
    assert found == {"a": "int4", "b": "int4", "gate.weight": "int8", "other.weight": "int4"}


_LOCAL = zoo.EXPERTS | {"num_local_experts": COUNT}
MIXTURES = {
    "mixtral": None,
    "gpt_oss": None,
    "llama4_text": _LOCAL | {"intermediate_size_mlp": 48},
    "deepseek_v3": None,
    "qwen2_moe": None,
    "jamba": None,
    "olmoe": zoo.EXPERTS | {"num_experts": COUNT},
    "granitemoe": _LOCAL,
    "phimoe": _LOCAL,
    "jetmoe": {"num_local_experts": COUNT, "num_key_value_heads": 2, "kv_channels": 12},
}
EACH_WAY = ("eager", "grouped_mm", "batched_mm")


def build(name, way=None):
    settings = MIXTURES[name]
    model = generators.build(name) if settings is None else zoo.build(name, zoo.decoder(**settings))
    if way:
        model.set_experts_implementation(way)
    return model


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((name, way) for name in ("mixtral", "gpt_oss") for way in EACH_WAY),
        ("llama4_text", None),
        *(pytest.param(name, None, marks=pytest.mark.slow) for name in list(MIXTURES)[3:]),
    ],
)
def test_a_mixture_runs_on_its_packed_experts(name, way):
    model, inputs = (
        rt.accelerate(build(name, way), weights="int4"),
        generators.prompt(name, batch=2),
    )
    plain, found = dequantized(model), formats(model)
    stacks = [key for key, p in model.named_parameters() if p.dim() == 3 and "conv" not in key]
    assert {found.get(key) for key in stacks} == {"int4"}
    assert "int4" not in {found[key] for key in found if "router" in key or ".gate." in key}
    with torch.no_grad(), on_packed_bytes() as profile:
        assert_near(model(**inputs).logits, plain(**inputs).logits)
        tokens = model.generate(**inputs, max_new_tokens=3)
    assert "dequantize" not in profile.native
    assert_equal(tokens, plain.generate(**inputs, max_new_tokens=3))
    grads = []
    for each in (model, plain):
        x = plain.get_input_embeddings()(inputs["input_ids"]).detach().requires_grad_()
        with on_packed_bytes():
            grads += torch.autograd.grad(each(inputs_embeds=x).logits.square().sum(), x)
    assert relative_error(*grads) < 2e-3


@pytest.mark.parametrize(
    "options", [{"device": "npu"}, {"max_memory": 12_000}], ids=["npu", "streamed"]
)
@pytest.mark.parametrize("way", EACH_WAY)
def test_a_mixture_on_the_npu_and_streamed(way, options):
    model, inputs = (
        rt.accelerate(build("mixtral", way), weights="int4", **options),
        generators.prompt("mixtral"),
    )
    stack = model.model.layers[0].mlp.experts.gate_up_proj
    assert isinstance(stack, rt.QuantizedWeight) == ("device" in options)
    with torch.no_grad(), on_packed_bytes() as profile:
        actual = model(**inputs).logits
    assert "dequantize" not in profile.native
    assert_near_on(options.get("device"), actual, dequantized(model)(**inputs).logits)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "way"), [("gpt_oss", "grouped_mm"), ("mixtral", "batched_mm")])
def test_a_mixture_generates_in_graphs(name, way):
    pair = generators.ModelPair(
        name, "int4", lambda model: model.set_experts_implementation(way) or model
    )
    pair.settle()
    assert (
        str(pair.steps[-1]).count("quantized_experts(") == 2 * pair.model.config.num_hidden_layers
    )


@pytest.mark.slow
def test_a_mixture_under_torch_compile():
    model, x = (
        rt.accelerate(build("mixtral", "grouped_mm"), weights="int8"),
        torch.randn(1, 5, WIDTH),
    )
    block = model.model.layers[0].mlp
    torch.compiler.reset()
    with torch.no_grad():
        run = torch.compile(block, backend=rt.graph.compile_graph, fullgraph=True)
        run(x)
        with on_packed_bytes() as profile:
            assert_near(run(x), dequantized(block)(x))
    assert profile.native["grouped_mm"] == 2


def test_a_saved_mixture_loads_and_transformers_refuses_its_file(tmp_path):
    saved, inputs = rt.accelerate(build("gpt_oss"), weights="int4"), generators.prompt("gpt_oss")
    rt.save(saved, tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = type(saved)(saved.config).eval()
    rt.load(model, tmp_path / "model.safetensors")
    assert_equal(model(**inputs).logits, saved(**inputs).logits)
    saved.config.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(saved).from_pretrained(tmp_path)
