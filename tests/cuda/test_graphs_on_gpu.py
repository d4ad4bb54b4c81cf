"""Graphs and their replays beside torch. These need a GPU: tools/test_on_gpu.sh runs them."""

import copy
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from common import relative_error
from torch import nn
from torch.testing import assert_close

import remotetensor as rt
from remotetensor import backend

pytestmark = pytest.mark.gpu

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def pool():
    rt.empty_cache("cuda")  # Graphs of other files' tests would be counted.
    with torch.no_grad():
        yield backend.get_device("cuda").graph_pool
    rt.empty_cache("cuda")


def network():
    layers = (x for _ in range(3) for x in (nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)))
    return nn.Sequential(*layers).eval().cuda()


def rows(count=9):
    return torch.randn(count, 64, device="cuda")


def assert_same(fast, function, calls=4, count=9):
    inputs = [rows(count) for _ in range(calls)]
    for result, x in zip([fast(x) for x in inputs], inputs, strict=True):
        assert_close(result.as_subclass(torch.Tensor), function(x), rtol=1e-3, atol=1e-3)


def built(model):
    graph = rt.Graph()
    return graph.compile(model(graph.input(9, 64)))


@pytest.mark.parametrize(
    "make",
    [
        lambda model: rt.trace(model, rows()),
        lambda model: rt.trace(model, rows(), freeze=True),
        lambda model: torch.compile(model, backend=rt.graph.compile_graph),
        built,
    ],
    ids=["traced", "frozen", "compiled", "built"],
)
def test_a_repeated_size_is_replayed(pool, make):
    model = network()
    assert_same(fast := make(model), model)
    assert pool.count() == 1, fast


def test_a_graph_traced_on_the_host_runs_on_the_gpu():
    model, x = network().cpu(), rows().cpu()
    result = rt.trace(model, x, device="cuda")(x)
    assert result.is_cuda
    assert_close(result.to_torch().cpu(), model(x), rtol=1e-3, atol=1e-3)


def test_host_inputs_may_meet_weights_on_the_gpu():
    reference = network()
    compiled = rt.accelerate(copy.deepcopy(reference), "cuda", compile=True)
    traced = rt.trace(rt.accelerate(copy.deepcopy(reference), "cuda"), rows().cpu())
    for fast in (compiled, traced):
        assert_same(lambda x, fast=fast: fast(x.cpu()), reference)
    assert rt.explain(compiled).replays and "native" in str(traced)


def test_a_capture_may_follow_the_users_own_in_inference_mode(pool):
    model, x = network(), rows()
    with torch.inference_mode(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.sin()
    assert_same(fast := rt.trace(model, rows()), model)
    graph.replay()
    assert pool.count() == 1, fast


def test_weights_and_settings_may_change(pool):
    model = network()
    assert_same(fast := rt.trace(model, rows()), model)
    model[0].weight.data = model[0].weight.data * 2
    assert_same(fast, model)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        for _ in range(5):
            fast(rows())
        assert pool.count() == 3
    finally:
        matmul.fp32_precision = before


def test_the_host_may_take_part(pool):
    model = network()

    def function(x):
        return model(x * torch.tensor(2.0)) + x.sum(0).cpu().cos().to(x.device)

    assert_same(rt.trace(function, rows()), function)
    assert pool.count() == 0


def test_random_numbers_are_torchs():
    model, x = network(), rows()

    def function(x):
        return F.dropout(model(x))

    results = []
    for run in (rt.trace(function, x), function):
        torch.manual_seed(1)
        results.append(torch.stack([run(x) for _ in range(4)]).as_subclass(torch.Tensor))
    assert_close(*results, rtol=1e-3, atol=1e-3)


def test_a_spoilt_capture_leaves_the_gpu_usable(pool):
    model = network()
    assert_same(earlier := rt.trace(model, rows()), model)
    x = rows()
    with pytest.raises(RuntimeError):
        pool.take_turn(pool.capture, lambda: (x @ x.T).sum().item())
    assert not torch.cuda.is_current_stream_capturing()
    assert torch.rand(3, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    assert_same(earlier, model)
    assert_same(rt.trace(model, rows()), model)


def test_one_graph_outlives_another(pool):
    model = network().half()
    graphs, x = [rt.trace(model, rows(64).half()) for _ in range(2)], rows(64).half()
    first = [fast(x) for fast in graphs for _ in range(3)][-1]
    del graphs[0]
    gc.collect()
    torch.cuda.empty_cache()
    assert pool.count() == 1 and torch.equal(graphs[0](x), first)


def test_streams_and_threads_share_a_replay():
    model, errors = network(), []
    assert_same(fast := rt.trace(model, rows()), model)
    torch.cuda.synchronize()

    def work():
        try:
            with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
                assert_same(fast, model, 30)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert errors == []


def test_the_users_own_capture_works():
    reference = network()
    model, x = rt.accelerate(copy.deepcopy(reference), "cuda", compile=True), rows()
    assert_same(model, reference, 5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(x)
    x.copy_(rows())
    graph.replay()
    assert_close(result.to_torch(), reference(x), rtol=1e-3, atol=1e-3)


def test_memory_is_bounded_and_given_back(pool):
    model = network()
    fast = rt.trace(model, rows())
    for count in range(100, 2000, 200):
        assert_same(fast, model, 20, count)
    assert 0 < pool.size <= pool.limit()
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    rt.empty_cache("cuda")
    assert pool.count() == 0 and torch.cuda.memory_reserved() < held


@pytest.mark.parametrize("padding", [0, 5])
def test_bert_is_one_launch(padding):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(**SIZES, num_hidden_layers=2)
    reference = transformers.BertModel(config).eval().to("cuda", torch.bfloat16)
    model = rt.accelerate(copy.deepcopy(reference), "cuda", compile=True)
    mask = (torch.arange(32, device="cuda") < 32 - padding).long()[None]
    for _ in range(5):
        ids = torch.randint(512, (1, 32), device="cuda")
        assert relative_error(model(ids, mask)[0].cpu(), reference(ids, mask)[0].cpu()) < 0.03
    assert rt.explain(model).single_launches.get("", 0) >= 1, rt.explain(model)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("weights", [None, "int4"])
def test_llama_generates(weights, cache):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=2, num_key_value_heads=2)
    reference = transformers.LlamaForCausalLM(config).eval().bfloat16()
    rt.accelerate(reference, "cuda", weights=weights)
    model = rt.accelerate(copy.deepcopy(reference), compile=True)
    options = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    options |= {"min_new_tokens": 20, "max_new_tokens": 20, "cache_implementation": cache}
    result = model.generate(torch.randint(512, (1, 8), device="cuda"), **options)
    expected = reference(result.sequences[:, :-1]).logits[:, 7:]
    assert relative_error(torch.stack(result.logits, 1).cpu(), expected.cpu()) < 0.03
    explanation = rt.explain(model)
    assert explanation.graphs <= 4 and explanation.replays >= 18, explanation
    assert bool(explanation.single_launches) == bool(cache), explanation
