"""Norms over channels, pooling and convolution in training, against torch."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import remotetensor as rt
from remotetensor.dispatch.autograd import channel_norms, pooling
from remotetensor.testing.checks.case import copy_with_layout, remote_with_layout

pytestmark = pytest.mark.filterwarnings("ignore:.* has no parameters or buffers")


@pytest.fixture(autouse=True)
def kernels_at_small_sizes(monkeypatch):
    for module in (channel_norms, pooling):
        monkeypatch.setattr(module, "FEWEST_ELEMENTS", dict.fromkeys(module.FEWEST_ELEMENTS, 1))


def noise(shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gaps(x):
    return torch.stack([x, x], -1)[..., 0]


LAYOUTS = [torch.clone, channels_last, with_gaps]

# name: (the operation, a module, its input's shape)
NORMS = {
    "rows": ("batch_norm", nn.BatchNorm1d(21), (300, 21)),
    "short planes": ("batch_norm", nn.BatchNorm1d(70, momentum=None), (5, 70, 7)),
    "long planes": ("batch_norm", nn.BatchNorm2d(3, momentum=0.3), (3, 3, 47, 49)),
    "volumes": ("batch_norm", nn.BatchNorm3d(18, eps=0.1), (2, 18, 3, 4, 5)),
    "not affine": ("batch_norm", nn.BatchNorm2d(5, affine=False), (4, 5, 6, 6)),
    "untracked": ("batch_norm", nn.BatchNorm2d(5, track_running_stats=False), (4, 5, 1, 1)),
    "frozen statistics": ("batch_norm", nn.BatchNorm2d(19).eval(), (3, 19, 6, 7)),
    "groups": ("group_norm", nn.GroupNorm(3, 21), (2, 21, 9, 11)),
    "groups of short planes": ("group_norm", nn.GroupNorm(20, 100), (3, 100, 2, 3)),
    "one group of rows": ("group_norm", nn.GroupNorm(1, 9), (4, 9)),
    "instances": ("instance_norm", nn.InstanceNorm2d(5, affine=True), (2, 5, 6, 7)),
    "instances of lines": ("instance_norm", nn.InstanceNorm1d(4), (3, 4, 9)),
}
POOLS = {
    "max": ("max_pool2d", nn.MaxPool2d(2), (2, 19, 45, 40)),
    "max, overlapping": ("max_pool2d", nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 3, 8, 11)),
    "max, dilated": ("max_pool2d", nn.MaxPool2d((2, 3), 1, 1, 2), (1, 35, 7, 6)),
    "max of lines": ("max_pool1d", nn.MaxPool1d(3, 2), (2, 17, 12)),
    "max of volumes": ("max_pool3d", nn.MaxPool3d(3, 2, 1), (2, 17, 5, 6, 7)),
    "adaptive max": ("adaptive_max_pool2d", nn.AdaptiveMaxPool2d((3, None)), (2, 17, 7, 5)),
    "adaptive max of lines": ("adaptive_max_pool1d", nn.AdaptiveMaxPool1d(1), (2, 5, 7)),
    "adaptive max of volumes": ("adaptive_max_pool3d", nn.AdaptiveMaxPool3d(2), (2, 3, 3, 4, 5)),
    "average": ("avg_pool2d", nn.AvgPool2d(3, 2, 1, True, False), (2, 19, 8, 21)),
    "average, a divisor": ("avg_pool2d", nn.AvgPool2d(2, divisor_override=3), (2, 3, 5, 7)),
    "average of lines": ("avg_pool1d", nn.AvgPool1d(4, 1, 2), (2, 3, 19)),
    "average of volumes": ("avg_pool3d", nn.AvgPool3d(2, 1, 1), (2, 3, 3, 4, 5)),
    "adaptive average": ("adaptive_avg_pool2d", nn.AdaptiveAvgPool2d((3, 7)), (2, 17, 8, 5)),
}
CONVOLUTIONS = {
    "3x3": ("conv2d", nn.Conv2d(19, 70, 3, padding=1), (3, 19, 9, 7)),
    "wide": ("conv2d", nn.Conv2d(128, 64, 3, padding="same"), (2, 128, 3, 2)),
    "by Winograd": ("conv2d", nn.Conv2d(32, 48, 3, padding=(0, 1)), (2, 32, 23, 22)),
    "strided": ("conv2d", nn.Conv2d(3, 8, 7, 2, 3), (2, 3, 33, 30)),
    "strided and dilated": ("conv2d", nn.Conv2d(5, 6, (3, 2), (2, 3), (0, 4), 2), (2, 5, 10, 9)),
    "1x1": ("conv2d", nn.Conv2d(17, 9, 1, padding="valid"), (2, 17, 12, 11)),
    "1x1, strided": ("conv2d", nn.Conv2d(70, 5, 1, 2), (3, 70, 6, 5)),
    "grouped": ("conv2d", nn.Conv2d(34, 36, 3, 2, 1, groups=2), (2, 34, 7, 8)),
    "depthwise": ("conv2d", nn.Conv2d(19, 19, 3, 1, 1, groups=19), (3, 19, 5, 7)),
    "depthwise, strided": ("conv2d", nn.Conv2d(6, 6, 5, 2, (2, 7), (1, 2), 6), (2, 6, 8, 3)),
    "lines": ("conv1d", nn.Conv1d(4, 5, 10, 5, 2), (2, 4, 703)),
    "depthwise lines": ("conv1d", nn.Conv1d(3, 3, 4, 1, 3, groups=3), (2, 3, 300)),
    "filtered volumes": ("conv3d", nn.Conv3d(3, 5, 3, (1, 2, 2), 1), (2, 3, 4, 7, 6)),
    "depthwise volumes": ("conv3d", nn.Conv3d(4, 4, 3, 2, 1, groups=4), (2, 4, 4, 5, 6)),
}
LAYERS = NORMS | POOLS | CONVOLUTIONS
ONE_OF_EACH = ["volumes", "frozen statistics", "groups of short planes", "instances"]
ONE_OF_EACH += ["short planes", "max, overlapping", "average", "grouped", "depthwise"]


def both(name, layout=torch.clone, dtype=torch.float32, device=None):
    """A layer and its input, in torch and then ours."""
    _, layer, shape = LAYERS[name]
    layer, x = copy.deepcopy(layer).to(dtype), layout(noise(shape).to(dtype) + 0.5)
    for seed, tensor in enumerate(layer.state_dict().values(), 1):
        if tensor.is_floating_point():
            tensor.copy_(
                noise(tensor.shape, seed).abs() if tensor.dim() == 1 else noise(tensor.shape, seed)
            )
    ours = rt.accelerate(copy.deepcopy(layer), device)
    inputs = copy_with_layout(x), remote_with_layout(x, device)
    return list(zip((layer, ours), (x.requires_grad_() for x in inputs), strict=True))


def trained(layer, x, layout=torch.clone, call=lambda layer, x: layer(x)):
    out = call(layer, x)
    wanted = [x for x in (x, *layer.parameters()) if x.requires_grad]
    gradients = torch.autograd.grad(out, wanted, layout(noise(out.shape, 9).to(out.dtype)))
    return [out, *gradients, *layer.buffers()]


def assert_agree(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        largest = float(theirs.detach().nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(
            ours.as_subclass(torch.Tensor), theirs, rtol=0, atol=tolerance * largest, equal_nan=True
        )


def backward_of(name):
    return "convolution_backward" if name in CONVOLUTIONS else f"{LAYERS[name][0]}_backward"


def check(name, plain, ours, layout=torch.clone):
    expected = trained(*plain, layout)
    with rt.profile() as profile:
        actual = trained(*ours, layout)
    assert not profile.fallback, name
    assert profile.native[LAYERS[name][0]] == profile.native[backward_of(name)] == 1, name
    assert actual[0].stride() == expected[0].stride(), name
    assert_agree(actual, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_passes_are_torchs(on_each_instruction_set, layout):
    for name in LAYERS:
        check(name, *both(name, layout), layout)


@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_may_lie_otherwise_than_the_input(name):
    check(name, *both(name), channels_last)
    check(name, *both(name, channels_last), lambda x: x[:, :1].expand(x.shape))


@pytest.mark.parametrize("name", [x for x in CONVOLUTIONS if LAYERS[x][0] != "conv1d"])
def test_filters_may_be_channels_last(name):
    pairs = both(name)
    for layer, _ in pairs:
        layer.weight.data = channels_last(layer.weight.data)
    check(name, *pairs)


@pytest.mark.parametrize("name", NORMS)
def test_norms_keep_float64s_accuracy(name):
    plain, ours = both(name, dtype=torch.float64)
    with rt.strict():
        actual = trained(*ours)
    assert_agree(actual, trained(*plain), 1e-12)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("threads", [1, 5])
def test_threads_share_large_layers(keeps_thread_count, threads, layout):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    layers = (
        *(nn.Conv2d(32, 33, 3, 1, 1), nn.Conv2d(32, 32, 3, 2, groups=32), nn.BatchNorm2d(32)),
        *(nn.GroupNorm(2, 32), nn.MaxPool2d(3, 2), nn.AvgPool2d(3, 2)),
    )
    for layer in layers:
        x = layout(noise((3, 32, 30, 27))).requires_grad_()
        ours = rt.accelerate(copy.deepcopy(layer)), rt.RemoteTensor.from_torch(x)
        with rt.strict():
            actual = trained(*ours)
        assert_agree(actual, trained(layer, x))
        assert torch.equal(trained(*ours)[1], actual[1])


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_a_large_mean_does_not_spoil_the_variance(layout):
    x = layout(noise((4, 3, 50, 50)) + 3000)
    actual = trained(rt.accelerate(nn.BatchNorm2d(3)), x.clone().requires_grad_())
    expected = trained(nn.BatchNorm2d(3).double(), x.double().requires_grad_())
    assert_agree([x.double() for x in actual], [x.double() for x in expected], 2e-4)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize(
    "name", ["max, overlapping", "max, dilated", "adaptive max", "short planes"]
)
def test_ties_and_special_values_go_where_torchs_do(name, layout):
    def spoiled(x):
        x = x.round()
        x[0, 0], x[0, 1, ..., 2:4], x[-1, 2, ..., 1] = -math.inf, math.nan, math.inf
        return layout(x)

    check(name, *both(name, spoiled))


@pytest.mark.parametrize("name", ["volumes", "groups", "depthwise", "3x3", "instances"])
@pytest.mark.parametrize("frozen", ["input", "weight"])
def test_a_frozen_operand_gets_no_gradient(name, frozen):
    pairs = both(name)
    for layer, x in pairs:
        (x if frozen == "input" else layer.weight).requires_grad_(False)
    check(name, *pairs)


def penalized(layer, x):
    out = layer(x)
    (gradient,) = torch.autograd.grad((out * noise(out.shape)).sin().sum(), x, create_graph=True)
    return gradient


def twice_checkpointed(layer, x):
    once = checkpoint(layer, x, use_reentrant=False)
    return once + checkpoint(layer, x * 2, use_reentrant=False)


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        return layer(x).float()


@pytest.mark.parametrize("call", [penalized, twice_checkpointed, under_autocast])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_autograds_other_uses_agree(name, call):
    plain, ours = both(name)
    assert_agree(trained(*ours, call=call), trained(*plain, call=call), 2e-4)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_graph_can_be_used_again_with_batched_gradients(name):
    results = []
    for layer, x in both(name):
        out, wanted = layer(x), [x, *layer.parameters()]
        first = torch.autograd.grad(out, wanted, noise(out.shape, 1), retain_graph=True)
        batch = noise((2, *out.shape), 2)
        results.append(first + torch.autograd.grad(out, wanted, batch, is_grads_batched=True))
    assert_agree(results[1], results[0])


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_output_can_be_written_and_the_input_cannot(name):
    plain, ours = both(name)
    call = partial(trained, call=lambda layer, x: layer(x).mul_(3))
    assert_agree(call(*ours), call(*plain))
    for layer, x in (plain, ours):
        out = layer(hidden := x * 1)
        hidden.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


@pytest.mark.parametrize(
    ("norm", "written"),
    [
        (lambda x, w: F.instance_norm(x, weight=w), 1),
        (lambda x, w: F.instance_norm(x.mT, weight=w), 0),
        (lambda x, w: F.group_norm(x.flatten(2).mT, 2, w), 0),
        (lambda x, w: F.group_norm(x.mT, 2, w), 0),
        (lambda x, w: F.group_norm(x[:, ::2].movedim(-1, 1), 1, w[:2]), 0),
        (lambda x, w: F.group_norm(x[:, :2], 2, w[::2]), 1),
    ],
)
def test_what_torchs_norms_copy_stays_writable(norm, written):
    def run(x, weight):
        out = norm(*(hidden := [x * 1, weight * 1]))
        hidden[written].detach().add_(1)
        return [out, *torch.autograd.grad(out, (x, weight), noise(out.shape, 2))]

    plain = [noise((3, 4, 2, 2)).requires_grad_(), noise(4, 1).requires_grad_()]
    try:
        expected = run(*plain)
    except RuntimeError:
        assert torch.__version__ >= "2.14"
        pytest.skip("this torch's group norm keeps the original")
    assert_agree(run(*map(rt.RemoteTensor.from_torch, plain)), expected)


@pytest.mark.parametrize("pool", [F.avg_pool2d, F.adaptive_avg_pool2d, F.max_pool2d])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_list_of_sizes_may_change_between_the_passes(pool, create_graph):
    def run(x):
        out = pool(x, sizes := [4, 4])
        sizes[0] = 5
        return torch.autograd.grad(out, x, noise(out.shape, 1), create_graph=create_graph)

    x = noise((2, 3, 11, 9)).requires_grad_()
    assert_agree(run(rt.RemoteTensor.from_torch(x)), run(x))


def test_a_global_average_does_not_keep_its_input():
    def gated(pool, x):
        mean = pool(hidden := x * 1)
        return hidden.add_(1) * mean

    x, pool = noise((2, 3, 4, 5)).requires_grad_(), nn.AdaptiveAvgPool2d(1)
    with rt.profile() as profile:
        actual = trained(pool, rt.RemoteTensor.from_torch(x), call=gated)
    assert profile.native["adaptive_avg_pool2d"] == 1
    assert_agree(actual, trained(pool, x, call=gated))


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("other", [{"dtype": torch.bfloat16}, {"device": "npu"}], ids=str)
def test_half_types_and_other_devices_have_torchs_gradients(name, other):
    plain, ours = both(name, **other)
    with rt.profile() as profile:
        actual = trained(*ours)
    assert backward_of(name) not in profile.native
    assert_agree(actual, trained(*plain), 2e-2)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.batch_norm(x[:1, :, :1, :1], None, None, training=True),
        lambda x: F.batch_norm(x, torch.zeros(2), torch.ones(2), training=True),
        lambda x: F.batch_norm(x, torch.zeros(3), None, training=True),
        lambda x: F.batch_norm(x, None, None),
        lambda x: F.batch_norm(x, None, None, torch.ones(3).double(), training=True),
        lambda x: F.batch_norm(x, torch.zeros(3, requires_grad=True), torch.ones(3), training=True),
        lambda x: F.group_norm(x, 2),
        lambda x: F.instance_norm(x[..., :1, :1]),
        lambda x: F.max_pool2d(x, 7),
        lambda x: F.max_pool2d(x, 2, padding=2),
        lambda x: F.avg_pool2d(x, 2, divisor_override=0),
        lambda x: F.conv2d(x, torch.ones(4, 1, 3, 3), groups=3),
        lambda x: F.conv2d(x, torch.ones(4, 3, 3, 3), stride=2, padding="same"),
    ],
)
def test_invalid_calls_raise_torchs_errors(call):
    x = noise((2, 3, 4, 4)).requires_grad_()
    with pytest.raises((RuntimeError, ValueError)) as expected:
        call(x)
    with pytest.raises(expected.type) as actual:
        call(rt.RemoteTensor.from_torch(x))
    assert str(actual.value) == str(expected.value)


def test_statistics_are_gathered_without_gradients_too():
    (plain, x), (ours, remote) = both("long planes")
    with torch.no_grad(), rt.strict():
        assert_agree([ours(remote), *ours.buffers()], [plain(x), *plain.buffers()])


def test_a_network_of_usual_size_trains_on_the_kernels(monkeypatch):
    monkeypatch.undo()
    torch.manual_seed(0)
    plain = nn.Sequential(
        nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.MaxPool2d(2)
    )
    ours, x = rt.accelerate(copy.deepcopy(plain)), noise((4, 3, 32, 32))
    with rt.strict():
        actual = trained(ours, x)
    assert_agree(actual, trained(plain, x))
