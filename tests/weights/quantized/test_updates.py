"""An update to a quantized weight is never rounded away, and a new weight stays quantized."""

import copy
import gc
import io
import warnings

import pytest
import torch
from common import assert_equal, randn, relative_error
from torch import nn

import remotetensor as rt

from .support import TOKENS, assert_near, dequantized, each_format, formats, network, quantized

pytestmark = pytest.mark.filterwarnings("ignore:a quantized weight was given an update")

PLACES = {
    "cpu": {},
    "npu": {"device": "npu"},
    "offloaded": {"max_memory": 40_000},
}
each_place = pytest.mark.parametrize("place", PLACES)


def floats(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(6)))


def layers(format, place="cpu"):
    model = rt.accelerate(floats(), weights=format, **PLACES[place])
    kind = rt.OffloadedWeight if place == "offloaded" else rt.QuantizedWeight
    assert type(model[-1].weight) is kind
    return model


def values(weight):
    return weight.to_torch().detach().clone()


def assert_keeps(weight, before, expected):
    assert (values(weight) - expected).norm() <= 0.06 * (expected - before).norm()


UPDATES = {
    "add_": lambda w, d: w.add_(d),
    "data +=": lambda w, d: setattr(w, "data", w.data.__iadd__(d)),
    "data =": lambda w, d: setattr(w, "data", w.data + d),
    "copy_": lambda w, d: w.copy_(w + d),
    "lerp_": lambda w, d: w.lerp_(w + 100 * d, 0.01),
    "out=": lambda w, d: torch.add(w, d, out=w),
    "foreach": lambda w, d: torch._foreach_add_([w], [d]),
    "transposed": lambda w, d: w.t().add_(d.t()),
    "by halves": lambda w, d: (w[:64].add_(d[:64]), w[64:].add_(d[64:])),
    "setitem": lambda w, d: w.__setitem__(slice(None), w + d),
}


@each_format
@each_place
@pytest.mark.parametrize("how", UPDATES)
@pytest.mark.parametrize("size", [1e-4, 0.03])
@torch.no_grad()
def test_an_update_is_kept_however_it_is_written(format, place, how, size):
    model = layers(format, place)
    weight, x = model[-1].weight, randn(3, 128)
    before = values(weight)
    change = size * before.std() * randn(128, 128)
    UPDATES[how](weight, change)
    assert model[-1].weight is weight and isinstance(weight, nn.Parameter)
    assert weight.remote_device == model[0].bias.remote_device
    assert_keeps(weight, before, before + change)
    assert relative_error(model[-1](x), x @ values(weight).T + values(model[-1].bias)) < 1e-3


@each_format
@each_place
@pytest.mark.parametrize("size", [1e-3, 0.01, 0.03])
@torch.no_grad()
def test_a_checkpoint_that_was_tuned_from_the_quantized_weights_is_kept(format, place, size):
    model = layers(format, place)
    before = values(model[-1].weight)
    size *= 0.1 if format == "int8" else 1
    tuned = before + size * before.std() * randn(128, 128)
    model.load_state_dict({"5.weight": tuned}, strict=False)
    assert_keeps(model[-1].weight, before, tuned)


@each_format
@each_place
@pytest.mark.parametrize("seed", [0, 1], ids=["its original", "another"])
def test_an_ordinary_checkpoint_leaves_the_model_quantized(format, place, seed):
    model, expected = layers(format, place), rt.accelerate(floats(seed), weights=format)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.load_state_dict(floats(seed).state_dict())
        model.load_state_dict(model.state_dict())
    assert [layer.weight.format for layer in model] == [format] * 6
    assert_equal(model.state_dict(), expected.state_dict())


@each_format
@torch.no_grad()
def test_an_average_of_weights_moves_as_far_as_it_does_in_floats(format):
    model = layers(format)
    reference, target = dequantized(model), floats(1)
    start = reference[0].weight.clone()
    for _ in range(30):
        for average in (model, reference):
            for ours, theirs in zip(average.parameters(), target.parameters(), strict=True):
                ours.mul_(0.999).add_(theirs, alpha=0.001)
    assert_keeps(model[0].weight, start, reference[0].weight)


@torch.no_grad()
def test_a_weight_is_widened_no_further_than_its_update_needs():
    model = layers("int4")
    model[0].weight.zero_()
    model[1].weight.mul_(1)
    model[2].weight.add_(0.02 * randn(128, 128))
    model[3].weight.add_(1e-5 * randn(128, 128))
    model[4].weight[3, 5] = torch.nan
    chosen = [getattr(layer.weight, "format", "float") for layer in model]
    assert chosen == ["int4", "int4", "int8", "float", "float", "int4"]


@each_format
@torch.no_grad()
def test_a_write_to_one_element_changes_no_other(format):
    weight = layers(format)[0].weight
    expected = values(weight)
    for tensor in (weight, expected):
        tensor[3, 5] = 7.0
    assert_equal(values(weight), expected)


@each_format
def test_it_says_so_once_and_accelerate_makes_the_model_small_again(format):
    model = quantized(format)
    chosen = formats(model)
    with warnings.catch_warnings(record=True) as warned, torch.no_grad():
        warnings.simplefilter("always")
        for parameter in model.parameters():
            parameter.add_(1e-5)
    assert len(warned) == 1 and "accelerate" in str(warned[0].message)
    assert not formats(model) and model.head.weight is model.embed.weight
    assert all(parameter.requires_grad for parameter in dequantized(model).parameters())
    assert formats(rt.accelerate(model, weights=format)) == chosen
    assert_near(model(TOKENS), dequantized(model)(TOKENS))
    assert all(parameter.requires_grad for parameter in rt.restore(model).parameters())


@each_format
@each_place
@torch.no_grad()
def test_views_follow_a_weight_that_widens(format, place):
    weight = layers(format, place)[-1].weight
    data, transposed, rows = weight.data, weight.t(), weight[16:48]
    expected = values(weight)
    for writer, same in ((data, expected), (rows, expected[16:48]), (weight, expected)):
        writer.add_(1e-5)
        same.add_(1e-5)
        assert_equal([values(x) for x in (weight, data)], [expected, expected])
        assert_equal([values(transposed), values(rows)], [expected.t(), expected[16:48]])


@each_format
@each_place
def test_a_write_through_a_state_dict_entry_takes_effect(format, place):
    model, other = layers(format, place), floats(1).state_dict()
    state = model.state_dict()
    for name, entry in state.items():
        entry.copy_(other[name])
    assert_equal(model.state_dict(), rt.accelerate(floats(1), weights=format).state_dict())
    expected = values(model[-1].weight)
    for tensor in (expected, state["5.weight"]):
        tensor[2].zero_()
        tensor[4].apply_(abs)
        tensor.t()[3] += 1e-4
    assert_equal(values(model[-1].weight), expected)
    with pytest.raises(ValueError, match="read-only"):
        state["5.weight"].numpy()[0] = 1


@each_format
def test_state_dict_entries_copy_and_pickle_as_plain_tensors(format):
    model, file = layers(format), io.BytesIO()
    state, before = model.state_dict(), values(model[0].weight)
    torch.save(state, file)
    file.seek(0)
    entry = state["0.weight"]
    for duplicate in (torch.load(file)["0.weight"], copy.deepcopy(entry), entry.clone(), entry + 0):
        assert type(duplicate) is torch.Tensor
        assert_equal(duplicate, before)
        duplicate.zero_()
    assert_equal(values(model[0].weight), before)


@each_format
def test_a_model_that_is_assigned_the_entries_does_not_write_to_their_source(format):
    model, other = quantized(format), network(1)
    before = values(model.up.weight)
    other.load_state_dict(model.state_dict(), assign=True)
    assert type(other.up.weight) is nn.Parameter and other.up.weight.requires_grad
    other.up.weight.data.zero_()
    assert_equal(values(model.up.weight), before)


@each_format
def test_a_widened_model_is_saved_and_loaded_whole(format, tmp_path):
    model = quantized(format)
    model.up.weight.data.add_(1e-5)
    rt.save(model, tmp_path / "model")
    loaded = rt.load(quantized(format), tmp_path / "model")
    assert_equal(loaded.state_dict(), model.state_dict())
    assert "up.weight" not in formats(loaded)


@each_format
@each_place
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("size", [0.03, 1])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_merging_an_adapter_keeps_what_it_learnt(format, place, safe_merge, size, mode):
    import peft

    config = peft.LoraConfig(r=8, init_lora_weights=False, target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(layers(format, place)[-1]), config).eval()
    layer, x = model.base_model.model[0], randn(16, 128)
    layer.lora_B["default"].weight.data.mul_(size)
    base, tuned = layer.base_layer(x), model(x)
    with mode():
        merged = model.merge_and_unload(safe_merge=safe_merge)
    assert relative_error(merged(x) - base, tuned - base) < 0.06
    assert merged[0].weight.is_leaf and not merged[0].weight.requires_grad


@each_format
def test_a_head_that_is_saved_with_an_adapter_comes_back_as_it_was_trained(format, tmp_path):
    import peft

    def head(model):
        return model.base_model.model[5].modules_to_save["default"].weight

    config = peft.LoraConfig(target_modules=["0"], modules_to_save=["5"])
    model = peft.get_peft_model(layers(format), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-5)
    for _ in range(5):
        model(randn(8, 128)).square().mean().backward()
        optimizer.step()
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(layers(format), tmp_path)
    assert_equal(values(head(loaded)), values(head(model)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("first", UPDATES)
@each_format
@torch.no_grad()
def test_a_scripted_model_follows_its_weights(format, first):
    model, x = layers(format)[:1], randn(3, 128)
    scripted = torch.jit.script(model)
    for how in (first, "data =", "add_"):
        UPDATES[how](model[0].weight, 0.01 * randn(128, 128))
        assert_near(scripted(x), model(x))


@each_format
def test_an_update_that_needs_a_gradient_gets_one(format):
    model, scale = layers(format)[:1], torch.ones((), requires_grad=True)
    model[0].weight.add_(scale * 1e-4 * randn(128, 128))
    model(randn(128)).sum().backward()
    assert float(scale.grad) == pytest.approx(
        float((randn(128, 128) @ randn(128)).sum()) * 1e-4, 0.01
    )


@each_format
def test_averaged_weights_can_be_swapped_in_and_out(format):
    model = layers(format)
    weight, before = model[0].weight, values(model[0].weight)
    backup, weight.data = weight.data, before + 1e-5
    assert_equal(values(weight), before + 1e-5)
    weight.data = backup
    assert weight.format == format and isinstance(weight, nn.Parameter)
    assert_equal(values(weight), before)
    assert rt.restore(model)[0].weight.requires_grad


@each_format
@torch.no_grad()
def test_one_call_may_write_to_overlapping_views(format):
    weight = layers(format)[0].weight
    expected = values(weight)
    for tensor in (weight, expected):
        torch._foreach_add_([tensor.data, tensor.data[8:]], [1e-3, 2e-3])
    assert_keeps(weight, expected - 1e-3, expected)


@pytest.mark.parametrize(
    ("device", "budget", "how"),
    [("cpu", 100_000, "add_"), ("npu", 100_000, "data ="), ("npu", 200_000, "add_")],
)
@torch.no_grad()
def test_widening_keeps_to_the_budget(device, budget, how):
    gc.collect()
    before = rt.memory_stats(device).allocated
    model = rt.accelerate(floats(), device, weights="int8", max_memory=budget)
    expected = [values(layer.weight) + 1e-5 for layer in model]
    for layer in model:
        UPDATES[how](layer.weight, 1e-5)
    gc.collect()
    assert rt.memory_stats(device).allocated - before <= budget
    assert_equal([values(layer.weight) for layer in model], expected)
    assert all(parameter.requires_grad for parameter in dequantized(model).parameters())
    assert all(layer.weight.format == "int8" for layer in rt.accelerate(model, weights="int8"))


@each_format
def test_new_random_values_and_a_narrow_copy_of_its_own_leave_it_quantized(format):
    model = layers(format)
    model[0].reset_parameters()
    nn.init.normal_(model[1].weight)
    model.load_state_dict({name: x.bfloat16() for name, x in model.state_dict().items()})
    assert [layer.weight.format for layer in model] == [format] * 6


@each_format
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_pruned_checkpoint_keeps_its_zeros(format, share):
    model = layers(format)
    pruned = values(model[0].weight) * (torch.rand(128, 128) > share)
    model.load_state_dict({"0.weight": pruned}, strict=False)
    assert_equal(values(model[0].weight), pruned)
