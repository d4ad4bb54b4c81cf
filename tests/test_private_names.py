"""A private name that torch drops stops the feature that needs it, with a message, and no other."""

import ast
import json
from pathlib import Path

import pytest
import torch
from common import assert_close, mlp, randn, run_script

import remotetensor as rt
from remotetensor._torch.lookup import CORE, MissingInTorch

FOLDER = Path(__file__).parents[1] / "remotetensor" / "_torch"
TREES = [ast.parse(path.read_text()) for path in FOLDER.rglob("*.py")]

# Torch itself needs these names, so a child process only hides each from our lookup.
WITHOUT_EACH = """
    import json, os, pkgutil, sys, warnings
    import numpy, rich.console, safetensors.torch, torch, torch._dynamo

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    model, x = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.GELU()), torch.randn(2, 128)
    expected = model(x)

    def outcomes():
        import copy
        import remotetensor as rt
        from remotetensor._torch.lookup import MissingInTorch

        features = {
            "eager": lambda model: rt.accelerate(model),
            "quantized": lambda model: rt.accelerate(model, weights="int8"),
            "traced": lambda model: rt.trace(rt.accelerate(model), x),
        }
        for name, feature in features.items():
            try:
                error = numpy.abs(feature(copy.deepcopy(model))(x).numpy() - expected.numpy())
                yield name, "right" if error.max() < 0.02 else "wrong"
            except MissingInTorch as missing:
                yield name, str(missing)

    for hidden in sys.argv[1:]:
        if os.fork() == 0:
            resolve = pkgutil.resolve_name
            pkgutil.resolve_name = lambda path: resolve(path + "_gone" * (path == hidden))
            print(json.dumps([hidden, dict(outcomes())]), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0, hidden
"""


def names_read_at_import():
    """With the source of each one's feature."""
    calls = (node for tree in TREES for node in ast.walk(tree) if isinstance(node, ast.Call))
    lookups = (call for call in calls if ast.unparse(call.func) == "private")
    return {call.args[0].value: ast.unparse(call.args[1]) for call in lookups}


@pytest.mark.slow
def test_without_any_one_name_each_feature_is_right_or_names_it():
    names = names_read_at_import()
    outcomes = dict(map(json.loads, run_script(WITHOUT_EACH, "nothing", *names).splitlines()))
    assert set(outcomes.pop("nothing").values()) == {"right"}
    assert len(outcomes) == len(names) > 10
    for name, outcome in outcomes.items():
        assert all(x == "right" or f"({name})" in x for x in outcome.values()), (name, outcome)
        assert outcome["eager"] == "right" or names[name] == "CORE", (name, outcome)
    assert outcomes["torch._C.DisableTorchFunctionSubclass"]["eager"].startswith(CORE)


def test_a_name_read_later_stops_only_its_feature(monkeypatch):
    model, x = rt.accelerate(mlp()), randn(2, 8)
    rt.trace(model, x)  # Torch's own modules need the name as they are imported.
    monkeypatch.delattr("torch._subclasses.fake_tensor.FakeTensorMode")
    with pytest.raises(MissingInTorch, match=r"Making a graph: .*FakeTensorMode"):
        rt.trace(model, x)
    monkeypatch.undo()
    monkeypatch.delattr(torch._C, "_swap_tensor_impl")
    wide = torch.nn.Sequential(torch.nn.Linear(128, 128))
    with pytest.raises(MissingInTorch, match=r"Quantizing.*_swap_tensor_impl"):
        rt.accelerate(wide, weights="int8")
    assert type(wide[0].weight) is torch.nn.Parameter
    assert_close(rt.trace(rt.accelerate(mlp()), x)(x), mlp()(x))
    assert_close(model(x), mlp()(x))


@pytest.mark.slow
def test_if_a_mode_cannot_be_asked_about_torch_runs_every_call():
    printed = run_script("""
        import torch, warnings
        del torch._C._is_any_autocast_enabled
        with warnings.catch_warnings(record=True) as caught:
            import remotetensor as rt
        print(caught[0].message)
        with torch.autocast("cpu"):
            print((rt.ones(2, 2) @ rt.ones(2, 2)).dtype)
    """)
    assert printed.startswith("Running native kernels: not available")
    assert printed.endswith("torch.bfloat16\n")


@pytest.mark.slow
def test_dynamo_is_loaded_only_to_compile():
    printed = run_script("""
        import sys, torch, remotetensor as rt
        model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.GELU())
        rt.accelerate(model)(torch.ones(2, 128)).sum().backward()
        rt.accelerate(model, weights="int8")(torch.ones(2, 128))
        print("torch._dynamo" in sys.modules)
    """)
    assert printed == "False\n"
