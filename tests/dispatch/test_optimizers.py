"""SGD, Adam and AdamW in one pass, against the same optimizer on plain tensors."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import remotetensor as rt

SHAPES = [(), (0, 3), (5,), (37, 3), (4, 3, 2, 2)]

SERVED = {
    "sgd": (SGD, {}),
    "sgd, decay": (SGD, {"weight_decay": 0.1, "maximize": True}),
    "sgd, dampening": (SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "sgd, nesterov": (SGD, {"momentum": 0.8, "nesterov": True, "maximize": True}),
    "sgd, tensor lr": (SGD, {"lr": torch.tensor(0.1), "momentum": 0.5}),
    "adam": (Adam, {}),
    "adam, decay": (Adam, {"weight_decay": 0.1, "maximize": True, "betas": (0.3, 0.5)}),
    "adam, amsgrad": (Adam, {"amsgrad": True, "betas": (0.0, 0.2), "eps": 1e-3}),
    "adamw": (AdamW, {"weight_decay": 0.3}),
    "adamw, foreach": (AdamW, {"foreach": True, "amsgrad": True}),
    "adamw, tensor lr": (AdamW, {"lr": torch.tensor([0.1])}),
}
KINDS = [(SGD, {"momentum": 0.9}), (AdamW, {})]


def pair(shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    plain = nn.ParameterList(torch.randn(x, generator=generator).to(dtype) for x in shapes)
    return plain, rt.accelerate(copy.deepcopy(plain))


def give_gradients(parameters, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.dtype)


def train(optimizer, give=give_gradients, steps=3):
    for seed in range(steps):
        give([x for group in optimizer.param_groups for x in group["params"]], seed)
        optimizer.step()
    return optimizer


def compare(run, models, **tolerance):
    """Gives the profile of ours."""
    expected = run(models[0])
    with rt.profile() as profile:
        actual = run(models[1])
    close = {"equal_nan": True, "check_stride": True, **tolerance}
    torch.testing.assert_close(list(models[1]), list(models[0]), **close)
    torch.testing.assert_close(
        actual.state_dict()["state"], expected.state_dict()["state"], **close
    )
    assert actual.state_dict()["param_groups"] == expected.state_dict()["param_groups"]
    assert vars(actual).keys() == vars(expected).keys()
    return profile


def passes(profile):
    return sum(profile.native.get(name, 0) for name in ("sgd", "adam", "adamw"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_option_gives_torchs_weights_and_state(on_each_instruction_set, dtype):
    for name, (kind, options) in SERVED.items():

        def run(model, kind=kind, options=options):
            return train(kind(model.parameters(), **{"lr": 0.1} | options))

        profile = compare(run, pair(dtype=dtype), rtol=2e-6, atol=1e-6)
        assert profile.native[name.partition(",")[0]] == 3, name
        assert not {"mul", "add", "lerp"} & {*profile.native, *profile.fallback}, name


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_share_parameters_of_any_size(keeps_thread_count, threads):
    torch.set_num_threads(threads)
    models = pair([(20011,), (3,), (9001,), (170, 99)])
    assert passes(compare(lambda model: train(AdamW(model.parameters())), models)) == 3


@pytest.mark.parametrize("name", ["sgd, nesterov", "adam, amsgrad", "adamw"])
def test_special_gradients_spread_as_in_torch(name):
    def give(parameters, seed):
        special = torch.tensor([0, math.inf, -math.inf, math.nan, 1e-30, 1e30, 1, 0]).roll(seed)
        parameters[0].grad = torch.cat([torch.zeros(40), special])

    kind, options = SERVED[name]
    profile = compare(lambda x: train(kind(x.parameters(), **options), give), pair([(48,)]))
    assert passes(profile) == 3


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_groups_schedulers_and_late_gradients(kind, options):
    def run(model):
        groups = [{"params": model[:3], "lr": 0.2}, {"params": model[3:], "weight_decay": 0.5}]
        optimizer = kind(groups, **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        for seed in range(4):
            optimizer.zero_grad()
            give_gradients(model[: 2 + seed], seed)
            optimizer.step()
            scheduler.step()
        return optimizer

    assert passes(compare(run, pair())) >= 6


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_the_update_comes_after_hooks_and_the_closure(kind, options):
    def run(model):
        optimizer = kind(model.parameters(), **options)

        def before(own, args, _):
            assert isinstance(args[0], kind)
            assert args[0].param_groups is own.param_groups
            own.param_groups[0]["lr"] *= 2

        def after(*_):
            model[2].data.mul_(model[2].grad)

        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(after)
        assert optimizer.step(lambda: give_gradients(model, 0) or 7) == 7
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        optimizer.step(closure=lambda: give_gradients(model, 1))
        return optimizer

    assert passes(compare(run, pair())) == 2


class Renamed(AdamW):
    pass


class WithOwnStep(AdamW):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad[...] = parameter.grad.sin()
        return super().step(closure)


@pytest.mark.parametrize(("kind", "count"), [(Renamed, 3), (WithOwnStep, 0)])
def test_a_subclass_is_served_unless_it_has_its_own_step(kind, count):
    assert passes(compare(lambda model: train(kind(model.parameters())), pair())) == count


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"fused": True}, torch.float32),
        ({"betas": (torch.tensor(0.5), torch.tensor(0.75))}, torch.float32),
        ({}, torch.bfloat16),
        ({}, torch.complex64),
    ],
)
@pytest.mark.filterwarnings("ignore:remotetensor leaves these weights")
def test_the_rest_is_left_to_torch(options, dtype):
    models = pair(dtype=dtype)
    assert passes(compare(lambda x: train(AdamW(x.parameters(), **options)), models)) == 0


def test_foreach_nesterov_changes_the_gradients_as_in_torch():
    def run(model):
        optimizer = train(SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True))
        optimizer.step()
        return optimizer

    compare(run, pair())


def test_plain_and_remote_parameters_share_a_group():
    plain, ours = pair()
    ours[3] = copy.deepcopy(plain[3])
    assert passes(compare(lambda model: train(AdamW(model.parameters())), (plain, ours))) == 3


def test_an_optimizer_of_plain_tensors_is_left_alone():
    optimizer, seen = AdamW(pair()[0].parameters()), []
    optimizer.register_step_pre_hook(lambda _, args, __: seen.append(args[0] is optimizer))
    with rt.profile() as profile:
        train(optimizer)
    assert seen == [True] * 3
    assert not profile.native


def test_sparse_gradients_are_torchs():
    def give(parameters, seed):
        give_gradients(parameters, seed)
        parameters[3].grad = parameters[3].grad.to_sparse()

    assert passes(compare(lambda model: train(SGD(model.parameters()), give), pair())) == 3
    with pytest.raises(RuntimeError, match="does not support sparse"):
        train(Adam(pair()[1].parameters()), give)


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_parameters_that_share_memory_are_updated_in_turn(kind, options):
    def run(model):
        model[1].data = model[0].data[2:]
        return train(kind(model.parameters(), weight_decay=0.5, **options))

    assert passes(compare(run, pair([(9,), (7,)]))) == 0


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_saved_state_resumes_in_another_layout(kind, options):
    def run(model):
        file = io.BytesIO()
        torch.save(train(kind(model.parameters(), **options)).state_dict(), file)
        file.seek(0)
        model[4].data = model[4].data.contiguous(memory_format=torch.channels_last)
        resumed = kind(model.parameters(), **options)
        resumed.load_state_dict(torch.load(file, weights_only=True))
        return train(resumed)

    assert passes(compare(run, pair())) == 6


def test_a_scaler_skips_the_step_that_overflows():
    def run(model):
        optimizer, scaler = AdamW(model.parameters()), torch.amp.GradScaler("cpu")
        for factor in (1, math.inf, 2):
            optimizer.zero_grad()
            scaler.scale((model[3] ** 2).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return optimizer

    assert passes(compare(run, pair())) == 2


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_a_step_before_backward_is_noticed(kind, options):
    model = pair()[1]
    loss = (model[3] * model[3]).sum()
    train(kind(model.parameters(), **options), steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_npu_updates_with_its_own_kernels():
    plain, ours = pair()
    ours = rt.accelerate(ours, "npu")
    profile = compare(lambda model: train(SGD(model.parameters())), (plain, ours))
    assert passes(profile) == 0
    assert profile.native["add"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_a_compiled_step_gives_torchs_weights(kind, options):
    models = pair([(5,), (37, 3)])
    for model in models:
        step = torch.compile(kind(model.parameters(), **options).step, backend="eager")
        for seed in range(2):
            give_gradients(model, seed)
            step()
    torch.testing.assert_close(list(models[1]), list(models[0]))


def test_a_step_stays_native_once_anything_has_been_compiled():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    with rt.profile() as profile:
        train(AdamW(pair()[1].parameters()), steps=1)
    assert profile.native["adamw"] == 1
