"""Entering and leaving a simulation, our own functions inside it, and pytest's option."""

import copy
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from common import mlp, randn, run_script

import remotetensor as rt
from remotetensor.testing import simulate_cuda

CONTEXTS = {"cuda": simulate_cuda, "npu": rt.npu.device_mode}


def namespaces():
    """What every module of torch's holds, and the classes that a simulation touches."""
    modules = [x for name, x in sys.modules.items() if name.partition(".")[0] == "torch"]
    classes = [
        torch.Tensor,
        torch.nn.Module,
        torch.ScriptMethod,
        torch.UntypedStorage,
        torch.cuda.CUDAGraph,
    ]
    classes += [*torch.autograd.Function.__mro__, threading.Thread]
    return [(home, dict(vars(home))) for home in (*modules, *classes)]


def answers():
    with torch.random.fork_rng():
        accelerator = torch.accelerator.current_accelerator(), torch.get_device_module()
    return (
        *accelerator,
        torch.cuda.is_available(),
        rt.devices(),
        torch.ones(1).device,
        sys.meta_path[:],
        dict(os.environ),
    )


@pytest.mark.parametrize("kind", CONTEXTS)
def test_torch_is_as_it_was_afterwards(kind):
    with CONTEXTS[kind]():  # This imports some of torch's modules.
        torch.ones(2, device=kind)
    before, answered = namespaces(), answers()
    with pytest.raises(KeyError), CONTEXTS[kind]():
        torch.set_default_device(kind)
        x = torch.ones(2)
        assert x.device.type == torch.accelerator.current_accelerator().type == kind
        assert torch.get_device_module() is getattr(torch, kind)
        raise KeyError
    for home, members in before:
        now = vars(home)
        changed = {x for x in {*now, *members} if now.get(x, home) is not members.get(x, home)}
        assert not {x for x in changed if not x.startswith("__") or x == "__new__"}, home
    assert answers() == answered and "torch_npu" not in sys.modules
    assert x.device.type == "cpu" and (x + torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="Expected one of cpu"):
        torch.device("npu")


def test_an_inner_simulation_has_its_own_devices_unless_it_is_alike():
    with simulate_cuda():
        x = torch.ones(1).cuda()
        with simulate_cuda():
            assert x.is_cuda
        with simulate_cuda(devices=3, memory="1MiB"):
            assert (torch.cuda.device_count(), torch.cuda.memory_allocated()) == (3, 0)
        with rt.npu.device_mode():
            assert torch.ones(1, device=0).is_npu
        assert x.is_cuda and torch.cuda.device_count() == 1


def test_threads_that_are_older_or_outlive_it():
    def on_gpu():
        return torch.ones(1).cuda().is_cuda

    with ThreadPoolExecutor(1) as older, ThreadPoolExecutor(1) as newer:
        older.submit(int).result()
        with simulate_cuda():
            assert newer.submit(on_gpu).result()
            with pytest.raises(RuntimeError, match="started before the simulation"):
                older.submit(on_gpu).result()
            assert older.submit(simulate_cuda()(on_gpu)).result() and on_gpu()
            x = torch.ones(1).cuda()
        assert newer.submit(lambda: x.is_cpu).result()


@pytest.mark.parametrize(
    "options", [{"devices": 0}, {"devices": 1.0}, {"devices": 999}, {"memory": "lots"}], ids=str
)
def test_bad_settings_are_named(options):
    with (
        pytest.raises(ValueError, match=f"{next(iter(options))} must be"),
        simulate_cuda(**options),
    ):
        pass


@torch.no_grad()
@pytest.mark.parametrize(
    "options", [{}, {"weights": "int8"}, {"compile": True}, {"max_memory": "96KiB"}], ids=str
)
def test_accelerate_works_inside_it(options):
    model, x = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(3))), randn(2, 128)
    expected = rt.accelerate(copy.deepcopy(model), **options)(x)
    ways = [
        lambda model: rt.accelerate(model, "cuda:1", **options),
        lambda model: rt.accelerate(model.cuda(1), **options),
        lambda model: rt.accelerate(model, **options).cuda(1),
    ]
    with simulate_cuda(devices=2):
        with rt.profile() as profile:
            assert rt.accelerate(copy.deepcopy(model), **options)(x).is_cpu
        assert profile.native and not profile.fallback
        for way in ways[:2] if "max_memory" in options else ways:  # A budget is for one device.
            moved = way(copy.deepcopy(model))
            assert moved[0].weight.remote_device == "cuda:1"
            assert rt.memory_stats("cuda:1").allocated > 0
            results = [moved(x.cuda(1)), moved(x), moved(x)]
            for result in [*results, rt.restore(moved).cuda(1)(x.cuda(1))]:
                assert result.device == torch.device("cuda:1")
                torch.testing.assert_close(result.cpu(), expected.cpu(), atol=0.02, rtol=0)


def test_our_tools_see_the_simulated_gpu():
    with simulate_cuda():
        assert rt.devices()[-1] == "cuda:0"
        with rt.profile() as profile:
            rt.accelerate(mlp(), "cuda")(randn(2, 8).cuda())
        assert profile.fallback["linear"] and not profile.native
        assert rt.testing.compare(mlp(), randn(2, 8), device="cuda").ok
        with pytest.raises(AssertionError, match="8 bytes on cuda:0"), rt.testing.no_leaks():
            kept = rt.ones(2, device="cuda")
        assert kept.is_cuda


@pytest.mark.slow
def test_pytests_option_reaches_marks_and_fixtures(tmp_path):
    (tmp_path / "conftest.py").write_text("import torch\nassert torch.cuda.is_available()\n")
    (tmp_path / "test_gpu.py").write_text("""
import pytest, torch

@pytest.fixture(scope="module")
def x():
    return torch.ones(2, device="cuda:1")

@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("device", ["cuda:1", "cpu"])
def test_add(x, device):
    assert torch.cuda.mem_get_info()[1] == 1 << 20
    x + torch.ones(2, device=device)
""")
    printed = run_script(f"""
        import os, pytest, torch
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        options = "-q -p pytest_remotetensor --rt-simulate-cuda --rt-cuda-devices=2"
        pytest.main([*options.split(), "--rt-cuda-memory=1MiB", {str(tmp_path)!r}])
        print(torch.cuda.is_initialized(), torch.accelerator.current_accelerator())
    """)
    assert "1 failed, 1 passed" in printed and "cuda:1 and cpu" in printed
    assert printed.endswith(f"False {torch.accelerator.current_accelerator()}\n")


@pytest.mark.parametrize("kind", CONTEXTS)
def test_the_innermost_default_device_wins_and_none_is_left(kind):
    with torch.device("meta"), torch.device("cpu"), CONTEXTS[kind]():
        made = [torch.ones(1)]
        with torch.device("meta"):
            with torch.device(kind):
                made += [torch.ones(1), torch.arange(2)]
            made.append(torch.ones(1))
        made += [torch.ones(1), torch.ones(1, device=kind)]
        assert [x.device.type for x in made] == ["cpu", kind, kind, "meta", "cpu", kind]
    assert torch.ones(1).is_cpu


@pytest.mark.parametrize("kind", CONTEXTS)
def test_a_generators_state_must_stay_on_the_host(kind):
    with CONTEXTS[kind]():
        setters = [torch.set_rng_state, torch.get_device_module().set_rng_state]
        setters += [torch.Generator(device).set_state for device in ("cpu", kind)]
        for set_state in setters:
            set_state(torch.get_rng_state())
            with pytest.raises(TypeError, match=f"must be a torch.ByteTensor.*{kind}:0"):
                set_state(torch.get_rng_state().to(kind))
        assert b"remotetensor" not in pickle.dumps(torch.Generator())


@pytest.mark.parametrize("kind", CONTEXTS)
def test_what_torch_does_out_of_a_modes_sight_keeps_the_device(kind):
    class Widening(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.float().repeat(2, 1))
        backward = staticmethod(lambda ctx, gradient: gradient)  # The engine sums and casts it.

    with CONTEXTS[kind]():
        x = torch.autograd.Variable(torch.ones(1, 2).half().to(kind), requires_grad=True)
        Widening.apply(x).sum().backward()
        layer = torch.nn.LSTM(2, 2).to(kind).share_memory()
        with torch.autocast(kind):
            y = layer(x)[0]
        assert {z.device.type for z in (x, x.grad, y, layer.weight_hh_l0)} == {kind}
        assert x.grad.tolist() == [[2, 2]]


@pytest.mark.parametrize("kind", CONTEXTS)
def test_autocast_casts_a_weight_once_in_each_block(kind):
    with CONTEXTS[kind]():
        layer, x = torch.nn.Linear(512, 512, False, kind), torch.ones(1, 512, device=kind)
        for value in (0, 1):
            torch.nn.init.constant_(layer.weight, value)
            torch.accelerator.reset_peak_memory_stats()
            before = torch.accelerator.memory_allocated()
            with torch.autocast(kind):
                y = sum(layer(x.requires_grad_()) for _ in range(8))
            assert torch.accelerator.max_memory_allocated() - before < 2 * layer.weight.nbytes
            y.sum().backward()
            assert y.unique().item() == 4096 * value and layer.weight.grad[0, 0] == 8 + 8 * value
