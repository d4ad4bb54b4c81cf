"""Tools that read a model's weights for themselves work on ours, or raise."""

import pytest
import torch
from common import relative_error
from weights.quantized.support import TOKENS, dequantized, network

import remotetensor as rt

FORMS = {
    "float": {},
    "npu": {"device": "npu"},
    "int8": {"weights": "int8"},
    "int4": {"weights": "int4"},
    "offloaded": {"max_memory": 16_000},
    "offloaded int8": {"weights": "int8", "max_memory": 9_000},
}


@pytest.fixture(params=FORMS)
def model(request):
    return rt.accelerate(network().eval(), **FORMS[request.param])


def assert_gives_the_results_of(result, model):
    assert relative_error(result, dequantized(model)(TOKENS)) < 1e-3


def test_an_exported_program_decomposes_and_opens_without_us(model, tmp_path):
    kinds = [type(parameter) for parameter in model.parameters()]
    program = torch.export.export(model, (TOKENS,))
    assert_gives_the_results_of(program.module()(TOKENS), model)
    program = program.run_decompositions()
    assert_gives_the_results_of(program.module()(TOKENS), model)
    torch.export.save(program, tmp_path / "program.pt2")
    assert "remotetensor" not in program.graph_module.code
    assert_gives_the_results_of(torch.export.load(tmp_path / "program.pt2").module()(TOKENS), model)
    assert [type(parameter) for parameter in model.parameters()] == kinds
    assert_gives_the_results_of(model(TOKENS), model)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(model, dynamo, tmp_path):
    import onnxruntime

    torch.onnx.export(model, (TOKENS,), path := tmp_path / "model.onnx", dynamo=dynamo)
    session = onnxruntime.InferenceSession(path)
    (result,) = session.run(None, {session.get_inputs()[0].name: TOKENS.numpy()})
    assert_gives_the_results_of(torch.from_numpy(result), model)


@pytest.mark.filterwarnings("ignore:The following device_map keys")
@pytest.mark.parametrize("how", ["cpu_offload", "disk_offload", "dispatch_model", "with_hook"])
@torch.no_grad()
def test_the_offloading_of_hugging_face_accelerate(model, how, tmp_path):
    import accelerate

    expected, cpu = dequantized(model)(TOKENS), torch.device("cpu")
    if how == "cpu_offload":
        accelerate.cpu_offload(model, cpu)
    elif how == "disk_offload":
        accelerate.disk_offload(model, tmp_path, cpu)
    elif how == "with_hook":
        accelerate.cpu_offload_with_hook(model, cpu)
    else:
        places = dict.fromkeys(["embed", "down", "norm", "head", "steps", "gain"], "cpu")
        accelerate.dispatch_model(model, places | {"up": "disk"}, offload_dir=tmp_path)
    for _ in range(2):
        assert relative_error(model(TOKENS), expected) < 1e-3
