import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import remotetensor as rt

from .support import LAYER, WIDTH, allocated, assert_close, files_in, offloaded, stack, tiny_llama

PROMPT = torch.tensor([[5, 17, 3]])


def run(model, x):
    with torch.no_grad():
        return model(x.to(model[0].weight.device))


WRITES = {
    "in place": lambda m: m[-1].weight.mul_(2),
    "to data": lambda m: m[-1].weight.data.add_(0.1),
    "to a view": lambda m: m[-1].weight[3:5].zero_(),
    "new data": lambda m: setattr(m[-1].weight, "data", torch.eye(WIDTH)),
    "to a state_dict entry": lambda m: [value.neg_() for value in m.state_dict().values()],
    "load_state_dict": lambda m: m.load_state_dict(
        {k: v.flip(0) for k, v in m.state_dict().items()}
    ),
    "another dtype and back": lambda m: m.bfloat16().float(),
}


@pytest.mark.parametrize("name", WRITES)
def test_the_next_call_sees_a_write(route, name):
    plain, x = stack(), torch.randn(2, WIDTH)
    model = rt.accelerate(copy.deepcopy(plain), max_memory=5 * LAYER, **route)
    count = len(offloaded(model))
    for _ in range(2):
        before = run(model, x)
    with torch.no_grad():
        WRITES[name](plain), WRITES[name](model)
    assert_close(run(model, x), run(plain, x))
    assert not torch.allclose(before.cpu(), run(plain, x))
    assert len(offloaded(model)) == count


def test_a_write_reaches_a_weight_that_was_prefetched():
    plain, x = stack(), torch.randn(2, WIDTH)
    model = rt.accelerate(copy.deepcopy(plain), "npu", max_memory=5 * LAYER)
    run(model, x)
    hidden = run(model[:-1], x)
    model[-1].weight.data.zero_()
    assert_close(run(model[-1:], hidden), plain[-1].bias.expand(2, -1))


def test_restore_gives_back_everything(route):
    plain, before = stack(), allocated(route["device"])
    model = copy.deepcopy(plain)
    parameters = list(model.parameters())
    run(rt.accelerate(model, max_memory=5 * LAYER, **route), torch.ones(WIDTH))
    rt.restore(model)
    for ours, original, theirs in zip(
        model.parameters(), parameters, plain.parameters(), strict=True
    ):
        assert ours is original
        assert type(ours) is nn.Parameter and ours.requires_grad
        assert ours.is_cpu and torch.equal(ours, theirs)
    assert allocated(route["device"]) == before
    assert not files_in(route["offload_dir"])


def test_copies_are_independent(route):
    plain, x = stack(), torch.randn(2, WIDTH)
    model = rt.accelerate(copy.deepcopy(plain), max_memory=5 * LAYER, **route)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    duplicate = copy.deepcopy(model)
    model[-1].weight.data.zero_()
    assert_close(run(duplicate, x), run(plain, x))
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")
    torch.testing.assert_close(saved, plain.state_dict())


def test_accelerating_again_keeps_or_changes_the_budget():
    plain, x = stack(bias=False), torch.randn(2, WIDTH)
    model = copy.deepcopy(plain)
    for options, count in [
        ({"device": "npu", "max_memory": 5 * LAYER}, 17),
        ({}, 17),
        ({"max_memory": 10 * LAYER}, 12),
        ({"device": "cpu", "max_memory": 3 * LAYER}, 18),
        ({"device": "npu:1"}, 0),
    ]:
        rt.accelerate(model, **options)
        assert len(offloaded(model)) == count
        assert_close(run(model, x), run(plain, x))
    assert {p.remote_device for p in model.parameters() if p.requires_grad} == {"npu:1"}


def test_weights_that_overlap_stay_together():
    model = stack(bias=False)
    whole = torch.randn(WIDTH + 1, WIDTH)
    model[-2].weight, model[-1].weight = nn.Parameter(whole[:-1]), nn.Parameter(whole[1:])
    rt.accelerate(model, "npu", max_memory=5 * LAYER)
    model[-2].weight.data.zero_()
    assert not model[-1].weight[:-1].any()


@pytest.mark.parametrize("weights", [None, "int4"])
def test_generate_and_saving(route, weights, tmp_path):
    resident = rt.accelerate(tiny_llama(), weights=weights)
    model = rt.accelerate(
        tiny_llama(), weights=weights, max_memory="17KiB" if weights else "64KiB", **route
    )
    assert isinstance(model.lm_head.weight, rt.OffloadedWeight)
    assert model.lm_head.weight is model.model.embed_tokens.weight

    def tokens(network):
        return network.generate(
            PROMPT.to(network.device), max_new_tokens=4, do_sample=False
        ).tolist()

    assert tokens(model) == tokens(resident)
    model.save_pretrained(tmp_path / "saved")
    loaded = type(model).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), rt.restore(resident).state_dict())

    rt.save(model, tmp_path / "ours.safetensors")
    loaded = rt.load(tiny_llama(), tmp_path / "ours.safetensors", max_memory="64KiB", **route)
    assert {weight.format for weight in offloaded(loaded)} >= {weights}
    assert tokens(loaded) == tokens(model)
    count = len(offloaded(model))
    assert len(offloaded(rt.load(model, tmp_path / "ours.safetensors"))) == count


@pytest.mark.parametrize("adapters_first", [True, False])
def test_lora_trains_over_an_offloaded_base(route, adapters_first):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])
        )

    def train(model):
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.02)
        for _ in range(3):
            optimizer.zero_grad()
            prompt = PROMPT.to(model.device)
            model(prompt, labels=prompt).loss.backward()
            optimizer.step()
        return model.merge_and_unload().state_dict()

    if adapters_first:
        model = rt.accelerate(adapted(tiny_llama()), max_memory="128KiB", **route)
    else:
        model = rt.accelerate(adapted(rt.accelerate(tiny_llama(), max_memory="128KiB", **route)))
    assert len(offloaded(model)) > 20
    ours, theirs = train(model), train(adapted(tiny_llama()))
    name = "model.layers.3.mlp.down_proj.weight"
    assert (theirs[name] - tiny_llama().state_dict()[name]).abs().max() > 1e-3
    for name, value in theirs.items():
        assert_close(ours[name], value)


def test_a_write_to_a_state_dict_entry_reaches_a_weight_that_was_prefetched():
    model = rt.accelerate(stack(40), "npu", max_memory=12 * LAYER)
    hidden = run(model[:30], run(model, torch.randn(WIDTH)))
    model.state_dict()["30.weight"].zero_()
    assert_close(run(model[30:31], hidden), model[30].bias)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_collective_writes_to_a_weight(weights):
    weight = rt.accelerate(stack(), "npu", weights=weights, max_memory=2 * LAYER)[-1].weight
    assert isinstance(weight, rt.OffloadedWeight)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.scatter(weight, [torch.zeros(WIDTH, WIDTH)])
    finally:
        dist.destroy_process_group()
    assert not weight.to_torch().any()


@pytest.mark.parametrize("options", [{"max_memory": 2 * LAYER}, {"weights": "int8"}])
def test_a_weight_without_memory_is_not_exported(options):
    with pytest.raises(BufferError, match="to_torch"):
        torch.from_dlpack(rt.accelerate(stack(), **options)[-1].weight)
