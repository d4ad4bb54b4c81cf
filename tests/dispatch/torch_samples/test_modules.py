"""Every module in PyTorch's module_db gives torch's results after `rt.accelerate`."""

import copy

import pytest
import torch

import remotetensor as rt

from .databases import MODULES, seed_everything
from .operands import tensors_in, upstream_gradient

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

each_module = pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)

# Recurrent layers and transformers have hundreds of samples that differ in one flag.
_MOST_SAMPLES = 24
# Torch has no CPU kernel for them in bfloat16.
_NO_BFLOAT16 = {
    f"nn.{name}"
    for name in ("AvgPool3d", "LPPool3d", "MultiLabelMarginLoss", "MultiMarginLoss", "CTCLoss")
}


@pytest.fixture(autouse=True)
def ordinary_transformer_path():
    """torch takes its fused path, which zeroes padded positions, only for plain tensors."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    yield
    torch.backends.mha.set_fastpath_enabled(before)


def _compare_module(checker, info, dtype, training, run):
    seed_everything()
    samples = info.module_inputs_func(
        info, device="cpu", dtype=dtype, requires_grad=training, training=training
    )
    samples = [sample for sample in samples if sample.forward_input is not None]
    for sample in samples[:: 1 + len(samples) // _MOST_SAMPLES]:

        def build_and_run(like, *args, sample=sample, **kwargs):
            """The module gets the dtype of `like`, and is accelerated if that is remote."""
            given = copy.deepcopy((sample.constructor_input.args, sample.constructor_input.kwargs))
            module = info.module_cls(*given[0], **given[1]).to(dtype).to(like.dtype).train(training)
            if info.is_lazy:
                module(*args, **kwargs)  # Makes its parameters.
            if isinstance(like, rt.RemoteTensor):
                rt.accelerate(module)
            result = run(module, args, kwargs)
            return result, [buffer.detach() for buffer in module.buffers()]

        args = (torch.zeros(1, dtype=dtype), *sample.forward_input.args)
        checker.compare(build_and_run, args, sample.forward_input.kwargs)
    checker.assert_agreed(may_all_raise=dtype == torch.bfloat16 and info.name in _NO_BFLOAT16)


def _outputs(result):
    """The tensors in a module's result. A PackedSequence stands for its data."""
    if isinstance(result, torch.nn.utils.rnn.PackedSequence):
        return [result.data]
    if isinstance(result, tuple):
        return [tensor for item in result for tensor in _outputs(item)]
    return [] if result is None else [result]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@each_module
def test_inference(checker, info, dtype):
    @torch.no_grad()
    def forward(module, args, kwargs):
        return _outputs(module(*args, **kwargs))

    _compare_module(checker, info, dtype, False, forward)


@each_module
def test_training(checker, info, monkeypatch):
    if info.module_cls is torch.nn.Transformer:
        # The bound models one rounding, and these gradients pass through several layers' worth.
        monkeypatch.setattr(f"{__package__}.checker.ERROR_MARGIN", 8)

    def forward_and_backward(module, args, kwargs):
        outputs = _outputs(module(*args, **kwargs))
        tracked = [output for output in outputs if output.requires_grad]
        if tracked:
            torch.autograd.backward(tracked, [upstream_gradient(output) for output in tracked])
        leaves = [*module.parameters(), *tensors_in((args, kwargs))]
        return outputs, [leaf.grad for leaf in leaves]

    _compare_module(checker, info, torch.float32, True, forward_and_backward)
