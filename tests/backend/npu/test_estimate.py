"""`rt.npu.estimate`: the time of a model as a compiled graph."""

import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remotetensor as rt

from .support import small_network

CHIP = rt.npu.PRESETS["meteor-lake"]


class Calls(nn.Module):
    """A function of the module and its inputs, with layers to call."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def of_function(function, *shapes):
    return rt.npu.estimate(Calls(lambda _, *xs: function(*xs)), *map(torch.ones, shapes))


def linears(count, width, device=None):
    return nn.Sequential(*(nn.Linear(width, width, False, device) for _ in range(count)))


def dma(size):
    return math.ceil(2 * size / CHIP.on_chip_bytes) * 956e-9 + size / 27e9


def test_one_layer_by_the_documented_formulas():
    model = nn.Sequential(nn.Linear(512, 256, bias=False), nn.GELU())
    estimate = rt.npu.estimate(model, torch.ones(8, 512))
    array = (2 * 16 / 2) * (512 / 16) / 0.75 / 1.3e9
    vector = 8 * 256 * 13 / (2 * 16) / 1.3e9
    weights, activations = 2 * 512 * 256, 2 * 8 * (512 + 256)
    expected = 10e-6 + 2 * 2e-6 + max(array, dma(weights)) + vector + dma(activations)
    assert estimate.simulated_seconds == pytest.approx(expected)
    assert estimate.parts["matrix units"] == pytest.approx(array)
    assert (estimate.layers, estimate.multiply_adds) == (1, 8 * 512 * 256)
    assert (estimate.weight_bytes, estimate.dma_bytes) == (weights, weights + activations)
    assert estimate.caveats() == []


@pytest.mark.parametrize(
    ("layer", "shape", "multiply_adds"),
    [
        (nn.Conv1d(4, 6, 3), (2, 4, 10), 2 * 8 * 6 * 12),
        (nn.Conv2d(8, 8, 3, groups=8), (1, 8, 6, 6), 16 * 8 * 9),
        (nn.Conv3d(2, 4, 2), (1, 2, 3, 3, 3), 8 * 4 * 16),
        (nn.ConvTranspose2d(4, 6, 2, 2, groups=2), (1, 4, 5, 5), 25 * 4 * 3 * 4),
        (nn.LSTM(8, 16, batch_first=True), (2, 5, 8), 64 * (10 * 8 + 8 * 16)),
        (nn.GRU(8, 16), (5, 2, 8), 48 * (10 * 8 + 8 * 16)),  # Its first state is a constant.
        (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (1, 6, 16), 96 * (128 + 12)),
        (Calls(lambda _, x: torch.einsum("bij,bkj->bik", x, x)), (3, 4, 5), 3 * 4 * 4 * 5),
        (Calls(lambda _, x: x @ x[0]), (4, 5), 20),
        (nn.Linear(4, 4), (0, 4), 0),
    ],
)
def test_every_kind_of_product_is_counted(layer, shape, multiply_adds):
    estimate = rt.npu.estimate(layer, torch.ones(shape))
    assert (estimate.multiply_adds, estimate.breaks) == (multiply_adds, {})


def test_batch_norm_and_relu_fold_into_a_convolution():
    conv, x = nn.Conv2d(16, 16, 3), torch.ones(1, 16, 32, 32)
    alone = rt.npu.estimate(conv, x)
    fused = rt.npu.estimate(nn.Sequential(conv, nn.BatchNorm2d(16), nn.ReLU(inplace=True)), x)
    assert (fused.layers, fused.parts["vector units"]) == (1, 0)
    assert fused.simulated_seconds == pytest.approx(alone.simulated_seconds, rel=0.01)


def test_results_stay_on_chip_until_they_outgrow_it():
    def spilled(rows):
        estimate = rt.npu.estimate(linears(3, 64, "meta"), torch.empty(rows, 64, device="meta"))
        return estimate.dma_bytes - estimate.weight_bytes - 2 * (2 * rows * 64)

    assert spilled(1024) == 0
    # Each of the two results in between is written and read, but for what fits.
    assert spilled(32768) == pytest.approx(2 * 2 * (2 * 32768 * 64 - CHIP.on_chip_bytes), rel=0.02)


def test_later_weights_arrive_while_the_array_works():
    x = torch.ones(256, 256)
    one, many = (rt.npu.estimate(linears(count, 256), x) for count in (1, 8))
    assert many.parts["waiting for memory"] == pytest.approx(
        one.parts["waiting for memory"], rel=0.15
    )


def test_depthwise_convolution_leaves_most_of_the_array_idle():
    def rate(groups):
        estimate = rt.npu.estimate(nn.Conv2d(64, 64, 3, groups=groups), torch.ones(1, 64, 18, 18))
        return estimate.multiply_adds / estimate.parts["matrix units"]

    assert rate(1) > 25 * rate(64)


def test_a_pooling_window_is_no_larger_than_its_image():
    huge, exact = (
        rt.npu.estimate(nn.AvgPool2d(size, ceil_mode=True), torch.ones(1, 8, 7, 7))
        for size in (1000, 7)
    )
    assert huge.simulated_seconds == exact.simulated_seconds


def test_constants_are_folded_and_unused_results_dropped():
    def forward(self, x):
        self.unused(x)
        return x @ (self.used.weight @ self.used.weight).softmax(0)

    model = Calls(forward, used=nn.Linear(8, 8), unused=nn.Linear(8, 64))
    estimate = rt.npu.estimate(model, torch.ones(2, 8))
    assert (estimate.layers, estimate.multiply_adds, estimate.weight_bytes) == (1, 128, 128)


def through_a_buffer(x):
    buffer = torch.zeros(4, 8)
    buffer[:2] = x[:2]
    buffer[2:].add_(x[2:])
    return buffer


@pytest.mark.parametrize(
    "road", [through_a_buffer, lambda x: torch.tensor(x.tolist()), lambda x: torch.cat(x.split(2))]
)
def test_an_input_is_followed_by_any_road(road):
    model = Calls(lambda self, x: self.layer(road(x)), layer=nn.Linear(8, 8))
    estimate = rt.npu.estimate(model, torch.ones(4, 8))
    assert (estimate.multiply_adds, estimate.breaks) == (256, {})


def test_a_look_up_fetches_only_its_rows():
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Tanh())
    estimate = rt.npu.estimate(model, torch.tensor([1, 2]))
    assert estimate.weight_bytes == 2 * 1000 * 64
    assert estimate.dma_bytes == 2 * (2 + 128 + 128)


def test_so_does_a_bag():
    estimate = rt.npu.estimate(nn.EmbeddingBag(1000, 64), torch.tensor([[1, 2]]))
    assert estimate.dma_bytes == pytest.approx(2 * (2 + 128 + 64), abs=4)
    assert estimate.breaks == {}


@pytest.mark.parametrize(("weights", "width", "rate"), [("int8", 1, 2), ("int4", 0.515625, 1)])
def test_quantized_weights_are_smaller_and_only_int8_multiplies_faster(weights, width, rate):
    model, x = linears(2, 256), torch.ones(16, 256)
    half, asked = (rt.npu.estimate(model, x, weights=format) for format in (None, weights))
    assert asked.weight_bytes == 2 * 256 * 256 * width
    assert half.parts["matrix units"] == pytest.approx(rate * asked.parts["matrix units"])
    rt.accelerate(model, weights=weights)
    assert rt.npu.estimate(model, x).simulated_seconds == asked.simulated_seconds


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.to("meta"),
        lambda model: rt.accelerate(model, "npu"),
        lambda model: rt.accelerate(model, compile=True),
        lambda model: rt.accelerate(model, max_memory="1MiB"),
    ],
)
def test_the_estimate_is_the_same_wherever_the_model_is(change):
    model, x = small_network(), torch.randn(3, 8)
    expected = rt.npu.estimate(model, x).simulated_seconds
    with torch.inference_mode():
        assert rt.npu.estimate(change(model), x).simulated_seconds == expected


def test_nothing_of_the_callers_changes():
    def forward(self, x, seen):
        seen.append(1)
        self.norm.num_batches_tracked += 1
        return self.norm(x.add_(torch.rand(1)))

    model, x, seen = Calls(forward, norm=nn.BatchNorm1d(4)), torch.ones(2, 4), []
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    rt.npu.estimate(model, x, seen=seen)
    assert (model.training, seen, x.unique().tolist()) == (True, [], [1])
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@torch.library.custom_op("estimate_tests::fill", mutates_args=["out"])
def custom_fill(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x)


def through_a_custom_operator(x):
    custom_fill(x, out := torch.empty(4, 4))
    return out


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "item: Python reads a result at "),
        (lambda x: x * len(x.tolist()), "tolist: Python reads a result at "),
        (lambda x: x[x[:, 0] > 0], "index: its shape depends on values, at "),
        (lambda x: torch.fft.rfft(x).abs(), "fft_r2c: the simulator has no kernel for it, at "),
        (
            lambda x: torch.eye(4).to_sparse() @ x,
            "sparse mm: the simulator has no kernel for it, at ",
        ),
        (
            through_a_custom_operator,
            "estimate_tests::fill: the simulator has no kernel for it, at ",
        ),
    ],
)
def test_a_graph_that_breaks_says_where_and_why(function, reason):
    estimate = of_function(lambda x: function(x.exp()).sin(), (4, 4))
    [found] = estimate.breaks
    assert found.startswith(reason + __file__)
    assert estimate.parts["host"] > 0
    assert "sin" in estimate.operations
    assert "does not compile to one graph" in str(estimate)


def test_reading_an_integer_input_breaks_nothing():
    model = Calls(lambda _, x, mask: x.exp() if mask.all() else x)
    assert rt.npu.estimate(model, torch.ones(4), torch.ones(4, dtype=torch.long)).breaks == {}


def test_a_model_without_weights_cannot_branch_on_its_results():
    model = Calls(lambda self, x: self.layer(x).sum().item(), layer=nn.Linear(2, 2, device="meta"))
    with pytest.raises(ValueError, match=r"Calls reads the values that it computes.*load its"):
        rt.npu.estimate(model, torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_overflow_is_reported_where_it_starts(dtype):
    model = linears(3, 4).to(dtype)
    for layer in model:
        nn.init.constant_(layer.weight, 100)
    estimate = rt.npu.estimate(model, torch.ones(4, dtype=dtype))
    assert estimate.overflow == "matmul in 1"
    assert "It overflows float16, first at matmul in 1" in str(estimate)


@pytest.mark.parametrize("fill", [-math.inf, -1e9, torch.finfo(torch.float32).min])
def test_neither_a_mask_nor_a_norms_squares_overflow(fill):
    def function(x):
        x = x * 1000
        x = x * x.pow(2).mean(-1, keepdim=True).rsqrt()
        mask = torch.zeros(4, 4).masked_fill(x.tril() == 0, fill)
        return (x @ x + mask).softmax(-1) @ x

    assert of_function(function, (4, 4)).overflow is None


def test_the_time_adds_up_and_fills_the_trace(tmp_path):
    estimate = rt.npu.estimate(small_network(), torch.ones(64, 8))
    total = pytest.approx(estimate.simulated_seconds)
    assert sum(estimate.parts.values()) == total
    assert sum(estimate.operations.values()) == total
    assert estimate.modules["Sequential"] + estimate.operations["launch"] == total
    assert set(estimate.operations) == {"launch", "matmul", "gelu", "layer_norm"}
    estimate.export_chrome_trace(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [record for record in records if record["ph"] == "X"]
    assert {span["cat"] for span in spans} == {"compute", "DMA", "host", "modules"}
    end = max(span["ts"] + span["dur"] for span in spans)
    assert end == pytest.approx(estimate.simulated_seconds * 1e6, abs=0.01)


def decoder(kind, **config):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **config)
    return transformers.AutoModelForCausalLM.from_config(config)


def test_a_token_reads_its_cache_once():
    model = decoder("llama")
    short, long = (rt.npu.estimate_token(model, context) for context in (8, 40))
    assert long.dma_bytes - short.dma_bytes == 32 * 2 * (2 * 16) * 2
    assert long.breaks == {}
    assert rt.npu.estimate_token(model.to("meta"), 40).dma_bytes == long.dma_bytes


def test_a_token_reads_only_the_experts_that_it_chooses():
    with torch.device("meta"):
        model = decoder("mixtral", num_local_experts=16, num_experts_per_tok=1)
    estimate = rt.npu.estimate_token(model, 4)
    assert 2 * 3 * 64 * 128 < estimate.dma_bytes < estimate.weight_bytes / 8
    assert estimate.breaks == {}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rt.npu.estimate(F.relu, torch.ones(1)), "expected a torch.nn.Module"),
        (lambda: rt.npu.estimate(nn.ReLU(), torch.ones(1), weights="int3"), "not 'int3'"),
        (lambda: rt.npu.estimate_token(nn.ReLU()), "ReLU is not a decoder"),
        (lambda: rt.npu.estimate_token(nn.ReLU(), 0), "context must be a whole number above 0"),
        (lambda: rt.npu.configure({"array_efficiency": 2}), "must be from 0.001 to 1"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_neither_inference_mode_nor_the_dtype_changes_a_time():
    layers = {"recurrent": nn.LSTM(8, 8), "linear": nn.Linear(8, 8)}
    model, x = Calls(lambda m, x: m.linear(m.recurrent(x)[0]), **layers), torch.ones(5, 1, 8)
    expected = rt.npu.estimate(model, x).simulated_seconds
    assert torch.backends.mkldnn.enabled
    model.function = torch.inference_mode()(model.function)
    for dtype in (torch.float32, torch.float16):
        estimate = rt.npu.estimate(model.to(dtype), x.to(dtype))
        assert estimate.simulated_seconds == expected and not estimate.breaks


def test_work_that_is_left_out_is_named():
    assert "fft_r2c" in str(of_function(lambda x: torch.fft.rfft(x).abs(), (4, 8)))
    from_a_number = Calls(lambda m, t: m.linear(torch.full((8,), t)), linear=nn.Linear(8, 8))
    assert "Nothing was timed" in str(rt.npu.estimate(from_a_number, 3.0))


def test_lazy_modules_are_estimated_as_they_will_be_and_stay_lazy():
    lazy = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    model = Calls(lambda self, x: self.used(x), used=lazy, unused=nn.LazyLinear(2))
    made = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    ours, expected = (rt.npu.estimate(x, torch.ones(3, 4)) for x in (model, made))
    assert ours.simulated_seconds == expected.simulated_seconds
    assert all(layer.has_uninitialized_params() for layer in lazy)


def test_control_flow_is_estimated_as_pythons_is():
    def branches(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.layer(x), torch.sin, (x,))

    def loops(self, x):
        def step(count, x):
            return count + 1, self.layer(x)

        return torch.while_loop(lambda count, _: count < 3, step, (torch.tensor(0), x))

    x, layer = torch.ones(2, 4), nn.Linear(4, 4)
    taken, other = (rt.npu.estimate(Calls(branches, layer=layer), y) for y in (x, -x))
    assert (taken.multiply_adds, other.multiply_adds) == (32, 0)
    assert "Python reads a result" in str(taken.caveats())
    assert rt.npu.estimate(Calls(loops, layer=layer), x).multiply_adds == 3 * 32
