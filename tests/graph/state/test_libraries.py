"""The state of torch's and other libraries' models."""

import copy
import site
import sys
import types

import pytest
import torch
import transformers
from common import assert_close, randn
from torch import nn

import remotetensor as rt
from graph.support import CLOSE
from remotetensor.graph.state import code_names


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.set_adapter("other"),
        lambda model: model.merge_adapter(),
        lambda model: model.base_model.disable_adapter_layers(),
    ],
    ids=["switched", "merged", "disabled"],
)
def test_a_trace_follows_an_adapter(change, replays):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)), config)
    model.add_adapter("other", copy.deepcopy(config))
    traced = rt.trace(model.eval(), x := randn(2, 8))
    change(model)
    assert_close(traced(x), model(x), **CLOSE)
    assert len(replays) == 1


def test_a_trace_follows_a_sliding_windows_position(replays):
    config = transformers.MistralConfig(
        **{"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 3},
        initializer_range=0.3,
    )
    model = transformers.MistralForCausalLM(config).eval()
    ours, theirs = (transformers.StaticCache(config=config, max_cache_len=8) for _ in range(2))
    tokens = torch.arange(6).view(6, 1, 1)
    for cache in (ours, theirs):
        model(tokens[0], past_key_values=cache)
    traced = rt.trace(lambda token: model(token, past_key_values=ours).logits, tokens[0])
    for token in tokens[1:]:
        assert_close(traced(token), model(token, past_key_values=theirs).logits, **CLOSE)
    assert len(replays) == 5


@pytest.mark.parametrize(
    ("read", "traces"),
    [
        (lambda cache: cache.get_seq_length(), 1),
        (lambda cache: getattr(cache, "_marked", 2), 3),
        (lambda cache: len(vars(cache)), 3),
        (lambda cache: copy.copy(cache), 3),
    ],
    ids=["unread", "named", "listed", "copied"],
)
def test_a_private_flag_on_a_librarys_object_counts_only_if_it_may_be_read(read, traces):
    caches, x = [transformers.DynamicCache() for _ in range(3)], randn(3)
    caches[0]._marked, caches[2]._marked = True, False
    traced = rt.trace(lambda x, cache: (x + 1, read(cache)), x, caches[0])
    for cache in caches:
        ours, theirs = traced(x, cache)[1], read(cache)
        assert getattr(ours, "__dict__", ours) == getattr(theirs, "__dict__", theirs)
    assert traced.traces == traces


def test_a_private_flag_that_a_library_reads_by_a_computed_name_counts(monkeypatch):
    def scale(x, cache):
        return x * (2 if getattr(cache, "_".ljust(3, "m")) else 3)

    monkeypatch.setitem(globals(), "__name__", "transformers.utils.generic")
    caches, x = [transformers.DynamicCache() for _ in range(2)], randn(3)
    caches[0]._mm, caches[1]._mm = True, False
    assert_close(rt.trace(scale, x, caches[0])(x, caches[1]), x * 3)


def test_a_private_flag_that_code_in_c_reads_counts():
    def show(x, options):
        return x + len(repr(options))

    x = randn(3)
    traced = rt.trace(show, x, types.SimpleNamespace(_on=True))
    options = types.SimpleNamespace(_on=False)
    assert torch.equal(traced(x, options), show(x, options))


def test_a_hook_on_every_module_is_followed(replays):
    model, x = nn.Sequential(nn.Tanh()), randn(3)
    traced = rt.trace(model, x)
    with nn.modules.module.register_module_forward_hook(lambda module, given, y: y + 1):
        assert_close(traced(x), x.tanh() + 2)
    assert_close(traced(x), x.tanh())
    assert (len(replays), traced.traces) == (2, 2)


def test_a_library_that_asks_for_a_sizes_exact_class_finds_int(replays, monkeypatch):
    def scale(x):
        return x * (2 if type(x.size(0)) is int else 3)

    monkeypatch.setitem(globals(), "__name__", "transformers.utils.generic")
    traced = rt.trace(scale, randn(2))
    for length in (3, 4, 5):
        assert_close(traced(x := randn(length)), x * 2)
    assert len(replays) == 3


def test_a_package_in_the_users_own_site_folder_is_a_library(monkeypatch):
    module = types.ModuleType("somebodys")
    monkeypatch.setitem(sys.modules, "somebodys", module)
    module.__file__ = f"{site.getusersitepackages()}/somebodys.py"
    assert code_names.is_library("somebodys")
    module.__file__ = "/project/somebodys.py"
    assert not code_names.is_library("somebodys")
