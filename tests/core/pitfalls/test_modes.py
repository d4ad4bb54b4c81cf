"""torch's modes, transforms and tracers. torch.compile has its own file."""

import pytest
import torch
from common import assert_close, convnet, gradients, mlp, randn, remote, with_reference
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import remotetensor as rt


def test_inference_mode_runs_natively():
    model, reference = with_reference(convnet().eval())
    with torch.inference_mode(), rt.strict():
        result = model(randn(2, 3, 8, 8)).add_(1)
    assert result.is_inference()
    assert_close(result, reference(randn(2, 3, 8, 8)) + 1)
    assert_close(result.to_torch() * 2, result * 2)
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        result.add_(1)


@pytest.mark.parametrize("grad", [False, True])
def test_autocast(grad):
    models = with_reference(mlp())
    with torch.autocast("cpu"), torch.set_grad_enabled(grad):
        results = [model(randn(3, 8)) for model in models]
    assert results[0].dtype == torch.bfloat16
    assert_close(*results)
    if grad:
        for result in results:
            result.sum().backward()
        assert_close(*map(gradients, models))


def per_sample_gradients(model, x):
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    grad = torch.func.grad(lambda w, row: torch.func.functional_call(model, w, row).sum())
    return torch.func.vmap(grad, (None, 0))(weights, x)


def forward_mode(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x + 1))))


TRANSFORMS = {
    "vmap": lambda model, x: torch.func.vmap(model)(x),
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
    "vjp": lambda model, x: torch.func.vjp(model, x)[1](x[:, :4]),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x + 1,)),
    "jacrev": lambda model, x: torch.func.jacrev(model)(x),
    "jacfwd": lambda model, x: torch.func.jacfwd(model)(x),
    "functionalize": lambda model, x: torch.func.functionalize(lambda x: model(x).add_(1))(x),
    "per_sample_gradients": per_sample_gradients,
    "forward_mode": forward_mode,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("place", [torch.clone, remote])
def test_transforms(name, place):
    model, reference = with_reference(mlp())
    x = randn(3, 8)
    assert_close(TRANSFORMS[name](model, place(x)), TRANSFORMS[name](reference, x))


TRACERS = {
    "jit": torch.jit.trace,
    "script": lambda model, x: torch.jit.script(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict_export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "decomposed": lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
    "symbolic": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", TRACERS)
@pytest.mark.parametrize("place", [torch.clone, remote])
@torch.no_grad()
def test_a_tracer_records_no_native_result_as_a_constant(name, place):
    model, reference = with_reference(convnet().eval())
    traced = TRACERS[name](model, place(randn(2, 3, 8, 8)))
    other = randn(2, 3, 8, 8, seed=1)
    assert_close(traced(place(other)), reference(other))


@torch.no_grad()
def test_a_dispatch_mode_sees_every_product():
    with FlopCounterMode(display=False) as counter:
        rt.accelerate(mlp())(rt.ones(3, 8))
    assert counter.get_total_flops() == 2 * 3 * (8 * 16 + 16 * 4)


def test_a_function_mode_sees_the_calls():
    seen = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = rt.zeros(2)
    with Watcher():
        result = x.view(1, 2).exp()
    assert seen == [torch.Tensor.view, torch.Tensor.exp]
    assert (type(result), result.tolist()) == (rt.RemoteTensor, [[1, 1]])
